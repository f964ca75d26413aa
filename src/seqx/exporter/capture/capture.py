"""From a model and its example to a graph, and the limits within which that graph is known to be the model."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from seqx import calling
from seqx.calling.preserving import WeightGuard
from seqx.calling.scripts import as_python
from seqx.errors import ExportError
from seqx.exporter.capture.audit.limits import Audit
from seqx.exporter.capture.recorder import Recorder, Trace, Way
from seqx.exporter.capture.sizes import Limits
from seqx.exporter.example import Example
from seqx.exporter.ir.rewrite import Graph
from seqx.idioms.corrections import FIRST_OF_TIES, SETTLED
from seqx.runtime.manifest import Route

_ONE_AT_A_TIME = threading.RLock()  # a capture changes globals, and must find them as it left them


@dataclass(frozen=True)
class Captured:
    graph: Graph
    routes: dict[str, Route]  # of each output, by name
    limits: Limits
    one_step_differs: bool  # from the first step of a longer sequence, as far as is known
    notes: tuple[str, ...]
    adjustments: tuple[str, ...]


def capture(
    model: torch.nn.Module,
    example: Example,
    keep: Sequence[str] | None,
    guard: WeightGuard,
    synthetic: bool,
    max_length: int | None,
    unrolls: bool = False,
) -> Captured:
    """`unrolls` is for a step graph, which has no control flow, and so keeps its loops with a fixed count unrolled."""
    with _ONE_AT_A_TIME, calling.evaluating(model), as_python():
        recorder = Recorder(model, example, keep, guard)
        if unrolls:
            recorder.loop_plan.unroll_all()
        while True:
            try:
                trace = _trace(recorder)
                audit = Audit(recorder, trace, synthetic, max_length)
                limits = audit.limits()
                break
            except ExportError:
                if not recorder.loop_plan.unroll_all():  # lifting a loop with a fixed count must not cause a refusal
                    raise
    swaps = recorder.substitutes
    ties = [FIRST_OF_TIES] * any(call.op in SETTLED for call in trace.tracer.ledger.entries)
    return Captured(
        trace.graph, trace.routes, limits, audit.one_step_differs, tuple(swaps.notes), (*swaps.adjustments, *ties)
    )


def _trace(recorder: Recorder) -> Trace:
    """The path that the model takes for its user or, failing that, the one that it keeps for exporters."""
    try:
        trace = recorder.trace(Way())
        trace.tracer.sizes.limits()
        return trace
    except ExportError:
        if not recorder.asks_if_compiling:
            raise
    return recorder.trace(Way(compiling=True))
