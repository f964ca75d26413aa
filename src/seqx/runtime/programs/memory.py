"""Gives each buffer its place in a row's scratch memory, and each constant its place in the pool."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.instructions import RUN
from seqx.runtime.programs.steps import Step, walk
from seqx.runtime.programs.tensors import FLOAT, Buffer, Tensor


def padded(size: int) -> int:
    return size + -size % RUN


def allocate(steps: list[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the floats that they need together. Those that are never alive at once share."""
    ordered = list(walk(steps))
    lives = _lives(ordered)
    starting: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, (first, _) in lives.items():
        starting[first].append(buffer)
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for place, step in enumerate(ordered):
        alive = [buffer for buffer in alive if lives[buffer][1] >= place]
        for buffer in starting[place]:
            ending = [x.buffer for x in step.read if x.buffer in alive and lives[x.buffer][1] == place]
            if spent := next((other for other in ending if _can_overwrite(step, other)), None):
                offsets[buffer] = offsets[spent]
                alive.remove(spent)
            else:
                offsets[buffer] = _first_gap(sorted((offsets[b], padded(b.size)) for b in alive), padded(buffer.size))
            alive.append(buffer)
    return offsets, max((offset + padded(buffer.size) for buffer, offset in offsets.items()), default=0)


def _lives(ordered: list[Step]) -> dict[Buffer, tuple[int, int]]:
    lives: dict[Buffer, tuple[int, int]] = {}
    for place, step in enumerate(ordered):
        for x in step.operands:
            if not x.is_constant:
                lives[x.buffer] = lives.get(x.buffer, (place,))[0], place
    for start, step in enumerate(ordered):
        # What crosses a loop's edge must outlast all of its turns.
        end = start + len(list(walk(step.body)))
        for buffer, (first, last) in lives.items() if step.body else ():
            if first <= end and last > start and (first < start or last > end):
                lives[buffer] = min(first, start), max(last, end + 1)
    return lives


def _can_overwrite(step: Step, buffer: Buffer) -> bool:
    whole = [x for x in step.operands if x.buffer in (buffer, step.operands[0].buffer)]
    return step.is_flat() and all(x.offset == 0 and x.size == x.buffer.size for x in whole)


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    free = 0
    for offset, length in taken:
        if offset - free >= size:
            break
        free = offset + length
    return free


class Pool:
    """The constants, each stored in the order in which its instruction reads it."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._offsets: dict[Hashable, int] = {}
        self._buffer = Buffer(0, np.zeros(0, FLOAT))
        self.size = 0

    def place(self, x: Tensor, repeats: bool = False, aligned: bool = False) -> Tensor:
        """`repeats` writes out what is broadcast, and `aligned` starts each line of the last axis on a whole run."""
        stored = x if repeats else t.unbroadcast(x)
        layout = (*stored.shape[:-1], padded(stored.shape[-1])) if aligned else stored.shape
        key = (x.buffer, x.offset, stored.shape, x.strides, layout)
        if stored.size <= RUN:
            key = (np.asarray(stored.array, FLOAT).tobytes(), layout)  # type: ignore[assignment]
        if key not in self._offsets:
            values = np.zeros(padded(int(np.prod(layout))), FLOAT)
            values[: int(np.prod(layout))].reshape(layout)[tuple(map(slice, stored.shape))] = stored.array
            self._parts.append(values)
            self._offsets[key], self.size = self.size, self.size + values.size
        return t.broadcast(Tensor(self._buffer, stored.shape, t.dense_strides(layout), self._offsets[key]), x.shape)

    def values(self) -> np.ndarray:
        return np.concatenate([*self._parts, np.zeros(RUN, FLOAT)])
