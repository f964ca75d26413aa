"""The products of a recurrent layer, for weights in float32 and in 8 bits. Side 0 is the input's, and 1 the state's.

A column is a vector of hidden units. All of a column's gates are summed side by side, so its cell runs at once.
"""

from collections.abc import Callable
from typing import NamedTuple

from seqx.kernels.cpu.pairs import add_rounded_products, round_rows, rounded_width
from seqx.kernels.cpu.target import LANES, REGISTERS, inline
from seqx.kernels.cpu.tiles import pieces, split
from seqx.kernels.cpu.vector import fma, load, local, splat
from seqx.ops.signatures import PANEL

MOST_GATES = 4
ROWS = REGISTERS // 8  # whose sums take half the registers
SUMS = ROWS * MOST_GATES


class Products(NamedTuple):
    room: Callable  # (depth): the floats that `prepare` needs for a row
    prepare: Callable  # (op, room, x, rows, side): the rows as `multiply` reads them, and the distance between two
    multiply: Callable  # (op, sums, x, distance, rows, side, column, gates), for constant numbers of rows and gates
    weight_bytes: int


@inline
def _depth(op, side):
    return op.hidden if side else op.depth


@inline
def _of_column(side, column, gates):
    """Where its first gate has its bias."""
    panel, lane = split(column * LANES, PANEL)
    return (2 * panel + side) * gates * PANEL + lane


@inline
def _no_room(depth):
    return 0


@inline
def _as_they_are(op, room, x, rows, side):
    return x, _depth(op, side)


@inline
def _multiply_floats(op, sums, x, distance, rows, side, column, gates):
    panel, lane = split(column * LANES, PANEL)
    weights = (op.hidden_weight if side else op.input_weight) + panel * _depth(op, side) * gates * PANEL + lane
    for r in range(rows):
        for gate in range(gates):
            sums[r * gates + gate] = load(op.bias + _of_column(side, column, gates) + gate * PANEL)
    for k in range(_depth(op, side)):
        for r in range(rows):
            factor = splat(x[r * distance + k])
            for gate in range(gates):
                sums[r * gates + gate] = fma(factor, load(weights + gate * PANEL), sums[r * gates + gate])
        weights += gates * PANEL


@inline
def _rounded(op, room, x, rows, side):
    round_rows(room, x, op.hidden_gain if side else op.input_gain, rows, _depth(op, side))
    return room, rounded_width(_depth(op, side))


@inline
def _multiply_codes(op, sums, x, distance, rows, side, column, gates):
    panel, lane = split(column * LANES, PANEL)
    inputs, codes, pairs = local(ROWS, x), local(MOST_GATES, op.input_codes), pieces(_depth(op, side), 2)
    for gate in range(gates):
        codes[gate] = (op.hidden_codes if side else op.input_codes) + 2 * (
            (panel * pairs * gates + gate) * PANEL + lane
        )
    for r in range(rows):
        inputs[r] = x + r * distance
    for i in range(rows * gates):
        sums[i] = splat(0)
    add_rounded_products(sums, inputs, rows, codes, gates, pairs, 2 * gates * PANEL)
    for gate in range(gates):
        at = _of_column(side, column, gates) + gate * PANEL
        for r in range(rows):
            sums[r * gates + gate] = fma(sums[r * gates + gate], load(op.scales + at), load(op.bias + at))


FLOATS = Products(_no_room, _as_they_are, _multiply_floats, 4)
CODES = Products(rounded_width, _rounded, _multiply_codes, 1)
