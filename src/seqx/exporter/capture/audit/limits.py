"""Establishes for which sizes a trace is the model.

A trace stands for every size only if the model takes that one path at them all. So the model is also run for real, and
its other paths are traced for their limits. What stays in doubt is compared at a long length, which is then the limit.
"""

from dataclasses import replace

from seqx.errors import ExportError
from seqx.exporter.capture.audit.comparing import Comparer, Disagreement
from seqx.exporter.capture.audit.far_paths import FARTHEST, is_same_path, never_turn
from seqx.exporter.capture.conditions import HUGE, Limits, Tied
from seqx.exporter.capture.ledger import Gap
from seqx.exporter.capture.location import Site, error_line
from seqx.exporter.capture.loops.lift_loops import lift_loops
from seqx.exporter.capture.loops.row_nodes import ROWS_RUN
from seqx.exporter.capture.recorder import Recorder, Trace, Way
from seqx.exporter.example import Example
from seqx.exporter.ir.dims import BATCH, TIME, is_static
from seqx.exporter.ir.rewrite import Graph

_SHORTEST_AUDIT = 8
_LONG_AUDIT = 4096
_MOST_STRETCHES = 6  # of lengths, on another path, that are traced one by one
_LONGEST_STRETCH = 1025  # that is run for real, unless a maximum length asks for more
_OTHER_DIGITS = ("7", "1234567890")


class Audit:
    def __init__(self, recorder: Recorder, trace: Trace, synthetic: bool, max_length: int | None) -> None:
        self._recorder, self._trace, self._max_length = recorder, trace, max_length
        self._limits = trace.tracer.sizes.limits() & _of_example(recorder.example)
        self._comparer = Comparer(recorder, trace, synthetic, self._within)
        self._batch = recorder.example.batch
        self._doubts = {self._batch: list(trace.tracer.doubts.values())}  # by the batch at which they arise
        self._compared_by_value: dict[int, tuple[int, list[Graph]]] = {}  # by batch: how far, and the path's graphs
        self.one_step_differs = False
        self._traced_sites = set(trace.tracer.ledger.visited)
        self._special = set(trace.tracer.sizes.differ_at_one)

    def limits(self) -> Limits:
        trace, steps = self._trace, max((len(loop.steps) for loop in self._trace.tracer.loops), default=0)
        length = self._within(max(_SHORTEST_AUDIT, steps + 2))
        self._refuse_reading_digits()
        if trace.way.compiling:
            self._follow(Way(guesses=True), self._batch)
        self._audit_batch(self._batch, length, has_own_path=trace.way.compiling)
        if self._limits.min_batch == 1 < self._batch:
            self._audit_batch(1, length, has_own_path=trace.way.compiling or BATCH in self._special)
        if any(loop.computes_with_index and is_static(loop.count) for loop in trace.tracer.loops):
            self._compare(self._batch, length, by_value=True)  # where tensors and Python differ, it is unrolled
        if any(loop.is_over_rows for loop in trace.tracer.loops):
            self._compare(self._limits.fitted_batch(2 * ROWS_RUN), length, by_value=True)
        if not self._comparer.runs:
            error = self._comparer.failure
            raise ExportError(f"The model fails at {error_line(error)} when it is run again to be audited: {error!r}")
        runs = self._comparer.runs
        if self._limits.takes_length(1) and not self._limits.fixed_length:
            self._audit_one_step()
        if self._comparer.runs == runs and length == self._recorder.example.length:
            others = {self._within(length + gap * self._limits.length_period) for gap in (1, -1)} - {length}
            self._require_a_run(TIME.name, [(self._batch, other) for other in sorted(others)])
        if self._limits.min_batch == self._batch != self._limits.max_batch:
            self._require_a_run(BATCH.name, [(self._batch + 1, length)])
        for batch, doubts in self._doubts.items():
            if doubt := next((doubt for doubt in doubts if not self._is_settled(batch, doubt)), None):
                self._audit_long(batch, doubt)
        return self._limits

    def _require_a_run(self, axis: str, sizes: list[tuple[int, int]]) -> None:
        """An op may need its one size without a condition to show for it, as a convolution does of its channels."""
        runs = self._comparer.runs
        for batch, length in sizes:
            if self._comparer.runs == runs:
                self._compare(batch, length)
        if sizes and self._comparer.runs == runs:
            error = self._comparer.failure
            raise Tied(f"{error_line(error)} fails at other sizes than the example's: {error!r}", axis)

    def _within(self, length: int) -> int:
        return self._limits.fitted_length(length)

    def _audit_batch(self, batch: int, length: int, has_own_path: bool) -> None:
        follows = batch == 1 and BATCH in self._special
        if follows:
            self._follow(Way(guesses=True, ones=frozenset([BATCH])), 1)
        self._compare(batch, self._within(length))
        unseen = self._unseen()
        if has_own_path:  # it may differ by a slice, which no ledger holds
            self._compare(batch, self._within(max(length, 2 * self._limits.min_length)), by_value=True)
        if unseen and batch == 1 < self._batch and not follows:  # as when `squeeze` has dropped the batch
            self._special.add(BATCH)
            self._audit_batch(1, length, has_own_path=True)
        elif unseen:
            doubt = f"{unseen[0]} runs only when the model is not being traced, so its limits are unknown."
            self._doubts.setdefault(batch, []).append(doubt)

    def _unseen(self) -> list[Site]:
        """Where the latest real run went and no trace did. Tests of values lead anywhere, and are compared instead."""
        reads_values = self._trace.way.compiling or self._trace.tracer.ledger.counts_with_tensors
        return [] if reads_values else sorted(self._comparer.visited - self._traced_sites, key=str)

    def _compare(self, batch: int, length: int, by_value: bool = False) -> None:
        try:
            if by_value:
                self._comparer.agree_at(batch, length)
            elif doubt := self._comparer.compare(batch, length):
                self._doubts.setdefault(batch, []).append(doubt)
        except Disagreement as found:
            raise (Tied(str(found), BATCH.name) if batch < self._batch else ExportError(str(found))) from None

    def _audit_one_step(self) -> None:
        try:
            for batch in dict.fromkeys((self._batch, self._limits.fitted_batch(1))):
                self._comparer.compare(batch, 1)
                if TIME in self._special:
                    self._comparer.agree_at(batch, 1)
        except Disagreement as found:
            self.one_step_differs = True
            self._narrow(Limits(min_length=2, causes={"min_length": f"The length is at least 2. {found}"}))
            return
        if TIME in self._special and (other := self._other(Way(guesses=True, ones=frozenset([TIME])))):
            self._narrow(Limits().taking(other[1], "max_batch"))

    def _audit_long(self, batch: int, doubt: str) -> None:
        wanted = self._within(self._max_length or max(_LONG_AUDIT, self._recorder.example.length))
        try:
            length = self._comparer.compare_far(batch, self._within(1), wanted, insist=bool(self._max_length))
        except Disagreement as found:
            raise ExportError(f"{doubt}\n{found}") from None
        note = f"The length is at most {length}, which is how far the model was compared; max_length sets that. {doubt}"
        self._narrow(Limits(max_length=length, causes={"max_length": note}))

    def _refuse_reading_digits(self) -> None:
        """Text with a size in it may be shown, but must not steer the model."""
        tracer = self._trace.tracer
        for digits in _OTHER_DIGITS if tracer.sizes.written_at else ():
            other = self._recorder.trace(replace(self._trace.way, digits=digits)).tracer
            if Gap.between(other.ledger, tracer.ledger) or other.sizes.limits() != tracer.sizes.limits():
                raise ExportError(
                    f"{tracer.sizes.written_at} makes text of a size, and the model acts on that text, which a graph "
                    "cannot follow. Compare the number."
                )

    def _other(self, way: Way) -> tuple[Trace, Limits] | None:
        try:
            trace = self._recorder.trace(way)
            return trace, trace.tracer.sizes.limits()
        except ExportError as error:
            if TIME not in way.ones:
                when = "at batch 1" if way.ones else "when it is not being exported"
                cause = str(error).partition("\n")[0]
                batch = 1 if way.ones else self._batch
                self._doubts.setdefault(batch, []).append(f"Its path {when} cannot be traced: {cause}")
            return None

    def _follow(self, way: Way, batch: int) -> None:
        """Another path has limits of its own. Past each, the model is compared again, and the limit may move on."""
        if not (first := self._other(way)):
            return
        known, graphs = self._absorb(first[0], batch, first[1]), [first[0].graph]
        for _ in range(_MOST_STRETCHES):
            other = known.other_remainder(self._recorder.example.length)
            any_size = Limits().taking(self._limits, "length_period")  # a path at another remainder says nothing
            if known.min_length > max(self._limits.fitted_length(1), 2):
                name, length = "min_length", any_size.fitted_length(known.min_length - 1)
            elif other and self._limits.takes_length(other):
                name, length = "length_period", other
            elif known.max_length and known.max_length < self._within(self._max_length or HUGE):
                name, length = "max_length", replace(any_size, min_length=known.max_length + 1).fitted_length(1)
            else:
                break
            if name == "max_length" and (beyond := self._same_beyond(way, batch, length)):
                self._compared_by_value.setdefault(batch, (length - 1, graphs))
            elif beyond := self._agrees_beyond(way, batch, length, graphs):
                self._compared_by_value.pop(batch, None)
            else:
                break
            if name == "length_period":
                known = known.with_remainders_of(beyond) & beyond.taking(Limits(), name)
            else:
                known = known.taking(beyond, name) & Limits().taking(beyond, "length_period")
        self._narrow(known if known.min_length > 2 else known.taking(Limits(), "min_length"))

    def _same_beyond(self, way: Way, batch: int, length: int) -> Limits | None:
        """The limits of the path at this length, if its graph is the trace's. It is found on small tensors."""
        try:
            trace = self._recorder.trace(replace(way, pretend=length))
            tracer = trace.tracer
            graph, beyond = lift_loops(trace.graph, tracer.loops, tracer.sizes), tracer.sizes.limits()
            reads = {call.site for call, entry in tracer.ledger.entries.items() if entry.answers}
            if tracer.doubts or not reads <= self._traced_sites or tracer.sizes.differ_at_one - self._special - {TIME}:
                return None
            if not is_same_path(self._trace.graph, graph, beyond.max_length or max(FARTHEST, length), bool(way.ones)):
                return None
            if length <= _LONGEST_STRETCH and not self._agrees_within(batch, length, beyond):
                return None
        except (ExportError, Disagreement):
            return None
        self._traced_sites |= tracer.ledger.visited
        return beyond

    def _agrees_beyond(self, way: Way, batch: int, length: int, graphs: list[Graph]) -> Limits | None:
        """The limits of the path at this length, if a real run there agrees with the trace. `graphs` gains its own."""
        if length > max(self._max_length or _LONGEST_STRETCH, self._recorder.example.length):
            return None
        try:
            trace = self._recorder.trace(replace(way, length=length))
            beyond = trace.tracer.sizes.limits()
            # What a slice drops may not show in a probe's values.
            if trace.tracer.sizes.cuts - self._trace.tracer.sizes.cuts or not self._agrees_within(
                batch, length, beyond
            ):
                return None
        except (ExportError, Disagreement):
            return None
        graphs.append(trace.graph)
        return self._absorb(trace, batch, beyond)

    def _agrees_within(self, batch: int, length: int, stretch: Limits) -> bool:
        return self._comparer.agree_at(batch, (self._limits & stretch).fitted_length(length * 5 // 4))

    def _is_settled(self, batch: int, doubt: str) -> bool:
        """A test of positions that one path lacks does no harm if it turns only where the two paths are one."""
        batch = batch if BATCH in self._special else self._batch  # or else one row takes the same path as several
        if batch not in self._compared_by_value or doubt not in self._comparer.near:
            return False
        longest, graphs = self._compared_by_value[batch]
        return never_turn(self._comparer.near[doubt], [self._trace.graph, *graphs], longest)

    def _absorb(self, trace: Trace, batch: int, limits: Limits) -> Limits:
        self._doubts.setdefault(batch, []).extend(trace.tracer.doubts.values())
        self._traced_sites |= trace.tracer.ledger.visited
        self._special |= trace.tracer.sizes.differ_at_one
        return limits

    def _narrow(self, other: Limits) -> None:
        self._limits = self._limits & other


def _of_example(example: Example) -> Limits:
    limits = Limits(min_batch=example.least_batch, max_batch=None if example.varies(BATCH.name) else example.batch)
    return (
        limits if example.varies(TIME.name) else replace(limits, min_length=example.length, max_length=example.length)
    )
