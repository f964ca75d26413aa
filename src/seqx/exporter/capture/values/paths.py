"""Runs a region once for each way in which its tests of values can go, and merges what the runs leave."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import reduce
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from seqx.errors import SeqxError
from seqx.exporter.capture.location import error_line, is_deliberate
from seqx.exporter.capture.loops.step_lists import Watched
from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.tensors import Cell, Traced
from seqx.exporter.capture.values.held_state import Contents, HeldState
from seqx.exporter.capture.values.merging import UNSET, Merger, Unmergeable, select
from seqx.exporter.capture.values.regions import Region
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node

if TYPE_CHECKING:
    from seqx.exporter.capture.values.reading import ValueReader

_MOST_PATHS = 64
_DIFFER = (
    "branches on a tensor's value, and its sides leave {} different in shape, type or kind. "
    "Make them alike, or do that outside the branch"
)


class _Leave(BaseException):
    """Stands for a `return`."""


@dataclass
class _Path:
    planned: list[bool]  # the first answers. Any later one is True, and leaves a path to be run with False.
    tests: dict[Node, tuple[Traced, bool]] = field(default_factory=dict)  # each with its answer
    is_examples: bool = True  # the example itself goes this way
    result: Any = UNSET
    variables: dict[str, Any] = field(default_factory=dict)
    contents: Contents = field(default_factory=dict)
    cells: dict[Cell, tuple[Node, Any]] = field(default_factory=dict)  # each with what the ledger knows of it
    twins: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # as they were before each write


class Paths:
    """The rewritten code sets its variables from `variables` before each call of `another`, and after the last."""

    def __init__(self, reader: "ValueReader", region: Region, frame: FrameType, names: tuple[str, ...]) -> None:
        self.region, self.loops, self._reader, self._frame, self._names = region, reader.running, reader, frame, names
        self.variables, self.returns, self.result = self._read_variables(), False, None
        self._born, self._modules, self._finished_loops = Cell.count(), list(reader.modules), len(reader.loops)
        self._state, self._pending, self._done = self._held_state(), [_Path([])], list[_Path]()
        self._originals: dict[Cell, tuple[Node, Any, Any]] = {}
        self._count, self._error = 0, Exception()

    def _read_variables(self) -> dict[str, Any]:
        code = self._frame.f_code
        own, values = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}, self._frame.f_locals
        spaces = {name: values if name in own else self._frame.f_globals for name in self._names}
        return {name: space[name] for name, space in spaces.items() if name in space}

    def _held_state(self) -> HeldState:
        def mark(value: Any) -> Hashable:
            if type(value) is Traced:
                return id(value), id(value.cell), id(value.recipe)
            return (reader.sizes.formula(value),) if type(value) in SYMBOLIC else None

        reader = self._reader
        with reader.building("if"):
            names = {(0, name): value for name, value in self._frame.f_locals.items() if not name.startswith("__seqx")}
            return HeldState(names | reader.reach.roots(), reader.reach, mark)

    # What the reader asks, while a path runs.

    @property
    def tests(self) -> dict[Node, tuple[Traced, bool]]:
        return self._path.tests

    def answer(self, test: Node, truly: bool) -> bool:
        path, place = self._path, len(self._path.tests)
        if place == len(path.planned):
            self._pending.append(_Path([*path.planned, False]))
            path.planned.append(True)
        if self._count + len(self._pending) > _MOST_PATHS:
            self._reader.refuse(
                "repeats or branches for as long as a tensor's value says, in more ways than a graph can hold. "
                "Take a fixed number of steps, and keep finished values with `torch.where`"
            )
        path.tests[test] = self._reader.wrap(test, torch.tensor(truly)), path.planned[place]
        path.is_examples &= truly == path.planned[place]
        return path.planned[place]

    def before_write(self, cell: Cell, twin: torch.Tensor | None) -> None:
        if cell.serial < self._born:
            self._originals.setdefault(cell, (cell.node, cell.written_in, self._reader.ledger.contents_of(cell)))
            if twin is not None:
                self._path.twins.append((twin, twin.clone()))

    # What the rewritten code calls.

    def another(self) -> bool:
        if self._pending:
            self._path, self._count = self._pending.pop(), self._count + 1
            return True
        if not self._done:
            raise self._error
        moved, grown = self._held_state().since(self._state)
        if moved or grown:
            self._reader.refuse(
                f"branches on a tensor's value, and a side changes `{moved or 'a list'}` in a way that seqx cannot "
                "undo. Keep that in a variable or an attribute, or write `torch.where(condition, a, b)`"
            )
        self._merge()
        del self._frame
        return False

    def leave(self, result: Any) -> NoReturn:
        self._path.result = result
        raise _Leave

    def __enter__(self) -> None:
        self._reader.active.append(self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        reader = self._reader
        rejects = isinstance(error, Exception) and not isinstance(error, SeqxError) and is_deliberate(error)
        if error is not None and not isinstance(error, _Leave) and not (rejects and not reader.error):
            reader.active.pop()
            if isinstance(error, Exception) and not isinstance(error, SeqxError) and self._path.tests:
                reader.widen_for(error)
                cause = str(error).partition("\n")[0]
                reader.refuse(
                    f"fails when both sides of a branch are traced: {kind.__name__}: {cause}", error_line(error)
                )
            return False
        if reader.running != self.loops:
            reader.refuse("leaves a loop early, by a tensor's value. Run every step, and mask the unwanted ones")
        if isinstance(error, Exception):
            reader.require(None, error_line(error))
            self._error, reader.modules[:] = error, self._modules
        else:
            self._done.append(self._path)
        reader.active.pop()
        self._undo(self._path)
        return True

    def _undo(self, path: _Path) -> None:
        reader = self._reader
        path.variables, path.contents = self._read_variables(), self._state.undo()
        with reader.building("if"):
            for cell, (node, written_in, contents) in self._originals.items():
                path.cells[cell] = reader.contents(cell), reader.ledger.contents_of(cell)
                cell.node, cell.written_in = node, written_in
                reader.ledger.set_contents(cell, contents)
            earlier, path.twins = path.twins, [(twin, twin.clone()) for twin, _ in path.twins]
            for twin, values in reversed(earlier):
                twin.copy_(values)

    def _merge(self) -> None:
        reader, paths = self._reader, self._done
        taken = next((place for place, path in enumerate(paths) if path.is_examples), 0)
        with reader.building("if"):
            conditions = [all_of(reader, path.tests) for path in paths]
            for cell in self._originals:
                untouched = reader.contents(cell), reader.ledger.contents_of(cell)
                nodes, contents = zip(*(path.cells.get(cell, untouched) for path in paths), strict=True)
                reader.store(cell, select(conditions, nodes))
                reader.ledger.set_contents(cell, *contents)
            for twin, values in paths[taken].twins:
                twin.copy_(values)
        merger = Merger(reader, conditions, taken, self._state.mutable)
        self._merge_containers(merger)
        self._merge_variables(merger)
        try:
            self.result = merger.merged([path.result for path in paths])
        except Unmergeable:
            reader.plan.widen(self.region, _DIFFER.format("its result"))
        self.returns = self.result is not UNSET
        # A loop lets one tensor grow by `cat` in each step. That is the merged one, and the sides' own are gone.
        spent = {id(tensor) for tensor in merger.joined if tensor.cell.serial > self._born}
        for loop in reader.running if spent else ():
            loop.touched[:] = [item for item in loop.touched if id(item) not in spent]
        reader.integers |= dict.fromkeys(merger.integers, self.region)

    def _merge_containers(self, merger: Merger) -> None:
        state, ran_loops = self._state, len(self._reader.loops) > self._finished_loops
        for key in dict.fromkeys(key for path in self._done for key in path.contents):
            try:
                if ran_loops and len(self._done) > 1 and isinstance(state.containers[key], Watched):
                    raise Unmergeable
                state.put({key: merger.contents([path.contents.get(key, state.before[key]) for path in self._done])})
            except Unmergeable:
                self._reader.plan.widen(self.region, _DIFFER.format("a list or an attribute"))

    def _merge_variables(self, merger: Merger) -> None:
        """One that cannot be merged is left unbound. Most are never read again, and a read widens the region."""
        self.variables = {}
        for name in self._names:
            try:
                if (value := merger.merged([path.variables.get(name, UNSET) for path in self._done])) is not UNSET:
                    self.variables[name] = value
            except Unmergeable:
                self._reader.unbound[name] = self.region, _DIFFER.format(f"`{name}`")


def all_of(reader: "ValueReader", tests: dict[Node, tuple[Traced, bool]]) -> Node:
    """Whether every test goes as it was answered."""
    nodes = [reader.read(test) if answer else ops.LogicalNot.of(reader.read(test)) for test, answer in tests.values()]
    return reduce(ops.LogicalAnd.of, nodes) if nodes else build.scalar(True, torch.bool)
