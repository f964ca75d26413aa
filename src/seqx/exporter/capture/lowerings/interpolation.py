"""`F.interpolate`. It goes an axis at a time, and finds each place with PyTorch's arithmetic, since that may round."""

import math
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch

from seqx.exporter.capture.lowerings.registry import lowers
from seqx.exporter.capture.sizes import needs
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, floor_div, is_static, quotient, tidy, with_size
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.windows import along

_NEAREST, _NEAREST_EXACT, _LINEAR, _CUBIC = "nearest", "nearest-exact", "linear", "cubic"
_SMALL_IMAGE = 128  # its height and width together
_TAPS = {_LINEAR: 2, _CUBIC: 4}


class _Change(NamedTuple):
    """What happens to one axis."""

    axis: int
    old: Dim
    new: Dim
    scale: float | None  # where the model gives one, it sets the places even if the size was rounded

    @property
    def is_even(self) -> bool:
        """Whether the two sizes alone give the places."""
        return self.scale is None or tidy(self.old * sympy.Rational(self.scale) - self.new) == 0

    @property
    def repeats(self) -> bool:
        """Whether the nearest places take each old one equally often. A ratio that rounds down can miss one."""
        times = quotient(self.new, self.old)
        return self.is_even and isinstance(times, int) and Fraction(float(np.float32(1 / times))) * times >= 1

    @property
    def binary_ratio(self) -> Fraction | None:
        """Where a size that varies is scaled by a power of 2. PyTorch then finds its places with no rounding."""
        ratio = sympy.Rational(self.scale) if self.scale else sympy.cancel(sympy.sympify(self.new) / self.old)
        is_binary = not is_static(self.old) and ratio.is_Rational and int(ratio.p * ratio.q).bit_count() == 1
        return Fraction(ratio.p, ratio.q) if is_binary and ratio != 1 else None

    def ratio(self, corners: bool, dtype: torch.dtype) -> Node:
        old, new = (build.scalar(size - int(corners), dtype) for size in (self.old, self.new))
        if corners:
            return ops.Where.of(ops.Eq.of(new, 0), 0, ops.Div.of(old, new))
        return build.scalar(1 / self.scale, dtype) if self.scale else ops.Div.of(old, new)


def _scaled(size: Dim, scale: float) -> Dim:
    """`int(size * scale)`."""
    if is_static(size):
        return math.floor(size * scale)
    share = Fraction(scale).limit_denominator(10**4)
    # A scale that is further below its fraction makes some whole products fall short.
    if not -Fraction(1, 2**54) <= Fraction(scale) / share - 1 <= Fraction(1, 2**50):
        raise Refusal(f"scales a size that varies by {scale}, which rounds unevenly. Give `size=` in whole numbers")
    return floor_div(size * share.numerator, share.denominator)


def whole_size(size: Dim) -> Dim:
    """A size that PyTorch found through floats, as a formula in whole numbers."""
    if type(size).__name__ not in ("TruncToInt", "FloorToInt"):
        return size
    scale, rest = size.args[0].as_coeff_Mul()
    return _scaled(rest.args[0], float(scale)) if type(rest).__name__ == "ToFloat" else size


def _every(x: Node, change: _Change, first: int, step: int) -> Node:
    return build.narrow(x, change.axis, first, first + (change.new - 1) * step + 1, step)


def _nearest(x: Node, change: _Change, mode: str, sizes: list[Dim]) -> Node:
    if (share := change.binary_ratio) and share < 1 and len(sizes) == 1:
        return _every(x, change, share.denominator // 2 * (mode == _NEAREST_EXACT), share.denominator)
    index, ratio = build.cast(build.iota(change.new), torch.float32), change.ratio(False, torch.float32)
    if mode == _NEAREST and len(sizes) == 2 and not change.is_even:
        # PyTorch's kernel for small images drops the scale of an axis that keeps its size, or doubles it.
        for times in (1, 2):
            gap = tidy(change.new - times * change.old)
            if gap == 0 or not is_static(gap):
                is_small = ops.Le.of(build.scalar(sum(sizes), torch.int64), _SMALL_IMAGE)
                applies = ops.LogicalAnd.of(is_small, ops.Eq.of(build.scalar(gap, torch.int64), 0))
                ratio = ops.Where.of(applies, 1 / times, ratio)
    places = build.cast(ops.Mul.of(ops.Add.of(index, 0.5 * (mode == _NEAREST_EXACT)), ratio), torch.int64)
    return build.gather(x, ops.Minimum.of(places, change.old - 1), change.axis)


def _kernel(mode: str, distance: Node, sharpness: float) -> Node:
    """A neighbour's weight."""

    def polynomial(*factors: float) -> Node:
        return reduce(lambda total, factor: ops.Add.of(ops.Mul.of(total, distance), factor), factors)  # type: ignore[arg-type, return-value]

    if mode == _LINEAR:
        return ops.Relu.of(ops.Sub.of(1, distance))
    near, far = polynomial(sharpness + 2, -sharpness - 3, 0, 1), polynomial(*(sharpness * k for k in (1, -5, 8, -4)))
    return ops.Where.of(ops.Lt.of(distance, 1), near, ops.Where.of(ops.Lt.of(distance, 2), far, 0))


def _blended(x: Node, change: _Change, mode: str, corners: bool) -> Node:
    if mode == _LINEAR and not corners and (share := change.binary_ratio):
        return _blended_in_phases(x, change, share)
    # PyTorch's multiplication and subtraction round as one.
    ratio, index = (build.cast(v, torch.float64) for v in (change.ratio(corners, x.dtype), build.iota(change.new)))
    half = 0.0 if corners else 0.5
    source = build.cast(ops.Sub.of(ops.Mul.of(ratio, ops.Add.of(index, half)), half), x.dtype)
    if mode == _LINEAR:
        is_copy = ops.Eq.of(build.scalar(change.new - change.old, torch.int64), 0)
        source = ops.Where.of(is_copy, build.cast(index, x.dtype), ops.Relu.of(source))
    below, terms = ops.Floor.of(source), []
    for offset in range(1 - _TAPS[mode] // 2, 1 + _TAPS[mode] // 2):
        places = ops.Minimum.of(ops.Maximum.of(ops.Add.of(build.cast(below, torch.int64), offset), 0), change.old - 1)
        weights = _kernel(mode, ops.Abs.of(ops.Sub.of(ops.Sub.of(source, below), offset)), -0.75)
        terms.append(ops.Mul.of(build.gather(x, places, change.axis), along(weights, change.axis, x.rank)))
    return reduce(ops.Add.of, terms)


def _blended_in_phases(x: Node, change: _Change, ratio: Fraction) -> Node:
    """The weights repeat, so slices serve in place of look-ups. Unlike those, they can stream."""
    if ratio < 1:
        step = ratio.denominator
        return ops.Add.of(*(ops.Mul.of(_every(x, change, step // 2 - back, step), 0.5) for back in (1, 0)))
    axis, old, times = change.axis, change.old, ratio.numerator
    padded = build.concat([build.narrow(x, axis, 0, 1), x, build.narrow(x, axis, old - 1, old)], axis)
    later = along(build.constant(((torch.arange(times) + 0.5) / times).to(x.dtype)), axis + 1, x.rank + 1)
    first, second = (build.unsqueeze(build.narrow(padded, axis, start, start + old + 1), axis + 1) for start in (0, 1))
    between = ops.Add.of(ops.Mul.of(first, ops.Sub.of(1, later)), ops.Mul.of(second, later))
    between = build.reshape(between, with_size(x.shape, axis, (old + 1) * times))
    return build.narrow(between, axis, times // 2, times // 2 + change.new)


def _smoothed(x: Node, change: _Change, mode: str, corners: bool) -> Node:
    """With `antialias`, the kernel widens as the axis shrinks, and is cut off at its ends."""
    axis, ratio, taps = change.axis, change.ratio(corners, x.dtype), _TAPS[mode]
    stretch = ops.Maximum.of(ratio, 1)
    centres = build.unsqueeze(ops.Mul.of(ratio, ops.Add.of(build.cast(build.iota(change.new), x.dtype), 0.5)), 1)
    start, stop = (
        build.cast(ops.Add.of(ops.Add.of(centres, ops.Mul.of(stretch, side * taps / 2)), 0.5), torch.int64)
        for side in (-1, 1)
    )
    width = floor_div(taps * change.old * (1 + int(corners)), change.new) + taps + 1
    places = ops.Add.of(ops.Maximum.of(start, 0), build.iota(width))
    is_read = ops.Lt.of(places, ops.Minimum.of(stop, change.old))
    distance = ops.Abs.of(ops.Div.of(ops.Add.of(ops.Sub.of(build.cast(places, x.dtype), centres), 0.5), stretch))
    weights = ops.Where.of(is_read, _kernel(mode, distance, -0.5), 0)
    total = ops.Sum.over(weights, [1])
    weights = ops.Div.of(weights, ops.Where.of(ops.Eq.of(total, 0), 1, total))
    frames = build.gather(x, ops.Minimum.of(places, change.old - 1), axis)
    terms = ops.Where.of(along(is_read, axis, frames.rank), ops.Mul.of(frames, along(weights, axis, frames.rank)), 0)
    return build.squeeze(ops.Sum.over(terms, [axis + 1]), axis + 1)


def _by_onnx(x: Node, changes: list[_Change], mode: str, corners: bool) -> Node:
    moved = [change.axis for change in changes]
    order = (*(axis for axis in range(x.rank) if axis not in moved), *moved)
    op = ops.Resize(tuple(change.new for change in changes), mode == _LINEAR, corners)
    return build.undo_view(op(build.view(x, order)), order, x.rank)


def _interpolated(mode: str, antialias: bool, x: Node, sizes: Any, *options: Any) -> Node:
    """After the sizes come `align_corners` where the mode has it, and the scales, listed or one by one."""
    corners, *scales = options if mode in _TAPS else (False, *options)
    scales = [*(scales[0] if scales and isinstance(scales[0], list) else scales), *[None] * x.rank]
    changes, result = [], []
    for axis, (old, scale) in enumerate(zip(x.shape[2:], scales, strict=False), 2):
        new = whole_size(sizes[axis - 2]) if sizes else _scaled(old, scale)
        needs(new >= 1)
        result.append(new)
        change = _Change(axis, old, new, None if corners else scale)
        changes += [change] * (old != new or not change.is_even)
    is_even = all(c.is_even and is_static(c.old, c.new) if mode in _TAPS else c.repeats for c in changes)
    if changes and is_even and x.dtype is torch.float32 and mode != _CUBIC and not antialias:
        return _by_onnx(x, changes, mode, corners)
    if mode not in _TAPS:
        return reduce(partial(_nearest, mode=mode, sizes=result), changes, x)
    if not x.dtype.is_floating_point:
        raise Refusal(f"interpolates in {x.dtype}, with PyTorch's own fixed-point weights. Convert it to float32 first")
    wide = build.cast(x, torch.promote_types(x.dtype, torch.float32))
    return reduce(partial(_smoothed if antialias else _blended, mode=mode, corners=corners), changes, wide)


for _rank in (1, 2, 3):
    lowers(f"upsample_nearest{_rank}d")(partial(_interpolated, _NEAREST, False))
    lowers(f"_upsample_nearest_exact{_rank}d")(partial(_interpolated, _NEAREST_EXACT, False))
lowers("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(partial(_interpolated, _LINEAR, False))
lowers("upsample_bicubic2d")(partial(_interpolated, _CUBIC, False))
lowers("_upsample_bilinear2d_aa")(partial(_interpolated, _LINEAR, True))
lowers("_upsample_bicubic2d_aa")(partial(_interpolated, _CUBIC, True))
