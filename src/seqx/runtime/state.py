"""A stream's state as a value that can be kept, saved and loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seqx.errors import InputError
from seqx.runtime.files import PathLike, read_arrays, replacing
from seqx.runtime.manifest import CAPACITY, Manifest, concrete

STATE_VERSION = 1
_PREFIX = "past."
_LEAST_RING_PIECE = 128


@dataclass(frozen=True, eq=False)
class StreamState:
    model: str  # the fingerprint of the file that it belongs to
    steps: np.ndarray  # how many each row has seen
    values: dict[str, np.ndarray]  # by the name of the state, with the batch first

    def rows(self, rows: Sequence[int] | np.ndarray) -> "StreamState":
        """The state of some rows, in the given order. A row may be repeated."""
        index = row_index(rows, len(self.steps))
        return StreamState(self.model, self.steps[index], {name: value[index] for name, value in self.values.items()})

    def save(self, path: PathLike) -> None:
        """Write a .npz archive. An older file stays whole if that fails."""
        arrays = {"seqx_state": np.array(STATE_VERSION), "model": np.array(self.model), "steps": self.steps}
        arrays |= {_PREFIX + name: value for name, value in self.values.items()}
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: PathLike) -> "StreamState":
        arrays = read_arrays(path)
        version = arrays.get("seqx_state") if isinstance(arrays, dict) else None
        if not isinstance(arrays, dict) or version is None or version.shape or version.dtype.kind != "i":
            raise InputError(f"{path} is not a saved stream.")
        if version > STATE_VERSION:
            raise InputError(f"{path} has format {version}, and this seqx reads up to {STATE_VERSION}. Upgrade seqx.")
        if not {"model", "steps"} <= arrays.keys():
            raise InputError(f"{path} is damaged: it does not say which model and step it belongs to.")
        values = {name.removeprefix(_PREFIX): array for name, array in arrays.items() if name.startswith(_PREFIX)}
        return cls(str(arrays["model"]), arrays["steps"], values)


def row_index(rows: int | Sequence[int] | np.ndarray, batch: int) -> np.ndarray:
    index = np.atleast_1d(rows)
    if index.ndim != 1 or not index.size or index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= batch:
        raise InputError(f"Rows must be numbers from 0 to {batch - 1}, not {rows!r}.")
    return index


def initial_values(manifest: Manifest, batch: int, capacity: int = 0) -> list[np.ndarray]:
    values = []
    for state in manifest.states:
        shape, initial = concrete(state.shape, batch, capacity=capacity), np.array(state.initial, state.dtype)
        values.append(np.full(shape, initial.reshape(shape[1:]) if initial.ndim else initial))
    return values


def ring_piece(manifest: Manifest) -> int | None:
    """The most steps that one call may take, if a cache is a ring. A ring has that many slots beyond its window."""
    windows = [state.window for state in manifest.states if state.window]
    return (1 if manifest.step_batch else max(_LEAST_RING_PIECE, min(windows) // 4)) if windows else None


def with_capacity(
    manifest: Manifest, values: Sequence[np.ndarray], steps: np.ndarray, capacity: int
) -> list[np.ndarray]:
    """The same state with its caches resized for so many steps. A slot that holds no step still needed is zeros."""
    resized, piece = list(values), ring_piece(manifest) or 0
    for index, (state, value) in enumerate(zip(manifest.states, values, strict=True)):
        if state.in_place or CAPACITY in state.shape:
            slots = min(capacity, state.window - 1 + piece) if state.window else capacity
            resized[index] = np.zeros(concrete(state.shape, len(steps), capacity=slots), state.dtype)
            old, new = (np.moveaxis(cache, state.cache_axis, 1) for cache in (value, resized[index]))
            for row, seen in enumerate(steps):
                if state.window and seen > min(old.shape[1], state.window - 1):
                    kept = np.arange(seen - state.window + 1, seen)
                    new[row, kept % new.shape[1]] = old[row, kept % old.shape[1]]
                else:
                    new[row, :seen] = old[row, :seen]
    return resized


def require_fit(state: StreamState, manifest: Manifest, fingerprint: str) -> None:
    if state.model != fingerprint:
        raise InputError("This state belongs to another model. Load it with the file that it was saved from.")
    steps = state.steps
    if steps.ndim != 1 or not steps.size or steps.dtype.kind != "i" or steps.min() < 0:
        raise InputError("This state is damaged: its counts of steps are not valid.")
    if manifest.max_length is not None and steps.max() > manifest.max_length:
        raise InputError("This state is damaged: it has seen more steps than the model takes.")
    for spec in manifest.states:
        value, capacity = state.values.get(spec.name), 0 if manifest.hop else int(steps.max())
        if value is not None and value.ndim > spec.cache_axis and CAPACITY in spec.shape:
            capacity = max(
                min(capacity, spec.window or capacity), value.shape[spec.cache_axis]
            )  # the rows may have been chosen from among longer ones
        shape = concrete(spec.shape, len(steps), capacity=capacity)
        if value is None or value.shape != shape or value.dtype != spec.dtype:
            raise InputError(f"This state is damaged: {spec.name} is not a {spec.dtype} array of shape {list(shape)}.")
