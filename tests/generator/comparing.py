"""Tells a wrong result from one that rounding explains."""

import numpy as np

TOLERANCE = 1e-4
_MARGIN = 4  # over the spread of the model's own results


def _special(y):
    """0 for a finite value, and a number of its own for NaN and for each infinity."""
    return np.isnan(y) + 2 * np.isposinf(y) + 4 * np.isneginf(y)


def difference(got, want, variants=()):
    """How `got` is wrong, or None.

    `variants` are results that are as right as `want`: the model's in float64, and on inputs off by a few roundings.
    A result may stray a few times as far as they do. Where they disagree on what is finite, nothing is asked.
    """
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"it gives {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if want.dtype.kind != "f":
        wrong = got != want
    else:
        variants = [variant for variant in variants if variant.shape == want.shape]
        settled = np.all([_special(variant) == _special(want) for variant in (want, *variants)], axis=0)
        finite = settled & np.isfinite(want)

        def gap(other):
            return np.abs(np.where(finite, other, 0).astype(np.float64) - np.where(finite, want, 0))

        spread = max((gap(variant).max(initial=0) for variant in variants), default=0)
        allowed = TOLERANCE * max(np.abs(want[finite]).max(initial=0), 1e-6) + _MARGIN * spread
        wrong = (settled & (_special(got) != _special(want))) | (gap(got) > allowed)
    if not wrong.any():
        return None
    place = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {wrong.size} values differ, first at {place}: {got[place]}, not {want[place]}"
