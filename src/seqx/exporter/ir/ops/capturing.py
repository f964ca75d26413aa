"""The ops that exist only between the capture of a loop and its lifting."""

from collections.abc import Sequence
from dataclasses import replace

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Axes, Dim
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.ops.base import Type, Whole
from seqx.exporter.ir.ops.layout import Alias


class _Mark(Whole):
    def result(self, x: Node) -> Type:
        return x.shape, x.dtype

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return True

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        return self(*args)


class Captured(_Mark):
    """A value from before the loop, which a step sees as a leaf."""


class OfRow(_Mark):
    """A value that one step of a loop over `count` rows has left behind."""

    row: int
    count: Dim
    place: int | None = None  # among the values of that step, of which two may be equal by chance

    is_foldable = False


class PutRow(Whole):
    """Its first argument, after one step of a loop over rows has written the second to it."""

    row: int
    axis: int

    is_foldable = False

    def result(self, x: Node, value: Node) -> Type:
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

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return not stacked[-1]

    def _stacked_under(self, x: Node) -> tuple["AtStep", Node, Axes, Axes]:
        """The op for the source of a stacked view, that source, and the axes of the view and of its slice.

        A loop is lifted only if it reads and writes its carry itself, and not a view of it.
        """
        source, axes = build.unviewed(x)
        if (axis := axes[self.axis + 1]) is None:
            source, axes, axis = x, tuple(range(x.rank)), self.axis + 1
        rest = tuple(other and other - (other > axis) for other in axes if other != axis)
        return replace(self, axis=axis), source, axes, rest


class Take(AtStep, Alias):
    def result(self, x: Node, index: Node) -> Type:
        return x.shape[: self.axis] + x.shape[self.axis + 1 :], x.dtype

    def simplified(self, x: Node, index: Node) -> Node | None:
        lag = self.steps_behind(put) if (put := x.as_(Put)) else None
        return None if not isinstance(lag, int) and lag != 0 else self(x.args[0], index) if lag else x.args[1]

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        take, source, _, rest = self._stacked_under(args[0])
        return build.view(take(source, args[1]), rest)

    def written_back(self, node: Node, source: Node, value: Node) -> Node:
        return Put(*self.place)(source, value, node.args[-1])


class Put(AtStep):
    """Its first argument, with that slice replaced."""

    def result(self, x: Node, value: Node, index: Node) -> Type:
        return x.shape, x.dtype

    def simplified(self, x: Node, value: Node, index: Node) -> Node | None:
        return self(x.args[0], value, index) if x.op == self else None

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        x, value = (build.broadcast(new, (count, *old.shape)) for new, old in zip(args[:2], node.args, strict=False))
        put, source, axes, rest = self._stacked_under(x)
        return build.view(put(source, build.undo_view(value, rest, source.rank - 1), args[2]), axes)
