"""MultiHeadScan. A tile is a strip of one head's channels, through all time."""

import numpy as np

from seqx.kernels.cpu.elementary import LOG2_E, exp2, silu_each, softplus
from seqx.kernels.cpu.matrix_strips import PAIR, VECTORS, advance_lagging, has_pair, on_strips, strip_at, widest_strip
from seqx.kernels.cpu.runs import prefetch_run
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces
from seqx.kernels.cpu.vector import load_first, local, splat, store, store_first

STEPS_AHEAD = 4


@inline
def plan(op, phase):
    heads, width = op.batch * op.heads, widest_strip(op.states)
    work = heads * op.time * op.width * (op.states + 8)
    return Plan(heads * pieces(op.width, width), work // 24, op.states * width * FLOAT_BYTES, 0)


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
def _emit(op, vectors, lanes, at, read, skip):
    gate = local(VECTORS, splat(0))
    for v in range(vectors):
        gate[v] = load_first(op.gate + at + v * LANES, lanes) if op.gated else splat(1)
    if op.gated:
        silu_each(gate, vectors)
    for v in range(vectors):
        skipped = load_first(op.x + at + v * LANES, lanes) * skip if skip != 0 else splat(0)
        store_first(op.y + at + v * LANES, (read[v] + skipped) * gate[v], lanes)
    ahead = at + STEPS_AHEAD * op.heads * op.width
    prefetch_run(op.x + ahead, vectors * LANES)
    prefetch_run(op.gate + ahead, vectors * LANES)
    prefetch_run(op.y + ahead, vectors * LANES)


@inline
def _scan(op, vectors, lanes, row, head, first):
    group, state = head // (op.heads // op.groups), (row * op.heads + head) * op.states * op.width + first
    stride, skip = op.heads * op.width, op.skip[head]
    steps, decays = local(LANES, np.float32(0)), local(LANES, np.float32(0))
    drive, y = local(PAIR, splat(0)), local(PAIR, splat(0))
    scale, done, lane = np.float32(1), 0, LANES
    while done < op.time:
        t = row * op.time + done
        if lane >= LANES - 1:
            _step_sizes(op, head, t, op.time - done, steps, decays)
            lane = 0
        at, shared = (t * op.heads + head) * op.width + first, (t * op.groups + group) * op.states
        B, C = op.B + shared, op.C + shared
        strip = strip_at(
            done, op.time, op.states, op.past + state, op.present + state, op.width, op.scratch, vectors * LANES
        )
        paired = has_pair(done, op.time)
        for v in range(vectors):
            drive[v] = load_first(op.x + at + v * LANES, lanes) * steps[lane]
            drive[vectors + v] = load_first(op.x + at + stride * paired + v * LANES, lanes) * steps[lane + 1]
        pair = decays[lane], decays[lane + 1]
        taken, scale = advance_lagging(
            vectors, lanes, strip, paired, scale, pair, B, C, op.groups * op.states, drive, y
        )
        _emit(op, vectors, lanes, at, y, skip)
        if taken == 2:
            _emit(op, vectors, lanes, at + stride, y + vectors, skip)
        done, lane = done + taken, lane + taken


_run_strip = on_strips(_scan)


@inline
def run(op, phase, tile):
    _run_strip(op, op.states, tile)
