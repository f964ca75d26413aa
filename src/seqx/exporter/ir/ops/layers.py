"""Products, convolutions and normalisation."""

from collections.abc import Sequence
from typing import Any

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, common_shape, floor_div, product, tidy
from seqx.exporter.ir.flow import LOOKS_AHEAD, Chunk, Flow, Streamed, covers_chunk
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


class _WithWeights(Computing):
    """Takes x, a weight and a bias."""

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return not any(stacked[1:])


class LayerNorm(_WithWeights):
    """Over the last axis."""

    epsilon: float

    def result(self, x: Node, weight: Node, bias: Node) -> Type:
        return x.shape, x.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis, None, None] if axis < node.rank - 1 else None

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*args)

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("LayerNormalization", *out.values(node.args), axis=-1, epsilon=float(self.epsilon))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        x, weight, bias = args
        return f"torch.layer_norm({x}, {shape_source(node.shape[-1:])}, {weight}, {bias}, {self.epsilon})"


class Conv(_WithWeights):
    strides: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]  # the zeros before and after each spatial axis
    dilations: tuple[int, ...]
    groups: int

    float32_only = True

    def result(self, x: Node, weight: Node, bias: Node) -> Type:
        axes = zip(x.shape[2:], weight.shape[2:], self.strides, self.pads, self.dilations, strict=True)
        sizes = [
            tidy(floor_div(size + sum(sides) - dilation * (width - 1) - 1, stride) + 1)
            for size, width, stride, sides, dilation in axes
        ]
        return (x.shape[0], weight.shape[0], *sizes), x.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [0, None, None] if axis == 0 else None

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        x, *weights = args
        return build.reshape(self(build.reshape(x, (count * x.shape[1], *x.shape[2:])), *weights), (count, *node.shape))

    def stream(self, chunk: Chunk) -> Streamed:
        source, *weights = chunk.flows
        if source is None or source.axis != 2 or any(weights):
            return chunk.step_by_step()
        length = chunk.whole.shape[2]
        if (self.strides, self.pads) != ((1,), ((0, 0),)) or source.inner != 1 or not covers_chunk(length):
            raise chunk.refusal(LOOKS_AHEAD if self.strides[0] == 1 else "takes strides in time")
        return Streamed(chunk.node, Flow(2, length))

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        pads = [side for sides in zip(*self.pads, strict=True) for side in sides]
        options = {"strides": self.strides, "pads": pads, "dilations": self.dilations, "group": self.groups}
        return out.writer.op("Conv", *out.values(node.args), **options)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        (x, weight, bias), rank = args, len(self.strides)
        padded = f"torch.constant_pad_nd({x}, {[side for sides in reversed(self.pads) for side in sides]})"
        options = f"{list(self.strides)}, {[0] * rank}, {list(self.dilations)}, {self.groups}"
        return f"torch.conv{rank}d({padded}, {weight}, {bias}, {options})"
