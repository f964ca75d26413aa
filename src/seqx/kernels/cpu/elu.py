"""Elu. A tile is a run of values."""

import math

import numpy as np

from seqx.kernels.cpu.elementary import LOG2_E, exp2
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import Plan, pieces
from seqx.kernels.cpu.vector import fma, load_first, splat, store_first, where

TILE_FLOATS = 32768

# Taylor's series of (exp(x) - 1) / x, highest power first, for where the difference would cancel.
_RATIO, _SERIES_ABOVE = np.array([1 / math.factorial(n) for n in range(7, 0, -1)]), -0.35


@inline
def plan(op, phase):
    return Plan(pieces(op.rows * op.channels, TILE_FLOATS), op.rows * op.channels // 8, 0, 0)


@inline
def run(op, phase, tile):
    end = min((tile + 1) * TILE_FLOATS, op.rows * op.channels)
    for at in range(tile * TILE_FLOATS, end, LANES):
        x, ratio = load_first(op.x + at, end - at), splat(_RATIO[0])
        for k in range(1, len(_RATIO)):
            ratio = fma(ratio, x, _RATIO[k])
        below = where(x > _SERIES_ABOVE, x * ratio, exp2(x * LOG2_E) - 1.0)
        store_first(op.y + at, where(x > 0, x, below * op.alpha), end - at)
