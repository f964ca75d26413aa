"""The Hadamard rotation that spreads an outlier over its block, and rounding to 8 bits."""

import numpy as np
from llvmlite import ir
from numba import types

from seqx.kernels.cpu.target import LANES, call_llvm, inline
from seqx.kernels.cpu.vector import (
    FLOATS,
    I32,
    INTEGERS,
    SUFFIX,
    broadcast,
    every,
    load,
    local,
    primitive,
    shuffle,
    splat,
    store,
)
from seqx.ops.signatures import CHUNK

_ROUNDER = 1.5 * 2**23  # adding this rounds a float, and leaves the integer in the lowest bits
_SMALLEST = 1e-30  # so that 127 divided by it is finite


@primitive(FLOATS, FLOATS)
def _rotate_lanes(builder, x):
    for distance in (1 << stage for stage in range(LANES.bit_length() - 1)):
        partners = shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)])
        signs = ir.Constant(FLOATS.llvm, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = call_llvm(builder, f"llvm.fmuladd.{SUFFIX}", x.type, [x, signs, partners])
    return x


@primitive(types.void, None, FLOATS)
def _store_lowest_bytes(builder, pointer, x):
    kind = ir.VectorType(ir.IntType(8), LANES)
    lowest = builder.trunc(builder.bitcast(x, INTEGERS.llvm), kind)
    builder.store(lowest, builder.bitcast(pointer, kind.as_pointer()), align=1)


@primitive(FLOATS, FLOATS, FLOATS)
def _larger_size(builder, size, x):
    """By their bits, so that NaN is larger than infinity."""
    sizes = size, call_llvm(builder, f"llvm.fabs.{SUFFIX}", x.type, [x])
    bits = [builder.bitcast(value, INTEGERS.llvm) for value in sizes]
    return builder.bitcast(call_llvm(builder, f"llvm.umax.v{LANES}i32", INTEGERS.llvm, bits), x.type)


@primitive(FLOATS, FLOATS)
def _largest_size(builder, sizes):
    bits = call_llvm(builder, f"llvm.vector.reduce.umax.v{LANES}i32", I32, [builder.bitcast(sizes, INTEGERS.llvm)])
    return builder.bitcast(broadcast(builder, bits), sizes.type)


@inline
def _rotate_vectors(values, count, distance, stages):
    """Some stages (a constant) of the rotation, among vectors that lie `distance` apart."""
    ways, held = 1 << stages, local(8, splat(0))
    for group in range(0, count >> stages, LANES):
        at = values + (group + (ways - 1) * (group & -distance))
        for way in range(ways):
            held[way] = load(at + way * distance)
        for stage in range(stages):
            for pair in range(ways // 2):
                low = pair + (pair & -(1 << stage))
                high = low + (1 << stage)
                held[low], held[high] = held[low] + held[high], held[low] - held[high]
        for way in range(ways):
            store(at + way * distance, held[way])


@inline
def rotate(values, count, block):
    """Multiply each block by Sylvester's matrix of ones and minus ones, in place."""
    for at in range(0, count, LANES):
        store(values + at, _rotate_lanes(load(values + at)))
    distance = LANES
    if 8 * distance <= block:
        _rotate_vectors(values, count, distance, 3)
        distance *= 8
    while distance < block:
        _rotate_vectors(values, count, distance, 1)
        distance *= 2


@inline
def round_to_bytes(result, stride, values, count):
    """Round to -127 to 127, into chunks that lie `stride` apart.

    Gives the size of a step, which is NaN unless all values are finite, and the bytes' sum.
    """
    largest, total = splat(_SMALLEST), splat(0)
    for at in range(0, count, LANES):
        largest = _larger_size(largest, load(values + at))
    largest = _largest_size(largest)
    factor = 127.0 / largest
    for chunk in range(count // CHUNK):
        for at in range(0, CHUNK, LANES):
            rounded = load(values + (chunk * CHUNK + at)) * factor + _ROUNDER
            _store_lowest_bytes(result + (chunk * stride + at), rounded)
            total += rounded - _ROUNDER
    if not every(largest < np.inf):
        return splat(np.nan), splat(0)
    return largest / 127.0, total
