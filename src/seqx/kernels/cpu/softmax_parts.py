"""What SoftmaxAttention does in the same way for a few queries and for many.

A group's heads share their keys, so a *reader* is one query in one of those heads, counted with the head last.
"""

import numpy as np

from seqx.kernels.cpu.elementary import LOG2_E, exp2, tanh
from seqx.kernels.cpu.outlining import keep_apart
from seqx.kernels.cpu.runs import copy, dot, prefetch_run, scale
from seqx.kernels.cpu.softmax_cache import slots
from seqx.kernels.cpu.target import LANES, inline, routine
from seqx.kernels.cpu.tiles import split
from seqx.kernels.cpu.vector import (
    FLOATS,
    fma,
    lane_max,
    load,
    load_first,
    primitive,
    shuffle,
    splat,
    sqrt,
    store,
    store_first,
    where,
)

BLOCK = 64  # keys
HIDDEN = -np.inf
LOWEST = float(np.finfo(np.float32).min)  # the peak of no scores. With -inf, their weights would be NaN.
FILLED = 2  # the value of `biased` at which the bias can replace a score


@inline
def readers(op):
    return op.queries * (op.heads // op.groups)


@inline
def query_and_head(op, group, reader):
    share = op.heads // op.groups
    query, head = split(reader, share)
    return query, group * share + head


@inline
def position(op, row, query):
    return op.positions[row * op.queries] + query if op.cached else query


@inline
def visible(op, row, first, last):
    """The range of steps that the queries from `first` to `last` see."""
    low = max(position(op, row, first) - op.window + 1, 0) if op.window else 0
    return low, position(op, row, last) + 1 if op.causal else op.keys


@inline
def next_block(op, step, high):
    """The slot and the number of the steps from this one on. A block does not go round the end of a ring."""
    slot = step % slots(op)
    return slot, min(BLOCK, high - step, slots(op) - slot)


@primitive(FLOATS, FLOATS)
def _swap_neighbours(builder, x):
    return shuffle(builder, x, x, [lane ^ 1 for lane in range(LANES)])


@routine
def _normalize(x, gain, depth, epsilon):
    factor = 1.0 / sqrt(splat(dot(x, x, depth)) / depth + epsilon)
    for at in range(0, depth, LANES):
        left = depth - at
        store_first(x + at, load_first(x + at, left) * factor * load_first(gain + at, left), left)


@inline
def _turned(x, partners, cos, sin, count):
    return fma(x, load_first(cos, count), partners * load_first(sin, count))


@routine
def _turn(x, cos, sin, turned, interleaved):
    half = 0 if interleaved else turned // 2
    for at in range(0, half, LANES):
        left, other = half - at, half + at
        first, second = load_first(x + at, left), load_first(x + other, left)
        store_first(x + at, _turned(first, second, cos + at, sin + at, left), left)
        store_first(x + other, _turned(second, first, cos + other, sin + other, left), left)
    for at in range(0, turned if interleaved else 0, LANES):
        pairs = load_first(x + at, turned - at)
        store_first(x + at, _turned(pairs, _swap_neighbours(pairs), cos + at, sin + at, turned - at), turned - at)


@inline
def prepare_head(op, result, source, step, is_key):
    """`step` counts through all rows."""
    copy(result, source, op.depth)
    if op.normalize:
        _normalize(result, op.gains + is_key * op.depth, op.depth, op.epsilon)
    if op.turned:
        _turn(result, op.cos + step * op.turned, op.sin + step * op.turned, op.turned, op.interleaved)


@inline
def next_reader(query, head, heads):
    """`heads` are the first of the group, and the first after it."""
    return (query, head + 1) if head + 1 < heads[1] else (query + 1, heads[0])


@inline
def heads_of(op, group):
    share = op.heads // op.groups
    return group * share, (group + 1) * share


@routine
def prepare_queries(op, result, row, group, first, count):
    """result[count, depth] gets the scaled queries of the readers from `first` on."""
    start, heads = query_and_head(op, group, row * readers(op) + first), heads_of(op, group)
    step, head = start
    for _ in range(count):
        prefetch_run(op.q + (step * op.heads + head) * op.depth, op.depth)
        step, head = next_reader(step, head, heads)
    step, head = start
    for i in range(count):
        prefetch_run(op.out + (step * op.heads + head) * op.width, op.width)
        prepare_head(op, result + i * op.depth, op.q + (step * op.heads + head) * op.depth, step, 0)
        step, head = next_reader(step, head, heads)
    scale(result, op.scale, count * op.depth)


@inline
def biases_of(op, row, group, reader):
    query, head = query_and_head(op, group, reader)
    matrix = min(row, op.bias_rows - 1) * op.bias_heads + min(head, op.bias_heads - 1)
    return op.bias + (matrix * op.bias_queries + min(query, op.bias_queries - 1)) * op.bias_keys


@routine
def cap_scores(scores, count, cap):
    keep_apart()
    for at in range(0, count, LANES):
        store(scores + at, tanh(load(scores + at)) * cap)


@inline
def add_biases(op, scores, biases, count):
    for at in range(0, count, LANES):
        bias = load_first(biases + at, count - at)
        total = load(scores + at) + bias
        store(scores + at, where(bias == op.fill, bias, total) if op.biased == FILLED else total)


@inline
def weight(score, peak):
    return exp2((splat(score) - peak) * LOG2_E)


@routine
def write_results(op, row, group, first, count, sums, stride, peaks, totals, spacing):
    """Each reader's sums and total are those of the weights `exp(score - peak)`."""
    keep_apart()
    (step, head), heads = query_and_head(op, group, row * readers(op) + first), heads_of(op, group)
    for i in range(count):
        place, peak, total = step * op.heads + head, peaks[i * spacing], totals[i * spacing]
        op.peaks[place] = HIDDEN if total == 0 else peak
        if op.sunk:
            total += lane_max(weight(op.sinks[head], peak))
        factor = splat(1 if op.guarded and total == 0 else np.float32(1) / total)
        for at in range(0, op.width, LANES):
            left = op.width - at
            store_first(op.out + place * op.width + at, load_first(sums + i * stride + at, left) * factor, left)
        step, head = next_reader(step, head, heads)
