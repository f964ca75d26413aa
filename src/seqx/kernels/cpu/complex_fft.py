"""ComplexFFT. A tile is a run of rows."""

from seqx.kernels.cpu.complex_vectors import load_pair, load_parts, store_pair, store_parts
from seqx.kernels.cpu.fourier import (
    fill_tables,
    plan_rows,
    rows_of,
    transform,
    work_for,
)
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.vector import load_first


@inline
def plan(op, phase):
    return plan_rows(op.rows, op.size, phase)


@inline
def run(op, phase, tile):
    work, size = work_for(op, op.size), op.size
    if phase == 0:
        fill_tables(work, False)
        return
    first, stop = rows_of(work, op.rows, tile)
    for row in range(first, stop):
        for at in range(0, size, LANES):
            x, window = load_parts(op.real, op.imag, row * size + at, size - at), load_first(op.window + at, size - at)
            store_pair(work.first + at, work.gap, (x[0] * window, x[1] * window))
        z, y = transform(work), op.y + 2 * row * size
        for at in range(0, size, LANES):
            store_parts(y, y + size, at, load_pair(z + at, work.gap), size - at)
