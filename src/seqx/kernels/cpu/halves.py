"""Runs of float16, held as their bits, to and from floats. Rounding is to the nearest, and then to even."""

import numpy as np
from llvmlite import ir
from numba import types

from seqx.kernels.cpu.target import ARCHITECTURE, INSTRUCTION_SET, LANES, call_llvm, routine
from seqx.kernels.cpu.vector import FLOATS, INTEGERS, SUFFIX, load, load_first, local, primitive, store, store_first

_HAS_INSTRUCTIONS = ARCHITECTURE == "aarch64" or "AVX2" in INSTRUCTION_SET.needs
_BITS, _HALVES = (ir.VectorType(kind, LANES) for kind in (ir.IntType(16), ir.HalfType()))
_REBIAS = (127 - 15) << 23


def _integers(value):
    return ir.Constant(INTEGERS.llvm, [value] * LANES)


def _floats(value):
    return ir.Constant(FLOATS.llvm, [value] * LANES)


@primitive(FLOATS, None)
def load_halves(builder, pointer):
    bits = builder.load(builder.bitcast(pointer, _BITS.as_pointer()), align=2)
    if _HAS_INSTRUCTIONS:
        return builder.fpext(builder.bitcast(bits, _HALVES), FLOATS.llvm)
    bits = builder.zext(bits, INTEGERS.llvm)
    size = builder.and_(bits, _integers(0x7FFF))
    rebias = builder.select(
        builder.icmp_signed(">=", size, _integers(0x7C00)), _integers(2 * _REBIAS), _integers(_REBIAS)
    )
    normal = builder.add(builder.shl(size, _integers(13)), rebias)
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, FLOATS.llvm), _floats(2.0**-24)), INTEGERS.llvm)
    result = builder.select(builder.icmp_signed("<", size, _integers(0x400)), tiny, normal)
    return builder.bitcast(builder.or_(result, builder.shl(builder.xor(bits, size), _integers(16))), FLOATS.llvm)


def _rounded_by_hand(builder, x):
    size = call_llvm(builder, f"llvm.fabs.{SUFFIX}", x.type, [x])
    bits = builder.bitcast(size, INTEGERS.llvm)
    is_odd = builder.and_(builder.lshr(bits, _integers(13)), _integers(1))
    result = builder.lshr(builder.add(builder.add(bits, _integers(0xFFF - _REBIAS)), is_odd), _integers(13))
    # The last bit of a half is worth as much as that of the least float16.
    tiny = builder.and_(builder.bitcast(builder.fadd(size, _floats(0.5)), INTEGERS.llvm), _integers(0x7FF))
    result = builder.select(builder.fcmp_ordered("<", size, _floats(2.0**-14)), tiny, result)
    result = builder.select(builder.fcmp_ordered(">=", size, _floats(2.0**16)), _integers(0x7C00), result)
    result = builder.select(builder.fcmp_unordered("uno", size, size), _integers(0x7E00), result)
    sign = builder.lshr(builder.xor(builder.bitcast(x, INTEGERS.llvm), bits), _integers(16))
    return builder.trunc(builder.or_(result, sign), _BITS)


@primitive(types.void, None, FLOATS)
def _store_halves(builder, pointer, x):
    bits = builder.bitcast(builder.fptrunc(x, _HALVES), _BITS) if _HAS_INSTRUCTIONS else _rounded_by_hand(builder, x)
    builder.store(bits, builder.bitcast(pointer, _BITS.as_pointer()), align=2)


@routine
def widen(floats, halves, count):
    whole, rest = count & -LANES, local(LANES, np.uint16(0))
    for at in range(0, whole, LANES):
        store(floats + at, load_halves(halves + at))
    if whole < count:
        for i in range(LANES):
            rest[i] = halves[min(whole + i, count - 1)]
        store_first(floats + whole, load_halves(rest), count - whole)


@routine
def narrow(halves, floats, count):
    whole, rest = count & -LANES, local(LANES, np.uint16(0))
    for at in range(0, whole, LANES):
        _store_halves(halves + at, load(floats + at))
    _store_halves(rest, load_first(floats + whole, count - whole))
    for i in range(count - whole):
        halves[whole + i] = rest[i]
