"""The kinds of state. Each says what is kept between chunks, and gives the value that continues from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, Dim, with_size
from seqx.exporter.ir.flow import Chunk, Slots
from seqx.exporter.ir.node import Node


@dataclass(frozen=True)
class Carry:
    """The states that a recurrent op takes and gives back."""

    kind: str
    results: Mapping[int, int]  # by the place of each among its arguments

    def continued(self, chunk: Chunk) -> Node:
        slots = {place: chunk.slots.carry(self.kind, chunk.args[place]) for place in self.results}
        node = chunk.whole.op(*(slots[place].value if place in slots else arg for place, arg in enumerate(chunk.args)))
        for place, slot in slots.items():
            slot.keep(build.result(node, self.results[place]))
        return node


@dataclass(frozen=True)
class History:
    """Whatever is put before a sequence becomes the last steps of the chunk before."""

    axis: int

    def continued(self, slots: Slots, head: Sequence[Node], steps: Node) -> Node:
        history, keep = slots.carry("shift", build.concat(head, self.axis))
        joined = build.concat([history, steps], self.axis)
        keep(build.narrow(joined, self.axis, TIME, TIME + history.shape[self.axis]))
        return joined


@dataclass(frozen=True)
class FirstStep:
    """A value that only the first chunk has."""

    def continued(self, slots: Slots, value: Node) -> Node:
        first, keep = slots.carry("first", value)
        keep(first)
        return first


@dataclass(frozen=True)
class RunningSum:
    """What rounding takes from the total is carried too, or over many chunks it would add up."""

    axis: int

    def continued(self, slots: Slots, sums: Node) -> Node:
        zero = build.full(0, with_size(sums.shape, self.axis, 1), sums.dtype)
        total = slots.carry("sum", zero)
        lost = slots.carry("remainder", zero) if sums.dtype is torch.float32 else None
        sums = ops.Add.of(sums, lost.value) if lost else sums
        result = ops.Add.of(sums, total.value)
        total.keep(self._last(result))
        if lost:
            rest = ops.Sub.of(self._last(sums), ops.Sub.of(self._last(result), total.value))
            lost.keep(ops.Where.of(ops.Lt.of(ops.Abs.of(rest), math.inf), rest, zero))
        return result

    def _last(self, values: Node) -> Node:
        return build.narrow(values, self.axis, TIME - 1, TIME)


@dataclass(frozen=True)
class Cache:
    """The steps so far of a sequence, written in place. With a window, only so many of the latest need be kept."""

    kind: str
    axis: int = 1
    window: int | None = None

    def continued(self, slots: Slots, steps: Node) -> Node:
        cache = slots.cache(self.kind, steps, self.axis, self.window)
        places = self._slots(slots.position(), cache.past.shape[cache.axis])
        if cache.has_rows:
            places = build.broadcast(places, (BATCH, TIME))
        places = build.view(places, [*[0] * cache.has_rows, *[None] * (cache.axis - cache.has_rows), places.rank - 1])
        return cache.keep(ops.CacheWrite(cache.axis)(cache.past, cache.steps, places))

    def _slots(self, position: Node, capacity: Dim) -> Node:
        """A cache that is too small gets a slot that it lacks, so that the write fails."""
        places = ops.Add.of(build.iota(TIME), position)
        if self.window is None:
            return places
        needed = ops.Add.of(ops.Minimum.of(position, self.window - 1), TIME)
        return ops.Where.of(ops.Le.of(needed, capacity), ops.Remainder.of(places, capacity), capacity)
