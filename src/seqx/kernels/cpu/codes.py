"""The packed weights of the quantised ops, and their products with 8-bit inputs.

A quad is four bytes that are neighbours in depth, and each lane of an integer vector holds one column's quad. A chunk
is four quads of a panel's 16 columns, packed into `bits // 2` planes of 64 bytes.
"""

import numpy as np
from llvmlite import ir
from numba import types

from seqx.kernels.cpu.target import ARCHITECTURE, INSTRUCTION_SET, LANES, call_llvm, inline
from seqx.kernels.cpu.vector import FLOATS, I32, INTEGERS, broadcast, primitive
from seqx.ops.signatures import CHUNK, PANEL

QUADS = 4  # in a chunk
PLANE_BYTES = 64
VECTOR_BYTES = 4 * LANES

_VNNI = INSTRUCTION_SET.name.endswith("vnni")
# Codes up to this width are multiplied as they are, by signed inputs. Wider ones have half their range taken off.
_UNSIGNED_BITS = 8 if _VNNI else 6 if "AVX2" in INSTRUCTION_SET.needs else 0
_ONE_INSTRUCTION = _VNNI or INSTRUCTION_SET.name == "dotprod"

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_BYTES, _SHORTS = ir.VectorType(_I8, 4 * LANES), ir.VectorType(_I16, 2 * LANES)
_WIDTH = 32 * LANES


def _x86(name):
    """The intrinsic's name at this vector width."""
    return {128: f"llvm.x86.sse2.{name}", 256: f"llvm.x86.avx2.{name}", 512: f"llvm.x86.avx512.{name}.512"}[_WIDTH]


@primitive(INTEGERS, types.int32)
def splat_quad(builder, quad):
    return broadcast(builder, quad)


@primitive(INTEGERS, None)
def load_quads(builder, pointer):
    return builder.load(builder.bitcast(pointer, INTEGERS.llvm.as_pointer()), align=1)


@primitive(INTEGERS, INTEGERS, types.int32, types.int32)
def _field(builder, quads, shift, mask):
    """(byte >> shift) & mask, for a mask that leaves out what a neighbouring byte shifts in."""
    masks = broadcast(builder, builder.mul(mask, I32(0x01010101)))
    return builder.and_(builder.lshr(quads, broadcast(builder, shift)), masks)


@primitive(INTEGERS, INTEGERS, INTEGERS)
def add_lanes(builder, first, second):
    return builder.add(first, second)


@primitive(INTEGERS, INTEGERS, INTEGERS)
def _either(builder, first, second):
    return builder.or_(first, second)


@primitive(INTEGERS, INTEGERS, types.uint8)
def _lower_bytes(builder, quads, amount):
    lowered = builder.sub(builder.bitcast(quads, _BYTES), broadcast(builder, amount, 4 * LANES))
    return builder.bitcast(lowered, INTEGERS.llvm)


@inline
def unpack(quads, planes, bits):
    """A chunk's four vectors of codes, in the form that `add_products` takes."""
    first, second = load_quads(planes), load_quads(planes + PLANE_BYTES)
    if bits == 4:
        quads[0], quads[1] = _field(first, 0, 15), _field(second, 0, 15)
        quads[2], quads[3] = _field(first, 4, 15), _field(second, 4, 15)
    elif bits == 6:
        third = load_quads(planes + 2 * PLANE_BYTES)
        quads[0], quads[1], quads[2] = _field(first, 0, 63), _field(second, 0, 63), _field(third, 0, 63)
        quads[3] = _either(_either(_field(first, 6, 3), _field(second, 4, 12)), _field(third, 2, 48))
    else:
        quads[0], quads[1] = first, second
        quads[2], quads[3] = load_quads(planes + 2 * PLANE_BYTES), load_quads(planes + 3 * PLANE_BYTES)
    if bits > _UNSIGNED_BITS:
        for q in range(QUADS):
            quads[q] = _lower_bytes(quads[q], 1 << (bits - 1))


@inline
def excess(bits):
    """Twice the amount by which an unpacked code exceeds the level that it stands for."""
    return (1 << bits) - 1 if bits <= _UNSIGNED_BITS else -1


@inline
def code_at(codes, bits, chunks, column, depth):
    """One code, as it is stored."""
    chunk = codes + (column // PANEL * chunks + depth // CHUNK) * (bits // 2) * PLANE_BYTES
    at, quad = chunk + column % PANEL * 4 + depth % 4, depth // 4 % QUADS
    if quad < bits // 2:
        return np.int64(at[quad * PLANE_BYTES]) & ((1 << bits) - 1)
    if bits == 4:
        return np.int64(at[(quad - 2) * PLANE_BYTES]) >> 4
    return np.int64(at[0]) >> 6 | np.int64(at[PLANE_BYTES]) >> 6 << 2 | np.int64(at[2 * PLANE_BYTES]) >> 6 << 4


def _unsigned_pairs(builder, codes, inputs):
    name = _x86("pmadd.ub.sw" if LANES == 8 else "pmaddubs.w")
    return call_llvm(builder, name, _SHORTS, [builder.bitcast(quads, _BYTES) for quads in (codes, inputs)])


def _signed_pairs(builder, codes, inputs):
    """Neighbouring bytes' products, added in 16 bits. No input is -128, so 2 * 128 * 127 is the most, and it fits."""
    if "AVX2" in INSTRUCTION_SET.needs:
        codes, inputs = builder.bitcast(codes, _BYTES), builder.bitcast(inputs, _BYTES)
        sizes = call_llvm(builder, f"llvm.abs.v{4 * LANES}i8", _BYTES, [codes, ir.IntType(1)(0)])
        if LANES == 8:
            return _unsigned_pairs(builder, sizes, call_llvm(builder, _x86("psign.b"), _BYTES, [inputs, codes]))
        zeros = ir.Constant(_BYTES, None)
        signed = builder.select(builder.icmp_signed("<", codes, zeros), builder.sub(zeros, inputs), inputs)
        return _unsigned_pairs(builder, sizes, signed)
    eight = broadcast(builder, _I16(8), 2 * LANES)
    pairs = [builder.bitcast(quads, _SHORTS) for quads in (codes, inputs)]
    even = builder.mul(*(builder.ashr(builder.shl(pair, eight), eight) for pair in pairs))
    return builder.add(even, builder.mul(*(builder.ashr(pair, eight) for pair in pairs)))


def _add_pairs(builder, sums, pairs):
    if ARCHITECTURE == "aarch64":
        return builder.add(sums, call_llvm(builder, "llvm.aarch64.neon.saddlp.v4i32.v8i16", sums.type, [pairs]))
    name = _x86("pmaddw.d" if LANES == 16 else "pmadd.wd")
    return builder.add(sums, call_llvm(builder, name, sums.type, [pairs, broadcast(builder, _I16(1), 2 * LANES)]))


@primitive(INTEGERS, INTEGERS, INTEGERS, INTEGERS)
def _add_wide(builder, sums, codes, inputs):
    if _ONE_INSTRUCTION:
        name = f"llvm.x86.avx512.vpdpbusd.{_WIDTH}" if _VNNI else "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call_llvm(builder, name, sums.type, [sums, *(builder.bitcast(q, _BYTES) for q in (codes, inputs))])
    return _add_pairs(builder, sums, _signed_pairs(builder, codes, inputs))


@primitive(INTEGERS, *[INTEGERS] * 5)
def _add_narrow(builder, sums, codes, inputs, more_codes, more_inputs):
    """For codes of up to 6 bits, four of whose products fit in 16 bits: 4 * 63 * 127 is the most."""
    pairs = _unsigned_pairs if _UNSIGNED_BITS else _signed_pairs
    both = builder.add(pairs(builder, codes, inputs), pairs(builder, more_codes, more_inputs))
    return _add_pairs(builder, sums, both)


@inline
def add_products(sums, codes, inputs, bits):
    """Adds each lane's products of two vectors of codes with two quads of input. It is exact on every CPU."""
    first, second = splat_quad(inputs[0]), splat_quad(inputs[1])
    if _ONE_INSTRUCTION or bits > 6:
        return _add_wide(_add_wide(sums, codes[0], first), codes[1], second)
    return _add_narrow(sums, codes[0], first, codes[1], second)


@primitive(FLOATS, INTEGERS, types.int32)
def doubled_less(builder, sums, correction):
    """2 * sums - correction, as floats."""
    return builder.sitofp(builder.sub(builder.add(sums, sums), broadcast(builder, correction)), FLOATS.llvm)
