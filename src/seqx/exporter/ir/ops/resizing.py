"""The kinds of interpolation for which ONNX's own op reads the same places as PyTorch."""

from collections.abc import Sequence
from typing import Any

from seqx.exporter.ir.dims import Dim, Shape, product
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Sources, Type
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget, shape_source

_LINEAR = {1: "linear1d", 2: "bilinear2d", 3: "trilinear3d"}


class Resize(Op):
    """Gives the last axes of a float32 tensor these sizes. Unless it is linear, it repeats each place equally often."""

    sizes: Shape
    is_linear: bool
    aligns_corners: bool

    def result(self, x: Node) -> Type:
        return (*x.shape[: -len(self.sizes)], *self.sizes), x.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis] if axis < node.rank - len(self.sizes) else None

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*args)

    def stream(self, chunk: Chunk) -> Streamed:
        return chunk.step_by_step("changes the number of steps")

    def _as_images(self, shape: Shape, least: int) -> Shape:
        """[rows, channels, ...], with at least this many further axes."""
        kept, count = shape[: -len(self.sizes)], len(self.sizes)
        return (*(kept[:1] or (1,)), product(kept[1:]), *[1] * (least - count), *shape[-count:])

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        writer, shape = out.writer, node.args[0].shape
        # Given three axes, ONNX Runtime would interpolate along them all.
        old, new = self._as_images(shape, 2), self._as_images(node.shape, 2)
        places = "align_corners" if self.aligns_corners else "half_pixel" if self.is_linear else "asymmetric"
        mode = {"mode": "linear"} if self.is_linear else {"mode": "nearest", "nearest_mode": "floor"}
        images = writer.reshape(out.values(node.args)[0], shape, old)
        resized = writer.op(
            "Resize", images, None, None, writer.shape(new), coordinate_transformation_mode=places, **mode
        )
        return writer.reshape(resized, new, node.shape)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        count, images = len(self.sizes), f"{args[0]}.reshape({shape_source(self._as_images(node.args[0].shape, 1))})"
        name, options = (_LINEAR[count], f", {self.aligns_corners}") if self.is_linear else (f"nearest{count}d", "")
        resized = f"torch.ops.aten.upsample_{name}({images}, {shape_source(self.sizes)}{options})"
        return f"{resized}.reshape({shape_source(node.shape)})"
