"""What FusedLSTM and FusedGRU share. Phase 0 projects every input, and a tile of phase 1 is some rows through all time.

A column is a vector of hidden units. All of a column's gates are summed side by side, so its cell runs at once.
"""

from seqx.kernels.cpu.runs import copy
from seqx.kernels.cpu.target import LANES, REGISTERS, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces, split
from seqx.kernels.cpu.vector import fma, load, local, splat, store
from seqx.ops.signatures import PANEL

MOST_GATES = 4
ROWS = REGISTERS // 8  # whose sums take half the registers
SUMS = ROWS * MOST_GATES
PROJECTED_PER_TILE = 64  # rows
WANTED_TILES = 8


@inline
def _columns(op):
    return pieces(op.hidden, LANES)


@inline
def _rows_per_tile(op):
    """Rows share each load of the weights, but a small batch gains more from a second thread."""
    return min(pieces(op.batch, 2), ROWS) * max(op.batch // (WANTED_TILES * ROWS), 1)


@inline
def tile_rows(op, tile):
    return tile * _rows_per_tile(op), min((tile + 1) * _rows_per_tile(op), op.batch)


@inline
def _sum_rows(result, stride, rows, x, depth, weights, bias, gates):
    sums = local(SUMS, splat(0))
    for r in range(rows):
        for gate in range(gates):
            sums[r * gates + gate] = load(bias + gate * PANEL)
    for k in range(depth):
        for r in range(rows):
            factor = splat(x[r * depth + k])
            for gate in range(gates):
                sums[r * gates + gate] = fma(factor, load(weights + gate * PANEL), sums[r * gates + gate])
        weights += gates * PANEL
    for r in range(rows):
        for gate in range(gates):
            store(result + r * stride + gate * LANES, sums[r * gates + gate])


@inline
def _project(op, result, stride, rows, x, depth, weights, side, column, gates):
    """One column's gates for up to ROWS rows of x. `side` picks the bias."""
    panel, lane = split(column * LANES, PANEL)
    weights += panel * depth * gates * PANEL + lane
    bias = op.bias + (2 * panel + side) * gates * PANEL + lane
    if rows == ROWS:
        _sum_rows(result, stride, ROWS, x, depth, weights, bias, gates)
    else:
        for r in range(0, rows - 1, 2):
            _sum_rows(result + r * stride, stride, 2, x + r * depth, depth, weights, bias, gates)
        if rows % 2:
            _sum_rows(result + (rows - 1) * stride, stride, 1, x + (rows - 1) * depth, depth, weights, bias, gates)


def kernel_of(gates, cell):
    """A kernel's `plan` and `run`.

    `cell(op, from_input, from_hidden, old, new, at, count)` advances one column of one row. `old` and `new` point to
    its hidden units, and `at` is their place in a state.
    """

    @inline
    def plan(op, phase):
        rows, width = op.time * op.batch, _columns(op) * gates * LANES
        if phase == 0:
            return Plan(pieces(rows, PROJECTED_PER_TILE), rows * width * op.depth // 64, 0, rows * width * FLOAT_BYTES)
        scratch = SUMS * LANES * FLOAT_BYTES
        return Plan(pieces(op.batch, _rows_per_tile(op)), rows * width * op.hidden // 48, scratch, 0)

    @inline
    def project_inputs(op, tile):
        stride = _columns(op) * gates * LANES
        first, end = tile * PROJECTED_PER_TILE, min((tile + 1) * PROJECTED_PER_TILE, op.time * op.batch)
        for column in range(_columns(op)):
            for row in range(first, end, ROWS):
                result, x = op.shared + row * stride + column * gates * LANES, op.x + row * op.depth
                _project(op, result, stride, min(ROWS, end - row), x, op.depth, op.input_weight, 0, column, gates)

    @inline
    def advance(op, t, column, first, rows, old):
        h, stride = old + first * op.hidden, gates * LANES
        _project(op, op.scratch, stride, rows, h, op.hidden, op.hidden_weight, 1, column, gates)
        for r in range(rows):
            from_input = op.shared + ((t * op.batch + first + r) * _columns(op) + column) * stride
            at = (first + r) * op.hidden + column * LANES
            new = op.y + t * op.batch * op.hidden + at
            cell(op, from_input, op.scratch + r * stride, old + at, new, at, op.hidden - column * LANES)

    @inline
    def run(op, phase, tile):
        if phase == 0:
            project_inputs(op, tile)
            return
        first, end = tile_rows(op, tile)
        old = op.past
        for t in range(op.time):
            for turn in range(_columns(op)):
                # Back and forth, so that each step begins with the weights that are still in the cache.
                column = _columns(op) - 1 - turn if t % 2 else turn
                for row in range(first, end, ROWS):
                    advance(op, t, column, row, min(ROWS, end - row), old)
            old = op.y + t * op.batch * op.hidden
        copy(op.present + first * op.hidden, old + first * op.hidden, (end - first) * op.hidden)

    return plan, run
