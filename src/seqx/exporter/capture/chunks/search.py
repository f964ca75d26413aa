"""Gives each chunked scan a form that takes one step at a time.

That is a plain recurrence, if one is found to compute the same. Otherwise it is the function itself with chunks of 1.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from seqx.calling.holders import Held
from seqx.calling.namespaces import Namespace
from seqx.calling.preserving import Attributes
from seqx.exporter.capture.chunks.cuts import Cut
from seqx.exporter.capture.chunks.doubled import forgetting_caches
from seqx.exporter.capture.chunks.recording import ChunkedCall, chunked_calls
from seqx.exporter.capture.chunks.trial import EXACT, NEAR, Trial, agree
from seqx.exporter.example import Example
from seqx.idioms import whole_chunks
from seqx.idioms.encoders import without_shortcuts
from seqx.idioms.replacements.readings import castings, readings

_MOST_PROOFS = 6  # for one call. Readings that differ only on extreme values are told apart by their proofs.


@dataclass(frozen=True, eq=False)
class Stepwise:
    """What stands in for the calls that look like a recorded one."""

    call: ChunkedCall
    plain: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    free: tuple[int, ...]  # the places of the arguments that do not matter
    note: str
    adjustments: tuple[str, ...]
    is_own_code: bool = False

    def takes(self, arguments: Any) -> bool:
        return self.call.arguments.fits(arguments, self.free)


def stepwise_forms(model: torch.nn.Module, example: Example, namespaces: list[Namespace]) -> list[Stepwise]:
    with ExitStack() as stack:
        stack.callback(Attributes(model).restore)
        stack.enter_context(without_shortcuts(model))
        calls = chunked_calls(model, example, namespaces)
        for namespace in {id(space): space for call in calls for space in call.code.values()}.values():
            stack.enter_context(forgetting_caches(namespace))
        return _Search(calls, namespaces).forms()


@contextmanager
def installed(forms: list[Stepwise], run: Callable[[Stepwise, Any, Any], Any]) -> Iterator[None]:
    """`run` gets each call that has a form, with its args and kwargs."""

    def dispatch(held: Held, /, *args: Any, **kwargs: Any) -> Any:
        form = next((form for form in forms if form.call.held is held and form.takes((args, kwargs))), None)
        return run(form, args, kwargs) if form else held.function(*args, **kwargs)

    with ExitStack() as stack:
        for held in dict.fromkeys(form.call.held for form in forms):
            stack.enter_context(held.calling(partial(dispatch, held)))
        yield


class _Search:
    def __init__(self, calls: list[ChunkedCall], namespaces: list[Namespace]) -> None:
        self._calls, self._namespaces = calls, namespaces
        self._forms: dict[ChunkedCall, Stepwise] = {}
        self._hopeless: set[Cut] = set()
        self._unprovable: set[ChunkedCall] = set()
        self._no_recurrence: set[Any] = set()

    def forms(self) -> list[Stepwise]:
        # A wrapper that pads goes with the scan that it wraps. A function's own code is tried as far in as it can be.
        self._try(self._as_recurrence, sorted(self._calls, key=lambda call: len(call.callers)))
        self._try(self._at_size_one, sorted(self._calls, key=lambda call: -len(call.callers)))
        return list(dict.fromkeys(self._forms.values()))

    def _try(self, way: Callable[[Trial], Stepwise | None], calls: list[ChunkedCall]) -> None:
        """A function is replaced in all of its calls or in none, since a form takes any size of chunk."""
        for held in dict.fromkeys(call.held for call in calls):
            found: dict[ChunkedCall, Stepwise] = {}
            for call in (call for call in calls if call.held is held and self._open_cuts(call)):
                arguments = call.arguments.spec.unflatten(call.arguments.values)
                known = (form for form in found.values() if form.call.arguments.fits(arguments))
                if not (form := next(known, None) or self._attempt(way, call)):
                    break
                found[call] = form
            else:
                self._forms |= found

    def _attempt(self, way: Callable[[Trial], Stepwise | None], call: ChunkedCall) -> Stepwise | None:
        try:
            return way(Trial(call, self._open_cuts(call), self._namespaces))
        except Exception:  # the model's own code, which fails on a probe
            return None

    def _inner_forms(self, call: ChunkedCall) -> list[Stepwise]:
        return [form for inner, form in self._forms.items() if call in inner.callers]

    def _open_cuts(self, call: ChunkedCall) -> set[Cut]:
        if any(other in self._forms for other in (call, *call.callers)):
            return set()
        return call.cuts.difference(*(form.call.cuts for form in self._inner_forms(call)))

    def _as_recurrence(self, trial: Trial) -> Stepwise | None:
        call = trial.call
        if sum(layout.is_float for layout in call.arguments.layouts.values()) < 3:
            return None
        kind = (call.held.source, *call.arguments.layouts.values())
        if kind in self._no_recurrence:  # the same method of another layer
            return None
        self._no_recurrence.add(kind)
        read = {place: layout for place, layout in call.arguments.layouts.items() if place not in trial.survey.unread}
        if trial.survey.writes or not (ways := castings(read)):
            return None
        example = trial.example()
        found = (reading for way in ways for reading in readings(*way, trial.numbers, call.results, example, agree))
        for reading in itertools.islice(found, _MOST_PROOFS):
            if trial.holds(reading, EXACT):
                self._no_recurrence.remove(kind)
                fillers = {place: part.role.idle for place, part in reading.parts.items()}
                return _form(trial, partial(_flatly, reading), "the plain recurrence that it computes", fillers)
            if not trial.differed:
                self._unprovable.add(call)
                break
        return None

    def _at_size_one(self, trial: Trial) -> Stepwise | None:
        call, inner = trial.call, self._inner_forms(trial.call)
        if (cuts := self._open_cuts(call)) <= self._hopeless:
            return None
        with installed(inner, lambda form, args, kwargs: form.plain(args, kwargs)):
            if not (knob := trial.knob):
                return None
            at_one = partial(trial.run, size=1)
            if call not in self._unprovable and trial.holds(at_one, NEAR, may_narrow=not inner):
                return _form(trial, partial(knob.call, call.held.function, 1), "it runs with chunks of one step", None)
        self._hopeless |= cuts  # its callers would fail in the same way
        return None


def _flatly(function: Callable[[list[Any]], Any], args: Any, kwargs: Any) -> Any:
    return function(tree_leaves((args, kwargs)))


def _form(trial: Trial, plain: Callable[..., Any], what: str, fillers: dict[int, float] | None) -> Stepwise:
    """With no fillers, `plain` is the function's own code."""
    call, adjustments = trial.call, []
    note = f"`{call.held.name}` is exported as {what}."
    if trial.needs_whole_chunks:
        padding = [(place, axis, (fillers or {}).get(place, 0.0)) for place, axis in call.arguments.sequences()]
        adjustments.append(whole_chunks.adjustment(call.held.name, trial.chunk, padding, call.results.sequences()))
        note += f" The file takes any length, and the check pads it to a multiple of {trial.chunk}."
    free = [*trial.survey.unread, *([trial.knob.place] if trial.knob and trial.knob.place is not None else [])]
    return Stepwise(call, plain, tuple(free), note, tuple(adjustments), is_own_code=fillers is None)
