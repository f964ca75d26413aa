"""What an op may ask of the code that writes it, as ONNX or as PyTorch source."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import onnx_ir as ir
import sympy
import torch

from seqx.exporter.ir import torch_forms
from seqx.exporter.ir.dims import Dim, is_static, untranslatable
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.onnx_writer import Writer
from seqx.models import geometric

SOURCE_NAMES = {"torch": torch, "torch_forms": torch_forms, "geometric": geometric}
_INFIX = {"Add": " + ", "Mul": " * ", "FloorDiv": " // ", "CleanDiv": " // ", "Mod": " % ", "PythonMod": " % "}
_INFIX["Pow"] = " * "  # of its base, repeated


class OnnxTarget(Protocol):
    writer: Writer
    has_kernels: bool  # the file may hold ops of the seqx domain

    def values(self, nodes: Iterable[Node]) -> list[Any]:
        """Of nodes that have been written, or are constant."""

    def translate(self, roots: Iterable[Node]) -> list[ir.Value]:
        """Writes further nodes."""

    def subgraph(self, owner: Node, inputs: Sequence[Node], outer: Mapping[Node, ir.Value]) -> ir.Graph:
        """The graph within an op."""


class ScriptTarget(Protocol):
    def loop(self, scan: Any, args: Sequence[str]) -> str:
        """Writes a scan as a `for`, and gives the tuple of its results."""

    def define_size(self, symbol: sympy.Symbol, number: str) -> str:
        """Gives the symbol this tensor's value from here on, and gives the tensor."""


def size_source(size: Dim) -> str:
    if is_static(size) or size.is_Atom:
        return str(size)
    kind = type(size).__name__
    terms = [size.base] * int(size.exp) if kind == "Pow" else size.args
    parts = list(map(size_source, terms))
    if kind in ("Max", "Min"):
        return f"{kind.lower()}([{', '.join(parts)}])"
    if kind not in _INFIX:
        raise untranslatable(size)
    return f"({_INFIX[kind].join(parts)})"


def shape_source(sizes: Sequence[Dim]) -> str:
    return f"[{', '.join(map(size_source, sizes))}]"
