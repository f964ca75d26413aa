"""SoftmaxAttention for many readers. A tile has one in each of SPAN lanes, and meets the keys a block at a time.

A block's weights are taken against its own peak. Its sums then join those so far, with both scaled to the higher peak.
"""

from seqx.kernels.cpu.elementary import LOG2_E, exp2_each
from seqx.kernels.cpu.matrices import SPAN, VECTORS, Upcoming, lanes_to_rows, multiplier, multiply, rows_to_lanes
from seqx.kernels.cpu.outlining import keep_apart
from seqx.kernels.cpu.runs import copy, fill
from seqx.kernels.cpu.softmax_cache import as_is, caches, read, shorts
from seqx.kernels.cpu.softmax_pairs import (
    KEY_UNITS,
    KEYS,
    LARGEST_WEIGHT,
    VALUE_UNIT,
    WEIGHT_BITS,
    add_pair_products,
    as_floats,
    block_at,
    block_floats,
    pair_queries,
    paired,
    values_at,
)
from seqx.kernels.cpu.softmax_parts import (
    BLOCK,
    HIDDEN,
    LOWEST,
    add_biases,
    biases_of,
    cap_scores,
    heads_of,
    next_block,
    next_reader,
    position,
    prepare_queries,
    query_and_head,
    readers,
    visible,
    weight,
    write_results,
)
from seqx.kernels.cpu.target import LANES, inline, routine
from seqx.kernels.cpu.tiles import pieces, split
from seqx.kernels.cpu.vector import at_least, fma, load, local, splat, store, where

# In scratch memory, each with a float for every lane. KEPT scales the sums so far, and GAINED those of the block.
PEAK, TOTAL, KEPT, GAINED, AHEAD, UNITS, SCORES = (row * SPAN for row in range(7))
QUERIES = SCORES + BLOCK * SPAN
TWO_KEYS = 2 * VECTORS


@inline
def _sums_at(op):
    return QUERIES + max(op.depth, op.width) * SPAN


@inline
def _spare_at(op):
    return _sums_at(op) + max(op.depth, op.width) * SPAN


@inline
def lane_scratch_floats(op):
    return _spare_at(op) + BLOCK * max(2 * SPAN, op.depth, op.width)


@inline
def _join(place, sums, row, lane, memory):
    store(place, fma(load(place), load(memory + KEPT + lane), sums * load(memory + GAINED + lane)))


@inline
def _join_integers(place, sums, row, lane, memory):
    _join(place, as_floats(sums), row, lane, memory)


@inline
def _store_in_units(place, sums, row, lane, units):
    store(place, as_floats(sums) * load(units[0] + lane) * units[1][row])


_multiply_and_join = multiplier(fma, _join)
_multiply_pairs = multiplier(add_pair_products, _store_in_units)
_multiply_pairs_and_join = multiplier(add_pair_products, _join_integers)


@routine
def _score(scores, keys, count, queries, depth, upcoming):
    keep_apart()
    multiply(scores, count, keys, depth, 1, queries, depth, False, upcoming)


@routine
def _mix(sums, values, count, width, memory, upcoming):
    keep_apart()
    _multiply_and_join(sums, width, values, 1, width, memory + SCORES, count, memory, upcoming)


@routine
def _score_pairs(memory, block, count, half, upcoming):
    keep_apart()
    units = memory + UNITS, block + KEY_UNITS
    _multiply_pairs(memory + SCORES, count, block + KEYS, half, 1, memory + QUERIES, half, units, upcoming)


@routine
def _mix_pairs(sums, values, count, width, memory, upcoming):
    keep_apart()
    _multiply_pairs_and_join(sums, width, values, 1, width, memory + SCORES, count, memory, upcoming)


@routine
def _hide(memory, first, count, window):
    """`first` is the first key's distance ahead of the first query."""
    for j in range(count):
        for at in range(0, SPAN, LANES):
            place, ahead = memory + SCORES + j * SPAN + at, load(memory + AHEAD + at)
            score = where(ahead < first + j, HIDDEN, load(place))
            store(place, where(ahead < first + j + window, score, HIDDEN) if window else score)


@inline
def _weigh(memory, count, in_pairs, value_unit):
    """Scores become weights, two keys at a time."""
    scores = memory + SCORES
    fill(scores + count * SPAN, HIDDEN, count % 2 * SPAN)
    peaks, totals, powers = local(TWO_KEYS, splat(0)), local(VECTORS, splat(0)), local(TWO_KEYS, splat(0))
    for i in range(TWO_KEYS):
        peaks[i] = splat(LOWEST)
    for j in range(0, count, 2):
        for i in range(TWO_KEYS):
            peaks[i] = at_least(peaks[i], load(scores + j * SPAN + i * LANES))
    for v in range(VECTORS):
        peaks[v], totals[v] = at_least(peaks[v], peaks[VECTORS + v]), splat(0)
    for j in range(0, count, 2):
        for i in range(TWO_KEYS):
            below = load(scores + j * SPAN + i * LANES) - peaks[i % VECTORS]
            powers[i] = fma(below, LOG2_E, WEIGHT_BITS) if in_pairs else below * LOG2_E
        exp2_each(powers, TWO_KEYS)
        for v in range(VECTORS):
            totals[v] += powers[v] + powers[VECTORS + v]
            if in_pairs:
                store(scores + j // 2 * SPAN + v * LANES, paired(powers[v], powers[VECTORS + v], 1.0))
            else:
                store(scores + j * SPAN + v * LANES, powers[v])
                store(scores + (j + 1) * SPAN + v * LANES, powers[VECTORS + v])
    for v in range(VECTORS):
        own = memory + v * LANES
        peak = at_least(load(own + PEAK), peaks[v])
        kept, gained = weight(load(own + PEAK), peak), weight(peaks[v], peak)
        gained *= 1 / LARGEST_WEIGHT if in_pairs else 1.0
        store(own + TOTAL, fma(load(own + TOTAL), kept, totals[v] * gained))
        store(own + PEAK, peak)
        store(own + KEPT, kept)
        store(own + GAINED, gained * value_unit)


@routine
def _weigh_floats(memory, count):
    keep_apart()
    _weigh(memory, count, False, 1.0)


@routine
def _weigh_pairs(memory, count, value_unit):
    keep_apart()
    _weigh(memory, count, True, value_unit)


@routine
def _add_biases(op, row, group, first, lanes, slot, count):
    keep_apart()
    by_lane = op.scratch + _spare_at(op)
    by_row = by_lane + BLOCK * SPAN
    for i in range(lanes):
        copy(by_row + i * BLOCK, biases_of(op, row, group, first + i) + slot, count)
    rows_to_lanes(by_lane, by_row, BLOCK, lanes, count, 1.0)
    add_biases(op, op.scratch + SCORES, by_lane, count * SPAN)


@routine
def attend_in_lanes(op, tile, blocks):
    """`blocks` is the number that each row and group has in pairs, or 0 to multiply floats."""
    keep_apart()
    row_and_group, number = split(tile, pieces(readers(op), SPAN))
    row, group = split(row_and_group, op.groups)
    first = number * SPAN
    lanes = min(SPAN, readers(op) - first)
    earliest, latest = query_and_head(op, group, first)[0], query_and_head(op, group, first + lanes - 1)[0]
    memory, sums, depth, width = op.scratch, op.scratch + _sums_at(op), op.depth, op.width
    prepare_queries(op, sums, row, group, first, lanes)
    rows_to_lanes(memory + QUERIES, sums, depth, lanes, depth, 1.0)
    fill(sums, 0.0, width * SPAN)
    (query, head), heads = query_and_head(op, group, first), heads_of(op, group)
    for i in range(SPAN):
        memory[PEAK + i], memory[TOTAL + i], memory[AHEAD + i] = LOWEST, 0, query - earliest
        query, head = next_reader(query, head, heads)
    step, high = visible(op, row, earliest, latest)
    shown_from, shown_to = visible(op, row, latest, earliest)  # to every lane
    block, half, size, spare = op.shared, pieces(depth, 2), shorts(op), memory + _spare_at(op)
    if blocks:
        pair_queries(memory + QUERIES, memory + UNITS, depth)
        skipped, extra = split(step - visible(op, row, 0, 0)[0], BLOCK)
        block, step = block_at(op, row_and_group * blocks + skipped), step - extra
    while step < high:
        slot, count = next_block(op, step, high)
        keys, values = caches(op, row, group, slot)
        if blocks:
            count = min(BLOCK, high - step)
            upcoming = Upcoming(block + values_at(op), width, BLOCK // 2, width)
            _score_pairs(memory, block, count, half, upcoming)
        else:
            upcoming = Upcoming(as_is(values), width, count * size // 2, width)
            _score(memory + SCORES, read(keys, count * depth, size, spare), count, memory + QUERIES, depth, upcoming)
        if op.capped:
            cap_scores(memory + SCORES, count * SPAN, op.cap)
        if op.biased:
            _add_biases(op, row, group, first, lanes, slot, count)
        if step < shown_from or step + count > shown_to:
            _hide(memory, step - position(op, row, earliest), count, op.window)
        if blocks:
            _weigh_pairs(memory, count, block[VALUE_UNIT])
            upcoming = Upcoming(block + block_floats(op), depth, BLOCK // 2, depth)
            _mix_pairs(sums, block + values_at(op), pieces(count, 2), width, memory, upcoming)
            block += block_floats(op)
        else:
            _weigh_floats(memory, count)
            upcoming = Upcoming(as_is(keys + count * depth * size), depth, BLOCK * size // 2, depth)
            _mix(sums, read(values, count * width, size, spare), count, width, memory, upcoming)
        step += count
    lanes_to_rows(memory + QUERIES, width, sums, lanes, width)
    write_results(op, row, group, first, lanes, memory + QUERIES, width, memory + PEAK, memory + TOTAL, 1)
