"""What the LSTM and GRU kernels share. Phase 0 projects every input, and phase 1 runs through time.

While the weights fit in a core's cache, a tile of phase 1 is some rows. Beyond that it is one of a team, whose members
take the columns of each step as they come to them. A member that starts late finds less to do, and none waits for it.
"""

import numpy as np

from seqx.kernels.cpu.atomics import add_to, read_count, take_turn, wait_for
from seqx.kernels.cpu.gated_products import ROWS, SUMS
from seqx.kernels.cpu.runs import copy, fill
from seqx.kernels.cpu.target import LANES, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, LINE, Plan, pieces, split
from seqx.kernels.cpu.vector import local, reinterpret, splat, store

PROJECTED_PER_TILE = 64  # rows
WANTED_TILES = 8
CACHED_BYTES = 640 * 1024
TEAM = 8  # at most
ARRIVED, DONE, TAKEN = range(3)  # the team's counters: members, columns of all steps, and then each column's steps


@inline
def _columns(op):
    return pieces(op.hidden, LANES)


@inline
def _rows_per_tile(op):
    """Rows share each load of the weights, but a small batch gains more from a second thread."""
    return min(pieces(op.batch, 2), ROWS) * max(op.batch // (WANTED_TILES * ROWS), 1)


@inline
def _counter(op, index):
    """Each has a cache line to itself."""
    return reinterpret(op.shared + index * LINE, np.int64)


@inline
def _projected(op):
    return op.shared + (TAKEN + _columns(op)) * LINE


def kernel_of(gates, cell, products):
    """A kernel's `plan` and `run`.

    `cell(op, from_input, from_hidden, old, new, at, count)` advances one column of one row. `old` and `new` point to
    its hidden units, and `at` is their place in a state.
    """
    room, prepare, multiply, weight_bytes = products

    @inline
    def is_large(op, depth):
        return depth * gates * op.hidden * weight_bytes > CACHED_BYTES

    @inline
    def has_team(op):
        return is_large(op, op.hidden) and op.time > 0

    @inline
    def shares(op):
        """Into how many tiles the columns of the projection are split."""
        return TEAM if is_large(op, op.depth) else 1

    @inline
    def plan(op, phase):
        rows, width = op.time * op.batch, _columns(op) * gates * LANES
        if phase == 0:
            scratch = min(rows, PROJECTED_PER_TILE) * room(op.depth)
            shared = (TAKEN + _columns(op)) * LINE + rows * width
            tiles = max(pieces(rows, PROJECTED_PER_TILE), 1) * shares(op)
            return Plan(tiles, rows * width * op.depth // 64, scratch * FLOAT_BYTES, shared * FLOAT_BYTES)
        each = op.batch if has_team(op) else _rows_per_tile(op)
        tiles = TEAM if has_team(op) else pieces(op.batch, each)
        return Plan(tiles, rows * width * op.hidden // 48, (SUMS * LANES + each * room(op.hidden)) * FLOAT_BYTES, 0)

    @inline
    def sum_rows(op, result, stride, rows, x, distance, side, column):
        sums = local(SUMS, splat(0))
        multiply(op, sums, x, distance, rows, side, column, gates)
        for r in range(rows):
            for gate in range(gates):
                store(result + r * stride + gate * LANES, sums[r * gates + gate])

    @inline
    def project(op, result, stride, rows, x, distance, side, column):
        """One column's gates for up to ROWS rows."""
        if rows == ROWS:
            sum_rows(op, result, stride, ROWS, x, distance, side, column)
        else:
            for r in range(0, rows - 1, 2):
                sum_rows(op, result + r * stride, stride, 2, x + r * distance, distance, side, column)
            if rows % 2:
                sum_rows(op, result + (rows - 1) * stride, stride, 1, x + (rows - 1) * distance, distance, side, column)

    @inline
    def project_inputs(op, tile):
        block, share = split(tile, shares(op))
        stride, first = _columns(op) * gates * LANES, block * PROJECTED_PER_TILE
        rows = min(PROJECTED_PER_TILE, op.time * op.batch - first)
        x, distance = prepare(op, op.scratch, op.x + first * op.depth, rows, 0)
        for column in range(share * _columns(op) // shares(op), (share + 1) * _columns(op) // shares(op)):
            for row in range(0, rows, ROWS):
                result = _projected(op) + (first + row) * stride + column * gates * LANES
                project(op, result, stride, min(ROWS, rows - row), x + row * distance, distance, 0, column)

    @inline
    def before(op, t):
        return op.y + (t - 1) * op.batch * op.hidden if t else op.past

    @inline
    def advance(op, t, column, first, end, h, distance):
        stride = gates * LANES
        for start in range(first, end, ROWS):
            rows = min(ROWS, end - start)
            project(op, op.scratch, stride, rows, h + (start - first) * distance, distance, 1, column)
            for r in range(rows):
                from_input = _projected(op) + ((t * op.batch + start + r) * _columns(op) + column) * stride
                at = (start + r) * op.hidden + column * LANES
                old, new = before(op, t) + at, op.y + t * op.batch * op.hidden + at
                cell(op, from_input, op.scratch + r * stride, old, new, at, op.hidden - column * LANES)

    @inline
    def recur(op, first, end, column, in_team):
        """Says whether this tile ended the last step.

        It goes back and forth over the columns, so that each step begins with the weights that are still in its cache.
        A member goes on until it meets a column that another has taken, so between them they take every one.
        """
        columns, is_last = _columns(op), not in_team
        for t in range(read_count(_counter(op, DONE)) // columns if in_team else 0, op.time):
            h, distance = prepare(op, op.scratch + SUMS * LANES, before(op, t) + first * op.hidden, end - first, 1)
            taken, following = 0, column
            while taken < columns and (not in_team or take_turn(_counter(op, TAKEN + following), t)):
                advance(op, t, following, first, end, h, distance)
                column, following, taken = following, following + (-1 if t % 2 else 1), taken + 1
                following = 0 if following == columns else columns - 1 if following < 0 else following
            if in_team:
                is_last = add_to(_counter(op, DONE), taken) + taken == op.time * columns and taken > 0
                wait_for(_counter(op, DONE), (t + 1) * columns)
        return is_last

    @inline
    def run(op, phase, tile):
        if phase == 0:
            if tile == 0 and has_team(op):
                fill(op.shared, 0, (TAKEN + _columns(op)) * LINE)
            project_inputs(op, tile)
            return
        first, end, column = tile * _rows_per_tile(op), min((tile + 1) * _rows_per_tile(op), op.batch), 0
        if has_team(op):
            # However many arrive, they start far apart: at 0, a half, a quarter, three quarters and so on.
            n = add_to(_counter(op, ARRIVED), 1)
            first, end, column = 0, op.batch, (n % 2 * 4 + (n & 2) + n // 4) * _columns(op) // TEAM
        if recur(op, first, end, column, has_team(op)):
            at = first * op.hidden
            copy(op.present + at, before(op, op.time) + at, (end - first) * op.hidden)

    return plan, run
