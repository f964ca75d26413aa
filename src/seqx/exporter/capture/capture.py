"""From a model and its example to a graph, and the limits within which that graph is known to be the model."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from seqx import calling
from seqx.calling.preserving import WeightGuard
from seqx.calling.scripts import as_python
from seqx.errors import ExportError, InputError
from seqx.exporter.capture.audit.comparing import Comparer, Disagreement
from seqx.exporter.capture.audit.cuts import audit_cuts
from seqx.exporter.capture.audit.limits import Audit
from seqx.exporter.capture.conditions import Limits
from seqx.exporter.capture.opaque.translating import Translated, translate_opaque
from seqx.exporter.capture.recorder import Recorder, Trace, Way
from seqx.exporter.capture.tracer import READS_A_VALUE
from seqx.exporter.capture.values.assertions import enforce
from seqx.exporter.example import Example
from seqx.exporter.ir.rewrite import Graph
from seqx.idioms.corrections import FIRST_OF_TIES, SETTLED
from seqx.idioms.gradients import WITH_GRADIENTS, as_with_gradients
from seqx.idioms.repeated_calls import Caller
from seqx.runtime.calls import Calls
from seqx.runtime.manifest import Route

_ONE_AT_A_TIME = threading.RLock()  # a capture changes globals, and must find them as it left them
_Audited = tuple[Trace, Translated, Audit, Limits]


@dataclass(frozen=True)
class Captured:
    graph: Graph
    routes: dict[str, Route]  # of each output, by name
    limits: Limits
    one_step_differs: bool  # from the first step of a longer sequence, as far as is known
    notes: tuple[str, ...]
    adjustments: tuple[str, ...]
    opset: int | None  # the least that its ONNX needs, from the one that was asked for
    calls: Calls | None = None  # of a model that keeps state between them


@contextmanager
def capturing(model: torch.nn.Module) -> Iterator[None]:
    with _ONE_AT_A_TIME, calling.evaluating(model), as_python():
        yield


def capture(
    model: torch.nn.Module,
    example: Example,
    keep: Sequence[str] | None,
    guard: WeightGuard,
    synthetic: bool,
    max_length: int | None,
    unrolls: bool = False,
    opset: int | None = 17,
) -> Captured:
    """`unrolls` is for a step graph, which has no control flow, and so keeps its loops with a fixed count unrolled.

    With no opset, the graph is for TorchScript.
    """
    with capturing(model):
        recorder = Recorder(model, example, keep, guard)
        try:
            return _captured(recorder, synthetic, max_length, unrolls, opset)
        except ExportError:
            if recorder.gradient_askers:
                with suppress(ExportError, InputError), as_with_gradients(model, recorder.gradient_askers):
                    other = _captured(Recorder(model, example, keep, guard), synthetic, max_length, unrolls, opset)
                    return replace(other, notes=(*other.notes, WITH_GRADIENTS))
            raise


def _captured(
    recorder: Recorder, synthetic: bool, max_length: int | None, unrolls: bool, opset: int | None
) -> Captured:
    if unrolls:
        recorder.loop_plan.unroll_all()
    while True:
        try:
            trace, translated, audit, limits = _established(recorder, synthetic, max_length, opset)
            break
        except ExportError as refusal:
            if not recorder.loop_plan.unroll_after(refusal):  # lifting a loop must not cause a refusal
                recorder.substitutes.withdraw(refusal)
    graph, unchecked = enforce(translated.graph, trace.tracer.assertions)
    swaps = recorder.substitutes
    ties = [FIRST_OF_TIES] * any(call.op in SETTLED for call in trace.tracer.ledger.entries)
    notes, adjustments = (*swaps.notes, *translated.notes, *unchecked), (*swaps.adjustments, *ties)
    return Captured(graph, trace.routes, limits, audit.one_step_differs, notes, adjustments, translated.opset)


def _established(recorder: Recorder, synthetic: bool, max_length: int | None, opset: int | None) -> _Audited:
    """The path that the model takes for its user, unless that reads values and it keeps another for exporters.

    That one has no branch, so it is smaller and likelier to stream. If it fails, the first is followed after all.
    """

    def trace(way: Way, follows_values: bool) -> Trace:
        recorder.follows_values = lambda *_: follows_values
        found = recorder.trace(way)
        # The audit traces the other path too. It takes the example's values there, but for the reads that both have.
        if way.compiling:
            recorder.follows_values = lambda asked, site: asked.compiling or site in found.tracer.followed_at
        found.tracer.sizes.limits()
        return found

    def audited(found: Trace) -> _Audited:
        translated = translate_opaque(found.graph, found.tracer.sizes, opset)
        audit = Audit(recorder, found, synthetic, max_length)
        limits = audit.limits()
        _compare_cached_lengths(recorder, found, synthetic, limits)
        if isinstance(caller := recorder.model, Caller) and caller.calls.any_multiple:
            limits = audit_cuts(caller, recorder, found, limits, synthetic, max_length)
        return found, translated, audit, limits

    if not recorder.asks_if_compiling:
        return audited(trace(Way(), follows_values=True))
    try:
        plain = trace(Way(), follows_values=False)
    except ExportError as error:
        reads_values = READS_A_VALUE in str(error)
    else:
        return audited(plain)
    try:
        return audited(trace(Way(compiling=True), follows_values=True))
    except ExportError:
        if reads_values:
            with suppress(ExportError):
                return audited(trace(Way(), follows_values=True))
        raise


def _compare_cached_lengths(recorder: Recorder, trace: Trace, synthetic: bool, limits: Limits) -> None:
    """What a cache held before the export need not be what the model would compute for it."""
    for length in filter(limits.takes_length, sorted(recorder.caches.known_sizes)):
        try:
            Comparer(recorder, trace, synthetic, limits.fitted_length).agree_at(limits.fitted_batch(1), length)
        except Disagreement as found:
            raise ExportError(
                f"{recorder.caches.line} finds another value in its cache than it would compute. {found}"
            ) from None
