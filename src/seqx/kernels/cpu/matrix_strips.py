"""One step of a matrix state, on a strip of its columns. The columns never meet, so a strip can run through all time.

Each element goes through the same operations whatever the strip, the chunk or the place of a step in it.
"""

from typing import Any, NamedTuple

from seqx.kernels.cpu.runs import copy, prefetch_run
from seqx.kernels.cpu.target import LANES, REGISTERS, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES
from seqx.kernels.cpu.vector import fma, load_first, local, splat, store_first
from seqx.ops.signatures import ALONG_B

VECTORS = REGISTERS // 8
HALF = VECTORS // 2
STRIP_BYTES = 32 * 1024  # to stay in the first-level cache
ROWS_AHEAD = 8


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
    return (HALF if HALF > 1 and rows * VECTORS * LANES * FLOAT_BYTES > STRIP_BYTES else VECTORS) * LANES


@inline
def strip_at(step, steps, rows, past, present, stride, scratch, width):
    """Between the first step and the last, the state is in scratch, where it is aligned and compact."""
    old, old_stride = (past, stride) if step == 0 else (scratch, width)
    new, new_stride = (present, stride) if step == steps - 1 else (scratch, width)
    return Strip(rows, old, old_stride, new, new_stride, step == 0 or step == steps - 1)


@inline
def keep(rows, past, present, stride, count):
    for n in range(rows):
        copy(present + n * stride, past + n * stride, count)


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
