"""Lets attention stream at any rate and delay. The passes that give it caches see its own steps as `time`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, CAPACITY, TIME, Dim, Shape, axes_with, bind, is_static
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node, coming_from, walk, walk_deep
from seqx.exporter.ir.ops.base import Type
from seqx.exporter.ir.resizing import formulas_of, resizer
from seqx.exporter.ir.rewrite import Graph, rebuild
from seqx.exporter.passes.pairs import has_two_times
from seqx.exporter.streaming.hops.later_keys import delay_queries
from seqx.exporter.streaming.hops.stepwise import size_in_steps
from seqx.exporter.streaming.keys.fuse_cached import fuse_cached
from seqx.exporter.streaming.keys.read_keys import read_keys


@dataclass(frozen=True)
class _Region:
    result: Node
    parameters: tuple[Node, ...]


class OnCaches(ops.Whole):
    """All that lies between some caches and one value that is read from them, so that it has one delay."""

    region: _Region
    shape: Shape
    dtype: torch.dtype

    is_foldable = False

    def result(self, *args: Node) -> Type:
        return self.shape, self.dtype

    def stream(self, chunk: Chunk) -> Streamed:
        done = dict(zip(self.region.parameters, map(Streamed, chunk.args, chunk.flows), strict=True))
        for node in walk([self.region.result], stop=done.__contains__):
            if node not in done:
                args = [done[arg] for arg in node.args]
                with coming_from(node.origin):
                    done[node] = Chunk(node, [a.node for a in args], [a.flow for a in args], chunk.slots).streamed()
        return done[self.region.result]


def with_caches(graph: Graph, max_length: int | None, kernels: bool) -> Graph:
    def cached(own: Graph, longest: int | None) -> Graph:
        return read_keys(fuse_cached(own, longest) if kernels else own, longest).rewrite(_enclosed)

    for length in _square_lengths(graph):
        graph = _at_length(graph, length, delay_queries)
    for length in _square_lengths(graph):
        graph = _at_length(graph, length, partial(cached, longest=max_length and bind(length, {TIME: max_length})))
    return graph


def _square_lengths(graph: Graph) -> list[Dim]:
    squares = filter(has_two_times, graph.nodes())
    return list(dict.fromkeys(node.shape[axes_with(node.shape, TIME)[0]] for node in squares))


def _at_length(graph: Graph, length: Dim, change: Callable[[Graph], Graph]) -> Graph:
    """The nodes whose sizes are all multiples of this length make a graph of their own, which is then put back."""
    in_own_steps = cache(partial(size_in_steps, length=length))

    def fits(node: Node) -> bool:
        sizes = {size for part in (node, *walk_deep(node.op.inner)) for size in formulas_of(part)}
        sizes |= {size for arg in node.args for size in arg.shape if not is_static(size)}
        return None not in map(in_own_steps, sizes) and (not node.is_(ops.Result) or node.args[0] in inside)

    nodes, inside = graph.nodes(), set[Node]()
    for node in nodes:
        if fits(node):
            inside.add(node)
    read = {arg for node in inside for arg in node.args} - inside
    stand_ins = {node: build.variable(resizer(in_own_steps)(node.shape), node.dtype) for node in read}
    used = {*graph.outputs, *(arg for node in nodes if node not in inside for arg in node.args)}
    roots = tuple(node for node in nodes if node in inside and node in used)
    own_graph = change(Graph(graph.inputs, resizer(in_own_steps, dict(stand_ins))(roots)))
    known: dict[Node, Node] = {}
    back, changed = (
        resizer(lambda size: size.xreplace({TIME: length}), known),
        dict(zip(roots, own_graph.outputs, strict=True)),
    )
    done: dict[Node, Node] = {}
    for node in nodes:
        if node in changed:
            done[node] = back(changed[node])
        elif node not in inside:
            done[node] = rebuild(node, [done[arg] for arg in node.args])
            known |= {stand_ins[node]: done[node]} if node in stand_ins else {}
    return replace(graph, taps={}).mapped(done)


def _enclosed(node: Node) -> Node | None:
    if _has_slots(node.shape) or not (node.is_(ops.AttendToCaches) or any(_has_slots(arg.shape) for arg in node.args)):
        return None

    def is_given(part: Node) -> bool:
        return part is not node and not _has_slots(part.shape) and not _counts_steps(part) and not part.is_constant

    given = tuple(filter(is_given, walk([node], stop=is_given)))
    return OnCaches(_Region(node, given), node.shape, node.dtype)(*given)


def _has_slots(shape: Sequence[Dim]) -> bool:
    symbols = {symbol for size in shape if not is_static(size) for symbol in size.free_symbols} - {BATCH, TIME}
    return any(symbol.name.startswith(CAPACITY.name) for symbol in symbols)


def _counts_steps(node: Node) -> bool:
    """The places in a cache must be valid even before the first step, so they come from the cache's own position."""
    return node.is_(ops.Iota) or (node.is_(ops.View, ops.Expand) and _counts_steps(node.args[0]))
