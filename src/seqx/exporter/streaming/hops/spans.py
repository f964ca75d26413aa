"""Which steps of a value one call holds, and which steps of its arguments those read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import TIME, Dim, quotient, tidy, with_size
from seqx.exporter.ir.flow import Flow
from seqx.exporter.ir.node import Node


class Span(NamedTuple):
    """Of a value with k steps a hop, in a call for the hops p to q: its steps from `k p + start` to `k q + stop`."""

    start: int
    stop: int

    @classmethod
    def late_by(cls, delay: int) -> "Span":
        return cls(-delay, -delay)

    def size(self, per_hop: int) -> Dim:
        return tidy(per_hop * TIME + self.stop - self.start)

    def with_(self, other: "Span") -> "Span":
        return Span(min(self.start, other.start), max(self.stop, other.stop))


@dataclass(frozen=True, eq=False)
class Reach:
    """Step i of a result reads the steps of `source` from `(i down + first) / up` to `(i down + last) / up`.

    Every change of rate, look-ahead and crop is one of these, and so are the delays and states that follow from it.
    """

    source: Node
    first: int = 0
    last: int = 0
    up: int = 1
    down: int = 1
    pads: bool = False  # a step that the source lacks counts as padding

    @property
    def is_same_step(self) -> bool:
        return (self.first, self.last, self.up, self.down) == (0, 0, 1, 1)

    def stop(self, stop: Any) -> Any:
        return ((stop - 1) * self.down + self.last) // self.up + 1

    def span(self, span: Span) -> Span:
        return Span(-(-(span.start * self.down + self.first) // self.up), self.stop(span.stop))

    def delay(self, of_source: int) -> int:
        """The least that the result can have."""
        return -((-of_source * self.up - 1 - self.last) // self.down + 1)


def apart(x: Node, flow: Flow, steps: Dim) -> tuple[Node, int]:
    """With time on an axis of its own, where a reshape had merged it with others. And that axis."""
    axis = flow.axis
    if x.shape[axis] == steps:
        return x, axis
    outer = quotient(x.shape[axis], steps * flow.inner)
    return build.reshape(x, (*x.shape[:axis], outer, steps, flow.inner, *x.shape[axis + 1 :])), axis + 1


def together(x: Node, like: Node, flow: Flow) -> Node:
    """The reverse, for the value that `like` was before it gained or lost steps."""
    if x.rank == like.rank:
        return x
    outer, steps, inner = x.shape[flow.axis : flow.axis + 3]
    return build.reshape(x, with_size(like.shape, flow.axis, outer * steps * inner))


def cut(x: Node, flow: Flow, per_hop: int, held: Span, wanted: Span) -> Node:
    if held == wanted:
        return x
    steps, axis = apart(x, flow, held.size(per_hop))
    first = wanted.start - held.start
    return together(build.narrow(steps, axis, first, first + wanted.size(per_hop)), x, flow)
