"""Products of 8-bit weights with inputs that are rounded to 16 bits.

A pair is two values that are neighbours in depth, and each lane of an integer vector holds one column's pair. A rounded
row is the size of its step, as a float, and then its pairs.
"""

import numpy as np
from llvmlite import ir
from numba import types

from seqx.kernels.cpu.target import ARCHITECTURE, INSTRUCTION_SET, LANES, call_llvm, inline, routine
from seqx.kernels.cpu.tiles import pieces
from seqx.kernels.cpu.vector import (
    FLOATS,
    INTEGERS,
    at_least,
    broadcast,
    fma,
    lane_max,
    lane_sum,
    load_first,
    local,
    primitive,
    reinterpret,
    shuffle,
    splat,
)

MOST_SUMS, MOST_VECTORS = 24, 4

_LARGEST = 32767.0
_PAIRS_AT_ONCE = 256  # 2 * 256 * 128 * 32767 fits in 32 bits
ROUNDER = 1.5 * 2**23  # adding this rounds a float, and leaves the integer in the lowest bits
_SMALLEST = 1e-30  # so that the largest integer divided by it is finite
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_MULTIPLY_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


@primitive(INTEGERS, types.int32)
def _splat_pair(builder, pair):
    return broadcast(builder, pair)


@primitive(INTEGERS, None)
def _load_pairs(builder, codes):
    narrow = ir.VectorType(ir.IntType(8), 2 * LANES)
    wide = builder.sext(builder.load(builder.bitcast(codes, narrow.as_pointer()), align=1), _SHORTS)
    return builder.bitcast(wide, INTEGERS.llvm)


def emit_pair_products(builder, sums, first, second):
    """Adds to each 32-bit lane the two products of the 16-bit integers that lie in it."""
    pairs = [builder.bitcast(value, _SHORTS) for value in (first, second)]
    if INSTRUCTION_SET.name.endswith("vnni"):
        return call_llvm(builder, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", sums.type, [sums, *pairs])
    if ARCHITECTURE == "x86_64":
        return builder.add(sums, call_llvm(builder, f"llvm.x86.{_MULTIPLY_PAIRS[LANES]}", sums.type, pairs))
    for half in range(2):
        halves = (builder.sext(shuffle(builder, pair, pair, range(half, 2 * LANES, 2)), sums.type) for pair in pairs)
        sums = builder.add(sums, builder.mul(*halves))
    return sums


@primitive(INTEGERS, INTEGERS, INTEGERS, INTEGERS)
def _add_products(builder, sums, codes, inputs):
    return emit_pair_products(builder, sums, codes, inputs)


@primitive(INTEGERS, INTEGERS, INTEGERS)
def _add_lanes(builder, first, second):
    return builder.add(first, second)


@primitive(FLOATS, INTEGERS)
def _as_floats(builder, sums):
    return builder.sitofp(sums, FLOATS.llvm)


@primitive(types.void, None, FLOATS)
def _store_lowest_shorts(builder, pointer, x):
    kind = ir.VectorType(ir.IntType(16), LANES)
    lowest = builder.trunc(builder.bitcast(x, INTEGERS.llvm), kind)
    builder.store(lowest, builder.bitcast(pointer, kind.as_pointer()), align=1)


@inline
def rounded_width(depth):
    """The floats that a rounded row takes."""
    return 1 + pieces(depth, LANES) * (LANES // 2)


@routine
def round_rows(result, x, gain, rows, depth):
    """Round each row of `x * gain`. Its step is NaN unless all its values are finite."""
    for _ in range(rows):
        largest, spoilt = splat(_SMALLEST), splat(0)
        for at in range(0, depth, LANES):
            value = load_first(x + at, depth - at) * load_first(gain + at, depth - at)
            largest, spoilt = at_least(largest, abs(value)), fma(value, 0.0, spoilt)
        size = lane_max(largest)
        factor, shorts = splat(np.float32(_LARGEST) / size), reinterpret(result + 1, np.int16)
        for at in range(0, depth, LANES):
            value = load_first(x + at, depth - at) * load_first(gain + at, depth - at)
            _store_lowest_shorts(shorts + at, fma(value, factor, ROUNDER))
        result[0] = size * np.float32(1 / _LARGEST) + lane_sum(spoilt)
        result, x = result + rounded_width(depth), x + depth


@inline
def _add_pair(sums, inputs, rows, codes, vectors, pair, stride):
    weights = local(MOST_VECTORS, _splat_pair(0))
    for v in range(vectors):
        weights[v] = _load_pairs(codes[v] + pair * stride)
    for r in range(rows):
        x = _splat_pair(reinterpret(inputs[r], np.int32)[1 + pair])
        for v in range(vectors):
            sums[r * vectors + v] = _add_products(sums[r * vectors + v], weights[v], x)


@inline
def add_rounded_products(totals, inputs, rows, codes, vectors, pairs, stride):
    """Add rounded rows times vectors of columns to `totals` [rows, vectors]. Both counts are constants.

    `inputs` and `codes` hold a pointer for each. One pair of a column is `stride` bytes after the last.
    """
    sums, chains = local(MOST_SUMS, _splat_pair(0)), 2 if rows == 1 else 1  # one row alone cannot hide the latency
    for first in range(0, pairs, _PAIRS_AT_ONCE):
        end = min(first + _PAIRS_AT_ONCE, pairs)
        for i in range(chains * rows * vectors):
            sums[i] = _splat_pair(0)
        for turn in range((end - first) // chains):
            for chain in range(chains):
                _add_pair(sums + chain * vectors, inputs, rows, codes, vectors, first + turn * chains + chain, stride)
        if (end - first) % chains:
            _add_pair(sums, inputs, rows, codes, vectors, end - 1, stride)
        for r in range(rows):
            for v in range(vectors):
                total = _add_lanes(sums[v], sums[vectors + v]) if chains > 1 else sums[r * vectors + v]
                totals[r * vectors + v] = fma(_as_floats(total), inputs[r][0], totals[r * vectors + v])
