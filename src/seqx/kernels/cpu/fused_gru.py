"""FusedGRU."""

from seqx.kernels.cpu.elementary import sigmoid_each, tanh
from seqx.kernels.cpu.gated_cells import kernel_of
from seqx.kernels.cpu.gated_products import FLOATS
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.vector import fma, load, load_first, local, splat, store_first

GATES = 3


@inline
def _cell(op, from_input, from_hidden, old, new, at, count):
    sums = local(2, splat(0))
    for gate in range(2):
        sums[gate] = load(from_input + gate * LANES) + load(from_hidden + gate * LANES)
    sigmoid_each(sums, 2)
    reset, keep = sums[0], sums[1]
    candidate = tanh(fma(reset, load(from_hidden + 2 * LANES), load(from_input + 2 * LANES)))
    store_first(new, fma(keep, load_first(old, count) - candidate, candidate), count)


def gru_of(products):
    return kernel_of(GATES, _cell, products)


plan, run = gru_of(FLOATS)
