"""A stream's state, in buffers that stay bound to the graph."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import onnxruntime as ort

from seqx.runtime.device import Buffer, Device
from seqx.runtime.manifest import Manifest

Arrays = Sequence[np.ndarray]


class Slots(Protocol):
    """Three numbered copies of a batch's state, at first in copy 0. They share the caches.

    A call reads one copy and writes another, so one more can hold the state from before a long feed.
    """

    def read(self, slot: int) -> list[np.ndarray]:
        """A copy of the state."""

    def run(self, inputs: Arrays, outputs: Arrays, source: int, target: int) -> None:
        """Advance by a chunk, and fill `outputs`."""

    def step(self, inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
        """Advance by one step, and return new arrays."""


class BoundSlots:
    def __init__(
        self, inference: ort.InferenceSession, manifest: Manifest, device: Device, batch: int, state: Arrays
    ) -> None:
        self._inference, self._manifest, self._device = inference, manifest, device
        self._layout = [(array.shape, array.dtype) for array in state]
        self._slots = {0: device.buffers(self._layout)}
        self.write(state)
        self._batch = batch
        self._step_inputs: list[Buffer] = []
        self._step_outputs: list[Buffer] = []
        self._writers: list[tuple[int, Callable[[np.ndarray], None]]] = []
        self._readers: list[Callable[[], np.ndarray]] = []
        self._step_bindings: dict[tuple[int, int], ort.IOBinding] = {}
        self._options: ort.RunOptions | None = None  # for a chunk

    def write(self, state: Arrays) -> None:
        """Start again, from this state in copy 0."""
        for buffer, array in zip(self._slots[0], state, strict=True):
            buffer.write(array)

    def read(self, slot: int) -> list[np.ndarray]:
        return [buffer.read() for buffer in self._slots[slot]]

    def run(self, inputs: Arrays, outputs: Arrays, source: int, target: int) -> None:
        binding = self._bind_state(source, target)
        for spec, array in zip(self._manifest.inputs, inputs, strict=True):
            binding.bind_cpu_input(spec.name, np.asarray(array, order="C"))
        written = [array if array.flags.c_contiguous else np.empty(array.shape, array.dtype) for array in outputs]
        for output, array in zip(self._manifest.outputs, written, strict=True):
            binding.bind_output(output.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        self._inference.run_with_iobinding(binding, self._options)
        for array, result in zip(outputs, written, strict=True):
            if result is not array:
                array[...] = result

    def step(self, inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
        binding = self._step_bindings.get((source, target)) or self._bind_step(source, target)
        # Plain loops over ready methods: beside a tiny model's step, every microsecond shows.
        for index, write in self._writers:
            write(inputs[index])
        self._inference.run_with_iobinding(binding)
        outputs = []
        for read in self._readers:
            outputs.append(read())
        return outputs

    def _allocate_step(self) -> None:
        if not self._step_outputs:
            self._step_inputs, self._step_outputs = (
                self._device.buffers(
                    [(self._manifest.call_shape(spec, self._batch), np.dtype(spec.dtype)) for spec in specs]
                )
                for specs in (self._manifest.inputs, self._manifest.outputs)
            )
            self._writers = list(enumerate(buffer.write for buffer in self._step_inputs))
            self._readers = [buffer.read for buffer in self._step_outputs]

    def _bind_step(self, source: int, target: int) -> ort.IOBinding:
        manifest = self._manifest
        self._allocate_step()
        binding = self._bind_state(source, target)
        for spec, buffer in zip(manifest.inputs, self._step_inputs, strict=True):
            binding.bind_ortvalue_input(spec.name, buffer.value)
        for output, buffer in zip(manifest.outputs, self._step_outputs, strict=True):
            binding.bind_ortvalue_output(output.name, buffer.value)
        self._step_bindings[source, target] = binding
        return binding

    def _bind_state(self, source: int, target: int) -> ort.IOBinding:
        binding = self._inference.io_binding()
        for state, past, present in zip(self._manifest.states, self._slots[source], self._copy(target), strict=True):
            binding.bind_ortvalue_input(state.past, past.value)
            binding.bind_ortvalue_output(state.present, present.value)
        return binding

    def _copy(self, slot: int) -> list[Buffer]:
        """A slot's buffers, which are made when they are first needed."""
        if slot not in self._slots:
            shared = self._shared_with(slot)
            new = iter(
                self._device.buffers([layout for old, layout in zip(shared, self._layout, strict=True) if not old])
            )
            self._slots[slot] = [old or next(new) for old in shared]
        return self._slots[slot]

    def _shared_with(self, slot: int) -> list[Buffer | None]:
        """The buffers of other slots that a new one uses too."""
        pairs = zip(self._manifest.states, self._slots[0], strict=True)
        return [first if state.in_place else None for state, first in pairs]
