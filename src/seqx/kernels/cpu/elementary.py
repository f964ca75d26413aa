"""Exponentials and activations on vectors, to about one unit in the last place. NaN and infinity act as in PyTorch."""

import math

import numpy as np
from llvmlite import ir

from seqx.kernels.cpu.target import AVX512, call_llvm, inline
from seqx.kernels.cpu.vector import (
    FLOATS,
    I32,
    INTEGERS,
    at_least,
    at_most,
    broadcast,
    fma,
    local,
    primitive,
    splat,
    where,
)

LOG2_E = math.log2(math.e)
# Adding this rounds a float to an integer, and leaves that integer plus the exponent's bias in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
MOST = 8  # vectors that the `_each` functions take

# Minimax fits, highest power first. Each ends in exactly 1: else a slow decay would drift, and a small step be off.
_EXP2 = np.array([0.00132647387, 0.00967151667, 0.0555073375, 0.24022242, 0.693146978, 1])  # on [-0.5, 0.5]
_LOG1P_RATIO = np.array(  # log(1 + e) / e on [0, 1]
    [0.00536472338, -0.0300654156, 0.0792039681, -0.137537582, 0.191536361, -0.248571594, 0.333213222, -0.499996479, 1]
)
# Taylor's series of tanh(x) / x in x ** 2, for where 1 - exp(-2x) would cancel.
_TANH_RATIO, _TANH_SERIES_BELOW = np.array([-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1]), 0.35


def _avx512(builder, name, x, operand):
    every_lane, current_rounding = ir.IntType(16)(-1), I32(4)
    return call_llvm(
        builder, f"llvm.x86.avx512.mask.{name}.ps.512", x.type, [x, operand, x, every_lane, current_rounding]
    )


@primitive(FLOATS, FLOATS)
def _fraction(builder, x):
    """x less the nearest integer; 0 for an infinite x."""
    return _avx512(builder, "reduce", x, I32(8))


@primitive(FLOATS, FLOATS)
def _nearest(builder, x):
    return _avx512(builder, "rndscale", x, I32(8))


@primitive(FLOATS, FLOATS, FLOATS)
def _scale(builder, value, power):
    """value * 2 ** power, for a power as `_split` gives it."""
    if AVX512:
        return _avx512(builder, "scalef", value, power)
    exponent = builder.shl(builder.bitcast(power, INTEGERS.llvm), broadcast(builder, I32(23)))
    return builder.fmul(value, builder.bitcast(exponent, value.type))


@inline
def _polynomial(results, values, count, coefficients):
    for i in range(count):
        results[i] = splat(coefficients[0])
    for k in range(1, len(coefficients)):
        for i in range(count):
            results[i] = fma(results[i], values[i], coefficients[k])


if AVX512:

    @inline
    def _split(x):
        return _fraction(x), _nearest(x)

else:

    @inline
    def _split(x):
        x = at_most(at_least(x, -127.0), 128.0)  # the exponents of zero and of infinity
        rounded = x + _ROUNDER
        return x - (rounded - _ROUNDER), rounded


@inline
def exp2_each(values, count):
    """2 ** x for up to MOST vectors, in place. Side by side, they hide the latency of the polynomial."""
    f, p = local(MOST, splat(0)), local(MOST, splat(0))
    for i in range(count):
        f[i], values[i] = _split(values[i])
    _polynomial(p, f, count, _EXP2)
    for i in range(count):
        values[i] = _scale(p[i], values[i])


@inline
def softplus_each(values, count):
    e, ratio = local(MOST, splat(0)), local(MOST, splat(0))
    for i in range(count):
        e[i] = abs(values[i]) * -LOG2_E
    exp2_each(e, count)
    _polynomial(ratio, e, count, _LOG1P_RATIO)
    for i in range(count):
        values[i] = fma(ratio[i], e[i], at_least(values[i], 0.0))


@inline
def _gate_each(values, count, by_itself):
    e = local(MOST, splat(0))
    for i in range(count):
        e[i] = values[i] * -LOG2_E
    exp2_each(e, count)
    for i in range(count):
        values[i] = (values[i] if by_itself else splat(1)) / (e[i] + 1.0)


@inline
def sigmoid_each(values, count):
    _gate_each(values, count, False)


@inline
def silu_each(values, count):
    _gate_each(values, count, True)


def _on_one_vector(each):
    @inline
    def function(x):
        values = local(1, x)
        values[0] = x
        each(values, 1)
        return values[0]

    return function


exp2, softplus = _on_one_vector(exp2_each), _on_one_vector(softplus_each)


@inline
def tanh(x):
    square, ratio = local(1, x), local(1, x)
    square[0] = x * x
    _polynomial(ratio, square, 1, _TANH_RATIO)
    e = exp2(abs(x) * (-2 * LOG2_E))
    return where(abs(x) < _TANH_SERIES_BELOW, x * ratio[0], where(x < 0, e - 1.0, 1.0 - e) / (e + 1.0))
