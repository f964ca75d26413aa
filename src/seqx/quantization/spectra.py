"""The held-out signals with other spectra, so that the report also holds for recordings unlike those given."""

from functools import reduce

import numpy as np

from seqx.parity.probes import is_measure
from seqx.parity.special_values import holds
from seqx.quantization.passes import Inputs
from seqx.runtime.manifest import BATCH, TIME, Input, Manifest

_QUIET = 0.03  # 30 dB


def other_spectra(manifest: Manifest, inputs: Inputs) -> tuple[Inputs, ...]:
    """One copy in which the lower half is quiet, and one for the upper half. None if no input is a signal."""
    chosen = [is_measure(spec) and spec.shape.count(TIME) == 1 for spec in manifest.inputs]
    given = list(zip(manifest.inputs, inputs, chosen, strict=True))
    halves = (False, True) if any(chosen) else ()
    return tuple([_quieted(spec, x, upper) if is_signal else x for spec, x, is_signal in given] for upper in halves)


def _quieted(spec: Input, x: np.ndarray, upper: bool) -> np.ndarray:
    """Half of the features vary less about their means. A waveform has no features, so half of its frequencies do."""
    time = spec.shape.index(TIME)
    marked = reduce(np.logical_or, (holds(x, each["value"]) for each in spec.sampler.get("special", ())), x != x)
    mean = np.ma.array(x, np.float64, mask=marked).mean(time, keepdims=True).filled(0)
    features = [axis for axis, name in enumerate(spec.shape) if name not in (BATCH, TIME) and x.shape[axis] > 2]
    axis, values = max(features, key=x.shape.__getitem__, default=time), np.where(marked, 0, x - mean)
    values = values if features else np.fft.rfft(values, axis=time)
    is_quiet = (np.arange(values.shape[axis]) >= values.shape[axis] // 2) == upper
    values = values * np.where(is_quiet, _QUIET, 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
    values = values if features else np.fft.irfft(values, x.shape[time], time)
    return np.where(marked, x, mean + values).astype(x.dtype)  # sentinels and padding stay
