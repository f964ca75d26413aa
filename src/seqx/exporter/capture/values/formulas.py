"""The formula in batch and time of a number that the model computed from its sizes, in tensors."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from seqx.exporter.capture.conditions import NUMPY_FORMS
from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.sizes import Sizes, depends_on_values
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import floor_div, tidy
from seqx.exporter.ir.interpret import Interpreter
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import substitute

_TRIED = 2**16  # sizes, at each of which a formula must give what the tensors do


def _floor(value: Any) -> Any:
    top, bottom = sympy.fraction(sympy.together(value))
    if not top.is_integer or not bottom.is_integer:
        raise TypeError(value)
    return floor_div(tidy(top), tidy(bottom))


_RULES: dict[type[ops.Op], Callable[..., Any]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: operator.truediv,
    ops.Neg: operator.neg,
    ops.Reciprocal: lambda x: 1 / x,
    ops.Floor: _floor,
    ops.Ceil: lambda x: -_floor(-x),
    ops.FloorDivide: lambda x, y: _floor(x / y),
    ops.Remainder: lambda x, y: x - y * _floor(x / y),
    ops.Maximum: Max,
    ops.Minimum: Min,
    ops.Relu: lambda x: Max(x, 0),
    ops.Eq: sympy.Eq,
    ops.Lt: sympy.Lt,
    ops.Le: sympy.Le,
    ops.LogicalNot: sympy.Not,
    ops.LogicalAnd: sympy.And,
    ops.LogicalOr: sympy.Or,
}


def reads_only_sizes(root: Node) -> bool:
    def is_single(node: Node) -> bool:
        if size := node.as_(ops.Size):
            return not depends_on_values(size.formula)
        return node.is_(ops.Elementwise, ops.Alias, ops.Captured) and set(node.shape) <= {1}

    nodes = walk([root], stop=lambda node: node.is_constant or not is_single(node))
    return all(set(node.shape) <= {1} if node.is_constant else is_single(node) for node in nodes)


def formula_of(root: Node, sizes: Sizes) -> Any:
    """None if there is none, or if the tensors' rounding shows."""
    done: dict[Node, Any] = {}
    try:
        for node in walk([root := _uncaptured(root)], stop=lambda node: node.is_constant):
            done[node] = sympy.sympify(_formula(node, [done.get(arg) for arg in node.args], sizes))
        formula = done[root] if root.dtype is torch.bool else tidy(done[root])
        agrees = all(np.all(_values(root, tried) == _evaluated(formula, tried)) for _, tried in _trials(root, sizes))
    except (KeyError, TypeError, ValueError, NameError):
        return None
    return formula if agrees else None


def _formula(node: Node, args: list[Any], sizes: Sizes) -> Any:
    if node.is_constant:
        number = _values(node, {}).item()
        return number if isinstance(number, bool) else sympy.Rational(number).limit_denominator(10**4)
    if size := node.as_(ops.Size):
        return size.formula
    if node.is_(ops.Cast) and torch.bool in (node.dtype, node.args[0].dtype):
        if node.dtype is not torch.bool:
            raise TypeError(node)
        return sympy.Ne(args[0], 0)
    if node.is_(ops.Cast) and not node.dtype.is_floating_point:
        return _towards_zero(args[0], node.args[0], sizes)
    return args[0] if node.is_(ops.Alias, ops.Cast) else _RULES[type(node.op)](*args)


def _towards_zero(formula: Any, node: Node, sizes: Sizes) -> Any:
    if formula.is_integer or all(_values(node, tried).min() >= 0 for _, tried in _trials(node, sizes)):
        return _floor(formula)
    return Max(_floor(formula), 0) - Max(_floor(-formula), 0)


def formula_near_example(root: Node, sizes: Sizes) -> Any:
    """A part that has no formula gets the example's value, and the file is limited to the sizes that give the same."""
    root = _uncaptured(root)
    while root.dtype.is_floating_point or (formula := formula_of(root, sizes)) is None:
        whole = (node for node in walk([root]) if not node.dtype.is_floating_point and not node.is_constant)
        if (part := next((node for node in whole if formula_of(node, sizes) is None), root)) is root:
            return _pinned(root, sizes)
        (root,) = substitute([root], {part: build.full(_pinned(part, sizes), part.shape, part.dtype)})
    return formula


def _pinned(root: Node, sizes: Sizes) -> Any:
    value, trials = _values(root, sizes.hints).item(), _trials(root, sizes)
    for symbol, tried in trials:
        hint = sizes.hints[symbol]
        others = tried[symbol][_values(root, tried) != value] if len(trials) == 1 else np.array([hint - 1, hint + 1])
        sizes.require(symbol > int(others[others < hint].max(initial=0)), user_line())
        sizes.require(symbol < int(others[others > hint].min(initial=max(_TRIED, hint + 1))), user_line())
    return value


def _uncaptured(root: Node) -> Node:
    while captured := {node: node.args[0] for node in walk([root]) if node.is_(ops.Captured)}:
        (root,) = substitute([root], captured)
    return root


def _trials(root: Node, sizes: Sizes) -> list[tuple[sympy.Symbol, dict[sympy.Symbol, Any]]]:
    """For each size that the node reads: all the sizes, with that one running through many values."""
    formulas = [op.formula for node in walk([root]) if (op := node.as_(ops.Size))]
    symbols = [symbol for symbol in sizes.hints if any(symbol in formula.free_symbols for formula in formulas)]
    return [(symbol, sizes.hints | {symbol: np.arange(1, _TRIED)}) for symbol in symbols]


def _evaluated(formula: Any, sizes: dict[sympy.Symbol, Any]) -> Any:
    return sympy.lambdify(list(sizes), formula, [NUMPY_FORMS, "numpy"])(*sizes.values())


def _values(root: Node, sizes: dict[sympy.Symbol, Any]) -> np.ndarray:
    """For many sizes at once. Every value under the root is single, so its views do nothing."""
    given: dict[Node, torch.Tensor] = {}
    for node in walk([root], stop=lambda node: node.is_constant):
        if size := node.as_(ops.Size):
            given[node] = torch.tensor(_evaluated(size.formula, sizes))
        elif node.is_(ops.Alias) and not node.is_constant:
            given[node] = given[node.args[0]]
        else:
            (given[node],) = Interpreter({}).run([node], given)
    return given[root].flatten().numpy()
