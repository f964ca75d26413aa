"""How operations treat an axis: which ones work on each position alone, and how to give one a new leading axis."""

from collections.abc import Sequence

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import Dim, product, with_size
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.ir.rewrite import rebuild


def source_axes(node: Node, axis: int) -> list[int | None] | None:
    """If position p of this axis reads only position p of the arguments: that axis in each, or None for no such axis.

    None if the operation mixes positions.
    """
    op, args = node.op, node.args

    def aligned(arg: Node) -> int | None:
        place = axis - node.rank + arg.rank
        return place if place >= 0 and arg.shape[place] != 1 else None

    if op in build.ELEMENTWISE or op == "expand":
        return [aligned(arg) for arg in args]
    if op == "view":
        return [node.attrs[0][axis]]
    if op == "reshape":
        shape, before = args[0].shape, product(node.shape[:axis])
        kept = [i for i, size in enumerate(shape) if size == node.shape[axis] and product(shape[:i]) == before]
        return [kept[0]] if kept else None
    if op in build.REDUCTIONS:
        return None if axis in node.attrs[0] else [axis]
    if op in build.ALONG_AXIS or op in ("narrow", "concat", "gather_elements"):
        same_size = args[0].shape[axis] == node.shape[axis]  # indices may cover only the start of their source
        return [axis] * len(args) if axis != node.attrs[0] and same_size else None
    if op == "matmul":
        return {node.rank - 1: [None, args[1].rank - 1], node.rank - 2: [axis, None]}.get(axis) or [*map(aligned, args)]
    if op == "gather":
        first, count = node.attrs[0], args[1].rank
        if first <= axis < first + count:
            return [None, axis - first]
        return [axis if axis < first else axis - count + 1, None]
    others: list[int | None] = [None] * (len(args) - 1)
    if op == "layer_norm" or recurrent.is_fused(node, "RMSNorm"):
        return [axis, *others] if axis < node.rank - 1 else None
    if op == "weights":
        return [axis] if axis < node.rank - 2 else None
    return [0, *others] if op == "conv" and axis == 0 else None


def narrow_arguments(node: Node, axis: int, sliced: Sequence[Node], size: Dim) -> Node:
    """The node on arguments that were cut to `size` along their `source_axes`."""
    if node.op in ("expand", "reshape"):
        return rebuild(node, sliced, with_size(node.shape, axis, size))
    return rebuild(node, sliced)


def can_stack(node: Node, stacked: Sequence[bool]) -> bool:
    """Whether `stack_node` handles the node when these arguments have the new axis."""
    if node.op in ("layer_norm", "conv"):
        return not any(stacked[1:])
    if node.op == "gather":
        return not all(stacked)
    others = ("view", "reshape", "expand", "narrow", "concat", "matmul", "gather_elements", "weights", "result")
    return node.op in build.ELEMENTWISE | build.REDUCTIONS | build.ALONG_AXIS or (
        node.op in others and (node.op != "result" or node.args[0].op == "scan")
    )


def stack_node(node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
    """The node for `count` cases at once, on a new axis 0. The arguments marked as stacked already have that axis."""
    op, x = node.op, args[0]
    lifted = [arg if flag else build.unsqueeze(arg, 0) for arg, flag in zip(args, stacked, strict=True)]
    if op == "view":
        return build.view(x, [0, *(None if axis is None else axis + 1 for axis in node.attrs[0])])
    if op in ("reshape", "expand"):
        return rebuild(node, args, (count, *node.shape))
    if op in build.REDUCTIONS:
        return rebuild(node, args, tuple(axis + 1 for axis in node.attrs[0]))
    if op in build.ALONG_AXIS or op in ("narrow", "concat", "gather_elements"):
        return rebuild(node, [build.expand(arg, (count, *arg.shape[1:])) for arg in lifted], node.attrs[0] + 1)
    if op == "matmul":
        b = lifted[1]
        return build.matmul(lifted[0], build.view(b, [0, *[None] * (lifted[0].rank - b.rank), *range(1, b.rank)]))
    if op == "gather":
        axis = node.attrs[0]
        return rebuild(node, args, axis + 1) if stacked[0] else build.move_axis(rebuild(node, args), axis, 0)
    if op == "conv":
        merged = rebuild(node, [build.reshape(x, (count * x.shape[1], *x.shape[2:])), *args[1:]])
        return build.reshape(merged, (count, *node.shape))
    if op == "result":
        is_output = node.attrs[0] >= len(x.attrs[0].carries)
        return build.move_axis(rebuild(node, args), 1, 0) if is_output else rebuild(node, args)
    return rebuild(node, lifted if op in build.ELEMENTWISE else args)


def stack_scan(node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node | None:
    """A scan for `count` cases at once. Every carry and result gains the axis."""
    body, new_args, given = node.attrs[0], [], {}
    for parameter, arg, flag in zip(body.parameters, args, stacked, strict=True):
        if flag or parameter in body.carries:
            given[parameter] = build.variable((count, *parameter.shape), parameter.dtype)
            is_item = parameter in body.items
            arg = build.move_axis(arg, 0, 1) if is_item else build.broadcast(arg, given[parameter].shape)
        new_args.append(arg)
    results = stack(body.results, given, count)
    return None if results is None else rebuild(node, new_args, body.changed(given, results))


def stack(roots: Sequence[Node], given: dict[Node, Node], count: Dim) -> list[Node] | None:
    """The roots for `count` cases at once, given that for some nodes under them. `given` grows.

    None if an operation on the way cannot take the axis.
    """
    nodes = walk(roots, stop=given.__contains__)
    varying = dependents(nodes, given)
    for node in nodes:
        if node in varying and node not in given:
            flags = [arg in given for arg in node.args]
            if not can_stack(node, flags):
                return None
            given[node] = stack_node(node, [given.get(arg, arg) for arg in node.args], flags, count)
    return [given.get(root) or build.broadcast(root, (count, *root.shape)) for root in roots]
