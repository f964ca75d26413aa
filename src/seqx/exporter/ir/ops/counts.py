"""Sizes that depend on values. Each has a symbol of its own, which a `Count` defines while the file runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node, walk_deep
from seqx.exporter.ir.ops.base import Type, Whole
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget

_VARIES = "gives a size that depends on values"


class Count(Whole):
    """Its argument, a whole number, which is from here on the value of the symbol."""

    symbol: sympy.Symbol

    def result(self, number: Node) -> Type:
        return (), torch.int64

    def stream(self, chunk: Chunk) -> Streamed:
        raise chunk.refusal(_VARIES)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        (number,) = out.values(node.args)
        out.writer.define_size(self.symbol, number)
        return out.writer.op("Identity", number)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return out.define_size(self.symbol, args[0])


class AfterCounts(Whole):
    """Its last argument. The others come first in any walk of the graph, so every node finds its symbols defined."""

    is_foldable = False

    @classmethod
    def around(cls, outputs: Sequence[Node], counts: Sequence[Node]) -> tuple[Node, ...]:
        """The outputs, with those of the counts that they need."""
        needed: list[Node] = []
        for count in reversed(counts):
            if count.op.symbol in {symbol for node in walk_deep([*needed, *outputs]) for symbol in symbols_in(node)}:  # type: ignore[attr-defined]
                needed.insert(0, count)
        return (cls()(*needed, outputs[0]), *outputs[1:]) if needed else tuple(outputs)

    def result(self, *args: Node) -> Type:
        return args[-1].shape, args[-1].dtype

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("Identity", *out.values(node.args[-1:]))

    def magnifies(self, node: Node) -> Sequence[Node]:
        return node.args

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return args[-1]


def symbols_in(node: Node) -> Iterator[sympy.Symbol]:
    for part in (*node.shape, *vars(node.op).values()):
        yield from getattr(part, "free_symbols", ())


class Nonzero(Whole):
    """The indices of a mask's true elements, as a row for each."""

    count: Dim

    def result(self, mask: Node) -> Type:
        return (self.count, mask.rank), torch.int64

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("Transpose", out.writer.op("NonZero", *out.values(node.args)), perm=[1, 0])

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"{args[0]}.nonzero()"
