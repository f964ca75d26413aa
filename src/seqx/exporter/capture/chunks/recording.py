"""Records the calls within which a model cuts time, at two sizes, so that their batch and time axes show."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType
from typing import Any

import torch

from seqx import calling
from seqx.calling.holders import Held, held_functions
from seqx.calling.namespaces import Namespace, is_model_code
from seqx.exporter.capture.chunks.cuts import Cut, watching_cuts
from seqx.exporter.example import Example
from seqx.idioms.replacements.layouts import BATCH, TIME, Flat

_ROWS = 3
_MOST_EXTRA_STEPS = 2048


@dataclass(eq=False)
class ChunkedCall:
    held: Held
    arguments: Flat  # of (args, kwargs)
    results: Flat
    cuts: set[Cut]  # made by it, or by what it calls
    code: dict[CodeType, Namespace]  # from it down to those cuts
    callers: list["ChunkedCall"] = field(default_factory=list)

    @property
    def chunk(self) -> int:
        return max(cut.size for cut in self.cuts)


@dataclass(eq=False)
class _Entry:
    held: Held
    arguments: Any
    callers: list["_Entry"]
    depth: int  # of Python's stack
    result: Any = None
    cuts: dict[Cut, dict[CodeType, Namespace]] = field(default_factory=dict)


class _Run:
    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.cuts: dict[Cut, set[CodeType]] = {}  # each with the code that led to it
        self._open: list[_Entry] = []

    def note(self, cut: Cut) -> None:
        frames = _stack()
        self.cuts.setdefault(cut, set()).update(code for code, _ in frames)
        for entry in self._open:
            entry.cuts.setdefault(cut, {}).update(frames[entry.depth :])

    def call(self, held: Held, /, *args: Any, **kwargs: Any) -> Any:
        entry = _Entry(held, (args, dict(kwargs)), list(self._open), len(_stack()))
        self.entries.append(entry)
        self._open.append(entry)
        try:
            entry.result = held.function(*args, **kwargs)
        finally:
            self._open.pop()
        return entry.result


def _stack() -> list[tuple[CodeType, Namespace]]:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_model_code(frame.f_globals)]
    return [(frame.f_code, frame.f_globals) for frame in reversed(frames)]


def chunked_calls(model: torch.nn.Module, example: Example, namespaces: list[Namespace]) -> list[ChunkedCall]:
    """Each comes before those that it makes. A model that cuts nothing is run once."""

    def run(rows: int, length: int, functions: list[Held]) -> _Run | None:
        record, sized = _Run(), replace(example, length=length)
        arguments = sized.arguments([tensor for _, tensor in sized.tensors(rows)])
        with ExitStack() as stack:
            for held in functions:
                stack.enter_context(held.calling(partial(record.call, held)))
            stack.enter_context(watching_cuts(namespaces, length, record.note))
            try:
                calling.call(model, arguments)
            except Exception:  # it takes no such size, and is traced as it is written
                return None
        return record

    length = example.length
    if not (survey := run(1, length, [])) or not survey.cuts:
        return []
    functions = held_functions(model, namespaces, set().union(*survey.cuts.values()).__contains__)
    sizes = [cut.size for cut in survey.cuts]
    # Whole chunks more or fewer, so that a function which took the one length takes the other.
    extra = math.lcm(*sizes) if math.lcm(*sizes) <= _MOST_EXTRA_STEPS else max(sizes)
    second = run(_ROWS, length + extra, functions)
    if not second and length > extra:
        second = run(_ROWS, length + (extra := -extra), functions)
    if not second or not second.cuts.keys() & survey.cuts.keys() or not (first := run(1, length, functions)):
        return []

    def label(a: int, b: int) -> str | None:
        is_batch, is_time = b == _ROWS * a, b - a == extra
        return TIME if is_time and (a >= length or not is_batch) else BATCH if is_batch else None

    return list(_paired(first, second, label))


def _paired(first: _Run, second: _Run, label: Callable[[int, int], str | None]) -> Iterator[ChunkedCall]:
    """A function that is called once for each chunk has no pairs."""
    ones, others = ({entry.held: [] for entry in first.entries} for _ in range(2))  # type: ignore[var-annotated]
    for run, grouped in ((first, ones), (second, others)):
        for entry in run.entries:
            grouped.setdefault(entry.held, []).append(entry)
    twins = {
        b: a
        for held in ones
        if len(ones[held]) == len(others[held])
        for a, b in zip(ones[held], others[held], strict=True)
    }
    calls: dict[_Entry, ChunkedCall] = {}
    for entry in second.entries:
        if (twin := twins.get(entry)) and (cuts := entry.cuts.keys() & twin.cuts.keys()):
            arguments = Flat.of(twin.arguments, entry.arguments, label)
            results = Flat.of(twin.result, entry.result, label)
            if arguments and results and arguments.sequences() and results.layouts:
                code = {part: space for cut in cuts for part, space in entry.cuts[cut].items()}
                callers = [calls[caller] for caller in entry.callers if caller in calls]
                calls[entry] = ChunkedCall(entry.held, arguments, results, cuts, code, callers)
                yield calls[entry]
