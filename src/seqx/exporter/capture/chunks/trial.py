"""Holds a chunked call to a plain form, under the rules for every replacement.

Where the size of its chunks can be set, most probes use chunks of 2, so that a few steps cross many boundaries.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from seqx.calling.namespaces import Namespace
from seqx.exporter.capture.chunks.cuts import Cut, watching_cuts
from seqx.exporter.capture.chunks.doubled import InFloat64
from seqx.exporter.capture.chunks.knobs import Knob, knobs_of
from seqx.exporter.capture.chunks.probes import Prober, Values
from seqx.exporter.capture.chunks.recording import ChunkedCall
from seqx.exporter.capture.equivalence import proof_for
from seqx.exporter.capture.ledger import whole_operations
from seqx.exporter.capture.positions import Position
from seqx.idioms.replacements.entry import Meaning, Probe
from seqx.idioms.replacements.layouts import BATCH, TIME

EXACT, NEAR = 1e-8, 2e-5  # the second leaves room for tables that the model rounded to float32

_SMALL_CHUNK = 2
_USUAL_CHUNKS, _MOST_CHUNKS, _MOST_STEPS = 325, 2100, 2**14 + 2**8  # in a long probe
_OVERFLOW = 1e100

Plain = Callable[[Values], Any]


class _Differs(Exception):
    pass


class Survey(NamedTuple):
    unread: list[int]  # the places of the tensors that the function is handed and never looks at
    sizes: set[int]  # of every axis that it works with
    writes: bool  # into an argument


class Trial:
    """`cuts` are those of the call that are still to be dealt with."""

    def __init__(self, call: ChunkedCall, cuts: set[Cut], namespaces: list[Namespace]) -> None:
        self.call, self._cuts, self._namespaces = call, cuts, namespaces
        self.chunk = max(cut.size for cut in cuts)
        self._knobs = knobs_of(call)
        self.differed = False  # from the latest plain form. If a proof fails without that, so will any other.
        self.numbers = [knob.value for knob in self._knobs if type(knob.value) is float]

    @cached_property
    def knob(self) -> Knob | None:
        """The one that sets the size of the chunks: with another value in it, the cuts have that size."""
        size, seen = _SMALL_CHUNK + (self.chunk == _SMALL_CHUNK), set[Cut]()
        wanted = {Cut(cut.site, size) for cut in self._cuts if cut.size == self.chunk}
        for knob in (knob for knob in self._knobs if type(knob.value) is int and knob.value == self.chunk):
            seen.clear()
            args, kwargs = self.call.arguments.spec.unflatten(Prober(self.call.arguments, False).usual(6))
            try:
                with watching_cuts(self._namespaces, 6, lambda cut, _: seen.add(cut)), whole_operations(), InFloat64():
                    knob.call(self.call.held.function, size, args, kwargs)
            except Exception:  # it sets something else
                continue
            if seen & wanted and not any(cut.size == self.chunk for cut in seen & self._cuts):
                return knob
        return None

    @property
    def _size(self) -> int:
        return _SMALL_CHUNK if self.knob else self.chunk

    def _run(self, values: Values, size: int, mode: InFloat64) -> Any:
        args, kwargs = self.call.arguments.spec.unflatten(values)
        with whole_operations(), mode:
            if self.knob:
                return self.knob.call(self.call.held.function, size, args, kwargs)
            return self.call.held.function(*args, **kwargs)

    def run(self, values: Values, size: int | None = None) -> Any:
        copies, mode = _copied(values), InFloat64()
        result = self._run(copies, size or self._size, mode)
        if any(id(copies[place]) in mode.read for place in self.survey.unread):
            raise _Differs
        return result

    def _tensors(self, result: Any) -> list[Tensor]:
        leaves = tree_leaves(result)
        return [layout.leading(leaves[place]) for place, layout in self.call.results.layouts.items()]

    def _results(self, values: Values, size: int | None = None) -> list[Tensor]:
        return self._tensors(self.run(values, size))

    def _runs(self, values: Values, size: int | None = None) -> bool:
        try:
            self._results(values, size)
        except Exception:  # each rejects a size in its own way
            return False
        return True

    @cached_property
    def survey(self) -> Survey:
        values = Prober(self.call.arguments, False).usual(2 * self._size)
        copies, mode, places = _copied(values), InFloat64(), self.call.arguments.layouts
        self._run(copies, self._size, mode)
        unread = [place for place in places if id(copies[place]) not in mode.read]
        return Survey(unread, mode.sizes, any(not torch.equal(copies[place], values[place]) for place in places))

    def prober(self, narrow: bool) -> Prober:
        return Prober(self.call.arguments, narrow, self.survey.unread)

    @cached_property
    def narrows(self) -> bool:
        """Whether it takes narrow tensors, on which long probes are cheap."""
        return self._runs(self.prober(True).usual(2 * self._size))

    @cached_property
    def needs_whole_chunks(self) -> bool:
        return not self._runs(self.prober(self.narrows).usual(self.chunk + 1), self.chunk)

    def example(self) -> tuple[Values, list[Tensor]]:
        """Arguments and their results, by which to choose among plain forms."""
        values = self.prober(self.narrows).usual(max(4, self._size) if self.needs_whole_chunks else 4)
        return values, self._results(values)

    def holds(self, plain: Plain, tolerance: float, may_narrow: bool = True) -> bool:
        self.differed = False
        if any(BATCH not in layout.shape for layout in self.call.results.layouts.values()):
            return False
        size, spare = self._size, int(not self.needs_whole_chunks)
        prober, wide = self.prober(self.narrows and may_narrow), self.prober(False)
        agreed = partial(self._agreed, plain, tolerance, prober)

        def needed(probes: Iterable[Probe]) -> list[Probe]:
            if not (listed := list(probes)):
                raise _Differs
            return listed

        @cache
        def linear() -> list[int]:
            return prober.linear_places(lambda values: self._tensors(plain(values))[0])

        @cache
        def short(length: int) -> list[Probe]:
            steps = length * size if not spare else length if length < 9 else size + 7
            probes = needed(agreed([prober.usual(steps)], size))
            if length == 2:  # at the model's own chunk size, and at its own widths
                probes += needed(agreed(prober.lasting(2 * self.chunk + 3 * spare)[:2], self.chunk))
                probes += needed(agreed(wide.lasting(2 * size + spare)[:2], size))
            elif length != 3:
                for rows in prober.extreme(steps, linear(), shared_too=length == 4):
                    probes += agreed(rows, size)
            return probes

        @cache
        def long(chunks: int) -> list[Probe]:
            return needed(agreed(prober.lasting(chunks * size + spare), size))

        most = min(_MOST_CHUNKS, _MOST_STEPS // size)
        meaning = Meaning(short, long, min(_USUAL_CHUNKS, most // 2), (), utmost=most, numbers=(*self._counts(),))
        return bool(proof_for(meaning, lambda *values, size: self.run(list(values), size), self._namespaces))

    def _agreed(self, plain: Plain, tolerance: float, prober: Prober, rows: list[Values], size: int) -> Iterator[Probe]:
        """The rows are compared here, and handed on only so that what they cross is counted.

        Where the original overflows or fails it has no answer, and what it crossed there shows nothing.
        """
        try:
            got = self._results(values := prober.batch(rows), size)
        except (RuntimeError, AssertionError, ValueError):
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if len(rows) > 1 else ():
                yield from self._agreed(plain, tolerance, prober, half, size)
            return
        valid = torch.stack([(x.abs() < _OVERFLOW).reshape(len(rows), -1).all(1) for x in got]).all(0)
        if valid.all():
            pairs = zip(got, self._tensors(plain(values)), self.call.results.layouts.values(), strict=True)
            if not all(agree(x, y, tolerance, TIME in layout.shape) for x, y, layout in pairs):
                self.differed = True
                raise _Differs
            yield Probe(tuple(values), {"size": Position(size)})
        elif valid.any():
            yield from self._agreed(plain, tolerance, prober, list(itertools.compress(rows, valid)), size)

    def _counts(self) -> Iterable[int]:
        """Any whole number within its reach, other than a size, may count chunks where no position meets it."""
        sizes = {self.chunk, *self.survey.sizes}
        return (abs(int(knob.value)) for knob in self._knobs if type(knob.value) is int and knob.value not in sizes)


def _copied(values: Values) -> Values:
    return [x.clone() if torch.is_tensor(x) else x for x in values]


def agree(got: Tensor, wanted: Tensor, tolerance: float = EXACT, by_step: bool = False) -> bool:
    """Each row, and each of its steps, on its own scale. A last state may be off by what a step of padding adds."""
    if got.shape != wanted.shape:
        return False
    shape = (len(got), got.shape[1] if by_step else 1, -1)
    got, wanted = got.double().reshape(shape), wanted.double().reshape(shape)
    scale = wanted.abs().amax(2, keepdim=True).clamp(min=0 if by_step else 0.1)
    return bool(((got - wanted).abs() <= tolerance * scale + 1e-13 * scale.amax(1, keepdim=True)).all())
