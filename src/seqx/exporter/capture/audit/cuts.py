"""Holds a model that is called many times, and keeps its state, to the trace of one long call."""

from dataclasses import replace

from seqx.calling.holders import attribute_set
from seqx.exporter.capture.audit.comparing import Comparer, Disagreement
from seqx.exporter.capture.conditions import Limits
from seqx.exporter.capture.ledger import Ledger
from seqx.exporter.capture.recorder import Recorder, Trace
from seqx.idioms.repeated_calls import Caller, even_cuts, uneven_cuts

_FEW_CALLS, _MANY_CALLS = 9, 4096


class DependsOnCuts(Exception):
    """Several calls are not shown to give what one does. No fixed size cures that, so it is no `ExportError`."""


def audit_cuts(
    caller: Caller, recorder: Recorder, trace: Trace, limits: Limits, synthetic: bool, max_length: int | None
) -> Limits:
    """What the model does only between its calls shows in a ledger, as another path would."""
    comparer, unit = Comparer(recorder, trace, synthetic, limits.fitted_length), caller.calls.length
    batch, length = recorder.example.batch, limits.fitted_length(max(_FEW_CALLS * unit, 2 * limits.min_length))
    try:
        with attribute_set(caller, "cutting", uneven_cuts):
            doubt = comparer.compare(batch, length)
            if not comparer.runs or not comparer.agree_at(batch, length):
                raise Disagreement("The model fails in some of them.")
            _refuse_work_between_calls(recorder, trace, batch, length)
        if caller.moving:
            doubt = f"`{caller.moving[0]}` moves on with each call. Keep counters in tensors, and caches at one size."
        if not doubt:
            return limits
        with attribute_set(caller, "cutting", even_cuts):
            wanted = limits.fitted_length(max_length or _MANY_CALLS * unit)
            length = comparer.compare_far(batch, length, wanted, insist=bool(max_length))
    except Disagreement as found:
        cause = str(found).partition(" Use one path")[0]
        raise DependsOnCuts(f"Several calls are not known to equal one long call. {cause}") from None
    note = f"The length is at most {length}, which is how far its calls were compared; max_length sets that. {doubt}"
    return limits & Limits(max_length=length, causes={"max_length": note})


def _refuse_work_between_calls(recorder: Recorder, trace: Trace, batch: int, length: int) -> None:
    """Arithmetic on the state that one call lacks, such as a slight decay, adds up beyond what any probe shows.

    A later call may do the first one's work on another line, as it must if the first gets None for its state.
    """
    captured, real = trace.tracer.ledger, Ledger()
    recorder.run([value for _, value in replace(recorder.example, length=length).tensors(batch)], trace.routes, real)
    traced = captured.live(captured.followed)
    kinds = {(call.op, numbers) for call, entry in traced.items() for numbers in entry.numbers}
    for call, entry in real.live().items():
        is_a_twin = call not in captured.entries and all((call.op, numbers) in kinds for numbers in entry.numbers)
        if entry.on_input and call not in traced and not is_a_twin:
            raise Disagreement(f"The `{call.op}` at {call.site} acts only from one call to the next.")
