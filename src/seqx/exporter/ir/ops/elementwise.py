"""The rules of every element-wise op, and the ops that convert, compare and choose."""

import cmath
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, common_shape
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.onnx_writer import onnx_type
from seqx.exporter.ir.ops.base import Op, Range, Sources, Type, aligned
from seqx.exporter.ir.ops.families import Computing
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


class Elementwise(Computing):
    """Its arguments have one rank, and broadcast. By default its name is PyTorch's, and its class's is ONNX's."""

    onnx_name: ClassVar[str] = ""
    is_sensitive: ClassVar[bool] = False  # the last digits of its arguments can decide its result

    @classmethod
    def of(cls, *operands: Any) -> Node:
        """Plain numbers take the type of the last operand that is a node."""
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Node))
        return cls()(*(x if isinstance(x, Node) else build.scalar(x, dtype) for x in operands))

    def __call__(self, *args: Node) -> Node:
        rank = max(arg.rank for arg in args)
        ranked = [build.to_rank(arg, rank) for arg in args]
        shape = common_shape(*(arg.shape for arg in ranked))
        return build.expand(super().__call__(*map(build.unexpanded, ranked)), shape)

    def result(self, *args: Node) -> Type:
        return common_shape(*(arg.shape for arg in args)), args[-1].dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [aligned(node, arg, axis) for arg in node.args]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*build.with_case_axis(args, stacked))

    def permuted(self, node: Node, axes: Sequence[int | None]) -> Op:
        return self

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args if self.is_sensitive else ()

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op(self.onnx_name or type(self).__name__, *self.operands(node, out))

    def operands(self, node: Node, out: OnnxTarget) -> list[Any]:
        """Without a constant's leading ones, since ONNX Runtime's own fusions expect plain vectors and scalars."""

        def plain(arg: Node) -> Node:
            return build.squeeze(arg, *itertools.takewhile(lambda axis: arg.shape[axis] == 1, range(arg.rank)))

        varies = not all(map(build.is_folded, node.args))
        return out.values(plain(arg) if varies and build.is_folded(arg) else arg for arg in node.args)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.{self.name}({', '.join(args)})"


class Cast(Elementwise):
    dtype: torch.dtype

    def __call__(self, *args: Node) -> Node:
        return Op.__call__(self, *args)

    def result(self, *args: Node) -> Type:
        return args[0].shape, self.dtype

    def simplified(self, x: Node) -> Node | None:
        if x.dtype is self.dtype:
            return x
        if x.dtype.is_complex and not self.dtype.is_complex:
            return LogicalNot.of(Eq.of(x, 0)) if self.dtype is torch.bool else self(ops.Real()(x))
        value = build.fill_value(x)
        is_number = value is not None and (self.dtype.is_floating_point or cmath.isfinite(value))
        return build.full(value, x.shape, self.dtype) if is_number else None

    def exact(self, node: Node) -> None:
        return None

    def magnifies(self, node: Node) -> Sequence[Node]:
        return () if self.dtype.is_floating_point else node.args

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("Cast", *self.operands(node, out), to=onnx_type(self.dtype))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.to({self.dtype})"


class Where(Elementwise):
    def simplified(self, condition: Node, x: Node, y: Node) -> Node | None:
        known = build.fill_value(condition)
        return x if known else y if x is y or known is not None else None

    def bounds(self, _: Range, x: Range, y: Range) -> Range:
        return min(x[0], y[0]), max(x[1], y[1])

    def computed_in(self, dtype: torch.dtype, node: Node) -> Node:
        condition, x, y = node.args
        if node.dtype is not torch.bool:
            return build.cast(self(condition, build.cast(x, dtype), build.cast(y, dtype)), node.dtype)
        otherwise = LogicalAnd.of(LogicalNot.of(condition), y)
        return LogicalOr.of(LogicalAnd.of(condition, x), otherwise)


class Predicate(Elementwise):
    def result(self, *args: Node) -> Type:
        return super().result(*args)[0], torch.bool


class Comparison(Predicate):
    is_sensitive = True
    answers: ClassVar[tuple[int, int, int]]  # where the first operand is less than, equal to and more than the second


class Eq(Comparison):
    onnx_name, answers = "Equal", (0, 1, 0)

    def exact(self, node: Node) -> None:
        return None


class Lt(Comparison):
    onnx_name, answers = "Less", (1, 0, 0)


class Le(Comparison):
    onnx_name, answers = "LessOrEqual", (1, 1, 0)


class IsNaN(Predicate):
    name = "isnan"


class IsInf(Predicate):
    name = "isinf"


class Logical(Predicate):
    def exact(self, node: Node) -> None:
        return None


class LogicalAnd(Logical):
    onnx_name = "And"


class LogicalOr(Logical):
    onnx_name = "Or"


class LogicalXor(Logical):
    onnx_name = "Xor"


class LogicalNot(Logical):
    onnx_name = "Not"
