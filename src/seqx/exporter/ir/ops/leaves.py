"""The ops that take no arguments."""

import cmath
from collections.abc import Hashable, Sequence
from dataclasses import field
from typing import Any

import numpy as np
import torch

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import TIME, Dim, Shape, mentions
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Type, Whole
from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget, size_source


class Supplied(Whole):
    """A value that comes from outside the graph, or from outside a loop's step."""

    shape: Shape
    dtype: torch.dtype

    is_foldable = False

    def result(self) -> Type:
        return self.shape, self.dtype


class Input(Supplied):
    label: str

    def __str__(self) -> str:
        return f"input `{self.label}`"

    def stream(self, chunk: Chunk) -> Streamed:
        return Streamed(chunk.node, chunk.new_flow())


class Variable(Supplied):
    key: Hashable

    def __str__(self) -> str:
        return self.name


class Constant(Whole):
    """Compared by its place in memory or, if it is small, by its bits, in which -0.0 is not 0.0 and NaN is itself."""

    tensor: torch.Tensor = field(compare=False, repr=False)
    key: Hashable

    @classmethod
    def holding(cls, tensor: torch.Tensor) -> "Constant":
        small = tensor.numel() <= 1024
        key = np.array(tensor.flatten().tolist()).tobytes() if small else (tensor.data_ptr(), tensor.stride())
        return cls(tensor.detach(), (tensor.shape, tensor.dtype, key))

    def __str__(self) -> str:
        return self.name

    def result(self) -> Type:
        return tuple(self.tensor.shape), self.tensor.dtype


class Scalar(Whole):
    """Compared by its text, for the same reason."""

    value: Any = field(compare=False)
    text: str
    dtype: torch.dtype

    @classmethod
    def holding(cls, value: Any, dtype: torch.dtype) -> "Scalar":
        """The number that a tensor of this type would hold: rounded, or wrapped around."""
        if dtype is torch.bool:
            value = bool(value)
        elif dtype.is_floating_point:
            with np.errstate(over="ignore"):
                value = float(np.dtype(f"f{dtype.itemsize}").type(value))
        elif dtype.is_complex:
            value = complex(value)
        else:
            limits = torch.iinfo(dtype)
            value = (int(value) - limits.min) % 2**limits.bits + limits.min
        return cls(value, repr(value), dtype)

    def __str__(self) -> str:
        return self.text

    def result(self) -> Type:
        return (), self.dtype

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        number = self.text if cmath.isfinite(self.value) else f"float('{self.text}')"
        return f"torch.tensor({number}, dtype={self.dtype})"


class Size(Whole):
    """The value of an integer formula in batch and time."""

    formula: Dim

    def result(self) -> Type:
        return (), torch.int64

    def reads_length(self, node: Node) -> bool:
        return mentions(self.formula, TIME)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.number(self.formula)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.tensor({size_source(self.formula)}, dtype={node.dtype})"


class Iota(Whole):
    length: Dim

    def result(self) -> Type:
        return (self.length,), torch.int64

    def stream(self, chunk: Chunk) -> Streamed:
        flow = chunk.new_flow()
        return Streamed(ops.Add.of(chunk.node, chunk.slots.position()), flow)

    def onnx(self, node: Node, out: OnnxTarget) -> Any:
        return out.writer.op("Range", *map(out.writer.number, (0, self.length, 1)))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.arange({size_source(self.length)})"
