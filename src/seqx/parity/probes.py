"""Fresh inputs, of any batch and length, that mean what the example meant.

`describe` reads an example as one of these kinds, and `draw` makes more of it:

    integers    token ids, or whole numbers in the example's range
    normal      floats with the example's mean and spread
    uniform     floats in the example's range, where they all have one sign
    features    floats with each feature's own mean and spread, or range, where those differ
    increasing  positions or timestamps
    padding     a mask that keeps each row's first (or last) steps
    triangle    a mask over two time axes, such as a causal one
    flags       two values, scattered
    length      a number of steps for each row
    start       an index of a step for each row
    constant    one value that no other could stand for

Recorded cases depend on what each kind draws, so a kind never changes. Add a new one instead.
A sampler may also list the example's special values, which only `draw_special` uses.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from seqx.errors import InputError
from seqx.parity.draws import Draws
from seqx.parity.features import describe_features, draw_features
from seqx.parity.special_values import find_special, holds, place_special
from seqx.runtime.manifest import BATCH, TIME, Input, Manifest, concrete

Sampler = dict[str, Any]

_MASK_NAME = re.compile("mask|pad|valid", re.IGNORECASE)
_MEASURES = ("normal", "uniform", "features")  # the kinds whose values could as well be larger or smaller
_STUDIED_VALUES = 1 << 20
_HUGE = 1e4  # at this size and beyond, the second value of a two-valued input hides a step


def describe(example: np.ndarray, spec: Input, synthetic: bool) -> Sampler:
    """How to draw inputs like this one. A `synthetic` example holds random values, which say nothing."""
    example = np.asarray(example)
    if synthetic:
        return _kind(example, spec, synthetic) | {"synthetic": True}
    sampler = _kind(example, spec, synthetic)
    if sampler["kind"] not in ("integers", "increasing", *_MEASURES):
        return sampler
    example = _thinned(example, spec)
    special = find_special(example, spec)
    if sampler["kind"] in _MEASURES:
        usual = np.abs(example.astype(np.float64)) < 1e30
        ordinary = usual & ~np.any([holds(example, each["value"]) for each in special], axis=0)
        if len(np.unique(example[ordinary])) > 1:  # or else the special values are all that there is to go by
            usual = ordinary
        sampler = describe_features(example, usual, spec.shape) or _floats(
            example[usual] if usual.any() else example, TIME in spec.shape
        )
    return sampler | {"special": special} if special else sampler


def _thinned(example: np.ndarray, spec: Input) -> np.ndarray:
    """Of a large example, evenly spaced steps and rows, with the two at each end."""
    for name in (TIME, BATCH):
        if name in spec.shape and example.size > _STUDIED_VALUES:
            axis = spec.shape.index(name)
            size = example.shape[axis]
            spaced = np.arange(0, size, -(-example.size // _STUDIED_VALUES))
            example = example.take(np.union1d(spaced, np.array([1, -2, -1]) % size), axis)
    return example


def _kind(example: np.ndarray, spec: Input, synthetic: bool) -> Sampler:
    kind, timed = example.dtype.kind, TIME in spec.shape
    if not example.size:
        return {"kind": "constant", "value": 0}
    if timed and not synthetic and (increasing := _increasing(example, spec)):
        return increasing
    if spec.vocabulary is not None:
        return {"kind": "integers", "low": 0, "high": spec.vocabulary - 1}
    if timed and synthetic and (kind == "b" or _MASK_NAME.search(spec.name)):
        return {"kind": "padding", "keep": 1, "drop": 0, "side": "right"}
    if synthetic and kind == "f":
        return {"kind": "normal", "mean": 0.0, "spread": 1.0}
    if (timed or kind == "b") and (mask := _mask(example, spec)):
        return mask
    return _whole_numbers(example, spec) if kind in "iu" else _floats(example, timed)


def draw(manifest: Manifest, batch: int, length: int, seed: int = 0) -> tuple[np.ndarray, ...]:
    """One array for each of the model's inputs."""
    arrays = []
    for index, spec in enumerate(manifest.inputs):
        shape = concrete(spec.shape, batch, length)
        with _readable(spec):
            values = _draw(_sampler(spec), spec, shape, length, Draws(seed, batch, length, index))
            arrays.append(np.broadcast_to(values, shape).astype(spec.dtype, order="C"))
    return tuple(arrays)


def draw_special(
    manifest: Manifest, batch: int, length: int, seed: int = 0, finite: bool = False
) -> tuple[np.ndarray, ...]:
    """As `draw`, with the example's special values where they belong. `finite` leaves out NaN and infinities."""
    arrays, draws = draw(manifest, batch, length, seed), Draws("special", seed, batch, length)
    kept = _unpadded_lengths(manifest, arrays)
    if kept is None:
        kept = _lengths(draws, (batch,), length)
        kept[-1] = min(kept[-1], max(1, length * 2 // 3))
    for spec, array in zip(manifest.inputs, arrays, strict=True):
        with _readable(spec):
            place_special(array, spec, kept, draws, finite)
    return arrays


def has_special(manifest: Manifest) -> bool:
    return any(spec.sampler.get("special") for spec in manifest.inputs)


def is_measure(spec: Input) -> bool:
    """Whether its values could as well be larger or smaller, unlike ids, masks and times."""
    return _sampler(spec)["kind"] in _MEASURES


def rescaled(manifest: Manifest, arrays: Sequence[np.ndarray], factor: float) -> tuple[np.ndarray, ...] | None:
    """The inputs with their measures multiplied, but not ids, masks or times. None if there is no measure."""
    chosen = list(map(is_measure, manifest.inputs))
    with np.errstate(over="ignore"):
        scaled = tuple(
            np.asarray(a * np.float64(factor), a.dtype) if measure else a
            for a, measure in zip(arrays, chosen, strict=True)
        )
    fits = all(np.isfinite(array).all() for array, measure in zip(scaled, chosen, strict=True) if measure)
    return scaled if any(chosen) and fits else None


def _sampler(spec: Input) -> Sampler:
    return spec.sampler or _kind(np.zeros(1, spec.dtype), spec, synthetic=True)


@contextmanager
def _readable(spec: Input) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"The manifest is damaged or newer: cannot draw {spec.name} from {spec.sampler!s:.200}."
        ) from error


def _unpadded_lengths(manifest: Manifest, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """Of each row, if a mask or an input of lengths says so. Padding values must agree with it."""
    for spec, array in zip(manifest.inputs, arrays, strict=True):
        if spec.sampler.get("kind") == "length" and spec.shape == (BATCH,):
            return array.astype(np.int64)
        if spec.sampler.get("kind") == "padding" and BATCH in spec.shape:
            rows = np.moveaxis(array == float(spec.sampler["keep"]), spec.shape.index(BATCH), 0)
            return np.rint(rows.reshape(len(rows), -1).mean(1) * array.shape[spec.shape.index(TIME)]).astype(np.int64)
    return None


def _increasing(example: np.ndarray, spec: Input) -> Sampler | None:
    rows = np.moveaxis(example, spec.shape.index(TIME), -1).astype(np.float64)
    if rows.shape[-1] < 2 or not np.isfinite(rows).all():
        return None
    gaps = np.diff(rows)
    # A few values can rise by chance, and arange is also the usual stand-in for token ids.
    named = re.search(r"(^|[._])(pos|position|time|timestamp|t|ts)s?($|[._])", spec.name, re.IGNORECASE)
    if gaps.min() <= 0 or not (named or (spec.vocabulary is None and gaps.size >= 12 and rows.ndim <= 2)):
        return None
    return {"kind": "increasing", "first": rows.min().item(), "low": gaps.min().item(), "high": gaps.max().item()}


def _mask(example: np.ndarray, spec: Input) -> Sampler | None:
    values, named = np.unique(example)[:3].tolist(), bool(_MASK_NAME.search(spec.name))
    if len(values) == 2 and values[1] == 0 and values[0] <= -_HUGE:
        choices = [(0, values[0])]
    elif not set(values) <= {0, 1}:
        return None
    elif example.dtype.kind == "f" and values == [0]:  # a stand-in, or an additive mask that hides nothing
        return {"kind": "constant", "value": 0} if named else None
    elif example.dtype.kind == "f" and values == [1] and not named:
        return None
    else:
        choices = [(1, 0), (0, 1)]
    axes = [axis for axis, size in enumerate(spec.shape) if size == TIME]
    if len(axes) == 2:
        square = np.moveaxis(example, axes, (-2, -1))
        corner = square.reshape(-1, *square.shape[-2:])[0]
        regions = [corner[-1, 0].item(), corner[0, 0].item(), corner[0, -1].item()]
        if (square == np.take(regions, _sides(len(corner)))).all():
            return {"kind": "triangle", "values": regions}
    if axes:
        rows = np.moveaxis(example, axes[-1], -1)
        for keep, drop in choices:
            for side, kept in (("right", rows == keep), ("left", rows[..., ::-1] == keep)):
                if kept[..., 0].all() and (kept[..., :-1] >= kept[..., 1:]).all():
                    return {"kind": "padding", "keep": keep, "drop": drop, "side": side}
    keep, drop = choices[0]
    sampler = {"kind": "flags", "keep": keep, "drop": drop, "share": float(np.clip((example == keep).mean(), 0.1, 0.9))}
    if axes and len(np.unique(first := np.take(example, 0, axes[-1]))) == 1:
        sampler["first"] = first.flat[0].item()
    return sampler


def _whole_numbers(example: np.ndarray, spec: Input) -> Sampler:
    low, high = int(example.min()), int(example.max())
    if TIME in spec.shape or low < 0:
        return {"kind": "integers", "low": low, "high": high}
    if re.search(r"len(gth)?s?($|[._])", spec.name, re.IGNORECASE):
        return {"kind": "length"}
    if re.search("start", spec.name, re.IGNORECASE):
        return {"kind": "start"}
    # It may count steps or be a label. Values within both the sequence and the example's range suit either.
    return {"kind": "length" if low else "start", "high": high}


def _floats(example: np.ndarray, timed: bool) -> Sampler:
    finite = example[np.abs(example.astype(np.float64)) < 1e30].astype(np.float64)
    if not finite.size:
        return {"kind": "constant", "value": example.flat[0].item()}
    low, high = finite.min().item(), finite.max().item()
    if low == high == 0:
        # Zeros would hide an input that is ignored. A state may hold a normaliser, so it stays positive.
        return {"kind": "normal", "mean": 0.0, "spread": 1.0} if timed else {"kind": "uniform", "low": 0.0, "high": 1.0}
    if low == high:
        return {"kind": "uniform", "low": low / 2, "high": high}
    if low >= 0 or high <= 0:
        return {"kind": "uniform", "low": low, "high": high}
    return {"kind": "normal", "mean": finite.mean().item(), "spread": finite.std().item()}


def _draw(sampler: Sampler, spec: Input, shape: tuple[int, ...], length: int, draws: Draws) -> Any:
    times = [axis for axis, size in enumerate(spec.shape) if size == TIME]

    def number(key: str) -> float:
        return float(sampler[key])  # an infinity is stored as a string

    def only(*axes: int) -> tuple[int, ...]:
        return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))

    match sampler["kind"]:
        case "integers":
            return draws.integers(sampler["low"], sampler["high"], shape)
        case "normal":
            return number("mean") + number("spread") * draws.normal(shape)
        case "uniform":
            return number("low") + (number("high") - number("low")) * draws.uniform(shape)
        case "features":
            return draw_features(sampler, shape, draws)
        case "increasing":
            gaps = number("low") + (number("high") - number("low")) * draws.uniform(shape)
            rising = number("first") + np.cumsum(gaps, times[0]) - np.take(gaps, [0], times[0])
            return rising if spec.vocabulary is None else rising % spec.vocabulary
        case "padding":
            kept = _lengths(draws, only(*(axis for axis, size in enumerate(spec.shape) if size == BATCH)), length)
            steps = np.arange(length)[:: 1 if sampler["side"] == "right" else -1].reshape(only(times[-1]))
            return np.where(steps < kept, number("keep"), number("drop"))
        case "triangle":
            return np.take([float(value) for value in sampler["values"]], _sides(length)).reshape(only(*times))
        case "flags":
            flags = np.where(draws.uniform(shape) < number("share"), number("keep"), number("drop"))
            if "first" in sampler:
                np.moveaxis(flags, times[-1], 0)[0] = number("first")
            return flags
        case "length":
            return _lengths(draws, shape, min(length, sampler.get("high", length)))
        case "start":
            return draws.integers(0, min(length // 2, sampler.get("high", length)), shape)
        case "constant":
            return number("value")
    raise KeyError(sampler["kind"])


def _lengths(draws: Draws, shape: tuple[int, ...], longest: int) -> np.ndarray:
    """Longest first, and that one whole, as packed sequences need."""
    lengths = np.sort(draws.integers(1, longest, shape), axis=None)[::-1]
    lengths[0] = longest
    return lengths.reshape(shape)


def _sides(length: int) -> np.ndarray:
    """0 below the diagonal, 1 on it and 2 above."""
    return np.sign(np.arange(length) - np.arange(length)[:, None]) + 1
