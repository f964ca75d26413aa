"""The inputs on which a model is calibrated, and the others on which it is judged."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seqx.errors import InputError
from seqx.parity.probes import draw, draw_special
from seqx.quantization.own_text import written_by
from seqx.quantization.passes import Inputs, batch_and_length
from seqx.runtime.files import read_arrays
from seqx.runtime.inputs import along, read_chunk, require_ids, select
from seqx.runtime.manifest import BATCH, TIME, Input, Manifest
from seqx.runtime.session import Session
from seqx.runtime.sound import excerpts, is_sound
from seqx.runtime.text import Tokenizer, read_text

DRIFT_STEPS = 4096

_WINDOW, _FEWEST_HOPS = 256, 32
_FEW_ROWS, _MANY_ROWS = 9, 24  # a third of them are held out
_TEXT_ROWS = 96
_FEWEST_TOKENS, _MOST_CHARACTERS = 96, 1 << 20
_SEED = 7  # not that of any check


@dataclass(frozen=True)
class Samples:
    source: str  # in words
    calibration: tuple[Inputs, ...]
    held_out: Inputs
    random: Inputs  # of the kind that `check` draws
    long: Inputs  # one row, for drift
    targets: np.ndarray | None = None  # for text, the token that follows each held-out one
    other: Inputs | None = None  # where data was given, held-out text that the model wrote


def gather(session: Session, data: Path | None, tokenizer: Path, thorough: bool) -> Samples:
    """`thorough` asks for enough to learn how channels vary together, and not only their sizes."""
    manifest = session.manifest
    usual = max(_WINDOW, _FEWEST_HOPS * (manifest.hop or 1))
    window = manifest.fitted_length(usual)
    rows = _MANY_ROWS if thorough and not manifest.step_batch else _FEW_ROWS
    ids = targets = other = None
    parts: list[Inputs] = []
    if data is not None and (is_sound(data) or data.suffix.lower() in (".npz", ".npy")):
        given = [excerpts(data, manifest)] if is_sound(data) else _arrays(manifest, data)
        source, (calibration, held_out) = str(data), _halves(manifest, given)
        parts.append(calibration)
    elif data is not None:
        source, windows = str(data), _text_windows(manifest, data, tokenizer, window)
        ids, targets = windows[:, :-1], windows[-(-len(windows) * 2 // 3) :, 1:]
        calibration, held_out = _thirds(manifest, _with_ids(manifest, ids))
        parts.append(calibration)
    # One source of text, however long, says little about any other. So the model's own is always used too.
    if session.streamable and not manifest.hop and (places := language_model(manifest)):
        own = written_by(session, places, tokenizer, (2 * rows, manifest.fitted_length(_WINDOW // 2)), _SEED)
        calibration, other = _thirds(manifest, _with_ids(manifest, own))
        parts.append(calibration)
        if data is None:
            source, ids, held_out, other = "the model's own text", own, other, None
    elif data is None:
        source, (calibration, held_out) = "random inputs", _thirds(manifest, _like_the_example(manifest, rows, window))
        parts.append(calibration)
        if not manifest.has_axis(BATCH):  # there are no rows to hold out
            held_out = list(draw(manifest, 1, window, _SEED + 3))
    length = manifest.fitted_length(max(DRIFT_STEPS, 4 * usual))
    long = draw(manifest, 1, length, _SEED) if ids is None else _with_ids(manifest, np.resize(ids[::-1], (1, length)))
    # Some noise among the calibration data keeps the rounding from fitting that data alone.
    noise, random = (draw(manifest, 4, manifest.fitted_length(usual // 2), _SEED + shift) for shift in (1, 2))
    return Samples(source, (*parts, noise), held_out, random, long, targets, other)


def language_model(manifest: Manifest) -> tuple[int, int] | None:
    """The places of the input of tokens and of the output that scores the next one, if the model has both."""
    place = _token_input(manifest)
    if place is None:
        return None
    vocabulary = manifest.inputs[place].vocabulary
    for index, spec in enumerate(manifest.outputs):
        if spec.logits and spec.shape in ((BATCH, TIME, vocabulary), (BATCH, 1, vocabulary)):
            return place, index
    return None


def _token_input(manifest: Manifest) -> int | None:
    places = [place for place, spec in enumerate(manifest.inputs) if spec.vocabulary and spec.shape == (BATCH, TIME)]
    return max(places, key=lambda place: manifest.inputs[place].vocabulary or 0, default=None)


def _like_the_example(manifest: Manifest, rows: int, length: int) -> Inputs:
    """Every other row has the example's special values, since a sentinel can be far larger than the rest."""
    inputs, marked = draw(manifest, rows, length, _SEED), draw_special(manifest, rows, length, _SEED, finite=True)
    for spec, array, special in zip(manifest.inputs, inputs, marked, strict=True):
        odd = along(spec.shape, slice(None), slice(1, None, 2))
        array[odd] = special[odd]
    return inputs


def _with_ids(manifest: Manifest, ids: np.ndarray) -> list[np.ndarray]:
    inputs, place = list(draw(manifest, len(ids), ids.shape[1], _SEED)), _token_input(manifest)
    assert place is not None
    inputs[place] = ids.astype(inputs[place].dtype)
    return inputs


def _text_windows(manifest: Manifest, path: Path, tokenizer: Path, window: int) -> np.ndarray:
    """At least three rows, each a window and the token after it."""
    place = _token_input(manifest)
    if place is None:
        raise InputError(f"This model takes no tokens, so {path} must be a recording, or a .npz file of its inputs.")
    text = read_text(path, _MOST_CHARACTERS, f"{path} is neither UTF-8 text nor a .npz file. Save it as one of those.")
    ids = np.array(Tokenizer(tokenizer).encode(text), np.int64)
    if len(ids) < (fewest := max(_FEWEST_TOKENS, 3 * manifest.fitted_length(1) + 3)):
        raise InputError(f"{path} holds {len(ids)} tokens, and at least {fewest} are needed.")
    if ids.max() >= (manifest.inputs[place].vocabulary or 0):
        raise InputError(f"{tokenizer} gives the id {ids.max()}, which this model lacks. It belongs to another model.")
    size = manifest.fitted_length(min(window, len(ids) // 3 - 1)) + 1
    windows = ids[: len(ids) // size * size].reshape(-1, size)
    return windows[np.linspace(0, len(windows) - 1, min(len(windows), _TEXT_ROWS)).astype(int)]


def _arrays(manifest: Manifest, path: Path) -> Inputs:
    loaded = read_arrays(path)
    if isinstance(loaded, dict) and len(loaded) == len(manifest.inputs) == 1:
        (loaded,) = loaded.values()
    if isinstance(loaded, dict):
        specs = {spec.name: spec for spec in manifest.inputs}
        positional, named = [], {name: _with_batch(specs.get(name), array) for name, array in loaded.items()}
    else:
        positional, named = [_with_batch(manifest.inputs[0], loaded)], {}
    try:
        chunk = read_chunk(manifest, positional, named, None, 1)
        require_ids(manifest, chunk.arrays)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if chunk.length < manifest.fitted_length(1) * (1 if chunk.batch > 1 else 2):
        raise InputError(f"{path} is too short to calibrate on one part of it and measure on another.")
    if not all(np.isfinite(array).all() for array in chunk.arrays):
        raise InputError(f"{path} holds NaN or infinity.")
    arrays, batch, length = chunk[:3]
    if batch == 1 and all(BATCH in spec.shape and spec.shape.count(TIME) == 1 for spec in manifest.inputs):
        arrays, batch, length = _as_rows(manifest, arrays, length)
    rows = min(batch, max(3, _TEXT_ROWS * _WINDOW // length))
    chosen = np.linspace(0, batch - 1, rows).astype(int)
    return select(manifest, arrays, slice(manifest.fitted_length(min(length, _TEXT_ROWS * _WINDOW))), chosen)


def _with_batch(spec: Input | None, array: np.ndarray) -> np.ndarray:
    """An array with no batch axis, such as a corpus of tokens, is one row."""
    lacks_it = spec is not None and BATCH in spec.shape and array.ndim == len(spec.shape) - 1
    return np.expand_dims(array, spec.shape.index(BATCH)) if spec and lacks_it else array


def _as_rows(manifest: Manifest, arrays: list[np.ndarray], length: int) -> tuple[list[np.ndarray], int, int]:
    """One row as windows, if it is too long for the model, or tokens enough for three. Also their count and length."""
    window = manifest.fitted_length(_WINDOW)
    if length <= (manifest.max_length or length) and (_token_input(manifest) is None or length < 3 * window):
        return arrays, 1, length
    count = min(length // window, _TEXT_ROWS)
    starts = np.linspace(0, length // window - 1, count).astype(int) * window
    windows = [select(manifest, arrays, slice(start, start + window)) for start in starts]
    parts = zip(manifest.inputs, zip(*windows, strict=True), strict=True)
    return [np.concatenate(rows, spec.shape.index(BATCH)) for spec, rows in parts], count, window


def _thirds(manifest: Manifest, inputs: Inputs) -> tuple[Inputs, Inputs]:
    """The first two thirds of the rows, and the last."""
    cut = -(-batch_and_length(manifest, inputs)[0] * 2 // 3)
    return select(manifest, inputs, slice(None), slice(cut)), select(manifest, inputs, slice(None), slice(cut, None))


def _halves(manifest: Manifest, inputs: Inputs) -> tuple[Inputs, Inputs]:
    batch, length = batch_and_length(manifest, inputs)
    if batch == 1:
        half, rest = manifest.fitted_length(length // 2), manifest.fitted_length(length - length // 2)
        return select(manifest, inputs, slice(half)), select(manifest, inputs, slice(length - rest, None))
    cut, steps = batch * 2 // 3, slice(None)
    return select(manifest, inputs, steps, slice(cut)), select(manifest, inputs, steps, slice(cut, None))
