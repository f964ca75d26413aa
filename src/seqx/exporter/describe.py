"""The parts of a manifest that are read off the graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import sympy
import torch

from seqx.errors import InputError
from seqx.exporter.example import Example, dtype_name
from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import BATCH, CAPACITY, TIME, capacity_for, is_static, mentions, spell
from seqx.exporter.ir.node import Node, Origin, walk
from seqx.exporter.ir.rewrite import Graph, StateSlot
from seqx.exporter.passes.keep_last_step import time_axis
from seqx.exporter.passes.reject_negative_ids import wraps
from seqx.ops.signatures import SOFTMAX_ATTENTION
from seqx.parity.probes import describe
from seqx.runtime.hops import hops_run
from seqx.runtime.manifest import Input, Manifest, Output, Route, State

_INDEX_TYPES = (torch.int32, torch.int64)


def inputs_of(graph: Graph, example: Example, synthetic: bool) -> tuple[Input, ...]:
    sizes = {node: node.args[0].shape[op.axis] for node in graph.nodes() if (op := node.as_(ops.Gather))}
    lookups = {node: rows for node, rows in sizes.items() if is_static(rows)}
    specs = [_with_ids(spec, node, lookups) for spec, node in zip(example.inputs, graph.inputs, strict=True)]
    return tuple(
        replace(spec, sampler=describe(value.cpu().numpy(), spec, synthetic))
        for spec, value in zip(specs, example.values, strict=True)
    )


def _with_ids(spec: Input, source: Node, lookups: Mapping[Node, int]) -> Input:
    """Only a table that gets every element as it is can rule a value out."""

    def reached(passes: Callable[[Node], bool]) -> list[Node]:
        return [node for node in lookups if source in walk([node.args[1]], stop=lambda part: not passes(part))]

    tables = reached(lambda part: part.is_(ops.Layout, ops.Cast))
    if source.dtype.is_floating_point or not tables:
        return spec
    spec = replace(spec, vocabulary=min(lookups[table] for table in tables))
    types = torch.iinfo(torch.uint8 if source.dtype is torch.bool else source.dtype)
    least, greatest = types.min, types.max
    for table in reached(_keeps_every_id):
        least, greatest = max(least, -lookups[table] if wraps(table) else 0), min(greatest, lookups[table] - 1)
    return spec if (least, greatest) == spec.bounds else replace(spec, id_range=(least, greatest))


def _keeps_every_id(node: Node) -> bool:
    return node.dtype in _INDEX_TYPES if node.is_(ops.Cast) else node.is_(ops.Layout) and not node.is_(ops.Narrow)


def outputs_of(
    graph: Graph, routes: Mapping[str, Route], inputs: tuple[Input, ...], last_only: bool
) -> tuple[Output, ...]:
    """`graph` still gives every step."""
    outputs = []
    for (name, route), node in zip(routes.items(), graph.outputs, strict=True):
        last_of = time_axis(node) if last_only else None
        shape = node.shape if last_of is None else (*node.shape[:last_of], 1, *node.shape[last_of + 1 :])
        scores = "logits" in name or (
            _ends_in_projection(node) and node.shape[-1:] in {(i.vocabulary,) for i in inputs}
        )
        outputs.append(Output(name, dtype_name(node.dtype), spell(shape), route, scores and node.rank > 1, last_of))
    return tuple(outputs)


def _ends_in_projection(node: Node) -> bool:
    node = node.args[-1] if node.is_(ops.AfterCounts) else node
    while node.is_(ops.Binary, ops.View, ops.Reshape, ops.Narrow, ops.Cast, ops.LogSoftmax, ops.Tanh):
        varying = [arg for arg in node.args if not arg.is_constant]
        if len(varying) != 1:
            return False
        node = varying[0]
    return node.is_(ops.Matmul)


def states_of(graph: Graph, sizes: Mapping[sympy.Symbol, int]) -> tuple[State, ...]:
    """`sizes` has the capacities that are fixed."""

    def described(state: StateSlot) -> State:
        sizes_here = {capacity_for(state.window): CAPACITY, **sizes}
        shape = spell((BATCH, *(sizes_here.get(size, size) for size in state.past.shape[1:])))
        cache = state.is_cache, state.cache_axis or 1, state.window
        return State(state.name, dtype_name(state.past.dtype), shape, state.initial, *cache)

    return tuple(map(described, graph.states))


def step_capacities(graph: Graph, manifest: Manifest) -> dict[sympy.Symbol, int]:
    """How many slots each cache of a step file has."""
    windows = {state.window for state in graph.states if state.is_cache}
    if None in windows and not manifest.max_length:
        raise InputError("A step graph of an attention model has a cache of fixed size. Give it with --max-length.")
    slots, hops = manifest.hop_slots, hops_run(manifest, manifest.max_length or 0, ended=True)
    return {capacity_for(window): window - 1 + slots if window else hops * slots for window in windows}


def context_of(graph: Graph) -> int | None:
    """The longest reach of a convolution or shift, in steps."""
    return max(filter(None, (node.op.reach(node) for node in graph.nodes())), default=None)


def fusions_of(graph: Graph) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A line for each fused op, and one for each loop that has none."""
    fused, unfused = [], []
    for node in graph.nodes():
        module = node.origin.module or "model"
        if op := node.as_(ops.Fused):
            fused.append(f"{module}: {op.signature.name}")
        elif (network := node.as_(ops.Network)) and (kernel := network.kernel(node)):
            fused.append(f"{module}: {kernel.name}")
        elif scan := node.as_(ops.Scan):
            unfused.append(f"{module}: the loop at {node.origin.line} stays a Scan: {scan.body.why_unfused}")
    return tuple(fused), tuple(unfused)


def with_softmax(fused: tuple[str, ...], graph: Graph) -> tuple[str, ...]:
    """The lines of the other fused ops, and those of the softmax attention, which is fused last."""
    ending = f": {SOFTMAX_ATTENTION.name}"
    others = (line for line in fused if not line.endswith(ending))
    return (*others, *(line for line in fusions_of(graph)[0] if line.endswith(ending)))


def unrolled_loops(graph: Graph) -> tuple[str, ...]:
    """A note for each line that picks several fixed steps, as `for t in range(self.steps)` does."""
    picked: dict[Origin, set[int]] = defaultdict(set)
    for node in graph.nodes():
        if (cut := node.as_(ops.Narrow)) and cut.is_fixed and mentions(node.args[0].shape[cut.axis], TIME):
            picked[node.origin].add(cut.start)
    return tuple(
        f"{origin} reads {len(steps)} fixed steps, so its loop is unrolled. Loop over the input's length to get a scan."
        for origin, steps in picked.items()
        if len(steps) > 2
    )
