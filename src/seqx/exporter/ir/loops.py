"""Closes a step that is written on outer nodes into a scan, and opens it again."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.ir.rewrite import substitute


def close_scan(
    initial: Mapping[Node, Node],
    nexts: Mapping[Node, Node],
    outputs: Sequence[Node],
    sequences: Mapping[Node, Node],
    count: Dim,
    inside: Collection[Node] = (),
    **about: Any,
) -> tuple[list[Node], list[Node]]:
    """The final carries and stacked outputs of a scan. `sequences` gives some nodes of the step their values.

    The nodes `inside` stay in the step, whatever they read. `about` goes to the loop's `Body`.
    """
    roots = [*(nexts[carry] for carry in initial), *outputs]
    nodes = walk(roots, stop=sequences.__contains__)
    items = [node for node in nodes if node in sequences]
    varying = dependents(nodes, [*initial, *items, *inside])
    read = [*roots, *(arg for node in nodes if node in varying and node not in sequences for arg in node.args)]
    outer = [node for node in dict.fromkeys(read) if node not in varying]
    fixed = [node for node in outer if not node.is_constant]
    inner = {node: build.like(node) for node in (*initial, *items, *fixed)}
    results = substitute(roots, {node: node for node in outer} | inner)
    carries, item_variables, fixed_variables = (tuple(inner[n] for n in part) for part in (initial, items, fixed))
    split = len(carries)
    body = ops.Body(carries, item_variables, fixed_variables, tuple(results[:split]), tuple(results[split:]), **about)
    scan = ops.Scan(body, count)(*initial.values(), *(sequences[item] for item in items), *fixed)
    return build.results(scan)[:split], build.results(scan)[split:]


def open_scan(
    scan: ops.Scan, args: Sequence[Node]
) -> tuple[dict[Node, Node], dict[Node, Node], list[Node], dict[Node, Node]]:
    """The first four arguments of `close_scan`."""
    body = scan.body
    initial, sequences, fixed = scan.parts(args)
    results = substitute(body.results, dict(zip(body.fixed, fixed, strict=True)))
    split = len(body.carries)
    return (
        dict(zip(body.carries, initial, strict=True)),
        dict(zip(body.carries, results[:split], strict=True)),
        results[split:],
        dict(zip(body.items, sequences, strict=True)),
    )
