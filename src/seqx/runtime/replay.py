"""Streams on a GPU, whose one-token step replays as a CUDA graph where that is safe.

A recorded graph has every address built in. So each pair of a stream's copies of its state has a graph of its own.
"""

import math
import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import onnxruntime as ort

from seqx.runtime.device import Device
from seqx.runtime.manifest import Manifest
from seqx.runtime.slots import Arrays, BoundSlots, Slots

_NO_GRAPH = -1
# ONNX Runtime keeps a graph as long as its session, so new streams take over the buffers and graphs of finished ones.
_MOST_GRAPHS = 256
# Dropping idle buffers loses their graphs for good, so that is done only beyond both of these.
_MOST_IDLE, _MOST_IDLE_BYTES = 8, 1 << 30


def _run_options(graph: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options


class GpuRunner:
    """What the streams of one session share."""

    def __init__(self, inference: ort.InferenceSession, manifest: Manifest, device: Device, replays: bool) -> None:
        self._graphs = _Graphs(replays)
        self._parts = inference, manifest, device
        self._returned: deque[_GpuSlots] = deque()  # to which a finished stream may add at any moment
        self._idle: list[_GpuSlots] = []
        self._taking = threading.Lock()

    @property
    def is_out_of_graphs(self) -> bool:
        return self._graphs.has_refused

    def fetch(self, names: list[str], feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        with self._graphs.lock:
            return self._parts[0].run(names, feeds, self._graphs.unrecorded)

    def slots(self, batch: int, state: Arrays) -> Slots:
        with self._graphs.lock, self._taking:
            while self._returned:
                self._idle.append(self._returned.popleft())
            if slots := next((idle for idle in self._idle if idle.fits(batch, state)), None):
                self._idle.remove(slots)
                slots.write(state)
            else:
                while len(self._idle) > _MOST_IDLE and sum(idle.size for idle in self._idle) > _MOST_IDLE_BYTES:
                    del self._idle[0]
                slots = _GpuSlots(self._graphs, *self._parts, batch, state)
        loan = _Loan(slots, self._graphs.lock)
        weakref.finalize(loan, slots.retire, self._returned)
        return loan


class _Graphs:
    def __init__(self, replays: bool) -> None:
        self.replays, self.unrecorded = replays, _run_options(_NO_GRAPH)
        # A graph's intermediate values lie in memory that the session's other runs use too.
        self.lock: AbstractContextManager = threading.RLock() if replays else nullcontext()
        self.has_refused = False
        self._numbers = iter(range(_MOST_GRAPHS if replays else 0))

    def new(self) -> ort.RunOptions:
        """Options with which the first run is recorded and later ones replayed, while there are graphs to give."""
        number = next(self._numbers, None)
        self.has_refused |= number is None
        return self.unrecorded if number is None else _run_options(number)


class _GpuSlots(BoundSlots):
    def __init__(
        self,
        graphs: _Graphs,
        inference: ort.InferenceSession,
        manifest: Manifest,
        device: Device,
        batch: int,
        state: Arrays,
    ) -> None:
        super().__init__(inference, manifest, device, batch, state)
        self._graphs, self._options = graphs, graphs.unrecorded
        self._recorded: dict[tuple[int, int], ort.RunOptions] = {}

    @property
    def size(self) -> int:
        """In bytes, at most."""
        return len(self._slots) * sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._layout)

    def fits(self, batch: int, state: Arrays) -> bool:
        return batch == self._batch and [(array.shape, array.dtype) for array in state] == self._layout

    def retire(self, returned: "deque[_GpuSlots]") -> None:
        if any(options is not self._graphs.unrecorded for options in self._recorded.values()):
            returned.append(self)

    def step(self, inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
        self._allocate_step()
        for index, write in self._writers:
            write(inputs[index])
        if self._graphs.replays:
            if (source, target) not in self._recorded:
                self._bind_step(source, target)
                self._recorded[source, target] = self._graphs.new()
            self._inference.run_with_iobinding(self._step_bindings[source, target], self._recorded[source, target])
        else:
            # An input that a node on the CPU reads is copied there when it is bound, so an old binding is stale.
            self._inference.run_with_iobinding(self._bind_step(source, target), self._options)
        return [read() for read in self._readers]


class _Loan:
    """A stream's hold on its slots."""

    def __init__(self, slots: _GpuSlots, lock: AbstractContextManager) -> None:
        self._slots, self._lock = slots, lock

    def read(self, slot: int) -> list[np.ndarray]:
        with self._lock:
            return self._slots.read(slot)

    def run(self, inputs: Arrays, outputs: Arrays, source: int, target: int) -> None:
        with self._lock:
            self._slots.run(inputs, outputs, source, target)

    def step(self, inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
        with self._lock:
            return self._slots.step(inputs, source, target)
