"""QuantizedLinear. Phase 0 rotates and rounds each row, and a tile of phase 1 is some rows times some panels.

A few rows read the packed codes as they stream from memory. Many rows share strips of codes unpacked into scratch.
The sums are integers, so both ways give the same bits.
"""

import numpy as np

from seqx.kernels.cpu.codes import (
    PLANE_BYTES,
    QUADS,
    VECTOR_BYTES,
    add_lanes,
    add_products,
    doubled_less,
    excess,
    load_quads,
    splat_quad,
    store_quads,
    unpack,
)
from seqx.kernels.cpu.rotation import rotate, round_to_bytes
from seqx.kernels.cpu.runs import dot
from seqx.kernels.cpu.target import LANES, REGISTERS, inline
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces, split
from seqx.kernels.cpu.vector import (
    lane_max,
    lane_sum,
    load,
    load_first,
    local,
    prefetch,
    reinterpret,
    splat,
    sqrt,
    store,
    store_first,
)
from seqx.ops.signatures import CHUNK, PANEL

VECTORS = 4  # of columns in a strip
STRIP = VECTORS * LANES // PANEL  # panels
ROWS = 6 if REGISTERS == 32 else 2  # whose sums for a strip stay in registers
SUMS = ROWS * VECTORS
FEW_ROWS = 3
PER_PANEL = PANEL // LANES  # vectors
AHEAD = 2048  # bytes of codes asked for before they are needed
HEADER = 64  # bytes before a rounded row, which hold its step and its correction
ROUNDED_PER_TILE = 16  # rows
INPUT_BYTES = 192 * 1024  # of a tile's rounded rows, to stay in the second-level cache
STREAM_BYTES = 128 * 1024  # of codes in a tile for a few rows, since a tile takes a while to reach full speed
WANTED_TILES = 16


@inline
def _padded(op):
    return op.chunks * CHUNK


@inline
def _panel_bytes(op):
    return op.chunks * (op.bits // 2) * PLANE_BYTES


@inline
def _rounded(op, row):
    return op.shared + row * ((HEADER + _padded(op)) // FLOAT_BYTES)


@inline
def _tile_size(op):
    """The rows and the panels of a tile."""
    if op.rows <= FEW_ROWS:
        pairs = pieces(op.panels * _panel_bytes(op), 2 * STREAM_BYTES)
        return op.rows, pieces(op.panels, min(2 * pairs, WANTED_TILES))
    blocks = pieces(op.rows, pieces(INPUT_BYTES, _padded(op)))
    rows = pieces(pieces(op.rows, blocks), ROWS) * ROWS
    return rows, pieces(op.panels, STRIP * pieces(WANTED_TILES, blocks)) * STRIP


@inline
def plan(op, phase):
    if phase == 0:
        shared = op.rows * (HEADER + _padded(op))
        return Plan(pieces(op.rows, ROUNDED_PER_TILE), op.rows * op.depth // 3, _padded(op) * FLOAT_BYTES, shared)
    rows, panels = _tile_size(op)
    nanoseconds = op.panels * _panel_bytes(op) // 16 + op.rows * op.panels * (op.chunks + 4) // 2
    scratch = 0 if op.rows <= FEW_ROWS else _padded(op) * STRIP * PANEL
    return Plan(pieces(op.rows, rows) * pieces(op.panels, panels), nanoseconds, scratch, 0)


@inline
def _round_row(op, row):
    x, header = op.x + row * op.depth, _rounded(op, row)
    for at in range(0, _padded(op), LANES):
        store(op.scratch + at, load_first(x + at, op.depth - at) * load_first(op.gain + at, op.depth - at))
    rotate(op.scratch, _padded(op), op.block)
    step, total = round_to_bytes(reinterpret(header, np.int8) + HEADER, op.scratch, _padded(op))
    if op.normalize:
        step /= sqrt(splat(dot(x, x, op.depth)) / op.depth + op.epsilon)
    header[0] = lane_max(step * 0.5)
    reinterpret(header, np.int32)[1] = np.int32(lane_sum(total)) * excess(op.bits)


@inline
def _destination(op, column):
    """Where a column of the codes goes in row 0, that output's width, and how many columns it has from there on."""
    second = pieces(op.first, PANEL) * PANEL
    third = second + pieces(op.second, PANEL) * PANEL
    if column < second:
        return op.y1 + column, op.first, op.first - column
    if column < third:
        return op.y2 + (column - second), op.second, op.second - (column - second)
    return op.y3 + (column - third), op.third, op.third - (column - third)


@inline
def _emit(op, sums, row, rows, column):
    """Write a vector of columns for some rows."""
    result, width, left = _destination(op, column)
    scales = load(op.scales + column)
    bias = load(op.bias + column) if op.biased else splat(0)
    added = op.added != 0 and column < op.first
    for r in range(row, row + rows):
        header = _rounded(op, r)
        y = doubled_less(sums[r - row], reinterpret(header, np.int32)[1]) * header[0] * scales + bias
        if added:
            y += load_first(op.residual + r * width + column, left)
        store_first(result + r * width, y, left)


@inline
def _stream(op, bits, row, panel):
    inputs = reinterpret(_rounded(op, row), np.int32) + HEADER // 4
    planes = op.codes + panel * _panel_bytes(op)
    sums, quads = local(SUMS, splat_quad(0)), local(QUADS, splat_quad(0))
    for i in range(2 * PER_PANEL):
        sums[i] = splat_quad(0)
    for _ in range(op.chunks):
        for plane in range(bits // 2):
            prefetch(planes + (AHEAD + plane * PLANE_BYTES))
        for v in range(PER_PANEL):
            unpack(quads, planes + v * VECTOR_BYTES, bits)
            for q in range(QUADS):
                sums[2 * v + q % 2] = add_products(sums[2 * v + q % 2], quads[q], splat_quad(inputs[q]))
        planes, inputs = planes + bits // 2 * PLANE_BYTES, inputs + QUADS
    for v in range(PER_PANEL):
        quads[0] = add_lanes(sums[2 * v], sums[2 * v + 1])
        _emit(op, quads, row, 1, panel * PANEL + v * LANES)


@inline
def _unpack_strip(op, panel):
    """Scratch gets VECTORS vectors for each quad. Past the last panel, that one is repeated."""
    quads = local(QUADS, splat_quad(0))
    for chunk in range(op.chunks):
        for v in range(VECTORS):
            source = min(panel + v // PER_PANEL, op.panels - 1) * op.chunks + chunk
            unpack(quads, op.codes + source * (op.bits // 2) * PLANE_BYTES + v % PER_PANEL * VECTOR_BYTES, op.bits)
            for q in range(QUADS):
                store_quads(op.scratch + ((chunk * QUADS + q) * VECTORS + v) * LANES, quads[q])


@inline
def _multiply(op, row, rows, panel, upcoming, pace):
    """Up to ROWS rows times the strip in scratch. With each quad, `pace` more bytes from `upcoming` on are fetched."""
    sums, done = local(SUMS, splat_quad(0)), local(SUMS, splat_quad(0))
    inputs = local(ROWS, reinterpret(op.shared, np.int32))
    for r in range(ROWS):
        inputs[r] = reinterpret(_rounded(op, row + min(r, rows - 1)), np.int32) + HEADER // 4
    for i in range(SUMS):
        sums[i] = splat_quad(0)
    for v in range(0, VECTORS, PER_PANEL):
        result, width, _ = _destination(op, panel * PANEL + v * LANES)
        for r in range(ROWS):
            prefetch(result + (row + r) * width)
            if op.added:
                prefetch(op.residual + (row + r) * width + panel * PANEL + v * LANES)
    codes = op.scratch
    for quad in range(op.chunks * QUADS):
        prefetch(upcoming)
        for r in range(ROWS):
            x = splat_quad(inputs[r][quad])
            for v in range(VECTORS):
                sums[v * ROWS + r] = add_products(sums[v * ROWS + r], load_quads(codes + v * LANES), x)
        codes, upcoming = codes + VECTORS * LANES, upcoming + pace
    for i in range(SUMS):
        done[i] = sums[i]  # only constant indices may touch `sums`, or it would leave the registers
    for v in range(min(VECTORS, (op.panels - panel) * PER_PANEL)):
        _emit(op, done + v * ROWS, row, rows, panel * PANEL + v * LANES)


@inline
def run(op, phase, tile):
    if phase == 0:
        for row in range(tile * ROUNDED_PER_TILE, min((tile + 1) * ROUNDED_PER_TILE, op.rows)):
            _round_row(op, row)
        return
    rows, panels = _tile_size(op)
    block, group = split(tile, pieces(op.panels, panels))
    first_row, end_row = block * rows, min((block + 1) * rows, op.rows)
    first_panel, end_panel = group * panels, min((group + 1) * panels, op.panels)
    if op.rows <= FEW_ROWS:
        for panel in range(first_panel, end_panel):
            for row in range(first_row, end_row):
                if op.bits == 4:
                    _stream(op, 4, row, panel)
                elif op.bits == 6:
                    _stream(op, 6, row, panel)
                else:
                    _stream(op, 8, row, panel)
        return
    pace = min(pieces(STRIP * op.bits * 8, pieces(end_row - first_row, ROWS)), PLANE_BYTES)
    for panel in range(first_panel, end_panel, STRIP):
        _unpack_strip(op, panel)
        upcoming = op.codes + (panel + STRIP) * _panel_bytes(op)
        for row in range(first_row, end_row, ROWS):
            _multiply(op, row, min(ROWS, end_row - row), panel, upcoming, pace)
            upcoming += pace * op.chunks * QUADS
