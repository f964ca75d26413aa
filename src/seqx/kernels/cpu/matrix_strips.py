"""One step of a matrix state, on a strip of its columns. The columns never meet, so a strip can run through all time.

A decay that all rows share need not touch the state in each step. The state then lags behind by a `scale`, which
divides what is written and multiplies what is read, until a later step applies it. That saves a product in three.
"""

from typing import Any, NamedTuple

import numpy as np

from seqx.kernels.cpu.runs import copy, prefetch_run
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, locate_strip, split
from seqx.kernels.cpu.vector import every, fma, load_first, local, splat, store_first
from seqx.ops.signatures import ALONG_B, NO_FEEDBACK

VECTORS = 4
HALF = VECTORS // 2
STRIP_BYTES = 32 * 1024  # to stay in the first-level cache
ROWS_AHEAD = 8
PAIR = 2 * VECTORS
LEAST_SCALE, LARGEST_DEFERRED = 2.0**-40, 2.0**30  # which leave what is written far from overflow


class Strip(NamedTuple):
    rows: int
    old: Any
    old_stride: int
    new: Any
    new_stride: int
    is_cold: bool  # so a step's time goes to waiting for it


class Factors(NamedTuple):
    """One number for each row. A decay with a stride of 0 serves all rows."""

    decay: Any
    decay_stride: int
    k: Any
    b: Any
    q: Any
    a: Any


@inline
def widest_strip(rows):
    return (HALF if rows * VECTORS * LANES * FLOAT_BYTES > STRIP_BYTES else VECTORS) * LANES


@inline
def strip_at(step, steps, rows, past, present, stride, scratch, width):
    """Between the first step and the last, the state is in scratch, where it is aligned and compact."""
    old, old_stride = (past, stride) if step == 0 else (scratch, width)
    new, new_stride = (present, stride) if step == steps - 1 else (scratch, width)
    return Strip(rows, old, old_stride, new, new_stride, step == 0 or step == steps - 1)


def on_strips(scan):
    """A tile's work, from `scan(op, vectors, lanes, row, head, first)` for whole vectors or a part of one."""

    @inline
    def run_strip(op, rows, tile):
        row_and_head, first, count = locate_strip(tile, op.width, widest_strip(rows))
        row, head = split(row_and_head, op.heads)
        if op.time == 0:
            for n in range(row_and_head * rows, (row_and_head + 1) * rows):
                copy(op.present + n * op.width + first, op.past + n * op.width + first, count)
        elif count == VECTORS * LANES:
            scan(op, VECTORS, LANES, row, head, first)
        else:
            halved = HALF * LANES if count >= HALF * LANES else 0
            if halved:
                scan(op, HALF, LANES, row, head, first)
            for c in range(halved, count, LANES):
                scan(op, 1, count - c, row, head, first + c)

    return run_strip


@inline
def read(sums, vectors, lanes, strip, weights):
    """sums = Sᵀ weights, for the old state."""
    for v in range(vectors):
        sums[v] = splat(0)
    for n in range(strip.rows):
        old = strip.old + n * strip.old_stride
        prefetch_run(old + ROWS_AHEAD * strip.old_stride, vectors * LANES)
        for v in range(vectors):
            sums[v] = fma(load_first(old + v * LANES, lanes), weights[n], sums[v])


@inline
def advance(feedback, vectors, lanes, strip, factors, along_k, along_b, by_q, by_a):
    """S = decay S + k along_kᵀ + b along_bᵀ. Then by_q gains Sᵀ q, and by_a gains Sᵀ a, as far as `feedback` needs."""
    h = local(VECTORS, splat(0))
    for n in range(strip.rows):
        old, new = strip.old + n * strip.old_stride, strip.new + n * strip.new_stride
        decay, k, q = splat(factors.decay[n * factors.decay_stride]), splat(factors.k[n]), splat(factors.q[n])
        a, b = splat(factors.a[n]), splat(factors.b[n])
        if strip.is_cold:
            prefetch_run(old + ROWS_AHEAD * strip.old_stride, vectors * LANES)
            prefetch_run(new + ROWS_AHEAD * strip.new_stride, vectors * LANES)
        for v in range(vectors):
            added = fma(along_b[v], b, along_k[v] * k) if feedback == ALONG_B else along_k[v] * k
            h[v] = fma(load_first(old + v * LANES, lanes), decay, added)
        for v in range(vectors):
            store_first(new + v * LANES, h[v], lanes)
            by_q[v] = fma(h[v], q, by_q[v])
            if feedback:
                by_a[v] = fma(h[v], a, by_a[v])


@inline
def _can_defer(scale, vectors, written):
    """Whether the state may lag behind its decay by this factor, so that what is written is divided by it."""
    fits = LEAST_SCALE < scale <= 1
    for v in range(vectors):
        fits &= every(abs(written[v]) < LARGEST_DEFERRED)
    return fits


@inline
def _advance_twice(vectors, lanes, strip, k, q, stride, along_k, by_q):
    """Two steps with no decay, in one pass. The second's vectors follow the first's, and its k and q lie further on."""
    together = min(vectors, 2)  # more than two at once measured slower
    h = local(2, splat(0))
    for part in range(vectors // together):
        first = part * together
        for n in range(strip.rows):
            row = strip.old + n * strip.old_stride + first * LANES
            for v in range(together):
                h[v] = load_first(row + v * LANES, lanes)
            for step in range(2):
                key, query = splat(k[step * stride + n]), splat(q[step * stride + n])
                for v in range(together):
                    place = step * vectors + first + v
                    h[v] = fma(along_k[place], key, h[v])
                    by_q[place] = fma(h[v], query, by_q[place])
            for v in range(together):
                store_first(row + v * LANES, h[v], lanes)


@inline
def has_pair(step, steps):
    """Whether this step and the next both have the state in scratch."""
    return 0 < step < steps - 2


@inline
def advance_lagging(vectors, lanes, strip, paired, scale, decays, k, q, stride, along_k, by_q):
    """One step, or if `paired` maybe two, with no feedback. Gives how many, and the new scale. by_q gets Sᵀ q."""
    first = scale * decays[0]
    second = first * decays[1]
    for v in range(2 * vectors):
        by_q[v] = splat(0)
    if paired and _can_defer(first, vectors, along_k) and _can_defer(second, vectors, along_k + vectors):
        for v in range(vectors):
            along_k[v] *= np.float32(1) / first
            along_k[vectors + v] *= np.float32(1) / second
        _advance_twice(vectors, lanes, strip, k, q, stride, along_k, by_q)
        for v in range(vectors):
            by_q[v] *= first
            by_q[vectors + v] *= second
        return 2, second
    decay = local(1, first)
    decay[0] = first
    advance(NO_FEEDBACK, vectors, lanes, strip, Factors(decay, 0, k, k, q, q), along_k, along_k, by_q, by_q)
    return 1, np.float32(1)
