"""Shows that a clamp never acts, where no probe can cross it: after a `tanh` or a normalisation, say."""

from contextlib import suppress

import sympy

from seqx.errors import ExportError
from seqx.exporter.capture.ledger import Call, Gap, Ledger
from seqx.exporter.capture.recorder import Recorder, Trace, Way
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.passes.value_ranges import value_range


class DeadClamps:
    def __init__(self, recorder: Recorder, trace: Trace) -> None:
        self._recorder, self._trace = recorder, trace
        self._others: dict[frozenset[sympy.Symbol], Trace | None] = {}

    def in_trace(self, call: Call) -> bool:
        return _never_acts(self._trace, call)

    def in_run(self, call: Call, run: Ledger, batch: int, length: int) -> bool:
        """The run's path is traced for that, if it is the one for a batch or a length of 1."""
        ones = frozenset(symbol for symbol, size in ((BATCH, batch), (TIME, length)) if size == 1)
        if ones and ones not in self._others:
            self._others[ones] = None
            with suppress(ExportError):
                self._others[ones] = self._recorder.trace(Way(ones=ones))
        other = self._others.get(ones)
        return other is not None and not Gap.between(run, other.tracer.ledger) and _never_acts(other, call)


def _never_acts(trace: Trace, call: Call) -> bool:
    clamps = trace.tracer.clamps.get(call, set())
    ranges = ((value_range(node), low, high) for node, low, high in clamps)
    return bool(clamps) and all(low <= least and most <= high for (least, most), low, high in ranges)
