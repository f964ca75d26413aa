"""Gives a computation a new leading axis, so that it runs for many cases at once."""

from collections.abc import Sequence
from dataclasses import replace

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.node import Node, coming_from, dependents, walk


def stack(roots: Sequence[Node], given: dict[Node, Node], count: Dim) -> list[Node] | None:
    """The roots for `count` cases at once, given that for some nodes under them. `given` grows.

    None if an op on the way cannot take the axis.
    """
    nodes = walk(roots, stop=given.__contains__)
    varying = dependents(nodes, given)
    for node in nodes:
        if node in varying and node not in given:
            flags = [arg in given for arg in node.args]
            if not node.op.can_stack(node, flags):
                return None
            with coming_from(node.origin):
                given[node] = node.op.stack(node, [given.get(arg, arg) for arg in node.args], flags, count)
    return [given.get(root) or build.broadcast(root, (count, *root.shape)) for root in roots]


def stack_scan(scan: ops.Scan, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node | None:
    """Every carry and result gains the axis. It is not the op's own rule, since hoisting leaves inner loops be."""
    body, new_args, given = scan.body, [], {}
    for parameter, arg, flag in zip(body.parameters, args, stacked, strict=True):
        if flag or parameter in body.carries:
            given[parameter] = build.variable((count, *parameter.shape), parameter.dtype)
            is_item = parameter in body.items
            arg = build.move_axis(arg, 0, 1) if is_item else build.broadcast(arg, given[parameter].shape)
        new_args.append(arg)
    results = stack(body.results, given, count)
    return None if results is None else replace(scan, body=body.changed(given, results))(*new_args)
