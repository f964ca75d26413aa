"""The op behind `sort` and `topk`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, with_size
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Type
from seqx.exporter.ir.ops.binary import Minimum
from seqx.exporter.ir.ops.elementwise import IsNaN, Where
from seqx.exporter.ir.ops.families import AsIs, Computing, OnAxis
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget, size_source


class Order(OnAxis, Computing):
    """The places of the first `count` values once sorted. Equal values keep their order, and NaN is the greatest."""

    count: Dim
    descending: bool

    def result(self, x: Node) -> Type:
        return with_size(x.shape, self.axis, self.count), torch.int64

    def simplified(self, x: Node) -> Node | None:
        shape = self.result(x)[0]
        return build.full(0, shape, torch.int64) if 0 in shape or x.shape[self.axis] == 1 else None

    def permuted(self, node: Node, axes: Sequence[int | None]) -> Op | None:
        return self.under(axes)

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args

    def mended(self, node: Node, x: Node) -> Node | None:
        """ONNX leaves open where a NaN goes. A wider type has room for it above infinity."""
        if x.dtype is torch.float32:
            return AsIs(self)(Where.of(IsNaN.of(x), math.inf, Minimum.of(build.cast(x, torch.float64), 1e300)))
        if x.dtype is torch.float64:
            by_number = AsIs(replace(self, count=x.shape[self.axis]))(Where.of(IsNaN.of(x), 0, x))
            by_kind = self(build.gather_elements(IsNaN.of(x), by_number, self.axis))
            return build.gather_elements(by_number, by_kind, self.axis)
        return None

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        inputs = [*out.values(node.args), out.writer.shape([self.count])]
        return out.writer.many("TopK", inputs, 2, axis=self.axis, largest=int(self.descending))[1]

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        order = f"torch.sort({args[0]}, stable=True, dim={self.axis}, descending={self.descending})[1]"
        return f"{order}.narrow({self.axis}, 0, {size_source(self.count)})"
