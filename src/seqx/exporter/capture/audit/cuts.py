"""Holds a model that is called many times, and keeps its state, to the trace of one long call."""

from seqx.calling.holders import attribute_set
from seqx.exporter.capture.audit.comparing import Comparer, Disagreement
from seqx.exporter.capture.conditions import Limits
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
