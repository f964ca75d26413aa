"""Spells the ops that pad or repeat along time in those few that have rules."""

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, axes_with, is_static, quotient, tidy, with_size
from seqx.exporter.ir.node import Node
from seqx.exporter.streaming.hops.lengths import Length


def respelled(node: Node) -> Node | None:
    axes = axes_with(node.shape, TIME)
    if len(axes) != 1:
        return None
    if (op := node.as_(ops.Sliding)) and not node.is_(ops.ConvTranspose) and (window := op.window(node, axes[0])):
        padded = build.pad(node.args[0], axes[0], window.before, window.after, op.fill(node.dtype))
        return op.padded(axes[0], 0, 0)(padded, *node.args[1:])
    if (resize := node.as_(ops.Resize)) and not resize.is_linear:
        return _repeated(node)
    if node.op == ops.Gather(axes[0]) and node.args[1].rank == 1:
        return _extended(node, axes[0])
    return None


def _repeated(node: Node) -> Node | None:
    (x,) = node.args
    for axis, size in enumerate(node.shape):
        if (times := quotient(size, x.shape[axis])) is None:
            return None
        copies = build.unsqueeze(x, axis + 1)
        x = build.reshape(
            build.expand(copies, with_size(copies.shape, axis + 1, times)), with_size(x.shape, axis, size)
        )
    return x


def _extended(node: Node, axis: int) -> Node | None:
    """Reflected or replicated padding of a computed width is captured as a look-up. It becomes the widest, cropped."""
    (x, places), size = node.args, node.shape[axis]
    old = x.shape[axis]
    last, before = build.to_rank(build.scalar(old - 1, places.dtype), 1), _offset(places)
    extra = Length.of(tidy(size - old - before))
    if extra is None or extra.rate or before < 0 or is_static(old):
        return None
    counted, after = ops.Sub.of(build.iota(size), before), max(int(extra.over(extra.period).max()), 0)

    def part(start: Dim, stop: Dim) -> Node:
        return build.narrow(x, axis, start, stop)

    if places is ops.Sub.of(last, ops.Abs.of(ops.Sub.of(last, ops.Abs.of(counted)))):
        head, tail = map(ops.Flip(axis), (part(1, before + 1), part(old - 1 - after, old - 1)))
    elif places is ops.Minimum.of(ops.Maximum.of(counted, 0), last):
        head = build.expand(part(0, 1), with_size(x.shape, axis, before))
        tail = build.expand(part(old - 1, old), with_size(x.shape, axis, after))
    else:
        return None
    return build.narrow(build.concat([head, x, tail], axis), axis, 0, size)


def _offset(places: Node) -> int:
    """The number that is taken from a count, on the way to these places."""
    while varying := [arg for arg in places.args if axes_with(arg.shape, TIME)]:
        if places.is_(ops.Sub) and varying[0].is_(ops.Iota) and (number := build.fill_value(places.args[1])):
            return number
        places = varying[0]
    return 0
