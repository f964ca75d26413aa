"""The product in which each row has a matrix of its own choosing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, bind, product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.onnx_writer import onnx_type
from seqx.exporter.ir.ops.base import Sources, Type
from seqx.exporter.ir.ops.families import Computing
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


class Routed(Computing):
    """Takes x [..., depth], ids [..., 1] and matrices [experts, depth, columns].

    Ids run from 0. If it `skips`, the id after the last expert's gives zeros.
    """

    skips: bool = False

    def result(self, x: Node, ids: Node, matrices: Node) -> Type:
        return (*x.shape[:-1], matrices.shape[2]), x.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis, axis, None] if axis < node.rank - 1 else [None, None, 2]

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return not stacked[2]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        rows = build.with_case_axis(args[:2], stacked[:2])
        return self(*(build.expand(arg, (count, *arg.shape[1:])) for arg in rows), args[2])

    def computed_in(self, dtype: torch.dtype, node: Node) -> Node:
        x, ids, matrices = node.args
        return build.cast(self(build.cast(x, dtype), ids, build.cast(matrices, dtype)), node.dtype)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch_forms.routed({', '.join(args)})"

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        x, ids, matrices = node.args
        count = product(x.shape[:-1])
        write = self._row_by_row if out.writer.sizes else self._expert_by_expert
        result = write(build.reshape(x, (count, x.shape[-1])), build.reshape(ids, (count,)), matrices, out)
        return out.writer.reshape(result, (count, node.shape[-1]), node.shape)

    def _row_by_row(self, x: Node, ids: Node, matrices: Node, out: OnnxTarget) -> ir.Value:
        """For a step graph, whose sizes are fixed."""
        writer, last = out.writer, matrices.shape[0] - 1
        rows, experts, table = out.translate([x, ops.Minimum.of(ids, last) if self.skips else ids, matrices])
        products = []
        for row in range(bind(x.shape[0], writer.sizes)):
            expert = writer.typed(writer.op("Gather", experts, writer.literal(row)), (), torch.int64)
            matrix = writer.op("Gather", table, expert)
            products.append(writer.op("MatMul", writer.op("Gather", rows, writer.literal([row])), matrix))
        result = writer.op("Concat", *products, axis=0)
        if not self.skips:
            return result
        wanted, zero = out.translate([build.unsqueeze(ops.Le.of(ids, last), 1), build.scalar(0, x.dtype)])
        return writer.op("Where", wanted, result, zero)

    def _expert_by_expert(self, x: Node, ids: Node, matrices: Node, out: OnnxTarget) -> ir.Value:
        """A loop over the experts that some row chose. Their results follow a row of zeros, in order of id."""
        writer, (known, _, columns) = out.writer, matrices.shape
        rank = ops.Order(0, ids.shape[0], False)
        places = ops.Add.of(rank(rank(ids)), 1)
        places = ops.Where.of(ops.Lt.of(ids, known), places, 0) if self.skips else places
        zeros = build.full(0, (1, columns), x.dtype)
        rows, choices, table, first, found_at = out.translate([x, ids, matrices, zeros, places])
        experts = writer.op("Unique", choices)
        if self.skips:
            experts = writer.op("Compress", experts, writer.op("Less", experts, writer.literal(known)))
        listed = ir.SequenceType(ir.TensorType(onnx_type(x.dtype)))

        around, writer.graph = writer.graph, ir.Graph([], [], nodes=[], name=writer.fresh("expert"))
        turn, going = (writer.add_input(writer.fresh("in"), (), dtype) for dtype in (torch.int64, torch.bool))
        writer.graph.inputs.append(so_far := ir.Value(name=writer.fresh("in"), type=listed))
        expert = writer.typed(writer.op("Gather", experts, turn), (), torch.int64)
        own = writer.op("Compress", rows, writer.op("Equal", choices, expert), axis=0)
        longer = writer.op("SequenceInsert", so_far, writer.op("MatMul", own, writer.op("Gather", table, expert)))
        longer.type = listed
        writer.graph.outputs.extend([writer.typed(writer.op("Identity", going), (), torch.bool), longer])
        body, writer.graph = writer.graph, around

        start = writer.op("Size", experts), writer.literal(True, np.bool_), writer.op("SequenceConstruct", first)
        results = writer.op("ConcatFromSequence", writer.op("Loop", *start, body=body), axis=0)
        return writer.op("Gather", results, found_at)
