"""Keys and values as 16-bit integers, two in the place of each float. x86 multiplies those at twice the rate.

A query and a key are scaled to one length, which bounds their product. A block of values is scaled by its largest.
Channel c is paired with c + half the depth, and a value with that of the next key.
"""

import math

from seqx.kernels.cpu.matrices import SPAN
from seqx.kernels.cpu.outlining import keep_apart
from seqx.kernels.cpu.pairs import ROUNDER, emit_pair_products
from seqx.kernels.cpu.runs import copy, dot
from seqx.kernels.cpu.softmax_cache import (
    caches,
    in_lines,
    own_cache_floats,
    read,
    shorts,
    slots,
)
from seqx.kernels.cpu.softmax_parts import BLOCK, visible
from seqx.kernels.cpu.target import ARCHITECTURE, LANES, inline, routine
from seqx.kernels.cpu.tiles import pieces, split
from seqx.kernels.cpu.vector import (
    FLOATS,
    I32,
    INTEGERS,
    at_least,
    broadcast,
    fma,
    lane_max,
    lane_sum,
    load,
    load_first,
    primitive,
    splat,
    sqrt,
    store,
    store_first,
)

IS_FASTER = ARCHITECTURE == "x86_64"
LENGTH = 32000.0
LARGEST_WEIGHT, LARGEST_VALUE = 8192.0, 4095.0  # a block's sum of their products fits in 32 bits
WEIGHT_BITS = math.log2(LARGEST_WEIGHT)
VALUE_UNIT, KEY_UNITS, KEYS = 0, 16, 16 + BLOCK  # within a block. Its values follow its keys.

_TINY = 1e-30


@primitive(FLOATS, FLOATS, FLOATS)
def _join_halves(builder, low, high):
    low, high = (builder.bitcast(x, INTEGERS.llvm) for x in (low, high))
    low, high = builder.and_(low, broadcast(builder, I32(0xFFFF))), builder.shl(high, broadcast(builder, I32(16)))
    return builder.bitcast(builder.or_(low, high), FLOATS.llvm)


@inline
def paired(low, high, factor):
    return _join_halves(fma(low, factor, ROUNDER), fma(high, factor, ROUNDER))


@primitive(FLOATS, FLOATS, FLOATS, FLOATS)
def add_pair_products(builder, first, second, sums):
    """The sums are 32-bit integers."""
    if not IS_FASTER:  # so it is never called
        return sums
    result = emit_pair_products(builder, builder.bitcast(sums, INTEGERS.llvm), first, second)
    return builder.bitcast(result, FLOATS.llvm)


@primitive(FLOATS, FLOATS)
def as_floats(builder, sums):
    return builder.sitofp(builder.bitcast(sums, INTEGERS.llvm), FLOATS.llvm)


@inline
def values_at(op):
    return KEYS + BLOCK * pieces(op.depth, 2)


@inline
def block_floats(op):
    return in_lines(values_at(op) + BLOCK // 2 * op.width)


@inline
def block_at(op, tile):
    """The blocks of a row and a group are in the order of their steps, from the first that any query sees."""
    return op.shared + own_cache_floats(op) + tile * block_floats(op)


@inline
def _unit(squares):
    return at_least(sqrt(squares), _TINY) * (1 / LENGTH)


@routine
def pair_queries(queries, units, depth):
    """In place, for queries[depth, SPAN]."""
    half = pieces(depth, 2)
    for at in range(0, SPAN, LANES):
        own, squares = queries + at, splat(0)
        for c in range(depth):
            squares = fma(load(own + c * SPAN), load(own + c * SPAN), squares)
        store(units + at, _unit(squares))
        factor = 1.0 / load(units + at)
        for c in range(half):
            second = load(own + (half + c) * SPAN) if half + c < depth else splat(0)
            store(own + c * SPAN, paired(load(own + c * SPAN), second, factor))


@routine
def _pair_runs(result, first, count, second, second_count, factor):
    for at in range(0, count, LANES):
        pairs = paired(load_first(first + at, count - at), load_first(second + at, second_count - at), factor)
        store_first(result + at, pairs, count - at)


@routine
def pair_block(op, tile, blocks):
    keep_apart()
    row_and_group, number = split(tile, blocks)
    row, group = split(row_and_group, op.groups)
    low, high = visible(op, row, 0, op.queries - 1)
    first, block, half = low + number * BLOCK, block_at(op, tile), pieces(op.depth, 2)
    count, width, values = min(BLOCK, high - first), op.width, op.scratch + op.depth
    for j in range(count):
        stored = caches(op, row, group, (first + j) % slots(op))
        key = read(stored[0], op.depth, shorts(op), op.scratch)
        unit = _unit(splat(dot(key, key, op.depth)))
        store_first(block + KEY_UNITS + j, unit, 1)
        _pair_runs(block + KEYS + j * half, key, half, key + half, op.depth - half, 1.0 / unit)
        copy(values + j * width, read(stored[1], width, shorts(op), values + j * width), width)
    largest, poison = splat(_TINY), splat(0)
    for at in range(0, count * width, LANES):
        x = load_first(values + at, count * width - at)
        largest, poison = at_least(largest, abs(x)), poison + x * 0.0
    unit = splat(lane_max(largest) + lane_sum(poison)) * (1 / LARGEST_VALUE)
    store(block + VALUE_UNIT, unit)
    for j in range(0, count, 2):
        result, own = block + values_at(op) + j // 2 * width, values + j * width
        _pair_runs(result, own, width, own + width, width if j + 1 < count else 0, 1.0 / unit)
