"""Runs a loop over the batch. `row_nodes` says how a few rows come to stand for all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

import torch

from seqx.exporter.capture.loops.joins import accumulated, is_of_a_row, joined_rows
from seqx.exporter.capture.loops.record import Loop
from seqx.exporter.capture.loops.row_nodes import ADVICE, ROWS_RUN, for_all_rows
from seqx.exporter.capture.tensors import Cell, Recipe, Refusal, Traced
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.capturing import OfRow, PutRow


class _Row(NamedTuple):
    """`x[b]` has a cell of its own, so that a loop over time can fill it as it would any tensor."""

    whole: torch.Tensor
    axis: int
    whole_was: Node
    tensor: Traced
    was: Node


@contextmanager
def seen_from(tracer: Tracer, loop: Loop | None) -> Iterator[None]:
    """For making values as if that loop over time, or none, were the one that is running."""
    running, tracer.loop = tracer.loop, loop
    try:
        yield
    finally:
        tracer.loop = running


@dataclass(eq=False)
class RowLoop(Loop):
    around: Loop | None = None  # the loop over time in which it runs
    left: dict[int, Traced] = field(default_factory=dict)  # by id: the tensors that its rows made
    counts: dict[Node, Node] = field(default_factory=dict)  # the sizes that a row takes from its values
    _rows: dict[tuple[object, ...], _Row] = field(default_factory=dict)  # that the running step has taken

    def row_of(self, tracer: Tracer, x: torch.Tensor, axis: int) -> torch.Tensor | None:
        """The running row, as a view. None if x is made in an inner loop."""
        inner = None if tracer.loop is self.around else tracer.loop
        if inner and isinstance(x, Traced):
            writer, _ = x.cell.written_in or (None, 0)
            if writer is inner or any(item is x for item in inner.touched):
                return None
        with seen_from(tracer, self.around):
            whole = tracer.read(x)
            key = (x.cell if isinstance(x, Traced) else None, whole, axis)
            if key not in self._rows:
                node = build.gather(self._before_rows(whole, axis)[0], self.index, axis)
                tensor = tracer.wrap(node, tracer.real(x).select(axis, 0))  # so that each has the same sizes
                tensor.cell.memory = x.cell.memory if isinstance(x, Traced) else tensor.cell.memory
                self._rows[key] = _Row(x, axis, whole, tensor, node)
        row = self._rows[key].tensor
        return tracer.wrap(tracer.read(row), row.twin, row, lambda node: node)

    def _before_rows(self, whole: Node, axis: int) -> tuple[Node, list[Node]]:
        """A tensor before the earlier rows were written to it, and those rows."""
        rows: list[Node] = []
        while whole.op == PutRow(len(self.steps) - len(rows) - 1, axis):
            whole, rows = whole.args[0], [whole.args[1], *rows]
        return whole, rows

    def reads_row(self, value: Node) -> bool:
        return is_of_a_row(ops.AfterCounts.around([value], list(self.counts.values()))[0], self.count)

    def _with_counts(self, value: Node) -> Node:
        """With all of them, since an inner loop may hide one until it is lifted."""
        return ops.AfterCounts()(*self.counts.values(), value) if self.counts else value

    def in_every_row(self, value: Node) -> Node:
        """For a test that the running row makes."""
        return for_all_rows(self._with_counts(value), self.count)

    def end_row(self, tracer: Tracer) -> None:
        touched, number = list(self.touched), len(self.steps)

        def mark(value: Node, place: int | None = None) -> Node:
            return OfRow(number, self.count, place)(self._with_counts(value))

        if any(tracer.read(row.whole) is not row.whole_was for row in self._rows.values()):
            raise Refusal(f"changes a tensor as a whole, in a loop that takes its rows. {ADVICE}")
        for row in self._rows.values():
            if (value := tracer.read(row.tensor)) is not row.was:
                self._write_back(tracer, row, mark(value))
        for row in self._rows.values():
            self._hand_back(row, touched)
        cells: dict[Cell, Traced | None] = {}  # each with the tensor that it was made for
        for item in {id(item): item for item in touched}.values():
            if isinstance(item, Traced):
                self.left[id(item)] = item
            if isinstance(item, Traced) and item.recipe:
                item.recipe = _chain(item.recipe, mark)
            elif isinstance(item, Traced):
                cells[item.cell] = item
            else:
                cells.setdefault(item)
        for place, cell in enumerate(cells):
            writer, step = cell.written_in or (None, 0)
            cell.node = mark(writer.value_of(cell, step) if writer else cell.node, place)
            cell.written_in = self.around and self.around.now
        self.steps.append([cell.node for cell in cells])
        self.touched, self._rows = [], {}
        if len(self.steps) == ROWS_RUN:
            self._complete(tracer, cells)

    def _hand_back(self, row: _Row, touched: list[Traced | Cell]) -> None:
        """Views of the row become views of the whole, which may yet change."""
        whole, cell = row.whole, row.tensor.cell
        cell.frozen = "writes into a row after the loop over the batch has left it. Index afresh"
        for item in touched if isinstance(whole, Traced) else ():
            if isinstance(item, Traced) and item.cell is cell:
                take = partial(build.gather, indices=self.index, axis=row.axis)
                item.cell, item.recipe = whole.cell, _chain(whole.recipe, take, item.recipe)  # type: ignore[attr-defined]

    def _complete(self, tracer: Tracer, cells: dict[Cell, Traced | None]) -> None:
        """A sum or a concatenation that each row adds to takes in the rows that were not run."""
        for (cell, tensor), earlier in zip(cells.items(), self.steps[-2], strict=False):
            if (total := accumulated(cell.node, earlier)) is None:
                continue
            if total.shape == cell.node.shape:
                cell.node = total
            elif tensor is not None and self.measured.isdisjoint([earlier, cell.node.args[0], earlier.args[0]]):
                # The model holds this very object, so it must take on the full size.
                torch.utils.swap_tensors(tensor, tracer.ledger.copied(tensor, tracer.wrap(total)))
        self.touched = []

    def _write_back(self, tracer: Tracer, row: _Row, value: Node) -> None:
        whole, place = tracer.read(row.whole), len(self.steps)
        earlier = self._before_rows(whole, row.axis)[1]
        if len(earlier) != place:
            raise Refusal(f"does not write each row of a tensor in the same way. {ADVICE}")
        if place < ROWS_RUN - 1:
            tracer.write(row.whole, PutRow(place, row.axis)(whole, value))
        else:
            tracer.write(row.whole, build.move_axis(joined_rows([*earlier, value]), 0, row.axis))


def _chain(*recipes: Recipe | None) -> Recipe:
    return lambda source: reduce(lambda node, recipe: recipe(node), filter(None, recipes), source)
