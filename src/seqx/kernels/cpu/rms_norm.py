"""RMSNorm. A tile is a run of rows."""

from seqx.kernels.cpu.runs import dot
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import Plan, pieces
from seqx.kernels.cpu.vector import load_first, splat, sqrt, store_first

TILE_FLOATS = 32768


@inline
def plan(op, phase):
    return Plan(pieces(op.rows, pieces(TILE_FLOATS, op.channels)), op.rows * op.channels // 12, 0, 0)


@inline
def normalize(y, x, weight, count, epsilon):
    scale = 1.0 / sqrt(splat(dot(x, x, count)) / count + epsilon)
    for c in range(0, count, LANES):
        left = count - c
        store_first(y + c, load_first(x + c, left) * scale * load_first(weight + c, left), left)


@inline
def run(op, phase, tile):
    rows = pieces(TILE_FLOATS, op.channels)
    for row in range(tile * rows, min((tile + 1) * rows, op.rows)):
        normalize(op.y + row * op.channels, op.x + row * op.channels, op.weight, op.channels, op.epsilon)
