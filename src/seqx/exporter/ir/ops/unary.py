"""Functions of one number. Each is also the lowering of the PyTorch operation that has its name."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import ANY_VALUE, Range
from seqx.exporter.ir.ops.elementwise import Elementwise, Lt
from seqx.exporter.ir.ops.families import WIDER
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget

LARGEST_LOG = 88.73  # of a finite float32, rounded up
_NOT_NEGATIVE = (0, math.inf)


class Unary(Elementwise):
    range: ClassVar[Range] = ANY_VALUE

    def bounds(self, x: Range) -> Range:
        return self.range

    def mended(self, node: Node, x: Node) -> Node | None:
        return self.in_float64(x) if x.dtype is torch.float64 else None

    def in_float64(self, x: Node) -> Node | None:
        """Where ONNX Runtime has no kernel for that type."""
        return None


class Neg(Unary):
    def bounds(self, x: Range) -> Range:
        return -x[1], -x[0]


class Abs(Unary):
    range = _NOT_NEGATIVE


class Exp(Unary):
    range = _NOT_NEGATIVE


class Log(Unary):
    is_sensitive = True

    def bounds(self, x: Range) -> Range:
        """The logarithm of an infinity is not counted."""
        return -math.inf, min(math.log(x[1]), LARGEST_LOG) if x[1] > 0 else -math.inf


class Sqrt(Unary):
    is_sensitive, range = True, _NOT_NEGATIVE


class Reciprocal(Unary):
    is_sensitive = True


def _one_over_sigmoid(x: Node) -> Node:
    return ops.Add.of(Exp.of(Neg.of(x)), 1)


class Sigmoid(Unary):
    range = (0, 1)

    def precise(self, node: Node, is_cancelled: bool) -> Node | None:
        return None if node.dtype in WIDER else Reciprocal.of(_one_over_sigmoid(*node.args))


class Silu(Unary):
    def precise(self, node: Node, is_cancelled: bool) -> Node | None:
        return None if node.dtype in WIDER else ops.Div.of(*node.args, _one_over_sigmoid(*node.args))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        (x,) = self.operands(node, out)
        return out.writer.op("Mul", x, out.writer.op("Sigmoid", x))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.nn.functional.silu({args[0]})"


class Tanh(Unary):
    range = (-1, 1)

    def precise(self, node: Node, is_cancelled: bool) -> Node | None:
        return self.computed_in(torch.float64, node) if node.dtype is torch.float32 and is_cancelled else None


class Relu(Unary):
    def bounds(self, x: Range) -> Range:
        return max(x[0], 0), max(x[1], 0)

    def mended(self, node: Node, x: Node) -> Node | None:
        return None if x.dtype.is_floating_point else ops.Maximum.of(x, 0)


class Softplus(Unary):
    range = _NOT_NEGATIVE

    def in_float64(self, x: Node) -> Node:
        small = Exp.of(Neg.of(Abs.of(x)))
        rounded = ops.Add.of(small, 1)
        rounded_away = ops.Div.of(ops.Sub.of(small, ops.Sub.of(rounded, 1)), rounded)
        return ops.Add.of(Relu.of(x), ops.Add.of(Log.of(rounded), rounded_away))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.nn.functional.softplus({args[0]})"


def _within(x: Node, bound: float) -> Node:
    return ops.Maximum.of(ops.Minimum.of(x, bound), -bound)


class Erf(Unary):
    def in_float64(self, x: Node) -> Node:
        """Its integral, by Gauss-Legendre quadrature. Beyond 6 it rounds to 1."""
        points, weights = (torch.from_numpy(part[32:]) for part in np.polynomial.legendre.leggauss(64))
        near = _within(x, 6)
        samples = ops.Mul.of(build.unsqueeze(near, x.rank), build.constant(points))
        heights = ops.Mul.of(Exp.of(Neg.of(ops.Mul.of(samples, samples))), build.constant(weights * 2 / math.pi**0.5))
        return _within(ops.Mul.of(near, build.squeeze(ops.Sum.over(heights, [x.rank]), x.rank)), 1)


class Sin(Unary):
    pass


class Cos(Unary):
    def in_float64(self, x: Node) -> Node:
        """ONNX Runtime 1.18 has only the sine. The first form cancels near a zero, and the second is 0 / 0 at 0."""
        half = Sin.of(ops.Mul.of(x, 0.5))
        by_half = ops.Sub.of(1, ops.Mul.of(ops.Mul.of(half, half), 2))
        by_double = ops.Div.of(Sin.of(ops.Mul.of(x, 2)), ops.Mul.of(Sin.of(x), 2))
        is_near_zero = ops.LogicalAnd.of(Lt.of(Abs.of(by_half), 0.5), Lt.of(Abs.of(x), 1e300))
        return ops.Where.of(is_near_zero, by_double, by_half)


class Tan(Unary):
    def in_float64(self, x: Node) -> Node:
        return ops.Div.of(Sin.of(x), Cos.of(x))


class Asin(Unary):
    def in_float64(self, x: Node) -> Node:
        return Atan.of(ops.Div.of(x, Sqrt.of(ops.Mul.of(ops.Sub.of(1, x), ops.Add.of(1, x)))))


class Acos(Unary):
    def in_float64(self, x: Node) -> Node:
        return ops.Mul.of(Atan.of(Sqrt.of(ops.Div.of(ops.Sub.of(1, x), ops.Add.of(1, x)))), 2)


class Atan(Unary):
    def in_float64(self, x: Node) -> Node:
        """The float32 angle, and the tangent of what that leaves, which is so small as to be its own angle."""
        x, rough = _within(x, 1e30), build.cast(Atan.of(build.cast(x, torch.float32)), x.dtype)
        sin, cos = Sin.of(rough), Cos.of(rough)
        rest = ops.Div.of(ops.Sub.of(ops.Mul.of(x, cos), sin), ops.Add.of(ops.Mul.of(x, sin), cos))
        return ops.Add.of(rough, rest)


class Sinh(Unary):
    def in_float64(self, x: Node) -> Node:
        return ops.Mul.of(Tanh.of(x), Cosh().in_float64(x))


class Cosh(Unary):
    def in_float64(self, x: Node) -> Node:
        return ops.Div.of(ops.Add.of(Exp.of(x), Exp.of(Neg.of(x))), 2)


class Rounding(Unary):
    pass


class Floor(Rounding):
    is_sensitive = True


class Ceil(Rounding):
    is_sensitive = True


class Round(Rounding):
    pass


class Sign(Unary):
    is_sensitive = True

    def mended(self, node: Node, x: Node) -> Node:
        """ONNX Runtime's keeps a NaN, and misreads integers beyond 2**31."""
        return ops.Sub.of(build.cast(Lt.of(0, x), x.dtype), build.cast(Lt.of(x, 0), x.dtype))
