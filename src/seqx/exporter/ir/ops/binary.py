"""Arithmetic on two numbers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import ANY_VALUE, Range
from seqx.exporter.ir.ops.elementwise import Elementwise, Eq, LogicalAnd, LogicalNot, Lt, Where
from seqx.exporter.ir.ops.unary import Abs, Floor, Neg, Sigmoid, Sign, Silu, Softplus
from seqx.exporter.ir.targets import OnnxTarget

_LARGE_FACTOR = 30


class Binary(Elementwise):
    neutral: ClassVar[float | None] = None  # as the second operand

    def simplified(self, x: Node, y: Node) -> Node | None:
        return x if self.neutral is not None and build.fill_value(y) == self.neutral else None


class Commutative(Binary):
    def simplified(self, x: Node, y: Node) -> Node | None:
        return self.shortcut(x, y) or self.shortcut(y, x)

    def shortcut(self, x: Node, y: Node) -> Node | None:
        """`simplified`, for the operands in this order."""
        return super().simplified(x, y)


def _factors(node: Node) -> list[float]:
    return [abs(factor) for factor in map(build.fill_value, node.args) if factor is not None]


class Add(Commutative):
    neutral = 0

    def bounds(self, x: Range, y: Range) -> Range:
        return x[0] + y[0], x[1] + y[1]


class Sub(Binary):
    neutral = 0

    def bounds(self, x: Range, y: Range) -> Range:
        return x[0] - y[1], x[1] - y[0]


class Mul(Commutative):
    neutral = 1

    def shortcut(self, x: Node, y: Node) -> Node | None:
        return Silu.of(x) if y.is_(Sigmoid) and y.args[0] is x else super().shortcut(x, y)

    def bounds(self, x: Range, y: Range) -> Range:
        corners = [a * b if a and b else 0 for a in x for b in y]
        return min(corners), max(corners)

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args if any(factor > _LARGE_FACTOR for factor in _factors(node)) else ()


class Maximum(Commutative):
    onnx_name, neutral = "Max", -math.inf

    def shortcut(self, x: Node, y: Node) -> Node | None:
        return x if x.is_(Softplus) and build.fill_value(y) == 0 else super().shortcut(x, y)

    def bounds(self, x: Range, y: Range) -> Range:
        return max(x[0], y[0]), max(x[1], y[1])

    def mended(self, node: Node, x: Node, y: Node) -> Node | None:
        """ONNX Runtime's misorders integers beyond 2**31."""
        return Where.of(Lt.of(x, y), y, x) if node.dtype is torch.int64 else None


class Minimum(Commutative):
    onnx_name, neutral = "Min", math.inf

    def bounds(self, x: Range, y: Range) -> Range:
        return min(x[0], y[0]), min(x[1], y[1])

    def mended(self, node: Node, x: Node, y: Node) -> Node | None:
        return Where.of(Lt.of(x, y), x, y) if node.dtype is torch.int64 else None


class Pow(Binary):
    neutral, is_sensitive = 1, True

    def simplified(self, x: Node, y: Node) -> Node | None:
        return Mul.of(x, x) if build.fill_value(y) == 2 else super().simplified(x, y)

    def mended(self, node: Node, x: Node, y: Node) -> Node | None:
        """ONNX Runtime takes integers through float64, so square repeatedly. A negative power is 0, but of 1 or -1."""
        if node.dtype.is_floating_point:
            return None
        known = build.fill_value(y)
        result, square, bits = build.full(1, node.shape, node.dtype), x, y
        for place in range(torch.iinfo(y.dtype).bits - 1 if known is None else known.bit_length()):
            is_even = Eq.of(Fmod.of(bits, 2), 0)
            if known is not None:
                is_even = build.scalar(abs(known) >> place & 1 == 0, torch.bool)
            result = Mul.of(result, Where.of(is_even, 1, square))
            square, bits = Mul.of(square, square), Div.of(bits, 2)
        if known is not None and known >= 0:
            return result
        return Where.of(LogicalAnd.of(Lt.of(y, 0), LogicalNot.of(Eq.of(Abs.of(x), 1))), 0, result)


class Division(Binary):
    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args if any(factor * _LARGE_FACTOR < 1 for factor in _factors(node)) else node.args[1:]


class Div(Division):
    neutral = 1

    def bounds(self, x: Range, y: Range) -> Range:
        return Mul().bounds(x, (1 / y[1], 1 / y[0])) if y[0] > 0 else ANY_VALUE


class Fmod(Division):
    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("Mod", *self.operands(node, out), fmod=1)


def _wrong_side(rest: Node, y: Node) -> Node:
    """Whether what `fmod` left is not zero, and has the other sign than the divisor."""
    return Lt.of(Mul.of(rest, Sign.of(y)), 0)


class Remainder(Division):
    onnx_name = "Mod"

    def mended(self, node: Node, x: Node, y: Node) -> Node | None:
        rest = Fmod.of(x, y)
        return Where.of(_wrong_side(rest, y), Add.of(rest, y), rest) if node.dtype.is_floating_point else None


class FloorDivide(Division):
    """ONNX has none, so it is always written in its exact form."""

    def mended(self, node: Node, x: Node, y: Node) -> Node:
        rest = Fmod.of(x, y)
        below = build.cast(_wrong_side(rest, y), node.dtype)
        if not node.dtype.is_floating_point:
            if (divisor := build.fill_value(y)) is not None and divisor != -1:
                return Sub.of(Div.of(x, y), below)
            negates = Eq.of(y, -1)  # dividing the least integer by it would kill the process
            return Where.of(negates, Neg.of(x), Sub.of(Div.of(x, Where.of(negates, 1, y)), below))
        nearly_whole = Sub.of(Div.of(Sub.of(x, rest), y), below)
        nearest = Floor.of(nearly_whole)
        nearest = Add.of(nearest, build.cast(Lt.of(0.5, Sub.of(nearly_whole, nearest)), node.dtype))
        return nearest if build.fill_value(y) else Where.of(Eq.of(y, 0), Div.of(x, y), nearest)
