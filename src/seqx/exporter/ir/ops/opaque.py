"""The op for a PyTorch call that seqx has no lowering for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, Shape
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.onnx_writer import Writer
from seqx.exporter.ir.ops.base import Op, Sources, Type
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget


@dataclass(frozen=True, eq=False)
class Translation:
    """An ONNX model with an input for each argument, and one output."""

    model: ir.Model

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    def write(self, writer: Writer, inputs: Sequence[ir.Value]) -> ir.Value:
        graph = self.model.graph.clone()
        for part in (graph, *graph.subgraphs()):
            for value in (*part.inputs, *part.initializers.values()):
                _renamed(value, writer)
            for node in part:
                node.name = writer.fresh(node.op_type)
                node.metadata_props.clear()
                for value in node.outputs:
                    _renamed(value, writer)
        given = dict(zip(graph.inputs, inputs, strict=True))
        for value in list(graph.initializers.values()):
            given[value] = writer.initializer(ir.tensor(value.const_value.numpy()), writer.fresh("constant"))  # type: ignore[union-attr]
        result, nodes = graph.outputs.pop(), list(graph)
        for old, new in given.items():
            old.replace_all_uses_with(new)
        graph.remove(nodes)
        writer.graph.extend(nodes)
        return given.get(result, result)


def _renamed(value: ir.Value, writer: Writer) -> None:
    """ONNX Runtime takes sizes of one name to be equal, and every translation has the same names."""
    value.name = value.name and writer.fresh("value")
    value.metadata_props.clear()
    if value.shape is not None:
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])


class Opaque(Op):
    """One result of the call. seqx knows its shape and the axes that its schema says it leaves alone, and no more."""

    call: str
    expression: str  # in PyTorch, with {0} for the first argument
    shape: Shape
    dtype: torch.dtype
    kept: tuple[tuple[int, int], ...]  # an axis of the result, and the one of each argument that is not a number
    examples: tuple[torch.Tensor, ...] = field(compare=False, repr=False)  # arguments that PyTorch took
    translation: Translation | None = None  # for any size of the kept axes

    def __str__(self) -> str:
        return self.call

    @staticmethod
    def evaluated(expression: str, args: Sequence[torch.Tensor]) -> torch.Tensor:
        return eval(
            expression.format(*(f"args[{place}]" for place in range(len(args)))), {"torch": torch, "args": args}
        )

    def result(self, *args: Node) -> Type:
        sizes = {axis: max(args, key=lambda arg: arg.rank).shape[source] for axis, source in self.kept}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape)), self.dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        source = dict(self.kept).get(axis)
        return None if source is None else [source if arg.rank else None for arg in node.args]

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return bool(self.kept) and all(arg.rank for arg, flag in zip(node.args, stacked, strict=True) if flag)

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        """The cases are laid end to end along a kept axis, so the translation still fits."""
        axis, source = self.kept[0]

        def joined(old: Node, new: Node) -> Node:
            cases = build.move_axis(build.broadcast(new, (count, *old.shape)), 0, source)
            return build.reshape(cases, (*old.shape[:source], count * old.shape[source], *old.shape[source + 1 :]))

        together = self(*(joined(old, new) if old.rank else new for old, new in zip(node.args, args, strict=True)))
        return build.move_axis(build.reshape(together, (*node.shape[:axis], count, *node.shape[axis:])), axis, 0)

    def stream(self, chunk: Chunk) -> Streamed:
        return chunk.step_by_step("may mix steps: seqx has no rule for it, and its schema does not rule that out")

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        assert self.translation, "it gets one when it is captured for ONNX"
        return self.translation.write(out.writer, out.values(node.args))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return self.expression.format(*args)
