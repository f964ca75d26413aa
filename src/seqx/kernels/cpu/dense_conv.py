"""DenseConv."""

from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import split
from seqx.kernels.cpu.vector import fma, load, local, splat
from seqx.kernels.cpu.windows import ROWS, VECTORS, plan_products, runner_of
from seqx.ops.signatures import PANEL


@inline
def _multiply(op, sums, steps, rows, column, vectors):
    inputs, panels, weights = local(ROWS, op.x), local(VECTORS, op.weight), local(VECTORS, splat(0))
    for v in range(vectors):
        panel, lane = split(column + v * LANES, PANEL)
        panels[v] = op.weight + panel * op.taps * op.depth * PANEL + lane
        for r in range(rows):
            sums[r * vectors + v] = load(op.bias + column + v * LANES)
    # With no dilation a window is one run in memory, which matters where a step has few channels.
    taps, depth = (1, op.taps * op.depth) if op.dilation == 1 else (op.taps, op.depth)
    for tap in range(taps):
        for r in range(rows):
            inputs[r] = op.x + (steps[r] + tap * op.dilation) * op.depth
        for k in range(depth):
            for v in range(vectors):
                weights[v] = load(panels[v] + k * PANEL)
            for r in range(rows):
                factor = splat(inputs[r][k])
                for v in range(vectors):
                    sums[r * vectors + v] = fma(factor, weights[v], sums[r * vectors + v])
        for v in range(vectors):
            panels[v] += depth * PANEL


_run = runner_of(_multiply)


@inline
def plan(op, phase):
    return plan_products(op, 100)


@inline
def run(op, phase, tile):
    _run(op, tile)
