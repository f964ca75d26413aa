"""Operations that move, repeat or pick elements."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.counts import repeated_places
from seqx.exporter.capture.decompositions.registry import decomposes


def offsets(rows: Any, columns: Any) -> Tensor:
    return torch.arange(columns)[None, :] - torch.arange(rows)[:, None]


decomposes("triu")(lambda x, diagonal=0: torch.where(offsets(*x.shape[-2:]) >= diagonal, x, x.new_zeros(())))
decomposes("tril")(lambda x, diagonal=0: torch.where(offsets(*x.shape[-2:]) <= diagonal, x, x.new_zeros(())))


@decomposes("eye")
def _eye(rows: Any, columns: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    return (offsets(rows, rows if columns is None else columns) == 0).to(dtype or torch.float32)


@decomposes("roll")
def _roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        shift = shift % x.shape[dim] if isinstance(x.shape[dim], int) else shift
        x = torch.cat(torch.tensor_split(x, [-shift], dim)[::-1], dim)
    return x


def _shifted(sign: int, x: Tensor, dim: Any = None) -> Tensor:
    for axis in range(x.dim()) if dim is None else dim:
        size = x.shape[axis]
        if isinstance(size, int):
            x = x.roll(sign * (size // 2), axis)
        else:  # by a look-up, since one of two pieces would be empty at length 1
            x = x.index_select(axis, (torch.arange(size) - sign * (size // 2)) % size)
    return x


decomposes("fft_fftshift")(partial(_shifted, 1))
decomposes("fft_ifftshift")(partial(_shifted, -1))


@decomposes("diff")
def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if n == 0:
        return x.clone()
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    subtract = torch.logical_xor if x.dtype is torch.bool else torch.sub
    for _ in range(n):
        x = subtract(x.narrow(dim, 1, x.shape[dim] - 1), x.narrow(dim, 0, x.shape[dim] - 1))
    return x


@decomposes("repeat_interleave")
def _repeat_interleave(x: Tensor, repeats: Any = None, dim: int | None = None, **options: Any) -> Any:
    if repeats is None:
        return repeated_places(x, options.get("output_size")).to(x.dtype)
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    if torch.is_tensor(repeats):
        return x.index_select(dim, repeated_places(repeats.expand(x.shape[dim]), options.get("output_size")))
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]).flatten(dim, dim + 1)
