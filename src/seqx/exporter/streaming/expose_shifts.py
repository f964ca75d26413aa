"""Rewrites "m values, then a sequence that is m steps short" into forms that hold for a chunk of any length.

A shift becomes a slice of the lengthened sequence. Anything else becomes a choice by position.
"""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, is_static, tidy
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph, cut_along, rebuild
from seqx.exporter.ir.windows import Window


def expose_shifts(graph: Graph) -> Graph:
    return graph.rewrite(_expose)


def _expose(node: Node) -> Node | None:
    if not (joined := node.as_(ops.Concat)):
        return None
    axis, short = joined.axis, node.args[-1]
    missing = tidy(TIME - short.shape[axis])
    if not is_static(missing) or missing <= 0 or not is_static(*(part.shape[axis] for part in node.args[:-1])):
        return None
    head = build.concat(node.args[:-1], axis)
    if whole := _before_trimming(short, axis):
        return build.narrow(build.concat([head, whole], axis), axis, 0, node.shape[axis])
    padded = _lengthened(short, axis, missing, {})
    if padded is None or head.shape[axis] != missing:
        return None
    head = build.unexpanded(head)
    if head.shape[axis] > 1:
        head = build.gather(head, ops.Minimum.of(build.iota(TIME), missing - 1), axis)
    return build.expand(_at_first(head, padded, axis, missing), node.shape)


def _at_first(value: Node | int, x: Node, axis: int, count: int) -> Node:
    """`x` with the value in its first steps."""
    early = ops.Lt.of(build.iota(TIME), count)
    return ops.Where.of(build.view(early, [0 if a == axis else None for a in range(x.rank)]), value, x)


def _before_trimming(x: Node, axis: int) -> Node | None:
    if (view := x.as_(ops.View)) and (inner := view.axes[axis]) is not None:
        source = _before_trimming(x.args[0], inner)
        return source and view(source)
    is_trimmed = x.op == ops.Narrow(axis, 0, x.shape[axis]) and x.args[0].shape[axis] == TIME
    return x.args[0] if is_trimmed else None


def _lengthened(x: Node, axis: int, missing: int, done: dict[Node, Node | None]) -> Node | None:
    """The sequence with arbitrary values put before it, to its full length."""
    if x not in done:
        done[x] = None
        if (cut := x.as_(ops.Narrow)) and (cut.axis, cut.step) == (axis, 1) and is_static(cut.start):
            source, start = x.args[0], cut.start
            short = tidy(TIME - source.shape[axis])
            if is_static(short) and short > 0 and (whole := _lengthened(source, axis, short, {})):
                source, start = whole, start + short
            lacking = max(missing - start, 0)
            start += lacking - missing
            done[x] = build.narrow(build.pad(source, axis, lacking, 0), axis, start, start + TIME)
        elif (op := x.as_(ops.Sliding)) and (window := op.window(x, axis)) and _only_shortens(window):
            source, *weights = x.args
            lacking = max(missing - window.reach, 0)
            if whole := _lengthened(source, axis, lacking, done) if lacking else source:
                done[x] = rebuild(x, [build.pad(whole, axis, missing - lacking, 0), *weights])
        elif x.args and (sources := x.op.source_axes(x, axis)):
            args = [a if s is None else _lengthened(a, s, missing, done) for a, s in zip(x.args, sources, strict=True)]
            if None not in args:
                done[x] = cut_along(x, axis, _harmless(x, list(filter(None, args)), sources, missing), TIME)
    return done[x]


def _only_shortens(window: Window) -> bool:
    return is_static(window.width) and not window.is_idle and window._replace(width=1).is_idle


def _harmless(node: Node, args: list[Node], sources: list[int | None], missing: int) -> list[Node]:
    """An arbitrary integer divisor or index could stop the run, although its result is dropped."""
    if not node.is_(ops.Division, ops.Lookup) or args[1].dtype.is_floating_point or (axis := sources[1]) is None:
        return args
    return [args[0], _at_first(int(node.is_(ops.Division)), args[1], axis, missing)]
