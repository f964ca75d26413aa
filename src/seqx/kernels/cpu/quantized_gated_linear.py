"""QuantizedGatedLinear. Each row goes through Gate's kernel on its way to be rounded, and is never stored as floats."""

from seqx.kernels.cpu.arguments import arguments_of
from seqx.kernels.cpu.gate import gate_row
from seqx.kernels.cpu.quantized_linear import multiply_tile, round_row, rounded_rows
from seqx.kernels.cpu.quantized_linear import plan as plan_linear
from seqx.kernels.cpu.target import inline
from seqx.kernels.cpu.tiles import Plan
from seqx.ops.signatures import QUANTIZED_LINEAR

Linear = arguments_of(QUANTIZED_LINEAR)


@inline
def _linear(op):
    return Linear(
        x=op.x, gain=op.gain, codes=op.codes, scales=op.scales, bias=op.bias, residual=op.residual,
        y1=op.y, y2=op.y, y3=op.y, rows=op.rows, depth=op.channels, panels=op.panels, chunks=op.chunks,
        bits=op.bits, block=op.block, first=op.columns, second=0, third=0, normalize=0, biased=op.biased,
        added=op.added, epsilon=op.epsilon, scratch=op.scratch, shared=op.shared,
    )  # fmt: skip


@inline
def plan(op, phase):
    tiles, nanoseconds, scratch, shared = plan_linear(_linear(op), phase)
    return Plan(tiles, nanoseconds if phase else 2 * nanoseconds, scratch, shared)


@inline
def run(op, phase, tile):
    if phase:
        multiply_tile(_linear(op), tile)
        return
    first, end = rounded_rows(_linear(op), tile)
    for row in range(first, end):
        gate_row(op, row, op.scratch)
        round_row(_linear(op), row, op.scratch)
