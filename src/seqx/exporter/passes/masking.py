"""What a value is known to be for the pairs of query and key that lie some distance apart.

Masks are decided exactly, from their index arithmetic or from the table that holds them. Whatever the model computes
from its input is taken to be a finite number, so that adding -inf to it, or multiplying it by 0, hides it.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.passes.exact_masks import MaskReader, Undecided
from seqx.exporter.passes.pairs import (
    Pairs,
    corner_of_table,
    has_two_times,
    mixed_axis,
    weighting_of,
)

Distances = tuple[float, float]  # the least and the greatest of query - key
LATER: Distances = (-math.inf, -1)
SAME: Distances = (0, 0)

LEAST_MASK = 1e4  # a smaller number is a bias, and hides nothing
_LARGEST_DATA = 1e30
_INCREASING = (ops.Exp, ops.Sigmoid, ops.Tanh, ops.Relu, ops.Softplus, ops.Sqrt, ops.Log, ops.Cast)


class Span(NamedTuple):
    """A number between `low` and `high`, plus one from the model's data if `has_data`."""

    low: float
    high: float
    has_data: bool = False

    @property
    def number(self) -> float | None:
        return self.low if self.low == self.high and not self.has_data else None

    @property
    def is_ordinary(self) -> bool:
        return self.low > -LEAST_MASK and self.high < LEAST_MASK

    @property
    def is_masked(self) -> bool:
        return self.high <= -LEAST_MASK

    @property
    def widened(self) -> tuple[float, float]:
        return self.low - _LARGEST_DATA * self.has_data, self.high + _LARGEST_DATA * self.has_data


_DATA, _ZERO, _EITHER = Span(0, 0, True), Span(0, 0), Span(0, 1)
_UNKNOWN = Span(-math.inf, math.inf)


class Masking:
    def __init__(self) -> None:
        self.peaks: dict[Node, Node] = {}  # of some scores, over their keys
        self._reader = MaskReader((TIME, TIME))
        self._spans: dict[tuple[Pairs, Distances], Span] = {}
        self._positional: dict[Node, bool] = {}
        self._diagonals: dict[tuple[Node, int, int], torch.Tensor] = {}

    def is_positional(self, root: Node) -> bool:
        """Whether it is plain arithmetic on positions and constants."""
        known = self._positional
        for node in walk([root], stop=lambda node: node in known or not node.is_(ops.Elementwise, ops.Alias)):
            if node not in known:
                is_plain = node.is_(ops.Elementwise, ops.Alias) and all(known[arg] for arg in node.args)
                known[node] = is_plain or node.is_constant or node.is_(ops.Iota)
        return known[root]

    def span(self, pairs: Pairs, distances: Distances) -> Span:
        if (pairs, distances) not in self._spans:
            span = self._exactly(pairs, distances) or self._by_parts(pairs, distances)
            if span.low == span.high and math.isinf(span.low):
                span = span._replace(has_data=False)
            elif pairs.node.dtype is torch.bool and span.number is None:
                span = _EITHER
            self._spans[pairs, distances] = _UNKNOWN if math.isnan(span.low) or math.isnan(span.high) else span
        return self._spans[pairs, distances]

    def _exactly(self, pairs: Pairs, distances: Distances) -> Span | None:
        node = pairs.node
        if node.is_constant:
            values = evaluate(build.unexpanded(node))
            return Span(float(values.min()), float(values.max())) if values.numel() else _ZERO
        if pairs.query is None or pairs.key is None or not self.is_positional(node):
            return None
        with suppress(Undecided):
            if numbers := self._reader.numbers(pairs.arranged(), *distances):
                return Span(min(numbers), max(numbers))
        return self._from_table(pairs, distances)

    def _from_table(self, pairs: Pairs, distances: Distances) -> Span | None:
        node, query, key = pairs
        if query is None or key is None or not (corner := corner_of_table(pairs)) or not corner[0].is_constant:
            return None
        node, shift = corner[0], corner[1] - corner[2]
        if (node, query, key) not in self._diagonals:
            table, gaps = evaluate(node), range(1 - node.shape[key], node.shape[query])
            extremes = [(gap, *table.diagonal(gap, key, query).aminmax()) for gap in gaps]
            self._diagonals[node, query, key] = torch.tensor(extremes, dtype=torch.float64)
        gap, low, high = self._diagonals[node, query, key].unbind(1)
        chosen = (gap >= distances[0] + shift) & (gap <= distances[1] + shift)
        return Span(float(low[chosen].min()), float(high[chosen].max())) if chosen.any() else None

    def _by_parts(self, pairs: Pairs, distances: Distances) -> Span:
        node = pairs.node
        if pairs.key is not None and node.op == ops.Softmax(pairs.key):
            return _ZERO if self.span(pairs._replace(node=node.args[0]), distances).is_masked else _EITHER
        if weighting_of(node) and mixed_axis(node) == pairs.key:
            return _ZERO if self.span(pairs._replace(node=node.args[0]), distances).high == -math.inf else _EITHER
        if node.is_(ops.SumOfLater) and mixed_axis(node) == pairs.key and distances[0] == -math.inf:
            return _ZERO if self.span(pairs._replace(node=node.args[0]), distances).number == 0 else _DATA
        if not (has_two_times(node) or node.is_(ops.Elementwise, ops.Alias)) or not (parts := pairs.parts()):
            return _DATA
        if node.is_(ops.Matmul, ops.Sum) and mixed_axis(node) is None:
            is_zero = any(has_two_times(part.node) and self.span(part, distances).number == 0 for part in parts)
            return _ZERO if is_zero else _DATA
        if not node.is_(ops.Elementwise, ops.Layout):
            return _DATA
        if (comparison := node.as_(ops.Comparison)) and distances == SAME and _are_mirrored(*parts):
            return Span(comparison.answers[1], comparison.answers[1])
        spans = [self.span(part, distances) for part in parts]
        if node.is_(ops.Sub) and spans[0].is_masked and self._is_at_least_the_peak(parts[1].node, parts[0].node):
            return Span(-math.inf, -math.inf)
        return _hull(spans) if node.is_(ops.Layout) else _applied(node, spans)

    def _is_at_least_the_peak(self, node: Node, scores: Node) -> bool:
        if node.is_(ops.Maximum):
            return any(self._is_at_least_the_peak(arg, scores) for arg in node.args)
        return self.peaks.get(scores) is node


def _are_mirrored(first: Pairs, second: Pairs) -> bool:
    """Whether they are the same whole numbers, once by query and once by key."""

    def on_the_diagonal(pairs: Pairs) -> tuple[Node, tuple[int | None, ...]]:
        source, (*others, query, key) = build.unviewed(pairs.arranged())
        return source, (*others, key if query is None else query)

    return not first.node.dtype.is_floating_point and on_the_diagonal(first) == on_the_diagonal(second)


def _hull(spans: list[Span]) -> Span:
    lows, highs, data = zip(*spans, strict=True)
    return Span(min(lows), max(highs), any(data))


def _applied(node: Node, spans: list[Span]) -> Span:
    """An element-wise op."""
    numbers, has_data = [span.number for span in spans], any(span.has_data for span in spans)
    if node.is_(ops.Where):
        return _hull(spans[1:]) if numbers[0] is None else spans[1 if numbers[0] else 2]
    if None not in numbers:
        value = _computed(node, numbers)
        return Span(value, value)
    if node.is_(ops.LogicalAnd, ops.LogicalOr) and (decisive := float(node.is_(ops.LogicalOr))) in numbers:
        return Span(decisive, decisive)
    if (node.is_(ops.Mul) and 0 in numbers) or (node.is_(ops.Div) and numbers[0] == 0):
        return _UNKNOWN if math.inf in numbers or -math.inf in numbers else _ZERO
    if node.is_(ops.Add) and -math.inf in numbers:
        return Span(-math.inf, -math.inf)
    if not node.dtype.is_floating_point:
        return spans[0] if node.is_(ops.Cast) and node.args[0].dtype is torch.bool else _DATA
    if node.is_(ops.Cast) and (node.dtype.itemsize >= 4 or spans[0].is_ordinary):
        return spans[0]
    factors = spans if node.is_(ops.Mul) else spans[1:] if node.is_(ops.Div) else []
    if node.is_(ops.Add, ops.Sub, ops.Neg) or any(not factor.has_data for factor in factors):
        found = Span(*node.op.bounds(*(span[:2] for span in spans)), has_data)
        if factors and has_data and any(not factor.has_data and not factor.is_ordinary for factor in factors):
            return _UNKNOWN  # as in `(1 - padding) * -1e9`, where the data is no longer small beside the mask
    elif node.is_(*_INCREASING):
        low, high = (_computed(node, [end]) for end in spans[0].widened)
        found = Span(low, high)
    else:
        found = Span(*node.op.bounds(*(span.widened for span in spans)))
    return found if found.is_ordinary or not all(span.is_ordinary for span in spans) else _DATA


def _computed(node: Node, numbers: list[float | None]) -> float:
    operands = [build.scalar(number, arg.dtype) for number, arg in zip(numbers, node.args, strict=True)]
    with suppress(RuntimeError):  # an integer division by zero
        return float(evaluate(node.op(*operands)))
    return math.nan
