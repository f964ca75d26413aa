"""Floats whose features differ in mean or scale, as a price does from a rate.

A feature is a place on the axes of fixed size. Only coarse figures are kept, so that the file holds none of the data.
"""

import math
from typing import Any

import numpy as np

from seqx.parity.draws import Draws
from seqx.runtime.manifest import Shape

_MOST_FEATURES = 1 << 14
_FEWEST_VALUES = 4  # the mean of fewer would be the data itself
_BEYOND_CHANCE = 5  # standard errors


def feature_shape(shape: Shape) -> tuple[int, ...]:
    """The shape with 1 for batch and time, and for the longest other axes if the features would be too many."""
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    while math.prod(sizes) > _MOST_FEATURES:
        sizes[sizes.index(max(sizes))] = 1
    return tuple(sizes)


def by_feature(array: np.ndarray, shape: Shape) -> np.ndarray:
    """One row for each feature."""
    sizes = feature_shape(shape)
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    return np.moveaxis(array, axes, range(len(axes))).reshape(math.prod(sizes), -1)


def describe_features(example: np.ndarray, usual: np.ndarray, shape: Shape) -> dict[str, Any] | None:
    """From the values where `usual` is set. None if one distribution would do for all the features."""
    rows, kept = by_feature(example, shape).astype(np.float64), by_feature(usual, shape)
    whole = rows[kept]
    # A flag or a code has special values alone, and takes its range from them.
    features = [row[keep] if keep.any() else row[np.abs(row) < 1e30] for row, keep in zip(rows, kept, strict=True)]
    if len(rows) < 2 or not whole.size or not _differ(features, whole.mean(), whole.std()):
        return None
    typical = float(np.median([size for values in features if values.size and (size := _size(values))]))
    figures = [_figures(values, typical) for values in features]
    return {"kind": "features", "shape": list(feature_shape(shape)), "figures": figures}


def draw_features(sampler: dict[str, Any], shape: tuple[int, ...], draws: Draws) -> np.ndarray:
    """A feature's figures are `[mean, spread]` if it is normal, or `[mean, low, high]` if it keeps within a range."""
    figures, sizes = sampler["figures"], sampler["shape"]
    mean, second, high = (np.reshape([float(each[at]) for each in figures], sizes) for at in (0, 1, -1))
    bounded = np.reshape([len(each) == 3 for each in figures], sizes)
    # Each side of the mean is taken as often as keeps the mean, however lopsided the range is.
    end = np.where(draws.uniform(shape) * (high - second) < high - mean, second, high)
    return np.where(bounded, mean + (end - mean) * draws.uniform(shape), mean + second * draws.normal(shape))


def _size(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).mean())


def _differ(features: list[np.ndarray], mean: float, spread: float) -> bool:
    """Whether some feature's mean, or its distance from the common one, is more than chance would give."""
    if not spread:
        return False
    scores = [(values - mean) / spread for values in features if values.size]
    counts = np.array([len(each) for each in scores])
    means, powers = np.array([(each.mean(), np.square(each).mean()) for each in scores]).T
    variance = 2 / (9 * counts)  # of the cube root of a mean square, which is close to normal (Wilson and Hilferty)
    errors = np.maximum(np.abs(means) * np.sqrt(counts), np.abs(np.cbrt(powers) - 1 + variance) / np.sqrt(variance))
    # A short example proves little, so features that are far apart in size count as different too.
    sizes = [_size(values) for values in features if values.any() and values.size >= _FEWEST_VALUES]
    return bool(errors.max() > _BEYOND_CHANCE) or (bool(sizes) and max(sizes) > 20 * min(sizes))


def _figures(values: np.ndarray, typical: float) -> list[float]:
    if not values.any():  # zeros would hide a feature that is ignored; they may be all that a count has shown so far
        return _range(0, typical / 2, typical)
    low, high = values.min(), values.max()
    one_sign = low >= 0 or high <= 0
    if len(values) < _FEWEST_VALUES or low == high:
        size = 2.0 ** math.floor(math.log2(_size(values)))
        end = math.copysign(size, high + low)
        return _range(min(end / 2, end), 0.75 * end, max(end / 2, end)) if one_sign else [0, _rounded(size, size)]
    mean, spread = values.mean(), values.std()
    return _range(low, mean, high) if one_sign else [_rounded(mean, spread), _rounded(spread, spread)]


def _range(low: float, mean: float, high: float) -> list[float]:
    """Rounded inwards, since the model may have no value beyond either end."""
    width = min(mean - low, high - mean) or high - low
    return [_rounded(mean, width), _rounded(low, width, math.ceil), _rounded(high, width, math.floor)]


def _rounded(value: float, spread: float, to_whole: Any = round) -> float:
    """To a step of between a thirtieth and a third of the spread."""
    power = math.floor(math.log10(spread / 3))
    return float(f"{to_whole(value / 10.0**power)}e{power}")
