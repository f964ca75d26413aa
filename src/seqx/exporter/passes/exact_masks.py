"""Proves two attention masks equal, for every position, length and start.

A value is read as cases: in each, some linear inequalities hold and the value is one formula. A case is dropped only
when its inequalities contradict each other, so masks are equal if no case in which they differ is left.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, Shape
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import rebuild

Formula = Any  # sympy has no useful types
Conditions = frozenset[Formula]  # each of them is at least 0
Case = tuple[Conditions, Formula]

_QUERY, _KEY, _START = sympy.symbols("query key start", integer=True)
_ARITHMETIC: dict[type[ops.Op], Any] = {ops.Add: sympy.Add, ops.Mul: sympy.Mul, ops.Sub: operator.sub}
_ARITHMETIC |= {ops.Neg: operator.neg, ops.Cast: operator.pos}
_IS_NOT_ZERO = (1, 0, 1)
# Only for telling whether a type holds a formula exactly. The model's own logits would take 4 TB at this length.
_LONGEST = 2**20
_MOST_CASES = 500


class Undecided(Exception):
    """A mask that is not exact linear arithmetic on positions."""


class MaskReader:
    """For masks over logits [batch, ..., queries, keys]. The first integer found for each row is taken as `start`."""

    def __init__(self, shape: Shape) -> None:
        self.start: Node | None = None
        self._bounds = frozenset([_QUERY, _KEY, shape[-2] - 1 - _QUERY, shape[-1] - 1 - _KEY, BATCH - 1, TIME - 1])
        self._known: dict[Node, list[Case]] = {}

    def are_equal(self, mask: Node, other: Node) -> bool:
        return not any(differs for _, differs in self.cases(ops.LogicalXor.of(mask, other)))

    def numbers(self, node: Node, nearest: float, farthest: float) -> list[float]:
        """The values that it takes where the query is so many steps after the key."""
        ends = ((1, nearest), (-1, farthest))
        apart = frozenset(sign * (_QUERY - _KEY - int(end)) for sign, end in ends if math.isfinite(end))
        values = [value for conditions, value in self.cases(node) if _can_hold(conditions | apart)]
        if not all(value.is_number for value in values):
            raise Undecided
        return list(map(float, values))

    def cases(self, node: Node) -> list[Case]:
        if node not in self._known:
            self._known[node] = list(itertools.islice(self._read(node), _MOST_CASES + 1))
        if len(self._known[node]) > _MOST_CASES:
            raise Undecided
        return self._known[node]

    def _read(self, node: Node) -> Iterator[Case]:
        if (leaf := self._leaf(node)) is not None:
            yield self._bounds, leaf
            return
        source, axes = build.unviewed(node)
        if not source.is_(ops.Elementwise, ops.Expand):
            raise Undecided
        for choice in itertools.product(*(self.cases(build.view(arg, axes)) for arg in source.args)):
            given, values = zip(*choice, strict=True)
            if _can_hold(conditions := frozenset().union(*given)):
                yield from _applied(source, conditions, values)

    def _leaf(self, node: Node) -> Formula | None:
        source, axes = build.unviewed(node)
        if source.is_(ops.Scalar):
            return _number(source)
        if size := source.as_(ops.Size):
            return size.formula
        if source.is_(ops.Iota) and source.shape == (1,):
            return sympy.S.Zero
        if source.is_(ops.Iota) and 0 in axes[-2:]:
            return _QUERY if axes[-2] == 0 else _KEY
        if node.dtype in (torch.int32, torch.int64) and node.shape == (BATCH, *[1] * (node.rank - 1)):
            self.start = self.start or node
            if node is not self.start:
                raise Undecided
            return _START
        return None


def _number(node: Node) -> Formula:
    value = evaluate(node).item()
    if math.isnan(value):
        raise Undecided
    return sympy.Rational(value + 0) if math.isfinite(value) else sympy.sympify(value)


def _applied(node: Node, conditions: Conditions, values: Sequence[Formula]) -> Iterator[Case]:
    comparison, kind = node.as_(ops.Comparison), type(node.op)
    if node.is_(ops.Expand, ops.Where):
        yield conditions, values[0] if node.is_(ops.Expand) else values[1 if values[0] else 2]
    elif comparison or node.op == ops.Cast(torch.bool):
        for order, result in zip(_orders(*values), comparison.answers if comparison else _IS_NOT_ZERO, strict=True):
            if _can_hold(conditions | order):
                yield conditions | order, sympy.Integer(result)
    elif all(value.is_number for value in values):
        numbers = [build.scalar(value, arg.dtype) for value, arg in zip(values, node.args, strict=True)]
        yield conditions, _number(rebuild(node, numbers))
    elif node.is_(ops.Abs, ops.Relu, ops.Maximum, ops.Minimum):
        first, second = values if len(values) > 1 else (values[0], -values[0] if node.is_(ops.Abs) else sympy.S.Zero)
        chosen = (first, first, second) if node.is_(ops.Minimum) else (second, first, first)
        for order, result in zip(_orders(first, second), chosen, strict=True):
            if _can_hold(conditions | order):
                yield conditions | order, result
    elif node.is_(ops.FloorDivide) and values[1].is_Integer and values[1] > 0 and not node.dtype.is_floating_point:
        # A new unknown, whose name sorts last: its bounds round to whole numbers once the positions are eliminated.
        whole = sympy.Symbol(f"~({values[0]})//{values[1]}", integer=True)
        rest = sympy.expand(values[0] - values[1] * whole)
        yield conditions | {rest, values[1] - 1 - rest}, whole
    elif kind in _ARITHMETIC and not any(value.is_infinite for value in values):
        yield conditions, _held_exactly(sympy.expand(_ARITHMETIC[kind](*values)), node.dtype)
    else:
        raise Undecided


def _orders(first: Formula, second: Formula = sympy.S.Zero) -> list[Conditions]:
    """The conditions for less, equal and more."""
    if first.is_infinite or second.is_infinite:
        first, second = (sympy.sign(value) if value.is_infinite else sympy.S.Zero for value in (first, second))
    gap = sympy.expand(first - second)
    gap *= _grain(gap)
    return [frozenset([-gap - 1]), frozenset([gap, -gap]), frozenset([gap - 1])]


def _grain(formula: Formula) -> int:
    """The least factor that makes the formula a whole number."""
    return math.lcm(*(factor.q for factor in formula.as_coefficients_dict().values()))


def _held_exactly(formula: Formula, dtype: torch.dtype) -> Formula:
    """The formula, unless the type could round it or wrap around."""
    longest = dict.fromkeys(formula.free_symbols, _LONGEST)
    largest = sum(abs(term.subs(longest)) for term in sympy.Add.make_args(formula))
    if dtype.is_floating_point:
        fits = largest * _grain(formula) <= 2 / torch.finfo(dtype).eps
    else:
        fits = largest <= torch.iinfo(dtype).max and _grain(formula) == 1
    if not fits:
        raise Undecided
    return formula


@lru_cache(maxsize=4096)
def _can_hold(conditions: Conditions) -> bool:
    """False only if no integers meet the conditions: Fourier-Motzkin elimination, with a product as one unknown."""
    terms = [condition.as_coefficients_dict() for condition in conditions]
    unknowns = sorted({unknown for term in terms for unknown in term} - {1}, key=str)
    rows = {_tightened([int(term.get(unknown, 0)) for unknown in (*unknowns, sympy.S.One)]) for term in terms}
    for _ in unknowns:
        pairs = itertools.product([row for row in rows if row[0] > 0], [row for row in rows if row[0] < 0])
        joined = ([b * up[0] - a * down[0] for a, b in zip(up, down, strict=True)] for up, down in pairs)
        rows = {_tightened(row[1:]) for row in (*joined, *(row for row in rows if row[0] == 0))}
    return all(constant >= 0 for (constant,) in rows)


def _tightened(row: Sequence[int]) -> tuple[int, ...]:
    """Factors and then a constant, which rounds down since the unknowns are whole: `2 x - 1 >= 0` is `x - 1 >= 0`."""
    divisor = math.gcd(*row[:-1]) or 1
    return tuple(number // divisor for number in row)
