"""QuantizedConv. Phase 0 rounds each step of the input, and phase 1 multiplies."""

from seqx.kernels.cpu.pairs import add_rounded_products, round_rows, rounded_width
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces, split
from seqx.kernels.cpu.vector import fma, load, local, splat
from seqx.kernels.cpu.windows import ROWS, VECTORS, plan_products, runner_of
from seqx.ops.signatures import PANEL

ROUNDED_PER_TILE = 64  # steps


@inline
def _multiply(op, sums, steps, rows, column, vectors):
    inputs, codes, pairs = local(ROWS, op.shared), local(VECTORS, op.codes), pieces(op.depth, 2)
    for i in range(rows * vectors):
        sums[i] = splat(0)
    for tap in range(op.taps):
        for r in range(rows):
            inputs[r] = op.shared + (steps[r] + tap * op.dilation) * rounded_width(op.depth)
        for v in range(vectors):
            panel, lane = split(column + v * LANES, PANEL)
            codes[v] = op.codes + 2 * ((panel * op.taps + tap) * pairs * PANEL + lane)
        add_rounded_products(sums, inputs, rows, codes, vectors, pairs, 2 * PANEL)
    for v in range(vectors):
        scales, bias = load(op.scales + column + v * LANES), load(op.bias + column + v * LANES)
        for r in range(rows):
            sums[r * vectors + v] = fma(sums[r * vectors + v], scales, bias)


_run = runner_of(_multiply)


@inline
def plan(op, phase):
    if phase == 1:
        return plan_products(op, 200)
    steps = op.rows * op.steps
    shared = steps * rounded_width(op.depth) * FLOAT_BYTES
    return Plan(pieces(steps, ROUNDED_PER_TILE), steps * (8 + op.depth // 16), 0, shared)


@inline
def run(op, phase, tile):
    if phase == 1:
        _run(op, tile)
        return
    first = tile * ROUNDED_PER_TILE
    count = min(ROUNDED_PER_TILE, op.rows * op.steps - first)
    round_rows(op.shared + first * rounded_width(op.depth), op.x + first * op.depth, op.gain, count, op.depth)
