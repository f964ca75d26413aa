"""Steps that overwrite a large state where it lies, which saves a third of its trips to memory.

A failed step must still leave a stream as it was. So a run of such steps keeps the state that it began from and its
inputs, and can be played again.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime as ort

from seqx.runtime.device import CPU, Buffer
from seqx.runtime.manifest import POSITION, Manifest
from seqx.runtime.onnx_wire import FUSED_DOMAIN, mapped, nodes
from seqx.runtime.slots import Arrays, BoundSlots
from seqx.runtime.state import ring_piece, with_capacity

# The kernels that may write over their states, and how many of their last inputs and outputs those are.
OVERWRITERS = {
    "SelectiveScan": 1,
    "MultiHeadScan": 1,
    "MatrixScan": 1,
    "CausalConv": 1,
    "SplitConv": 1,
    "QuantizedMamba": 2,
}
LEAST_BYTES = 1 << 20  # two copies of less stay in the processor's caches
LONGEST_RUN = 128
_WORKING = 3, 4  # the copies that a run alternates between. They share the owned states.


def owned_states(path: Path, manifest: Manifest) -> set[str]:
    """The states that go straight into one such kernel and out of it, and that no other node reads."""
    pairs, uses = set[tuple[bytes, bytes]](), Counter[bytes]()
    with mapped(path) as data:
        for node in nodes(data, mentioning=b"past."):
            count = OVERWRITERS.get(node.op_type.decode(errors="replace"), 0) if node.domain == FUSED_DOMAIN else 0
            pairs.update(zip(node.inputs[::-1][:count], node.outputs[::-1], strict=False))
            if node.op_type in (b"Scan", b"Loop", b"If"):  # whose bodies read values without listing them
                text = data[node.field.start : node.field.end]
                uses.update(name for state in manifest.states if (name := state.past.encode()) in text)
            elif node.op_type != b"Shape":
                uses.update(node.inputs)
    named = ((state.name, state.past.encode(), state.present.encode()) for state in manifest.states)
    return {name for name, past, present in named if (past, present) in pairs and uses[past] == 1}


class InPlaceSlots(BoundSlots):
    """Each assignment leaves these consistent, since an interrupt may come between any two."""

    def __init__(
        self, inference: ort.InferenceSession, manifest: Manifest, batch: int, state: Arrays, owned: set[str]
    ) -> None:
        super().__init__(inference, manifest, CPU, batch, state)
        self._owned = owned
        self._longest = min(LONGEST_RUN, ring_piece(manifest) or LONGEST_RUN)  # a ring must hold what a replay reads
        self._start = 0  # the copy that the run began from
        self._inputs: list[Arrays] = []  # of each of its steps
        self._depths: dict[int, int] = {}  # for a slot whose state is in the run: after how many steps
        self._reached: int | None = None  # the steps that the working copies have taken, if that is known
        self._is_open = False

    def read(self, slot: int) -> list[np.ndarray]:
        return super().read(self._place(slot))

    def run(self, inputs: Arrays, outputs: Arrays, source: int, target: int) -> None:
        self._close(source)
        super().run(inputs, outputs, source, target)

    def step(self, inputs: Arrays, source: int, target: int) -> list[np.ndarray]:
        depth = self._depths.get(source, 0)
        if not self._is_open or depth != self._reached or depth == self._longest:
            self._close(source)
            self._start, self._is_open, depth = source, True, 0
        self._inputs[depth:] = [[np.array(array) for array in inputs]]
        self._reached = None
        outputs = self._take_step(depth)
        self._depths[target] = self._reached = depth + 1
        return outputs

    def _take_step(self, depth: int) -> list[np.ndarray]:
        source = _WORKING[depth % 2] if depth else self._start
        return super().step(self._inputs[depth], source, _WORKING[1 - depth % 2])

    def _place(self, slot: int) -> int:
        """The copy that holds a slot's state."""
        if (depth := self._depths.get(slot)) is None:
            return slot
        if depth != self._reached:
            self._reached = None
            self._rewind_caches()
            for earlier in range(depth):
                self._take_step(earlier)
            self._reached = depth
        return _WORKING[depth % 2]

    def _close(self, slot: int) -> None:
        """End the run, with this slot's state in its own copy."""
        place, self._is_open = self._place(slot), False
        if place != slot:
            for source, target in zip(self._slots[place], self._copy(slot), strict=True):
                if target is not source:
                    target.write(source.value.numpy())
        self._depths = {}

    def _rewind_caches(self) -> None:
        """Later steps weigh nothing, but one that holds NaN would still spread."""
        states, values = self._manifest.states, super().read(self._start)
        sizes = [value.shape[state.cache_axis] for state, value in zip(states, values, strict=True) if state.in_place]
        if sizes:
            steps = values[[state.name for state in states].index(POSITION)]
            cleared = with_capacity(self._manifest, values, steps, max(sizes))
            for buffer, array in zip(self._slots[self._start], cleared, strict=True):
                buffer.write(array)

    def _shared_with(self, slot: int) -> list[Buffer | None]:
        twin = self._slots.get(sum(_WORKING) - slot) if slot in _WORKING else None
        shared = super()._shared_with(slot)
        for index, state in enumerate(self._manifest.states):
            if twin and state.name in self._owned:
                shared[index] = twin[index]
        return shared
