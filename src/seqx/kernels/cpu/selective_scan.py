"""SelectiveScan. A tile is a strip of one row's channels, through all time.

Time goes by in blocks. A block's inputs are staged in scratch, a few states at a time then run through all its steps
in registers, and the results leave. So memory is walked along its rows, and the state is touched once a block.
"""

from seqx.kernels.cpu.elementary import LOG2_E, exp2_each, silu_each, softplus_each
from seqx.kernels.cpu.runs import copy
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, LINE, Plan, locate_strip, pieces, strip_width
from seqx.kernels.cpu.vector import fma, load, load_first, local, prefetch, splat, store, store_first, where

GROUP = 4  # states, or vectors of channels, worked on side by side
BLOCK_STEPS = 16
FEW_STEPS = 4  # over which waiting for the state would take longer than the arithmetic
AHEAD = 128  # channels of the state asked for before they are needed
STAGED_FLOATS = 2048  # steps times channels, to stay in the first-level cache
# Scratch holds these three vectors for each step, then the same for the next vector of channels.
STEP, DRIVE, RESULT, STAGE = 0, LANES, 2 * LANES, 3 * LANES


@inline
def _block_steps(op):
    return min(max(op.time, 1), BLOCK_STEPS)


@inline
def _width(op):
    return strip_width(op.batch, op.channels, STAGED_FLOATS // _block_steps(op))


@inline
def plan(op, phase):
    width = _width(op)
    work = op.batch * (op.time + 1) * op.channels * (op.states + 4)  # fetching the state costs about a step
    scratch = pieces(width, GROUP * LANES) * GROUP * _block_steps(op) * STAGE
    return Plan(op.batch * pieces(op.channels, width), work // 8, scratch * FLOAT_BYTES, 0)


@inline
def _stage(op, at, channel, count, staged, stride):
    dt = local(GROUP, splat(0))
    for v in range(GROUP):
        c = v * LANES
        dt[v] = load_first(op.dt + at + c, count - c) + load_first(op.dt_bias + channel + c, count - c)
    if op.softplus:
        softplus_each(dt, GROUP)
    for v in range(GROUP):
        c = v * LANES
        x = load_first(op.x + at + c, count - c)
        store(staged + v * stride + STEP, dt[v] * LOG2_E)
        store(staged + v * stride + DRIVE, dt[v] * x)
        skip = load_first(op.skip + channel + c, count - c)
        store(staged + v * stride + RESULT, where(skip == 0, skip, skip * x))


@inline
def _advance(op, states, lanes, A, old, new, B, C, staged, steps):
    rate, h, decay = local(GROUP, splat(0)), local(GROUP, splat(0)), local(GROUP, splat(0))
    for n in range(states):
        rate[n], h[n] = load_first(A + n * op.channels, lanes), load_first(old + n * op.channels, lanes)
    for _ in range(steps):
        for n in range(states):
            decay[n] = load(staged + STEP) * rate[n]
        exp2_each(decay, states)
        y = load(staged + RESULT)
        for n in range(states):
            h[n] = fma(decay[n], h[n], load(staged + DRIVE) * B[n])
            y = fma(h[n], C[n], y)
        store(staged + RESULT, y)
        staged, B, C = staged + STAGE, B + op.states, C + op.states
    for n in range(states):
        store_first(new + n * op.channels, h[n], lanes)


@inline
def _advance_strip(op, states, n, A, old, new, t, steps, count, stride):
    B, C, at = op.B + t * op.states + n, op.C + t * op.states + n, n * op.channels
    staged = op.scratch
    for c in range(0, count, LANES):
        if op.time <= FEW_STEPS:
            past_the_end = c + AHEAD >= count  # of the strip, which then begins again with the next states
            ahead = at + c + AHEAD + (states * op.channels - count if past_the_end else 0)
            for row in range(states):
                prefetch(A + ahead + row * op.channels)
                prefetch(old + ahead + row * op.channels)
                prefetch(new + ahead + row * op.channels)
        _advance(op, states, count - c, A + at + c, old + at + c, new + at + c, B, C, staged, steps)
        staged += stride


@inline
def _emit(op, at, count, staged, stride):
    gate = local(GROUP, splat(0))
    for v in range(GROUP):
        gate[v] = load_first(op.gate + at + v * LANES, count - v * LANES) if op.gated else splat(1)
    if op.gated:
        silu_each(gate, GROUP)
    for v in range(GROUP):
        store_first(op.y + at + v * LANES, load(staged + v * stride + RESULT) * gate[v], count - v * LANES)


@inline
def _prefetch(op, at, count):
    for c in range(at, at + count, LINE):
        prefetch(op.x + c)
        prefetch(op.dt + c)
        prefetch(op.gate + c)
        prefetch(op.y + c)


@inline
def run(op, phase, tile):
    row, first, count = locate_strip(tile, op.channels, _width(op))
    state = row * op.states * op.channels + first
    A, old, new = op.A + first, op.past + state, op.present + state
    stride, grouped = _block_steps(op) * STAGE, op.states - op.states % GROUP
    for done in range(0, op.time, BLOCK_STEPS):
        t, steps = row * op.time + done, min(BLOCK_STEPS, op.time - done)
        for step in range(steps):
            for c in range(0, count, GROUP * LANES):
                staged = op.scratch + c // LANES * stride + step * STAGE
                _stage(op, (t + step) * op.channels + first + c, first + c, count - c, staged, stride)
        for n in range(0, grouped, GROUP):
            if done + steps < op.time:
                for step in range(n * steps // grouped, (n + GROUP) * steps // grouped):
                    _prefetch(op, (t + steps + step) * op.channels + first, count)
            _advance_strip(op, GROUP, n, A, old, new, t, steps, count, stride)
        for n in range(grouped, op.states):
            _advance_strip(op, 1, n, A, old, new, t, steps, count, stride)
        for step in range(steps):
            for c in range(0, count, GROUP * LANES):
                staged = op.scratch + c // LANES * stride + step * STAGE
                _emit(op, (t + step) * op.channels + first + c, count - c, staged, stride)
        old = new
    for n in range(op.states if op.time == 0 else 0):
        copy(new + n * op.channels, old + n * op.channels, count)
