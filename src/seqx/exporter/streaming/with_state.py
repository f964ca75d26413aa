"""Gives a graph its state: step for step if the model allows that, and otherwise by hops."""

import logging
from contextlib import suppress

from seqx.exporter.ir.dims import BATCH
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.stages import run
from seqx.exporter.streaming.hops.stream_by_hops import plan_hops, stream_by_hops
from seqx.exporter.streaming.keys.fuse_cached import fuse_cached
from seqx.exporter.streaming.make_stateful import make_stateful
from seqx.runtime.manifest import Manifest

_log = logging.getLogger(__name__)


def with_state(graph: Graph, manifest: Manifest, kernels: bool, assumes_remainder: bool) -> tuple[Graph, Manifest]:
    """The manifest gains the hop and what goes with it, but not the states. Raises `NotStreamable`."""
    fixed_batch = None if any(BATCH in node.shape for node in graph.inputs) else manifest.min_batch
    plain = None
    try:
        if not assumes_remainder:  # or its sizes would hold only for chunks that have it too
            return _step_for_step(graph, manifest.max_length, fixed_batch, kernels), manifest
    except NotStreamable as reason:
        plain = reason
    try:
        plan = plan_hops(graph, manifest, kernels)
        return run(stream_by_hops, plan.graph, plan, fixed_batch), plan.manifest
    except NotStreamable as reason:
        # Of an obstacle to both, the first attempt knows more.
        if plain and plain.node.origin == reason.node.origin:
            raise plain from None
        raise
    except Exception as fault:  # a fault here must not cost the model its file for whole sequences
        _log.debug("Streaming by hops failed.", exc_info=True)
        raise NotStreamable(graph.outputs[0], f"could not be streamed, by a fault in seqx: {fault!r}") from fault


def _step_for_step(graph: Graph, max_length: int | None, fixed_batch: int | None, kernels: bool) -> Graph:
    """A fusion must not be what keeps a model from streaming."""
    if kernels and (fused := run(fuse_cached, graph, max_length)).roots != graph.roots:
        with suppress(NotStreamable):
            return run(make_stateful, fused, max_length, fixed_batch)
    return run(make_stateful, graph, max_length, fixed_batch)
