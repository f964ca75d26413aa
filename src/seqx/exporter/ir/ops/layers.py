"""Products and normalisation."""

from collections.abc import Sequence
from typing import Any

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, common_shape, product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Sources, Type, aligned
from seqx.exporter.ir.ops.binary import Mul
from seqx.exporter.ir.ops.families import Computing
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget, shape_source


class Matmul(Computing):
    """Both have at least two axes. The second keeps just two if it is one matrix for the whole batch."""

    def result(self, a: Node, b: Node) -> Type:
        batch = a.shape[:-2] if b.rank == 2 else common_shape(a.shape[:-2], b.shape[:-2])
        return (*batch, a.shape[-2], b.shape[-1]), a.dtype

    def simplified(self, a: Node, b: Node) -> Node | None:
        common_shape(a.shape[-1:], b.shape[-2:-1])
        if a.shape[-1] == 1:
            return Mul.of(a, b)
        left = build.to_rank(a, max(a.rank, b.rank))
        right = build.reshape(b, b.shape[-2:]) if product(b.shape[:-2]) == 1 else build.to_rank(b, left.rank)
        return None if (left, right) == (a, b) else self(left, right)

    def source_axes(self, node: Node, axis: int) -> Sources:
        if axis == node.rank - 1:
            return [None, node.args[1].rank - 1]
        return [axis, None] if axis == node.rank - 2 else [aligned(node, arg, axis) for arg in node.args]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        a, b = build.with_case_axis(args, stacked)
        return self(a, build.view(b, [0, *[None] * (a.rank - b.rank), *range(1, b.rank)]))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("MatMul", *out.values(node.args))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.matmul({', '.join(args)})"


class LayerNorm(Computing):
    """Over the last axis. Takes x, a weight and a bias."""

    epsilon: float

    def result(self, x: Node, weight: Node, bias: Node) -> Type:
        return x.shape, x.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis, None, None] if axis < node.rank - 1 else None

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return not any(stacked[1:])

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*args)

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("LayerNormalization", *out.values(node.args), axis=-1, epsilon=float(self.epsilon))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        x, weight, bias = args
        return f"torch.layer_norm({x}, {shape_source(node.shape[-1:])}, {weight}, {bias}, {self.epsilon})"
