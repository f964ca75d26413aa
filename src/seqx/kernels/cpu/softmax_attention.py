"""SoftmaxAttention: the chunk's keys and values go into the cache, and then each query reads the filled slots.

The same code serves HalfCacheAttention.
"""

from numba import types

from seqx.kernels.cpu.matrices import SPAN
from seqx.kernels.cpu.runs import copy
from seqx.kernels.cpu.softmax_cache import (
    as_is,
    as_shorts,
    caches,
    own_cache_floats,
    shorts,
    slots,
    write,
)
from seqx.kernels.cpu.softmax_lanes import attend_in_lanes, lane_scratch_floats
from seqx.kernels.cpu.softmax_pairs import IS_FASTER, block_floats, pair_block
from seqx.kernels.cpu.softmax_parts import BLOCK, position, prepare_head, readers, visible
from seqx.kernels.cpu.softmax_rows import (
    attend_by_rows,
    count_stretches,
    merge_stretches,
    part_floats,
    row_scratch_floats,
)
from seqx.kernels.cpu.target import LANES, inline, routine
from seqx.kernels.cpu.tiles import FLOAT_BYTES, Plan, pieces, split
from seqx.kernels.cpu.vector import I64, primitive

COPY, WRITE, PAIR, ATTEND, MERGE = range(5)
# With fewer, rounding the keys and values costs more than it saves.
READERS_FOR_PAIRS, KEYS_FOR_PAIRS = 3 * SPAN, 3 * BLOCK
_LAST_POSITION = 2**62


@primitive(types.int64, None)
def _address(builder, pointer):
    return builder.ptrtoint(pointer, I64)


@inline
def _fits(op):
    for row in range(op.batch if op.cached and op.queries else 0):
        first = position(op, row, 0)
        kept = min(first, op.window - 1) if op.window else first
        if not 0 <= first < _LAST_POSITION or kept + op.queries > op.capacity:
            return False
        for query in range(op.queries):
            if op.positions[row * op.queries + query] != first + query:
                return False
    return True


@routine
def _most_seen(op):
    """The most keys that a row's queries see."""
    most = 0
    for row in range(min(op.batch, op.batch if op.cached else 1) if op.queries else 0):
        low, high = visible(op, row, 0, op.queries - 1)
        most = max(most, high - low)
    return most


@inline
def _is_few(op, seen):
    """Whether to go by rows. Lanes would be idle, but over little memory they cost less to set up."""
    return readers(op) <= (max(LANES, 8) if seen * op.depth >= 64 * BLOCK else 6)


@inline
def _pair_blocks(op, seen):
    """For each row and group. A bias goes by slots, which in a ring are not in the order of these blocks."""
    pays = readers(op) >= READERS_FOR_PAIRS and seen >= KEYS_FOR_PAIRS
    is_possible = IS_FASTER and op.rounded and not (op.biased and op.window)
    return pieces(seen, BLOCK) if pays and is_possible else 0


@inline
def plan(op, phase):
    if phase == COPY and not _fits(op):
        return Plan(-1, 0, 0, 0)
    seen, matrices, channels = _most_seen(op), op.batch * op.groups, op.depth + op.width
    is_few, blocks = _is_few(op, seen), _pair_blocks(op, seen)
    stretches = count_stretches(op, seen) if matrices and op.queries else 0
    if phase == COPY:
        parts = stretches * readers(op) * part_floats(op) if is_few else blocks * block_floats(op)
        is_in_place = _address(op.past_keys) == _address(op.present_keys)
        is_in_place &= _address(op.past_values) == _address(op.present_values)
        tiles = 0 if is_in_place else op.caches * op.groups
        return Plan(
            tiles, tiles * op.capacity * channels // 8, 0, (own_cache_floats(op) + matrices * parts) * FLOAT_BYTES
        )
    if phase == WRITE:
        return Plan(op.batch * pieces(op.keys, BLOCK), matrices * op.keys * channels // 8, op.depth * FLOAT_BYTES, 0)
    if phase == PAIR:
        return Plan(matrices * blocks, matrices * seen * channels // 4, (op.depth + BLOCK * op.width) * FLOAT_BYTES, 0)
    if phase == MERGE:
        return Plan(matrices if is_few and stretches else 0, matrices * stretches * readers(op) * 20, 0, 0)
    nanoseconds = matrices * seen * channels * (readers(op) + 8) // 100
    if is_few:
        return Plan(matrices * stretches, nanoseconds, row_scratch_floats(op) * FLOAT_BYTES, 0)
    return Plan(matrices * pieces(readers(op), SPAN), nanoseconds, lane_scratch_floats(op) * FLOAT_BYTES, 0)


@routine
def _copy_cache(present, past, tile, count):
    copy(as_is(present + tile * count), as_is(past + tile * count), count // 2)
    if count % 2:
        present[(tile + 1) * count - 1] = past[(tile + 1) * count - 1]


@routine
def _write(op, tile):
    row, block = split(tile, pieces(op.keys, BLOCK))
    for key in range(block * BLOCK, min((block + 1) * BLOCK, op.keys)):
        step, slot = row * op.keys + key, position(op, row, key) % slots(op)
        for group in range(op.groups):
            (keys, values), head = caches(op, row, group, slot), step * op.groups + group
            prepare_head(op, op.scratch, op.k + head * op.depth, step, 1)
            write(keys, op.depth, shorts(op), op.scratch)
            write(values, op.width, shorts(op), op.v + head * op.width)


@inline
def run(op, phase, tile):
    if phase == COPY:
        _copy_cache(as_shorts(op.present_keys), as_shorts(op.past_keys), tile, op.capacity * op.depth * shorts(op))
        _copy_cache(as_shorts(op.present_values), as_shorts(op.past_values), tile, op.capacity * op.width * shorts(op))
    elif phase == WRITE:
        _write(op, tile)
    elif phase == PAIR:
        pair_block(op, tile, _pair_blocks(op, _most_seen(op)))
    elif phase == MERGE:
        merge_stretches(op, tile, count_stretches(op, _most_seen(op)))
    elif _is_few(op, _most_seen(op)):
        attend_by_rows(op, tile, count_stretches(op, _most_seen(op)))
    else:
        attend_in_lanes(op, tile, _pair_blocks(op, _most_seen(op)))
