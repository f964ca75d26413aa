"""Convolutions, and the operations that cut a tensor into windows or add those up again."""

from collections.abc import Sequence
from typing import Any

import sympy

from seqx.exporter.capture.lowerings.registry import LOWERINGS, lowers
from seqx.exporter.capture.sizes import holds, needs
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.windows import Window, framed, overlap_added


def for_each_axis(values: Any, count: int) -> tuple[Any, ...]:
    listed = tuple(values) if isinstance(values, Sequence) else (values,)
    return listed * count if len(listed) == 1 else listed


def windows_of(count: int, widths: Any, stride: Any, dilation: Any, padding: Any) -> list[Window]:
    settings = (for_each_axis(values, count) for values in (widths, stride, dilation, padding, padding))
    return [Window(*values) for values in zip(*settings, strict=True)]


def require_room(x: Node, windows: Sequence[Window]) -> None:
    """Each of the last axes must hold a window."""
    for window, size in zip(windows, x.shape[-len(windows) :], strict=True):
        needs(size + window.before + window.after > window.reach)


def _convolved(
    kind: type[ops.Convolution], x: Node, weight: Node, bias: Node | None, windows: list[Window], groups: int
) -> Node:
    _, strides, dilations, before, after = zip(*windows, strict=True)
    channels = weight.shape[0] if kind is ops.Conv else weight.shape[1] * groups
    op = kind(strides, tuple(zip(before, after, strict=True)), dilations, groups)
    result = op(build.to_rank(x, weight.rank), weight, bias or build.full(0, (channels,), x.dtype))
    for size in result.shape[2:]:
        needs(size >= 1)
    return result if x.rank == weight.rank else build.squeeze(result, 0)


@lowers("conv1d conv2d conv3d")
def _conv(
    x: Node, weight: Node, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Node:
    windows = windows_of(
        weight.rank - 2, weight.shape[2:], stride, dilation, 0 if isinstance(padding, str) else padding
    )
    if padding == "same":
        windows = [w._replace(before=w.reach // 2, after=w.reach - w.reach // 2) for w in windows]
    return _convolved(ops.Conv, x, weight, bias, windows, groups)


@lowers("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    x: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    extra: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Node:
    given = windows_of(weight.rank - 2, weight.shape[2:], stride, dilation, padding)
    windows = [
        window._replace(before=window.reach - window.before, after=window.reach - window.after + more)
        for window, more in zip(given, for_each_axis(extra, len(given)), strict=True)
    ]
    return _convolved(ops.ConvTranspose, x, weight, bias, windows, groups)


@lowers("convolution")
def _either_conv(x: Node, weight: Node, bias: Any, stride: Any, padding: Any, dilation: Any, *options: Any) -> Node:
    is_transposed, extra, groups = options
    if is_transposed:
        return _conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    return _conv(x, weight, bias, stride, padding, dilation, groups)


@lowers("unfold")
def _unfold(x: Node, dim: int, size: Any, step: Any) -> Node:
    if x.rank == 0:
        return build.expand(build.unsqueeze(x, 0), (size,))
    needs(size <= x.shape[dim])
    window = Window(size, step)
    if size == 0:
        return build.full(0, (*x.shape[:dim], window.count(x.shape[dim]), *x.shape[dim:][1:], 0), x.dtype)
    return framed(x, dim % x.rank, window, x.rank)


@lowers("im2col")
def _to_columns(x: Node, widths: Any, dilation: Any, padding: Any, stride: Any) -> Node:
    down, across = windows = windows_of(2, widths, stride, dilation, padding)
    require_room(x, windows)
    first = x.rank - 2
    frames = framed(framed(x, first, down, first), first + 2, across, first + 1)
    return build.reshape(frames, (*x.shape[:-3], product(frames.shape[-5:-2]), product(frames.shape[-2:])))


@lowers("col2im")
def _from_columns(x: Node, sizes: Any, widths: Any, dilation: Any, padding: Any, stride: Any) -> Node:
    windows, sizes = windows_of(2, widths, stride, dilation, padding), for_each_axis(sizes, 2)
    counts, widths = [w.count(size) for w, size in zip(windows, sizes, strict=True)], [w.width for w in windows]
    holds(sympy.Eq(product(counts), x.shape[-1]))
    first = x.rank - 1
    x = build.reshape(x, (*x.shape[:-2], x.shape[-2] // product(widths), *widths, *counts))
    x = build.view(x, [*range(first), first + 2, first, first + 3, first + 1])
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True), first):
        x = overlap_added(x, axis, window)
        # The last window may end short of the axis, but by less than a stride.
        x = LOWERINGS["narrow"](build.pad(x, axis, 0, window.stride - 1), axis, window.before, size)
    return x
