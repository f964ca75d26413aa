"""Captures a model with batch and length free or, failing that, with as few of them fixed as it takes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from seqx import calling
from seqx.calling.preserving import Attributes, WeightGuard
from seqx.errors import ExportError, InputError
from seqx.exporter.capture.capture import Captured
from seqx.exporter.capture.conditions import Tied
from seqx.exporter.capture.location import error_line
from seqx.exporter.capture.remainders import capture_by_remainder
from seqx.exporter.capture.unrolling import Unrolled
from seqx.exporter.capture.widening import with_neighbours
from seqx.exporter.example import Example
from seqx.parity.report import cause_of
from seqx.runtime.manifest import BATCH, TIME

_Axes = frozenset[str]  # those that are fixed
_Failure = ExportError | InputError


def capture_widest(
    model: torch.nn.Module, example: Example, capture: Callable[[Example], Captured], guard: WeightGuard, keep: str
) -> tuple[Example, Captured]:
    """Also gives the example as it was captured. `keep` is a reason why the length must stay free, if there is one."""
    capture = partial(capture_by_remainder, capture)
    attempts = _Attempts(example, capture)
    fixed = attempts.fewest(frozenset(filter(example.varies, [BATCH] if keep else [BATCH, TIME])))
    if fixed is None:
        raise attempts.refusal(keep)
    example, captured = attempts.successes[fixed]
    if not captured.limits.has_remainder(example.size(TIME)):  # a short example is traced at another length
        period = captured.limits.length_period
        with suppress(ExportError, InputError):
            own = replace(example, length=example.length + (example.size(TIME) - example.length) % period)
            example, captured = own, capture(own)
    captured, causes = with_neighbours(model, example, captured, capture), {}
    for axis in sorted(fixed):
        noun, name = ("batch size", "max_batch") if axis == BATCH else ("length", "max_length")
        if failure := _failure_elsewhere(model, example, axis, guard):
            why = f"the model needs it. {failure}" + " For an input with no time, set the time axis to none." * (
                axis == TIME
            )
        else:
            why = f"seqx cannot follow the model at another. {attempts.cause(fixed, axis)}"
        causes[name] = f"The {noun} is fixed at {example.size(axis)}, because {why}"
    if example.varies(BATCH) and captured.limits.min_batch == example.least_batch > 1:
        causes["min_batch"] = f"The batch size is at least {example.least_batch}. {attempts.cause(fixed, BATCH)}"
    return example, replace(captured, limits=replace(captured.limits, causes=causes | captured.limits.causes))


class _Attempts:
    def __init__(self, example: Example, capture: Callable[[Example], Captured]) -> None:
        self._example, self._capture = example, capture
        self.successes: dict[_Axes, tuple[Example, Captured]] = {}
        self._failures: dict[_Axes, _Failure] = {}

    def fewest(self, fixable: _Axes) -> _Axes | None:
        """A failure that names its axis saves the search. A length that varies is worth more than a batch."""
        fixed: _Axes = frozenset()
        while not self._works(fixed):
            failure = self._failures[fixed]
            if not isinstance(failure, Tied) or failure.axis not in fixable - fixed:
                if not self._works(fixable):
                    return None
                return next(filter(self._works, [fixable & (fixed | {BATCH}), fixable & (fixed | {TIME}), fixable]))
            fixed |= {failure.axis}
        return fixed

    def _works(self, fixed: _Axes) -> bool:
        if fixed in self.successes or fixed in self._failures:
            return fixed in self.successes
        failure: _Failure | None = None
        for changed, example in self._example.trials(fixed):
            if failure is None or isinstance(failure, InputError) or getattr(failure, "axis", None) == changed:
                try:
                    self.successes[fixed] = example, self._capture(example)
                    return True
                except (ExportError, InputError) as error:
                    failure = self._failures[fixed] = error
        return False

    def cause(self, fixed: _Axes, axis: str) -> str:
        """What went wrong while this axis was free, and as much else was fixed as was tried."""
        free = [tried for tried in self._failures if axis not in tried and tried <= fixed]
        return " ".join(str(self._failures[max(free, key=len)]).splitlines())

    def refusal(self, keep: str) -> _Failure:
        """What no fixed size cures is the true obstacle, unless the model does not even run at the example's sizes."""
        first, last = self._failures[frozenset()], self._failures[max(self._failures, key=len)]
        if isinstance(last, Tied) and keep:
            return ExportError(f"{last}\n{keep}")
        if isinstance(last, Unrolled):
            return ExportError(f"{first}\n{last}")
        if isinstance(first, InputError):
            return last
        if isinstance(last, InputError):
            return first
        if isinstance(first, Tied):
            return last
        return first if str(last).partition(" ")[0] in str(first) else ExportError(f"{first}\n{last}")


def _failure_elsewhere(model: torch.nn.Module, example: Example, axis: str, guard: WeightGuard) -> str:
    """How PyTorch itself fails at another size. It is empty if the model runs at one."""
    size, failure = example.size(axis), ""
    for other in (size // 2 or 2, size + 1, 2 * size):
        resized = replace(example, batch=other) if axis == BATCH else replace(example, length=other)
        attributes = Attributes(model)
        try:
            with calling.evaluating(model), guard:
                calling.call(model, resized.arguments([value for _, value in resized.tensors(resized.batch)]))
        except Exception as error:  # the user's own code
            failure = f"At {other}, {error_line(error)} fails with {cause_of(error).rstrip('.')}."
        else:
            return ""
        finally:
            attributes.restore()
    return failure
