"""Watches what Python does between the items of a sequence that is shorter in capture than it will be."""

import gc
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from dis import Instruction
from types import FrameType
from typing import Any

from seqx.calling.namespaces import is_library, is_own
from seqx.exporter.capture.location import instruction, instructions
from seqx.exporter.capture.loops.python_state import Reach, Snapshot
from seqx.exporter.capture.loops.record import Loop
from seqx.exporter.capture.loops.step_lists import StepLists


class Iteration:
    """Made by the generator that yields the items. The true sequence has `per_step` more for each step not run."""

    def __init__(
        self,
        lists: StepLists,
        reach: Reach,
        per_step: Counter[Loop],
        mark: Callable[[Any], Hashable],
        frame: FrameType | None = None,
    ) -> None:
        self._lists, self._reach, self._per_step, self._mark = lists, reach, per_step, mark
        self._frames = [frame] if frame else _consumers(sys._getframe(1))
        self._wrappers, self._nameless = _without_names(any(map(_may_build_a_list, self._frames)))
        self._sizes = list(map(list.__len__, self._nameless))
        self._filled: dict[int, tuple[Any, Counter[Loop]]] = {}  # by id: a list, and what it lacked before
        self._growth: dict[int, int] = {}
        self._state = self._snapshot()

    @property
    def frame(self) -> FrameType | None:
        """The one that loops."""
        return self._frames[-1] if self._frames else None

    def _snapshot(self) -> Snapshot:
        names = {(depth, name): v for depth, frame in enumerate(self._frames) for name, v in frame.f_locals.items()}
        wrappers = {(id(item), type(item).__name__): item for item in self._wrappers}
        return Snapshot(names | wrappers | self._reach.roots(), self._reach, self._mark)

    def after_item(self, sets_up: bool = False) -> str | None:
        """The name of what the item left changed, other than the lists that it added to. Those are now watched.

        An item that `sets_up` may fill a list once, with a state for each layer. If that list grows again, it shows.
        """
        lists, earlier, self._state = self._lists, self._state, self._snapshot()
        moved, grown = self._state.since(earlier)
        sizes, self._sizes = self._sizes, list(map(list.__len__, self._nameless))
        changes = zip(self._nameless, sizes, self._sizes, strict=True)
        grown += [(items, new - old) for items, old, new in changes if new > old]
        grown = [(items, count) for items, count in grown if count == 1 or not sets_up]
        self._growth = {id(items): count for items, count in grown}
        for items, _ in grown:
            before = {loop: each for loop, each in lists.missing(items).per_step.items() if loop.finished}
            self._filled.setdefault(id(items), (items, Counter(before)))
        for key, (items, lacked) in self._filled.items():
            added = Counter({loop: each * self._growth.get(key, 0) for loop, each in self._per_step.items()})
            lists.watch(items, replace(lists.missing(items), per_step=lacked + added))
        return moved

    def finish(self, moved: str | None) -> None:
        if moved:
            self._lists.doubt(
                self._per_step,
                f"has a loop in which `{moved}` changes from step to step in Python. "
                "Keep counters in tensors, or compute them from the step index",
            )
        if not all(map(self._takes_one_at_a_time, self._frames)):
            self._lists.spread(self._per_step)

    def _takes_one_at_a_time(self, frame: FrameType) -> bool:
        """Whether the frame loops over the items, or adds them to a list. Code in C could do anything with them."""
        now = instruction(frame)
        if now.opname in ("FOR_ITER", "SEND", "COMPARE_OP") or is_own(frame.f_globals.get("__name__")):
            return True
        expression = [step for step in instructions(frame.f_code).values() if step.positions == now.positions]
        copied_on = any(word in _said(step) for step in expression for word in ("TO_TUPLE", "FUNCTION_EX", "STORE_S"))
        return bool(self._growth) and (not copied_on or self._is_watched_before_use(frame))

    def _is_watched_before_use(self, frame: FrameType) -> bool:
        """As with `ys = (*ys, y)` in a loop, if the step leaves it at that. Its end watches what has grown."""
        code = list(dict.fromkeys(instructions(frame.f_code).values()))
        now = instruction(frame)
        later = code[code.index(now) + 1 :]
        ends = (
            place for place, step in enumerate(later) if step.positions == now.positions and "TO_TUPLE" in _said(step)
        )
        loop, end = self._lists.tracer.loop, next(ends, None)
        if not loop or loop not in self._per_step or loop.frame is not frame or end is None:
            return False
        store, *rest = later[end + 1 :]
        repeats = [step for step in rest if step.opname == "JUMP_BACKWARD" and step.argval < now.offset]
        uses = [step for step in rest if repeats and step.offset < repeats[-1].offset and store.argrepr in step.argrepr]
        starts = {step.argval for step in repeats}
        return store.opname == "STORE_FAST" and len(starts) == 1 and not uses


def _said(step: Instruction) -> str:
    return step.opname + step.argrepr


def _consumers(frame: FrameType) -> list[FrameType]:
    """The frames that go on running for each item: any generators, and the first frame that is none."""
    while frame.f_back and not frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    frames = []
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
        frames.append(frame)
    return [frame for frame in frames if frame is frames[-1] or not is_own(frame.f_globals.get("__name__"))]


def _may_build_a_list(frame: FrameType) -> bool:
    appends = any(step.opname == "LIST_APPEND" for step in instructions(frame.f_code).values())
    return appends or instruction(frame).opname != "FOR_ITER"


def _without_names(lists_too: bool) -> tuple[list[Any], list[list[Any]]]:
    """Wrappers such as `islice`, and lists that are still being built, which only Python's stack holds.

    Capture pauses the garbage collector, so they are among its youngest objects.
    """
    young = gc.get_objects(0)
    kinds = {kind for kind in set(map(type, young)) if is_library(kind.__module__) and issubclass(kind, Iterator)}
    kinds = {kind for kind in kinds if not hasattr(kind, "send")}  # a generator shows its variables
    held = set(map(id, gc.get_referents(*young))) if lists_too else set()
    lists = [item for item in young if type(item) is list and id(item) not in held] if lists_too else []
    return [item for item in young if type(item) in kinds and _wraps_a_running_generator(item, kinds)], lists


def _wraps_a_running_generator(wrapper: Any, kinds: set[type]) -> bool:
    for held in gc.get_referents(wrapper):
        if inspect.isgenerator(held) and held.gi_running:
            return True
        is_link = type(held) in (tuple, *kinds) or type(held).__module__ == "itertools"
        if is_link and _wraps_a_running_generator(held, kinds):
            return True
    return False
