"""Operations on each element alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.exporter.capture.decompositions.registry import decomposes, in_floats

_EXPM1_ENDS = -24 * math.log(2)  # below this, the vectorised expm1 of PyTorch gives -1

decomposes("dropout feature_dropout alpha_dropout")(lambda x, p, train: NotImplemented if train and p else x)
decomposes("_assert_async _assert_scalar _assert_tensor_metadata")(lambda *args, **options: None)
decomposes("detach_")(lambda x: x)
decomposes("square")(lambda x: x**2)
decomposes("addcmul")(lambda x, a, b, value=1: x + a * value * b)
decomposes("addcdiv")(lambda x, a, b, value=1: x + a * value / b)
decomposes("addmm baddbmm")(lambda x, a, b, beta=1, alpha=1: (a @ b) * alpha + (x * beta if beta else 0))
decomposes("exp2")(in_floats(lambda x: 2**x))
# In float32, the logarithm of a power of the base could fall just short of a whole number.
decomposes("log2")(in_floats(lambda x: x.log() / math.log(2), torch.float64))
decomposes("log10")(in_floats(lambda x: x.log() / math.log(10), torch.float64))
decomposes("log_sigmoid")(lambda x: -F.softplus(-x, threshold=40))
decomposes("mish")(in_floats(lambda x: x * torch.tanh(F.softplus(x))))
decomposes("leaky_relu")(lambda x, slope=0.01: torch.where(x > 0, x, x * slope))
decomposes("hardtanh")(
    lambda x, low=-1, high=1: x.clamp(*(b if x.is_floating_point() else int(b) for b in (low, high)))
)
decomposes("clamp_min")(lambda x, low: x.clamp(low, None))
decomposes("clamp_max")(lambda x, high: x.clamp(None, high))
decomposes("isneginf")(lambda x: x == -math.inf)
decomposes("isposinf")(lambda x: x == math.inf)
decomposes("outer")(lambda a, b: a[:, None] * b[None, :])
decomposes("fmax")(lambda x, y: torch.where((x < y) | x.isnan(), y, x))
decomposes("fmin")(lambda x, y: torch.where((x > y) | x.isnan(), y, x))
decomposes("rrelu")(
    lambda x, low=1 / 8, high=1 / 3, training=False: NotImplemented if training else F.leaky_relu(x, (low + high) / 2)
)
decomposes("bitwise_not")(lambda x: x.logical_not() if x.dtype is torch.bool else -1 - x)


def _bitwise(logical: Callable[[Tensor, Tensor], Tensor], x: Any, y: Any) -> Any:
    """With a truth value on one side, only the other's lowest bit is in question."""
    dtype = torch.result_type(x, y)
    x, y = (part if torch.is_tensor(part) else torch.scalar_tensor(part, dtype=_type_of(part)) for part in (x, y))
    flag, number = (x, y) if x.dtype is torch.bool else (y, x)
    if flag.dtype is not torch.bool:
        return NotImplemented
    if number.dtype is torch.bool:
        return logical(x, y)
    lowest = number % 2
    return logical(flag, lowest).to(dtype) + (0 if logical is torch.logical_and else number - lowest)


def _type_of(number: Any) -> torch.dtype:
    return torch.bool if isinstance(number, bool) else torch.int64


for _name in ("and", "or", "xor"):
    decomposes(f"bitwise_{_name}")(functools.partial(_bitwise, getattr(torch, f"logical_{_name}")))


@decomposes("lerp")
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that a weight of 1 gives `end` however large `start` is."""
    gap, is_small = end - start, abs(weight) < 0.5
    if not torch.is_tensor(weight):
        return start + weight * gap if is_small else end + (weight - 1) * gap
    return torch.where(is_small, start + weight * gap, end + (weight - 1) * gap)


@decomposes("expm1")
@in_floats
def _expm1(x: Tensor) -> Tensor:
    """Near 0, exp(x) - 1 would cancel. Near -1 it rounds as PyTorch does, which `elu(x) + 1` lays bare."""
    power = x.exp()
    far = torch.where(x < _EXPM1_ENDS, -1, power - 1) if x.dtype is torch.float32 else power - 1
    return torch.where(x < -0.5, far, torch.tanh(x / 2) * (power + 1))


@decomposes("log1p")
@in_floats
def _log1p(x: Tensor) -> Tensor:
    # Dividing by the rounded (1 + x) - 1 cancels the rounding error of 1 + x.
    shifted = x + 1
    return torch.where((shifted == 1) | (x == math.inf), x, shifted.log() * (x / (shifted - 1)))


def _promoted(x: Tensor, number: Any) -> torch.dtype:
    kind = {torch.SymInt: int, torch.SymFloat: float}.get(type(number), type(number))
    return torch.result_type(x, kind())


@decomposes("clamp clip")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, op in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            x = op(x, bound if torch.is_tensor(bound) else torch.scalar_tensor(bound, dtype=_promoted(x, bound)))
    return x


@decomposes("gelu")
@in_floats
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * 0.5 * (torch.erf(x / math.sqrt(2)) + 1)


@decomposes("elu")
@in_floats
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, torch.expm1(x * input_scale) * (alpha * scale))


@decomposes("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    limit = torch.finfo(x.dtype).max
    result = torch.where(x.isnan(), 0.0 if nan is None else nan, x)
    result = torch.where(x == math.inf, limit if posinf is None else posinf, result)
    return torch.where(x == -math.inf, -limit if neginf is None else neginf, result)


@decomposes("logaddexp")
@in_floats
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    high = torch.maximum(a, b)
    return torch.where(high.isinf(), high, high + F.softplus(torch.minimum(a, b) - high))


@decomposes("signbit")
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposes("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    dtype = torch.result_type(y, x)
    return _angle(y.to(dtype), x.to(dtype))


@in_floats
def _angle(y: Tensor, x: Tensor) -> Tensor:
    """Two zeros or two infinities have an angle, although they have no ratio."""
    rise, run = y.abs(), x.to(y.dtype).abs()
    angle = torch.where(rise == run, (rise > 0).to(y.dtype), rise / run).atan()
    return torch.where(x.signbit(), math.pi - angle, angle) * (1 - 2 * y.signbit().to(y.dtype))


@decomposes("copysign")
def _copysign(x: Tensor, y: Any) -> Tensor:
    dtype = torch.result_type(x, y)
    dtype = dtype if dtype.is_floating_point else torch.float32
    y = y if torch.is_tensor(y) else torch.scalar_tensor(y, dtype=dtype)
    return x.to(dtype).abs() * (1 - 2 * y.signbit().to(dtype))


@decomposes("hypot")
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    """As a multiple of the longer side, so that no square overflows."""
    dtype = torch.result_type(x, y)
    x, y = x.double().abs(), y.double().abs()
    longer, shorter = torch.maximum(x, y), torch.minimum(x, y)
    length = torch.where(longer == 0, 0, longer * (1 + (shorter / longer).square()).sqrt())
    return length.masked_fill(x.isinf() | y.isinf(), math.inf).to(dtype)
