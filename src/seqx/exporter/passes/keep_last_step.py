"""Cuts each output to its last step, as early in the graph as nothing else needs the other steps."""

from collections import defaultdict
from dataclasses import replace

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import TIME, axes_with
from seqx.exporter.ir.node import Node, coming_from, count_uses
from seqx.exporter.ir.rewrite import Graph, cut_along


def time_axis(node: Node) -> int | None:
    axes = axes_with(node.shape, TIME)
    return axes[0] if len(axes) == 1 and node.shape[axes[0]] == TIME else None


def keep_last_step(graph: Graph) -> Graph:
    uses, nodes = count_uses(graph.roots), graph.nodes()
    cut_uses: dict[Node, int] = defaultdict(int)
    for output in graph.outputs:
        cut_uses[output] += time_axis(output) is not None
    shrinking = {}
    for node in reversed(nodes):
        axis = time_axis(node)
        if (
            axis is not None
            and cut_uses[node] == uses[node]
            and node.args
            and all(len(axes_with(arg.shape, TIME)) < 2 for arg in node.args)  # attention streams only for every query
            and (sources := node.op.source_axes(node, axis))
        ):
            shrinking[node] = sources
            for arg in {arg for arg, source in zip(node.args, sources, strict=True) if source is not None}:
                cut_uses[arg] += 1
    done: dict[Node, Node] = {}

    def last(node: Node, axis: int | None) -> Node:
        return node if axis is None else done.get(node) or build.narrow(node, axis, TIME - 1, TIME)

    for node in filter(shrinking.__contains__, nodes):
        with coming_from(node.origin):
            args = list(map(last, node.args, shrinking[node]))
            done[node] = cut_along(node, node.shape.index(TIME), args, 1)
    return replace(graph, outputs=tuple(last(output, time_axis(output)) for output in graph.outputs))
