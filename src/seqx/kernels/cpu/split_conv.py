"""SplitConv. It has the tiles of CausalConv, which write to the three outputs."""

from seqx.kernels.cpu.causal_conv import convolve_part
from seqx.kernels.cpu.causal_conv import plan as plan
from seqx.kernels.cpu.target import inline


@inline
def _part(op, index):
    if index == 0:
        return op.y1, op.heads1 * op.width1
    return (op.y2, op.heads2 * op.width2) if index == 1 else (op.y3, op.heads3 * op.width3)


@inline
def run(op, phase, tile):
    start = 0
    for index in range(3):
        y, width = _part(op, index)
        convolve_part(op, tile, y, start, width)
        start += width
