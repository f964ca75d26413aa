"""Pooling of any rank, with fixed windows or adaptive ones."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import sympy
import torch

from seqx.exporter.capture.lowerings.convolutions import for_each_axis, require_room, windows_of
from seqx.exporter.capture.lowerings.interpolation import whole_size
from seqx.exporter.capture.lowerings.registry import lowers
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, at_most, floor_div, is_static, product, tidy
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.sliding import lowest
from seqx.exporter.ir.windows import Window, along, combined, framed, looked_up

_NOWHERE = 2**53  # the place of padding


def _windows(x: Node, rank: int, widths: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[Window]:
    windows = windows_of(rank, widths, stride or widths, dilation, padding)
    if ceil:  # one more window fits if it starts before the far padding does
        windows = [w._replace(after=_lesser(w.after + w.stride - 1, w.reach)) for w in windows]
    require_room(x, windows)
    return windows


def _widened(x: Node) -> Node:
    """So that a mean of half-precision values is rounded once."""
    return build.cast(x, torch.promote_types(x.dtype, torch.float32)) if x.dtype.is_floating_point else x


def _lesser(a: Dim, b: Dim) -> Dim:
    return tidy(a if at_most(a, b) else b if at_most(b, a) else sympy.Min(a, b))


def _pooled(kind: type[ops.Pool], x: Node, windows: Sequence[Window]) -> Node:
    """A window that covers its axis, or whose size varies, is a reduction."""
    reduction, fill = (ops.Amax, lowest(x.dtype)) if kind is ops.MaxPool else (ops.Mean, 0)
    first, left = x.rank - len(windows), []
    for axis, window in enumerate(windows, first):
        if not is_static(*window) or window._replace(stride=1) == Window(x.shape[axis]):
            x = build.squeeze(reduction.over(framed(x, axis, window, axis + 1, fill), [axis + 1]), axis + 1)
            window = Window()
        left.append(window)
    return build.squeeze(kind.over(build.to_rank(x, len(left) + 2), left), *range(2 - first))


def _average(
    rank: int,
    x: Node,
    widths: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    pads_count: bool = True,
    divisor: int | None = None,
) -> Node:
    x, windows = _widened(x), _windows(x, rank, widths, stride, padding, 1, ceil)
    area = product(window.width for window in windows)
    counted = [_counted(x, axis, window, pads_count) for axis, window in enumerate(windows, x.rank - rank)]
    counts = [count or build.scalar(w.width, x.dtype) for count, w in zip(counted, windows, strict=True)]
    divisors = build.scalar(divisor, x.dtype) if divisor else reduce(ops.Mul.of, counts)
    if not x.dtype.is_floating_point:
        total = combined(x, windows, ops.Add)
        return ops.FloorDivide.of(ops.Sub.of(total, ops.Fmod.of(total, divisors)), divisors)  # toward zero
    means = _pooled(ops.AveragePool, x, windows)
    return ops.Mul.of(means, ops.Div.of(area, divisors)) if divisor or any(counted) else means


def _counted(x: Node, axis: int, window: Window, pads_count: bool) -> Node | None:
    """How many of its places each window divides by, unless it is all. Those that `ceil_mode` adds never count."""
    size = x.shape[axis]
    if pads_count:
        size, window = size + 2 * window.before, window._replace(before=0, after=tidy(window.after - window.before))
    if window.before == window.after == 0:
        return None
    rows = 1 if is_static(size) or axis == 0 else x.shape[0]  # in a stream, each row has come its own way
    counts = ops.Sum.over(framed(build.full(1, (rows, size), x.dtype), 1, window, 2), [2])
    return build.view(counts, [1 if other == axis else 0 if other == 0 else None for other in range(x.rank)])


def _largest(
    rank: int, x: Node, widths: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> list[Node]:
    windows = _windows(x, rank, widths, stride, padding, dilation, ceil)

    def frames(values: Node, fill: Any) -> Node:
        for axis, window in enumerate(windows, x.rank - rank):
            values = framed(values, axis, window, values.rank, fill)
        return values

    largest = _pooled(ops.MaxPool, x, windows)
    return [largest, _places(largest, x, rank, frames)]


def _places(largest: Node, x: Node, rank: int, frames: Callable[[Node, Any], Node]) -> Node:
    """Where each maximum is, counted through the pooled axes: the first one of its window, but the last NaN."""
    places = build.full(0, (1,) * x.rank, torch.int64)
    for axis in range(x.rank - rank, x.rank):
        steps = ops.Mul.of(build.iota(x.shape[axis]), product(x.shape[axis + 1 :]))
        places = ops.Add.of(places, along(steps, axis, x.rank))
    if not is_static(*places.shape):  # as in `_counted`
        places = build.expand(places, (x.shape[0], *places.shape[1:]))
    values, places, within = frames(x, lowest(x.dtype)), frames(places, _NOWHERE), range(x.rank, x.rank + rank)
    found = ops.Amin.over(ops.Where.of(ops.Eq.of(values, along(largest, 0, values.rank)), places, _NOWHERE), within)
    if x.dtype.is_floating_point:
        last_nan = ops.Amax.over(ops.Where.of(ops.IsNaN.of(values), places, -1), within)
        found = ops.Where.of(ops.Lt.of(last_nan, 0), found, last_nan)
    return build.squeeze(found, *within)


def _even_window(size: Dim, count: Dim) -> Window | None:
    """The adaptive windows of an axis, if they are all alike."""
    if count == size:
        return Window()
    if count == 1:
        return Window(size)
    return Window(size // count, size // count) if is_static(size, count) and count and size % count == 0 else None


def _spans(size: Dim, count: Dim) -> tuple[Node, Node]:
    """The places [count, width] of any adaptive windows, where a short one repeats its last. And which are its own."""
    index = build.unsqueeze(build.iota(count), 1)
    start = ops.FloorDivide.of(ops.Mul.of(index, size), count)
    last = ops.FloorDivide.of(ops.Add.of(ops.Mul.of(index, size), size - 1), count)
    places = ops.Add.of(start, build.iota(floor_div(size, count or 1) + 2))
    return ops.Minimum.of(places, last), ops.Le.of(places, last)


def _adaptive(kind: type[ops.Pool], x: Node, counts: Sequence[Dim]) -> Node:
    first = x.rank - len(counts)
    windows = [_even_window(size, count) for size, count in zip(x.shape[first:], counts, strict=True)]
    x = _pooled(kind, x, [window or Window() for window in windows])
    for axis, (count, window) in enumerate(zip(counts, windows, strict=True), first):
        if window is None:
            places, is_own = _spans(x.shape[axis], count)
            frames, is_own = build.gather(x, places, axis), along(is_own, axis, x.rank + 1)
            if kind is ops.MaxPool:
                x = ops.Amax.over(frames, [axis + 1])
            else:
                total = ops.Sum.over(ops.Where.of(is_own, frames, 0), [axis + 1])
                x = ops.Div.of(total, ops.Sum.over(build.cast(is_own, x.dtype), [axis + 1]))
            x = build.squeeze(x, axis + 1)
    return x


def _adaptive_average(rank: int, x: Node, counts: Any) -> Node:
    return _adaptive(ops.AveragePool, _widened(x), list(map(whole_size, for_each_axis(counts, rank))))


def _adaptive_largest(rank: int, x: Node, counts: Any) -> list[Node]:
    counts = for_each_axis(counts, rank)

    def frames(values: Node, fill: Any) -> Node:
        for axis, count in enumerate(counts, x.rank - rank):
            if window := _even_window(x.shape[axis], count):
                values = framed(values, axis, window, values.rank)
            else:
                values = looked_up(values, axis, _spans(x.shape[axis], count)[0], values.rank)
        return values

    largest = _adaptive(ops.MaxPool, x, counts)
    return [largest, _places(largest, x, rank, frames)]


for _rank in (1, 2, 3):
    lowers(f"avg_pool{_rank}d")(partial(_average, _rank))
    lowers(f"max_pool{_rank}d")(lambda *args, rank=_rank: _largest(rank, *args)[0])
    lowers(f"max_pool{_rank}d_with_indices")(partial(_largest, _rank))
    lowers(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_average, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_largest, _rank))
