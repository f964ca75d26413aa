"""The nodes of a loop over the batch, of which only a few rows are run.

Each row is computed from one variable, the row's index, and whatever it leaves behind is marked as its own. Where the
rows' values are joined, they must be the same computation, which is then done for every row at once. A mark that no
join has removed means that the model did something else with a row, and it is refused.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from seqx.errors import ExportError
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import Node, dependents, walk, walk_deep
from seqx.exporter.ir.ops.capturing import OfRow, PutRow
from seqx.exporter.ir.rewrite import substitute, transform
from seqx.exporter.ir.stacking import stack

ROWS_RUN = 3
ADVICE = "Compute each row from that row alone, then stack the results or write `y[b] = value`"


def row_index(count: Dim) -> Node:
    return build.variable((), torch.int64, ("row", count))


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
    own = [_unmarked(value, OfRow(row, count)) for row, value in enumerate(values)]
    if any(node.is_(OfRow, PutRow) for node in walk(own)):
        raise Refusal(f"joins rows of the batch that depend on each other or are out of order. {ADVICE}")
    if len(set(_with_shared_bodies(own, {}))) > 1:
        raise Refusal(f"joins rows of the batch that were treated differently. {ADVICE}")
    index, nodes = row_index(count), walk(own[-1:])
    varying, given = dependents(nodes, [index]), {index: build.iota(count)}
    for node in nodes:
        if (lookup := node.as_(ops.Gather)) and node.args[1] is index and node.args[0] not in varying:
            given[node] = build.narrow(build.move_axis(node.args[0], lookup.axis, 0), 0, 0, count)
    if stacked := stack(own[-1:], dict(given), count):
        return stacked[0]
    return close_scan({}, {}, own[-1:], given, count)[1][0]


def _unmarked(value: Node, mark: OfRow) -> Node:
    return transform([value], {}, lambda _, node: node.args[0] if node.op == mark else None)[value]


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
        if node.is_(OfRow, PutRow):
            raise ExportError(
                f"{node.origin} loops over the batch, and uses a value of one row in another or after the loop. "
                f"{ADVICE}."
            )
