"""Compares a trace with real runs of its model, first by the operations that each made and then by their values."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from seqx.calling.precision import as_pairs
from seqx.exporter import describe
from seqx.exporter.capture.audit.dead_clamps import DeadClamps
from seqx.exporter.capture.decisions import Coverage
from seqx.exporter.capture.ledger import Call, Entry, Gap, Ledger
from seqx.exporter.capture.location import Site, is_deliberate
from seqx.exporter.capture.recorder import Recorder, Trace
from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.interpret import Interpreter
from seqx.exporter.ir.node import Node, dependents, walk_deep
from seqx.parity.probes import draw
from seqx.runtime.manifest import Manifest

_TOLERANCE = 1e-3  # the parity check holds the file to its own; this one is after differences in kind
_ALWAYS, _IF_NEEDED = (1, 1e3, 1e6), (30, 1e-3, 1e-8, 1e12, 0, 1, 1, 1)
_MOST_OPERATIONS, _MOST_ELEMENTS = 400_000, 2**27
_EXTREMES = {False: (-1e30, 0, 1e30), True: (-1, 0, 2**20)}  # for a float, and for a whole number that may be a size

Inputs = Sequence[Tensor]


class Disagreement(Exception):
    """The model is not shown to compute what its trace does."""


@dataclass
class _Run:
    inputs: Inputs
    outputs: list[Tensor]
    ledger: Ledger
    coverage: Coverage
    forced: dict[Call, tuple[Any, ...]]
    captured: Ledger

    @cached_property
    def gap(self) -> Gap:
        return Gap.between(self.ledger, self.captured, one_step=self.coverage.length == 1)


class Comparer:
    """`fitted` turns any length into a near one that the model takes."""

    def __init__(self, recorder: Recorder, trace: Trace, synthetic: bool, fitted: Callable[[int], int] = int) -> None:
        self._fitted, self._dead = fitted, DeadClamps(recorder, trace)
        self._recorder, self._trace, self._captured = recorder, trace, trace.tracer.ledger
        self._manifest = Manifest(describe.inputs_of(trace.graph, recorder.example, synthetic), ())
        self._explained: set[tuple[int, Call]] = set()  # the calls that differ at a batch, and do no harm
        self._idle: set[tuple[int, Call]] = set()  # those of them that are clamps which never act
        self._paths: set[frozenset[Call]] = set()  # that the model was seen to take, and to agree on
        self.visited: set[Site] = set()  # by the latest run that `compare` made
        self._unreachable: set[Call] | None = None  # on the sides of branches that the first comparison did not take
        self.near: dict[str, list[Call]] = {}  # the tests of positions behind each doubt that `compare` gave
        self.runs = 0  # that `compare` could make
        self.failure = Exception()  # of the latest run that failed
        self._on_input = _reading_inputs(trace.graph.roots)

    def compare(self, batch: int, length: int) -> str | None:
        """Raises a Disagreement, or gives a doubt about greater lengths, or nothing."""
        run = self._run(self._draw(batch, length), length) or self._run(self._examples(batch, length), length)
        self.visited = run.ledger.visited if run else set()
        self.runs += run is not None
        if run is None:
            return None
        if [output.dim() for output in run.outputs] != [node.rank for node in self._trace.graph.outputs]:
            lines = sorted({node.origin.line for node in self._trace.graph.outputs})
            raise Disagreement(f"{_sizes(batch, length)} the result of {lines[0]} has another number of axes.")
        doubt = self._take_other_sides(run, batch)
        return (self._approaching(*self._explain(batch, length), batch, length) if run.gap else None) or doubt

    def _take_other_sides(self, run: _Run, batch: int) -> str | None:
        """A run takes one side of each branch on a value. With forced answers, the others must match the trace too."""
        captured, length = self._captured, run.coverage.length
        unseen = {call: entry for call, entry in captured.live().items() if not entry.certain}
        unseen = {call: entry for call, entry in unseen.items() if not (length == 1 and entry.late)}
        pending, tried = [run], set()
        # Forced answers may contradict each other. That excuses a difference, unless the size could be its cause.
        special = {BATCH: batch, TIME: length}
        is_special = any(special.get(size) == 1 for size in self._trace.tracer.sizes.differ_at_one)
        may_contradict = captured.repeats_tests and not is_special
        while pending:
            base = pending.pop()
            unseen = {call: entry for call, entry in unseen.items() if call.site not in base.ledger.visited}
            for call, answers in _other_answers(base.ledger, captured):
                is_check = None not in captured.passing.get(call, [None])
                if (call, answers) in tried or (len(answers) > 1 and not unseen):
                    continue
                tried.add((call, answers))
                if other := self._run(run.inputs, length, forced=(base.forced or {}) | {call: answers}):
                    extra = [*other.gap.real.keys() - run.gap.real, *other.gap.captured.keys() - run.gap.captured]
                    if (extra and not may_contradict) or (
                        is_check and len(answers) == 1 and answers[0] not in captured.passing[call]
                    ):
                        raise Disagreement(
                            f"{_sizes(batch, length)} the other side of the test at {call.site} is not what was traced"
                            f"{f', at {extra[0].site}' if extra else ''}. Use one path for every size, exported or not."
                        )
                    pending.append(other)
        self._unreachable = set(unseen) if self._unreachable is None else self._unreachable
        needs_steps = length == 1 and any(captured.entries[call].counts_steps for call in captured.followed)
        skipped = [call for call in unseen if call not in self._unreachable]
        if skipped and is_special and not needs_steps:
            raise Disagreement(
                f"{_sizes(batch, length)} the model skips {skipped[0].site}. Use one path for every size."
            )
        if unseen and batch == 1 and BATCH in self._trace.tracer.sizes.differ_at_one:
            return f"{next(iter(unseen)).site} is on a side of a branch that no run at batch 1 took."
        return None

    def compare_far(self, batch: int, shortest: int, wanted: int, insist: bool) -> int:
        """Gives the length, up to the one that is wanted, at which the two were seen to agree."""
        longest = wanted if insist else self.affordable(batch, shortest, wanted)
        for length in dict.fromkeys(self._fitted(longest >> n) for n in range((longest // shortest).bit_length())):
            if self.agree_at(batch, length):
                return length
        raise Disagreement("The model fails, or gives nothing but rounding noise, at every length that was tried.")

    def agree_at(self, batch: int, length: int) -> bool:
        """By their values, even if they make the same calls. False if that cannot be told."""
        if (run := self._run(self._draw(batch, length), length)) is None:
            return False
        if all((batch, call) in self._explained for call in (*run.gap.real, *run.gap.captured)):
            return self._agrees(run)
        return bool(self._explain(batch, length))

    def affordable(self, batch: int, shortest: int, wanted: int) -> int:
        lengths = [self._fitted(min(wanted, max(shortest, 32) * factor)) for factor in (1, 2)]
        short, long = (self._run(self._draw(batch, length), length) for length in lengths)
        if not short or not long or lengths[0] == lengths[1]:
            return min(wanted, lengths[1])
        costs = [
            (short.ledger.operations, long.ledger.operations, _MOST_OPERATIONS),
            (short.ledger.largest, long.ledger.largest, _MOST_ELEMENTS),
        ]
        # Whatever grows at all may come to grow with the square.
        ratio = min((most / new) ** (1 if new <= 2 * old else 0.5) for old, new, most in costs if new)
        return min(wanted, max(lengths[1], 2 ** int(math.log2(max(lengths[1] * ratio, 1)))))

    def _explain(self, batch: int, length: int) -> tuple[Gap, Coverage]:
        """Where the operations differ, the values must not, on probes that cross every threshold of the difference."""
        coverage, gap, first = Coverage(), Gap({}, {}), None
        askers: dict[Call, _Run] = {}  # for each test of a value, a run that made it
        for inputs, kind in self._probes(batch, length):
            reads = [call for call in _one_sided(gap) if gap.real[call].on_input]
            if kind != "always" and first and not self._undecided(gap, coverage) and not reads:
                break
            run = self._run(inputs, length, measured=True)
            try:
                if run is None or not self._agrees(run, gap):
                    continue
            except Disagreement:
                if kind != "uniform":
                    raise
                continue
            first = first or run
            coverage.merge(run.coverage)
            gap.add(run.gap)
            askers = dict.fromkeys(run.ledger.entries, run) | askers
            self._paths.add(frozenset(run.ledger.live()))
        where = _sizes(batch, length)
        if first is None:
            raise Disagreement(f"{where} the model takes a path that seqx cannot compare with the one that it traced.")
        for call in _one_sided(gap):
            self._force(askers[call], call, gap, coverage)
        undecided = self._undecided(gap, coverage)
        for call in undecided:
            ledger = askers.get(call, first).ledger
            if self._dead.in_run(call, ledger, batch, length) if call in gap.real else self._dead.in_trace(call):
                self._idle.add((batch, call))
        if undecided := [call for call in undecided if (batch, call) not in self._idle]:
            raise Disagreement(
                f"{where} the model takes another path than the one that was traced, and only one of them has the "
                f"`{undecided[0].op}` at {undecided[0].site}, whose effect no probe reaches. Use one path for both."
            )
        self._explained |= {(batch, call) for call in (*gap.real, *gap.captured)}
        return gap, coverage

    def _force(self, run: _Run, call: Call, gap: Gap, coverage: Coverage) -> None:
        """The model tests a value in Python. With another answer it must reject the input, or compute the same."""
        answer = next(iter(gap.real[call].answers))
        is_test = isinstance(answer, bool)
        for other in [not answer] if is_test else map(type(answer), _EXTREMES[type(answer) is int]):
            forced = self._run(run.inputs, run.coverage.length, measured=True, forced={call: (other,)})
            if forced is None:
                harmless = not is_test or is_deliberate(self.failure)
            elif harmless := not is_test and forced.ledger.entries.keys() == run.ledger.entries.keys():
                continue  # a number that is computed with, and chooses no path
            else:
                # A shortcut that was right when it was truly taken need not be on an input that it is not for.
                harmless = frozenset(forced.ledger.live()) in self._paths - {frozenset(run.ledger.live())}
                with suppress(Disagreement):
                    harmless = harmless or self._agrees(forced, gap)
                coverage.merge(forced.coverage)
                gap.add(Gap(forced.gap.real, {}))
            if not harmless:
                raise Disagreement(
                    f"{call.site} tests a tensor's value in Python, except while it is exported, and the result "
                    "depends on the answer. Write `torch.where(condition, a, b)`."
                )

    def _decisions(self, gap: Gap) -> dict[Any, Call]:
        """Those that one side makes and the other does not, each by the key under which its coverage is kept."""

        def kinds(entries: dict[Call, Entry]) -> set[Any]:
            return {(call.op, numbers) for call, entry in entries.items() for numbers in entry.numbers}

        def unmatched(entries: dict[Call, Entry], others: dict[Call, Entry]) -> list[Call]:
            deciding = {call: entry for call, entry in entries.items() if entry.decides}
            return [c for c, entry in deciding.items() if not entry.numbers or not kinds({c: entry}) <= kinds(others)]

        real = {call: call for call in unmatched(gap.real, gap.captured)}
        return real | {(str(call.site), call.op): call for call in unmatched(gap.captured, gap.real)}

    def _undecided(self, gap: Gap, coverage: Coverage) -> list[Call]:
        calls = self._decisions(gap)
        return [calls[key] for key, decision in coverage.open_among(calls) if decision.on_input]

    def _approaching(self, gap: Gap, coverage: Coverage, batch: int, length: int) -> str | None:
        """A threshold on positions that the probes are too short to cross comes nearer at a greater length."""
        calls, limits = self._decisions(gap), self._trace.tracer.sizes.limits()
        longer = self._fitted(min(2 * length + 1, limits.max_length or 2**31))
        if length == 1 or longer == length or not coverage.one_sided(calls):
            return None
        if (run := self._run(self._draw(batch, longer), longer, measured=True)) and self._agrees(run, gap):
            coverage.merge(run.coverage)
        near = [calls[key] for key, _ in coverage.open_among(calls) if (batch, calls[key]) not in self._idle]
        if not near:
            return None
        doubt = f"{near[0].site} tests a position, on only one of the model's paths."
        self.near.setdefault(doubt, []).extend(near)
        return doubt

    def _examples(self, batch: int, length: int) -> list[Tensor]:
        return [tensor.cpu() for _, tensor in replace(self._recorder.example, length=length).tensors(batch)]

    def _draw(self, batch: int, length: int, seed: int = 0) -> list[Tensor]:
        return [torch.from_numpy(array) for array in draw(self._manifest, batch, length, seed)]

    def _probes(self, batch: int, length: int) -> Iterator[tuple[Inputs, str]]:
        """Each with its kind. One whose ids and masks are all alike may not be an input that the model is meant for."""
        for seed, scale in enumerate((*_ALWAYS, *_IF_NEEDED)):
            inputs = self._draw(batch, length, seed)
            always = seed == 0 or (seed < len(_ALWAYS) and any(map(_is_measure, inputs)))
            yield [t * scale if _is_measure(t) else t for t in inputs], "always" if always else "if needed"
            if seed == len(_ALWAYS) - 1:
                for pick in (torch.max, torch.min):
                    yield [t if _is_measure(t) else pick(t).expand_as(t).clone() for t in inputs], "uniform"

    def _run(self, inputs: Inputs, length: int, measured: bool = False, forced: Any = None) -> _Run | None:
        """None if the model fails on these inputs, and so has no answer to be held to."""
        coverage = Coverage(length)
        ledger = Ledger(coverage if measured else None, forced)
        try:
            return _Run(
                inputs, self._recorder.run(inputs, self._trace.routes, ledger), ledger, coverage, forced, self._captured
            )
        except Exception as error:
            self.failure = error
            return None

    def _sizes_of(self, run: _Run) -> dict[Any, int]:
        pairs = zip(self._manifest.inputs, run.inputs, strict=True)
        sizes = {size: count for spec, tensor in pairs for size, count in zip(spec.shape, tensor.shape, strict=True)}
        return {symbol: sizes.get(symbol.name, 1) for symbol in (BATCH, TIME)}

    def _interpret(self, run: _Run, **options: Any) -> list[Tensor]:
        graph = self._trace.graph
        given = dict(zip(graph.inputs, run.inputs, strict=True))
        return Interpreter(self._sizes_of(run), **options).run(graph.outputs, given)

    def _agrees(self, run: _Run, known: Gap | None = None) -> bool:
        """False if rounding could explain the difference. Raises if it could not.

        The run's coverage gains the graph's decisions that it, or the runs behind `known`, did not make.
        """
        gap, (batch, length) = run.gap, self._sizes_of(run).values()
        watched = self._decisions(Gap({}, gap.captured | known.captured)) if known is not None else {}

        def observe(node: Node, args: Sequence[Any]) -> None:
            if (key := (node.origin.line, node.origin.within)) in watched and not node.is_constant:
                run.coverage.note(key, node.op.name, args, {}, node in self._on_input, node)

        try:
            outputs = self._interpret(run, observe=observe)
        except (IndexError, RuntimeError):  # as the file would, it rejects an index that is out of range
            return False
        error = _error(outputs, run.outputs)
        if error <= _TOLERANCE:
            return True
        if math.isnan(error):
            return False
        if error < math.inf:
            nudged = [tensor * (1 + 1e-6) if _is_measure(tensor) else tensor for tensor in run.inputs]
            again = self._run(nudged, length, forced=run.forced)
            noise = _error(self._interpret(run, precise=True), outputs)
            if not error > 30 * (noise + (_error(again.outputs, run.outputs) if again else 0)):
                return False
        lines = sorted({str(call.site) for call in (*gap.real, *gap.captured)})
        raise Disagreement(
            f"{_sizes(batch, length)} the model computes something else than what was traced"
            + (f", at {', '.join(lines[:3])}. Use one path for every size, exported or not." if lines else ".")
        )


def _sizes(batch: int, length: int) -> str:
    return f"At batch {batch} and length {length},"


def _other_answers(real: Ledger, captured: Ledger) -> Iterator[tuple[Call, tuple[Any, ...]]]:
    """To give in turn at each read that the trace followed. Two tests in one `if` count as one call."""
    for call, entry in real.entries.items():
        for kind in set(map(type, entry.answers)) if call in captured.followed else ():
            if kind is not bool:
                is_forced = captured.tests_numbers and not (kind is int and captured.reads_sizes)
                yield from ((call, (kind(value),)) for value in _EXTREMES[kind is int] if is_forced)
            elif call in captured.passing or captured.tests_numbers:
                yield from ((call, (answer,)) for answer in (True, False) if entry.answers != {answer})
                yield from ((call, answers) for answers in ((True, False), (False, True)))


def _one_sided(gap: Gap) -> list[Call]:
    """The tests of values in Python that have not been seen to go both ways."""
    return [call for call, entry in gap.real.items() if entry.answers and entry.answers != {False, True}]


def _is_measure(tensor: Tensor) -> bool:
    """As opposed to ids and masks."""
    return tensor.is_floating_point() and not set(tensor.flatten()[:64].tolist()) <= {0, 1, -math.inf}


def _error(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """As a share of the largest value. NaN if either side has overflowed where the other has not."""
    errors = [0.0]
    for got, wanted in zip(outputs, expected, strict=True):
        if got.shape != wanted.shape:
            return math.inf
        got, wanted = as_pairs(got), as_pairs(wanted)
        finite = wanted.isfinite()
        if not torch.equal(got.isfinite(), finite) or (wanted.numel() and not finite.any()):
            return math.nan
        if finite.any():
            got, wanted = (tensor[finite].double() if not finite.all() else tensor.float() for tensor in (got, wanted))
            errors.append(((got - wanted).abs().max() / wanted.abs().max().clamp(min=1e-30)).item())
    return max(errors)


def _reading_inputs(roots: Sequence[Node]) -> set[Node]:
    """In a loop's body, every variable counts as an input."""
    nodes = list(walk_deep(roots))
    return dependents(nodes, [node for node in nodes if node.is_(ops.Supplied)])
