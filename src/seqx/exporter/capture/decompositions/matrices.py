"""Linear systems of a small fixed size, which ONNX has no ops for. Each row or column is one step, in float64."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import current_tracer, decomposes, in_floats

_LARGEST = 128


def _if_small(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """On weights alone, PyTorch's own result is stored instead."""

    @functools.wraps(function)
    def limited(a: Tensor, *args: Any, **options: Any) -> Any:
        is_small = isinstance(a.shape[-1], int) and 0 < a.shape[-1] <= _LARGEST
        tracer = current_tracer()
        with tracer.building("solve"):
            is_known = tracer.is_constant((a, args))
        return in_floats(function, torch.float64)(a, *args, **options) if is_small and not is_known else NotImplemented

    return limited


def _side_by_side(a: Tensor, b: Tensor) -> Tensor:
    leading = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return torch.cat([part.to(a.dtype).expand(*leading, *part.shape[-2:]) for part in (a, b)], -1)


@decomposes("linalg_solve_triangular")
@_if_small
def _solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return _solve_triangular(a.mT, b.mT, not upper, True, unitriangular).mT
    if upper:
        return _solve_triangular(a.flip(-1, -2), b.flip(-2), False, True, unitriangular).flip(-2)
    rest, rows = b.to(a.dtype), []
    for at in range(a.shape[-1]):
        rows.append(
            rest[..., :1, :] / (torch.ones_like(a[..., :1, :1]) if unitriangular else a[..., at, at, None, None])
        )
        rest = rest[..., 1:, :] - a[..., at + 1 :, at, None] * rows[-1]
    return torch.cat(rows, -2)


@decomposes("linalg_solve")
@_if_small
def _solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    """Gauss-Jordan elimination. Each column's pivot is its largest element among the rows that were not one yet."""
    if not left:
        return _solve(a.mT, b.mT).mT
    if b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1]):
        return _solve(a, b[..., None])[..., 0]
    rest, places, pivots = _side_by_side(a, b), torch.arange(a.shape[-1])[:, None], []
    is_used = torch.zeros((), dtype=torch.bool)
    for _ in range(a.shape[-1]):
        column, rest = rest[..., :1], rest[..., 1:]
        pivots.append(column.abs().masked_fill(is_used, -1).argmax(-2, keepdim=True))
        row, is_pivot = rest.take_along_dim(pivots[-1], -2) / column.gather(-2, pivots[-1]), places == pivots[-1]
        rest, is_used = torch.where(is_pivot, row, rest - column * row), is_used | is_pivot
    return rest.take_along_dim(torch.cat(pivots, -2), -2)


decomposes("linalg_inv inverse")(lambda a: _solve(a, torch.eye(a.shape[-1], dtype=a.dtype).expand(a.shape)))


@decomposes("linalg_cholesky cholesky")
@_if_small
def _cholesky(a: Tensor, upper: bool = False) -> Tensor:
    if upper:
        return _cholesky(a.mT).mT
    columns = []
    for at in range(a.shape[-1]):
        column = a[..., :1] / a[..., :1, :1].sqrt()
        columns.append(torch.constant_pad_nd(column, (0, 0, at, 0)))
        a = a[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
    return torch.cat(columns, -1)


@decomposes("cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    halfway = torch.linalg.solve_triangular(lower, b, upper=False)
    return torch.linalg.solve_triangular(lower.mT, halfway, upper=True)
