"""Chooses the inputs to probe, as far as the original's time and memory allow."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from seqx.errors import InputError, SeqxError
from seqx.parity.probes import draw, draw_special, has_special, rescaled
from seqx.parity.report import EXAMPLE, RESCALED, SPECIAL, cause_of
from seqx.runtime.inputs import read_chunk, require_ids, select
from seqx.runtime.manifest import Manifest
from seqx.runtime.measurement import peak_memory

Reference = Callable[..., tuple[np.ndarray, ...]]

CHECK_SEED = 1  # not that of the recorded cases

_EXAMPLE_BYTES = 1 << 28  # of outputs
_UNUSUAL_SIZE = (3, 19)
_FACTORS = (1e-5, 1e-3, 30, 1e3, 1e5)
_MEMORY = 3 << 30  # what one probe may add to the process
_SMALL_OUTPUT = 1 << 23


@dataclass(frozen=True)
class Effort:
    short: tuple[tuple[int, int], ...]  # batches and lengths that are always probed
    long: tuple[int, ...]  # lengths to climb, at batch 1
    seconds: float  # what the original may take for one probe
    output_bytes: int = 1 << 30  # what one probe's outputs may fill; a check holds several copies of them


# Odd lengths, so that they end part of the way through a kernel's tile.
QUICK = Effort(((1, 1), (3, 1), (3, 2), (1, 3), (3, 4)), (17, 67, 301), seconds=6, output_bytes=1 << 24)
FULL = Effort((*((batch, n) for n in range(1, 6) for batch in (1, 3)), (3, 19)), (17, 67, 301, 2051), seconds=45)


@dataclass(frozen=True, eq=False)
class Probe:
    batch: int
    length: int
    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    kind: str = ""  # in words, of any but an ordinary probe
    rescaled: bool = False


@dataclass(frozen=True)
class _Cost:
    """What one probe took, and the power of the length by which time and memory grow."""

    length: int
    seconds: float
    growth: int
    output_bytes: int
    power: float

    def reach(self, effort: Effort) -> tuple[float, str]:
        """The longest length that the original can afford, and what bounds it."""
        memory_ratio = min((_MEMORY / self.growth) ** (1 / self.power), effort.output_bytes / self.output_bytes)
        ratio, bound = min(
            ((effort.seconds / self.seconds) ** (1 / self.power), f"take more than {effort.seconds:g} s for one probe"),
            (memory_ratio, "need too much memory"),
        )
        return self.length * max(ratio, 1), bound

    def rows(self, length: int, effort: Effort) -> float:
        """How many rows of a length the original can afford."""
        ratio = length / self.length
        work = max(ratio, ratio**self.power)
        return min(
            effort.seconds / self.seconds / work,
            _MEMORY / self.growth / work,
            effort.output_bytes / self.output_bytes / ratio,
        )


@dataclass
class Schedule:
    """Runs the original. Afterwards it holds the probes, and notes on those that could not be made."""

    original: Reference
    manifest: Manifest
    seed: int
    progress: Callable[[str], None] = lambda stage: None
    probes: list[Probe] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _failures: list[tuple[int, int, Exception]] = field(default_factory=list)
    _cost: _Cost | None = None  # of the longest probe

    @property
    def _unit(self) -> int:
        """The steps in a hop of the file, or in a call of the original."""
        return max(self.manifest.hop or 1, self.manifest.calls.length if self.manifest.calls else 1)

    def run(self, effort: Effort) -> "Schedule":
        for batch, length in effort.short:
            self._probe(batch, length)
        lengths = set(effort.long)
        if context := self.manifest.context:
            lengths |= {context - 1, context, context + 1, 2 * context + 3}
        if (period := self.manifest.length_period) > 1:  # short lengths all fall to the shortest
            lengths |= {self.manifest.min_length + count * period for count in (1, 2)}
        if self._unit > 1:
            lengths |= {3 * self._unit + 1, 11 * self._unit}  # so that state is handed on several times
        self._climb(sorted({self._within_limits(1, length)[1] for length in lengths}), effort)
        if self._failures:
            batch, length, error = self._failures[0]
            cause = cause_of(error)
            if not self.probes:
                raise InputError(f"The PyTorch model cannot run on this file's inputs. {cause}") from error
            sizes = ", ".join(f"{batch} x {length}" for batch, length, _ in self._failures)
            self.notes.append(f"Not compared, because the original itself fails, at batch x length {sizes}. {cause}")
        self.probes.sort(key=lambda probe: (probe.length, probe.batch))
        return self

    def add_unusual(self, effort: Effort) -> None:
        """After `run`: fresh inputs with the example's special values, and much larger and smaller ones."""
        manifest, wanted = self.manifest, (_UNUSUAL_SIZE[0], max(_UNUSUAL_SIZE[1], 3 * self._unit))
        size = self._affordable(*wanted, effort)
        if has_special(manifest):
            self._add(SPECIAL, draw_special(manifest, *size, self.seed))
        usual = draw(manifest, *self._affordable(*wanted, replace(effort, seconds=effort.seconds / 5)), self.seed)
        for factor in _FACTORS:
            if inputs := rescaled(manifest, usual, factor):
                self._add(f"{RESCALED}{factor:g}", inputs, is_rescaled=True)

    def add_example(self, effort: Effort, example: Sequence[np.ndarray]) -> None:
        """After `run`: as much of the example as the file takes and the original can afford."""
        effort = replace(effort, output_bytes=max(effort.output_bytes, _EXAMPLE_BYTES))
        given = read_chunk(self.manifest, example, {}, None, 1)
        try:
            require_ids(self.manifest, given.arrays)
        except InputError as error:
            self.notes.append(f"The example was not compared, because the file does not take it. {error}")
            return
        batch, length = self._affordable(given.batch, given.length, effort)
        if length > given.length or self.manifest.min_batch > given.batch:
            needed = f"{length} steps" if length > given.length else f"{batch} rows"
            self.notes.append(f"The example was not compared, because the file needs at least {needed}.")
            return
        if batch < given.batch or length < given.length:
            self.notes.append(f"The example was cut to batch {batch} and length {length} for the comparison.")
        rows = (
            np.linspace(given.batch - 1, 0, batch).round().astype(int)[::-1]
        )  # the last is the likeliest to be padded
        self._add(EXAMPLE, select(self.manifest, given.arrays, slice(length), rows))

    def _add(self, kind: str, inputs: Sequence[np.ndarray], is_rescaled: bool = False) -> None:
        self.progress(f"Running the original on {kind}")
        chunk = read_chunk(self.manifest, [np.array(array, order="C") for array in inputs], {}, None, 1)
        batch = self._within_limits(chunk.batch, chunk.length)[0]
        try:
            expected = self.original(*chunk.arrays)
        except Exception as error:  # the user's own code, which is free to turn away values unlike the example's
            if not is_rescaled:
                self.notes.append(f"Not compared, because the original itself fails on {kind}. {cause_of(error)}")
        else:
            self.probes.append(Probe(batch, chunk.length, tuple(chunk.arrays), expected, kind, is_rescaled))

    def _affordable(self, batch: int, length: int, effort: Effort) -> tuple[int, int]:
        """Rows are given up before steps."""
        if self._cost:
            length = int(min(length, self._cost.reach(effort)[0]))
            batch = int(min(batch, max(1, self._cost.rows(length, effort))))
        return self._within_limits(batch, length)

    def _within_limits(self, batch: int, length: int) -> tuple[int, int]:
        return self.manifest.fitted_batch(batch), self.manifest.fitted_length(length)

    def _probe(self, batch: int, length: int) -> Probe | None:
        """A new probe, or None if it was made before or the original fails."""
        batch, length = self._within_limits(batch, length)
        tried = [(probe.batch, probe.length) for probe in self.probes] + [failure[:2] for failure in self._failures]
        if (batch, length) in tried:
            return None
        self.progress(f"Running the original at batch {batch}, length {length}")
        inputs = draw(self.manifest, batch, length, self.seed)
        try:
            self.probes.append(Probe(batch, length, inputs, self.original(*inputs)))
        except SeqxError:
            raise
        except Exception as error:  # the user's own code
            self._failures.append((batch, length, error))
            return None
        return self.probes[-1]

    def _climb(self, lengths: Sequence[int], effort: Effort) -> None:
        seconds = effort.seconds
        timings: list[tuple[int, float]] = []
        reach, bound = math.inf, ""
        for wanted in lengths:
            length = 0
            # A shorter probe is timed too, since one pause, as for garbage collection, can make the reach far too low.
            while length < wanted:
                length = int(min(wanted, reach))
                wall, cpu, memory = time.perf_counter(), time.process_time(), peak_memory() or 0
                worthwhile = length == wanted or length >= 1.5 * timings[-1][0]
                if worthwhile and (probe := self._probe(1, length)):
                    # Wall time overstates the cost on a busy machine, and processor time does with many threads.
                    timings.append((length, min(time.perf_counter() - wall, time.process_time() - cpu)))
                    self._cost = _cost(timings, (peak_memory() or 0) - memory, probe)
                    reach, bound = self._cost.reach(effort)
                elif length < wanted:
                    self.notes.append(f"Probes stop at length {timings[-1][0]}: beyond it the original would {bound}.")
                    return
        # Rows can also mix in long inputs alone, as when a kernel splits its work by size.
        small = {p.length for p in self.probes if sum(array.nbytes for array in p.expected) <= _SMALL_OUTPUT}
        affordable = [
            length for length, taken in timings if 30 * taken <= seconds and length <= 512 and length in small
        ]
        if affordable and self._within_limits(3, 1)[0] > self._within_limits(1, 1)[0]:
            self._probe(3, affordable[-1] * 7 // 8)


def _cost(timings: Sequence[tuple[int, float]], growth: int, probe: Probe) -> _Cost:
    length, taken = timings[-1][0], max(timings[-1][1], 1e-6)
    earlier = [timing for timing in timings if 2 * timing[0] <= length]
    power = 1.0
    if earlier and length > 32:
        power = float(np.clip(math.log(taken / max(earlier[-1][1], 1e-6), length / earlier[-1][0]), 1, 3))
    return _Cost(length, taken, max(growth, 1), max(1, sum(array.nbytes for array in probe.expected)), power)
