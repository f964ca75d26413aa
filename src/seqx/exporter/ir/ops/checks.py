"""The op by which a file rejects the values that it has no answer for."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Sources, Type
from seqx.exporter.ir.ops.layout import Layout
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


class Checked(Layout):
    """Its first argument, if every element of its second is true. Otherwise the call fails, and quotes the message."""

    message: str

    is_foldable = False

    def result(self, x: Node, valid: Node) -> Type:
        return x.shape, x.dtype

    def simplified(self, x: Node, valid: Node) -> Node | None:
        return x if build.fill_value(valid) else None

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis, None]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(args[0] if stacked[0] else build.broadcast(args[0], (count, *node.shape)), args[1])

    def stream(self, chunk: Chunk) -> Streamed:
        return Streamed(chunk.node, chunk.flows[0])

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        """ONNX cannot assert. But a Gather fails on an index outside its table, and the error quotes its name."""
        x, valid = node.args
        (invalid,), writer = out.translate([build.cast(ops.LogicalNot.of(valid), torch.int64)]), out.writer
        table = writer.op("Unsqueeze", *out.values([x]), writer.literal([0]))
        result = writer.op("Gather", table, writer.op("ReduceSum", invalid, keepdims=0))
        writer.graph[-1].name = f"{self.message} [{writer.fresh('check')}]"
        return result

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        plain = re.sub(r"[^\w .,:;()`=<>-]", "?", self.message, flags=re.ASCII)  # it may hold a file's name
        return f"torch_forms.checked({', '.join(args)}, '{plain} [check]')"
