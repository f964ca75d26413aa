"""Rows that were picked by a mask or sorted by a key, followed back to the grid that they came from."""

from collections.abc import Mapping
from dataclasses import dataclass

import sympy
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, is_static, product, tidy, with_size
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.places import is_permutation, key_count
from seqx.exporter.ir.rewrite import cut_along
from seqx.exporter.ir.tallies import Tallies
from seqx.exporter.passes.experts.emptiness import answer_if_any
from seqx.exporter.passes.experts.strides import counting, covering_axes, number_in, on_grid, spliced


class NotDense(Exception):
    """A row's value depends on its place in the list."""


@dataclass(frozen=True)
class Run:
    """The rows of a listing from `start` on, with the cells of the grid that they stand for, unless that is all."""

    start: Dim = 0
    mask: Node | None = None


class Listing:
    """`source` is a `Nonzero` or a sort. A dense value has the grid's axes, or ones, in place of its rows."""

    def __init__(self, source: Node, counts: Mapping[sympy.Symbol, Node]) -> None:
        self.source, cells = source, source.args[0]
        self._done: dict[tuple[Node, int, Run], Node] = {}
        self.tallies = None
        if source.is_(ops.Nonzero):
            self.grid, self.whole = cells.shape, Run(0, cells)
            return
        self._keys = cells.args[0] if cells.is_(ops.Reshape) else cells
        self.grid, self.whole = self._keys.shape, Run()
        if (kinds := key_count(cells)) and not source.op.descending:  # type: ignore[attr-defined]
            self.tallies = Tallies(cells, kinds, counts)

    def run(self, start: Dim, length: Dim) -> Run:
        if start == 0 and length == self.source.shape[0]:
            return self.whole
        low, high = (int(self._first_key(tidy(end))) for end in (start, start + length))
        if high == low + 1:
            return Run(start, ops.Eq.of(self._keys, low))
        return Run(start, ops.LogicalAnd.of(ops.Le.of(low, self._keys), ops.Lt.of(self._keys, high)))

    def _first_key(self, number: Node | Dim) -> torch.Tensor:
        if not self.tallies or (bound := self.tallies.first_key_after(number)) is None:
            raise NotDense
        return bound

    def spread(self, cells: Node, axis: int, rank: int) -> Node:
        """A value on the grid, laid out like the dense form of a value of this rank."""
        return build.view(cells, [*[None] * axis, *range(cells.rank), *[None] * (rank - axis - 1)])

    def dense(self, node: Node, axis: int, run: Run) -> Node:
        if (node, axis, run) not in self._done:
            with coming_from(node.origin):
                self._done[node, axis, run] = self._dense(node, axis, run)
        return self._done[node, axis, run]

    def _alike(self, node: Node, axis: int) -> Node:
        """For a value that is the same for every row."""
        return build.view(node, [*range(axis), *[None] * len(self.grid), *range(axis + 1, node.rank)])

    def _dense(self, node: Node, axis: int, run: Run) -> Node:
        rank = len(self.grid)
        if node.shape[axis] == 1:
            return self._alike(node, axis)
        if node is self.source and axis == 0 and run.start == 0 and node.rank == 1:
            return counting(self.grid)
        if (cut := node.as_(ops.Narrow)) and node.args[0] is self.source and (axis, cut.axis) == (0, 1):
            return build.concat([self._coordinate(place) for place in range(cut.start, cut.stop, cut.step)], rank)
        if node is self.source and axis == 0 and node.rank == 2:
            shape = (*self.grid, 1)
            return build.concat([build.expand(self._coordinate(place), shape) for place in range(rank)], rank)
        if cut and cut.axis == axis:
            if cut.step != 1 or tidy(run.start - cut.start) != 0:
                raise NotDense
            return self.dense(node.args[0], axis, self.run(0, node.args[0].shape[axis]))
        if node.op == ops.Concat(axis):
            return self._joined(node, axis, run)
        if run == Run() and _compares_with_place(node, axis):
            bounds = self._alike(build.constant(self._first_key(node.args[0])), axis)
            return ops.Le.of(build.cast(bounds, self._keys.dtype), self.spread(self._keys, axis, node.rank))
        if node.is_(ops.Where) and run.mask and (holds := answer_if_any(node.args[0], run.mask)) is not None:
            return self.dense(node.args[1 if holds else 2], axis, run)
        if node.is_(ops.Division, ops.FloorDivide) and not node.dtype.is_floating_point and run.mask:
            x, divisor = (self.dense(arg, axis, run) for arg in node.args)  # a cell that is not listed may hold a zero
            is_safe = number_in(divisor) is not None
            return node.op(x, divisor if is_safe else ops.Where.of(self.spread(run.mask, axis, node.rank), divisor, 1))
        if node.is_(ops.Elementwise):
            return node.op(*(self.dense(arg, axis, run) for arg in node.args))
        if node.is_(ops.Expand):
            inner = self.dense(node.args[0], axis, run)
            return build.expand(inner, spliced(node.shape, axis, inner.shape[axis : axis + rank]))
        if view := node.as_(ops.View):
            source = view.axes[axis] or 0
            moved = [old if old is None or old < source else old + rank - 1 for old in view.axes]
            return build.view(self.dense(node.args[0], source, run), spliced(moved, axis, range(source, source + rank)))  # type: ignore[arg-type]
        if isinstance(node.op, ops.Gather | ops.GatherElements) and (found := self._looked_up(node, axis, run)):
            return found
        return self._row_by_row(node, axis, run)

    def _coordinate(self, place: int) -> Node:
        return build.view(build.iota(self.grid[place]), [0 if i == place else None for i in range(len(self.grid) + 1)])

    def _joined(self, node: Node, axis: int, run: Run) -> Node:
        start, result = run.start, build.scalar(0, node.dtype)
        for part in node.args:
            own, start = self.run(start, part.shape[axis]), tidy(start + part.shape[axis])
            mask = self.spread(own.mask, axis, node.rank) if own.mask else build.scalar(True, torch.bool)
            result = ops.Where.of(mask, self.dense(part, axis, own), result)
        return result

    def _looked_up(self, node: Node, axis: int, run: Run) -> Node | None:
        (table, indices), along, rank = node.args, node.op.axis, len(self.grid)  # type: ignore[attr-defined]
        if node.is_(ops.GatherElements):
            indices = build.unexpanded(indices)
            if along != axis or with_size(table.shape, axis, 1) != with_size(node.shape, axis, 1):
                return None
        elif not along <= axis < along + indices.rank:
            return None
        if product(indices.shape) != node.shape[axis]:
            return None
        places = self.dense(build.reshape(indices, (node.shape[axis],)), 0, run)
        if (order := covering_axes(places, table.shape[along])) is not None:
            found = on_grid(table, along, self.grid, order)
        else:  # a cell that is not listed may hold any index
            found = build.gather(table, ops.Where.of(run.mask, places, 0) if run.mask else places, along)
        return build.reshape(found, spliced(node.shape, axis, found.shape[along : along + rank]))

    def _row_by_row(self, node: Node, axis: int, run: Run) -> Node:
        """The op itself, on as many rows as the cells in which its arguments differ."""
        sources, rank = node.op.source_axes(node, axis), len(self.grid)
        can_fail = node.is_(ops.Checked) or (node.is_(ops.Lookup) and run.mask and not _is_in_range(node.args[1]))
        if not sources or set(sources) == {None} or can_fail or node.is_(ops.Result, ops.Opaque):
            raise NotDense
        pairs = list(zip(node.args, sources, strict=True))
        dense = [arg if source is None else self.dense(arg, source, run) for arg, source in pairs]
        spans = [arg.shape[at : at + rank] for arg, at in zip(dense, sources, strict=True) if at is not None]
        span = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*spans, strict=True))

        def flat(arg: Node, at: int) -> Node:
            whole = build.expand(arg, spliced(arg.shape, at, span, rank))
            return build.reshape(whole, spliced(arg.shape, at, (product(span),), rank))

        args = [arg if at is None else flat(arg, at) for arg, at in zip(dense, sources, strict=True)]
        return build.reshape(cut_along(node, axis, args, product(span)), spliced(node.shape, axis, span))


def _compares_with_place(node: Node, axis: int) -> bool:
    if not node.is_(ops.Le) or node.args[0].shape[axis] != 1:
        return False
    return build.unviewed(node.args[1])[0].is_(ops.Iota)


def _is_in_range(indices: Node) -> bool:
    return indices.is_constant or key_count(indices) is not None


def source_of(node: Node, axis: int) -> tuple[Node, Dim] | None:
    """The `Nonzero` or sort whose rows these indices are computed from, and the row at which they start."""
    waiting, seen = [(node, axis, 0)], set()
    while waiting:
        node, axis, start = item = waiting.pop()
        if item in seen or is_static(node.shape[axis]):
            continue
        seen.add(item)
        if (node.is_(ops.Nonzero) and axis == 0) or is_permutation(node):
            return node, start
        if (cut := node.as_(ops.Narrow)) and cut.axis == axis:
            waiting.append((node.args[0], axis, tidy(start + cut.start)))
        elif node.is_(ops.GatherElements):
            waiting.append((node.args[1], axis, start))
        else:
            sources = zip(node.args, node.op.source_axes(node, axis) or (), strict=False)
            waiting += [(arg, source, start) for arg, source in sources if source is not None]
    return None
