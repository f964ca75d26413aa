"""MultiHeadScan. A tile is a strip of one head's channels, through all time."""

import numpy as np

from seqx.kernels.cpu.elementary import LOG2_E, exp2, silu_each, softplus
from seqx.kernels.cpu.runs import copy, prefetch_run
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, LINE, Plan, locate_strip, pieces, split
from seqx.kernels.cpu.vector import fma, load_first, local, prefetch, splat, store, store_first

VECTORS = 4
WIDTH = VECTORS * LANES
STEPS_AHEAD = 2
STATES_AHEAD = 8  # in a single step, whose time goes to waiting for the state


@inline
def plan(op, phase):
    heads = op.batch * op.heads
    work = heads * op.time * op.width * (op.states + 8)
    return Plan(heads * pieces(op.width, WIDTH), work // 24, op.states * WIDTH * FLOAT_BYTES, 0)


@inline
def _step_sizes(op, head, first_step, count, steps, decays):
    """The step size and the decay of up to LANES steps."""
    for t in range(LANES):
        steps[t] = op.dt[(first_step + min(t, count - 1)) * op.heads + head]
    dt = load_first(steps, LANES) + op.dt_bias[head]
    if op.softplus:
        dt = softplus(dt)
    store(steps, dt)
    store(decays, exp2(dt * op.A[head] * LOG2_E))


@inline
def _advance(op, vectors, lanes, at, old, new, old_stride, new_stride, B, C, step, decay, skip):
    drive, y, h = local(VECTORS, splat(0)), local(VECTORS, splat(0)), local(VECTORS, splat(0))
    for v in range(vectors):
        x = load_first(op.x + at + v * LANES, lanes)
        drive[v], y[v] = x * step, x * skip if skip != 0 else splat(0)
    for n in range(op.states):
        inward, outward = splat(B[n]), splat(C[n])
        if op.time == 1:
            prefetch_run(old + (n + STATES_AHEAD) * old_stride, vectors * LANES)
            prefetch_run(new + (n + STATES_AHEAD) * new_stride, vectors * LANES)
        for v in range(vectors):
            h[v] = fma(load_first(old + n * old_stride + v * LANES, lanes), decay, drive[v] * inward)
        for v in range(vectors):
            store_first(new + n * new_stride + v * LANES, h[v], lanes)
            y[v] = fma(h[v], outward, y[v])
    gate = local(VECTORS, splat(0))
    for v in range(vectors):
        gate[v] = load_first(op.gate + at + v * LANES, lanes) if op.gated else splat(1)
    if op.gated:
        silu_each(gate, vectors)
    for v in range(vectors):
        store_first(op.y + at + v * LANES, y[v] * gate[v], lanes)


@inline
def run(op, phase, tile):
    row_and_head, first, count = locate_strip(tile, op.width, WIDTH)
    row, head = split(row_and_head, op.heads)
    group = head // (op.heads // op.groups)
    state = row_and_head * op.states * op.width + first
    old, old_stride = op.past + state, op.width
    steps, decays = local(LANES, np.float32(0)), local(LANES, np.float32(0))

    for done in range(op.time):
        t, lane = row * op.time + done, done % LANES
        if lane == 0:
            _step_sizes(op, head, t, op.time - done, steps, decays)
        at = (t * op.heads + head) * op.width + first
        for c in range(0, count, LINE):
            ahead = at + STEPS_AHEAD * op.heads * op.width + c
            prefetch(op.x + ahead)
            prefetch(op.gate + ahead)
            prefetch(op.y + ahead)
        # Between the first step and the last, the state is in scratch, where it is aligned and compact.
        new, new_stride = (op.present + state, op.width) if done == op.time - 1 else (op.scratch, WIDTH)
        shared = (t * op.groups + group) * op.states
        step = (old_stride, new_stride, op.B + shared, op.C + shared, steps[lane], decays[lane], op.skip[head])
        if count == WIDTH:
            _advance(op, VECTORS, LANES, at, old, new, *step)
        else:
            for c in range(0, count, LANES):
                _advance(op, 1, count - c, at + c, old + c, new + c, *step)
        old, old_stride = new, new_stride

    if op.time == 0:
        for n in range(op.states):
            copy(op.present + state + n * op.width, old + n * op.width, count)
