"""A program's matrix product. Every sum runs in order of depth, so a row's result does not depend on the others."""

from typing import Any, NamedTuple

from seqx.kernels.cpu.program_operands import count, fetch, row_stride, start, stride
from seqx.kernels.cpu.target import LANES, REGISTERS, inline, routine
from seqx.kernels.cpu.vector import fma, load, load_first, local, splat, store_first

GROUPS, ROWS, DEPTH, COLUMNS = range(4)  # the counts
WIDEST = 8  # vectors of one row, which are enough to hide the latency
WIDE = 4 if REGISTERS > 16 else 3  # vectors of four rows
SUMS = 4 * WIDE


class _Product(NamedTuple):
    result: Any
    left: Any
    right: Any
    bias: Any
    result_step: int  # from row to row
    left_step: int
    bias_step: int
    left_gap: int  # along the depth
    right_gap: int
    bias_dense: int
    depth: int


@inline
def _block(product, row, rows, column, vectors, last):
    """`rows` and `vectors` are constants. The last vector has `last` columns."""
    sums, weights = local(SUMS, splat(0)), local(WIDEST, splat(0))
    for i in range(rows * vectors):
        sums[i] = splat(0)
    left, right = product.left + row * product.left_step, product.right + column
    for _ in range(product.depth):
        for v in range(vectors):
            weights[v] = load(right + v * LANES) if v < vectors - 1 else load_first(right + v * LANES, last)
        for r in range(rows):
            factor = splat(left[r * product.left_step])
            for v in range(vectors):
                sums[r * vectors + v] = fma(factor, weights[v], sums[r * vectors + v])
        left, right = left + product.left_gap, right + product.right_gap
    for r in range(rows):
        result, bias = product.result + (row + r) * product.result_step, product.bias + (row + r) * product.bias_step
        for v in range(vectors):
            at, width = column + v * LANES, LANES if v < vectors - 1 else last
            store_first(result + at, sums[r * vectors + v] + fetch(bias, at, width, product.bias_dense), width)


@inline
def _strip(product, rows, column, vectors, last):
    row = 0
    while vectors == 1 and row + 8 <= rows:
        _block(product, row, 8, column, 1, last)
        row += 8
    while row + 4 <= rows:
        _block(product, row, 4, column, vectors, last)
        row += 4
    if row + 2 <= rows:
        _block(product, row, 2, column, vectors, last)
        row += 2
    if row < rows:
        _block(product, row, 1, column, vectors, last)


@inline
def _multiply(product, rows, columns):
    column = 0
    while rows == 1 and column + WIDEST * LANES <= columns:
        _block(product, 0, 1, column, WIDEST, LANES)
        column += WIDEST * LANES
    while column + WIDE * LANES <= columns:
        _strip(product, rows, column, WIDE, LANES)
        column += WIDE * LANES
    if WIDE > 3 and columns - column > 3 * LANES:
        _strip(product, rows, column, 4, columns - column - 3 * LANES)
    elif columns - column > 2 * LANES:
        _strip(product, rows, column, 3, columns - column - 2 * LANES)
    elif columns - column > LANES:
        _strip(product, rows, column, 2, columns - column - LANES)
    elif columns > column:
        _strip(product, rows, column, 1, columns - column)


@routine
def run_product(frame, instruction):
    """The tile's rows share each load of the weights, if the instruction has no rows of its own."""
    groups = count(instruction, GROUPS)
    together = count(instruction, ROWS) == 1 and row_stride(frame, instruction, 2) == 0
    for turn in range(groups):
        # Back and forth, so that each step begins with the weights that are still in the cache.
        group = groups - 1 - turn if frame.turn & 1 else turn
        for row in range(1 if together else frame.rows):
            product = _Product(
                start(frame, instruction, 0, row) + group * stride(instruction, 0, GROUPS),
                start(frame, instruction, 1, row) + group * stride(instruction, 1, GROUPS),
                start(frame, instruction, 2, row) + group * stride(instruction, 2, GROUPS),
                start(frame, instruction, 3, row) + group * stride(instruction, 3, GROUPS),
                frame.pitch if together else stride(instruction, 0, ROWS),
                row_stride(frame, instruction, 1) if together else stride(instruction, 1, ROWS),
                row_stride(frame, instruction, 3) if together else stride(instruction, 3, ROWS),
                stride(instruction, 1, DEPTH),
                stride(instruction, 2, DEPTH),
                stride(instruction, 3, COLUMNS),
                count(instruction, DEPTH),
            )
            _multiply(product, frame.rows if together else count(instruction, ROWS), count(instruction, COLUMNS))
