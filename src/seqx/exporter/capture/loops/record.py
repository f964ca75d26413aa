"""The record of a Python loop, of which only a few steps are run.

Within a step, whatever comes from outside it is an opaque leaf: `captured` from before the loop, or a variable for
"the n-th value made `age` steps ago". So once the loop is steady, its steps give the very same nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType

import torch

from seqx.exporter.capture.tensors import Cell, Traced
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, Dim, is_static, mentions
from seqx.exporter.ir.node import Node, Origin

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


def is_over_rows(count: Dim) -> bool:
    return not is_static(count) and count.free_symbols == {BATCH}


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
    frame: FrameType | None = None  # that runs it
    computes_with_index: bool = False
    picked: int = 0  # the most steps that the model took from one end of a list of them, once it had ended
    loops_in_rows: tuple["Loop", ...] = ()  # if it ran for one row of a batch: all that have, up to itself

    @property
    def is_over_time(self) -> bool:
        return mentions(self.count, TIME) and self.count.free_symbols <= {BATCH, TIME}

    @property
    def is_over_rows(self) -> bool:
        return is_over_rows(self.count)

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
