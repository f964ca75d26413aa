"""How a value lies in time, and what an op's `stream` rule works with.

A rule gives the node for one chunk together with its `Flow`, so the two cannot disagree. All that is known about a
value's timing belongs in the `Flow`: a rule reads its arguments' flows, and states its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from seqx.exporter.ir.dims import TIME, Dim, axes_with, is_static, mentions, quotient, tidy
from seqx.exporter.ir.node import Node, walk_deep

LOOKS_AHEAD = "looks ahead in time"
MIXES_STEPS = f"mixes steps, so it {LOOKS_AHEAD}"


class NotStreamable(Exception):
    def __init__(self, node: Node, what: str) -> None:
        culprit = f"`{node.origin.call or node.op.name}` at {node.origin}" if node.origin.line else f"the {node.op}"
        super().__init__(f"{culprit} {what}")
        self.node = node


@dataclass(frozen=True)
class Flow:
    """Time is on one axis, and a chunk that starts at step p holds its part from p on."""

    axis: int
    length: Dim = TIME  # more than the chunk's, where it has a history in front
    # Where a reshape merged time with other axes: the size of those after it. None if the value is a broadcast along
    # the merged axis, which fits any order.
    inner: Dim = 1


SO_FAR = Flow(-1)  # describes the sequence up to the chunk's end


class Streamed(NamedTuple):
    node: Node
    flow: Flow | None  # None if it is the same in every chunk


class Slot(NamedTuple):
    """A state of the file: its value as the chunk begins, and a function that sets it for the next."""

    value: Node
    keep: "Keep"


class Keep(Protocol):
    def __call__(self, value: Node, /) -> None: ...


class CacheSlot(NamedTuple):
    """A cache and the chunk's steps, as the file lays them out. `keep` gives the cache in the model's layout."""

    past: Node
    steps: Node
    axis: int
    has_rows: bool
    keep: Callable[[Node], Node]


class Slots(Protocol):
    def carry(self, kind: str, initial: Node) -> Slot:
        """A value that is `initial` in the first chunk."""

    def cache(self, kind: str, steps: Node, axis: int, window: int | None) -> CacheSlot:
        """Room for the steps of a sequence that has time on this axis."""

    def position(self) -> Node:
        """How many steps came before this chunk."""


@dataclass(frozen=True)
class Chunk:
    whole: Node  # as it is computed on a whole sequence
    args: list[Node]  # for this chunk
    flows: list[Flow | None]  # of the arguments
    slots: Slots

    @property
    def node(self) -> Node:
        """The op as it is, on the chunk's arguments."""
        return self.whole if tuple(self.args) == self.whole.args else self.whole.op(*self.args)

    @property
    def axis(self) -> int | None:
        """On which the result has time."""
        return next(iter(axes_with(self.whole.shape, TIME)), None)

    def refusal(self, what: str) -> NotStreamable:
        return NotStreamable(self.whole, what)

    def streamed(self) -> Streamed:
        """By the op's own rule, if time bears on it."""
        node = self.whole
        axes, has_results = axes_with(node.shape, TIME), bool(node.op.result_types(node)) and _involves_time(node)
        if node.op.reads_length(node):
            raise self.refusal("uses the length of the whole sequence")
        if len(axes) > 1:
            raise self.refusal("has two time axes, and is not reduced over earlier steps alone")
        if SO_FAR in self.flows:
            if axes or has_results or any(flow not in (None, SO_FAR) for flow in self.flows):
                raise self.refusal(f"uses the last step for earlier ones, so it {LOOKS_AHEAD}")
            return Streamed(self.node, SO_FAR)
        return node.op.stream(self) if axes or has_results or any(self.flows) else Streamed(self.node, None)

    def step_by_step(self, otherwise: str = MIXES_STEPS) -> Streamed:
        """For an op that leaves time alone, which its `source_axes` show."""
        if not any(self.flows):
            raise self.refusal("depends on the length of the whole sequence")
        sources = None if self.axis is None else self.whole.op.source_axes(self.whole, self.axis)
        if self.axis is None or not sources:
            raise self.refusal(otherwise)
        return Streamed(self.node, replace(self.flow_along(sources, otherwise), axis=self.axis))

    def flow_along(self, sources: Sequence[int | None], otherwise: str = MIXES_STEPS) -> Flow:
        """The flow of the arguments, which must have time on these axes, and merged in one order."""
        moving = [(flow, axis) for flow, axis in zip(self.flows, sources, strict=False) if flow]
        inners = {flow.inner for flow, _ in moving} - {None}
        if not moving or len(inners) > 1 or any(flow.axis != axis for flow, axis in moving):
            raise self.refusal(otherwise)
        return replace(moving[0][0], inner=next(iter(inners), None))

    def new_flow(self) -> Flow:
        """For an op that has time although its arguments do not."""
        if self.axis is None or not covers_chunk(self.whole.shape[self.axis]):
            raise self.refusal("depends on the length of the whole sequence")
        return Flow(self.axis, self.whole.shape[self.axis])

    def constant_flow(self) -> Flow:
        """For a value that is the same at every step, where time may be merged with other axes."""
        size = TIME if self.axis is None else self.whole.shape[self.axis]
        length = size.coeff(TIME) not in (0, 1) and quotient(size, size.coeff(TIME))
        return Flow(self.axis or 0, length, None) if length and covers_chunk(length) else self.new_flow()

    def last_along(self, axis: int) -> Flow:
        """For an op along time: the flow of its last argument. No other may flow, nor share that axis."""
        *others, flow = self.flows
        if flow is None or flow.length != self.whole.args[-1].shape[axis] or any(others):
            raise self.refusal(MIXES_STEPS)
        return flow

    def require_one_step_each(self, count: Dim, expected: list[Flow | None]) -> None:
        """For a recurrent op, whose arguments must be plain sequences or have no time."""
        if count != TIME:
            raise self.refusal("does not take one step for each step of the input")
        if self.flows != expected:
            raise self.refusal(f"reads the whole sequence in each step, so it {LOOKS_AHEAD}")


def _involves_time(several: Node) -> bool:
    """Whether an op with several results has time anywhere. A loop of fixed count on the last step has none."""
    within = (*several.args, *walk_deep(several.op.inner))
    sizes = [*vars(several.op).values(), *(size for shape, _ in several.op.result_types(several) for size in shape)]
    return any(mentions(size, TIME) for size in sizes) or any(
        axes_with(node.shape, TIME) or node.op.reads_length(node) for node in within
    )


def covers_chunk(length: Dim) -> bool:
    history = tidy(length - TIME)
    return is_static(history) and history >= 0
