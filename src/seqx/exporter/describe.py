"""The parts of a manifest that are read off the graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from seqx.exporter.example import Example, dtype_name
from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import CAPACITY, TIME, Dim, bind, is_static, mentions, spell, tidy
from seqx.exporter.ir.node import Node, Origin, walk
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.passes.keep_last_step import time_axis
from seqx.exporter.passes.reject_negative_ids import wraps
from seqx.parity.probes import describe
from seqx.runtime.manifest import Input, Output, Route, State

_PASSES_ALL_IDS = ("view", "reshape", "flip", "expand", "concat")
_INDEX_TYPES = (torch.int32, torch.int64)


def inputs_of(graph: Graph, example: Example, synthetic: bool) -> tuple[Input, ...]:
    lookups = [node for node in graph.nodes() if node.op == "gather" and is_static(_rows(node))]
    specs = [_with_ids(spec, node, lookups) for spec, node in zip(example.inputs, graph.inputs, strict=True)]
    return tuple(
        replace(spec, sampler=describe(value.cpu().numpy(), spec, synthetic))
        for spec, value in zip(specs, example.values, strict=True)
    )


def _with_ids(spec: Input, source: Node, lookups: list[Node]) -> Input:
    """Only a table that gets every element as it is can rule a value out."""

    def reached(passes: Callable[[Node], bool]) -> list[Node]:
        return [node for node in lookups if source in walk([node.args[1]], stop=lambda part: not passes(part))]

    tables = reached(lambda part: part.op in (*_PASSES_ALL_IDS, "narrow", "cast"))
    if source.dtype.is_floating_point or not tables:
        return spec
    spec = replace(spec, vocabulary=min(map(_rows, tables)))
    types = torch.iinfo(torch.uint8 if source.dtype is torch.bool else source.dtype)
    least, greatest = types.min, types.max
    for table in reached(lambda part: part.op in _PASSES_ALL_IDS or (part.op == "cast" and part.dtype in _INDEX_TYPES)):
        least, greatest = max(least, -_rows(table) if wraps(table) else 0), min(greatest, _rows(table) - 1)
    return spec if (least, greatest) == spec.bounds else replace(spec, id_range=(least, greatest))


def _rows(lookup: Node) -> Dim:
    return lookup.args[0].shape[lookup.attrs[0]]


def outputs_of(
    graph: Graph, routes: Mapping[str, Route], inputs: tuple[Input, ...], last_only: bool
) -> tuple[Output, ...]:
    """`graph` still gives every step."""
    outputs = []
    for (name, route), node in zip(routes.items(), graph.outputs, strict=True):
        last_of = time_axis(node) if last_only else None
        shape = node.shape if last_of is None else (*node.shape[:last_of], 1, *node.shape[last_of + 1 :])
        scores = "logits" in name or (_ends_in_projection(node) and node.shape[-1] in {i.vocabulary for i in inputs})
        outputs.append(Output(name, dtype_name(node.dtype), spell(shape), route, scores and node.rank > 1, last_of))
    return tuple(outputs)


def _ends_in_projection(node: Node) -> bool:
    while node.op in build.BINARY | {"view", "reshape", "cast", "narrow", "log_softmax", "tanh"}:
        varying = [arg for arg in node.args if not arg.is_constant]
        if len(varying) != 1:
            return False
        node = varying[0]
    return node.op == "matmul"


def states_of(graph: Graph, capacity: int | None) -> tuple[State, ...]:
    sizes = {CAPACITY: capacity} if capacity else {}
    return tuple(
        State(
            s.name, dtype_name(s.past.dtype), spell(tuple(bind(d, sizes) for d in s.past.shape)), s.initial, s.is_cache
        )
        for s in graph.states
    )


def context_of(graph: Graph) -> int | None:
    """The longest reach of a convolution or shift, in steps."""
    reaches = []
    for node in graph.nodes():
        if recurrent.is_fused(node, "CausalConv"):
            reaches.append(node.args[1].shape[0])
        elif node.op == "concat" and is_static(history := tidy(node.shape[node.attrs[0]] - TIME)):
            reaches.append(max(history, 1) + 1)
    return max(reaches, default=None)


def fusions_of(graph: Graph) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A line for each fused op, and one for each loop that has none."""
    fused, unfused = [], []
    for node in graph.nodes():
        module = node.origin.module or "model"
        if node.op == "fused":
            fused.append(f"{module}: {node.attrs[0]}")
        elif node.op == "rnn" and (kernel := recurrent.rnn_kernel(node)):
            fused.append(f"{module}: {kernel}")
        elif node.op == "scan":
            unfused.append(f"{module}: the loop at {node.origin.line} stays a Scan: {node.attrs[0].why_unfused}")
    return tuple(fused), tuple(unfused)


def unrolled_loops(graph: Graph) -> tuple[str, ...]:
    """A note for each line that picks several fixed steps, as `for t in range(self.steps)` does."""
    picked: dict[Origin, set[int]] = defaultdict(set)
    for node in graph.nodes():
        if node.op == "narrow" and is_static(*node.attrs) and mentions(node.args[0].shape[node.attrs[0]], TIME):
            picked[node.origin].add(node.attrs[1])
    return tuple(
        f"{origin} reads {len(steps)} fixed steps, so its loop is unrolled. Loop over the input's length to get a scan."
        for origin, steps in picked.items()
        if len(steps) > 2
    )
