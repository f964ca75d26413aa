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
            args, flags = [given.get(arg, arg) for arg in node.args], [arg in given for arg in node.args]
            with coming_from(node.origin):
                if (stacked := _stacked(node, args, flags, count)) is None:
                    return None
            given[node] = stacked
    return [given.get(root) or build.broadcast(root, (count, *root.shape)) for root in roots]


def _stacked(node: Node, args: Sequence[Node], flags: Sequence[bool], count: Dim) -> Node | None:
    if scan := node.as_(ops.Scan):
        return stack_scan(scan, args, flags, count)
    if network := node.as_(ops.Network):
        return _stack_network(network, node, args, flags, count)
    if node.is_(ops.Result) and args[0].is_(ops.Group):
        return node.op(*args)
    return node.op.stack(node, args, flags, count) if node.op.can_stack(node, flags) else None


def _stack_network(op: ops.Network, node: Node, args: Sequence[Node], flags: Sequence[bool], count: Dim) -> Node | None:
    """The cases join its batch, which is the last axis but one of every sequence and state."""

    def merged(new: Node, old: Node) -> Node:
        *steps, batch, width = old.shape
        cases = build.move_axis(build.broadcast(new, (count, *old.shape)), 0, len(steps))
        return build.reshape(cases, (*steps, count * batch, width))

    def parted(new: Node, old: Node) -> Node:
        *steps, batch, width = old.shape
        return build.move_axis(build.reshape(new, (*steps, count, batch, width)), len(steps), 0)

    (x, weights, past), (old_x, _, old_past) = op.parts(args), op.parts(node.args)
    if any(op.parts(flags)[1]):
        return None
    results = build.results(op(merged(x, old_x), *weights, *map(merged, past, old_past)))
    return ops.Group()(*map(parted, results, build.results(node)))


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
