"""Convolutions and pooling. Windows are views, so a convolution is a few products, each added to the one before."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.lowerings.registry import lowers
from seqx.runtime.programs.tensors import Tensor, Unsupported

_MOST_TERMS = 32  # beyond that, the windows are copied for one product
_MOST_PHASES = 32


@dataclass(frozen=True)
class _Window:
    """Along one axis. What it reads outside the axis is padding."""

    start: int
    count: int
    width: int
    stride: int = 1
    dilation: int = 1

    @property
    def end(self) -> int:
        return self.start + (self.count - 1) * self.stride + (self.width - 1) * self.dilation + 1

    def live_taps(self, size: int) -> range:
        """Those from the first to the last that can read more than padding."""
        first = -((self.start + (self.count - 1) * self.stride) // self.dilation)
        return range(max(first, 0), min((size - 1 - self.start) // self.dilation + 1, self.width))


def _axes(node: Node, widths: Sequence[int]) -> list[tuple[int, int, int, int, int]]:
    """Each one's width, stride, dilation, and padding before and after."""
    settings, rank = node.attributes, len(widths)
    if settings.get("auto_pad", "NOTSET") != "NOTSET" or settings.get("ceil_mode") or "output_shape" in settings:
        raise Unsupported("its padding is implied")
    strides, dilations = (settings.get(key, [1] * rank) for key in ("strides", "dilations"))
    pads = settings.get("pads", [0] * 2 * rank)
    if min(*widths, *strides, *dilations) < 1:
        raise Unsupported("it has an empty window")
    return list(zip(widths, strides, dilations, pads[:rank], pads[rank:], strict=True))


def _sliding(sizes: Sequence[int], axes: Sequence[tuple[int, ...]]) -> list[_Window]:
    return [
        _Window(-before, (size + before + after - (width - 1) * dilation - 1) // stride + 1, width, stride, dilation)
        for size, (width, stride, dilation, before, after) in zip(sizes, axes, strict=True)
    ]


def _framed(b: Builder, x: Tensor, windows: Sequence[_Window], fill: float = 0.0) -> Tensor:
    """[rows, channels, *counts, *widths]"""
    if min(window.count for window in windows) < 1:
        raise Unsupported("it has no windows")
    for axis, window in enumerate(windows, 2):
        before, length = max(-window.start, 0), window.end - window.start
        x = t.narrow(x, axis, max(window.start, 0), max(window.end, 0))
        if x.shape[axis] < length:
            sizes = min(before, length), max(length - before - x.shape[axis], 0)
            sides = [t.broadcast(t.constant(fill, t.FLOAT), (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in sizes]
            x = b.concat([sides[0], x, sides[1]], axis)
    for axis, window in enumerate(windows, 2):
        x = t.windows(x, axis, window.width, window.stride, window.dilation)
    return x


def _correlate(b: Builder, x: Tensor, weight: np.ndarray, bias: np.ndarray, windows: Sequence[_Window]) -> Tensor:
    """For weights [groups, outputs, inputs, *widths]. Taps that only meet padding are left out."""
    (groups, outputs, inputs), rank = weight.shape[:3], len(windows)
    counts, live = [w.count for w in windows], [w.live_taps(size) for w, size in zip(windows, x.shape[2:], strict=True)]
    if not np.isfinite(weight).all() or x.shape[1] != groups * inputs:
        raise Unsupported("its weights are not finite, or do not fit")
    shape = (x.shape[0], groups * outputs, *counts)
    if not all(live):
        return b.copy(t.broadcast(t.constant(bias.reshape(-1, *[1] * rank)), shape))
    weight = weight[(slice(None),) * 3 + tuple(slice(taps.start, taps.stop) for taps in live)]
    kept = zip(windows, live, strict=True)
    frames = _framed(b, x, [replace(w, start=w.start + taps.start * w.dilation, width=len(taps)) for w, taps in kept])
    frames = b.reshape(frames, (x.shape[0], groups, inputs, *frames.shape[2:]))
    # The axes that are summed go last, as they lie in memory, so that neighbours among them can be one depth.
    summed = sorted(range(rank + 1), key=lambda place: -abs(frames.strides[2 + rank + place if place else 2]))
    frames = t.transpose(frames, [0, 1, *range(3, 3 + rank), *(2 + rank + place if place else 2 for place in summed)])
    weight = weight.transpose(0, *(2 + place for place in summed), 1)
    y = t.constant(bias.reshape(groups, *[1] * rank, outputs))
    if inputs == outputs == 1 and weight[0].size <= _MOST_TERMS:
        y = _weighted_sum(b, frames, weight, y)
    else:
        y = _sum_of_products(b, frames, weight, y)
    return b.reshape(t.transpose(y, [0, 1, -1, *range(2, 2 + rank)]), shape)


def _weighted_sum(b: Builder, frames: Tensor, weight: np.ndarray, total: Tensor) -> Tensor:
    """A depthwise convolution. `total` is its bias."""
    shape = total.shape
    for tap in np.ndindex(weight.shape[1:-1]):
        values = frames
        for index in reversed(tap):
            values = t.select(values, -1, index)
        total = b.map(Op.FMA, t.unsqueeze(values, -1), t.constant(weight[(slice(None), *tap)].reshape(shape)), total)
    return total


def _sum_of_products(b: Builder, frames: Tensor, weight: np.ndarray, total: Tensor) -> Tensor:
    """From frames [rows, groups, *counts, *summed] and weights [groups, *summed, outputs]."""
    first = frames.rank - weight.ndim + 2
    depths, _ = t.merged(frames.shape[first:], frames.strides[first:])
    depths = depths if depths and math.prod(depths) // max(depths) <= _MOST_TERMS else [math.prod(depths)]
    frames, longest = b.reshape(frames, (*frames.shape[:first], *depths)), depths.index(max(depths))
    order = [*range(first), *(first + place for place in range(len(depths)) if place != longest), first + longest]
    frames, groups = t.transpose(frames, order), len(weight)
    weight = np.moveaxis(weight.reshape(groups, *depths, -1), 1 + longest, -2)
    for term in np.ndindex(weight.shape[1:-2]):
        rows = frames
        for index in term:
            rows = t.select(rows, first, index)
        matrix = weight[(slice(None), *term)].reshape(groups, *[1] * (first - 3), *weight.shape[-2:])
        total = b.matmul(rows, t.constant(matrix), total)
    return total


def _bias(bias: Tensor | None, count: int) -> np.ndarray:
    return t.known(bias) if bias else np.zeros(count, t.FLOAT)


@lowers("Conv")
def conv(b: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    grouped = t.known(weight).reshape(node.attributes.get("group", 1), -1, *weight.shape[1:])
    windows = _sliding(x.shape[2:], _axes(node, weight.shape[2:]))
    return _correlate(b, x, grouped, _bias(bias, weight.shape[0]), windows)


def convolve_steps(b: Builder, node: Node, x: Tensor, weight: np.ndarray, bias: Tensor) -> Tensor:
    """DenseConv, for weights [panels, taps, depth, 16]."""
    columns, taps, stride, dilation = (node.attributes[key] for key in ("columns", "taps", "stride", "dilation"))
    matrix = weight.transpose(0, 3, 2, 1).reshape(-1, x.shape[-1], taps)[:columns]
    if taps == stride == 1:
        return b.matmul(x, t.constant(matrix[..., 0].T), t.narrow(bias, 0, 0, columns))
    if x.rank != 3 or min(stride, dilation) < 1:
        raise Unsupported("it has other axes than rows, steps and channels")
    windows = _sliding(x.shape[1:2], [(taps, stride, dilation, 0, 0)])
    return t.swap_last(_correlate(b, t.swap_last(x), matrix[None], t.known(bias)[:columns], windows))


@lowers("DenseConv", fused=True)
def dense_conv(b: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return convolve_steps(b, node, x, t.known(weight), bias)


@lowers("DepthwiseConv", fused=True)
def depthwise_conv(b: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    taps, stride, dilation = (node.attributes[key] for key in ("taps", "stride", "dilation"))
    if x.rank != 3 or min(stride, dilation) < 1:
        raise Unsupported("it has other axes than rows, steps and channels")
    windows, grouped = _sliding(x.shape[1:2], [(taps, stride, dilation, 0, 0)]), t.known(weight).T[:, None, None]
    return t.swap_last(_correlate(b, t.swap_last(x), grouped, t.known(bias), windows))


@lowers("ConvTranspose")
def conv_transpose(b: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Every stride-th place of the result is a plain convolution, by some of the taps."""
    groups, axes = node.attributes.get("group", 1), _axes(node, weight.shape[2:])
    grouped = t.known(weight).reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    extras, strides = node.attributes.get("output_padding", [0] * len(axes)), [axis[1] for axis in axes]
    sizes = [
        (size - 1) * stride + (width - 1) * dilation + 1 - before - after + extra
        for size, (width, stride, dilation, before, after), extra in zip(x.shape[2:], axes, extras, strict=True)
    ]
    if math.prod(strides) > _MOST_PHASES or min(sizes) < 1:
        raise Unsupported("its strides are too long, or it gives nothing")
    channels, result = groups * weight.shape[1], None
    for phase in itertools.product(*(range(min(pair)) for pair in zip(strides, sizes, strict=True))):
        chosen, windows = grouped, []
        for place, (offset, size, (width, stride, dilation, before, _)) in enumerate(
            zip(phase, sizes, axes, strict=True)
        ):
            taps = [tap for tap in reversed(range(width)) if (offset + before - tap * dilation) % stride == 0]
            start = (offset + before - taps[0] * dilation) // stride if taps else 0
            count = len(range(offset, size, stride))
            windows.append(_Window(start, count, len(taps), 1, dilation // math.gcd(stride, dilation)))
            chosen = chosen.take(np.array(taps, int), 3 + place)
        part = _correlate(b, x, chosen, _bias(bias, channels), windows)
        order = sorted(range(x.rank), key=lambda axis: (t.per_row(part.shape)[axis] > 1, -part.strides[axis]))
        target = result = result or t.empty((x.shape[0], channels, *sizes), order=order)
        for axis, (offset, stride) in enumerate(zip(phase, strides, strict=True), 2):
            target = t.narrow(target, axis, offset, None, stride)
        b.assign(target, part)
    assert result is not None
    return result


@lowers("AveragePool", "MaxPool")
def pool(b: Builder, node: Node, x: Tensor) -> Tensor:
    widths, is_mean = node.attributes["kernel_shape"], node.op_type == "AveragePool"
    if x.dtype != t.FLOAT or (is_mean and not node.attributes.get("count_include_pad")):
        raise Unsupported("it is not of floats, or leaves its padding out")
    frames = _framed(b, x, _sliding(x.shape[2:], _axes(node, widths)), 0.0 if is_mean else -math.inf)
    for _ in widths:
        frames = t.select((b.sum if is_mean else b.max)(frames, [-1]), -1, 0)
    return b.map(Op.DIV, frames, float(math.prod(widths))) if is_mean else frames
