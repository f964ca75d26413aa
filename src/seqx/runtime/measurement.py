"""Speed and memory of a session on this machine."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from seqx.runtime.inputs import read_chunk, select
from seqx.runtime.session import Session

_STEPS_IN_A_ROW = 256


@dataclass(frozen=True)
class Measurement:
    batch: int
    length: int
    prefill_seconds: float  # the median for the whole input
    prefill_tokens_per_second: float
    step_seconds: float | None  # the median for one step after that input; None if the model cannot stream
    step_p99_seconds: float | None
    state_bytes: int
    peak_memory_bytes: int | None  # of the whole process
    frame: int = 1  # how many steps each of those timed feeds has

    def real_time_factor(self, rate: float) -> float:
        """The time of a whole run, as a share of how long its input lasts at so many steps a second."""
        return self.prefill_seconds * rate / self.length

    def frame_real_time_factor(self, rate: float) -> float | None:
        return self.step_seconds and self.step_seconds * rate / self.frame


def measure(session: Session, inputs: Sequence[np.ndarray], seconds: float = 1.0, frame: int = 1) -> Measurement:
    """Time whole runs on `inputs`, then feeds of `frame` steps, for about `seconds` each."""
    chunk = read_chunk(session.manifest, inputs, {}, None, session.manifest.step_batch or 1)
    prefill = median_seconds(lambda: session.run(*chunk.arrays), seconds)
    step = p99 = None
    state_bytes = 0
    if session.streamable:
        limit = session.manifest.max_length or sys.maxsize
        frame = min(frame, chunk.length, (limit + 1) // 2)
        context = min(chunk.length, limit - min(_STEPS_IN_A_ROW * frame, (limit + 1) // 2)) // frame * frame
        stream = session.stream(chunk.batch)
        if context:
            stream.prefill(*select(session.manifest, chunk.arrays, slice(context)))
        start = stream.state()
        state_bytes = sum(value.nbytes for value in start.values.values())
        steps = [
            [array.copy() for array in select(session.manifest, chunk.arrays, slice(at, at + frame))]
            for at in np.arange(min(_STEPS_IN_A_ROW, (limit - context) // frame)) % (chunk.length // frame) * frame
        ]
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while not samples or time.perf_counter() < end:
            stream.restore(start)  # so that a cache stays near the given length
            for arrays in steps:
                began = time.perf_counter()
                stream.feed(*arrays)
                samples.append(time.perf_counter() - began)
                if began > end and len(samples) >= 8:
                    break
        step, p99 = statistics.median(samples), float(np.percentile(samples, 99))
    rate = chunk.batch * chunk.length / prefill
    return Measurement(chunk.batch, chunk.length, prefill, rate, step, p99, state_bytes, peak_memory(), frame)


def median_seconds(call: Callable[[], object], seconds: float = 1.0) -> float:
    """The median time of a call, over about `seconds`. The first call warms up and is not counted."""
    call()
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def peak_memory() -> int | None:
    """The most bytes that this process has had resident, where the system tells."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
