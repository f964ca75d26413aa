"""Chooses the next token from its scores."""

import math
from collections.abc import Sequence

import numpy as np

from seqx.errors import InputError, SeqxError

_FIRST_GUESS = 64  # how many of the best tokens are sorted first for top-p, since sorting them all takes a millisecond


class Sampler:
    """As in transformers, the repetition penalty comes first, then the temperature, top-k, top-p and min-p.

    At temperature 0 it is greedy, and only the penalty has an effect.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1.0,
    ) -> None:
        if not isinstance(temperature, int | float | np.number) or not 0 <= temperature < math.inf:
            raise InputError(f"The temperature must be a finite number of at least 0, not {temperature!r}.")
        if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
            raise InputError(f"top-k must be a whole number of at least 1, not {top_k!r}.")
        if top_p is not None and (not isinstance(top_p, int | float | np.number) or not 0 < top_p <= 1):
            raise InputError(f"top-p must be above 0 and at most 1, not {top_p!r}.")
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise InputError(f"The seed must be a whole number of at least 0, not {seed!r}.")
        if min_p is not None and (not isinstance(min_p, int | float | np.number) or not 0 <= min_p <= 1):
            raise InputError(f"min-p must be from 0 to 1, not {min_p!r}.")
        if not isinstance(repetition_penalty, int | float | np.number) or not 1e-6 <= repetition_penalty <= 1e6:
            raise InputError(f"The repetition penalty must be from 1e-6 to 1e6, not {repetition_penalty!r}. 1 is none.")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._min_p, self._penalty = min_p, repetition_penalty
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, scores: np.ndarray, earlier: Sequence[int] = ()) -> int:
        if self._penalty != 1:
            scores = _penalised(scores, earlier, self._penalty)
        best = int(scores.argmax())  # which is the first NaN, if there is one
        if not math.isfinite(scores[best]):
            raise SeqxError(f"The model gave {scores[best]} as its best score, so no token can be chosen.")
        if self._random is None:
            return best
        ids = None
        if self._top_k is not None and self._top_k < len(scores):
            ids = np.flatnonzero(scores >= np.partition(scores, -self._top_k)[-self._top_k])
            ids = ids[np.argsort(-scores[ids], kind="stable")[: self._top_k]]
        gaps = np.subtract(scores if ids is None else scores[ids], scores[best], dtype=np.float32)
        with np.errstate(over="ignore"):
            weights = np.exp(gaps / np.float32(min(max(self._temperature, 1e-30), 1e30)))
        if self._top_p is not None and self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        if self._min_p:
            weights[weights < self._min_p] = 0  # the best token's weight is 1
        index = _pick(weights, self._random.random())
        return index if ids is None else int(ids[index])


def _penalised(scores: np.ndarray, earlier: Sequence[int], penalty: float) -> np.ndarray:
    """A token is penalised once, however often it came (Keskar et al., CTRL)."""
    ids, scores = np.array(earlier, np.int64), scores.astype(np.float32)
    ids = ids[(ids >= 0) & (ids < len(scores))]
    with np.errstate(over="ignore"):
        scores[ids] = np.where(scores[ids] < 0, scores[ids] * penalty, scores[ids] / penalty)
    return scores


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest indices whose weights reach a share of the total."""
    goal, count = share * weights.sum(dtype=np.float64), _FIRST_GUESS
    while True:
        best = np.partition(weights, -count)[-count:] if count < len(weights) else weights
        best = np.sort(best)[::-1]
        needed = int(np.searchsorted(best.cumsum(dtype=np.float64), goal)) + 1
        if needed <= len(best) or count >= len(weights):
            least = best[min(needed, len(best)) - 1]
            return np.concatenate([np.flatnonzero(weights > least), np.flatnonzero(weights == least)])[:needed]
        count *= 32


def _pick(weights: np.ndarray, chance: float) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(sums, chance * sums[-1], side="right"))
