"""Rewrites work on picked or sorted rows as work on all rows, under a mask. Then no row depends on the others.

It begins where the rows are put back, and leaves alone whatever depends on a row's place in its list.
"""

from contextlib import suppress

import sympy
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static, product, with_size
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.places import is_permutation
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.experts.emptiness import answer_if_any
from seqx.exporter.passes.experts.listings import Listing, NotDense, source_of
from seqx.exporter.passes.experts.strides import counting, covering_axes, off_grid, on_grid, spliced

_DEEPEST_UPDATE = 8  # nodes from a table to the mask under which it was changed


def undo_selections(graph: Graph) -> Graph:
    if not any(node.is_(ops.Nonzero) or is_permutation(node) for node in graph.nodes()):
        return graph
    graph = graph.rewrite(_Undoing().rule)
    first, *others = graph.outputs
    if not first.is_(ops.AfterCounts):
        return graph
    *counts, value = first.args
    return Graph(graph.inputs, ops.AfterCounts.around([value, *others], counts), graph.states, graph.taps)


class _Undoing:
    def __init__(self) -> None:
        self._counts: dict[sympy.Symbol, Node] = {}
        self._listings: dict[Node, Listing] = {}

    def rule(self, node: Node) -> Node | None:
        if count := node.as_(ops.Count):
            self._counts[count.symbol] = node
        with suppress(NotDense):
            if node.is_(ops.ScatterElements):
                return self._put_back(node)
            if node.is_(ops.Gather):
                return self._unsorted(node)
        if size := node.as_(ops.Size):  # so that a test of a size shows which mask it is about
            factor, symbol = size.formula.as_coeff_Mul()
            return ops.Mul.of(self._counts[symbol], int(factor)) if symbol in self._counts else None
        if is_permutation(node):
            self._listing(node)
        if node.is_(ops.Checked) and self._always_holds(node.args[1]):
            return node.args[0]
        return self._without_shortcut(node) if node.is_(ops.Where) else None

    def _listing(self, source: Node) -> Listing:
        if source not in self._listings:
            self._listings[source] = Listing(source, self._counts)
        return self._listings[source]

    def _unsorted(self, node: Node) -> Node | None:
        rows, inverse = node.args
        axis, order = node.op.axis, inverse.args[inverse.is_(ops.ScatterElements)] if inverse.args else inverse  # type: ignore[attr-defined]
        if inverse.rank != 1 or not is_permutation(order) or rows.shape != node.shape or order.shape != inverse.shape:
            return None
        is_written = inverse.op == ops.ScatterElements(0) and inverse.args[2].is_(ops.Iota)
        if not is_written and inverse.op != ops.Order(0, order.shape[0], False):
            return None
        listing = self._listing(order)
        dense = listing.dense(rows, axis, listing.whole)
        return build.reshape(build.expand(dense, spliced(node.shape, axis, listing.grid)), node.shape)

    def _put_back(self, node: Node) -> Node | None:
        (table, indices, values), op = node.args, node.op
        assert isinstance(op, ops.ScatterElements)
        axis, length, places = op.axis, indices.shape[op.axis], build.unexpanded(indices)
        is_whole = with_size(indices.shape, axis, 1) == with_size(table.shape, axis, 1)
        if op.combine == "mul" or not is_whole or product(places.shape) != length or values.is_(ops.Iota):
            return None
        if not (found := source_of(places, axis)):
            return None
        listing = self._listing(found[0])
        run, grid = listing.run(found[1], length), listing.grid
        places = build.expand(listing.dense(build.reshape(places, (length,)), 0, run), grid)
        if (order := covering_axes(places, table.shape[axis])) is None:
            return None
        repeats = [axis + place for place in range(len(grid)) if place not in order and grid[place] != 1]
        shape = spliced(table.shape, axis, grid)
        if not is_static(*(shape[place] for place in repeats)) or table.dtype is torch.bool:
            return None
        new, old = listing.dense(values, axis, run), on_grid(table, axis, grid, order)
        mask = listing.spread(run.mask, axis, table.rank) if run.mask else build.scalar(True, torch.bool)
        adds = op.combine == "add"
        if not adds and new.is_(ops.Add) and old in new.args:  # as `out[rows] += values` is
            new, adds = new.args[new.args[0] is old], True
            new = _last_written(mask, new, build.scalar(0, new.dtype), shape, repeats)
        elif adds:
            new = ops.Sum.over(build.broadcast(ops.Where.of(mask, new, 0), shape), repeats)
        else:
            new = _last_written(mask, new, old, shape, repeats)
        result = off_grid(new, axis, len(grid), order, table.shape)
        return ops.Add.of(table, result) if adds else result

    def _without_shortcut(self, node: Node) -> Node | None:
        """For a model that skips an expert with no rows, which would have changed nothing."""
        if product(node.args[0].shape) != 1 or not self._listings:
            return None
        test, *sides = node.args
        for taken, (full, empty) in ((True, sides), (False, sides[::-1])):
            if build.unexpanded(_with_no_rows(full, empty, test, taken)) is empty:
                return build.expand(full, node.shape)
        return None

    def _always_holds(self, valid: Node) -> bool:
        """Capture checks that a size is not negative, and that the sizes of a split add up."""
        is_sign = valid.is_(ops.Le) and build.fill_value(valid.args[0]) == 0
        if not is_sign and not valid.is_(ops.Eq):
            return False
        for tallies in filter(None, (listing.tallies for listing in self._listings.values())):
            left, right = map(tallies.of, valid.args)
            if left is not None and right is not None and (left <= right if is_sign else left == right).all():
                return True
        return False


def _with_no_rows(node: Node, before: Node, test: Node, taken: bool, depth: int = _DEEPEST_UPDATE) -> Node:
    """The node where the test does not give that answer, as far as that leaves its masks empty."""
    if node is before or not depth:
        return node
    if node.is_(ops.Where) and answer_if_any(test, node.args[0]) is taken:
        return build.expand(_with_no_rows(node.args[2], before, test, taken, depth - 1), node.shape)
    if not node.is_(ops.Add, ops.View, ops.Reshape, ops.Expand, ops.Sum):
        return node
    args = [_with_no_rows(arg, before, test, taken, depth - 1) for arg in node.args]
    return build.full(0, node.shape, node.dtype) if all(build.fill_value(x) == 0 for x in args) else node.op(*args)


def _last_written(mask: Node, new: Node, old: Node, shape: tuple[int, ...], repeats: list[int]) -> Node:
    """Where several cells stand for one row, the last that the mask keeps wins."""
    mask = build.to_rank(mask, len(shape))
    for axis in reversed(repeats):
        ranks = build.view(
            ops.Add.of(counting((shape[axis],)), 1), [0 if i == axis else None for i in range(mask.rank)]
        )
        last = ops.Amax.over(ops.Where.of(mask, ranks, 0), [axis])
        if new.shape[axis] != 1:
            new = ops.Sum.over(ops.Where.of(ops.Eq.of(ranks, last), new, 0), [axis])
        mask = ops.Lt.of(
            0,
            ops.Sum.over(build.cast(build.expand(mask, with_size(mask.shape, axis, shape[axis])), torch.int64), [axis]),
        )
    return build.broadcast(ops.Where.of(mask, new, old), tuple(1 if i in repeats else s for i, s in enumerate(shape)))
