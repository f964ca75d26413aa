"""Gate. A tile is a run of rows."""

from seqx.kernels.cpu.elementary import sigmoid_each, silu_each
from seqx.kernels.cpu.rms_norm import TILE_FLOATS, normalize
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import Plan, pieces
from seqx.kernels.cpu.vector import load_first, local, splat, store_first
from seqx.ops.signatures import GATE_FIRST, GATE_LAST, SIGMOID, SILU

VECTORS = 4


@inline
def plan(op, phase):
    return Plan(pieces(op.rows, pieces(TILE_FLOATS, op.channels)), op.rows * op.channels // 6, 0, 0)


@inline
def _multiply_vectors(y, x, gate, activation, vectors, lanes):
    factors = local(VECTORS, splat(0))
    for v in range(vectors):
        factors[v] = load_first(gate + v * LANES, lanes)
    if activation == SILU:
        silu_each(factors, vectors)
    elif activation == SIGMOID:
        sigmoid_each(factors, vectors)
    for v in range(vectors):
        store_first(y + v * LANES, load_first(x + v * LANES, lanes) * factors[v], lanes)


@inline
def _multiply(y, x, gate, activation, count):
    grouped = count & -(VECTORS * LANES)
    for at in range(0, grouped, VECTORS * LANES):
        _multiply_vectors(y + at, x + at, gate + at, activation, VECTORS, LANES)
    for at in range(grouped, count, LANES):
        _multiply_vectors(y + at, x + at, gate + at, activation, 1, count - at)


@inline
def gate_row(op, row, y):
    x, gate = op.x + row * op.channels, op.gate + row * op.channels
    if op.gating == GATE_FIRST:
        _multiply(y, x, gate, op.activation, op.channels)
        x = y
    if op.group:
        for group in range(op.channels // op.group):
            at = group * op.group
            normalize(y + at, x + at, op.weight + at, op.group, op.epsilon)
        x = y
    if op.gating == GATE_LAST:
        _multiply(y, x, gate, op.activation, op.channels)


@inline
def run(op, phase, tile):
    rows = pieces(TILE_FLOATS, op.channels)
    for row in range(tile * rows, min((tile + 1) * rows, op.rows)):
        gate_row(op, row, op.y + row * op.channels)
