"""Captures a model whose sizes agree only at some lengths, as a U-Net's do at multiples of 8."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from seqx.exporter.capture.capture import Captured
from seqx.exporter.capture.conditions import Tied
from seqx.exporter.example import Example
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.node import workspace
from seqx.exporter.ir.periods import lengths_leaving
from seqx.exporter.ir.resizing import formulas_in, resized
from seqx.exporter.ir.targets import size_source

Capture = Callable[[Example], Captured]


def capture_by_remainder(capture: Capture, example: Example) -> Captured:
    """Where two sizes agree at the example's remainder, it is traced again with that remainder taken for granted."""
    try:
        return _writable(capture(example))
    except Tied as tied:
        found = tied
    period = 1
    while period % found.period:
        period, cause = math.lcm(period, found.period), str(found).partition("\n")[0]
        try:
            with workspace(), lengths_leaving(example.length % period, period):
                captured = _writable(capture(example))
        except Tied as tied:
            found = tied
            continue
        limits = captured.limits
        causes = limits.causes | {"length_period": f"The length is {limits.remainder_rule}, because {cause}"}
        return replace(captured, limits=replace(limits, causes=causes))
    raise found


def _writable(captured: Captured) -> Captured:
    """A size that no file can compute is refused now, while the length can still be fixed."""
    for size in formulas_in(captured.graph):
        if size.has(TIME):
            size_source(size)
    return captured


@contextmanager
def as_assumed(captured: Captured) -> Iterator[Captured]:
    """The passes must simplify sizes as the capture did."""
    if captured.limits.assumed is None:
        yield captured
        return
    with workspace(), lengths_leaving(*captured.limits.assumed):
        yield replace(captured, graph=resized(captured.graph, lambda size: size))
