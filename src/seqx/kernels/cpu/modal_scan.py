"""ModalScan. A tile is a cache line of one row's channels, through all time."""

from seqx.kernels.cpu.complex_vectors import load_pair, load_parts, plus, store_pair, store_parts, times_plus
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, LINE, Plan, locate_strip, pieces
from seqx.kernels.cpu.vector import fma, load_first, prefetch, splat, store_first

RATE, WEIGHT, STATE, MODE = (2 * LANES * place for place in range(4))  # a mode's floats in scratch memory
AHEAD = 8  # steps, since one lies too far from the next for the CPU to fetch it unasked


@inline
def plan(op, phase):
    tiles = op.batch * pieces(op.channels, LINE)
    return Plan(tiles, tiles * (op.time + 2) * op.modes, op.modes * MODE * FLOAT_BYTES, 0)


@inline
def run(op, phase, tile):
    row, first, count = locate_strip(tile, op.channels, LINE)
    for c in range(first, first + count, LANES):
        left, states = op.channels - c, row * op.modes * op.channels
        for n in range(op.modes):
            mode, at = op.scratch + n * MODE, n * op.channels + c
            store_pair(mode + RATE, LANES, load_parts(op.rate_real, op.rate_imag, at, left))
            store_pair(mode + WEIGHT, LANES, load_parts(op.weight_real, op.weight_imag, at, left))
            store_pair(mode + STATE, LANES, load_parts(op.past_real, op.past_imag, states + at, left))
        for t in range(row * op.time, (row + 1) * op.time):
            prefetch(op.x + (t + AHEAD) * op.channels + c)
            x, added, taken = load_first(op.x + t * op.channels + c, left), splat(0), splat(0)
            for n in range(op.modes):
                mode = op.scratch + n * MODE
                h, weight = load_pair(mode + STATE, LANES), load_pair(mode + WEIGHT, LANES)
                h = plus(h, times_plus(load_pair(mode + RATE, LANES), h, (x, splat(-0.0))))
                store_pair(mode + STATE, LANES, h)
                added, taken = fma(weight[0], h[0], added), fma(weight[1], h[1], taken)
            store_first(op.y + t * op.channels + c, added - taken, left)
        for n in range(op.modes):
            h = load_pair(op.scratch + n * MODE + STATE, LANES)
            store_parts(op.present_real, op.present_imag, states + n * op.channels + c, h, left)
