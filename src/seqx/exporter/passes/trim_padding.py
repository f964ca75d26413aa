"""Cancels padding at the end of a sequence against the slice that drops it, which shows a convolution to be causal."""

from seqx.exporter.ir import build
from seqx.exporter.ir.axes import narrow_arguments, source_axes
from seqx.exporter.ir.dims import TIME, Dim, at_most, is_static, mentions, tidy
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph, rebuild


def trim_padding(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        if node.op != "narrow":
            return None
        x, (axis, _, stop, _) = node.args[0], node.attrs
        excess = tidy(x.shape[axis] - stop)
        if not (mentions(stop, TIME) and is_static(excess) and excess > 0 and at_most(TIME, stop)):
            return None
        return rebuild(node, [_shortened(x, axis, stop, {})])

    return graph.rewrite(rule).rewrite(_pad_explicitly)


def _shortened(x: Node, axis: int, stop: Dim, done: dict[tuple[Node, int], Node]) -> Node:
    if (x, axis) in done:
        return done[x, axis]
    with coming_from(x.origin):
        if _runs_along(x, axis):
            strides, ((before, after),) = x.attrs[:2]
            source, excess = x.args[0], tidy(x.shape[axis] - stop)
            needed = tidy(source.shape[axis] - excess + after)
            if excess > after and at_most(0, needed):  # or else the shortest sequence has too few steps to drop
                source = _shortened(source, axis, needed, {})
            result = rebuild(x, [source, *x.args[1:]], strides, ((before, max(after - excess, 0)),))
            result = build.narrow(result, axis, 0, stop)
        elif x.args and (sources := source_axes(x, axis)):
            args = [a if s is None else _shortened(a, s, stop, done) for a, s in zip(x.args, sources, strict=True)]
            result = narrow_arguments(x, axis, args, stop)
        else:
            result = build.narrow(x, axis, 0, stop)
    return done.setdefault((x, axis), result)


def _runs_along(node: Node, axis: int) -> bool:
    return node.op == "conv" and node.attrs[0] == (1,) and axis == 2 and mentions(node.shape[2], TIME)


def _pad_explicitly(node: Node) -> Node | None:
    """The zeros before a causal convolution become a tensor, which can then be state."""
    if not _runs_along(node, 2) or node.attrs[1][0][1]:
        return None
    padded = build.pad(node.args[0], 2, node.attrs[1][0][0], 0)
    return rebuild(node, [padded, *node.args[1:]], (1,), ((0, 0),))
