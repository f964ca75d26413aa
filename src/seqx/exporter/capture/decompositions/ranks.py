"""Order statistics and searches, in terms of `sort` and comparisons."""

from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import decomposes


def _at(x: Tensor, dim: int, places: Tensor, keepdim: bool) -> tuple[Tensor, ...]:
    return tuple(part if keepdim else part.squeeze(dim) for part in (x.gather(dim, places), places))


@decomposes("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _at(x, dim, x.topk(k, dim, largest=False).indices.narrow(dim, k - 1, 1), keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values. NaN sorts last, so the first one stands just after the numbers."""
    if dim is None:
        return _median(skips_nan, x.flatten(), 0)[0]
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    if skips_nan:
        rank = torch.where(numbers > 0, numbers - 1, x.shape[dim]) // 2
    else:
        rank = torch.where(numbers < x.shape[dim], numbers, (numbers - 1) // 2)
    return _at(x, dim, x.argsort(dim).gather(dim, rank), keepdim)


decomposes("median")(lambda *args, **options: _median(False, *args, **options))
decomposes("nanmedian")(lambda *args, **options: _median(True, *args, **options))


@decomposes("searchsorted")
def _searchsorted(steps: Tensor, x: Any, out_int32: bool = False, right: bool = False, **options: Any) -> Tensor:
    """By the bisection that PyTorch makes, so that the two also agree on steps that are not sorted."""
    steps = steps if options.get("sorter") is None else steps.gather(-1, options["sorter"])
    count = steps.shape[-1]
    low = torch.zeros(x.shape if torch.is_tensor(x) else (), dtype=torch.int64)
    high = low + count
    for _ in range(count.bit_length() if isinstance(count, int) else 31):
        middle = (low + high) // 2
        inside = middle.clamp(max=count - 1)
        step = steps.take(inside) if steps.dim() == 1 else steps.gather(-1, inside)
        is_past = (step > x if right or options.get("side") == "right" else step >= x) | (low == high)
        low, high = torch.where(is_past, low, middle + 1), torch.where(is_past, middle, high)
    return low.to(torch.int32 if out_int32 else torch.int64)


@decomposes("isin")
def _isin(x: Any, among: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if torch.is_tensor(x) and torch.is_tensor(among):
        found = (x[..., None] == among.flatten()).any(-1)
    else:
        found = x == among if torch.is_tensor(x) else (among == x).any()
    return ~found if invert else found
