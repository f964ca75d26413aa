"""Compares a file's output with the original's, and tells a fault from the original's own rounding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from seqx.parity.comparison import Difference, compare, distances
from seqx.parity.schedule import Probe
from seqx.runtime.manifest import Manifest

if TYPE_CHECKING:
    from seqx.parity.conditioning import Envelope
    from seqx.parity.original import Original
    from seqx.parity.precise import Precise

_FEW_VALUES = 64  # so small an output can be near zero by chance, and takes its scale from the other probes
_FAINT = 1e-2  # of the usual outputs; the tolerance of a smaller scale would be finer than float32 is for those


class Judge:
    """`limit` is the tolerance, or None where a budget decides."""

    def __init__(self, original: "Original", manifest: Manifest, probes: Sequence[Probe], limit: float | None) -> None:
        self._original, self._manifest, self._probes, self._limit = original, manifest, probes, limit
        self._exact: dict[Probe, Sequence[np.ndarray] | None] = {}
        self._envelopes: dict[Probe, Envelope] = {}
        self.own_rounding = 0.0  # of the original, measured only where a comparison fails
        self.used_float64 = self.reversed_ties = False
        self._retied: dict[Probe, Sequence[np.ndarray] | None] = {}
        self.unsettled: dict[str, None] = {}  # the kinds of input on which some outputs have no one right value

    def __call__(self, got: np.ndarray, probe: Probe, index: int) -> Difference:
        difference = self.against(got, probe.expected[index], index, probe)
        if self._limit is None or difference.within(self._limit) or got.shape != probe.expected[index].shape:
            return difference
        if probe.kind:
            return self._beyond_conditioning(got, probe, index)
        if not difference.problem and (exact := self._in_float64(probe, index)) is not None:
            self.own_rounding = max(self.own_rounding, self.against(probe.expected[index], exact, index).relative)
            difference = self.better(difference, self.against(got, exact, index))
        return self._with_other_ties(got, probe, index, difference) if self.may_be_rounding(difference) else difference

    def _with_other_ties(self, got: np.ndarray, probe: Probe, index: int, difference: Difference) -> Difference:
        """The difference from the original with some near-ties decided the other way, if that passes."""
        from seqx.parity.near_ties import nearest_outputs

        assert self._limit is not None
        tolerated = self._limit * difference.scale

        def wrongness(outputs: Sequence[np.ndarray]) -> float:
            fits = outputs[index].shape == got.shape
            return float(np.maximum(distances(got, outputs[index]) - tolerated, 0).sum()) if fits else np.inf

        outputs = self._retied.get(probe)
        if probe not in self._retied or (outputs and wrongness(outputs)):
            outputs = self._retied[probe] = nearest_outputs(self._original, probe.inputs, wrongness)
        if not outputs or wrongness(outputs):
            return difference
        self.reversed_ties = True
        return self.against(got, outputs[index], index, probe)

    def against(self, got: np.ndarray, expected: np.ndarray, index: int, probe: Probe | None = None) -> Difference:
        spec, share = self._manifest.outputs[index], float(expected.size < _FEW_VALUES)
        if probe and probe.kind:
            share = max(share, _FAINT)
        return compare(got, expected, spec.shape, spec.logits, share and share * self._usual_scales[index])

    @cached_property
    def precise(self) -> "Precise | None":
        from seqx.parity.precise import precise_copy

        return precise_copy(self._original, self._probes[0].inputs)

    def may_be_rounding(self, difference: Difference) -> bool:
        return self._limit is not None and not difference.problem and not difference.within(self._limit)

    def better(self, single: Difference, double: Difference) -> Difference:
        """The difference from the original in float64, if that passes."""
        if self._limit is None or not double.within(self._limit):
            return single
        self.used_float64 = True
        return double

    @cached_property
    def _usual_scales(self) -> list[float]:
        short = [probe.expected for probe in self._probes if probe.length <= 20 and not probe.kind]
        return [
            max((compare(outputs[index], outputs[index]).scale for outputs in short), default=0.0)
            for index in range(len(self._manifest.outputs))
        ]

    def _in_float64(self, probe: Probe, index: int) -> np.ndarray | None:
        if probe not in self._exact:
            try:
                self._exact[probe] = self.precise(*probe.inputs) if self.precise else None
            except Exception:  # the user's own code
                self._exact[probe] = None
        outputs = self._exact[probe]
        return outputs[index] if outputs and outputs[index].shape == probe.expected[index].shape else None

    def _beyond_conditioning(self, got: np.ndarray, probe: Probe, index: int) -> Difference:
        """The difference that is left where the original's rounding settles its outputs."""
        from seqx.parity.conditioning import RUNS, Envelope

        assert self._limit is not None
        expected = probe.expected[index]
        error = distances(got, expected)
        if probe.rescaled:  # the original may have overflowed, or left its domain
            error[~np.isfinite(expected)] = 0
            if (exact := self._in_float64(probe, index)) is not None:
                error = np.minimum(error, distances(got, exact))
        if probe not in self._envelopes:
            self._envelopes[probe] = Envelope(self._original, probe)
        envelope, tolerated = self._envelopes[probe], self._limit * self.against(got, expected, index, probe).scale
        while (wrong := error > tolerated + envelope.allowance(index)).any() and envelope.runs < RUNS:
            envelope.widen()
        if wrong.any():
            return self.against(np.where(wrong, got, expected), expected, index, probe)
        self.unsettled[probe.kind] = None
        near = np.where(distances(got, expected) <= tolerated, got, expected)
        spec = self._manifest.outputs[index]
        difference = compare(near, expected, spec.shape, spec.logits, tolerated / self._limit if tolerated else 0)
        return replace(difference, finite=0)  # what was excused confirms nothing
