"""Makes everything that reaches back in time an input and an output, so that chunks equal one pass.

Each op's `stream` rule does the work. This offers the rules their nodes in order, and raises `NotStreamable` at
the first that a chunk could not compute on its own.
"""

from dataclasses import replace

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.flow import SO_FAR, Chunk, Flow, NotStreamable
from seqx.exporter.ir.node import Node, coming_from
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.streaming.expose_shifts import expose_shifts
from seqx.exporter.streaming.fixed_rows import copy_to_rows
from seqx.exporter.streaming.keys.read_keys import read_keys
from seqx.exporter.streaming.separate_rows import separate_rows
from seqx.exporter.streaming.slots import FileSlots


def make_stateful(graph: Graph, max_length: int | None = None, fixed_batch: int | None = None) -> Graph:
    """With a `max_length`, the position is kept even if the model has no use for it."""
    graph = read_keys(expose_shifts(graph), max_length).rewrite(_rows_by_last_step)
    slots = FileSlots(graph)
    done: dict[Node, Node] = {}
    flows: dict[Node, Flow | None] = {}
    for node in graph.nodes():
        with coming_from(node.origin):
            chunk = Chunk(node, [done[arg] for arg in node.args], [flows[arg] for arg in node.args], slots)
            done[node], flows[node] = chunk.streamed()
    for output in graph.outputs:
        if (flow := flows[output]) and flow is not SO_FAR and output.shape[flow.axis] != TIME:
            raise NotStreamable(output, "gives an output that does not have one entry for each step")
    if max_length:
        slots.position()
    graph = replace(graph.mapped(done), states=tuple(slots.states))
    if fixed_batch:
        return copy_to_rows(graph, slots.rowless, fixed_batch)
    return separate_rows(graph, slots.rowless, slots.batch_within)


def _rows_by_last_step(node: Node) -> Node | None:
    """Rows of a table that the length picks, as in `table[:time][-1]`, would pass for a constant. So look them up."""
    if not (cut := node.as_(ops.Narrow)) or not cut.reads_length(node):
        return None
    last = build.narrow(build.iota(TIME), 0, TIME - 1, TIME)
    rows = ops.Add.of(ops.Mul.of(build.iota(node.shape[cut.axis]), cut.step), cut.start - (TIME - 1))
    return build.gather(node.args[0], ops.Add.of(last, rows), cut.axis)
