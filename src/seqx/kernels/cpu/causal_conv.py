"""CausalConv. A tile is a run of one row's steps.

Only a row's first tile reads the past, and it writes the present when it is done. So the two may be one buffer.
"""

from seqx.kernels.cpu.elementary import silu_each
from seqx.kernels.cpu.runs import copy, prefetch_run
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import Plan, pieces, split
from seqx.kernels.cpu.vector import fma, load_first, local, splat, store_first

VECTORS = 4
STEPS_AHEAD = 2
TILE_FLOATS = 32768
STRIP = 512  # channels whose weights and recent inputs fit in the first-level cache


@inline
def _steps_per_tile(op):
    return max(TILE_FLOATS // op.channels, op.taps)


@inline
def _tiles_per_row(op):
    return max(pieces(op.time, _steps_per_tile(op)), 1)


@inline
def plan(op, phase):
    return Plan(op.batch * _tiles_per_row(op), op.batch * op.time * op.channels * (op.taps + 4) // 48, 0, 0)


@inline
def _input(op, row, t):
    """The input at step t, which may be before this chunk."""
    if t < 0:
        return op.past + ((row + 1) * (op.taps - 1) + t) * op.channels
    return op.x + (row * op.time + t) * op.channels


@inline
def _convolve(op, row, t, first, vectors, lanes):
    y = local(VECTORS, splat(0))
    for v in range(vectors):
        y[v] = load_first(op.bias + first + v * LANES, lanes)
    for k in range(op.taps):
        x, weight = _input(op, row, t + k + 1 - op.taps) + first, op.weight + k * op.channels + first
        for v in range(vectors):
            y[v] = fma(load_first(x + v * LANES, lanes), load_first(weight + v * LANES, lanes), y[v])
    result = op.y + (row * op.time + t) * op.channels + first
    if op.time > STEPS_AHEAD:
        prefetch_run(op.x + (row * op.time + t + STEPS_AHEAD) * op.channels + first, vectors * LANES)
        prefetch_run(result + STEPS_AHEAD * op.channels, vectors * LANES)
    if op.silu:
        silu_each(y, vectors)
    for v in range(vectors):
        store_first(result + v * LANES, y[v], lanes)


@inline
def run(op, phase, tile):
    row, piece = split(tile, _tiles_per_row(op))
    steps = _steps_per_tile(op)
    for first in range(0, op.channels, STRIP):
        end = min(first + STRIP, op.channels)
        grouped = end - end % (VECTORS * LANES)
        for t in range(piece * steps, min((piece + 1) * steps, op.time)):
            for c in range(first, grouped, VECTORS * LANES):
                _convolve(op, row, t, c, VECTORS, LANES)
            for c in range(grouped, end, LANES):
                _convolve(op, row, t, c, 1, end - c)
    if piece == 0:
        kept = op.taps - 1
        for k in range(kept):
            copy(op.present + (row * kept + k) * op.channels, _input(op, row, op.time - kept + k), op.channels)
