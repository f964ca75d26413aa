"""Convolutions and pooling. They take [rows, channels, ...], and slide a window along each further axis."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, at_most, product
from seqx.exporter.ir.flow import LOOKS_AHEAD, Chunk, Streamed, covers_chunk
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Sources, Type
from seqx.exporter.ir.ops.families import AsIs, Computing
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget, shape_source
from seqx.exporter.ir.windows import Window, combined


class Sliding(Computing):
    strides: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]  # before and after each spatial axis
    dilations: tuple[int, ...]

    def widths_of(self, args: Sequence[Node]) -> Sequence[Dim]:
        return args[1].shape[2:]

    def fill(self, dtype: torch.dtype) -> Any:
        """What it pads with."""
        return 0

    def windows(self, args: Sequence[Node]) -> list[Window]:
        axes = zip(self.widths_of(args), self.strides, self.dilations, self.pads, strict=True)
        return [Window(width, stride, dilation, *sides) for width, stride, dilation, sides in axes]

    def window(self, node: Node, axis: int) -> Window | None:
        return self.windows(node.args)[axis - 2] if axis >= 2 else None

    def padded(self, axis: int, before: int, after: int) -> Self:
        return replace(self, pads=(*self.pads[: axis - 2], (before, after), *self.pads[axis - 1 :]))

    def counts(self, args: Sequence[Node]) -> list[Dim]:
        return [window.count(size) for window, size in zip(self.windows(args), args[0].shape[2:], strict=True)]

    def source_axes(self, node: Node, axis: int) -> Sources:
        window = self.window(node, axis)
        return [axis, *[None] * len(node.args[1:])] if axis == 0 or (window and window.is_idle) else None

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return not any(stacked[1:])

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        x, *weights = args
        return build.reshape(self(build.reshape(x, (count * x.shape[1], *x.shape[2:])), *weights), (count, *node.shape))

    def stream(self, chunk: Chunk) -> Streamed:
        """By now, the padding in front of a causal window is a part of its argument."""
        source, *weights = chunk.flows
        window = source and self.window(chunk.whole, source.axis)
        if not source or not window or window.is_idle or any(weights):
            return chunk.step_by_step()
        length = chunk.whole.shape[source.axis]
        if source.length != chunk.whole.args[0].shape[source.axis]:
            raise chunk.refusal("slides along an axis in which time is merged with another")
        if window.stride != 1:
            raise chunk.refusal("takes strides in time")
        if not at_most(TIME, length - window.after):
            raise chunk.refusal(LOOKS_AHEAD)
        if window.before or window.after or not covers_chunk(length):
            raise chunk.refusal("gives further steps after the sequence ends")
        return Streamed(chunk.node, replace(source, length=length))

    def _onnx_options(self, pads: Sequence[tuple[int, int]]) -> dict[str, Any]:
        return {"strides": self.strides, "pads": [side for sides in zip(*pads, strict=True) for side in sides]}

    def _padded_source(self, x: str, pads: Sequence[tuple[int, int]], fill: str = "0") -> str:
        sides = [side for sides in reversed(pads) for side in sides]
        return f"torch.constant_pad_nd({x}, {shape_source(sides)}, {fill})" if any(sides) else x


class Convolution(Sliding):
    """Takes x, a weight and a bias."""

    groups: int

    float32_only = True


class Conv(Convolution):
    def result(self, x: Node, weight: Node, bias: Node) -> Type:
        return (x.shape[0], weight.shape[0], *self.counts((x, weight))), x.dtype

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        options = self._onnx_options(self.pads)
        return out.writer.op("Conv", *out.values(node.args), dilations=self.dilations, group=self.groups, **options)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        (x, weight, bias), rank = args, len(self.strides)
        options = f"{list(self.strides)}, {[0] * rank}, {list(self.dilations)}, {self.groups}"
        return f"torch.conv{rank}d({self._padded_source(x, self.pads)}, {weight}, {bias}, {options})"


class ConvTranspose(Convolution):
    """A convolution, by the mirrored weights, of the input with `stride - 1` zeros between its places.

    `pads` are that convolution's, so an axis of stride 1 has the same rules as in any other. A negative one crops.
    """

    def result(self, x: Node, weight: Node, bias: Node) -> Type:
        axes = zip(self.windows((x, weight)), x.shape[2:], strict=True)
        sizes = [window._replace(stride=1).count((size - 1) * window.stride + 1) for window, size in axes]
        return (x.shape[0], weight.shape[1] * self.groups, *sizes), x.dtype

    def simplified(self, x: Node, weight: Node, bias: Node) -> Node | None:
        for axis, window in enumerate(self.windows((x, weight)), 2):
            before, after, stride = window.before, window.after, window.stride
            if stride == 1 and min(before, after) < 0 and at_most(-min(before, 0) - min(after, 0), x.shape[axis]):
                cropped = build.narrow(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
                return self.padded(axis, max(before, 0), max(after, 0))(cropped, weight, bias)
            if after - window.reach >= stride:  # ONNX has no padding so far beyond the last window
                return self.padded(axis, before, after - stride)(build.pad(x, axis, 0, 1), weight, bias)
        if set(self.strides) != {1} or min(map(min, self.pads)) < 0:
            return None
        inputs, outputs, *widths = weight.shape
        mirrored = build.reshape(weight, (self.groups, inputs // self.groups, outputs, *widths))
        mirrored = build.move_axis(mirrored, 2, 1)
        mirrored = build.reshape(mirrored, (self.groups * outputs, inputs // self.groups, *widths))
        for axis in range(2, weight.rank):
            mirrored = ops.Flip(axis)(mirrored)
        return Conv(self.strides, self.pads, self.dilations, self.groups)(x, mirrored, bias)

    def _margins(self, node: Node) -> tuple[list[tuple[int, int]], list[int]]:
        """How much is cut from each end of the full result, and how much is added to its far end."""
        windows = self.windows(node.args)
        crops = [(window.reach - window.before, max(window.reach - window.after, 0)) for window in windows]
        return crops, [max(window.after - window.reach, 0) for window in windows]

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        crops, extra = self._margins(node)
        options = self._onnx_options(crops) | {"output_padding": extra, "dilations": self.dilations}
        return out.writer.op("ConvTranspose", *out.values(node.args), group=self.groups, **options)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        (crops, extra), rank = self._margins(node), len(self.strides)
        options = f"{list(self.strides)}, {[0] * rank}, {extra}, {self.groups}, {list(self.dilations)}"
        full = f"torch.conv_transpose{rank}d({', '.join(args)}, {options})"
        return self._padded_source(full, [(-before, -after) for before, after in crops])


class Pool(Sliding):
    """No side's padding is beyond the window's reach."""

    widths: tuple[int, ...]

    @classmethod
    def over(cls, x: Node, windows: Sequence[Window]) -> Node:
        widths, strides, dilations, before, after = zip(*windows, strict=True)
        return cls(strides, tuple(zip(before, after, strict=True)), dilations, widths)(x)

    def widths_of(self, args: Sequence[Node]) -> Sequence[Dim]:
        return self.widths

    def result(self, x: Node) -> Type:
        return (*x.shape[:2], *self.counts([x])), x.dtype

    def simplified(self, x: Node) -> Node | None:
        return x if all(window.is_idle for window in self.windows([x])) else None

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis] if axis == 1 else super().source_axes(node, axis)

    def _has_kernel(self, node: Node) -> bool:
        return node.dtype is torch.float32 and set(self.dilations) == {1}

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        options = self._onnx_options(self.pads) | ({"count_include_pad": 1} if node.is_(AveragePool) else {})
        return out.writer.op(type(self).__name__, *out.values(node.args), kernel_shape=self.widths, **options)


class AveragePool(Pool):
    """Of floats, with no dilation. The padding counts."""

    def mended(self, node: Node, x: Node) -> Node | None:
        if self._has_kernel(node):
            return None
        return ops.Div.of(combined(x, self.windows([x]), ops.Add), product(self.widths))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        padded = self._padded_source(args[0], self.pads)
        return f"torch.ops.aten.avg_pool{len(self.widths)}d({padded}, {list(self.widths)}, {list(self.strides)})"


class MaxPool(Pool):
    def fill(self, dtype: torch.dtype) -> Any:
        return lowest(dtype)

    def simplified(self, x: Node) -> Node | None:
        """Neither runtime has a kernel for every integer type."""
        return super().simplified(x) if x.dtype.is_floating_point else self._by_slices(x)

    def _by_slices(self, x: Node) -> Node:
        return combined(x, self.windows([x]), ops.Maximum, lowest(x.dtype))

    def mended(self, node: Node, x: Node) -> Node:
        """ONNX Runtime's skips a NaN, and gives the lowest float for -inf. Doubling tells that from a true one."""
        if not self._has_kernel(node):
            return self._by_slices(x)
        largest = ops.Mul.of(AsIs(self)(ops.Mul.of(x, 0.5)), 2)
        has_nan = ops.IsNaN.of(AveragePool.over(ops.Abs.of(x), self.windows([x])))
        return ops.Where.of(has_nan, math.nan, largest)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        padded, rank = self._padded_source(args[0], self.pads, "float('-inf')"), len(self.widths)
        options = f"{list(self.widths)}, {list(self.strides)}, {[0] * rank}, {list(self.dilations)}"
        return f"torch.max_pool{rank}d({padded}, {options})"


def lowest(dtype: torch.dtype) -> Any:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
