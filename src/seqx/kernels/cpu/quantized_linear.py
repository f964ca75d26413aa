"""QuantizedLinear. Phase 0 rotates and rounds each row, and a tile of phase 1 is some rows times some panels.

Codes are unpacked in registers, once for as many rows as the registers have sums for. A tile's first band of rows
meets them as they stream from memory, and later bands find them in the second-level cache. The sums are integers, so
a row's result does not depend on the others.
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
    splat_quad,
    unpack,
)
from seqx.kernels.cpu.rotation import rotate, round_to_bytes
from seqx.kernels.cpu.runs import dot
from seqx.kernels.cpu.target import LANES, REGISTERS, inline, routine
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

PER_PANEL = PANEL // LANES  # vectors
SUMS = REGISTERS // 2  # vectors that stay in registers
ROWS = SUMS // PER_PANEL  # whose sums for one panel do
BAND = 16  # rounded rows that are stored together, a chunk of each in turn
# With a panel in one vector, each product would load an input. Half the rows times two panels load half as many.
STRIP = 2 if PER_PANEL == 1 else 1  # panels
PLACES, UNPACKED = STRIP * PER_PANEL * ROWS, STRIP * PER_PANEL * QUADS  # vectors of a strip's sums and of its codes
FEW_ROWS = 3  # whose products are bound by memory on any CPU
AHEAD = 4096  # bytes of codes asked for before they are needed
HEADER = 64  # bytes for each rounded row, after all of them: its step, its correction, and room to read past a band
STREAM_BYTES = 128 * 1024  # the least codes in a tile, since a stream takes a while to reach full speed
CACHED_BYTES = 256 * 1024  # the most that several bands share
WANTED_TILES = 16


@inline
def _padded(op):
    return op.chunks * CHUNK


@inline
def _panel_bytes(op):
    return op.chunks * (op.bits // 2) * PLANE_BYTES


@inline
def _rounded(op, row):
    """A row's first chunk, and the bytes from each chunk to the next."""
    first = row & -BAND
    chunk = reinterpret(op.shared, np.int8) + (first * _padded(op) + (row - first) * CHUNK)
    return chunk, min(BAND, op.rows - first) * CHUNK


@inline
def _header(op, row):
    return op.shared + (op.rows * _padded(op) // FLOAT_BYTES + 2 * row)


@inline
def rounded_rows(op, tile):
    """Those of a tile of phase 0. Four rows fill a cache line with each chunk."""
    rows = 4 if op.rows <= 4 * BAND else BAND
    return tile * rows, min((tile + 1) * rows, op.rows)


@inline
def _strip(op):
    """A lone band reads its codes as one stream."""
    return STRIP if op.rows > BAND else 1


@inline
def _tiles(op):
    """Into how many parts the bands and the strips are cut."""
    size, strips = op.panels * _panel_bytes(op), pieces(op.panels, _strip(op))
    if op.rows <= BAND:
        return 1, min(2 * pieces(size, 2 * STREAM_BYTES), WANTED_TILES, strips)
    groups = min(2 * pieces(size, 2 * CACHED_BYTES), strips)
    return min(pieces(WANTED_TILES, groups), pieces(op.rows, BAND)), groups


@inline
def plan(op, phase):
    if phase == 0:
        tiles, shared = pieces(op.rows, max(rounded_rows(op, 0)[1], 1)), op.rows * (HEADER + _padded(op))
        return Plan(tiles, op.rows * op.depth // 4, _padded(op) * FLOAT_BYTES, shared)
    parts, groups = _tiles(op)
    return Plan(parts * groups, op.panels * _panel_bytes(op) // 16 + op.rows * op.panels * (op.chunks + 4) // 2, 0, 0)


@inline
def round_row(op, row, x):
    """Phase 0 for one row, whose values are at `x`. That may be the scratch memory."""
    squares = dot(x, x, op.depth) if op.normalize else np.float32(0)
    for at in range(0, _padded(op), LANES):
        store(op.scratch + at, load_first(x + at, op.depth - at) * load_first(op.gain + at, op.depth - at))
    rotate(op.scratch, _padded(op), op.block)
    result, stride = _rounded(op, row)
    step, total = round_to_bytes(result, stride, op.scratch, _padded(op))
    if op.normalize:
        step /= sqrt(splat(squares) / op.depth + op.epsilon)
    header = _header(op, row)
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
def _prefetch_for_emit(op, row, rows, column):
    result, width, _ = _destination(op, column)
    prefetch(op.scales + column)
    for r in range(row, row + rows):
        prefetch(result + r * width)
    if op.added:
        for r in range(row, row + rows):
            prefetch(op.residual + r * width + column)


@inline
def _emit_lanes(op, sums, row, rows, column, lanes, added):
    result, width, _ = _destination(op, column)
    scales = load(op.scales + column)
    bias = load(op.bias + column) if op.biased else splat(0)
    for r in range(row, row + rows):
        header = _header(op, r)
        y = doubled_less(sums[r - row], reinterpret(header, np.int32)[1]) * header[0] * scales + bias
        if added:
            y += load_first(op.residual + r * width + column, lanes)
        store_first(result + r * width, y, lanes)


@inline
def _emit(op, sums, row, rows, column):
    """Write a vector of columns for some rows. The usual cases get loops with no branches."""
    left, added = _destination(op, column)[2], op.added != 0 and column < op.first
    if left < LANES:
        _emit_lanes(op, sums, row, rows, column, left, added)
    elif added:
        _emit_lanes(op, sums, row, rows, column, LANES, True)
    else:
        _emit_lanes(op, sums, row, rows, column, LANES, False)


@inline
def _sum(done, planes, inputs, stride, chunks, bits, rows, panels):
    """`done` gets ROWS places for each vector of columns. The last three arguments are constants."""
    vectors, chunk_bytes = panels * PER_PANEL, bits // 2 * PLANE_BYTES
    # A few sums would each wait for their last product, so the two halves of a chunk get their own.
    second = vectors * rows if 2 * vectors * rows <= SUMS else 0
    sums, quads = local(SUMS, splat_quad(0)), local(UNPACKED, splat_quad(0))
    for i in range(vectors * rows + second):
        sums[i] = splat_quad(0)
    for _ in range(chunks):
        for panel in range(panels):
            for plane in range(bits // 2):
                prefetch(planes + (panel * chunks * chunk_bytes + AHEAD + plane * PLANE_BYTES))
        given = reinterpret(inputs, np.int32)
        for half in range(2):
            for v in range(vectors):
                source = planes + (v // PER_PANEL * chunks * chunk_bytes + v % PER_PANEL * VECTOR_BYTES)
                unpack(quads + v * QUADS, source, bits)
            for r in range(rows):
                for v in range(vectors):
                    at, pair = half * second + v * rows + r, 2 * half
                    sums[at] = add_products(sums[at], quads + (v * QUADS + pair), given + (r * QUADS + pair), bits)
        planes, inputs = planes + chunk_bytes, inputs + stride
    for v in range(vectors):
        for r in range(rows):
            at = v * rows + r
            done[v * ROWS + r] = add_lanes(sums[at], sums[second + at]) if second else sums[at]


@inline
def _sum_of_width(done, planes, inputs, stride, chunks, bits, rows, panels):
    """A loop for more rows than there are reads the bytes that follow, and their sums are not used."""
    if STRIP > 1 and panels > 1:
        _sum(done, planes, inputs, stride, chunks, bits, ROWS // STRIP, STRIP)
    elif rows == 1:
        _sum(done, planes, inputs, stride, chunks, bits, 1, 1)
    elif ROWS > 4 and rows <= ROWS // 4:
        _sum(done, planes, inputs, stride, chunks, bits, ROWS // 4, 1)
    elif ROWS > 2 and rows <= ROWS // 2:
        _sum(done, planes, inputs, stride, chunks, bits, ROWS // 2, 1)
    else:
        _sum(done, planes, inputs, stride, chunks, bits, ROWS, 1)


@routine
def _sum_any(done, planes, inputs, stride, chunks, bits, rows, panels):
    if bits == 4:
        _sum_of_width(done, planes, inputs, stride, chunks, 4, rows, panels)
    elif bits == 6:
        _sum_of_width(done, planes, inputs, stride, chunks, 6, rows, panels)
    else:
        _sum_of_width(done, planes, inputs, stride, chunks, 8, rows, panels)


@inline
def _multiply(op, row, rows, panel, panels):
    done = local(PLACES, splat_quad(0))
    for p in range(panel, panel + panels):
        _prefetch_for_emit(op, row, rows, p * PANEL)
    inputs, stride = _rounded(op, row)
    _sum_any(done, op.codes + panel * _panel_bytes(op), inputs, stride, op.chunks, op.bits, rows, panels)
    for v in range(panels * PER_PANEL):
        _emit(op, done + v * ROWS, row, rows, panel * PANEL + v * LANES)


@inline
def _stream(op, bits, first_panel, end_panel):
    """For a single row. Memory idles between two panels, so as little as possible is done there."""
    done, inputs = local(PLACES, splat_quad(0)), _rounded(op, 0)[0]
    for panel in range(first_panel, end_panel):
        prefetch(op.scales + (panel + 1) * PANEL)
        _sum(done, op.codes + panel * _panel_bytes(op), inputs, CHUNK, op.chunks, bits, 1, 1)
        for v in range(PER_PANEL):
            _emit(op, done + v * ROWS, 0, 1, panel * PANEL + v * LANES)


@inline
def _share(part, parts, total, unit):
    """The bounds of one of some even parts, which are made of whole units."""
    units = pieces(total, unit)
    return part * units // parts * unit, min((part + 1) * units // parts * unit, total)


@inline
def multiply_tile(op, tile):
    parts, groups = _tiles(op)
    group, part = split(tile, parts)
    first_row, end_row = _share(part, parts, op.rows, BAND)
    first_panel, end_panel = _share(group, groups, op.panels, _strip(op))
    if op.rows == 1:
        if op.bits == 4:
            _stream(op, 4, first_panel, end_panel)
        elif op.bits == 6:
            _stream(op, 6, first_panel, end_panel)
        else:
            _stream(op, 8, first_panel, end_panel)
        return
    for band in range(first_row, end_row, BAND):
        end, panel = min(band + BAND, end_row), first_panel
        while panel < end_panel:
            panels = min(_strip(op), end_panel - panel) if end - band == BAND else 1
            row, most = band, ROWS // STRIP if panels > 1 else ROWS
            while row < end:
                _multiply(op, row, min(most, end - row), panel, panels)
                row += most
            panel += panels


@inline
def run(op, phase, tile):
    if phase:
        multiply_tile(op, tile)
        return
    first, end = rounded_rows(op, tile)
    for row in range(first, end):
        round_row(op, row, op.x + row * op.depth)
