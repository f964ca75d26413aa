"""Discrete Fourier transforms along the last axis, on real and imaginary parts. In ONNX each is a fused op."""

from collections.abc import Sequence
from typing import ClassVar

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, floor_div, is_static, tidy
from seqx.exporter.ir.flow import LOOKS_AHEAD, Chunk, Streamed
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Sources, Type
from seqx.exporter.ir.ops.fused import Fused
from seqx.exporter.ir.targets import ScriptTarget
from seqx.ops.signatures import COMPLEX_FFT, INVERSE_REAL_FFT, REAL_FFT, Signature

_LARGEST_MATRIX = 1024  # beyond this size, a definition that multiplies by a matrix takes too much memory


class Fourier(Op):
    """Its last argument is a window, which multiplies the samples and gives the size. Nothing else scales them.

    A complex result has its real parts, and after them its imaginary ones.
    """

    signature: ClassVar[Signature]

    def width(self, size: Dim) -> Dim:
        return size

    def result(self, *args: Node) -> Type:
        return (*args[0].shape[:-1], tidy(self.width(args[-1].shape[0]))), args[0].dtype

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [*[axis] * len(node.args[:-1]), None] if axis < node.rank - 1 else None

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return not stacked[-1]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*(build.broadcast(part, (count, *node.args[0].shape)) for part in args[:-1]), args[-1])

    def stream(self, chunk: Chunk) -> Streamed:
        return chunk.step_by_step(f"transforms the whole sequence, so it {LOOKS_AHEAD}")

    def exact(self, node: Node) -> Node:
        inputs = {tensor.name: arg for tensor, arg in zip(self.signature.inputs, node.args, strict=True)}
        (size,) = node.args[-1].shape
        return Fused.of(self.signature, **inputs, direct=is_static(size) and size <= _LARGEST_MATRIX)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch_forms.{self.name}({', '.join(args)})"


class RealFft(Fourier):
    """Takes x and the window."""

    signature = REAL_FFT

    def width(self, size: Dim) -> Dim:
        return 2 * (floor_div(size, 2) + 1)


class InverseRealFft(Fourier):
    """Takes the two parts of `size // 2 + 1` bins, and the window."""

    signature = INVERSE_REAL_FFT


class ComplexFft(Fourier):
    """Takes the two parts and the window."""

    signature = COMPLEX_FFT

    def width(self, size: Dim) -> Dim:
        return 2 * size


def halves(spectrum: Node) -> tuple[Node, Node]:
    """The real and the imaginary parts of a transform's result."""
    axis, width = spectrum.rank - 1, spectrum.shape[-1]
    middle = width // 2 if is_static(width) else tidy(width / 2)
    return build.narrow(spectrum, axis, 0, middle), build.narrow(spectrum, axis, middle, width)
