"""Products and transposes of small matrices whose rows are SPAN floats wide."""

from typing import Any, NamedTuple

from seqx.kernels.cpu.runs import prefetch_run
from seqx.kernels.cpu.target import LANES, REGISTERS, inline, routine
from seqx.kernels.cpu.tiles import pieces
from seqx.kernels.cpu.vector import (
    fma,
    interleave_high,
    interleave_low,
    load,
    load_first,
    local,
    splat,
    store,
    store_first,
)

VECTORS = 2
SPAN = VECTORS * LANES
ROWS = REGISTERS // 4  # of a product's result held in registers, which takes half of them
SUMS = ROWS * VECTORS
LOG2_LANES = LANES.bit_length() - 1


class Upcoming(NamedTuple):
    """Rows to fetch during a product, a few at a time: all at once they would stall it."""

    first: Any
    stride: int
    rows: int
    length: int


def multiplier(add_product, finish):
    """Makes a product from `add_product(a, b, sums)`, and `finish(place, sums, row, lane, how)` to store a vector."""

    @inline
    def multiply_rows(first, rows, result, left, row_stride, step_stride, right, steps, how):
        sums = local(SUMS, splat(0))
        for i in range(rows * VECTORS):
            sums[i] = splat(0)
        for step in range(steps):
            for r in range(rows):
                factor = splat(left[(first + r) * row_stride + step * step_stride])
                for v in range(VECTORS):
                    at = r * VECTORS + v
                    sums[at] = add_product(factor, load(right + step * SPAN + v * LANES), sums[at])
        for r in range(rows):
            for v in range(VECTORS):
                finish(result + (first + r) * SPAN + v * LANES, sums[r * VECTORS + v], first + r, v * LANES, how)

    @inline
    def multiply(result, rows, left, row_stride, step_stride, right, steps, how, upcoming):
        """result[rows, SPAN] = left[rows, steps] @ right[steps, SPAN]. `left` is read where it lies, at any strides."""
        grouped = rows - rows % ROWS
        fetched, share = 0, pieces(upcoming.rows, pieces(rows, ROWS))
        for r in range(0, grouped, ROWS):
            for row in range(fetched, min(fetched + share, upcoming.rows)):
                prefetch_run(upcoming.first + row * upcoming.stride, upcoming.length)
            fetched += share
            multiply_rows(r, ROWS, result, left, row_stride, step_stride, right, steps, how)
        for r in range(grouped, rows):
            multiply_rows(r, 1, result, left, row_stride, step_stride, right, steps, how)

    return multiply


@inline
def _store_or_add(place, sums, row, lane, accumulate):
    store(place, load(place) + sums if accumulate else sums)


multiply = multiplier(fma, _store_or_add)


@inline
def _transpose_square(square):
    mixed = local(LANES, splat(0))
    for _ in range(LOG2_LANES):
        for i in range(LANES // 2):
            mixed[2 * i] = interleave_low(square[i], square[i + LANES // 2])
            mixed[2 * i + 1] = interleave_high(square[i], square[i + LANES // 2])
        for i in range(LANES):
            square[i] = mixed[i]


@routine
def rows_to_lanes(result, source, stride, rows, columns, factor):
    """result[columns, SPAN] = factor * source[rows, columns].T, with zeros in the lanes from `rows` on."""
    square = local(LANES, splat(0))
    for first in range(0, SPAN, LANES):
        for column in range(0, columns, LANES):
            for i in range(LANES):
                square[i] = load_first(
                    source + (first + i) * stride + column, columns - column if first + i < rows else 0
                )
            _transpose_square(square)
            for i in range(LANES):
                if column + i < columns:
                    store(result + (column + i) * SPAN + first, square[i] * factor)


@routine
def lanes_to_rows(result, stride, source, rows, columns):
    """result[rows, columns] = source[columns, SPAN].T, for the first `rows` lanes."""
    square = local(LANES, splat(0))
    for first in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            for i in range(LANES):
                square[i] = load(source + min(column + i, columns - 1) * SPAN + first)
            _transpose_square(square)
            for i in range(LANES):
                if first + i < rows:
                    store_first(result + (first + i) * stride + column, square[i], columns - column)
