"""A record of the operations that a model runs, and of which feeds which. Runs on one path leave equal records."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqx.exporter.capture.decisions import Coverage, is_decision
from seqx.exporter.capture.location import Site, user_site
from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.tensors import Cell, Traced
from seqx.idioms.corrections import SETTLED, settled

VALUE_READERS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
_COPIES = ("clone", "_to_copy", "copy_", "cat", "concat", "stack", "_unsafe_view", "type_as", "dropout", "detach_")
_CUTS = ("slice", "narrow", "split", "split_with_sizes", "tensor_split", "unfold")


class Call(NamedTuple):
    site: Site
    op: str


@dataclass
class Entry:
    """All the times that one call was made."""

    sources: set[tuple[int, Call]] = field(default_factory=set)  # by the place of the operand
    numbers: set[tuple[Any, ...]] = field(default_factory=set)
    decides: bool = False
    counts_steps: bool = True  # it only did what, in a real run, Python does with the step index
    on_input: bool = False
    late: bool = True  # it was made only in steps that a sequence of length 1 does not have
    certain: set[Any] = field(default_factory=set)  # the numbers that it had outside any branch on a value, and None
    answers: set[Any] = field(default_factory=set)  # that it gave to Python


class _Contents(NamedTuple):
    makers: frozenset[Call] = frozenset()
    from_input: bool = False
    from_step: bool = False


class Ledger(TorchDispatchMode):
    """Views and copies are not entered, since those depend on how tensors lie in memory.

    `coverage` is told how each decision went. `forced` has answers to give to Python, in turn, for the true ones.
    """

    def __init__(self, coverage: Coverage | None = None, forced: dict[Call, tuple[Any, ...]] | None = None) -> None:
        super().__init__()
        self._coverage, self._forced = coverage, {call: cycle(answers) for call, answers in (forced or {}).items()}
        self.entries: dict[Call, Entry] = {}
        self.visited: set[Site] = set()  # where the model computed or cut anything
        self.varying: set[Site] = set()  # where a size or the step index is an operand
        self.running = ""
        self.past_one_step = False
        self.counts_with_tensors = False  # as `for t in torch.arange(length)` does, which a real run reads in Python
        self.operations = self.largest = 0
        self.in_branch: Callable[[], bool] = lambda: False
        self.followed: set[Call] = set()  # the reads of values that a trace has followed, whatever their answers
        self.passing: dict[Call, set[bool | None]] = {}  # of each test: its answer that does not raise, or None
        self.reads_sizes = False  # a whole number that it read is a size, so a huge one must not be forced on it
        self.repeats_tests = False  # it asks one thing twice, so some sets of answers cannot occur, and are not traced
        self.tests_numbers = False  # it tests what `.item()` gave, which a real run does unseen
        self._contents: WeakKeyDictionary[Any, _Contents] = WeakKeyDictionary()
        self._results: set[Call] = set()

    def contents_of(self, tensor: Tensor | Cell) -> _Contents:
        return self._contents.get(_memory(tensor), _NOTHING)

    def set_contents(self, tensor: Tensor | Cell, *choices: _Contents) -> None:
        """It holds one of these, as after a branch."""
        makers, from_input, from_step = zip(*choices, strict=True)
        self._contents[_memory(tensor)] = _Contents(frozenset().union(*makers), any(from_input), any(from_step))

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """For what a trace does with tensors, and a real run with Python's numbers."""
        running, self.running = self.running, self.running or "item"
        try:
            yield
        finally:
            self.running = running

    def enter_read(self, tensor: Tensor) -> None:
        self._enter("item", lambda _: self.follow_read(), (tensor,), {}, moves=False)

    def follow_read(self) -> None:
        self.followed.add(Call(user_site(), "item"))

    def note_test(self, passing: bool | None, is_number: bool) -> None:
        self.tests_numbers |= is_number
        self.passing.setdefault(Call(user_site(), "item"), set()).add(passing)

    def inputs(self, tensors: Iterable[Tensor]) -> None:
        self._contents.update((_memory(tensor), _Contents(from_input=True)) for tensor in tensors)

    def step_index(self, tensor: Tensor) -> Tensor:
        self.varying.add(user_site())
        self._contents[_memory(tensor)] = _Contents(from_step=True)
        return tensor

    def copied(self, source: Tensor, copy: Tensor) -> Tensor:
        self._contents[_memory(copy)] = self.contents_of(source)
        return copy

    def outputs(self, tensors: Iterable[Tensor]) -> None:
        self._results.update(maker for tensor in tensors for maker in self.contents_of(tensor).makers)

    def as_one(self, name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """The function, entered as a single operation."""

        def entered(*args: Any, **kwargs: Any) -> Tensor:
            return self._enter(name, function, args, kwargs, moves=False)

        return entered

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        name, moves = _described(func)
        if name in SETTLED and not isinstance(args[0], Traced):
            func = settled(func)
        return self._enter(name, func, args, kwargs or {}, moves)

    def _enter(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], moves: bool) -> Any:
        if self.running:
            return func(*args, **kwargs)
        operands = list(_flat((*args, *kwargs.values())))
        contents = [self.contents_of(value) if isinstance(value, Tensor) else _NOTHING for value in operands]
        if name.endswith("_like") or name.startswith("new_"):  # they read only a shape
            contents[0] = _NOTHING
        from_input, from_step = any(c.from_input for c in contents), any(c.from_step for c in contents)
        call = None if moves else Call(user_site(), "item" if name in VALUE_READERS else name.rstrip("_"))
        if call or name in _CUTS:
            self.visited.add(call.site if call else user_site())
        if call and self._coverage:  # before an operation in place loses its operand
            self._coverage.note(call, call.op, args, kwargs, from_input)
        self.running = name
        try:
            result = func(*args, **kwargs)
        finally:
            self.running = ""
        if call:
            entry = self._note(call, operands, contents, from_step and not from_input)
            entry.decides |= is_decision(call.op, args, kwargs)
            if name in VALUE_READERS:
                entry.answers |= set() if isinstance(result, SYMBOLIC) else {result}
                return next(self._forced[call]) if call in self._forced else result
        makers = frozenset([call]) if call else frozenset().union(*(part.makers for part in contents))
        for tensor in _flat((result,)):
            if isinstance(tensor, Tensor):
                self._contents[_memory(tensor)] = _Contents(makers, from_input, from_step)
                self.largest = max(self.largest, 0 if isinstance(tensor, Traced) or moves else tensor.numel())
        return result

    def _note(self, call: Call, operands: list[Any], contents: list[_Contents], counts_steps: bool) -> Entry:
        entry = self.entries.setdefault(call, Entry())
        entry.sources.update((place, maker) for place, part in enumerate(contents) for maker in part.makers)
        entry.counts_steps &= counts_steps
        entry.on_input |= any(part.from_input for part in contents)
        entry.late &= self.past_one_step
        uses_step = any(part.from_step and not part.from_input for part in contents)
        numbers = None
        if uses_step or any(isinstance(value, SYMBOLIC) for value in operands):
            self.varying.add(call.site)
        else:
            entry.numbers.add(numbers := tuple(repr(x) for x in operands if isinstance(x, int | float | str)))
        entry.certain |= set() if self.in_branch() else {None, numbers}
        return entry

    def live(self, reads: Collection[Call] = ()) -> dict[Call, Entry]:
        """The calls that the outputs, or these reads of values, depend on."""
        found, pending = {}, [*self._results, *self.entries.keys() & reads]
        while pending:
            if (call := pending.pop()) not in found:
                found[call] = self.entries[call]
                pending += (source for _, source in found[call].sources)
        return found


@dataclass
class Gap:
    """The calls in which a real run differs from a capture."""

    real: dict[Call, Entry]
    captured: dict[Call, Entry]

    def __bool__(self) -> bool:
        return bool(self.real or self.captured)

    def add(self, other: "Gap") -> None:
        self.captured |= other.captured
        for call, entry in other.real.items():
            known = self.real.setdefault(call, entry)
            known.answers |= entry.answers
            known.numbers |= entry.numbers

    @classmethod
    def between(cls, real: Ledger, captured: Ledger, one_step: bool = False) -> "Gap":
        """A real run of one step lacks a loop's later steps, and never uses what it leaves for them."""

        def common(call: Call) -> Any:
            return call.site if call.site in captured.varying else call

        def facts(call: Call, entry: Entry) -> dict[Any, Call]:
            if call.site in captured.varying:
                return {call.site: call} | {(call.site, common(source)): source for _, source in entry.sources}
            made = {(call, numbers): call for numbers in entry.numbers}
            return made | {(call, place, common(source)): source for place, source in entry.sources}

        ran, traced = real.live(captured.followed), captured.live(captured.followed)
        known = {fact for call, entry in traced.items() for fact in facts(call, entry)}
        new = {blamed for c, entry in ran.items() for fact, blamed in facts(c, entry).items() if fact not in known}
        reads = {call for call, entry in real.entries.items() if entry.answers and call not in captured.entries}
        new |= {call for call in reads if real.entries[call].on_input or not captured.counts_with_tensors}
        branches = captured.tests_numbers or any(None in answers for answers in captured.passing.values())
        new |= {call for call in real._results if branches and common(call) not in map(common, captured._results)}
        reached = real.entries if one_step or branches else ran
        made = {(common(call), numbers) for call, entry in reached.items() for numbers in (*entry.numbers, None)}
        skipped = {
            call: entry
            for call, entry in traced.items()
            for numbers in ([None] if call.site in captured.varying else entry.numbers)
            if numbers in entry.certain and not entry.counts_steps and not (one_step and entry.late)
            if (common(call), numbers) not in made
        }
        return cls({call: real.entries[call] for call in new}, skipped)


_NOTHING = _Contents()


@contextmanager
def whole_operations() -> Iterator[None]:
    """Operations such as `linear` reach a ledger before PyTorch takes them apart, as they do in capture."""
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        yield


@cache
def _described(func: Any) -> tuple[str, bool]:
    """An operation's name, and whether it only moves values."""
    name = func.overloadpacket.__name__
    return name, name in _COPIES or func.is_view or torch.Tag.inplace_view in func.tags


def _memory(tensor: Tensor | Cell) -> Any:
    if isinstance(tensor, Traced | Cell):
        return (tensor if isinstance(tensor, Cell) else tensor.cell).memory
    return tensor.untyped_storage() if tensor.layout is torch.strided else _Unstored


class _Unstored:
    """Stands for the memory of every sparse tensor."""


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value
