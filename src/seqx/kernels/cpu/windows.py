"""What DenseConv and QuantizedConv share. A tile is some steps of the result times a strip of its columns.

Channels lie last, so a step is a product of the rows that its window reads, and no copy of the windows is made.
"""

from seqx.kernels.cpu.target import LANES, REGISTERS, inline
from seqx.kernels.cpu.tiles import Plan, pieces, split
from seqx.kernels.cpu.vector import local, splat, store_first

VECTORS = REGISTERS // 8  # of columns in a strip
ROWS = 6  # whose sums for a strip stay in registers
SUMS = ROWS * VECTORS
FEW_ROWS = 2  # which are quicker one at a time
LEAST_ROWS, LEAST_WORK = 96, 1 << 21  # of a tile; the work is in multiply-adds


@inline
def count_windows(op):
    return (op.steps - op.dilation * (op.taps - 1) - 1 + op.stride) // op.stride


@inline
def _strips(op):
    return pieces(op.columns, VECTORS * LANES)


@inline
def _rows_per_tile(op):
    work = op.taps * max(op.depth, 1) * min(op.columns, VECTORS * LANES)
    return pieces(max(LEAST_ROWS, LEAST_WORK // work), ROWS) * ROWS


@inline
def plan_products(op, per_nanosecond):
    """A weight that has to be fetched counts for two further rows."""
    rows = op.rows * count_windows(op)
    nanoseconds = (rows + 2) * op.taps * op.depth * op.columns // per_nanosecond
    return Plan(pieces(rows, _rows_per_tile(op)) * _strips(op), nanoseconds, 0, 0)


def runner_of(multiply):
    """`multiply(op, results, steps, rows, column, vectors)` fills `results` [rows, vectors], for constant counts.

    `steps` holds the first step of each row's window, counted through all of x.
    """

    @inline
    def block(op, steps, row, given, rows, column, vectors):
        results = local(SUMS, splat(0))
        multiply(op, results, steps, rows, column, vectors)
        for r in range(rows):
            if r < given:
                for v in range(vectors):
                    at = column + v * LANES
                    store_first(op.y + (row + r) * op.columns + at, results[r * vectors + v], op.columns - at)

    @inline
    def strip(op, row, end, column, vectors):
        count, steps = count_windows(op), local(ROWS, row)
        sequence, place = split(row, count)
        while row < end:
            given = min(end - row, ROWS) if end - row > FEW_ROWS else 1
            for r in range(ROWS):
                steps[r] = sequence * op.steps + place * op.stride if r < given else steps[0]
                place += r < given
                if place == count:
                    sequence, place = sequence + 1, 0
            if given > 1:
                block(op, steps, row, given, ROWS, column, vectors)
            else:
                block(op, steps, row, 1, 1, column, vectors)
            row += given

    @inline
    def run(op, tile):
        number, place = split(tile, _strips(op))
        row, column = number * _rows_per_tile(op), place * VECTORS * LANES
        end, vectors = min(row + _rows_per_tile(op), op.rows * count_windows(op)), pieces(op.columns - column, LANES)
        if VECTORS > 2 and vectors >= VECTORS:
            strip(op, row, end, column, VECTORS)
            return
        if vectors >= 2:
            strip(op, row, end, column, 2)
        if vectors < VECTORS and vectors % 2:
            strip(op, row, end, column + (vectors - 1) * LANES, 1)

    return run
