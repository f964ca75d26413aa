"""Records the calls within which a model cuts time, at two sizes, so that their batch and time axes show."""

import math
import sys
import traceback
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from seqx import calling
from seqx.calling.holders import Held, held_functions
from seqx.calling.namespaces import Namespace, is_model_code
from seqx.exporter.capture.chunks.cuts import Cut, watching_cuts
from seqx.exporter.example import Example
from seqx.exporter.ir import dims
from seqx.idioms.replacements.layouts import BATCH, TIME, Flat, Label

_MORE_ROWS = 3
_MOST_EXTRA_STEPS = 2048


@dataclass(eq=False)
class ChunkedCall:
    held: Held
    arguments: Flat  # of (args, kwargs)
    results: Flat
    cuts: set[Cut]  # made by it, or by what it calls
    code: dict[CodeType, Namespace]  # from it down to those cuts
    callers: list["ChunkedCall"] = field(default_factory=list)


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
        self.cuts: dict[Cut, set[int]] = {}  # each with the lengths that it cut
        self.code: set[CodeType] = set()  # that led to any
        self._open: list[_Entry] = []
        self._first: dict[Any, torch.Tensor] = {}

    def note(self, cut: Cut, length: int) -> None:
        frames = _stack()
        self.cuts.setdefault(cut, set()).add(length)
        self.code.update(code for code, _ in frames)
        for entry in self._open:
            entry.cuts.setdefault(cut, {}).update(frames[entry.depth :])

    def call(self, held: Held, /, *args: Any, **kwargs: Any) -> Any:
        entry = _Entry(held, self._kept((held, "arguments"), (args, kwargs)), list(self._open), len(_stack()))
        self.entries.append(entry)
        self._open.append(entry)
        try:
            result = held.function(*args, **kwargs)
        finally:
            self._open.pop()
        entry.result = self._kept((held, "result"), result)
        return result

    def _kept(self, source: Any, nested: Any) -> Any:
        """Only the first call of each shape is probed, so later ones share its tensors and memory stays a layer's."""
        leaves, spec = tree_flatten(nested)
        return spec.unflatten(
            self._first.setdefault((source, place, x.shape, x.dtype), x) if torch.is_tensor(x) else x
            for place, x in enumerate(leaves)
        )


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

    length, rows = example.length, example.least_batch
    if not example.varies(dims.TIME.name) or not (survey := run(rows, length, [])) or not survey.cuts:
        return []
    functions = held_functions(model, namespaces, survey.code.__contains__)
    # A step more is cheapest. Whole chunks more or fewer suit a function that takes only those.
    whole = min(math.lcm(*(cut.size for cut in survey.cuts)), _MOST_EXTRA_STEPS)
    factors = (_MORE_ROWS, 1) if example.varies(dims.BATCH.name) else (1,)
    first, calls = None, []
    for extra in (1, whole, -whole, -1):
        runs = ((factor, run(rows * factor, length + extra, functions)) for factor in factors if length + extra > 0)
        factor, second = next((pair for pair in runs if pair[1]), (1, None))
        if not second:
            continue
        if not (cuts := second.cuts.keys() & survey.cuts.keys()):
            return []
        if first := first or run(rows, length, functions):
            paired = _paired(first, second, partial(_label, rows, length, factor, extra))
            calls = list(paired.values())
            # What was padded further out may have kept its length.
            innermost = {cut: entry for entry in second.entries for cut in cuts & entry.cuts.keys()}
            if extra != 1 or all(entry in paired for entry in innermost.values()):
                break
    return calls


def _label(rows: int, length: int, factor: int, extra: int, axis: int | None, a: int, b: int) -> int | str | None:
    """What a size is, from its values in the two runs. In a model with one batch size, the batch is taken to lead."""
    is_batch = b == factor * a and (factor > 1 or (axis, a) == (0, rows))
    if b - a == extra and (a >= length or not is_batch):
        return TIME
    return BATCH if is_batch else a if a == b else None


def _paired(first: _Run, second: _Run, label: Label) -> dict[_Entry, ChunkedCall]:
    """By the second run's entries. A function that is called once for each chunk has no pairs."""
    twins: dict[_Entry, _Entry] = {}
    for held in {entry.held for entry in second.entries}:
        ones, others = ([entry for entry in run.entries if entry.held is held] for run in (first, second))
        twins.update(zip(others, ones, strict=True) if len(ones) == len(others) else ())
    of_time = {cut for cut, lengths in first.cuts.items() if lengths != second.cuts.get(cut, lengths)}
    calls: dict[_Entry, ChunkedCall] = {}
    for entry in second.entries:
        if (twin := twins.get(entry)) and (cuts := of_time & entry.cuts.keys() & twin.cuts.keys()):
            arguments = Flat.of(twin.arguments, entry.arguments, label)
            results = Flat.of(twin.result, entry.result, label)
            if arguments and results and arguments.sequences() and results.layouts:
                code = {part: space for cut in cuts for part, space in entry.cuts[cut].items()}
                callers = [calls[caller] for caller in entry.callers if caller in calls]
                calls[entry] = ChunkedCall(entry.held, arguments, results, cuts, code, callers)
    return calls
