"""The rest of the maths library on vectors, to a few units in the last place. NaN and infinity act as in PyTorch."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from seqx.kernels.cpu.elementary import LOG2_E, exp2
from seqx.kernels.cpu.target import LANES, call_llvm, inline
from seqx.kernels.cpu.vector import (
    FLOATS,
    I32,
    INTEGERS,
    SUFFIX,
    at_least,
    at_most,
    broadcast,
    fma,
    load,
    local,
    primitive,
    reinterpret,
    splat,
    store,
    where,
)

_WHOLE_FROM = 2.0**23
_ROUNDER = 1.5 * _WHOLE_FROM
_LN2_HIGH = 0.693359375  # short, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))


def _fit(function, low, high, degree):
    """Coefficients, highest power first."""
    return Chebyshev.interpolate(np.vectorize(function), degree, [low, high]).convert(kind=Polynomial).coef[::-1].copy()


def _odd_fit(function, bound, degree):
    """Of (function(x) / x - 1) / x ** 2, in x ** 2."""
    return _fit(lambda square: (function(square**0.5) / square**0.5 - 1) / square, 0, bound**2, degree)


_ATANH = _odd_fit(math.atanh, 0.172, 2)
_TANH = _odd_fit(math.tanh, 0.625, 4)
_ATAN = _odd_fit(math.atan, 1, 8)
_EXP = _fit(lambda x: (math.expm1(x) / x - 1) / x, -0.35, 0.351, 4)
_ERF_RATIO = _fit(lambda square: math.erf(square**0.5) / square**0.5 - 1, 0, 1, 6)
_SIN = _odd_fit(math.sin, math.pi / 4, 3)
_COS = _fit(lambda square: (math.cos(square**0.5) - 1) / square, 0, (math.pi / 4) ** 2, 3)
_LOG_ERFC = _fit(lambda x: math.log(math.erfc(x + 1)), 0, 3, 9)


def _turns_of_units():
    """For each exponent of a float, the fraction of a turn that its last place is worth, in 64 bits."""
    unit = 1 << 256
    pi = sum(
        factor * (-1) ** k * (unit // ((2 * k + 1) * x ** (2 * k + 1)))
        for factor, x in ((16, 5), (-4, 239))  # Machin's formula
        for k in range(60)
    )
    return np.array([((unit << exponent) // (2 * pi) >> 86) % 2**64 for exponent in range(256)], np.uint64)


_TURNS = _turns_of_units()


@inline
def _horner(x, coefficients):
    result = splat(coefficients[0])
    for k in range(1, len(coefficients)):
        result = fma(result, x, coefficients[k])
    return result


@inline
def _odd(x, coefficients):
    square = x * x
    return fma(_horner(square, coefficients) * square, x, x)


@primitive(FLOATS, FLOATS, FLOATS)
def _with_sign(builder, size, of):
    return call_llvm(builder, f"llvm.copysign.{SUFFIX}", size.type, [size, of])


def _exponent_bits(builder, x):
    above = builder.sub(builder.bitcast(x, INTEGERS.llvm), broadcast(builder, I32(_SQRT_HALF_BITS)))
    return builder.and_(above, broadcast(builder, I32(-1 << 23)))


@primitive(FLOATS, FLOATS)
def _exponent(builder, x):
    return builder.sitofp(builder.ashr(_exponent_bits(builder, x), broadcast(builder, I32(23))), x.type)


@primitive(FLOATS, FLOATS)
def _significand(builder, x):
    """x / 2 ** _exponent(x), which lies between the roots of a half and of two."""
    return builder.bitcast(builder.sub(builder.bitcast(x, INTEGERS.llvm), _exponent_bits(builder, x)), x.type)


@primitive(FLOATS, FLOATS)
def _power_of_two(builder, rounded):
    """For a whole number to which _ROUNDER has been added."""
    biased = builder.add(builder.bitcast(rounded, INTEGERS.llvm), broadcast(builder, I32(127)))
    return builder.bitcast(builder.shl(biased, broadcast(builder, I32(23))), rounded.type)


@inline
def exp(x):
    """Unlike exp2(x * LOG2_E), it loses no digits where x is large."""
    x = at_most(at_least(x, -104.0), 89.0)
    rounded = fma(x, LOG2_E, _ROUNDER)
    power = rounded - _ROUNDER
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    half = fma(power, 0.5, _ROUNDER)  # the whole power may be beyond a float
    other_half = rounded - (half - _ROUNDER)
    return (fma(_horner(rest, _EXP), rest * rest, rest) + 1.0) * _power_of_two(half) * _power_of_two(other_half)


@inline
def log(x):
    power, significand = _exponent(x), _significand(x)
    near = _odd((significand - 1.0) / (significand + 1.0), _ATANH) * 2.0
    result = where(x < math.inf, fma(power, _LN2_HIGH, fma(power, _LN2_LOW, near)), x)
    return where(x < 0, math.nan, where(x == 0, -math.inf, result))


@inline
def one_over_sigmoid(x):
    return exp2(x * -LOG2_E) + 1.0


@inline
def tanh(x):
    """Taken from 1, so that `1 - tanh(x) ** 2` keeps its digits."""
    far = _with_sign(1.0 - 2.0 / (exp2(abs(x) * (2 * LOG2_E)) + 1.0), x)
    return where(abs(x) < 0.625, _odd(x, _TANH), far)


@inline
def erf(x):
    far = 1.0 - exp2(_horner(at_most(abs(x), 4.0) - 1.0, _LOG_ERFC) * LOG2_E)
    return where(abs(x) < 1, fma(_horner(x * x, _ERF_RATIO), x, x), _with_sign(far, x))


@inline
def atan(x):
    angle = _odd(where(abs(x) > 1, 1.0 / abs(x), abs(x)), _ATAN)
    return _with_sign(where(abs(x) > 1, math.pi / 2 - angle, angle), x)


@inline
def nearest(x):
    """Ties go to the even number."""
    return where(abs(x) < _WHOLE_FROM, _with_sign(abs(x) + _WHOLE_FROM - _WHOLE_FROM, x), x)


@inline
def floor(x):
    near = nearest(x)
    return where(near > x, near - 1.0, near)


@inline
def fmod(x, y):
    """Exact, by long division in float64 with 24 bits of the quotient at a time."""
    is_plain = where(abs(x) < math.inf, abs(y), 0.0) > 0
    rests, divisors = local(LANES, np.float32(0)), local(LANES, np.float32(0))
    store(rests, where(is_plain, abs(x), 0.0))
    store(divisors, where(is_plain, abs(y), 1.0))
    for lane in range(LANES):
        rest, divisor = np.float64(rests[lane]), np.float64(divisors[lane])
        while rest >= divisor > 0:
            multiple = divisor
            while rest >= multiple * 2.0**24:
                multiple *= 2.0**24
            rest -= np.int64(rest / multiple) * multiple
            rest += multiple if rest < 0 else 0.0
        rests[lane] = rest
    return where(is_plain, _with_sign(load(rests), x), math.nan)


@inline
def sine(x, quarters):
    """sin(x + quarters * pi / 2), for 0 or 1 quarters. Angles are reduced in integers, so any size is right."""
    rests, quadrants = local(LANES, np.float32(0)), local(LANES, np.float32(0))
    store(rests, abs(x))
    for lane in range(LANES):
        bits = np.uint64(reinterpret(rests, np.uint32)[lane])
        turn = np.int64(
            (bits & np.uint64(0x7FFFFF) | np.uint64(0x800000)) * _TURNS[bits >> np.uint64(23) & np.uint64(255)]
        )
        quadrant = turn + (1 << 61) >> 62
        rests[lane] = np.float64(turn - (quadrant << 62)) * (2 * math.pi / 2.0**64)
        quadrants[lane] = quadrant + quarters & 3
    rest, quadrant = where(abs(x) < 0.78, abs(x), load(rests)), load(quadrants)
    square = rest * rest
    value = where(abs(quadrant - 2.0) == 1, fma(_horner(square, _COS), square, 1.0), _odd(rest, _SIN))
    value = where(quadrant > 1, -value, value) * (splat(1) if quarters else _with_sign(1.0, x))
    return where(abs(x) < math.inf, value, math.nan)
