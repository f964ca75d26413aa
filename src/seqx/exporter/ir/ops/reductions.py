"""The ops that combine the values along some axes. ONNX Runtime's skip a NaN, and take integers through float64."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar

import onnx_ir as ir
import torch

from seqx.exporter.ir import build, states
from seqx.exporter.ir.dims import TIME, Dim, at_most, axes_with, bind, is_static, product
from seqx.exporter.ir.flow import Chunk, Flow, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Sources, Type
from seqx.exporter.ir.ops.binary import Div, Mul, Sub
from seqx.exporter.ir.ops.elementwise import Cast, IsNaN, Where
from seqx.exporter.ir.ops.families import WIDER, AsIs, Computing, OnAxis
from seqx.exporter.ir.ops.layout import Alias
from seqx.exporter.ir.ops.leaves import Scalar
from seqx.exporter.ir.ops.ordering import Order
from seqx.exporter.ir.ops.unary import Exp, Log
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


class Reduction(Computing):
    """Keeps its axes, with size 1."""

    axes: tuple[int, ...]

    onnx_name: ClassVar[str]
    of_nothing: ClassVar[float | None] = None

    @classmethod
    def over(cls, x: Node, axes: Sequence[int]) -> Node:
        return cls(tuple(sorted(axes)))(x)

    def result(self, x: Node) -> Type:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)), x.dtype

    def simplified(self, x: Node) -> Node | None:
        shape, is_empty = self.result(x)[0], any(x.shape[axis] == 0 for axis in self.axes)
        if shape == x.shape:
            return x
        return build.full(self.of_nothing, shape, x.dtype) if is_empty and self.of_nothing is not None else None

    def source_axes(self, node: Node, axis: int) -> Sources:
        return None if axis in self.axes else [axis]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self.over(args[0], [axis + 1 for axis in self.axes])

    def permuted(self, node: Node, axes: Sequence[int | None]) -> Op | None:
        moved = sorted(place for place in (axes[axis] for axis in self.axes) if place is not None)
        return replace(self, axes=tuple(moved)) if len(moved) == len(self.axes) else None

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        (x,), writer = out.values(node.args), out.writer
        if self.onnx_name == "ReduceSum" or writer.opset >= 18:
            return writer.op(self.onnx_name, x, writer.literal(self.axes))
        return writer.op(self.onnx_name, x, axes=self.axes)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.{self.name}({list(self.axes)}, keepdim=True)"

    def _over_a_sequence(self, node: Node) -> Node | None:
        """In float64, which costs little there. float32 would lose the later terms."""
        over_time = axes_with(node.args[0].shape, TIME)
        is_long = node.dtype is torch.float32 and len(over_time) == 1 and over_time[0] in self.axes
        return self.computed_in(torch.float64, node) if is_long else None

    def _has_nan(self, x: Node) -> Node:
        return IsNaN.of(_SumOfMagnitudes(self.axes)(build.cast(x, torch.float32)))  # 1.18 lacks it in float64


class _SumOfMagnitudes(Reduction):
    """It is NaN only if one of them is."""

    onnx_name = "ReduceL1"

    def simplified(self, x: Node) -> None:
        return None

    def exact(self, node: Node) -> None:
        return None


def _is_small(node: Node) -> bool:
    """Whether its integers are known to be far inside 32 bits."""
    if node.is_(Alias, Cast) and not node.args[0].dtype.is_floating_point:
        return node.args[0].dtype in WIDER or _is_small(node.args[0])
    scalar = node.as_(Scalar)
    return scalar is not None and abs(scalar.value) < 2**15


class Sum(Reduction):
    onnx_name, of_nothing = "ReduceSum", 0

    def mended(self, node: Node, x: Node) -> Node | None:
        def total(values: Node, axis: int) -> Node:
            size = values.shape[axis]
            return build.narrow(Cumsum(axis)(build.pad(values, axis, 1, 0)), axis, size, size + 1)

        if x.dtype.is_floating_point:
            return self._over_a_sequence(node)
        return None if x.dtype is torch.int64 and _is_small(x) else reduce(total, self.axes, x)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.sum({list(self.axes)}, keepdim=True, dtype={node.dtype})"


class Mean(Reduction):
    onnx_name, of_nothing = "ReduceMean", math.nan

    def mended(self, node: Node, x: Node) -> Node | None:
        count = product(x.shape[axis] for axis in self.axes)
        return self._over_a_sequence(node) if at_most(1, count) else Div.of(Sum(self.axes)(x), count)


class Prod(Reduction):
    onnx_name, of_nothing = "ReduceProd", 1

    def mended(self, node: Node, x: Node) -> Node | None:
        def multiplied(values: Node, axis: int) -> Node:
            size = values.shape[axis]
            if not is_static(size):
                running = build.running(Mul.of, build.pad(values, axis, 1, 0, 1), axis, 1)
                return build.narrow(running, axis, size, size + 1)
            if size == 1:
                return values
            even, half = build.pad(values, axis, 0, size % 2, 1), (size + 1) // 2
            return multiplied(Mul.of(*(build.narrow(even, axis, at, at + half) for at in (0, half))), axis)

        return None if x.dtype.is_floating_point else reduce(multiplied, self.axes, x)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return args[0] + "".join(f".prod({axis}, keepdim=True, dtype={node.dtype})" for axis in self.axes)


class PlaceOfExtreme(Reduction):
    """Over one axis."""

    def result(self, x: Node) -> Type:
        return super().result(x)[0], torch.int64

    def simplified(self, x: Node) -> Node | None:
        return None if x.rank else build.scalar(0, torch.int64)

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args

    def mended(self, node: Node, x: Node) -> Node | None:
        if x.dtype is torch.int64:  # ONNX Runtime 1.18 has no kernel for it
            return Order(self.axes[0], 1, descending=isinstance(self, Argmax))(x)
        if not x.dtype.is_floating_point:
            return None
        return Where.of(self._has_nan(x), Argmax(self.axes)(IsNaN.of(x)), AsIs.of(node))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        (axis,) = self.axes
        return out.writer.op(self.onnx_name, *out.values(node.args), axis=axis)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        (axis,) = self.axes
        return f"{args[0]}.{self.name}({axis}, keepdim=True)"


class Argmax(PlaceOfExtreme):
    onnx_name = "ArgMax"


class Argmin(PlaceOfExtreme):
    onnx_name = "ArgMin"


class _Extreme(Reduction):
    place: ClassVar[type[PlaceOfExtreme]]

    def mended(self, node: Node, x: Node) -> Node | None:
        def pick(values: Node, axis: int) -> Node:
            return build.gather_elements(values, self.place.over(values, [axis]), axis)

        if x.dtype.is_floating_point:
            return Where.of(self._has_nan(x), math.nan, AsIs.of(node))
        return reduce(pick, self.axes, x) if x.dtype is torch.int64 and not _is_small(x) else None


class Amax(_Extreme):
    onnx_name, place = "ReduceMax", Argmax


class Amin(_Extreme):
    onnx_name, place = "ReduceMin", Argmin


class AlongAxis(OnAxis, Computing):
    """Gives a value for each one along its axis."""

    def result(self, x: Node) -> Type:
        return x.shape, x.dtype

    def permuted(self, node: Node, axes: Sequence[int | None]) -> Op | None:
        return self.under(axes)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op(type(self).__name__, *out.values(node.args), axis=self.axis)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.{self.name}({args[0]}, {self.axis})"


class Softmax(AlongAxis):
    pass


class LogSoftmax(AlongAxis):
    def mended(self, node: Node, x: Node) -> Node | None:
        if x.dtype is not torch.float64:
            return None
        shifted = Sub.of(x, Amax.over(x, [self.axis]))
        return Sub.of(shifted, Log.of(Sum.over(Exp.of(shifted), [self.axis])))


class Cumsum(AlongAxis):
    def stream_along_time(self, chunk: Chunk) -> Streamed:
        if chunk.last_along(self.axis).length != TIME:
            raise chunk.refusal("sums over padding")
        return Streamed(states.RunningSum(self.axis).continued(chunk.slots, chunk.node), Flow(self.axis))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        (x,), op = out.values(node.args), out.writer.op
        axis = out.writer.literal(self.axis)
        if node.dtype is not torch.float32 or is_static(bind(node.shape[self.axis], out.writer.sizes)):
            return op("CumSum", x, axis)
        # As PyTorch does. Over a long sequence, a float32 total would lose its small terms.
        return op("Cast", op("CumSum", op("Cast", x, to=ir.DataType.DOUBLE), axis), to=ir.DataType.FLOAT)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.cumsum({self.axis}, dtype={node.dtype})"
