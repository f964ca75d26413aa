"""FusedLSTM. The cell state is kept in its output."""

from seqx.kernels.cpu.elementary import sigmoid_each, tanh
from seqx.kernels.cpu.gated_cells import kernel_of, tile_rows
from seqx.kernels.cpu.runs import copy
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.vector import fma, load, load_first, local, splat, store_first

GATES = 4


@inline
def _cell(op, from_input, from_hidden, old, new, at, count):
    sums = local(GATES, splat(0))
    for gate in range(GATES):
        sums[gate] = load(from_input + gate * LANES) + load(from_hidden + gate * LANES)
    candidate, sums[2] = tanh(sums[2]), sums[3]
    sigmoid_each(sums, 3)
    admit, keep, emit = sums[0], sums[1], sums[2]
    cell = fma(keep, load_first(op.present_cell + at, count), admit * candidate)
    store_first(op.present_cell + at, cell, count)
    store_first(new, emit * tanh(cell), count)


plan, _run = kernel_of(GATES, _cell)


@inline
def run(op, phase, tile):
    if phase == 1:
        first, end = tile_rows(op, tile)
        copy(op.present_cell + first * op.hidden, op.past_cell + first * op.hidden, (end - first) * op.hidden)
    _run(op, phase, tile)
