"""Decides how a model is called: once on the whole sequence, or again and again on pieces of one length."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from seqx import calling
from seqx.errors import InputError, SeqxError
from seqx.exporter.calls import carrying
from seqx.exporter.calls.memory import Call, Memory, agree, memory_of, trying
from seqx.exporter.capture.location import error_line
from seqx.exporter.example import Example, TimeAxis
from seqx.idioms.repeated_calls import Caller, Series, framed, in_frames, uneven_cuts
from seqx.runtime.calls import Calls, Join
from seqx.runtime.manifest import BATCH, TIME, Route

_TRACED_CALLS, _SHORT = 8, 32

Shapes = dict[Route, torch.Size]


@dataclass(frozen=True)
class Plan:
    example: Example  # with the inputs of the file
    pieces: Calls | None = None  # calls of one length, which are always right; None for a model that keeps nothing
    whole: Calls | None = None  # to be tried first, if the cuts between calls seem not to matter
    memory: Memory = field(default_factory=Memory)


def plan_calls(
    model: nn.Module, given: Any, time_axis: TimeAxis, max_length: int | None, carry: carrying.Carry, length: int | None
) -> Plan:
    """`length` is that of every call, where the user has set one."""
    names = carrying.carried_names(carry)
    named, first_state = carrying.without_first_state(model, given, list(names)) if names else (given, {})
    example = Example.of(model, named, time_axis, max_length)
    if length is not None and (type(length) is not int or length < 1):
        raise InputError(f"The length of a call is a whole number of at least 1, not {length!r}.")
    try:
        plan = _plan(model, example, names, first_state, length)
    except SeqxError:
        raise
    except Exception as error:  # the user's own code. Where nothing was asked for, capture reports it.
        if names or length:
            raise InputError(f"The model fails on its example, at {error_line(error)}: {error!r}") from error
        return Plan(example)
    if time_axis == 1 and plan.pieces and plan.pieces.adds_time:  # the inputs have one axis, which is then their time
        return plan_calls(model, given, 0, max_length, carry, length)
    return plan


def _plan(
    model: nn.Module,
    example: Example,
    names: Mapping[str, str | None],
    first_state: Mapping[Route, Tensor],
    length: int | None,
) -> Plan:
    trials = _Trials(model, example, length or example.size(TIME))
    if names:
        trials.learn_to_carry(names, first_state)
    memory = trials.memory()
    if not (memory.matters or names or length):
        return Plan(example)
    if not example.varies(TIME):
        if length:
            raise InputError("No input has a time axis, so a call has no length to set.")
        timed = _with_time(example)
        axis = next(spec.shape.index(TIME) for spec in timed.inputs if TIME in spec.shape)
        joins = tuple(Join(route, min(axis, len(shape)), True) for route, shape in trials.shapes(1)[0].items())
        return Plan(timed, replace(trials.calls, adds_time=True, joins=joins), None, memory)
    growing = trials.growing_axes()
    pieces = replace(trials.calls, length=trials.length, joins=trials.joins(growing))
    if length is None and growing is not None:
        for unit in dict.fromkeys((1, trials.length)):
            joins = tuple(Join(route, axis) for route, axis in growing.items())
            whole = replace(pieces, length=unit, any_multiple=True, joins=joins)
            if trials.cuts_agree(whole, memory.written):
                return Plan(example, pieces, whole, memory)
    return Plan(example, pieces, None, memory)


class _Trials:
    """Real calls of the model. Each leaves it as it was."""

    def __init__(self, model: nn.Module, example: Example, length: int) -> None:
        self._model, self._example, self.length = model, example, length
        self._rows, self.calls = 1, Calls()

    def learn_to_carry(self, names: Mapping[str, str | None], first_state: Mapping[Route, Tensor]) -> None:
        """Where the batch lies in the first state shows when the model is called with another batch."""
        own = self._example.size(BATCH)
        guesses = carrying.possible_starts(first_state, own if self._example.varies(BATCH) else None)
        given = self._example.named
        empties = tuple((name, type(given[name]).__name__) for name in names if given.get(name) in ({}, []))
        self.calls, self._rows = (
            Calls(carried=tuple(dict.fromkeys(names).items()), empties=empties, starts=guesses[-1]),
            own,
        )
        with trying(self._model):
            series, untouched = self._series(), self._series().state
            result = self._caller(series)(self._inputs(self.length))
        updated = {name: value for name, value in series.state.items() if carrying.differ(value, untouched[name])}
        self.calls = replace(self.calls, carried=carrying.result_routes(names, result, updated))
        for starts in guesses[:-1]:
            self.calls, self._rows = replace(self.calls, starts=starts), own + 1
            with suppress(Exception):
                self.shapes(2)
                break
        else:
            self.calls = replace(self.calls, starts=guesses[-1])
        self._rows = own

    def memory(self) -> Memory:
        with suppress(Exception):  # most models keep nothing, which a short call shows
            if self.length > _SHORT and not memory_of(self._model, self._caller(), self._inputs(_SHORT)):
                return Memory()
        if self._rows != self._example.size(BATCH):
            with suppress(Exception):
                return memory_of(self._model, self._caller(), self._inputs(self.length)) or Memory()
            self._rows = self._example.size(BATCH)
        return memory_of(self._model, self._caller(), self._inputs(self.length)) or Memory()

    def shapes(self, count: int, length: int | None = None, rows: int | None = None) -> list[Shapes]:
        """Of the outputs of some calls in a row, but for those that are handed on."""
        with trying(self._model):
            call = self._caller(self._series(rows))
            results = [call(self._inputs(length or self.length, rows)) for _ in range(count)]
        state = [route for _, route in self.calls.carried if route is not None]
        return [
            {
                route: value.shape
                for route, value in calling.leaves(result)
                if torch.is_tensor(value) and not any(route[: len(part)] == part for part in state)
            }
            for result in results
        ]

    def growing_axes(self) -> dict[Route, int | None] | None:
        """The axis of each output that is longer in a longer call. None if the model takes no such call."""
        with suppress(Exception):
            (short, again), (long,) = self.shapes(2), self.shapes(1, 2 * self.length)
            pairs = {route: enumerate(zip(shape, long[route], strict=True)) for route, shape in short.items()}
            axes = {route: next((axis for axis, (a, b) in each if a != b), None) for route, each in pairs.items()}
            # One that holds all the calls so far, as a cache does, is twice as long after two.
            return {route: None if again[route] == long[route] else axis for route, axis in axes.items()}
        return None

    def joins(self, growing: Mapping[Route, int | None] | None) -> tuple[Join, ...]:
        """With no axis that grows, time is where the input has it, or on an axis as long as the call, or a new one."""
        spec = next(spec for spec in self._example.inputs if TIME in spec.shape)
        place, behind_batch = spec.shape.index(TIME), int(BATCH in spec.shape[: spec.shape.index(TIME)])

        wider: Shapes = {}
        with suppress(Exception):
            (wider,) = self.shapes(1, rows=self._rows + 1)

        def join(route: Route, shape: torch.Size) -> Join:
            as_long = [axis for axis, size in enumerate(shape) if size == self.length and axis >= behind_batch]
            size = shape[place] if place < len(shape) else None
            axes = [(growing or {}).get(route), *[place] * (size == self.length), *as_long, *[place] * (size == 1)]
            for axis in axes:
                if axis is not None and shape[axis] == wider.get(route, shape)[axis]:  # or it holds the rows
                    return Join(route, axis)
            return Join(route, min(behind_batch, len(shape)), True)

        return tuple(join(route, shape) for route, shape in self.shapes(1)[0].items())

    def cuts_agree(self, calls: Calls, written: Sequence[Tensor]) -> bool:
        """By one probe, which only nominates. The audit decides."""
        total = max(9 * calls.length, self.length)
        caller, results = Caller(self._model, calls, self._example.inputs, written), []
        with suppress(Exception), trying(self._model):
            for caller.cutting in (None, uneven_cuts):
                result = caller(**self._example.arguments(self._inputs(total)))
                results.append([value for _, value in calling.leaves(result)])
            return agree(*results)
        return False

    def _inputs(self, length: int, rows: int | None = None) -> list[Tensor]:
        return [value for _, value in replace(self._example, length=length).tensors(rows or self._rows)]

    def _series(self, rows: int | None = None) -> Series:
        return Series(self._model, self.calls, self._example.inputs, self._example.arguments(self._inputs(1, rows)))

    def _caller(self, series: Series | None = None) -> Call:
        """A function that makes the next call."""
        routes, series = [spec.route for spec in self._example.inputs], series or self._series()
        return lambda inputs: series.next_call(dict(zip(routes, inputs, strict=True)))


def _with_time(example: Example) -> Example:
    """Each input gains a time axis behind its batch."""
    axes = [spec.shape.index(BATCH) + 1 if BATCH in spec.shape else 0 for spec in example.inputs]
    inputs = (replace(s, shape=(*s.shape[:a], TIME, *s.shape[a:])) for s, a in zip(example.inputs, axes, strict=True))
    values = tuple(value.unsqueeze(axis) for value, axis in zip(example.values, axes, strict=True))
    timed = replace(example, inputs=tuple(inputs), values=values, length=_TRACED_CALLS, fixed=example.fixed - {TIME})
    return replace(timed, named=timed.arguments(values))


def by_calls(example: Example, calls: Calls) -> Example:
    """The example with a time axis that counts calls."""
    if calls.adds_time:
        return example
    values = tuple(
        in_frames(value, spec.shape.index(TIME), calls.length) if TIME in spec.shape else value
        for spec, value in zip(example.inputs, example.values, strict=True)
    )
    inputs = tuple(framed(spec, calls) for spec in example.inputs)
    return replace(example, inputs=inputs, values=values, length=_TRACED_CALLS)
