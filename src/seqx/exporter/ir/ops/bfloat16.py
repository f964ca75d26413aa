"""bfloat16, whose values a graph holds in float32."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.unary import Rounding
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


class Bfloat16(Rounding):
    """The nearest value that bfloat16 has."""

    is_sensitive = True

    def simplified(self, x: Node) -> Node | None:
        return x if x.is_(Bfloat16) or build.fill_value(x) in (0, 1) else None

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        narrow = out.writer.op("Cast", *self.operands(node, out), to=ir.DataType.BFLOAT16)
        return out.writer.op("Cast", narrow, to=ir.DataType.FLOAT)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.to(torch.bfloat16).to({node.dtype})"
