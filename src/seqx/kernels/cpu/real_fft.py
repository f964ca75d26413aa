"""RealFFT. A tile is a run of rows."""

from seqx.kernels.cpu.complex_vectors import load_pair, store_pair, store_parts
from seqx.kernels.cpu.fourier import (
    even_lanes,
    fill_tables,
    is_halved,
    odd_lanes,
    plan_rows,
    real_count,
    rows_of,
    transform,
    untangled,
    work_for,
)
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.vector import load_first, splat


@inline
def plan(op, phase):
    return plan_rows(op.rows, real_count(op.size), phase)


@inline
def _windowed(op, row, at):
    return load_first(op.x + row * op.size + at, op.size - at) * load_first(op.window + at, op.size - at)


@inline
def run(op, phase, tile):
    work, bins = work_for(op, real_count(op.size)), op.size // 2 + 1
    if phase == 0:
        fill_tables(work, is_halved(op.size))
        return
    first, stop = rows_of(work, op.rows, tile)
    for row in range(first, stop):
        for at in range(0, work.points, LANES):
            if is_halved(op.size):
                low, high = _windowed(op, row, 2 * at) * 0.5, _windowed(op, row, 2 * at + LANES) * 0.5
                store_pair(work.first + at, work.gap, (even_lanes(low, high), odd_lanes(low, high)))
            else:
                store_pair(work.first + at, work.gap, (_windowed(op, row, at), splat(0)))
        z, real, imag = transform(work), op.y + 2 * row * bins, op.y + (2 * row + 1) * bins
        z[work.points], z[work.gap + work.points] = z[0], z[work.gap]
        for at in range(0, bins, LANES):
            value = untangled(work, z, at) if is_halved(op.size) else load_pair(z + at, work.gap)
            store_parts(real, imag, at, value, bins - at)
        imag[0] = 0.0  # exactly, since its sign decides between a phase of pi and of -pi
        if is_halved(op.size):
            imag[bins - 1] = 0.0
