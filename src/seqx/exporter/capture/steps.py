"""What a loop over a symbolic length iterates over, and the opaque index that it yields."""

import operator
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any, NoReturn

import torch

from seqx.errors import ExportError
from seqx.exporter.capture import appending
from seqx.exporter.capture.location import user_frame
from seqx.exporter.capture.loop import Loop
from seqx.exporter.capture.steady import Snapshot, numbers_named
from seqx.exporter.capture.stretching import COPIES, Stretcher, lists_ending_in
from seqx.exporter.capture.tensors import Cell, Traced
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.graph import build
from seqx.exporter.graph.dims import TIME, Dim, is_static, mentions, tidy

MOST_STEPS = 34  # a queue of 32 values in a Python list has settled by then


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
            node = build.apply("add", build.apply("mul", self.loop.index, self.sign), offset)
            return self.tracer.wrap(node, torch.tensor(max(self.position(), 0)))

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
        return bool(self != 0)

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
        self.runner, self.count, self._item = runner, tidy(count), item

    @property
    def length(self) -> Any:
        return self.runner.tracer.sizes.symint(self.count)

    def __iter__(self) -> Iterator[Any]:
        return map(self._item, self.runner.run(self.count))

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

    def __init__(self, tracer: Tracer, stretcher: Stretcher | None) -> None:
        self.tracer, self._stretcher = tracer, stretcher
        self._last: list[Traced | Cell] = []  # what the latest step touched
        self._growing: dict[int, tuple[Any, Loop, int]] = {}  # by id: a list, its loop, and its growth in a step

    def follows_time(self, size: Any) -> bool:
        return mentions(self.tracer.sizes.formula(size), TIME)

    def length_of(self, items: Any) -> Any:
        """The true length of a list that a loop fills, or None for any other object."""
        if id(items) not in self._growing:
            return None
        _, loop, growth = self._growing[id(items)]
        if growth != 1:
            self.tracer.refuse("takes the length of a list that a loop fills unevenly. Use the step index")
        extra = len(items) % COPIES - len(loop.steps)
        return (
            self.tracer.sizes.symint(tidy(loop.count + extra)) if loop.finished else Step(self.tracer, loop, 1, extra)
        )

    def run(self, count: Dim) -> Iterator[Step]:
        tracer = self.tracer
        if tracer.loop:
            tracer.refuse(
                f"starts a loop over time while the one at {tracer.loop.origin.line} is unfinished. "
                "Write an inner loop with tensor operations such as cumsum, and do not `break`"
            )
        with tracer.building("loop"):
            loop = tracer.loop = Loop(count, tracer.origin("loop"))
            tracer.called.clear()
            tracer.numbers |= numbers_named(user_frame())
            before, changing = Snapshot(loop, tracer.called), "its work"
        while changing or len(loop.steps) < 3:
            if len(loop.steps) == MOST_STEPS:
                tracer.refuse(
                    f"has a loop in which {changing} never settles into the same step. "
                    "Keep counters in tensors or compute them from the step index, and collect outputs in a list"
                )
            yield Step(tracer, loop)
            self._end_step(loop)
            with tracer.building("loop"):
                after = Snapshot(loop, tracer.called)
            name = after.unsteady(before)
            changing = f"`{name}`" if name else "" if appending.repeats(loop) else "its work"
            self._growing = {key: entry for key, entry in self._growing.items() if entry[1] is not loop}
            for path, growth in after.growth(before).items():
                self._growing[id(after.lists[path][0])] = after.lists[path][0], loop, growth
            before = after
        if loop.asks_for_last:
            loop.is_last = True
            yield Step(tracer, loop)
            self._end_step(loop)
        loop.finished, tracer.loop = True, None
        tracer.loops.append(loop)
        with tracer.building("cat"):
            for place in appending.growing(loop):
                tensor = next(item for item in self._last if isinstance(item, Traced) and item.cell.ordinal == place)
                # The model holds this very object, so it must take on the full length.
                torch.utils.swap_tensors(tensor, tracer.wrap(appending.fully_grown(loop, place)))
        if self._stretcher:
            self._stretcher.stretch(self._filled_by(loop, after))

    def _filled_by(self, loop: Loop, variables: Snapshot) -> list[list[Any]]:
        named = [items for items, filler, _ in self._growing.values() if filler is loop and isinstance(items, list)]
        steady = {id(self._last), *(id(items) for items, _ in variables.lists.values())}
        return named or [items for items in lists_ending_in(self._last, len(loop.steps)) if id(items) not in steady]

    def _end_step(self, loop: Loop) -> None:
        self._last = loop.touched
        with self.tracer.building("loop"):
            loop.end_step([item.node if isinstance(item, Cell) else self.tracer.read(item) for item in loop.touched])
