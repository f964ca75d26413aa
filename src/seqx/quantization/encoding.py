"""Turns a matrix [depth, columns] into the codes, scales and gains of the quantised ops.

Each input channel is scaled so that it and its weights share any outlier, and blocks of channels are then rotated.
That leaves the weights of a column close to normal, so one scale for the whole column loses little.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seqx.ops.signatures import CHUNK, PANEL

MAX_DEPTH = 65536

_BLOCKS = (128, 64, 32, 16)
_CLIPS = {4: 2.55, 6: 3.3, 8: 3.95}  # in deviations: where the levels best end for a normal distribution
_RARE = 0.05  # of a typical channel's power: a channel that was silent in calibration may not always be
_DAMPING = 0.01
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 32, 4096  # where errors are handed on
_CACHED_VALUES, _FEWEST_COLUMNS = 1 << 16, 64  # of a block that is passed over many times


@dataclass(frozen=True)
class Moments:
    """Of a layer's input over the calibration data."""

    products: np.ndarray  # the mean of x x^T, or only its diagonal
    count: int


@dataclass(frozen=True)
class Encoded:
    """The matrix is `gain[:, None] * rotated(codes - (2**bits - 1) / 2)[:depth] * scales`."""

    bits: int
    block: int
    codes: np.ndarray  # uint8 [depth padded to whole blocks, columns]
    scales: np.ndarray
    gain: np.ndarray

    def decoded(self) -> np.ndarray:
        levels = self.codes.astype(np.float32) - (2**self.bits - 1) / 2
        return self.gain[:, None] * _rotated(levels, self.block)[: len(self.gain)] * self.scales

    def packed(self, widths: Sequence[int]) -> np.ndarray:
        """[panels, chunks, bits / 2, 16, 4], for outputs of these widths."""
        codes = in_panels(self.codes, widths)
        quads = codes.reshape(-1, 4, 4, codes.shape[1] // PANEL, PANEL).transpose(3, 0, 1, 4, 2)
        if self.bits == 4:
            quads = quads[:, :, :2] | quads[:, :, 2:] << 4
        elif self.bits == 6:
            quads = quads[:, :, :3] | quads[:, :, 3:] >> np.array([0, 2, 4], np.uint8)[:, None, None] << 6
        return np.ascontiguousarray(quads)


def in_panels(columns: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """Pads the last axis with zeros, so that each output begins a panel."""
    parts = np.split(columns, np.cumsum(widths)[:-1], axis=-1)
    unpadded = [(0, 0)] * (columns.ndim - 1)
    return np.concatenate([np.pad(part, [*unpadded, (0, -part.shape[-1] % PANEL)]) for part in parts], axis=-1)


def encode(matrix: np.ndarray, bits: int, moments: Moments | None, looked_up: bool) -> Encoded:
    """`looked_up` says that columns are also read as embeddings, for which all channels count alike."""
    depth = len(matrix)
    block = next(size for size in _BLOCKS if -depth % size <= depth // 16 or size == CHUNK)
    products = _damped(moments, depth, looked_up)
    gain = _gain(matrix, products if products.ndim == 1 else products.diagonal())
    feedback = None
    if products.ndim == 2:
        products *= gain
        products *= gain[:, None]
        half = _rotated(np.pad(products, (0, -depth % block)), block)
        feedback = _feedback((half.reshape(-1, block) @ _hadamard(block)).reshape(half.shape))
    codes, scales = [], []
    for columns in _blocks_of(matrix, _COLUMNS_AT_ONCE if feedback is not None else _CACHED_VALUES // depth):
        parts = [_scaled(part, gain, block, bits) for part in _blocks_of(columns, _CACHED_VALUES // depth)]
        scales += [steps for _, steps in parts]
        codes.append(_round(np.concatenate([scaled for scaled, _ in parts], axis=1), bits, feedback))
    return Encoded(bits, block, np.concatenate(codes, axis=1), np.concatenate(scales), gain)


def _blocks_of(matrix: np.ndarray, columns: int) -> list[np.ndarray]:
    columns = max(columns, _FEWEST_COLUMNS)
    return [matrix[:, start : start + columns] for start in range(0, matrix.shape[1], columns)]


def _scaled(columns: np.ndarray, gain: np.ndarray, block: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The rotated weights in units of their steps, and those steps."""
    weights = np.zeros((len(gain) + -len(gain) % block, columns.shape[1]), np.float32)
    np.divide(columns, gain[:, None] * block, out=weights[: len(gain)])
    weights = _rotated(weights, block)
    steps = _scales(weights, bits)
    weights /= np.where(steps, steps, 1)
    return weights, steps


@functools.cache
def _hadamard(block: int) -> np.ndarray:
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (block.bit_length() - 1))


def _rotated(matrix: np.ndarray, block: int) -> np.ndarray:
    return (_hadamard(block) @ matrix.reshape(-1, block, matrix.shape[1])).reshape(matrix.shape)


def _damped(moments: Moments | None, depth: int, looked_up: bool) -> np.ndarray:
    """The moments, trusted no further than the amount of data allows."""
    if moments is None or not np.isfinite(moments.products).all() or not moments.products.any():
        return np.ones(depth)
    power = (moments.products if moments.products.ndim == 1 else moments.products.diagonal()).astype(np.float64)
    raised = power + (power.mean() if looked_up else _RARE * _typical(power))
    if moments.products.ndim == 1:
        return raised
    # Chance alone gives each pair of channels a squared correlation of 1 / count. Only the excess is kept.
    inverse = (raised**-0.5).astype(np.float32)
    products = np.multiply(moments.products, inverse, dtype=np.float32)
    products *= inverse[:, None]
    correlation = np.einsum("ij,ij->i", products, products).sum(dtype=np.float64) - np.square(power / raised).sum()
    chance = (power / raised).sum() ** 2 / moments.count
    products *= 1 - chance / max(correlation, chance)
    np.fill_diagonal(products, 1)
    sizes = np.sqrt(raised / raised.max()).astype(np.float32)  # only their proportions matter
    products *= sizes
    products *= sizes[:, None]
    return products


def _typical(power: np.ndarray) -> float:
    return float(np.median(power[power > 0])) if power.any() else 1.0


def _gain(matrix: np.ndarray, input_power: np.ndarray) -> np.ndarray:
    """Once rotated, the error grows as |x * gain| * |weights / gain|, and this gain makes that least."""
    power = np.einsum("kn,kn->k", matrix, matrix, dtype=np.float64)
    gain = ((power + 1e-4 * _typical(power)) / input_power) ** 0.25
    # Without random signs, the rotation would gather the inputs' common mean into one outlier.
    signs = np.random.default_rng(0).choice([-1, 1], len(gain))
    return (signs * gain / np.median(gain)).astype(np.float32)


def _feedback(products: np.ndarray) -> np.ndarray:
    """Entry k, j is the share of row j's rounding error that row k can cancel, for j < k (Frantar et al., GPTQ)."""
    backwards = products[::-1, ::-1].astype(np.float64)
    np.fill_diagonal(backwards, backwards.diagonal() + _DAMPING * backwards.diagonal().mean())
    lower = np.linalg.cholesky(backwards.T)  # it is symmetric, and LAPACK reads by columns
    return np.divide(lower, lower.diagonal(), dtype=np.float32)[::-1, ::-1].copy().T


def _scales(weights: np.ndarray, bits: int) -> np.ndarray:
    """For each column, the best of a few steps between clipping as for a normal distribution and not at all."""
    middle = (2**bits - 1) / 2
    largest = np.abs(weights).max(0)
    unit = weights / np.where(largest, largest, 1)
    clip = np.clip(_CLIPS[bits] * np.sqrt(np.square(unit).mean(0)), 1e-3, 1)
    steps = np.stack([clip**power / middle for power in (1, 0.75, 0.4, 0)])
    errors = []
    for step in steps:
        scaled = unit / step
        scaled -= _nearest(scaled, middle)
        errors.append(np.einsum("kn,kn->n", scaled, scaled) * step * step)
    return np.choose(np.argmin(errors, axis=0), steps) * largest


def _nearest(scaled: np.ndarray, middle: float) -> np.ndarray:
    """Levels lie halfway between integers."""
    levels = np.floor(scaled)
    levels += 0.5
    return np.clip(levels, -middle, middle, out=levels)


def _round(scaled: np.ndarray, bits: int, feedback: np.ndarray | None) -> np.ndarray:
    middle = (2**bits - 1) / 2
    if feedback is None:
        return (_nearest(scaled, middle) + middle).astype(np.uint8)
    codes, errors = np.empty(scaled.shape, np.uint8), np.empty_like(scaled)
    for first in range(0, len(scaled), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        for row, wanted in enumerate(scaled[rows] + feedback[rows, :first] @ errors[:first], first):
            levels = _nearest(wanted + feedback[row, first:row] @ errors[first:row], middle)
            codes[row], errors[row] = levels + middle, scaled[row] - levels
    return codes
