"""CausalConv. A tile is a strip of channels, over a run of one row's steps.

Only a strip's first tile reads the past, and it writes the present when it is done. So the two may be one buffer.
"""

from seqx.kernels.cpu.elementary import silu_each
from seqx.kernels.cpu.runs import copy, prefetch_run
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import Plan, locate_strip, pieces, split, strip_width
from seqx.kernels.cpu.vector import fma, load_first, local, splat, store_first

VECTORS = 4
STEPS_AHEAD = 2
CHANNELS_AHEAD = 256  # in the first step, whose time goes to waiting for the weights and the past
TILE_FLOATS = 32768
LEAST_STEPS = 32  # of a tile, which reads the steps before it again
STRIP = 512  # channels whose weights and recent inputs fit in the first-level cache


@inline
def _steps_per_tile(op):
    return max(TILE_FLOATS // op.channels, LEAST_STEPS, op.taps)


@inline
def _runs_per_row(op):
    return max(pieces(op.time, _steps_per_tile(op)), 1)


@inline
def _width(op):
    runs = op.batch * _runs_per_row(op)
    return op.channels if runs > 1 else strip_width(runs, op.channels, op.channels)


@inline
def plan(op, phase):
    work = op.batch * op.channels * (op.time * (op.taps + 4) + op.taps * 24)
    return Plan(op.batch * _runs_per_row(op) * pieces(op.channels, _width(op)), work // 48, 0, 0)


@inline
def _input(op, row, t):
    """The input at step t, which may be before this chunk."""
    if t < 0:
        return op.past + ((row + 1) * (op.taps - 1) + t) * op.channels
    return op.x + (row * op.time + t) * op.channels


@inline
def _convolve(op, row, t, first, vectors, lanes, result, stride):
    y = local(VECTORS, splat(0))
    for v in range(vectors):
        y[v] = load_first(op.bias + first + v * LANES, lanes)
    for k in range(op.taps):
        x, weight = _input(op, row, t + k + 1 - op.taps) + first, op.weight + k * op.channels + first
        if t == 0:
            prefetch_run(x + CHANNELS_AHEAD, vectors * LANES)
            prefetch_run(weight + CHANNELS_AHEAD, vectors * LANES)
        for v in range(vectors):
            y[v] = fma(load_first(x + v * LANES, lanes), load_first(weight + v * LANES, lanes), y[v])
    if t + STEPS_AHEAD < op.time:
        prefetch_run(_input(op, row, t + STEPS_AHEAD) + first, vectors * LANES)
        prefetch_run(result + STEPS_AHEAD * stride, vectors * LANES)
    if op.silu:
        silu_each(y, vectors)
    for v in range(vectors):
        store_first(result + v * LANES, y[v], lanes)


@inline
def convolve_part(op, tile, y, start, width):
    """The tile's share of `width` channels from `start` on, which are all that y holds."""
    run_of_steps, low, count = locate_strip(tile, op.channels, _width(op))
    row, piece = split(run_of_steps, _runs_per_row(op))
    low, high, steps = max(low, start), min(low + count, start + width), _steps_per_tile(op)
    for first in range(low, high, STRIP):
        end = min(first + STRIP, high)
        grouped = end - (end - first) % (VECTORS * LANES)
        for t in range(piece * steps, min((piece + 1) * steps, op.time)):
            result = y + ((row * op.time + t) * width - start)
            for c in range(first, grouped, VECTORS * LANES):
                _convolve(op, row, t, c, VECTORS, LANES, result + c, width)
            for c in range(grouped, end, LANES):
                _convolve(op, row, t, c, 1, end - c, result + c, width)
    kept = op.taps - 1
    for k in range(kept if piece == 0 else 0):
        present = op.present + (row * kept + k) * op.channels
        copy(present + low, _input(op, row, op.time - kept + k) + low, high - low)


@inline
def run(op, phase, tile):
    convolve_part(op, tile, op.y, 0, op.channels)
