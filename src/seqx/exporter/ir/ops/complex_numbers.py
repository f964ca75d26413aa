"""The ops that make and take apart complex values. They last until `passes/complex_numbers` splits those in two."""

from collections.abc import Sequence

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Op, Sources, Type
from seqx.exporter.ir.ops.elementwise import Elementwise
from seqx.exporter.ir.ops.layout import Alias
from seqx.exporter.ir.targets import ScriptTarget


class Complex(Elementwise):
    """Of a real and an imaginary part."""

    def result(self, *parts: Node) -> Type:
        return super().result(*parts)[0], parts[0].dtype.to_complex()

    def simplified(self, real: Node, imag: Node) -> Node | None:
        values = build.fill_value(real), build.fill_value(imag)
        return None if None in values else build.full(complex(*values), *self.result(real, imag))


class ComplexView(Alias):
    """Another reading of the memory of complex numbers."""

    bounds = Op.bounds

    def result(self, z: Node) -> Type:
        return z.shape, z.dtype.to_real()

    def source_axes(self, node: Node, axis: int) -> Sources:
        return [axis] if axis < node.args[0].rank else None

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*args)


class Real(ComplexView):
    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return Complex.of(value, Imag()(source))

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.real({args[0]})"


class Imag(ComplexView):
    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return Complex.of(Real()(source), value)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.imag({args[0]}).resolve_neg()"


class Conj(ComplexView):
    def result(self, z: Node) -> Type:
        return z.shape, z.dtype

    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return self(value)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.conj_physical({args[0]})"


class AsPairs(ComplexView):
    """The two parts, on a new last axis."""

    def result(self, z: Node) -> Type:
        return (*z.shape, 2), z.dtype.to_real()

    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return FromPairs()(value)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.view_as_real({args[0]}.resolve_conj())"


class FromPairs(ComplexView):
    def result(self, z: Node) -> Type:
        return z.shape[:-1], z.dtype.to_complex()

    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return AsPairs()(value)

    def source(self, node: Node, out: ScriptTarget, args: Sequence[str]) -> str:
        return f"torch.complex({args[0]}[..., 0], {args[0]}[..., 1])"
