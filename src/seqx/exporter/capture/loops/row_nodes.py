"""The nodes of a loop over the batch, of which only a few rows are run.

Each row is computed from one variable, the row's index, and whatever it leaves behind is marked as its own. Where the
rows' values are joined, they must be the same computation, which is then done for every row at once. A mark that no
join has removed means that the model did something else with a row, and it is refused.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from seqx.errors import ExportError
from seqx.exporter.capture.loops.record import role
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, mentions
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import Node, dependents, walk, walk_deep
from seqx.exporter.ir.ops.capturing import OfRow, PutRow
from seqx.exporter.ir.ops.counts import symbols_in
from seqx.exporter.ir.rewrite import substitute, transform
from seqx.exporter.ir.stacking import stack

ROWS_RUN = 3
ADVICE = "Compute each row from that row alone, then stack the results or write `y[b] = value`"


@dataclass(frozen=True)
class _RowIndex:
    count: Dim


def row_index(count: Dim) -> Node:
    return build.variable((), torch.int64, _RowIndex(count))


def mark_of(node: Node) -> OfRow | None:
    while not node.is_(OfRow) and len(node.args) == 1 and node.is_(ops.Layout, ops.Cast):
        node = node.args[0]
    return node.as_(OfRow)


def find_rows(parts: Sequence[Node]) -> slice | None:
    """The first stretch of a list that has one element for each row."""
    rows = [mark and mark.row for mark in map(mark_of, parts)]
    runs = (slice(place, place + ROWS_RUN) for place in range(len(parts)))
    return next((run for run in runs if rows[run] == list(range(ROWS_RUN))), None)


def every_row(values: Sequence[Node], count: Dim) -> Node:
    """From a value of each row that was run, that of all rows, on axis 0."""
    own = [_unmarked(value, row, count) for row, value in enumerate(values)]
    if any(node.is_(OfRow, PutRow) for node in walk(own)):
        raise Refusal(
            f"joins rows of the batch that depend on each other or are out of order. {ADVICE}. "
            "If those rows are steps in time, the model takes time first: say so with the time axis 0, "
            "or with `[time,batch,...]` in --input"
        )
    if len(set(_with_shared_bodies(own, {}))) > 1:
        raise Refusal(f"joins rows of the batch that were treated differently. {ADVICE}")
    return for_all_rows(own[-1], count)


def for_all_rows(value: Node, count: Dim) -> Node:
    """At once if its ops can take another axis, and else one row after another."""
    counts = [node for node in walk([value]) if node.is_(ops.Count)]
    bare = transform([value], {}, lambda _, node: node.args[-1] if node.is_(ops.AfterCounts) else None)
    (value,) = ops.AfterCounts.around([bare[value]], [bare[node] for node in counts])
    index, nodes = row_index(count), walk([value])
    varying, given = dependents(nodes, [index]), {index: build.iota(count)}
    for node in nodes:
        if (lookup := node.as_(ops.Gather)) and node.args[1] is index and node.args[0] not in varying:
            given[node] = build.narrow(build.move_axis(node.args[0], lookup.axis, 0), 0, 0, count)
    sizes = {op.symbol for node in nodes if (op := node.as_(ops.Count))}  # each row has its own
    if any(mentions(size, symbol) for size in value.shape for symbol in sizes):
        raise Refusal("joins rows of the batch that have different sizes. Write them into a tensor of zeros")
    if not sizes and (stacked := stack([value], dict(given), count)):
        return stacked[0]
    inside = [node for node in nodes if any(sizes.intersection(symbols_in(part)) for part in _with_inner(node))]
    why = "its rows have different sizes" if sizes else ""
    return close_scan({}, {}, [value], given, count, inside, why_unfused=why)[1][0]


def _with_inner(node: Node) -> list[Node]:
    return [node, *walk_deep(node.op.inner)]


def _unmarked(value: Node, row: int, count: Dim) -> Node:
    """A row may also read a constant that an earlier one left, such as a state that it cleared."""

    def unmark(_: Node, node: Node) -> Node | None:
        if node.is_(ops.Constant) and not evaluate(node).any():  # so that stored zeros are the same as fresh ones
            return build.full(0, node.shape, node.dtype)
        mark = node.as_(OfRow)
        is_own = mark and mark.count == count and (mark.row == row or node.args[0].is_constant)
        return node.args[0] if is_own else None

    return transform([value], {}, unmark)[value]


def _with_shared_bodies(roots: Sequence[Node], bodies: dict[Hashable, ops.Body]) -> list[Node]:
    """Loops that differ only in their own variables become the same node."""

    def share(_: Node, node: Node) -> Node | None:
        if not (scan := node.as_(ops.Scan)):
            return None
        body = scan.body
        numbered = {old: build.variable(old.shape, old.dtype, place) for place, old in enumerate(body.parameters)}
        steps = _with_shared_bodies(substitute(body.results, numbered), bodies)
        key = len(body.carries), len(body.items), *steps
        return replace(scan, body=bodies.setdefault(key, body))(*node.args)

    done = transform(roots, {}, share)
    return [done[root] for root in roots]


def refuse_single_rows(roots: Sequence[Node]) -> None:
    for node in walk_deep(roots):
        if node.is_(OfRow, PutRow) or isinstance(role(node), _RowIndex):
            raise ExportError(
                f"{node.origin} loops over the batch, and uses a value of one row in another or after the loop. "
                f"{ADVICE}."
            )
