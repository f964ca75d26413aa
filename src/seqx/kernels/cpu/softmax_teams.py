"""The two products of a team of up to four readers with a block of a cache, which they read once for all.

Scores and weights are laid out as [keys, TEAM]. Each product fetches what lies `ahead` of the memory that it reads.
"""

from seqx.kernels.cpu.halves import load_halves
from seqx.kernels.cpu.outlining import keep_apart
from seqx.kernels.cpu.softmax_cache import as_is
from seqx.kernels.cpu.target import LANES, REGISTERS, inline, routine
from seqx.kernels.cpu.vector import (
    FLOATS,
    fma,
    load,
    load_first,
    local,
    prefetch,
    primitive,
    shuffle,
    splat,
    store,
)

TEAM = 4
KEYS = LANES // TEAM  # in a vector of scores
WIDE = REGISTERS // 2 // TEAM  # vectors of each reader's result that are summed at once
SUMS = TEAM * WIDE


def _halved(run, within):
    """Makes an op that adds up each two runs of lanes, among so many. The first vector's sums come first."""

    def lanes(second):
        runs = [(side, at) for side in (0, LANES) for at in range(second * run, within, 2 * run)]
        return [side + first + at + i for first in range(0, LANES, within) for side, at in runs for i in range(run)]

    @primitive(FLOATS, FLOATS, FLOATS)
    def add(builder, a, b):
        return builder.fadd(shuffle(builder, a, b, lanes(0)), shuffle(builder, a, b, lanes(1)))

    return add


# Shuffles within four lanes, or of whole fours, are the cheap ones.
_add_neighbours, _add_fours = _halved(1, 4), _halved(min(4, LANES // 2), LANES)


@inline
def _sum_each(vectors):
    """Lane i gets the sum of vector i."""
    for i in range(KEYS):
        own = vectors + TEAM * i
        vectors[i] = _add_neighbours(_add_neighbours(own[0], own[1]), _add_neighbours(own[2], own[3]))
    for level in range(KEYS // 2):
        for i in range(KEYS // 2):
            if i < KEYS >> (level + 1):
                vectors[i] = _add_fours(vectors[2 * i], vectors[2 * i + 1])
    return vectors[0]


@inline
def _take(cache, at, size, left, ahead):
    """Halves come only in whole vectors."""
    prefetch(cache + at * size + ahead)
    return load_halves(cache + at) if size == 1 else load_first(as_is(cache) + at, left)


@inline
def _add_dots(sums, members, size, queries, keys, last, depth, left, ahead):
    for j in range(KEYS):
        key = _take(keys, min(j, last) * depth, size, left, ahead)
        for i in range(members):
            sums[j * TEAM + i] = fma(load_first(queries + i * depth, left), key, sums[j * TEAM + i])


@inline
def _score(members, size, scores, queries, keys, steps, depth, ahead):
    sums, whole = local(LANES, splat(0)), depth & -LANES
    for first in range(0, steps, KEYS):
        own, last = keys + first * depth * size, steps - 1 - first
        for i in range(LANES):
            sums[i] = splat(0)
        for at in range(0, whole, LANES):
            _add_dots(sums, members, size, queries + at, own + at * size, last, depth, LANES, ahead)
        if size == 2 and whole < depth:
            _add_dots(sums, members, size, queries + whole, own + whole * size, last, depth, depth % LANES, ahead)
        store(scores + first * TEAM, _sum_each(sums))


@inline
def _add_weighted(members, size, vectors, left, results, stride, weights, values, steps, width, ahead):
    sums = local(SUMS, splat(0))
    for i in range(SUMS):
        sums[i] = splat(0)
    for j in range(steps):
        for v in range(vectors):
            value = _take(values, j * width + v * LANES, size, left, ahead)
            for i in range(members):
                sums[i * WIDE + v] = fma(value, weights[j * TEAM + i], sums[i * WIDE + v])
    for i in range(members):
        for v in range(vectors):
            place = results + i * stride + v * LANES
            store(place, load(place) + sums[i * WIDE + v])


@inline
def _mix(members, size, results, stride, weights, values, steps, width, ahead):
    """Each result has room for whole vectors."""
    wide = width & -(WIDE * LANES)
    for at in range(0, wide, WIDE * LANES):
        _add_weighted(
            members, size, WIDE, LANES, results + at, stride, weights, values + at * size, steps, width, ahead
        )
    for at in range(wide, width, LANES):
        own = values + at * size
        _add_weighted(members, size, 1, width - at, results + at, stride, weights, own, steps, width, ahead)


def _specialized(product):
    """Makes it a routine that has its own code for each size of a team and of an element."""

    @inline
    def by_members(members, size, arguments):
        if members == 1:
            product(1, size, *arguments)
        elif members == 2:
            product(2, size, *arguments)
        elif members == 3:
            product(3, size, *arguments)
        else:
            product(TEAM, size, *arguments)

    @routine
    def by_size(members, size, arguments):
        keep_apart()
        if size == 1:
            by_members(members, 1, arguments)
        else:
            by_members(members, 2, arguments)

    return by_size


score_team, mix_team = _specialized(_score), _specialized(_mix)
