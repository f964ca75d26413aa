"""Rounds each weight to 8 bits where it lies, with no rotation and no calibration.

A zero stays a zero, and no input's error reaches an output that does not read it. So the error depends little on how a
signal's power is spread over its channels, which differs from one recording to the next.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_LARGEST = 127
_SPARSE = 0.75  # of the weights, at least, are zero


class Axes(NamedTuple):
    """Of a weight. Any other axis, such as a convolution's taps, shares its gain and its scale."""

    depth: int
    columns: tuple[int, ...]

    def count_columns(self, weight: np.ndarray) -> int:
        return math.prod(weight.shape[axis] for axis in self.columns)


@dataclass(frozen=True)
class Plain:
    """The weight is `codes * gain * scales`. All three have its rank."""

    codes: np.ndarray  # int8
    gain: np.ndarray  # for each input channel
    scales: np.ndarray  # for each column
    is_sparse: bool

    def decoded(self) -> np.ndarray:
        return self.codes * self.gain * self.scales

    def in_pairs(self, axis: int) -> np.ndarray:
        """The codes, with each two neighbours along this axis on a new last one."""
        widths = [(0, size % 2 if place == axis else 0) for place, size in enumerate(self.codes.shape)]
        shape = (*self.codes.shape[:axis], -1, 2, *self.codes.shape[axis + 1 :])
        return np.ascontiguousarray(np.moveaxis(np.pad(self.codes, widths).reshape(shape), axis + 1, -1))


def round_plainly(weight: np.ndarray, axes: Axes) -> Plain:
    """Every input channel and every column uses all the levels."""
    sizes = np.abs(weight)

    def largest(values: np.ndarray, kept: tuple[int, ...]) -> np.ndarray:
        found = values.max(tuple(set(range(weight.ndim)) - set(kept)), keepdims=True)
        return np.where(found >= np.finfo(np.float32).tiny * _LARGEST, found, np.float32(1))

    # The first guess keeps one large channel from setting every column's scale.
    guess = np.sqrt(largest(sizes, (axes.depth,)))
    gain = largest(sizes / largest(sizes / guess, axes.columns), (axes.depth,))
    scales = largest(sizes / gain, axes.columns) / _LARGEST
    return Plain(np.rint(weight / gain / scales).astype(np.int8), gain, scales, is_sparse(weight, axes))


def is_sparse(weight: np.ndarray, axes: Axes) -> bool:
    """Whether an output reads only a part of the input, as in a filterbank. Columns that are padding do not count."""
    within = tuple(set(range(weight.ndim)) - set(axes.columns))
    sizes = np.abs(weight)
    largest = sizes.max(within, keepdims=True)
    unread = (sizes <= largest * 1e-5).mean(within, keepdims=True)[largest > 0]
    return bool(unread.size and unread.mean() >= _SPARSE)
