"""QuantizedExperts. A tile gathers one expert's rows, and runs QuantizedLinear on some of its panels where they lie.

With no more rows than experts, the tiles go by row, and the first row that names an expert stands for it.
"""

import numpy as np

from seqx.kernels.cpu.arguments import arguments_of
from seqx.kernels.cpu.codes import PLANE_BYTES
from seqx.kernels.cpu.quantized_linear import plan as plan_linear
from seqx.kernels.cpu.quantized_linear import run as run_linear
from seqx.kernels.cpu.runs import copy, fill
from seqx.kernels.cpu.target import inline, routine
from seqx.kernels.cpu.tiles import FLOAT_BYTES, LINE, Plan, pieces, split
from seqx.kernels.cpu.vector import reinterpret, splat
from seqx.ops.signatures import PANEL, QUANTIZED_LINEAR

Linear = arguments_of(QUANTIZED_LINEAR)

LINEAR_PHASES = 2
MOST_ROWS = 96  # gathered at once
WANTED_TILES = 8


@inline
def _groups(op):
    return min(op.rows, op.experts)


@inline
def _tile_panels(op):
    return pieces(op.panels, pieces(WANTED_TILES, _groups(op)))


@inline
def _lines(floats):
    return pieces(floats, LINE) * LINE


@inline
def _starts(op):
    """In scratch, after the gathered rows' places: their inputs, their results, and QuantizedLinear's own memory."""
    rows = min(op.rows, MOST_ROWS)
    inputs = _lines(2 * rows)
    results = inputs + _lines(rows * op.depth)
    return inputs, results, results + rows * _tile_panels(op) * PANEL


@inline
def _linear(op, expert, panel, rows, shared_bytes):
    inputs, results, own = _starts(op)
    x, y, first = op.scratch + inputs, op.scratch + results, expert * op.panels + panel
    panels = min(_tile_panels(op), op.panels - panel)
    return Linear(
        x=x, gain=op.gain + expert * op.depth, codes=op.codes + first * op.chunks * (op.bits // 2) * PLANE_BYTES,
        scales=op.scales + first * PANEL, bias=x, residual=x, y1=y, y2=y, y3=y,
        rows=rows, depth=op.depth, panels=panels, chunks=op.chunks, bits=op.bits, block=op.block,
        first=panels * PANEL, second=0, third=0, normalize=0, biased=0, added=0, epsilon=np.float32(0),
        scratch=op.scratch + (own + _lines(pieces(shared_bytes, FLOAT_BYTES))), shared=op.scratch + own,
    )  # fmt: skip


@routine
def _plan_part(op, panel, rows, phase):
    return plan_linear(_linear(op, 0, panel, rows, 0), phase)


@inline
def plan(op, phase):
    shares, own = pieces(op.panels, _tile_panels(op)), 0
    for rows in range(1, min(op.rows, MOST_ROWS) + 1):
        for last in range(2):
            panel = last * (shares - 1) * _tile_panels(op)
            rounding, product = _plan_part(op, panel, rows, 0), _plan_part(op, panel, rows, 1)
            own = max(own, rounding.shared_bytes + max(rounding.scratch_bytes, product.scratch_bytes))
    nanoseconds = _plan_part(op, 0, 1, 1).nanoseconds * shares * op.rows
    return Plan(_groups(op) * shares, nanoseconds, (_starts(op)[2] + LINE) * FLOAT_BYTES + own, 0)


@routine
def _multiply(op, expert, panel, rows):
    places = reinterpret(op.scratch, np.int64)
    linear = _linear(op, expert, panel, rows, _plan_part(op, panel, rows, 0).shared_bytes)
    for row in range(rows):
        copy(linear.x + row * op.depth, op.x + places[row] * op.depth, op.depth)
    for phase in range(LINEAR_PHASES):
        for piece in range(_plan_part(op, panel, rows, phase).tiles):
            run_linear(linear, phase, piece)
    columns = min(linear.first, op.columns - panel * PANEL)
    for row in range(rows):
        copy(op.y + (places[row] * op.columns + panel * PANEL), linear.y1 + row * linear.first, columns)


@inline
def run(op, phase, tile):
    group, share = split(tile, pieces(op.panels, _tile_panels(op)))
    if tile == 0:
        for row in range(op.rows):
            if not 0 <= op.ids[row] < op.experts:
                fill(op.y + row * op.columns, splat(0), op.columns)
    by_row = op.rows <= op.experts
    expert = op.ids[group] if by_row else group
    if not 0 <= expert < op.experts:
        return
    places, found = reinterpret(op.scratch, np.int64), 0
    for row in range(op.rows):
        if op.ids[row] == expert:
            if by_row and row < group:
                return
            places[found] = row
            found += 1
        if found == MOST_ROWS or (found and row == op.rows - 1):
            _multiply(op, expert, share * _tile_panels(op), found)
            found = 0
