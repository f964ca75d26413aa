"""FusedLSTM. The cell state is kept in its output."""

from seqx.kernels.cpu.elementary import sigmoid_each, tanh
from seqx.kernels.cpu.gated_cells import kernel_of
from seqx.kernels.cpu.gated_products import FLOATS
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


def lstm_of(products):
    plan, run_cells = kernel_of(GATES, _cell, products)

    @inline
    def run(op, phase, tile):
        if phase == 0 and tile == 0:
            copy(op.present_cell, op.past_cell, op.batch * op.hidden)
        run_cells(op, phase, tile)

    return plan, run


plan, run = lstm_of(FLOATS)
