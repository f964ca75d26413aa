"""The lists that a loop fills. They hold the few steps that were run, and must behave as if they held them all.

Python gives no notice when a list is sliced or counted. So, while the model is captured, such a list becomes an
instance of a subclass that does. What it cannot answer for every length becomes a limit or a doubt.
"""

import ctypes
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, ClassVar, Protocol

from seqx.calling.namespaces import is_model_code
from seqx.errors import ExportError
from seqx.exporter.capture.location import Site, instruction, user_line, user_site
from seqx.exporter.capture.loops.record import LONGEST_QUEUE, Loop
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir.dims import tidy


@dataclass(frozen=True)
class Missing:
    """What a list lacks: so many items for each step of a loop that was not run."""

    per_step: Counter[Loop] = field(default_factory=Counter)
    cut_to: tuple[int, str] | None = None  # the model kept only its last items, which `ys[-1]` cannot tell


def set_type(value: Any, kind: type) -> None:
    """`value.__class__ = kind`, which Python refuses for its own types. The subclasses add no fields."""
    ctypes.c_void_p.from_address(id(value) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)).value = id(kind)


class Runner(Protocol):
    def follow(self, items: list[Any], missing: Missing) -> Iterator[Any]:
        """Iterates a list's items, and passes on what is missing to the lists that are filled meanwhile."""

    def as_steps(self, items: "Watched") -> Any:
        """The list as a sequence that a loop can be captured over, or None."""

    def few_steps(self, items: "Watched", key: slice) -> Any:
        """A slice that has a fixed number of items at every length that the file will take, or None."""


class StepLists:
    def __init__(self, tracer: Tracer, runner: Runner) -> None:
        self.tracer, self.runner = tracer, runner
        self._fatal: set[Site] = set()  # the doubts that no limit on the length can settle
        self._watched: dict[int, tuple[Any, Missing]] = {}
        self.iterated_at: Site | None = None
        self._spread: dict[Site, Counter[Loop]] = {}

    def __enter__(self) -> "StepLists":
        Watched.lists = self
        return self

    def __exit__(self, kind: type | None, *error: Any) -> None:
        for items, _ in self._watched.values():
            set_type(items, items.plain)
        del Watched.lists
        for site, doubt in self.tracer.doubts.items():
            if site in self._fatal and kind is None:
                raise ExportError(doubt)

    def doubt(self, loops: Iterable[Loop], what: str) -> None:
        self.tracer.doubt(what)
        if not all(loop.is_over_time for loop in loops):
            self._fatal.add(user_site())

    def doubt_about(self, items: Any, what: str) -> None:
        if per_step := self.missing(items).per_step:
            self.doubt(per_step, what)

    def missing(self, items: Any) -> Missing:
        return self._watched.get(id(items), (None, Missing()))[1]

    def watch(self, items: Any, missing: Missing) -> Any:
        if type(items) in WATCHED and missing.per_step and len(items):
            set_type(items, WATCHED[type(items)])
        if isinstance(items, Watched):
            self._watched[id(items)] = items, missing
        elif missing.per_step:
            self.doubt(missing.per_step, f"fills a {type(items).__name__} that seqx cannot follow. Use a list")
        return items

    def spread(self, per_step: Counter[Loop]) -> None:
        """Every item has gone to code in C, as in `f(*ys)`."""
        self._spread[user_site()] = per_step
        self.doubt(per_step, "hands all the steps to code that seqx cannot follow. Append them to a list, and stack it")

    def unzipped(self, rows: tuple[Any, ...], **options: Any) -> Iterator[Any] | None:
        """`zip(*rows)`, if the rows have just been spread."""
        if (per_step := self._spread.pop(user_site(), None)) is None:
            return None
        del self.tracer.doubts[user_site()]
        return iter([self.watch((*column,), Missing(per_step)) for column in map(list, zip(*rows, **options))])  # noqa: B905

    def whole(self, items: "Watched") -> Any:
        """A plain copy, for a use that depends on every item."""
        if cut := self.missing(items).cut_to:
            self.fits(items, *cut)
        return items.plain(items.recorded())

    def fits(self, items: "Watched", count: int, line: str) -> None:
        """A count beyond the recorded items acts on them as it does on the true list, if that is no longer."""
        per_step = self.missing(items).per_step
        lacking = sum(each * (loop.count - len(loop.steps) - int(not loop.finished)) for loop, each in per_step.items())
        longest = tidy(len(items.recorded()) + lacking)
        if self.tracer.sizes.hint(longest) > count:
            self.tracer.refuse("joins only some steps of a loop. Stack them all, then slice the tensor")
        self.tracer.sizes.require(longest <= count, line)

    def reaches(self, items: "Watched", count: int, keeps_end: bool = False) -> Missing:
        """Notes the use of a count or an index. Gives what the list then lacks, where the use keeps its end."""
        missing, running = self.missing(items), self.tracer.loop
        if not missing.per_step or abs(count) < len(items.recorded()):
            return missing
        if running and running in missing.per_step and abs(count) <= LONGEST_QUEUE:
            running.filling = True
        elif keeps_end and (missing.cut_to is None or abs(count) < missing.cut_to[0]):
            return replace(missing, cut_to=(abs(count), user_line()))
        elif not keeps_end:
            self.fits(items, abs(count), user_line())
        return missing

    def sliced(self, items: "Watched", key: slice, deleted: bool = False) -> Missing:
        """What the slice lacks, or else the rest of the list."""
        size, (start, stop, stride) = len(items.recorded()), map(_index, (key.start, key.stop, key.step))
        end_only = stride in (None, 1) and (
            (not start and (stop or 0) < 0) if deleted else (stop is None and (start or 0) < 0)
        )
        missing = self.missing(items)
        if not end_only:
            self.whole(items)
        for count in filter(None, (start, stop, stride)):
            missing = self.reaches(items, count, end_only)
        first, last = (stop, start) if (stride or 1) < 0 else (start, stop)
        from_front = first is None or 0 <= first < size or first <= -size
        to_back = last is None or -size < last < 0 or last >= size
        if (from_front and to_back) != deleted:
            return missing
        inside = len(range(size)[start:stop:stride])
        self.picks(items, size - inside if deleted else inside)
        return Missing()

    def picks(self, items: "Watched", count: int) -> None:
        for loop in self.missing(items).per_step:
            loop.picked = max(loop.picked, count) if loop.finished else 0


def _index(bound: Any) -> int | None:
    return None if bound is None else bound.__index__()


class Watched:
    __slots__ = ()
    lists: ClassVar[StepLists]
    plain: ClassVar[Any]

    def recorded(self) -> list[Any]:
        return list(self.plain.__iter__(self))

    def __iter__(self) -> Iterator[Any]:
        missing, self.lists.iterated_at = self.lists.missing(self), user_site()
        if not missing.per_step:
            return iter(self.recorded())
        steps = self.lists.runner.as_steps(self)
        return self.lists.runner.follow(list(self.lists.whole(self)), missing) if steps is None else iter(steps)

    def __reversed__(self) -> Iterator[Any]:
        return iter(self.lists.watch(self.recorded()[::-1], self.lists.missing(self)))

    def __bool__(self) -> bool:
        return bool(self.recorded())

    def __len__(self) -> int:
        # The model's own `len` is a stand-in, and Python asks for a size hint just after it asks for an iterator.
        asks = is_model_code(sys._getframe(1).f_globals) and self.lists.iterated_at != user_site()
        if asks:
            self.lists.doubt_about(self, "counts a list of steps in a way that seqx cannot follow. Use `len`")
        return len(self.recorded())

    def __getitem__(self, key: Any) -> Any:
        if hasattr(key, "loop") and (steps := self.lists.runner.as_steps(self)) is not None:  # a step index
            return steps[key]
        if isinstance(key, slice):
            if (few := self.lists.runner.few_steps(self, key)) is not None:
                return self.plain(few)
            missing = self.lists.sliced(self, key)
            return self.lists.watch(self.plain.__getitem__(self, key), missing)
        self._at(key.__index__())
        return self.plain.__getitem__(self, key)

    def _at(self, index: int) -> None:
        if index >= 0:
            self.lists.whole(self)
        self.lists.reaches(self, index if index >= 0 else -index - 1)
        self.lists.picks(self, index + 1 if index >= 0 else -index)

    def __add__(self, other: Any) -> Any:
        return self._joined(self, other)

    def __radd__(self, other: Any) -> Any:
        if isinstance(other, list) and _adds_in_place(sys._getframe(1)):
            other.extend(self)
            return other
        return self._joined(other, self)

    def _joined(self, *parts: Any) -> Any:
        if not all(isinstance(part, self.plain) for part in parts):
            return NotImplemented
        lacks = [self.lists.missing(part) for part in parts]
        cuts = [missing.cut_to for missing in lacks if missing.cut_to]
        first, second = (self.plain(part.recorded()) if isinstance(part, Watched) else part for part in parts)
        return self.lists.watch(first + second, Missing(lacks[0].per_step + lacks[1].per_step, min(cuts, default=None)))


class _Changeable(Watched):
    __slots__ = ()

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, slice):
            self._at(key.__index__())
        else:
            self.lists.doubt_about(self, "assigns to a slice of a list of steps. Build a new list")
        self.plain.__setitem__(self, key, value)

    def __delitem__(self, key: Any) -> None:
        if isinstance(key, slice):
            self.lists.watch(self, self.lists.sliced(self, key, deleted=True))
        else:
            self._at(key.__index__())
        self.plain.__delitem__(self, key)

    def __iadd__(self, other: Any) -> Any:
        self.plain.extend(self, other)
        return self

    def insert(self, index: int, value: Any) -> None:
        self._at(index)
        self.plain.insert(self, index, value)

    def pop(self, *index: int) -> Any:
        self._at(index[0] if index else -1)
        return self.plain.pop(self, *index)

    def reverse(self) -> None:
        self.lists.whole(self)
        self.plain.reverse(self)

    def clear(self) -> None:
        self.lists.watch(self, Missing())
        self.plain.clear(self)

    def copy(self) -> Any:
        return self.lists.watch(self.plain(self.recorded()), self.lists.missing(self))

    __copy__ = copy


def _adds_in_place(frame: FrameType) -> bool:
    return instruction(frame).argrepr == "+="


def _doubting(name: str) -> Callable[..., Any]:
    def method(self: Watched, *args: Any, **kwargs: Any) -> Any:
        is_empty_test = name in ("__eq__", "__ne__") and type(args[0]) is self.plain and not args[0]
        if not is_empty_test:
            self.lists.doubt_about(self, f"uses `{name}` on a list of steps. Stack them, and use the tensor")
        return getattr(self.plain, name)(self, *args, **kwargs)

    return method


def _watched_kind(plain: type) -> type:
    """Any method that is not followed above, and is not known to be safe, raises a doubt."""
    base = Watched if plain is tuple else _Changeable
    safe = {"append", "appendleft", "extend", "extendleft", "popleft", "maxlen", "__class_getitem__", "__sizeof__"}
    safe |= {"__new__", "__init__", "__doc__", "__getattribute__", "__hash__", "__repr__", "__module__"}
    followed = {*vars(Watched), *vars(base)}
    methods = {name: _doubting(name) for name in vars(plain).keys() - safe - followed}
    return type(plain.__name__, (base, plain), {**methods, "__slots__": (), "__hash__": plain.__hash__, "plain": plain})


WATCHED = {plain: _watched_kind(plain) for plain in (list, tuple, deque)}
