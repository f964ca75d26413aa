"""Operations that only move values: views, slices, joins and padding."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from seqx.exporter.capture.lowerings.registry import lowers
from seqx.exporter.capture.sizes import depends_on_values, fits, holds
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, at_most, common_shape, floor_div, is_static, product, quotient, tidy, with_size
from seqx.exporter.ir.node import Node


@lowers("view reshape _unsafe_view")
def _reshape(x: Node, shape: Sequence[Dim]) -> Node:
    if isinstance(shape, torch.dtype):
        raise Refusal("reinterprets a tensor's bits, which ONNX cannot do")
    total, known = product(x.shape), product(size for size in shape if size != -1)
    missing = (quotient(total, known) or floor_div(total, known)) if -1 in shape and known != 0 else 0
    shape = tuple(missing if size == -1 else size for size in shape)
    holds(sympy.Eq(product(shape), total))
    return build.reshape(x, shape)


@lowers("flatten")
def flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    first, last = start_dim % max(x.rank, 1), end_dim % max(x.rank, 1) + 1
    return build.reshape(x, (*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


@lowers("expand broadcast_to")
def _expand(x: Node, shape: Sequence[Dim], implicit: bool = False) -> Node:
    x = build.to_rank(x, len(shape))
    wanted = tuple(have if size == -1 else size for size, have in zip(shape, x.shape, strict=True))
    return build.expand(x, common_shape(wanted, x.shape))


@lowers("broadcast_in_dim")
def _broadcast_in_dim(x: Node, shape: Sequence[Dim], kept: Sequence[int]) -> Node:
    return build.expand(build.undo_view(x, tuple(kept), len(shape)), tuple(shape))


@lowers("transpose")
def _transpose(x: Node, first: int, second: int) -> Node:
    axes = list(range(x.rank))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return build.view(x, axes)


def axis_list(x: Node, dim: Any) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in listed] if x.rank else []


lowers("unflatten")(lambda x, dim, sizes: _reshape(x, (*x.shape[: dim % x.rank], *sizes, *x.shape[dim % x.rank + 1 :])))
lowers("view_as reshape_as")(lambda x, other: _reshape(x, other.shape))
lowers("expand_as")(lambda x, other: _expand(x, other.shape))
lowers("t")(lambda x: build.view(x, range(x.rank)[::-1]))
lowers("permute")(lambda x, dims: build.view(x, axis_list(x, dims)))
lowers("unsqueeze")(lambda x, dim: build.unsqueeze(x, dim % (x.rank + 1)))
lowers("flip")(lambda x, dims: reduce(lambda y, axis: ops.Flip(axis)(y), axis_list(x, dims) if dims else [], x))


@lowers("squeeze")
def _squeeze(x: Node, dim: Any = None) -> Node:
    axes = [] if isinstance(dim, list | tuple) and not dim else axis_list(x, dim)
    return build.squeeze(x, *(axis for axis in axes if x.shape[axis] == 1))


def _clamp(index: Dim, size: Dim) -> Dim:
    if is_static(index) and index >= 2**62:
        return size
    if index != 0 and depends_on_values(index, size):
        return tidy(Min(index, size) if holds(index >= 0) else Max(index + size, 0))
    if holds(index >= 0):
        return index if index == 0 or fits(index, size) else size
    return tidy(index + size) if fits(-index, size) else 0


@lowers("slice")
def _slice(x: Node, dim: int = 0, start: Dim = None, end: Dim = None, step: int = 1) -> Node:
    size = x.shape[dim]
    in_order = end is None or (at_most(0, start or 0) and at_most(start or 0, end))
    start, end = _clamp(start or 0, size), size if end is None else _clamp(end, size)
    if depends_on_values(start, end):
        end = end if in_order else Max(start, end)
    elif not holds(start <= end):
        end = start
    return build.narrow(x, dim % x.rank, start, end, step)


@lowers("narrow")
def _narrow(x: Node, dim: int, start: Dim, length: Dim) -> Node:
    if isinstance(start, Node):
        first = ops.Where.of(ops.Lt.of(start, 0), ops.Add.of(start, x.shape[dim]), start)
        return build.gather(x, ops.Add.of(build.iota(length), build.cast(first, torch.int64)), dim % x.rank)
    start = start if holds(start >= 0) else start + x.shape[dim]
    holds(start >= 0)
    holds(start + length <= x.shape[dim])
    return build.narrow(x, dim % x.rank, start, start + length)


@lowers("select")
def _select(x: Node, dim: int, index: Dim) -> Node:
    if depends_on_values(index, x.shape[dim]):  # a look-up fails where PyTorch does
        return build.gather(x, build.scalar(index, torch.int64), dim % x.rank)
    return build.squeeze(_narrow(x, dim, index, 1), dim % x.rank)


@lowers("diagonal")
def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    pair = [dim1 % x.rank, dim2 % x.rank]
    rows, columns = (x.shape[axis] for axis in pair)
    row, column = max(-offset, 0), max(offset, 0)
    count = tidy(Max(Min(rows - row, columns - column), 0))
    flat = flatten(build.view(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair]), -2)
    first, step = row * columns + column, columns + 1
    if is_static(rows, columns) and count:
        return build.narrow(flat, flat.rank - 1, first, first + (count - 1) * step + 1, step)
    return build.gather(flat, ops.Add.of(ops.Mul.of(build.iota(count), step), first), flat.rank - 1)


@lowers("as_strided")
def _as_strided(x: Node, shape: Sequence[Dim], strides: Sequence[Dim], storage_offset: Dim = None) -> Node:
    places = build.scalar(storage_offset or 0, torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        places = ops.Add.of(build.unsqueeze(places, places.rank), ops.Mul.of(build.iota(size), stride))
    return build.gather(flatten(x), places, 0)


def _fixed(size: Dim) -> int:
    if not is_static(size):
        raise Refusal(f"cuts an axis of size {size} into a varying number of pieces. Loop over single steps")
    return size


@lowers("split_with_sizes split unsafe_split")
def _split(x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    if not isinstance(sizes, list | tuple):
        total = _fixed(x.shape[dim])
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if depends_on_values(total := sum(sizes)):  # so that the parts, joined again, have the size of the whole
        adds_up = ops.Eq.of(build.scalar(total, torch.int64), x.shape[dim])
        x = ops.Checked("the sizes of a split must add up to the size of its tensor")(x, adds_up)
        starts = [sum(sizes[:place]) for place in range(len(sizes))]
        return [build.narrow(x, dim % x.rank, *ends) for ends in pairwise([*starts, x.shape[dim]])]
    holds(sympy.Eq(total, x.shape[dim]))
    return [_narrow(x, dim, sum(sizes[:place]), size) for place, size in enumerate(sizes)]


@lowers("tensor_split")
def _tensor_split(x: Node, cuts: Any, dim: int = 0) -> list[Node]:
    if isinstance(cuts, int):
        size, longer = divmod(_fixed(x.shape[dim]), cuts)
        return _split(x, [size + (place < longer) for place in range(cuts)], dim)
    return [_slice(x, dim, start, end) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


lowers("chunk unsafe_chunk")(lambda x, chunks, dim=0: _split(x, math.ceil(_fixed(x.shape[dim]) / chunks), dim))
lowers("unbind")(lambda x, dim=0: [build.select(x, dim % x.rank, index) for index in range(_fixed(x.shape[dim]))])


@lowers("cat", 0)
def _cat(parts: list[Node], dim: int = 0) -> Node:
    parts = [part for part in parts if part.shape != (0,)] or parts
    return build.concat(parts, dim % parts[0].rank)


lowers("stack", 0)(lambda parts, dim=0: _cat([build.unsqueeze(x, dim % (x.rank + 1)) for x in parts], dim))


@lowers("constant_pad_nd")
def _pad(x: Node, pads: Sequence[Dim], value: Any = 0) -> Node:
    for place in range(len(pads) // 2):
        axis, sides = x.rank - 1 - place, pads[2 * place : 2 * place + 2]
        before, after = (side if holds(side >= 0) else 0 for side in sides)
        x = build.pad(x, axis, before, after, value)
        x = _narrow(x, axis, before - sides[0], x.shape[axis] - before - after + sum(sides))
    return x


@lowers("repeat")
def _repeat(x: Node, repeats: Sequence[Dim]) -> Node:
    x = build.to_rank(x, len(repeats))
    for axis, count in enumerate(repeats):
        spread = build.unsqueeze(x, axis)
        spread = build.expand(spread, with_size(spread.shape, axis, count))
        x = build.reshape(spread, with_size(x.shape, axis, count * x.shape[axis]))
    return x
