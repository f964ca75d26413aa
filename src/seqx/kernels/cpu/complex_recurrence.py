"""ComplexRecurrence. A tile is a strip of one row's channels, through all time."""

from seqx.kernels.cpu.complex_vectors import load_pair, load_parts, store_pair, store_parts, times_plus
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, locate_strip, pieces, strip_width

WIDEST = 512


@inline
def plan(op, phase):
    tiles = op.batch * pieces(op.channels, strip_width(op.batch, op.channels, WIDEST))
    return Plan(tiles, op.batch * op.time * op.channels // 4, 2 * WIDEST * FLOAT_BYTES, 0)


@inline
def run(op, phase, tile):
    row, first, count = locate_strip(tile, op.channels, strip_width(op.batch, op.channels, WIDEST))
    state, place = op.scratch, row * op.channels + first
    for c in range(0, count, LANES):
        store_pair(state + c, WIDEST, load_parts(op.past_real, op.past_imag, place + c, count - c))
    for t in range(row * op.time, (row + 1) * op.time):
        for c in range(0, count, LANES):
            at, left = t * op.channels + first + c, count - c
            a, b = load_parts(op.a_real, op.a_imag, at, left), load_parts(op.b_real, op.b_imag, at, left)
            h = times_plus(a, load_pair(state + c, WIDEST), b)
            store_pair(state + c, WIDEST, h)
            store_parts(op.h_real, op.h_imag, at, h, left)
    for c in range(0, count, LANES):
        store_parts(op.present_real, op.present_imag, place + c, load_pair(state + c, WIDEST), count - c)
