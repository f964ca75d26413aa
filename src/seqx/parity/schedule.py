"""Chooses the batches and lengths to probe, as far as the original's time and memory allow."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from seqx.errors import InputError, SeqxError
from seqx.parity.probes import draw
from seqx.runtime.manifest import Manifest
from seqx.runtime.measurement import peak_memory

Reference = Callable[..., tuple[np.ndarray, ...]]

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

    def run(self, effort: Effort) -> "Schedule":
        for batch, length in effort.short:
            self._probe(batch, length)
        lengths = set(effort.long)
        if context := self.manifest.context:
            lengths |= {context - 1, context, context + 1, 2 * context + 3}
        self._climb(sorted({self._within_limits(1, length)[1] for length in lengths}), effort)
        if self._failures:
            batch, length, error = self._failures[0]
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            if not self.probes:
                raise InputError(f"The PyTorch model cannot run on this file's inputs. {cause}") from error
            sizes = ", ".join(f"{batch} x {length}" for batch, length, _ in self._failures)
            self.notes.append(f"Not compared, because the original itself fails, at batch x length {sizes}. {cause}")
        self.probes.sort(key=lambda probe: (probe.length, probe.batch))
        return self

    def _within_limits(self, batch: int, length: int) -> tuple[int, int]:
        manifest = self.manifest
        batch = manifest.step_batch or min(batch, manifest.max_batch or batch)
        length = max(length, manifest.min_length)
        return batch, min(length, manifest.max_length or length)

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
                    reach, bound = _reach(timings, effort, (peak_memory() or 0) - memory, probe)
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


def _reach(timings: Sequence[tuple[int, float]], effort: Effort, growth: int, probe: Probe) -> tuple[float, str]:
    """The longest length that the original can afford, and what bounds it."""
    (length, taken), seconds = timings[-1], effort.seconds
    taken = max(taken, 1e-6)
    earlier = [timing for timing in timings if 2 * timing[0] <= length]
    power = 1.0
    if earlier and length > 32:
        power = float(np.clip(math.log(taken / max(earlier[-1][1], 1e-6), length / earlier[-1][0]), 1, 3))
    output_bytes = max(1, sum(array.nbytes for array in probe.expected))
    memory_ratio = min((_MEMORY / max(growth, 1)) ** (1 / power), effort.output_bytes / output_bytes)
    ratio, bound = min(
        ((seconds / taken) ** (1 / power), f"take more than {seconds:g} s for one probe"),
        (memory_ratio, "need too much memory"),
    )
    return length * max(ratio, 1), bound
