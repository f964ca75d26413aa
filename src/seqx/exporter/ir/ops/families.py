"""Rules that several families of ops share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from seqx.errors import ExportError
from seqx.exporter.ir import build
from seqx.exporter.ir.dims import TIME, Dim, mentions
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node, make
from seqx.exporter.ir.ops.base import Op, Sources, Type, Whole
from seqx.exporter.ir.targets import OnnxTarget

WIDER = {torch.float16: torch.float32} | dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32)


class Computing(Op):
    """Does arithmetic, for which ONNX Runtime lacks the narrow types. An exact form may use ops that have their own."""

    float32_only: ClassVar[bool] = False

    def exact(self, node: Node) -> Node | None:
        dtype = node.args[-1].dtype
        if self.float32_only and dtype not in (torch.float32, torch.float16):
            raise ExportError(
                f"{node.origin} computes `{self.name}` on a value that is {dtype} there, for which ONNX Runtime has no "
                "kernel. Call `.float()` on that value, or export to TorchScript."
            )
        return self.computed_in(WIDER[dtype], node) if dtype in WIDER else self.mended(node, *node.args)

    def mended(self, node: Node, *args: Any, **_: Any) -> Node | None:
        """`exact`, in a type that ONNX Runtime has."""
        return None

    def computed_in(self, dtype: torch.dtype, node: Node) -> Node:
        return build.cast(self(*(build.cast(arg, dtype) for arg in node.args)), node.dtype)


class AsIs(Whole):
    """Whatever ONNX Runtime's kernel gives for an op, as a part of that op's exact form."""

    op: Op

    @classmethod
    def of(cls, node: Node) -> Node:
        return cls(node.op)(*node.args)

    def result(self, *args: Node) -> Type:
        return self.op.result(*args)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return self.op.onnx(make(self.op, node.args), out)


class OnAxis(Op):
    """Works along one axis of its arguments, and leaves the others alone."""

    axis: int

    def source_axes(self, node: Node, axis: int) -> Sources:
        same_size = node.args[0].shape[axis] == node.shape[axis]  # indices may cover only the start of their source
        return [axis] * len(node.args) if axis != self.axis and same_size else None

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        lifted = build.with_case_axis(args, stacked)
        return replace(self, axis=self.axis + 1)(*(build.expand(arg, (count, *arg.shape[1:])) for arg in lifted))

    def stream(self, chunk: Chunk) -> Streamed:
        along_time = any(chunk.flows) and mentions(chunk.whole.args[-1].shape[self.axis], TIME)
        return self.stream_along_time(chunk) if along_time else chunk.step_by_step()

    def stream_along_time(self, chunk: Chunk) -> Streamed:
        return chunk.step_by_step()

    def under(self, axes: Sequence[int | None]) -> Op | None:
        axis = axes[self.axis]
        return None if axis is None else replace(self, axis=axis)
