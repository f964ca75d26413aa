"""MatrixScan. A tile is a strip of one head's columns, through all time.

What a step needs of the state before it is summed while the step before writes that state, so each step is one pass.
"""

import numpy as np

from seqx.kernels.cpu.matrix_strips import (
    PAIR,
    VECTORS,
    Factors,
    advance,
    advance_lagging,
    has_pair,
    on_strips,
    read,
    strip_at,
    widest_strip,
)
from seqx.kernels.cpu.runs import prefetch_run
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces
from seqx.kernels.cpu.vector import load_first, local, splat, store_first
from seqx.ops.signatures import ALONG_B, ALONG_K, NO_FEEDBACK

STEPS_AHEAD = 2


@inline
def plan(op, phase):
    heads, width = op.batch * op.heads, widest_strip(op.depth)
    work = heads * (op.time + 1) * op.width * (op.depth + 8)  # fetching the state costs about a step
    return Plan(heads * pieces(op.width, width), work // 24, op.depth * width * FLOAT_BYTES, 0)


@inline
def _prefetch(op, feedback, of_head, of_group, first, count):
    prefetch_run(op.v + of_head * op.width + first, count)
    prefetch_run(op.y + of_head * op.width + first, count)
    prefetch_run(op.decay + of_head * (op.depth if op.per_key else 1), op.depth if op.per_key else 1)
    prefetch_run(op.q + of_group, op.depth)
    prefetch_run(op.k + of_group, op.depth)
    if feedback:
        prefetch_run(op.a + of_group, op.depth)
    if feedback == ALONG_B:
        prefetch_run(op.b + of_group, op.depth)


@inline
def _scan(op, feedback, vectors, lanes, row, head, first):
    group, group_stride = head // (op.heads // op.groups), op.groups * op.depth
    state = (row * op.heads + head) * op.depth * op.width + first
    along_k, along_b = local(VECTORS, splat(0)), local(VECTORS, splat(0))
    by_q, by_a = local(VECTORS, splat(0)), local(VECTORS, splat(0))
    for v in range(vectors):
        by_q[v] = by_a[v] = splat(0)

    for done in range(op.time):
        t = row * op.time + done
        of_head, of_group = t * op.heads + head, t * group_stride + group * op.depth
        following = of_group + (group_stride if done + 1 < op.time else 0)
        at = of_head * op.width + first
        strip = strip_at(
            done, op.time, op.depth, op.past + state, op.present + state, op.width, op.scratch, vectors * LANES
        )
        if done + STEPS_AHEAD < op.time:
            ahead = of_head + STEPS_AHEAD * op.heads, of_group + STEPS_AHEAD * group_stride
            _prefetch(op, feedback, *ahead, first, vectors * LANES)
        if done == 0 and feedback:
            read(by_a, vectors, lanes, strip, op.a + of_group)
        if done == 0 and op.reads_past:
            read(by_q, vectors, lanes, strip, op.q + of_group)
        for v in range(vectors):
            if op.reads_past:
                store_first(op.y + at + v * LANES, by_q[v], lanes)
            along_k[v] = load_first(op.v + at + v * LANES, lanes) * op.write[of_head]
            erase = load_first(op.erase + at + v * LANES, lanes) if op.per_value else splat(op.erase[of_head])
            along_b[v] = -erase * by_a[v]
            if feedback == ALONG_K:
                along_k[v] += along_b[v]
            by_q[v] = by_a[v] = splat(0)
        decay = (op.decay + of_head * op.depth, 1) if op.per_key else (op.decay + of_head, 0)
        q = op.q + (following if op.reads_past else of_group)
        factors = Factors(decay[0], decay[1], op.k + of_group, op.b + of_group, q, op.a + following)
        advance(feedback, vectors, lanes, strip, factors, along_k, along_b, by_q, by_a)
        for v in range(vectors):
            if not op.reads_past:
                store_first(op.y + at + v * LANES, by_q[v], lanes)


@inline
def _scan_lagging(op, vectors, lanes, row, head, first):
    """With no feedback and one decay for all keys."""
    group, group_stride = head // (op.heads // op.groups), op.groups * op.depth
    state = (row * op.heads + head) * op.depth * op.width + first
    along_k, by_q, scale, done = local(PAIR, splat(0)), local(PAIR, splat(0)), np.float32(1), 0
    while done < op.time:
        t, paired = row * op.time + done, has_pair(done, op.time)
        of_head, of_group = t * op.heads + head, t * group_stride + group * op.depth
        gap = op.heads * paired  # from this step's head to the next's
        strip = strip_at(
            done, op.time, op.depth, op.past + state, op.present + state, op.width, op.scratch, vectors * LANES
        )
        for step in range(2):
            ahead = STEPS_AHEAD + step
            if done + ahead < op.time:
                _prefetch(
                    op, NO_FEEDBACK, of_head + ahead * op.heads, of_group + ahead * group_stride, first, vectors * LANES
                )
            for v in range(vectors):
                written = load_first(op.v + (of_head + step * gap) * op.width + first + v * LANES, lanes)
                along_k[step * vectors + v] = written * op.write[of_head + step * gap]
        decays, k, q = (op.decay[of_head], op.decay[of_head + gap]), op.k + of_group, op.q + of_group
        taken, scale = advance_lagging(vectors, lanes, strip, paired, scale, decays, k, q, group_stride, along_k, by_q)
        for step in range(2):
            for v in range(vectors):
                if step < taken:
                    store_first(
                        op.y + (of_head + step * gap) * op.width + first + v * LANES, by_q[step * vectors + v], lanes
                    )
        done += taken


@inline
def _scan_any(op, vectors, lanes, row, head, first):
    if op.feedback == ALONG_K:
        _scan(op, ALONG_K, vectors, lanes, row, head, first)
    elif op.feedback == ALONG_B:
        _scan(op, ALONG_B, vectors, lanes, row, head, first)
    elif op.per_key or op.reads_past:
        _scan(op, NO_FEEDBACK, vectors, lanes, row, head, first)
    else:
        _scan_lagging(op, vectors, lanes, row, head, first)


_run_strip = on_strips(_scan_any)


@inline
def run(op, phase, tile):
    _run_strip(op, op.depth, tile)
