"""Gives each row of a batch its own copy of a state that has no batch axis, such as the position.

So one row can be reset, or fall behind, while the others go on. Whatever is computed from such a state gains a leading
batch axis, until it meets a value that has one already.
"""

from collections.abc import Callable
from dataclasses import replace

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, Dim, axes_with
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph, rebuild
from seqx.exporter.ir.stacking import stack_scan

FindBatch = Callable[[Node], tuple[int, Dim, Dim] | None]

_SHARED = "uses a position or state that all rows of a batch share, in a way that seqx cannot follow"


def separate_rows(graph: Graph, rowless: dict[Node, Node], batch_within: FindBatch = lambda node: None) -> Graph:
    done, stacked = dict(rowless), set(rowless)
    for node in graph.nodes():
        if node in done:
            continue
        args, flags = [done[arg] for arg in node.args], [arg in stacked for arg in node.args]
        with coming_from(node.origin):
            if not any(flags):
                done[node] = rebuild(node, args)
            elif any(axes_with(value.shape, BATCH) for value in (node, *node.args)):
                done[node] = _merged(node, args, flags, batch_within)
            else:
                done[node] = _stacked(node, args, flags)
                stacked.add(node)
    for output in stacked.intersection(graph.outputs):
        raise NotStreamable(output, _SHARED)
    graph = replace(graph, taps={key: node for key, node in graph.taps.items() if node not in stacked}).mapped(done)
    states = (replace(state, present=build.broadcast(state.present, state.past.shape)) for state in graph.states)
    return replace(graph, states=tuple(states))


def _stacked(node: Node, args: list[Node], flags: list[bool]) -> Node:
    result = stack_scan(scan, args, flags, BATCH) if (scan := node.as_(ops.Scan)) else None
    if result is None and not node.op.can_stack(node, flags):
        raise NotStreamable(node, _SHARED)
    return result or node.op.stack(node, args, flags, BATCH)


def _merged(node: Node, args: list[Node], flags: list[bool], batch_within: FindBatch) -> Node:
    if scan := node.as_(ops.Scan):
        return _merged_scan(node, scan, args, flags, batch_within)
    if not node.is_(ops.Elementwise, ops.Expand, ops.Matmul):
        raise NotStreamable(node, _SHARED)
    found = (node.shape.index(BATCH), 1, 1) if BATCH in node.shape else batch_within(node)
    if found is None:
        raise NotStreamable(node, _SHARED)
    batch, outer, inner = found

    def with_batch(arg: Node) -> Node:
        axes: list[int | None] = [*[None] * (node.rank + 1 - arg.rank), *range(1, arg.rank)]
        if axes[batch] is not None and arg.shape[axes[batch] or 0] != 1:
            raise NotStreamable(node, _SHARED)
        apart = build.view(arg, [*axes[:batch], None, 0, None, *axes[batch + 1 :]])
        before, after = apart.shape[:batch], apart.shape[batch + 3 :]
        spread = build.expand(apart, (*before, outer, BATCH, inner, *after))
        return build.reshape(spread, (*before, node.shape[batch], *after))

    return rebuild(node, [with_batch(arg) if flag else arg for arg, flag in zip(args, flags, strict=True)])


def _merged_scan(node: Node, scan: ops.Scan, args: list[Node], flags: list[bool], batch_within: FindBatch) -> Node:
    """The same treatment for the body, whose items and fixed values gain the axis."""
    body, rowless, new_args = scan.body, {}, []
    for parameter, arg, flag in zip(body.parameters, args, flags, strict=True):
        if flag and parameter in body.carries:
            raise NotStreamable(node, _SHARED)
        if flag:
            rowless[parameter] = build.variable((BATCH, *parameter.shape), parameter.dtype)
        new_args.append(build.move_axis(arg, 0, 1) if flag and parameter in body.items else arg)
    results = separate_rows(Graph((), body.results), rowless, batch_within).outputs
    return replace(scan, body=body.changed(rowless, results))(*new_args)
