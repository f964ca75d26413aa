"""SoftmaxAttention for a few readers, which is bound by reading the cache. The lanes hold channels, and then keys.

A tile takes one stretch of the keys for all of a group's readers, and a later phase merges the stretches.
"""

from seqx.kernels.cpu.matrices import LOG2_LANES
from seqx.kernels.cpu.runs import add_scaled, copy, dot, fill, prefetch_run, scale
from seqx.kernels.cpu.softmax_cache import as_is, caches, in_lines, own_cache_floats, read, shorts, slots
from seqx.kernels.cpu.softmax_parts import (
    BLOCK,
    HIDDEN,
    LOWEST,
    add_biases,
    biases_of,
    cap_scores,
    next_block,
    prepare_queries,
    query_and_head,
    readers,
    visible,
    weight,
    write_result,
)
from seqx.kernels.cpu.target import LANES, inline, routine
from seqx.kernels.cpu.tiles import LINE, pieces, split
from seqx.kernels.cpu.vector import (
    at_least,
    fma,
    interleave_high,
    interleave_low,
    lane_max,
    lane_sum,
    load,
    load_first,
    local,
    splat,
    store,
    store_first,
)

ENOUGH_TILES = 12
SHORTEST_STRETCH = 2 * BLOCK
WIDE = 4  # vectors of a result that are summed at once
TOGETHER = 16  # keys that stay in the first cache while every reader takes them
PEAK, TOTAL, SUMS = 0, 1, 16  # within a reader's part


@inline
def count_stretches(op, seen):
    """How many, if a row sees up to so many keys. An even number leaves neither of two threads idle."""
    count = min(pieces(seen, SHORTEST_STRETCH), pieces(ENOUGH_TILES, op.batch * op.groups))
    return count + count * op.batch * op.groups % 2 if count > 1 else 1


@inline
def part_floats(op):
    return SUMS + in_lines(op.width)


@inline
def row_scratch_floats(op):
    return readers(op) * (BLOCK + op.depth + part_floats(op)) + LINE + TOGETHER * max(op.depth, op.width)


@inline
def _sum_each(vectors):
    """Lane i gets the sum of vector i."""
    for level in range(LOG2_LANES):
        half = LANES >> (level + 1)
        for i in range(LANES // 2):
            if i < half:
                first, second = vectors[i], vectors[i + half]
                vectors[i] = interleave_low(first, second) + interleave_high(first, second)
    return vectors[0]


@inline
def _dots(query, keys, depth):
    """With LANES keys."""
    sums, whole = local(LANES, splat(0)), depth & -LANES
    for j in range(LANES):
        sums[j] = splat(0)
    for at in range(0, whole, LANES):
        for j in range(LANES):
            sums[j] = fma(load(query + at), load(keys + j * depth + at), sums[j])
    if whole < depth:
        left = (depth - whole) % LANES
        for j in range(LANES):
            sums[j] = fma(load_first(query + whole, left), load_first(keys + j * depth + whole, left), sums[j])
    return _sum_each(sums)


@routine
def _score(op, scores, queries, keys, steps, upcoming, spare):
    """Also fetches as many values, at an even pace."""
    count, depth, size = readers(op), op.depth, shorts(op)
    share = pieces(TOGETHER * op.width * size, 2 * count)
    for first in range(0, steps, TOGETHER):
        taken = min(TOGETHER, steps - first)
        floats = read(keys + first * depth * size, taken * depth, size, spare)
        for i in range(count):
            prefetch_run(as_is(upcoming + first * op.width * size) + i * share, share)
            result, query = scores + i * BLOCK + first, queries + i * depth
            for j in range(0, taken & -LANES, LANES):
                store(result + j, _dots(query, floats + j * depth, depth))
            for j in range(taken & -LANES, taken):
                result[j] = dot(query, floats + j * depth, depth)


@inline
def _add_weighted(result, vectors, left, weights, values, steps, width):
    sums = local(WIDE, splat(0))
    for v in range(vectors):
        sums[v] = splat(0)
    for j in range(steps):
        for v in range(vectors):
            sums[v] = fma(load_first(values + j * width + v * LANES, left), weights[j], sums[v])
    for v in range(vectors):
        store_first(result + v * LANES, load(result + v * LANES) + sums[v], left)


@routine
def _mix(op, parts, weights, values, steps, upcoming, spare):
    """Also fetches as many keys."""
    count, width, size = readers(op), op.width, shorts(op)
    wide, share = width & -(WIDE * LANES), pieces(TOGETHER * op.depth * size, 2 * count)
    for first in range(0, steps, TOGETHER):
        taken = min(TOGETHER, steps - first)
        floats = read(values + first * width * size, taken * width, size, spare)
        for i in range(count):
            prefetch_run(as_is(upcoming + first * op.depth * size) + i * share, share)
            result, own = parts + i * part_floats(op) + SUMS, weights + i * BLOCK + first
            for at in range(0, wide, WIDE * LANES):
                _add_weighted(result + at, WIDE, LANES, own, floats + at, taken, width)
            for at in range(wide, width, LANES):
                _add_weighted(result + at, 1, width - at, own, floats + at, taken, width)


@inline
def _raise_peak(part, peak, width):
    if peak > part[PEAK]:
        kept = lane_max(weight(part[PEAK], peak))
        scale(part + SUMS, kept, width)
        part[PEAK], part[TOTAL] = peak, part[TOTAL] * kept


@inline
def _weigh(part, scores, width):
    peak, total = splat(LOWEST), splat(0)
    for at in range(0, BLOCK, LANES):
        peak = at_least(peak, load(scores + at))
    _raise_peak(part, lane_max(peak), width)
    for at in range(0, BLOCK, LANES):
        store(scores + at, weight(load(scores + at), part[PEAK]))
        total += load(scores + at)
    part[TOTAL] += lane_sum(total)


@routine
def attend_by_rows(op, tile, count):
    """`count` is the number of stretches."""
    row_and_group, stretch = split(tile, count)
    row, group = split(row_and_group, op.groups)
    low, high = visible(op, row, 0, op.queries - 1)
    length = pieces(pieces(high - low, count), TOGETHER) * TOGETHER
    step, high = low + stretch * length, min(low + (stretch + 1) * length, high)
    own, stride = readers(op), part_floats(op)
    scores, parts, queries = op.scratch, op.scratch + own * BLOCK, op.scratch + own * (BLOCK + stride)
    spare = queries + in_lines(own * op.depth)
    prefetch_run(as_is(caches(op, row, group, step % max(slots(op), 1))[0]), TOGETHER * op.depth)
    prepare_queries(op, queries, row, group, 0, own)
    fill(scores, 0.0, own * (BLOCK + stride))
    for i in range(own):
        parts[i * stride + PEAK] = LOWEST
    while step < high:
        slot, steps = next_block(op, step, high)
        keys, values = caches(op, row, group, slot)
        _score(op, scores, queries, keys, steps, values, spare)
        if op.capped:
            cap_scores(scores, own * BLOCK, op.cap)
        for i in range(own):
            if op.biased:
                add_biases(op, scores + i * BLOCK, biases_of(op, row, group, i) + slot, steps)
            query = query_and_head(op, group, i)[0]
            first, end = visible(op, row, query, query)
            shown = max(min(end - step, steps), 0)
            fill(scores + i * BLOCK, HIDDEN, min(first - step, BLOCK))
            fill(scores + i * BLOCK + shown, HIDDEN, BLOCK - shown)
            _weigh(parts + i * stride, scores + i * BLOCK, op.width)
        _mix(op, parts, scores, values, steps, keys + steps * op.depth * shorts(op), spare)
        step += steps
    copy(op.shared + own_cache_floats(op) + tile * own * stride, parts, own * stride)


@routine
def merge_stretches(op, tile, count):
    row, group = split(tile, op.groups)
    own, stride = readers(op), part_floats(op)
    for i in range(own):
        first = op.shared + own_cache_floats(op) + (tile * count * own + i) * stride
        for stretch in range(1, count):
            part = first + stretch * own * stride
            _raise_peak(first, part[PEAK], op.width)
            share = lane_max(weight(part[PEAK], first[PEAK]))
            add_scaled(first + SUMS, part + SUMS, share, op.width)
            first[TOTAL] += part[TOTAL] * share
        write_result(op, row, group, i, first + SUMS, first[PEAK], first[TOTAL])
