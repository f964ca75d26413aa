"""The discrete Fourier transform of one row, which the three FFT kernels share.

A count with small factors takes Stockham's passes, which need no reordering. Any other becomes a convolution with a
chirp, padded to a power of 2 (Bluestein's method). Phase 0 fills the tables, so a file stores none.

An array holds real parts, and `gap` floats later the imaginary ones. It has a margin at each end, so whole vectors are
loaded and stored everywhere: what the spare lanes compute is never read.
"""

import math
from typing import Any, NamedTuple

from seqx.kernels.cpu.complex_vectors import (
    conjugate,
    load_pair,
    minus,
    plus,
    store_pair,
    times,
    times_plus,
    turned_back,
)
from seqx.kernels.cpu.runs import fill
from seqx.kernels.cpu.target import LANES, inline, routine
from seqx.kernels.cpu.tiles import FLOAT_BYTES, LINE, Plan, pieces
from seqx.kernels.cpu.vector import FLOATS, fma, lane_numbers, load, primitive, shuffle, splat, where

TILE_POINTS = 16384
_LARGEST_RADIX = 13
_ROUNDER = 1.5 * 2**23  # adding this rounds a float to a whole number


class Work(NamedTuple):
    points: int  # complex ones
    padded: int  # the count that the passes run on
    gap: int
    first: Any  # two arrays of the tile's own
    second: Any
    roots: Any  # exp(-2 pi i k / padded)
    half_roots: Any  # exp(-pi i k / points)
    chirp: Any  # exp(-pi i k^2 / points)
    response: Any  # the transform of the chirp's conjugate


@inline
def _least_factor(count):
    """Or 1, if that is beyond the largest radix."""
    for factor in range(2, _LARGEST_RADIX + 1):
        if count % factor == 0:
            return factor
    return 1


@inline
def _padded(count):
    """Passes of radix 2 must come first, or the others would have runs too short for a vector."""
    left = count
    while _least_factor(left) > 1:
        left //= _least_factor(left)
    if left == 1 and (count % 4 == 0 or count < LINE):
        return count
    padded = 1
    while padded < 2 * count - 1:
        padded *= 2
    return padded


@inline
def _gap(padded):
    return (pieces(padded, LINE) + 3) * LINE


@inline
def work_for(op, count):
    padded = _padded(count)
    gap, own, tables = _gap(padded), op.scratch + LINE, op.shared + LINE
    return Work(count, padded, gap, own, own + 2 * gap, tables, tables + 2 * gap, tables + 4 * gap, tables + 6 * gap)


@inline
def plan_rows(rows, count, phase):
    padded = _padded(count)
    array_bytes, nanoseconds = 2 * _gap(padded) * FLOAT_BYTES, padded * (1 if padded == count else 2)
    if phase == 0:
        return Plan(1, 0, 2 * array_bytes, 4 * array_bytes)
    return Plan(pieces(rows, pieces(TILE_POINTS, padded)), rows * nanoseconds, 2 * array_bytes, 0)


@inline
def rows_of(work, rows, tile):
    each = pieces(TILE_POINTS, work.padded)
    return tile * each, min((tile + 1) * each, rows)


@inline
def _root(turns):
    """exp(-2 pi i turns), for turns from 0 to 1."""
    quarters = (turns * 4.0 + _ROUNDER) - _ROUNDER
    angle = fma(quarters, -0.25, turns) * (2 * math.pi)
    square, sine, cosine = angle * angle, splat(1), splat(1)
    for k in range(10, 0, -2):  # their Taylor series
        sine, cosine = fma(sine, square * (-1 / (k * k + k)), 1.0), fma(cosine, square * (-1 / (k * k - k)), 1.0)
    whole = abs(quarters - 2.0) - 1.0, where(quarters < 2.5, 1.0 - abs(quarters - 1.0), abs(quarters - 3.0) - 1.0)
    return conjugate(times((cosine, sine * angle), whole))


@routine
def _fill_roots(table, gap, count, order):
    for at in range(0, count, LANES):
        store_pair(table + at, gap, _root((lane_numbers() + at) / order))


@routine
def fill_tables(work, is_halved):
    count, padded, gap = work.points, work.padded, work.gap
    _fill_roots(work.roots, gap, padded, padded)
    if is_halved:
        _fill_roots(work.half_roots, gap, count + 1, 2 * count)
    if padded == count:
        return
    square = 0  # modulo 2 * count, since a large angle would lose its digits
    for k in range(count):
        work.chirp[k] = square / (2 * count)
        square += 2 * k + 1
        square -= 2 * count if square >= 2 * count else 0
    for at in range(0, count, LANES):
        store_pair(work.chirp + at, gap, _root(load(work.chirp + at)))
    fill(work.first, 0.0, padded)
    fill(work.first + gap, 0.0, padded)
    for k in range(count):
        mirrored = -k & (padded - 1)
        work.first[k] = work.first[mirrored] = work.chirp[k] / padded
        work.first[gap + k] = work.first[gap + mirrored] = -work.chirp[gap + k] / padded
    response = _passes(work, work.first, work.second)
    for at in range(0, padded, LANES):
        store_pair(work.response + at, gap, load_pair(response + at, gap))


def _shuffler(lanes):
    return primitive(FLOATS, FLOATS, FLOATS)(lambda builder, a, b: shuffle(builder, a, b, list(lanes)))


even_lanes, odd_lanes = _shuffler(range(0, 2 * LANES, 2)), _shuffler(range(1, 2 * LANES, 2))
_reversed = _shuffler(range(LANES - 1, -1, -1))


def _narrow_pass(run):
    """The pass of radix 2 in which runs of so few points, less than a vector, share a root."""
    woven = [lane // (2 * run) * run + lane % run + lane // run % 2 * LANES for lane in range(2 * LANES)]
    low, high, shared = _shuffler(woven[:LANES]), _shuffler(woven[LANES:]), _shuffler([n & -run for n in range(LANES)])

    @inline
    def narrow_pass(work, x, y):
        half, gap = work.padded // 2, work.gap
        for at in range(0, half, LANES):
            a, b, root = load_pair(x + at, gap), load_pair(x + at + half, gap), load_pair(work.roots + at, gap)
            a, b = plus(a, b), times(minus(a, b), (shared(root[0], root[0]), shared(root[1], root[1])))
            store_pair(y + 2 * at, gap, (low(a[0], b[0]), low(a[1], b[1])))
            store_pair(y + 2 * at + LANES, gap, (high(a[0], b[0]), high(a[1], b[1])))

    return narrow_pass


_in_ones, _in_twos, _in_fours, _in_eights = (_narrow_pass(min(run, LANES // 2)) for run in (1, 2, 4, 8))


@inline
def _root_at(work, place):
    return splat(work.roots[place]), splat(work.roots[work.gap + place])


@inline
def _wide_pass(work, x, y, run):
    """Of radix 4."""
    quarter, gap = work.padded // 4, work.gap
    for at in range(0, quarter, LANES):
        start = at & -run
        a, b = load_pair(x + at, gap), load_pair(x + at + quarter, gap)
        c, d = load_pair(x + at + 2 * quarter, gap), load_pair(x + at + 3 * quarter, gap)
        a, b, c, d, out = plus(a, c), plus(b, d), minus(a, c), turned_back(minus(b, d)), y + at + 3 * start
        store_pair(out, gap, plus(a, b))
        store_pair(out + run, gap, times(plus(c, d), _root_at(work, start)))
        store_pair(out + 2 * run, gap, times(minus(a, b), _root_at(work, 2 * start)))
        store_pair(out + 3 * run, gap, times(minus(c, d), _root_at(work, 3 * start)))


@inline
def _plain_pass(work, x, y, run, radix):
    """Of any radix and run. Each store may reach past its run, into places that are written later."""
    part, gap, start = work.padded // radix, work.gap, 0
    while start < part:
        for output in range(radix):
            turn = _root_at(work, start * output)
            for at in range(0, run, LANES):
                total, place = load_pair(x + start + at, gap), 0
                for term in range(1, radix):
                    place += output * part
                    place -= work.padded if place >= work.padded else 0
                    total = times_plus(_root_at(work, place), load_pair(x + start + at + term * part, gap), total)
                store_pair(y + radix * start + output * run + at, gap, times(total, turn))
        start += run


@routine
def _passes(work, x, y):
    """Transforms x, going back and forth between the two arrays. Gives the one that holds the result."""
    run, left = 1, work.padded
    while left > 1:
        radix = 4 if run >= LANES and left % 4 == 0 else _least_factor(left)
        if radix == 4:
            _wide_pass(work, x, y, run)
        elif radix > 2 or run >= LANES:
            _plain_pass(work, x, y, run, radix)
        elif run == 1:
            _in_ones(work, x, y)
        elif run == 2:
            _in_twos(work, x, y)
        elif run == 4:
            _in_fours(work, x, y)
        else:
            _in_eights(work, x, y)
        x, y, run, left = y, x, run * radix, left // radix
    return x


@routine
def transform(work):
    """Of the `count` points in the first array. Gives the array that holds the result."""
    count, padded, gap, x = work.points, work.padded, work.gap, work.first
    if padded == count:
        return _passes(work, x, work.second)
    for at in range(0, count, LANES):
        store_pair(x + at, gap, times(load_pair(x + at, gap), load_pair(work.chirp + at, gap)))
    fill(x + count, 0.0, padded - count)
    fill(x + gap + count, 0.0, padded - count)
    spectrum = _passes(work, x, work.second)
    for at in range(0, padded, LANES):
        store_pair(x + at, gap, conjugate(times(load_pair(spectrum + at, gap), load_pair(work.response + at, gap))))
    y = _passes(work, x, work.second)
    for at in range(0, count, LANES):
        store_pair(y + at, gap, times(conjugate(load_pair(y + at, gap)), load_pair(work.chirp + at, gap)))
    return y


@inline
def is_halved(size):
    """An even number of real points is transformed as half as many complex ones."""
    return size % 2 == 0


@inline
def real_count(size):
    return size // 2 if is_halved(size) else size


@inline
def untangled(work, z, at):
    """Between the transform z of those complex points, with `count + 1` entries, and twice that of the real ones."""
    here, there = load_pair(z + at, work.gap), load_pair(z + (work.points - at - LANES + 1), work.gap)
    there = _reversed(there[0], there[0]), -_reversed(there[1], there[1])
    return plus(plus(here, there), turned_back(times(minus(here, there), load_pair(work.half_roots + at, work.gap))))
