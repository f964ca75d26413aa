"""Special functions that ONNX lacks, from series and iterations in float64."""

import functools
import math

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import decomposes, in_floats

_in_float64 = functools.partial(in_floats, least=torch.float64)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # those of even rank, from the second
_SHIFT = 10  # from here on, Stirling's series is exact to rounding


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x * x) * erfc(x) from 2 on, where 1 - erf(x) would cancel, by Laplace's continued fraction."""
    fraction = x
    for term in range(60, 0, -1):
        fraction = x + term / 2 / fraction
    return 1 / (fraction * math.sqrt(math.pi))


@decomposes("erfc")
@_in_float64
def _erfc(x: Tensor) -> Tensor:
    return torch.where(x < 2, 1 - x.erf(), (-x * x).exp() * _scaled_tail(x))


@decomposes("special_erfcx")
@_in_float64
def _erfcx(x: Tensor) -> Tensor:
    return torch.where(x < 2, (1 - x.erf()) * (x * x).exp(), _scaled_tail(x))


@decomposes("erfinv")
@_in_float64
def _erfinv(y: Tensor) -> Tensor:
    """Newton's method on log(erfc), which is nearly a parabola, so the tail takes no longer than the middle."""
    size = y.abs()
    x = (-torch.log1p(-size * size) * (math.pi / 4)).sqrt()
    for _ in range(4):
        tail = x.erfc()
        gap = torch.where(size < 0.5, torch.log1p((size - x.erf()) / (1 - size)), (tail / (1 - size)).log())
        x = x + gap * tail * (x * x).exp() * (math.sqrt(math.pi) / 2)
    return torch.where(size == 1, y * math.inf, x * y.sign())


def _stirling(x: Tensor, coefficients: list[float]) -> Tensor:
    """The sum of each coefficient over x to the power 0, 2, 4 and so on."""
    inverse_square = 1 / (x * x)
    return functools.reduce(lambda total, factor: total * inverse_square + factor, coefficients[::-1], x.new_zeros(()))


def _earlier(x: Tensor) -> Tensor:
    return x[..., None] + torch.arange(_SHIFT)


@decomposes("lgamma")
@_in_float64
def _lgamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = _stirling(far, [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]) / far
    direct = (far - 0.5) * (far.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series - _earlier(positive).log().sum(-1)
    direct = direct.masked_fill((positive == 1) | (positive == 2), 0)
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - direct
    return torch.where(x < 0, reflected, direct).masked_fill(x.isinf(), math.inf)


@decomposes("digamma")
@_in_float64
def _digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = _stirling(far, [number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)]) / (far * far)
    direct = far.log() - 0.5 / far - series - _earlier(positive).reciprocal().sum(-1)
    reflected = (direct - math.pi / (math.pi * (x - x.round())).tan()).masked_fill(x == x.round(), math.nan)
    return torch.where(x < 0, reflected, torch.where(x == 0, -1 / x, direct))
