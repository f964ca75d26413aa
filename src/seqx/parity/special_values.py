"""Values that mean something of their own, such as a padding id, a sentinel or NaN, and where they stand.

A sampler lists them under "special". Each has:

    value       the number
    side        "right" or "left" if it only fills that end of a row, and otherwise None
    whole       whether it takes all of its features at a step together
    features    which features hold it, or None for any
    first       whether it may stand at the first step
"""

import math
from typing import Any

import numpy as np

from seqx.parity.draws import Draws
from seqx.parity.features import by_feature, feature_shape
from seqx.runtime.manifest import BATCH, TIME, Input

Special = dict[str, Any]

_MOST_VALUES = 6
_RESERVED_IDS = 4  # tokenizers keep their first ids, and their last, for padding and the like
_SHARE = 0.15  # of the places that a scattered value takes


def find_special(example: np.ndarray, spec: Input) -> list[Special]:
    return [_describe(value, holds(example, value), spec) for value in _candidates(example, spec)[:_MOST_VALUES]]


def holds(array: np.ndarray, value: float) -> np.ndarray:
    return np.isnan(array) if math.isnan(value) else np.asarray(array == value)


def place_special(array: np.ndarray, spec: Input, kept: np.ndarray, draws: Draws, finite: bool = False) -> None:
    """Write an input's special values into it. `kept` says, for each row, how many steps are not padding.

    The first of several rows gets none that are scattered, so that one NaN does not leave nothing to compare.
    """

    def along(name: str, values: np.ndarray) -> np.ndarray:
        axis = max((axis for axis, size in enumerate(spec.shape) if size == name), default=None)
        return values[-1] if axis is None else values.reshape([-1 if at == axis else 1 for at in range(array.ndim)])

    length = array.shape[spec.shape.index(TIME)] if TIME in spec.shape else 1
    steps, rows, sizes = along(TIME, np.arange(length)), along(BATCH, np.arange(len(kept))), feature_shape(spec.shape)
    moments = tuple(size if name in (BATCH, TIME) else 1 for name, size in zip(spec.shape, array.shape, strict=True))
    for special in sorted(spec.sampler.get("special", ()), key=lambda special: special["side"] is not None):
        value = float(special["value"]) if array.dtype.kind == "f" else special["value"]
        if finite and not math.isfinite(value):
            continue
        places = np.ones(array.shape, bool)
        if special["features"] is not None:
            places &= np.isin(np.arange(math.prod(sizes)), special["features"]).reshape(sizes)
        if special["side"]:
            places &= (steps if special["side"] == "right" else length - 1 - steps) >= along(BATCH, kept)
        else:
            places &= (rows >= min(1, len(kept) - 1)) & (steps >= (not special["first"]))
            chances = np.where(places, draws.uniform(moments if special["whole"] else array.shape), np.inf)
            places &= chances <= max(_SHARE, chances.min())
        array[places] = value


def _candidates(example: np.ndarray, spec: Input) -> list[Any]:
    values, counts = np.unique(example, return_counts=True)  # all NaNs count as one value
    if example.dtype.kind == "f":
        # Measured values seldom come twice, unless they all do, as when they are rounded or a row is repeated.
        repeated = counts >= 2 * np.median(counts) + 3 * math.sqrt(np.median(counts) - 1)
        whole = values == np.round(values)
        odd = repeated | _far_out(values) | (whole & (whole.mean() < 0.1))
        known = ~(np.abs(values.astype(np.float64)) < 1e30) | (values == 0) | (values == -1) | (odd & _short(values))
        repeated &= counts >= max(8, example.size / 20)
    else:
        last = (spec.vocabulary or 0) - 1
        known = (values <= 0) | (values == last) | (values < _RESERVED_IDS) & (spec.vocabulary is not None)
        by_chance = example.size / len(values)
        repeated = (counts > by_chance + 3 * math.sqrt(by_chance)) & (counts >= example.size / 10)
    chosen = known | repeated | np.isin(values, _at_the_ends(example, spec))
    if spec.vocabulary is not None:
        chosen &= (values >= 0) & (values < spec.vocabulary)
    order = np.lexsort((-counts, ~known, np.isfinite(values)))
    return list(values[order][chosen[order]].tolist())


def _short(values: np.ndarray) -> np.ndarray:
    """Those of at most five digits, as a number that someone chose has, and a measurement seldom."""
    with np.errstate(all="ignore"):
        unit = 10 ** (np.floor(np.log10(np.abs(values, dtype=np.float64))) - 4)
        return np.asarray((np.round(values / unit) * unit).astype(values.dtype) == values)


def _far_out(values: np.ndarray) -> np.ndarray:
    """The least or the greatest of some sorted values, if it is like 9999 among hundreds or less."""
    far = np.zeros(len(values), bool)
    places = np.flatnonzero(np.isfinite(values))
    if len(places) > 3:
        least, low, high, greatest = values[places[[0, 1, -2, -1]]].astype(np.float64)
        far[places[[0, -1]]] = np.array([low - least, greatest - high]) > 10 * (high - low)
    return far


def _at_the_ends(example: np.ndarray, spec: Input) -> np.ndarray:
    """Values that fill the first two steps of a row, or the last two."""
    if TIME not in spec.shape or example.shape[spec.shape.index(TIME)] < 2:
        return example.ravel()[:0]
    steps = np.moveaxis(example, spec.shape.index(TIME), 0)
    features = tuple(axis for axis, size in enumerate(s for s in spec.shape if s != TIME) if isinstance(size, int))
    ends = []
    for end, beside in ((steps[0], steps[1]), (steps[-1], steps[-2])):
        alike = (end == beside) & (end.min(features, keepdims=True) == end.max(features, keepdims=True))
        ends.append(end[alike])
    return np.concatenate(ends)


def _describe(value: Any, places: np.ndarray, spec: Input) -> Special:
    features = by_feature(places, spec.shape)
    holding = features.any(1)
    side, first = None, True
    if TIME in spec.shape:
        steps = np.moveaxis(places, spec.shape.index(TIME), 0)
        first = bool(steps[0].any())
        side = "right" if (steps[:-1] <= steps[1:]).all() else "left" if (steps[:-1] >= steps[1:]).all() else None
    return {
        "value": value,
        "side": side,
        "whole": bool((features[holding] == features[holding][0]).all()),
        "features": None if holding.all() else np.flatnonzero(holding).tolist(),
        "first": first,
    }
