"""Cancels padding at the end of a sequence against the slice that drops it, which shows a window to be causal."""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, at_most, axes_with, is_static, mentions, tidy
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph, cut_along, rebuild
from seqx.exporter.ir.windows import Window


def trim_padding(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if not (cut := node.as_(ops.Narrow)):
            return None
        x, axis, stop = node.args[0], cut.axis, cut.stop
        excess = tidy(x.shape[axis] - stop)
        if not (mentions(stop, TIME) and is_static(excess) and excess > 0 and at_most(TIME, stop)):
            return None
        return rebuild(node, [_shortened(x, axis, stop, {})])

    return graph.rewrite(rule).rewrite(_pad_explicitly)


def _shortened(x: Node, axis: int, stop: Dim, done: dict[tuple[Node, int], Node]) -> Node:
    if (x, axis) in done:
        return done[x, axis]
    with coming_from(x.origin):
        if (op := x.as_(ops.Sliding)) and (window := _window_in_time(op, x, axis)):
            before, after = window.before, window.after
            source, excess = x.args[0], tidy(x.shape[axis] - stop)
            needed = tidy(source.shape[axis] - excess + after)
            if excess > after and at_most(0, needed):  # or else the shortest sequence has too few steps to drop
                source = _shortened(source, axis, needed, {})
            result = rebuild(x, [source, *x.args[1:]], op.padded(axis, before, max(after - excess, 0)))
            result = build.narrow(result, axis, 0, stop)
        elif x.args and (sources := x.op.source_axes(x, axis)):
            args = [a if s is None else _shortened(a, s, stop, done) for a, s in zip(x.args, sources, strict=True)]
            result = cut_along(x, axis, args, stop)
        else:
            result = build.narrow(x, axis, 0, stop)
    return done.setdefault((x, axis), result)


def _window_in_time(op: ops.Sliding, node: Node, axis: int) -> Window | None:
    """One that moves a step at a time."""
    window = op.window(node, axis)
    if not window or window.is_idle or window.stride != 1 or not mentions(node.shape[axis], TIME):
        return None
    return window if at_most(0, window.before) and at_most(0, window.after) else None


def _pad_explicitly(node: Node) -> Node | None:
    """The padding before a causal window becomes a tensor, which can then be state."""
    for axis in axes_with(node.shape, TIME):
        if (op := node.as_(ops.Sliding)) and (window := _window_in_time(op, node, axis)) and not window.after:
            padded = build.pad(node.args[0], axis, window.before, 0, op.fill(node.dtype))
            return rebuild(node, [padded, *node.args[1:]], op.padded(axis, 0, 0))
    return None
