"""SoftmaxAttention for a few readers, which is bound by reading the cache.

A tile takes one stretch of the keys for all of a group's readers, and a later phase merges the stretches.
"""

from seqx.kernels.cpu.outlining import keep_apart
from seqx.kernels.cpu.runs import add_scaled, copy, fill, prefetch_run, scale
from seqx.kernels.cpu.softmax_cache import as_is, as_shorts, caches, in_lines, own_cache_floats, read, shorts, slots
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
    write_results,
)
from seqx.kernels.cpu.softmax_teams import KEYS, TEAM, mix_team, score_team
from seqx.kernels.cpu.target import LANES, inline, routine
from seqx.kernels.cpu.tiles import LINE, pieces, split
from seqx.kernels.cpu.vector import FLOATS, at_least, lane_max, load, local, primitive, shuffle, splat, store

ENOUGH_TILES = 6
SHORTEST_STRETCH = 2 * BLOCK
PEAK, TOTAL, SUMS = 0, 1, LINE  # within a reader's part
SCORES = BLOCK * TEAM


@inline
def count_stretches(op, seen):
    """If a row sees up to so many keys. An even number of tiles leaves neither of two threads idle."""
    count = min(pieces(seen, SHORTEST_STRETCH), pieces(ENOUGH_TILES, op.batch * op.groups))
    return count + count * op.batch * op.groups % 2 if count > 1 else 1


@inline
def part_floats(op):
    return SUMS + in_lines(op.width)


@inline
def _is_read_in_place(op):
    return shorts(op) == 2 or (op.depth | op.width) % LANES == 0


@inline
def row_scratch_floats(op):
    spare = SCORES if _is_read_in_place(op) else SCORES + BLOCK * max(op.depth, op.width)
    return SCORES + readers(op) * part_floats(op) + in_lines(readers(op) * op.depth) + spare


@primitive(FLOATS, FLOATS)
def _next_key(builder, x):
    return shuffle(builder, x, x, [(lane + TEAM) % LANES for lane in range(LANES)])


@routine
def _raise_peak(part, peak, width):
    keep_apart()
    kept = lane_max(weight(part[PEAK], peak))
    scale(part + SUMS, kept, width)
    part[PEAK], part[TOTAL] = peak, part[TOTAL] * kept


@routine
def _weigh(parts, stride, members, scores, steps, width):
    """Scores become weights."""
    keep_apart()
    peaks, totals, by_lane = splat(LOWEST), splat(0), local(LANES, scores[0])
    for at in range(0, steps * TEAM, LANES):
        peaks = at_least(peaks, load(scores + at))
    for i in range(TEAM):
        by_lane[i] = parts[min(i, members - 1) * stride + PEAK]
    for i in range(TEAM, LANES):
        by_lane[i] = LOWEST
    peaks = at_least(peaks, load(by_lane))
    for _ in range(KEYS - 1):
        peaks = at_least(peaks, _next_key(peaks))
    for at in range(0, steps * TEAM, LANES):
        store(scores + at, weight(load(scores + at), peaks))
        totals += load(scores + at)
    store(by_lane, peaks)
    for i in range(members):
        if by_lane[i] > parts[i * stride + PEAK]:
            _raise_peak(parts + i * stride, by_lane[i], width)
    store(by_lane, totals)
    for i in range(members):
        for j in range(KEYS):
            parts[i * stride + TOTAL] += by_lane[j * TEAM + i]


@routine
def _adjust(op, scores, spare, row, group, first, members, step, slot, steps):
    if op.capped:
        cap_scores(scores, steps * TEAM, op.cap)
    for i in range(members if op.biased else 0):
        biases = biases_of(op, row, group, first + i) + slot
        for j in range(steps):
            spare[j * TEAM + i] = biases[j]
    add_biases(op, scores, spare, steps * TEAM if op.biased else 0)
    for i in range(members if op.queries > 1 else 0):
        query = query_and_head(op, group, first + i)[0]
        low, high = visible(op, row, query, query)
        for j in range(min(low - step, steps)):
            scores[j * TEAM + i] = HIDDEN
        for j in range(max(high - step, 0), steps):
            scores[j * TEAM + i] = HIDDEN
    for at in range(steps * TEAM, pieces(steps, KEYS) * LANES):
        scores[at] = HIDDEN


@inline
def _source(op, cache, count, spare):
    return cache if _is_read_in_place(op) else as_shorts(read(cache, count, 1, spare + SCORES))


@routine
def attend_by_rows(op, tile, stretches):
    keep_apart()
    row_and_group, stretch = split(tile, stretches)
    row, group = split(row_and_group, op.groups)
    low, high = visible(op, row, 0, op.queries - 1)
    length = pieces(pieces(high - low, stretches), KEYS) * KEYS
    step, high = low + stretch * length, min(low + (stretch + 1) * length, high)
    own, stride, depth, width = readers(op), part_floats(op), op.depth, op.width
    scores, parts, queries = op.scratch, op.scratch + SCORES, op.scratch + SCORES + own * stride
    spare, size = queries + in_lines(own * depth), shorts(op) if _is_read_in_place(op) else 2
    keys, values = caches(op, row, group, step % max(slots(op), 1))
    prefetch_run(as_is(keys), min(BLOCK, high - step) * depth * shorts(op) // 2)
    prepare_queries(op, queries, row, group, 0, own)
    prefetch_run(as_is(values), min(BLOCK, high - step) * width * shorts(op) // 2)
    fill(parts, 0.0, own * stride)
    for i in range(own):
        parts[i * stride + PEAK] = LOWEST
    while step < high:
        slot, steps = next_block(op, step, high)
        (keys, values), ahead = caches(op, row, group, slot), min(BLOCK, high - step - steps) * size
        for first in range(0, own, TEAM):
            members, team = min(TEAM, own - first), parts + first * stride
            source = _source(op, keys, steps * depth, spare)
            score_team(members, size, (scores, queries + first * depth, source, steps, depth, ahead * depth))
            _adjust(op, scores, spare, row, group, first, members, step, slot, steps)
            _weigh(team, stride, members, scores, steps, width)
            source = _source(op, values, steps * width, spare)
            mix_team(members, size, (team + SUMS, stride, scores, source, steps, width, ahead * width))
        step += steps
    copy(op.shared + own_cache_floats(op) + tile * own * stride, parts, own * stride)


@routine
def merge_stretches(op, tile, stretches):
    keep_apart()
    row, group = split(tile, op.groups)
    own, stride = readers(op), part_floats(op)
    parts = op.shared + own_cache_floats(op) + tile * stretches * own * stride
    for i in range(own):
        first = parts + i * stride
        for stretch in range(1, stretches):
            part = first + stretch * own * stride
            if part[PEAK] > first[PEAK]:
                _raise_peak(first, part[PEAK], op.width)
            share = lane_max(weight(part[PEAK], first[PEAK]))
            add_scaled(first + SUMS, part + SUMS, share, op.width)
            first[TOTAL] += part[TOTAL] * share
    write_results(op, row, group, 0, own, parts + SUMS, stride, parts + PEAK, parts + TOTAL, stride)
