"""Finds where the batch lies in each axis that it was merged into: `(b h)` and `(h b)` have the same size."""

from collections import defaultdict
from collections.abc import Iterable

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import BATCH, Dim, axes_with, mentions, product, quotient
from seqx.exporter.ir.node import Node, walk_deep

# By the size of a merged axis: each size that the part after the batch has, or None where that is unknown.
RowSpans = dict[Dim, set[Dim | None]]


def follow_rows(roots: Iterable[Node]) -> RowSpans:
    spans: RowSpans = defaultdict(set)
    for node in walk_deep(roots):
        for axis in axes_with(node.shape, BATCH):
            if node.shape[axis] != BATCH:
                spans[node.shape[axis]] |= _spans_made(node, axis, spans)
            elif _cuts_across_rows(node, axis, spans):
                spans[BATCH].add(None)
    return spans


def _cuts_across_rows(node: Node, axis: int, spans: RowSpans) -> bool:
    """Whether an axis has the batch's size and is not the batch, as when `(b h)` is split into `h` and `b`."""
    if not node.is_(ops.Reshape) or len(axes_with(node.shape, BATCH)) > 1:
        return False
    sizes = [size for size in node.args[0].shape if mentions(size, BATCH) and size != BATCH]
    known = all(len(spans[size]) == 1 and None not in spans[size] for size in sizes)
    return known and _spans_made(node, axis, spans) != {1}


def _spans_made(node: Node, axis: int, spans: RowSpans) -> set[Dim | None]:
    def spans_of(size: Dim) -> set[Dim | None]:
        return {1} if size == BATCH else spans[size]

    if node.op == ops.Concat(axis):
        sizes = {arg.shape[axis] for arg in node.args}
        return spans_of(*sizes) if len(sizes) == 1 else {None}
    if (cut := node.as_(ops.Narrow)) and cut.axis == axis:
        start, step = cut.start, cut.step
        whole = spans_of(node.args[0].shape[axis])
        return {span if span and step == 1 and quotient(start, span * BATCH) is not None else None for span in whole}
    if not node.is_(ops.Reshape):
        return set()
    source, after = node.args[0].shape, product(node.shape[axis + 1 :])
    return {
        span and quotient(product([span, *source[place + 1 :]]), after)
        for place in axes_with(source, BATCH)
        for span in spans_of(source[place])
    }
