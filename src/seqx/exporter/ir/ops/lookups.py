"""The ops that read or write at computed places."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Sources, Type
from seqx.exporter.ir.ops.families import Computing, OnAxis
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


class Lookup(Op):
    """Takes a table and indices along one of its axes. A negative index counts from the end."""

    axis: int

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op(type(self).__name__, *out.values(node.args), axis=self.axis)


class Gather(Lookup):
    def result(self, table: Node, indices: Node) -> Type:
        return (*table.shape[: self.axis], *indices.shape, *table.shape[self.axis + 1 :]), table.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        count = node.args[1].rank
        if self.axis <= axis < self.axis + count:
            return [None, axis - self.axis]
        return [axis if axis < self.axis else axis - count + 1, None]

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return not all(stacked)

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return Gather(self.axis + 1)(*args) if stacked[0] else build.move_axis(self(*args), self.axis, 0)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        table, indices = args
        return f"{table}[{':, ' * self.axis}{indices}]"


class GatherElements(Lookup, OnAxis):
    def result(self, table: Node, indices: Node) -> Type:
        return indices.shape, table.dtype

    def simplified(self, table: Node, indices: Node) -> Node | None:
        """One row that serves all is a plain table."""
        row, size = build.unexpanded(table), table.shape[self.axis]
        is_shared = product(row.shape) == size == row.shape[self.axis]
        return build.gather(build.reshape(row, (size,)), indices, 0) if is_shared else None

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [None, axis] if axis == self.axis else super().source_axes(node, axis)

    def permuted(self, node: Node, axes: Sequence[int | None]) -> Op | None:
        return self.under(axes)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        table, indices = args
        return f"{table}.gather({self.axis}, {indices})"


class ScatterElements(Lookup, OnAxis, Computing):
    """Takes a table, indices and as many values. Where an index comes twice, `combine` must say what to do."""

    combine: Literal["none", "add", "mul"] = "none"

    def result(self, table: Node, indices: Node, values: Node) -> Type:
        return table.shape, table.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis] * 3 if axis != self.axis and node.args[1].shape[axis] == node.shape[axis] else None

    def computed_in(self, dtype: torch.dtype, node: Node) -> Node:
        table, indices, values = node.args
        return build.cast(self(build.cast(table, dtype), indices, build.cast(values, dtype)), node.dtype)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("ScatterElements", *out.values(node.args), axis=self.axis, reduction=self.combine)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        table, indices, values = args
        if self.combine == "none":
            return f"{table}.scatter({self.axis}, {indices}, {values})"
        return (
            f"{table}.scatter_reduce({self.axis}, {indices}, {values}, '{'sum' if self.combine == 'add' else 'prod'}')"
        )
