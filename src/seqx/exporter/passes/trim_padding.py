"""Cancels padding at the end of a sequence against the slice that drops it, which shows a convolution to be causal."""

from dataclasses import replace

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, at_most, is_static, mentions, tidy
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph, cut_along, rebuild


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
        if conv := _conv_along(x, axis):
            ((before, after),) = conv.pads
            source, excess = x.args[0], tidy(x.shape[axis] - stop)
            needed = tidy(source.shape[axis] - excess + after)
            if excess > after and at_most(0, needed):  # or else the shortest sequence has too few steps to drop
                source = _shortened(source, axis, needed, {})
            result = rebuild(x, [source, *x.args[1:]], replace(conv, pads=((before, max(after - excess, 0)),)))
            result = build.narrow(result, axis, 0, stop)
        elif x.args and (sources := x.op.source_axes(x, axis)):
            args = [a if s is None else _shortened(a, s, stop, done) for a, s in zip(x.args, sources, strict=True)]
            result = cut_along(x, axis, args, stop)
        else:
            result = build.narrow(x, axis, 0, stop)
    return done.setdefault((x, axis), result)


def _conv_along(node: Node, axis: int) -> ops.Conv | None:
    conv = node.as_(ops.Conv)
    return conv if conv and conv.strides == (1,) and axis == 2 and mentions(node.shape[2], TIME) else None


def _pad_explicitly(node: Node) -> Node | None:
    """The zeros before a causal convolution become a tensor, which can then be state."""
    if not (conv := _conv_along(node, 2)):
        return None
    (x, *weights), ((before, after),) = node.args, conv.pads
    return None if after else rebuild(node, [build.pad(x, 2, before, 0), *weights], replace(conv, pads=((0, 0),)))
