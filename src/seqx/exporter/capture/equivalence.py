"""Decides whether a function computes what its replacement does, from the operations that it runs.

It must agree on every probe, and the probes must have left it nowhere to hide: they cross each threshold that it tests
a value against, and are longer than each number that it measures a position against.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqx.calling import leaves
from seqx.calling.namespaces import Namespace
from seqx.exporter.capture.decisions import Coverage
from seqx.exporter.capture.ledger import Call, Ledger, whole_operations
from seqx.exporter.capture.levels import keeps_gaining_levels
from seqx.exporter.capture.positions import numbers_that_meet_positions
from seqx.idioms.replacements.entry import Meaning, Probe

_SHORT_LENGTHS = (1, 2, 3, 4, 9)
_FIRST_LONG, _GROWTH = 13, 5
_MOST_OPERATIONS = 20_000


@dataclass
class Proof:
    """Holds for the calls that the function made on the probes. Other widths or options may lead it elsewhere."""

    function: Callable[..., Any]
    meaning: Meaning
    calls: set[Call]
    _covered: dict[str, bool] = field(default_factory=dict)

    def covers(self, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """The tensors are real ones."""
        as_probed = self.meaning.as_probed
        probe = as_probed(args, options) if as_probed else Probe(tuple(map(self._shortened, args)), options)
        if probe is None:
            return False
        key = repr(
            [leaf.shape[1:] if torch.is_tensor(leaf) else leaf for _, leaf in leaves((probe.arguments, probe.options))]
        )
        if key not in self._covered:
            ledger = Ledger()
            with whole_operations():
                _passes(probe, self.function, ledger)
            self._covered[key] = ledger.live().keys() <= self.calls and not _reads_values(ledger)
        return self._covered[key]

    def _shortened(self, value: Any) -> Any:
        for axis in self.meaning.time_axes if torch.is_tensor(value) and value.dim() > 1 else ():
            value = value.narrow(axis, 0, min(value.shape[axis], _SHORT_LENGTHS[-1]))
        return value


def proof_for(meaning: Meaning, function: Callable[..., Any], namespaces: list[Namespace]) -> Proof | None:
    try:
        with whole_operations():
            glance = all(_passes(probe, function) for probe in meaning.short_probes(_SHORT_LENGTHS[-2]))
            calls = glance and _calls_on_probes(meaning, function, namespaces)
    except Exception:  # a function of the same name that does another job
        return None
    if not calls or (meaning.blanks and not keeps_gaining_levels(function, meaning.blanks)):
        return None
    return Proof(function, meaning, calls)


def _calls_on_probes(meaning: Meaning, function: Callable[..., Any], namespaces: list[Namespace]) -> set[Call] | None:
    """None unless it withstands them."""
    coverage, live, numbers = Coverage(), set[Call](), set[float](meaning.numbers)

    def operations(probes: Iterable[Probe], length: int) -> int:
        """How many they ran, or none if one failed."""
        coverage.length, total = length, 1
        for probe in probes:
            ledger = Ledger(coverage)
            if not _passes(probe, function, ledger) or _reads_values(ledger):
                return 0
            live.update(ledger.live())
            total += ledger.operations
        return total

    def watched(*args: Any, **kwargs: Any) -> Any:
        with numbers_that_meet_positions(namespaces, numbers):
            return function(*args, **kwargs)

    for length in _SHORT_LENGTHS:
        if not operations(meaning.short_probes(length), length):
            return None
    for probe in (*meaning.short_probes(_SHORT_LENGTHS[1]), *meaning.long_probes(_SHORT_LENGTHS[-1])):
        _passes(probe, watched)
    needed = int(2 * max(numbers, default=0)) + 1
    if needed > max(meaning.longest, meaning.utmost):
        return None
    longest, shorter, length = max(meaning.longest, needed), _SHORT_LENGTHS[-1], _FIRST_LONG
    earlier = operations(meaning.long_probes(shorter), shorter)
    while earlier and (count := operations(meaning.long_probes(length), length)):
        next_count = count * _GROWTH ** math.log(count / earlier, length / shorter)
        if length == longest or (next_count > _MOST_OPERATIONS and not length < needed <= meaning.utmost):
            undecided = [
                found for _, found in coverage.open_among(live) if not meaning.excuses(found.op, found.threshold)
            ]
            return live if not undecided and needed <= length else None
        shorter, length, earlier = length, min(length * _GROWTH, longest), count
    return None


def _passes(probe: Probe, function: Callable[..., Any], ledger: Ledger | None = None) -> bool:
    arguments = [value.clone() if torch.is_tensor(value) else value for value in probe.arguments]
    if ledger:
        ledger.inputs(_tensors((arguments, probe.options)))
    with ledger or nullcontext():
        results = _tensors(function(*arguments, **probe.options))
    if ledger:
        ledger.outputs(results)
    wanted = _tensors(probe.expected)
    return not wanted or (len(results) == len(wanted) and all(map(partial(_is_close, probe), results, wanted)))


def _is_close(probe: Probe, got: Tensor, wanted: Tensor) -> bool:
    if got.shape != wanted.shape:
        return False
    floor = 2e-5 * wanted.abs().max().item() if probe.floor is None else probe.floor
    close = torch.isclose(got, wanted, rtol=1e-4, atol=floor)
    # A NaN or an infinity among the arguments may spread further in the original, which then has no answer there.
    is_finite = all(tensor.isfinite().logical_or(tensor.isneginf()).all() for tensor in _tensors(probe.arguments))
    return bool((close if is_finite else close | got.isnan()).all())


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if torch.is_tensor(leaf)]


def _reads_values(ledger: Ledger) -> bool:
    return any(entry.answers for entry in ledger.entries.values())
