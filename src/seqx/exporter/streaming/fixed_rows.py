"""The states of a model whose batch is a fixed number, so that no axis is known to be the batch.

A file's states all have the batch first. So each row holds a copy of the whole state, and the graph reads the first.
"""

from dataclasses import replace

from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph, StateSlot, transform


def copy_to_rows(graph: Graph, rowless: dict[Node, Node], batch: int) -> Graph:
    """Where every element starts alike and the first axis is as long as the batch, the rows share the state out."""
    values, done, states = {past: value for value, past in rowless.items()}, {}, list[StateSlot]()
    for state in graph.states:
        value = values[state.past]
        is_shared_out = value.shape[:1] == (batch,) and not isinstance(state.initial, tuple)
        shape = value.shape if is_shared_out else (batch, *value.shape)
        past = build.graph_input(f"past.{state.name}", shape, value.dtype)
        done[value] = past if is_shared_out else build.select(past, 0, 0)
        axis = state.cache_axis and state.cache_axis - is_shared_out
        states.append(replace(state, past=past, present=build.broadcast(state.present, shape), cache_axis=axis))
    graph = replace(graph, states=tuple(states))
    return graph.mapped(transform(graph.roots, done, lambda old, new: None))
