"""Where several heads share their keys, multiplies by those keys as they are, and not by a copy for each head."""

from collections.abc import Callable

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static, product, with_size
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import cut_along


def product_by_groups(a: Node, b: Node, cached: Callable[[Node], Node]) -> Node:
    """`a @ cached(b)`. The heads of a group become more rows of one product."""
    heads = a.rank - 3
    count = a.shape[heads] if heads >= 0 and b.rank == a.rank and is_static(a.shape[heads]) else 1
    for size in (size for size in range(count, 1, -1) if count % size == 0):
        if shared := one_of_each(b, heads, size):
            rows = build.reshape(a, (*a.shape[:heads], count // size, size * a.shape[-2], a.shape[-1]))
            result = build.matmul(rows, cached(shared))
            return build.reshape(result, (*result.shape[:heads], count, a.shape[-2], result.shape[-1]))
    return build.matmul(a, cached(b))


def one_of_each(node: Node, axis: int, size: int) -> Node | None:
    """The first of every `size` entries, if the others are known to be the same."""
    if node.shape[axis] == 1:
        return node
    count = node.shape[axis] // size
    if node.is_(ops.Reshape) and (x := node.args[0]).is_(ops.Expand):
        for place, (one, many) in enumerate(zip(x.args[0].shape, x.shape, strict=True)):
            if (one, many) == (1, size) and product(x.shape[place + 1 :]) == product(node.shape[axis + 1 :]):
                return build.reshape(build.narrow(x, place, 0, 1), with_size(node.shape, axis, count))
    if not node.is_(ops.Layout, ops.Elementwise) or not (sources := node.op.source_axes(node, axis)):
        return None
    args = []
    for arg, source in zip(node.args, sources, strict=True):
        if (fewer := arg if source is None else one_of_each(arg, source, size)) is None:
            return None
        args.append(fewer)
    return cut_along(node, axis, args, count)
