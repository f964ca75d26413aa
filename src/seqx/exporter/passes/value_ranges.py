"""Bounds on the values of a node, for every input. A NaN is not counted."""

import math
from collections.abc import Sequence

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static, product
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.ops.base import ANY_VALUE, Range

_WITHIN_THEIR_ARGUMENTS = (ops.Concat, ops.Flip, ops.Mean, ops.Amax, ops.Amin)
_FOLLOWED = (ops.Elementwise, ops.Alias, ops.LayerNorm, ops.Matmul, *_WITHIN_THEIR_ARGUMENTS)
_ROUNDING = 1.001  # allows for that of a long sum
_LEAST_EPSILON = 1e-15  # a smaller one may not make up for squares that underflow


def value_range(root: Node) -> Range:
    ranges: dict[Node, Range] = {}
    for node in walk([root], stop=lambda node: node.is_constant or not node.is_(*_FOLLOWED)):
        if node.is_constant:
            values = evaluate(build.unexpanded(node))
            found = (float(values.min()), float(values.max())) if values.numel() else ANY_VALUE
        elif node.is_(ops.Cast) and node.args[0].is_(ops.Predicate):
            found = 0, 1
        elif node.dtype.is_floating_point:
            found = _bounds(node, [ranges.get(arg, ANY_VALUE) for arg in node.args])
        else:
            found = ANY_VALUE
        ranges[node] = ANY_VALUE if any(map(math.isnan, found)) else found
    return ranges[root]


def _bounds(node: Node, args: Sequence[Range]) -> Range:
    """An op's own rule sees only its arguments' ranges. These need a size too, or span several nodes."""
    times, plus = ops.Mul().bounds, ops.Add().bounds
    if node.is_(*_WITHIN_THEIR_ARGUMENTS):
        return min(low for low, _ in args), max(high for _, high in args)
    if node.is_(ops.Softmax):
        return 0, 1
    if node.is_(ops.Matmul):
        terms = node.args[0].shape[-1]
        return times(times(*args), (0, terms * _ROUNDING if is_static(terms) else math.inf))
    if (norm := node.as_(ops.LayerNorm)) and norm.epsilon >= _LEAST_EPSILON:
        return plus(times(_normalised(node.shape[-1:]), args[1]), args[2])
    return _normalised(sizes) if (sizes := _divided_by_its_own_size(node)) else node.op.bounds(*args)


def _normalised(sizes: Sequence[int]) -> Range:
    """Of values whose mean square is at most 1."""
    most = math.sqrt(product(sizes)) * _ROUNDING if is_static(*sizes) else math.inf
    return -most, most


def _divided_by_its_own_size(node: Node) -> list[int]:
    """For `x / sqrt(mean(x * x))`, with an epsilon inside the root or outside: the sizes that the mean is over."""
    if node.is_(ops.Mul) and node.args[1].is_(ops.Reciprocal):
        x, size = node.args[0], node.args[1].args[0]
    elif node.is_(ops.Div):
        x, size = node.args
    else:
        return []
    epsilon = 0.0
    for kind in (ops.Sqrt, ops.Mean):
        if size.is_(ops.Add) and (added := build.fill_value(size.args[1]) or 0) > 0:
            size, epsilon = size.args[0], max(epsilon, added)
        if not size.is_(kind):
            return []
        mean, (size,) = size.as_(ops.Mean), size.args
    is_own = mean and size.is_(ops.Mul) and size.args == (x, x) and epsilon >= _LEAST_EPSILON
    return [x.shape[axis] for axis in mean.axes] if mean and is_own else []
