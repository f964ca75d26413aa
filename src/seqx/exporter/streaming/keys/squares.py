"""Brings each value with two time axes to exactly one entry for each query and key.

A larger one is cut before it is computed. Fixed entries beside the keys, such as a sink, are combined on their own.
"""

from functools import reduce

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, at_most, axes_with, is_static, mentions, tidy
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph, cut_along, rebuild
from seqx.exporter.passes.pairs import has_two_times, mixed_axis

_COMBINED_BY: dict[type[ops.Op], type[ops.Binary]] = {ops.Sum: ops.Add, ops.Amax: ops.Maximum, ops.Amin: ops.Minimum}


def make_square(graph: Graph) -> Graph:
    return graph.rewrite(_Squares().rule)


class _Squares:
    def __init__(self) -> None:
        self._done: dict[tuple[Node, int, Dim, Dim], Node] = {}

    def rule(self, node: Node) -> Node | None:
        if (cut := node.as_(ops.Narrow)) and cut.step == 1 and has_two_times(x := node.args[0]):
            return self._cut(x, cut.axis, cut.start, cut.stop) if mentions(x.shape[cut.axis], TIME) else None
        if (axis := mixed_axis(node)) is None or node.args[0].shape[axis] == TIME:
            return None
        x = node.args[0]
        start = next((found for arg, at in self._operands(node, axis) if (found := _start(arg, at)) is not None), None)
        if start is None:
            return None
        bounds = (0, start), (start, start + TIME), (start + TIME, x.shape[axis])
        pieces = [
            [self._cut(arg, at, first, last) for arg, at in self._operands(node, axis)]
            for first, last in bounds
            if tidy(last - first) != 0
        ]
        if node.is_(ops.Softmax):
            return _softmax([piece for (piece,) in pieces], axis)
        combine = ops.Add if node.is_(ops.Matmul) else _COMBINED_BY.get(type(node.op))
        return reduce(combine.of, (rebuild(node, piece) for piece in pieces)) if combine else None

    @staticmethod
    def _operands(node: Node, axis: int) -> list[tuple[Node, int]]:
        return [(node.args[0], axis), *((arg, arg.rank - 2) for arg in node.args[1:])]

    def _cut(self, x: Node, axis: int, start: Dim, stop: Dim) -> Node:
        key = x, axis, tidy(start), tidy(stop)
        if key not in self._done:
            with coming_from(x.origin):
                self._done[key] = self._early_cut(*key)
        return self._done[key]

    def _early_cut(self, x: Node, axis: int, start: Dim, stop: Dim) -> Node:
        length = tidy(stop - start)
        if length == x.shape[axis]:
            return x
        if x.is_(ops.Iota):
            return ops.Add.of(build.iota(length), start)
        is_plain = x.shape[axis] == TIME and not has_two_times(x)
        if not is_plain and x.args and (sources := x.op.source_axes(x, axis)):
            args = [a if s is None else self._cut(a, s, start, stop) for a, s in zip(x.args, sources, strict=True)]
            return cut_along(x, axis, args, length)
        return build.narrow(x, axis, start, stop)


def _start(node: Node, axis: int) -> int | None:
    """How many fixed entries were joined before the steps on this axis."""
    extra = tidy(node.shape[axis] - TIME)
    if not is_static(extra) or not at_most(0, extra):
        return None
    if node.op == ops.Concat(axis):
        place = next(place for place, part in enumerate(node.args) if axis in axes_with(part.shape, TIME))
        before, steps = sum(part.shape[axis] for part in node.args[:place]), node.args[place]
        within = 0 if steps.shape[axis] == TIME else _start(steps, axis)
        return None if within is None else before + within
    sources = zip(node.args, (node.args and node.op.source_axes(node, axis)) or (), strict=False)
    return next((found for arg, at in sources if at is not None and (found := _start(arg, at)) is not None), None)


def _softmax(pieces: list[Node], axis: int) -> Node:
    peak = reduce(ops.Maximum.of, (ops.Amax.over(piece, [axis]) for piece in pieces))
    powers = [ops.Exp.of(ops.Sub.of(piece, peak)) for piece in pieces]
    total = reduce(ops.Add.of, (ops.Sum.over(power, [axis]) for power in powers))
    return build.concat([ops.Div.of(power, total) for power in powers], axis)
