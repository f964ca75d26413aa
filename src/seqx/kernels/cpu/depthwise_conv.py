"""DepthwiseConv. A tile is some steps of the result."""

from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import Plan, pieces, split
from seqx.kernels.cpu.vector import fma, load_first, local, splat, store_first
from seqx.kernels.cpu.windows import count_windows

TILE_FLOATS = 16384
VECTORS = 4  # side by side, which hide the latency


@inline
def plan(op, phase):
    rows = op.rows * count_windows(op)
    return Plan(pieces(rows, pieces(TILE_FLOATS, op.channels)), rows * op.channels * (op.taps + 2) // 48, 0, 0)


@inline
def _sum_taps(op, y, x, at, vectors, left):
    sums = local(VECTORS, splat(0))
    for v in range(vectors):
        sums[v] = load_first(op.bias + at + v * LANES, left)
    for tap in range(op.taps):
        values, weights = x + tap * op.dilation * op.channels + at, op.weight + tap * op.channels + at
        for v in range(vectors):
            sums[v] = fma(load_first(values + v * LANES, left), load_first(weights + v * LANES, left), sums[v])
    for v in range(vectors):
        store_first(y + at + v * LANES, sums[v], left)


@inline
def run(op, phase, tile):
    rows, grouped = pieces(TILE_FLOATS, op.channels), op.channels & -(VECTORS * LANES)
    for row in range(tile * rows, min((tile + 1) * rows, op.rows * count_windows(op))):
        sequence, place = split(row, count_windows(op))
        y, x = op.y + row * op.channels, op.x + (sequence * op.steps + place * op.stride) * op.channels
        for at in range(0, grouped, VECTORS * LANES):
            _sum_taps(op, y, x, at, VECTORS, LANES)
        for at in range(grouped, op.channels, LANES):
            _sum_taps(op, y, x, at, 1, op.channels - at)
