"""The record of a Python loop over time, of which only a few steps are run.

Within a step, whatever comes from outside it is an opaque leaf: `captured` from before the loop, or a variable for
"the n-th value made `age` steps ago". So once the loop is steady, its steps give the very same nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from seqx.exporter.capture.tensors import Cell, Refusal, Traced
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, tidy, with_size
from seqx.exporter.ir.node import Node, Origin, walk
from seqx.exporter.ir.stacking import stack
from seqx.exporter.ir.unify import Unifier

LONGEST_QUEUE = 32


@dataclass(frozen=True)
class Carried:
    """A value from an earlier step, seen within the loop."""

    loop: "Loop"
    ordinal: int
    age: int


@dataclass(frozen=True)
class Left:
    """A value from one step, seen after the loop."""

    loop: "Loop"
    step: int
    ordinal: int


@dataclass(frozen=True)
class Collected:
    """One value from every step, stacked. The first step may have added none."""

    loop: "Loop"
    ordinals: tuple[int | None, ...]


def role(node: Node) -> object:
    return node.op.key if isinstance(node.op, ops.Variable) else None


@dataclass(eq=False)
class Loop:
    count: Dim
    origin: Origin
    index: Node = field(default_factory=lambda: build.variable((), torch.int64))
    steps: list[list[Node]] = field(default_factory=list)  # each finished step's values
    touched: list[Traced | Cell] = field(default_factory=list)  # in the running step
    measured: set[Node] = field(default_factory=set)  # values whose size the model read, or cut to
    filling: bool = False  # a queue was not yet full in the running step
    asks_for_last: bool = False  # then one more step is run, as the last
    is_last: bool = False
    finished: bool = False

    @property
    def now(self) -> tuple["Loop", int]:
        return self, len(self.steps)

    def capture(self, node: Node) -> Node:
        return ops.Captured()(node)

    def value_of(self, cell: Cell, step: int) -> Node:
        age = len(self.steps) - step
        if age == 0:
            return cell.node
        key = Left(self, step, cell.ordinal) if self.finished else Carried(self, cell.ordinal, age)
        return build.variable(cell.node.shape, cell.node.dtype, key)

    def end_step(self, values: Sequence[Node]) -> None:
        """Give every tensor of this step a cell of its own. `values` are those of `touched`."""
        cells: dict[Cell, None] = {}
        born = {item.cell for item in self.touched if isinstance(item, Traced) and item.recipe is None}
        for item, value in zip(self.touched, values, strict=True):
            if isinstance(item, Traced) and item.recipe is not None:
                frozen = "" if item.cell in born else "writes through a view from an earlier step. Index afresh"
                item.cell, item.recipe = Cell(value, self.now, frozen=frozen, memory=item.cell.memory), None
            cells[item.cell if isinstance(item, Traced) else item] = None
        for ordinal, cell in enumerate(cells):
            cell.ordinal = ordinal
        self.steps.append([cell.node for cell in cells])
        self.touched = []


def _leftovers(node: Node) -> list[Left]:
    return [key for key in map(role, walk([node])) if isinstance(key, Left)]


def _find_run(parts: Sequence[Node]) -> slice | None:
    """The first stretch of a list that has one element for each step of a loop."""
    leftovers = [_leftovers(part) for part in parts]
    early = [(place, key) for place, keys in enumerate(leftovers) for key in keys if key.step < len(key.loop.steps) - 1]
    if not early:
        return None
    place, anchor = early[0]
    last = len(anchor.loop.steps) - 1

    def has(place: int, step: int) -> bool:
        return 0 <= place < len(parts) and any((key.loop, key.step) == (anchor.loop, step) for key in leftovers[place])

    if anchor.step <= 1 and all(has(place + step - anchor.step, step) for step in range(anchor.step, last + 1)):
        return slice(place, place + last - anchor.step + 1)
    if all(has(place - 1 + last - step, step) for step in range(1, last + 1)):
        return slice(place - 1, place + last - 1 + has(place - 1 + last, 0))
    raise Refusal(
        "joins only some steps of a loop. Append one value in every step (a `.clone()`, if an earlier step made it), "
        "stack them all, then slice"
    )


def _as_sequence(run: Sequence[Node]) -> Node:
    """A run as one tensor with the steps on axis 0. Each element may be the same function of its step's values."""
    columns: dict[Node, list[Left]] = {}
    for element in run:
        unifier = Unifier(lambda node: isinstance(role(node), Left), lambda _, node: isinstance(role(node), Left))
        if not unifier.match(run[-1], element) or element.shape != run[-1].shape:
            raise Refusal("joins steps of a loop that were treated differently. Do that work inside the loop")
        for pattern, value in unifier.matched.items():
            if isinstance(key := role(value), Left):
                columns.setdefault(pattern, []).append(key)
    given = {pattern: _collect(pattern, keys) for pattern, keys in columns.items() if len(set(keys)) > 1}
    stacked = stack([run[-1]], given, next(iter(given.values())).shape[0])
    if stacked is None:
        raise Refusal("applies an operation to each step of a finished loop. Stack the steps first")
    return stacked[0]


def _collect(value: Node, keys: list[Left]) -> Node:
    loop, backward = keys[0].loop, keys[0].step > keys[-1].step
    keys = keys[::-1] if backward else keys
    skipped = keys[0].step
    steps = [key.step for key in keys if key.loop is loop]
    if skipped > 1 or steps != list(range(skipped, len(loop.steps))):
        raise Refusal("joins steps of a loop out of order. Stack them in order, then index the result")
    key = Collected(loop, (*[None] * skipped, *(key.ordinal for key in keys)))
    sequence = build.variable((tidy(loop.count - skipped), *value.shape), value.dtype, key)
    return ops.Flip(0)(sequence) if backward else sequence


def merge_steps(sequence: Node, axis: int) -> Node:
    """The steps, from axis 0, laid end to end along an axis of their own."""
    count, *shape = sequence.shape
    return build.reshape(build.move_axis(sequence, 0, axis), with_size(tuple(shape), axis, count * shape[axis]))


def join_steps(parts: list[Node], axis: int, new_axis: bool, running: Loop | None) -> Node | None:
    """`torch.stack` or `torch.cat` of a list that a loop filled. None for any other list."""
    if running or _find_run(parts) is None:
        return None
    axis %= parts[0].rank + new_axis
    pieces = []
    while parts:
        run = _find_run(parts) or slice(len(parts), len(parts))
        pieces += [build.unsqueeze(part, axis) if new_axis else part for part in parts[: run.start]]
        if parts[run]:
            sequence = _as_sequence(parts[run])
            pieces.append(build.move_axis(sequence, 0, axis) if new_axis else merge_steps(sequence, axis))
        parts = parts[run.stop :]
    return build.concat([build.cast(piece, pieces[-1].dtype) for piece in pieces], axis)
