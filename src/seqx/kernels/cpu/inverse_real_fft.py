"""InverseRealFFT, as the conjugate of the forward transform of the conjugate. A tile is a run of rows."""

from seqx.kernels.cpu.complex_vectors import conjugate, load_pair, load_parts, store_pair
from seqx.kernels.cpu.fourier import (
    fill_tables,
    is_halved,
    plan_rows,
    real_count,
    rows_of,
    transform,
    untangled,
    work_for,
)
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.vector import interleave_high, interleave_low, load, load_first, store_first


@inline
def plan(op, phase):
    return plan_rows(op.rows, real_count(op.size), phase)


@inline
def _put(op, row, at, samples):
    store_first(op.y + row * op.size + at, samples * load_first(op.window + at, op.size - at), op.size - at)


@inline
def run(op, phase, tile):
    work, bins = work_for(op, real_count(op.size)), op.size // 2 + 1
    if phase == 0:
        fill_tables(work, is_halved(op.size))
        return
    gap, spectrum = work.gap, work.second if is_halved(op.size) else work.first
    first, stop = rows_of(work, op.rows, tile)
    for row in range(first, stop):
        for at in range(0, max(bins, work.points), LANES):
            store_pair(spectrum + at, gap, conjugate(load_parts(op.real, op.imag, row * bins + at, bins - at)))
        spectrum[gap] = 0.0
        if is_halved(op.size):
            spectrum[gap + work.points] = 0.0
            for at in range(0, work.points, LANES):
                store_pair(work.first + at, gap, untangled(work, spectrum, at))
        else:
            spectrum[0] *= 0.5  # each of the other bins stands for its mirror image too
        z = transform(work)
        for at in range(0, work.points, LANES):
            if is_halved(op.size):
                even, odd = conjugate(load_pair(z + at, gap))
                _put(op, row, 2 * at, interleave_low(even, odd))
                _put(op, row, 2 * at + LANES, interleave_high(even, odd))
            else:
                _put(op, row, at, load(z + at) * 2.0)
