"""What a loop over a symbolic length iterates over, and the opaque index that it yields."""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial, partialmethod
from typing import Any, NoReturn

import torch

from seqx.errors import ExportError
from seqx.exporter.capture.loops import appending
from seqx.exporter.capture.loops.iteration import Iteration
from seqx.exporter.capture.loops.plan import LoopPlan
from seqx.exporter.capture.loops.python_state import Reach
from seqx.exporter.capture.loops.record import LONGEST_QUEUE, Loop
from seqx.exporter.capture.loops.step_lists import Missing, StepLists, Watched
from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.tensors import Cell, Traced
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import TIME, Dim, bind, is_static, mentions, tidy

_MOST_STEPS = LONGEST_QUEUE + 3


class Step:
    """`sign * i + offset`, where i counts a loop's steps from 0.

    It indexes tensors, and it can be compared with the first and last step. Other arithmetic gives a tensor.
    """

    def __init__(self, tracer: Tracer, loop: Loop, sign: int = 1, offset: Dim = 0) -> None:
        self.tracer, self.loop, self.sign = tracer, loop, sign
        self._offset, self._made_in = tidy(offset), len(loop.steps)

    @property
    def offset(self) -> Dim:
        if self.loop.finished:
            self.tracer.refuse("uses a step index after its loop has ended. Use the length instead")
        return self._offset - self.sign * (len(self.loop.steps) - self._made_in)

    def position(self) -> int:
        """A value for it in the example."""
        return self.sign * len(self.loop.steps) + self.tracer.sizes.hint(self.offset)

    def tensor(self) -> torch.Tensor:
        offset = self.offset
        with self.tracer.building("step index"):
            node = ops.Add.of(ops.Mul.of(self.loop.index, self.sign), offset)
            return self.tracer.ledger.step_index(self.tracer.wrap(node, torch.tensor(max(self.position(), 0))))

    def __repr__(self) -> str:
        return self.tracer.sizes.text(self.position())

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Step) and other.sign == -self.sign:
            return self.tracer.sizes.symint(tidy(self.offset + other.offset))
        if isinstance(other, int | torch.SymInt):
            return Step(self.tracer, self.loop, self.sign, self.offset + self.tracer.sizes.formula(other))
        return self.tensor() + other

    def __neg__(self) -> "Step":
        return Step(self.tracer, self.loop, -self.sign, -self.offset)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__ = __add__

    def __bool__(self) -> bool:
        return bool(self._compare(operator.ne, 0))

    def _compare(self, test: Callable[[Any, Any], Any], other: Any) -> Any:
        gap = self - other if isinstance(other, int | torch.SymInt | Step) else None
        if isinstance(gap, int | torch.SymInt):
            return test(gap, 0)
        if not isinstance(gap, Step):
            return test(self.tensor(), other) if isinstance(other, float | torch.Tensor | Step) else NotImplemented
        root = tidy(-gap.offset * gap.sign)  # the step at which the two are equal
        from_end = tidy(root - self.loop.count)
        if is_static(root):
            first, middle, last = 0, (1, max(root, 1), max(root, 1) + 1), 1
        elif is_static(from_end):
            root, first, middle, last = from_end, -2, (-2, min(from_end, -2), min(from_end, -2) - 1), -1
        else:
            return test(self.tensor(), other)
        answers = {test(gap.sign * (step - root), 0) for step in middle}
        if len(answers) > 1:
            return test(self.tensor(), other)
        at_first, at_last = (test(gap.sign * (step - root), 0) for step in (first, last))
        self.loop.asks_for_last |= at_last not in answers
        return at_last if self.loop.is_last else answers.pop() if self.loop.steps else at_first

    def __index__(self) -> NoReturn:
        # Not through `refuse`, which is final: PyTorch's argument parser tries this before it tries `Interceptor`.
        raise ExportError(
            f"{self.tracer.origin('')} needs the step index as a Python number (for a list, a slice, or `math`). "
            "Index tensors with it, as in `x[:, t]`, or compute with it as with a tensor. For a list, use `ys[-1]`."
        )

    __int__ = __float__ = __hash__ = __index__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Its presence lets a step through PyTorch's argument parser, to `Interceptor`."""
        return NotImplemented


def _define_operators() -> None:
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Step, f"__{name}__", partialmethod(Step._compare, getattr(operator, name)))
    for name in ("mul", "truediv", "floordiv", "mod", "pow", "and_"):
        function, name = getattr(operator, name), name.rstrip("_")
        setattr(Step, f"__{name}__", lambda self, other, function=function: function(self.tensor(), other))
        setattr(Step, f"__r{name}__", lambda self, other, function=function: function(other, self.tensor()))


_define_operators()


class Steps:
    """A sequence of symbolic length: a range, or the slices of a tensor. Iterating it captures a loop."""

    def __init__(self, runner: "LoopRunner", count: Dim, item: Callable[[Any], Any]) -> None:
        self.runner, self.count, self._item = runner, tidy(runner.tracer.sizes.formula(count)), item

    @property
    def length(self) -> Any:
        return self.runner.tracer.sizes.symint(self.count)

    def __iter__(self) -> Iterator[Any]:
        return (self._item(step) for step in self.runner.run(self.count))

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
        self.lists = StepLists(tracer, self._follow)
        self._last: list[Traced | Cell] = []  # what the latest step touched

    def follows_time(self, size: Any) -> bool:
        return mentions(self.tracer.sizes.formula(size), TIME)

    def length_of(self, items: Watched) -> Any:
        """The true length of a list that loops fill."""
        length, per_step, running = len(self.lists.whole(items)), self.lists.missing(items).per_step, self.tracer.loop
        length += sum(each * (loop.count - len(loop.steps)) for loop, each in per_step.items() if loop.finished)
        if running is None or running not in per_step:
            return self.tracer.sizes.symint(tidy(length))
        if per_step[running] != 1:
            self.tracer.refuse("takes the length of a list that a loop fills unevenly. Use the step index")
        return Step(self.tracer, running, 1, length - len(running.steps))

    def run(self, count: Dim) -> Iterator[Step]:
        tracer = self.tracer
        if tracer.loop:
            tracer.refuse(
                f"starts a loop over time while the one at {tracer.loop.origin.line} is unfinished. "
                "Write an inner loop with tensor operations such as cumsum, and do not `break`"
            )
        with tracer.building("loop"):
            loop = tracer.loop = Loop(count, tracer.origin("loop"))
            iteration = Iteration(self.lists, self._reach, Counter([loop]), partial(self._mark, loop))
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
        loop.finished, tracer.loop, tracer.ledger.past_one_step = True, None, False
        tracer.loops.append(loop)
        with tracer.building("cat"):
            for place in appending.growing(loop):
                if not loop.measured.isdisjoint(values[place] for values in loop.steps[-2:]):
                    tracer.doubt("measures or slices a tensor that grows in a loop. Append to a list, and stack it")
                tensor = next(item for item in self._last if isinstance(item, Traced) and item.cell.ordinal == place)
                grown = tracer.ledger.copied(tensor, tracer.wrap(appending.fully_grown(loop, place)))
                # The model holds this very object, so it must take on the full length.
                torch.utils.swap_tensors(tensor, grown)

    def _end_step(self, loop: Loop, iteration: Iteration | None) -> str | None:
        self._last = loop.touched
        with self.tracer.building("loop"):
            loop.end_step([item.node if isinstance(item, Cell) else self.tracer.read(item) for item in loop.touched])
            return iteration.after_item() if iteration else None

    def _follow(self, items: list[Any], missing: Missing) -> Iterator[Any]:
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
            writer, step = value.cell.written_in or (None, 0)
            age = len(loop.steps) - step
            return (value.cell.ordinal, age) if writer is loop else id(value)
        if type(value) is Step:
            return (value.sign, value.offset) if value.loop is loop else "a step"
        return (self.tracer.sizes.formula(value),) if type(value) in SYMBOLIC else None
