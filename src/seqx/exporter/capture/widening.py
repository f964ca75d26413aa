"""Moves a limit that an `if` on the length sets, where both of its sides are provably one computation.

The lengths next to the limit are captured and audited in their own right. The graph for one stretch then serves the
other too if, with that stretch's lengths written into both, the two have the same nodes.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv

from seqx.errors import ExportError, InputError
from seqx.exporter.capture.capture import Captured
from seqx.exporter.capture.conditions import Limits, Tied, limits_of
from seqx.exporter.capture.remainders import Capture
from seqx.exporter.example import Example
from seqx.exporter.ir.dims import BATCH, TIME, Dim, SizeMismatch
from seqx.exporter.ir.node import workspace
from seqx.exporter.ir.resizing import are_same, resized
from seqx.exporter.ir.rewrite import Graph

_MOST_STRETCHES = 6
_LONGEST, _MOST_WORK = 2049, 2**35  # steps of a neighbour, and those times the model's parameters
_FEW_REMAINDERS = 4


def with_neighbours(model: torch.nn.Module, example: Example, captured: Captured, capture: Capture) -> Captured:
    work = max(1, sum(weight.numel() for weight in model.parameters()))
    longest = max(min(_LONGEST, _MOST_WORK // work), 2 * example.length + captured.limits.length_period)
    for name in ("length_period", "max_length", "min_length"):
        for _ in range(_MOST_STRETCHES):
            length = _next_to(captured.limits, name, example.length)
            if length is None or length > longest or not (other := _stretch(replace(example, length=length), capture)):
                break
            if not (both := _joined(captured, other, name, example, length)):
                break
            captured = both
    return captured


def _next_to(limits: Limits, name: str, near: int) -> int | None:
    if name == "length_period":
        return limits.other_remainder(near) if limits.asks_remainder else None
    if limits.causes.get(name) not in limits.branches:
        return None
    unbounded = replace(limits, min_length=1, max_length=None)
    if name == "max_length":
        return replace(unbounded, min_length=(limits.max_length or 0) + 1).fitted_length(1)
    length = unbounded.fitted_length(limits.min_length - 1)
    return length if 1 < length < limits.min_length else None  # the audit sees to one step


def _stretch(example: Example, capture: Capture) -> Captured | None:
    with suppress(ExportError, InputError):
        try:
            return capture(example)
        except Tied as tied:
            if tied.axis == TIME.name:
                alone = capture(replace(example, fixed=example.fixed | {TIME.name}))
                line = str(tied).partition(" ")[0]
                causes = {
                    name: f"The length is at {bound} {example.length}: the path there ({line}) takes no other."
                    for name, bound in (("min_length", "least"), ("max_length", "most"))
                }
                return replace(alone, limits=replace(alone.limits, causes=causes, branches=frozenset(causes.values())))
    return None


def _joined(ours: Captured, theirs: Captured, name: str, example: Example, length: int) -> Captured | None:
    a, b = ours.limits, theirs.limits
    if name == "length_period":
        union = a.with_remainders_of(b) & replace(b, length_period=1, length_remainders=(0,))
    else:
        union = a.taking(b, name) & b.taking(Limits(), "max_length" if name == "min_length" else "min_length")
    if ours.routes != theirs.routes or not _covers(union, a):
        return None
    for base, other, hint in ((ours, theirs, example.length), (theirs, ours, length)):
        for change in _spellings(base.limits) if not base.limits.fixed_length and not base.limits.assumed else ():
            needs = {new: line for old, line in base.limits.needs.items() if (new := change(old)) != True}  # noqa: E712
            with suppress(ExportError, SizeMismatch):
                limits = union & limits_of(needs, {BATCH: example.batch, TIME: hint}, Limits())
                if _covers(limits, a) and limits.takes_length(length) and _is_same(base.graph, change, other):
                    return replace(
                        base,
                        graph=resized(base.graph, change),
                        limits=replace(limits, needs=needs, assumed=None, branches=a.branches | b.branches),
                        one_step_differs=ours.one_step_differs or theirs.one_step_differs,
                        notes=tuple(dict.fromkeys(ours.notes + theirs.notes)),
                        adjustments=tuple(dict.fromkeys(ours.adjustments + theirs.adjustments)),
                    )
    return None


def _covers(wide: Limits, narrow: Limits) -> bool:
    both = wide & narrow
    ends = [
        (each.fitted_length(1), each.fitted_length(2**31), each.min_batch, each.max_batch) for each in (both, narrow)
    ]
    return ends[0] == ends[1] and both.remainder_rule == narrow.remainder_rule


def _spellings(limits: Limits) -> Iterator[Callable[[Any], Any]]:
    """Ways to write a graph's sizes that agree on its own lengths."""
    yield lambda size: size
    if limits.remainder_rule and not limits.has_remainder(0):
        # Off the multiples, T // 8 is (T - 1) // 8. On them, this makes a padding of `8 - T % 8` vanish.
        yield lambda size: size.xreplace(
            {
                part: FloorDiv(TIME - 1, part.divisor)
                for part in size.atoms(FloorDiv)
                if part.base == TIME and part.divisor.is_Integer and part.divisor % limits.length_period == 0
            }
        )


def _is_same(graph: Graph, change: Callable[[Dim], Dim], other: Captured) -> bool:
    """At every length that the other takes."""
    limits, period = other.limits, other.limits.length_period
    if limits.fixed_length:
        lengths = [limits.fixed_length]
    elif len(limits.length_remainders) <= _FEW_REMAINDERS:
        lengths = [period * (TIME - 1) + (left or period) for left in limits.length_remainders]
    else:
        lengths = [TIME]
    with workspace():
        return all(
            are_same(
                resized(graph, lambda size, length=length: change(size).subs(TIME, length)).outputs,  # type: ignore[misc]
                resized(other.graph, lambda size, length=length: size.subs(TIME, length)).outputs,  # type: ignore[misc]
            )
            for length in lengths
        )
