"""Reductions and normalisations."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import decomposes, in_floats


def _any_or_all(wanted: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """`any` looks for a true value, and `all` for a false one."""
    found = x.bool() if wanted else x.logical_not()
    found = found.clone() if dim == [] else found.sum(dim, keepdim) > 0
    return (found if wanted else ~found).to(torch.uint8 if x.dtype is torch.uint8 else torch.bool)


decomposes("any")(functools.partial(_any_or_all, True))
decomposes("all")(functools.partial(_any_or_all, False))


def _extreme(name: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if torch.is_tensor(dim):
        return getattr(torch, f"{name}imum")(x, dim)
    if dim is None:
        return getattr(x, f"a{name}")()
    if not x.dim():
        return x.clone(), x.new_zeros((), dtype=torch.int64)
    ordered = x.int() if x.dtype is torch.bool else x
    return getattr(x, f"a{name}")(dim, keepdim), getattr(ordered, f"arg{name}")(dim, keepdim)


decomposes("max")(lambda *args, **options: _extreme("max", *args, **options))
decomposes("min")(lambda *args, **options: _extreme("min", *args, **options))


@decomposes("rms_norm")
@in_floats
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    mean_square = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    normed = x * torch.rsqrt(mean_square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return normed if weight is None else normed * weight


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@decomposes("batch_norm")
@in_floats
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: Any, eps: float, *rest: Any
) -> Any:
    if training:
        return NotImplemented
    return _per_channel(_per_channel(_per_channel(x, None, -mean), torch.rsqrt(var + eps), None), weight, bias)


@decomposes("group_norm")
@in_floats
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    grouped = x.unflatten(1, (groups, -1))
    axes = list(range(2, grouped.dim()))
    centred = grouped - grouped.mean(axes, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps)
    return _per_channel(normed.flatten(1, 2), weight, bias)


@decomposes("linalg_vector_norm norm")
def _norm(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _vector_norm(x.to(dtype or x.dtype), 2 if order is None else order, dim or [], keepdim)


@in_floats
def _vector_norm(x: Tensor, order: float, dim: list[int], keepdim: bool) -> Tensor:
    if math.isinf(order):
        return (x.abs().amax if order > 0 else x.abs().amin)(dim, keepdim)
    if order == 0:
        return (x != 0).sum(dim, keepdim).to(x.dtype)
    return (x * x if order == 2 else x.abs() ** order).sum(dim, keepdim) ** (1 / order)


def _var(x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dim = dim or list(range(x.dim()))
    count = math.prod(x.shape[axis] for axis in dim)
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    return squares / torch.scalar_tensor(count - (unbiased if correction is None else correction), dtype=x.dtype).relu()


decomposes("var")(in_floats(_var))
decomposes("std")(in_floats(lambda *args, **options: _var(*args, **options).sqrt()))


@decomposes("logsumexp")
@in_floats
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    if any(isinstance(x.shape[axis], int) and x.shape[axis] == 0 for axis in dim):
        return x.sum(dim, keepdim).log()
    peak = x.amax(dim, keepdim=True)
    peak = torch.where(peak.isinf(), 0.0, peak)
    total = (x - peak).exp().sum(dim, keepdim=True).log() + peak
    return total if keepdim else total.squeeze(dim)


decomposes("bilinear")(
    lambda a, b, weight, bias=None: torch.einsum("...i,oij,...j->...o", a, weight, b) + (0 if bias is None else bias)
)


@decomposes("cdist")
def _cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Any:
    """PyTorch turns to a product above 25 rows. That changes only the rounding, so it must not limit the length."""
    fixed = [size for size in (a.shape[-2], b.shape[-2]) if isinstance(size, int)]
    if p != 2 or compute_mode or len(fixed) != 1:
        return NotImplemented
    if fixed[0] <= 25:
        return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], 2, -1)
    return (a.square().sum(-1, keepdim=True) - 2 * a @ b.mT + b.square().sum(-1).unsqueeze(-2)).clamp_min(0).sqrt()


decomposes("_cdist_forward")(
    lambda a, b, order, mode: torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], order, -1)
)
