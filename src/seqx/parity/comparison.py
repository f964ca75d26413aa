"""How far an array is from the one expected."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from seqx.runtime.manifest import TIME, Shape

SMALLEST_SCALE = 1e-6

_BLOCK = 1 << 18  # elements taken to float64 at once, since logits can fill gigabytes
_SENTINEL = 1e4  # so large a value that both sides hold exactly is a mask, and must not set the scale
_NONE = partial(np.zeros, 0)


@dataclass(frozen=True, eq=False)
class Difference:
    error: float  # the largest absolute error
    scale: float  # the largest expected value
    squared_errors: np.ndarray = field(default_factory=_NONE)  # at each position, summed over the last axis
    squared_size: float = 0.0
    top1: float | None = None  # the share of positions at which the best score is the same one
    kls: np.ndarray = field(default_factory=_NONE)  # of logits, at each position, in nats
    by_step: np.ndarray | None = None  # the largest absolute error at each step
    finite: int = 0  # how many of the expected values are
    nans: int = 0
    problem: str = ""  # a fault that no tolerance allows

    @classmethod
    def failure(cls, problem: str) -> "Difference":
        return cls(math.inf, 1.0, problem=problem)

    @property
    def relative(self) -> float:
        return self.error / self.scale

    @property
    def positions(self) -> int:
        return len(self.squared_errors)

    @property
    def kl(self) -> float | None:
        """The mean over positions."""
        return float(self.kls.mean()) if self.kls.size else None

    def within(self, tolerance: float) -> bool:
        return not self.problem and self.relative <= tolerance

    def first_step_over(self, tolerance: float) -> int | None:
        over = [] if self.by_step is None else np.flatnonzero(self.by_step > tolerance * self.scale).tolist()
        return over[0] if over else None


def compare(
    got: np.ndarray, expected: np.ndarray, shape: Shape = (), logits: bool = False, least_scale: float = 0.0
) -> Difference:
    """`shape` says where time is. NaN and infinities must be matched exactly."""
    if got.shape != expected.shape:
        return Difference.failure(f"its shape is {list(got.shape)}, and the original's is {list(expected.shape)}")
    if not got.size:
        return Difference(0.0, 1.0)
    timed = TIME in shape and len(shape) == got.ndim
    axis = shape.index(TIME) if timed else 0
    logits = logits and got.ndim > 0 and not (timed and axis == got.ndim - 1)
    got, expected = (np.moveaxis(array, axis, 0) if timed else array[None] for array in (got, expected))
    by_step = np.empty(len(got))
    scale, squared_size, agreed, finite, nans = max(least_scale, SMALLEST_SCALE), 0.0, 0, 0, 0
    squared_errors, kls = [], [_NONE()]
    stride = max(1, _BLOCK // got[0].size)
    with np.errstate(all="ignore"):
        for start in range(0, len(got), stride):
            ours, theirs = (array[start : start + stride] for array in (got, expected))
            errors, sizes = distances(ours, theirs), np.abs(theirs, dtype=np.float64)
            bounded = np.isfinite(sizes)
            finite, nans = finite + int(np.count_nonzero(bounded)), nans + int(np.count_nonzero(np.isnan(sizes)))
            sizes[~bounded | ((errors == 0) & (sizes >= _SENTINEL))] = 0
            by_step[start : start + stride] = errors.reshape(len(errors), -1).max(1)
            scale = max(scale, float(sizes.max()))
            squared_errors.append(np.square(errors).sum(-1).ravel())
            squared_size += float(np.square(sizes).sum())
            if logits:
                agreed += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
                kls.append(np.where(errors.any(-1), _kl(theirs, ours), 0).ravel())
    error = float(by_step.max())
    return Difference(
        error,
        scale if expected.dtype.kind == "f" else 1.0,  # one id is no nearer to the next than to any other
        np.concatenate(squared_errors),
        squared_size,
        top1=agreed / (got.size // got.shape[-1]) if logits else None,
        kls=np.concatenate(kls),
        by_step=by_step if timed else None,
        finite=finite,
        nans=nans,
        problem=_unbounded(got, expected) if error == math.inf else "",
    )


def distances(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """In float64. It is 0 between NaNs or equal infinities, and infinite between one of those and anything else."""
    with np.errstate(all="ignore"):
        errors = np.asarray(np.abs(np.subtract(got, expected, dtype=np.float64)))
    if expected.dtype.kind != "f":  # float64 cannot tell the largest integers apart
        return np.asarray(np.maximum(errors, got != expected))
    if (lost := np.isnan(errors)).any():
        errors[lost] = np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0, np.inf)[lost]
    return errors


def _unbounded(got: np.ndarray, expected: np.ndarray) -> str:
    if (np.isnan(got) > np.isnan(expected)).any():
        return "it holds NaN where the original does not"
    if (np.isnan(got) < np.isnan(expected)).any():
        return "the original gives NaN where the file does not"
    return "one side holds an infinity that the other does not"


def _kl(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """At each position. A score that is NaN takes no part."""
    log_p, log_q = (_log_softmax(np.fmax(scores, -np.inf, dtype=np.float64)) for scores in (expected, got))
    p = np.exp(log_p)
    kl = np.where(p == 0, 0, p * (log_p - log_q)).sum(-1)
    return np.where(np.isnan(kl), np.inf, np.maximum(kl, 0))


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
