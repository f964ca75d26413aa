"""What a captured loop iterates over, and how its steps are run."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from seqx.exporter.capture.loops import appending, fixed_counts
from seqx.exporter.capture.loops.iteration import Iteration
from seqx.exporter.capture.loops.plan import LoopPlan
from seqx.exporter.capture.loops.python_state import Reach
from seqx.exporter.capture.loops.record import LONGEST_QUEUE, Loop, is_over_rows
from seqx.exporter.capture.loops.row_nodes import ROWS_RUN, row_index
from seqx.exporter.capture.loops.rows import RowLoop, seen_from
from seqx.exporter.capture.loops.step_index import Step
from seqx.exporter.capture.loops.step_lists import Missing, StepLists, Watched
from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.tensors import Cell, Traced
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir.dims import BATCH, TIME, Dim, bind, is_static, tidy

_MOST_STEPS = LONGEST_QUEUE + 3


class Steps:
    """A range, or the slices of a tensor. Iterating it captures a loop."""

    def __init__(self, runner: "LoopRunner", count: Dim, item: Callable[[Any], Any]) -> None:
        self.runner, self.count, self._item = runner, tidy(runner.tracer.sizes.formula(count)), item

    @property
    def length(self) -> Any:
        return self.runner.tracer.sizes.symint(self.count)

    @property
    def is_fixed(self) -> bool:
        return is_static(self.count)

    def unrolled(self) -> list[Any]:
        return [self._item(step) for step in range(self.count)]

    def __iter__(self) -> Iterator[Any]:
        if self.is_fixed and (self.runner.tracer.loop or self.count < fixed_counts.SHORTEST):
            return iter(self.unrolled())
        return (self._item(step) for step in self.runner.run(self.count))

    def __eq__(self, other: object) -> NoReturn:
        self.runner.tracer.refuse("compares a sequence of steps in Python. Compare its length")

    __hash__ = object.__hash__

    def __reversed__(self) -> "Steps":
        return Steps(self.runner, self.count, lambda step: self._item(self.length - 1 - step))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self._item(key + self.length if isinstance(key, int) and key < 0 else key)
        if key == slice(None, None, -1):
            return reversed(self)
        start, stop = key.start or 0, key.stop or 0
        if key.step not in (None, 1) or not isinstance(start + stop, int) or start < 0 or stop > 0:
            self.runner.tracer.refuse("takes an unusual slice of a sequence of steps. Slice the tensor instead")
        return Steps(self.runner, self.count - start + stop, lambda step: self._item(step + start))

    def __len__(self) -> int:
        # list() and tuple() ask for this as a size hint, and go on without one after a TypeError.
        raise TypeError("a sequence of steps has no fixed length")


class LoopRunner:
    """Runs the steps of each loop until they repeat."""

    def __init__(self, tracer: Tracer, reach: Reach, plan: LoopPlan | None = None) -> None:
        self.tracer, self._reach, self.plan = tracer, reach, plan or LoopPlan()
        self.lists = StepLists(tracer, self)
        self._last: list[Traced | Cell] = []  # what the latest step touched

    def varies(self, size: Any) -> bool:
        """With the batch and the length, or with the values in the row that is running."""
        rows = self.tracer.rows
        own = [node.op.symbol for node in rows.counts.values()] if isinstance(rows, RowLoop) else []  # type: ignore[attr-defined]
        symbols: set[Any] = getattr(self.tracer.sizes.formula(size), "free_symbols", set())
        return bool(symbols) and symbols <= {TIME, BATCH, *own}

    def captures(self, count: Any, walks_a_tensor: bool = True) -> bool:
        """Whether a loop of so many steps, if the model began one here, would be captured and not unrolled."""
        if not isinstance(count, int):
            return self.varies(count)
        if count < fixed_counts.SHORTEST or not (walks_a_tensor or fixed_counts.may_walk_a_tensor(count)):
            return False
        if (outer := self.tracer.loop) and is_static(outer.count) and outer.count < count:
            self.tracer.refuse(f"starts a longer loop, so the one at {outer.origin.line} must be unrolled")
        return not outer and self.plan.lifts_here()

    def length_of(self, items: Watched) -> Any:
        """The true length of a list that loops fill."""
        length, per_step = len(self.lists.whole(items)), self.lists.missing(items).per_step
        length += sum(each * (loop.count - len(loop.steps)) for loop, each in per_step.items() if loop.finished)
        filling = [loop for loop in self.tracer.running if loop in per_step]
        if not filling:
            return self.tracer.sizes.symint(tidy(length))
        if [per_step[loop] for loop in filling] != [1]:
            self.tracer.refuse("takes the length of a list that a loop fills unevenly. Use the step index")
        return Step(self.tracer, filling[0], 1, length - len(filling[0].steps))

    def as_steps(self, items: Watched) -> Steps | None:
        loops, recorded = list(self.lists.missing(items).per_step.elements()), items.recorded()
        if len(loops) == 1 and loops[0].is_over_rows and loops[0].finished and len(recorded) == ROWS_RUN:
            return Steps(self, loops[0].count, partial(self._of_this_row, list(self.lists.whole(items))))
        stacked = self._stacked(items)
        return None if stacked is None else Steps(self, stacked.shape[0], partial(self._item_of, stacked))

    def _of_this_row(self, rows: list[Any], step: Any) -> Any:
        if not (isinstance(step, Step) and step.loop.is_over_rows and step.is_plain):
            self.tracer.refuse("reads a list of rows out of order. Stack them, and index the tensor")
        return rows[len(step.loop.steps)]

    def _item_of(self, stacked: torch.Tensor, step: Any) -> torch.Tensor:
        return step.slice_of(stacked, 0) if isinstance(step, Step) else stacked[step]

    def few_steps(self, items: Watched, key: slice) -> list[torch.Tensor] | None:
        start, stop = key.start or 0, key.stop
        if key.step not in (None, 1) or not all(type(bound) is int for bound in (start, stop or 0)):
            return None
        is_at_one_end = start < 0 if stop is None or stop < 0 else start >= 0
        if not is_at_one_end or (stacked := self._stacked(items)) is None:
            return None
        part = stacked[key]
        return [part[place] for place in range(part.shape[0])] if isinstance(part.shape[0], int) else None

    def _stacked(self, items: Watched) -> torch.Tensor | None:
        """A finished list of steps as one tensor, if the plan is to use it so."""
        loops, recorded = self.lists.missing(items).per_step, items.recorded()
        if not loops or not all(loop.finished and not loop.is_over_rows for loop in loops):
            return None
        alike = all(type(item) is Traced for item in recorded) and len({item.dtype for item in recorded}) == 1
        if not alike or not self.plan.stacks_lists():
            return None
        with seen_from(self.tracer, None):
            stacked = torch.stack(list(self.lists.whole(items)))
        stacked.cell.frozen = "writes into an item of a list of steps. Make a new tensor"  # type: ignore[attr-defined]
        return stacked

    def run(self, count: Dim, frame: FrameType | None = None) -> Iterator[Step]:
        """`frame` is the one that loops, if it does not take the steps itself."""
        return (self._run_rows if is_over_rows(count) else self._run_steps)(count, frame)

    def _begin(self, loop: Loop, unfinished: Loop | None, frame: FrameType | None) -> Iteration:
        if unfinished:
            self.tracer.refuse(
                f"starts a loop over {'the batch' if loop.is_over_rows else 'time'} while the one at "
                f"{unfinished.origin.line} is unfinished. "
                "Write an inner loop with tensor operations such as cumsum, and do not `break`"
            )
        with self.tracer.building("loop"):
            iteration = Iteration(self.lists, self._reach, Counter([loop]), partial(self._mark, loop), frame)
        loop.frame = iteration.frame
        return iteration

    def _run_rows(self, count: Dim, frame: FrameType | None) -> Iterator[Step]:
        tracer = self.tracer
        with tracer.building("loop"):
            loop = RowLoop(count, tracer.origin("loop"), row_index(count), around=tracer.loop)
        iteration, tracer.rows = self._begin(loop, tracer.rows, frame), loop
        tracer.loops.append(loop)
        tracer.sizes.require(count >= 1, loop.origin.line)
        for _ in range(ROWS_RUN):
            yield Step(tracer, loop)
            if tracer.loop is not loop.around:
                tracer.refuse("leaves a loop early. Run every step, and mask the unwanted ones")
            with tracer.building("loop"):
                loop.end_row(tracer)
                moved = iteration.after_item()
        iteration.finish(moved)
        loop.finished, loop.frame, tracer.rows = True, None, None

    def _run_steps(self, count: Dim, frame: FrameType | None) -> Iterator[Step]:
        tracer = self.tracer
        with tracer.building("loop"):
            loop = Loop(count, tracer.origin("loop"))
        iteration, tracer.loop = self._begin(loop, tracer.loop, frame), loop
        if tracer.rows:
            loop.loops_in_rows = (*(other for other in tracer.loops if other.loops_in_rows), loop)
        moved, repeats, steps_at_one = None, False, tracer.sizes.hint(bind(count, {TIME: 1}))
        while len(loop.steps) < 3 or ((moved or loop.filling or not repeats) and len(loop.steps) < _MOST_STEPS):
            loop.filling, tracer.ledger.past_one_step = False, len(loop.steps) >= steps_at_one
            yield Step(tracer, loop)
            moved, repeats = self._end_step(loop, iteration), appending.repeats(loop)
        if not repeats:
            tracer.refuse(
                f"has a loop in which {f'`{moved}`' if moved else 'its work'} never settles into the same step. "
                "Keep counters in tensors or compute them from the step index, and collect outputs in a list"
            )
        iteration.finish(moved)
        if loop.asks_for_last:
            loop.is_last = True
            yield Step(tracer, loop)
            self._end_step(loop, None)
        if is_static(count) and not fixed_counts.is_worth_lifting(loop):
            tracer.refuse("has a loop that is no plain walk along a tensor, so it must be unrolled")
        if is_static(count) and moved:
            tracer.refuse(f"has a loop in which `{moved}` changes from step to step in Python")
        loop.finished, loop.frame, tracer.loop, tracer.ledger.past_one_step = True, None, None, False
        tracer.loops.append(loop)
        with tracer.building("cat"):
            for place in appending.growing(loop):
                if not loop.measured.isdisjoint(values[place] for values in loop.steps[-2:]):
                    what = "measures or slices a tensor that grows in a loop. Append to a list, and stack it"
                    self.lists.doubt([loop], what)
                tensor = next(item for item in self._last if isinstance(item, Traced) and item.cell.ordinal == place)
                grown = tracer.ledger.copied(tensor, tracer.wrap(appending.fully_grown(loop, place)))
                # The model holds this very object, so it must take on the full length.
                torch.utils.swap_tensors(tensor, grown)

    def _end_step(self, loop: Loop, iteration: Iteration | None) -> str | None:
        self._last = loop.touched
        with self.tracer.building("loop"):
            loop.end_step([item.node if isinstance(item, Cell) else self.tracer.read(item) for item in loop.touched])
            return iteration.after_item(sets_up=len(loop.steps) == 1) if iteration else None

    def follow(self, items: list[Any], missing: Missing) -> Iterator[Any]:
        """The items of a list of steps. The join sees to it that their tensors were treated alike."""
        with self.tracer.building("loop"):
            iteration = Iteration(self.lists, self._reach, missing.per_step, partial(self._mark, None))
        moved = None
        for item in items:
            yield item
            with self.tracer.building("loop"):
                moved = iteration.after_item()
        iteration.finish(moved if len(items) > 1 else None)

    def _mark(self, loop: Loop | None, value: Any) -> Hashable:
        """Equal for the values that play one part in successive steps."""
        if type(value) is Traced:
            if loop is None:
                return "a tensor"
            if isinstance(loop, RowLoop):
                is_of_a_row = any(id(value) in other.left for other in self.tracer.loops if isinstance(other, RowLoop))
                return "a tensor" if is_of_a_row else id(value)
            writer, step = value.cell.written_in or (None, 0)
            age = len(loop.steps) - step
            return (value.cell.ordinal, age) if writer is loop else id(value)
        if type(value) is Step:
            return (value.sign, value.offset) if value.loop is loop else "a step"
        return (self.tracer.sizes.formula(value),) if type(value) in SYMBOLIC else None
