"""The ops that exist only between the capture of a loop and its lifting."""

from seqx.exporter.ir.dims import Dim
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Type, Whole
from seqx.exporter.ir.ops.layout import Alias


class Captured(Whole):
    """A value from before the loop, which a step sees as a leaf."""

    def result(self, x: Node) -> Type:
        return x.shape, x.dtype


class AtStep(Whole):
    """Reaches the slice at `sign * index + offset`. The loop's index is its last argument."""

    axis: int
    sign: int
    offset: Dim

    @property
    def place(self) -> tuple[int, int, Dim]:
        return self.axis, self.sign, self.offset

    def steps_behind(self, other: "AtStep") -> Dim | None:
        """How many steps ago the other was where this is, if they walk the same way."""
        return (other.offset - self.offset) * self.sign if (self.axis, self.sign) == (other.axis, other.sign) else None


class Take(AtStep, Alias):
    def result(self, x: Node, index: Node) -> Type:
        return x.shape[: self.axis] + x.shape[self.axis + 1 :], x.dtype

    def simplified(self, x: Node, index: Node) -> Node | None:
        lag = self.steps_behind(put) if (put := x.as_(Put)) else None
        return None if not isinstance(lag, int) and lag != 0 else self(x.args[0], index) if lag else x.args[1]

    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return Put(*self.place)(source, value, node.args[-1])


class Put(AtStep):
    """Its first argument, with that slice replaced."""

    def result(self, x: Node, value: Node, index: Node) -> Type:
        return x.shape, x.dtype

    def simplified(self, x: Node, value: Node, index: Node) -> Node | None:
        return self(x.args[0], value, index) if x.op == self else None
