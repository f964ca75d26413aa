"""Tells where a call's steps lie in the sequence, from the two states that every file with hops has.

What does not depend on those states is kept apart from what does, so that it is a constant once the call's size is.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.node import Node
from seqx.exporter.streaming.hops.lengths import Length
from seqx.exporter.streaming.hops.spans import Span
from seqx.exporter.streaming.slots import FileSlots
from seqx.runtime.manifest import LENGTH, NO_END
from seqx.runtime.size_limits import SizeLimits


class Clock:
    def __init__(self, slots: FileSlots, hop: int) -> None:
        self.hop, self.position = hop, slots.position()
        self._length, self._keep_length = slots.carry(LENGTH, build.scalar(NO_END, torch.int64))

    def steps(self, per_hop: int, span: Span) -> Node:
        """The number of each step."""
        return ops.Add.of(_counted(per_hop, span, 0), self.elapsed(per_hop))

    def elapsed(self, per_hop: int) -> Node:
        return ops.Mul.of(self.position, per_hop)

    def has_begun(self, per_hop: int, span: Span, first: int = 0, count: int | None = None) -> Node:
        """Whether each step, or each of the first `count`, has at least the number `first`."""
        places = build.iota(span.size(per_hop) if count is None else count)
        return ops.Le.of(ops.Sub.of(first - span.start, places), self.elapsed(per_hop))

    def is_before(self, end: Length, span: Span) -> Node:
        base, left = self.left(end)
        return ops.Lt.of(_counted(end.per(self.hop), span, -base), left)

    def is_within(self, length: Length, span: Span) -> Node:
        return ops.LogicalAnd.of(self.has_begun(length.per(self.hop), span), self.is_before(length, span))

    def beyond(self, end: Length, span: Span) -> Node:
        """How far each step lies after the end. It is 0 for the first that does."""
        base, left = self.left(end)
        return ops.Sub.of(_counted(end.per(self.hop), span, -base), left)

    def left(self, end: Length) -> tuple[int, Node]:
        """Two terms whose sum is the number of steps from this call's first hop to the end."""
        table, per_hop = end.over(self.hop), end.per(self.hop)
        base, table = int(table[0]), table - table[0]
        times = per_hop // self.hop
        if per_hop % self.hop == 0 and np.array_equal(table, times * np.arange(self.hop)):
            return base, ops.Mul.of(ops.Sub.of(self._length, self.elapsed(self.hop)), times)
        left = ops.Mul.of(ops.Sub.of(ops.FloorDivide.of(self._length, self.hop), self.position), per_hop)
        return base, ops.Add.of(
            left, _looked_up(table, ops.Remainder.of(self._length, self.hop))
        ) if table.any() else left

    def enforce(self, limits: SizeLimits, lead: int, first_calls: Sequence[int]) -> None:
        """Makes the file fail on a call that it has no answer for. Nothing may be asked of the clock after this."""
        length, rules = self._length, {}
        if first_calls:
            starts = np.cumsum([0, *first_calls])
            sizes = np.zeros(starts[-1] + 1, np.int64)
            sizes[starts[:-1]] = first_calls
            size = _looked_up(sizes, ops.Minimum.of(self.position, len(sizes) - 1))
            fits = ops.LogicalOr.of(ops.Eq.of(size, 0), ops.Eq.of(size, TIME))
            rules[f"first_calls: the first calls take {', '.join(map(str, first_calls))} hops"] = fits
        if limits.min_length > 1:
            rules[f"min_length: this model needs at least {limits.min_length} steps"] = ops.Le.of(
                limits.min_length, length
            )
        if limits.max_length:
            seen = ops.Minimum.of(length, ops.Add.of(self.elapsed(self.hop), self.hop * TIME - lead))
            rules[f"max_length: this model takes at most {limits.max_length} steps"] = ops.Le.of(
                seen, limits.max_length
            )
        if limits.remainder_rule:
            period = limits.length_period
            fits = _looked_up(
                np.array(list(map(limits.has_remainder, range(period)))), ops.Remainder.of(length, period)
            )
            message = f"length_period: this model needs a length that is {limits.remainder_rule}"
            rules[message] = ops.LogicalOr.of(fits, ops.Eq.of(length, NO_END))
        if rules:  # as one check, since each costs five nodes
            length = ops.Checked("; ".join(rules))(length, reduce(ops.LogicalAnd.of, rules.values()))
        self._keep_length(length)


def _counted(per_hop: int, span: Span, offset: int) -> Node:
    return ops.Add.of(build.iota(span.size(per_hop)), span.start + offset)


def _looked_up(table: np.ndarray, place: Node) -> Node:
    return build.gather(build.constant(torch.from_numpy(table)), place, 0)
