"""Runs any kind of exported file over long inputs, a piece at a time."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqx.runtime.engine import OnnxEngine
from seqx.runtime.hops import counted, inner_hops, whole_calls, whole_state
from seqx.runtime.inputs import read_chunk, select
from seqx.runtime.manifest import CAPACITY, TIME, Manifest, State
from seqx.runtime.session import Session
from seqx.runtime.stream import raise_run_error

Inputs = Sequence[np.ndarray]

_ROWS, _TOKENS = 4, 256
_STEPS_BETWEEN_SUMMARIES = 32  # an output with no time axis shows only the end of a piece


class Piece(NamedTuple):
    rows: np.ndarray
    steps: range
    values: list[np.ndarray]


def batch_and_length(manifest: Manifest, inputs: Inputs) -> tuple[int, int]:
    chunk = read_chunk(manifest, inputs, {}, None, 1)
    return chunk.batch, chunk.length


def pieces(
    session: Session,
    inputs: Inputs,
    names: Sequence[str] | None = None,
    weights: Mapping[str, np.ndarray] | None = None,
) -> Iterator[Piece]:
    """The named values, by default the outputs. `weights` replace those that the graph also lists as inputs."""
    manifest, engine = session.manifest, session.engine
    assert isinstance(engine, OnnxEngine)
    outputs = {spec.name: spec for spec in manifest.outputs}
    names = list(outputs) if names is None else names
    fetched = [*names, *(state.present for state in manifest.states)]
    batch, length = batch_and_length(manifest, inputs)
    group = manifest.fitted_batch(min(batch, _ROWS))
    timed = all(TIME in spec.shape for spec in manifest.outputs)
    size = _TOKENS // min(group, _ROWS) if timed else _STEPS_BETWEEN_SUMMARIES
    size = 1 if manifest.step_batch else size if session.streamable else length
    for first in range(0, batch, group):
        rows = np.arange(first, first + manifest.fitted_batch(min(group, batch - first))) % batch
        state, inner = whole_state(manifest, len(rows), length), range(*inner_hops(manifest, length) or [sys.maxsize])
        for hops, arrays in whole_calls(manifest, select(manifest, inputs, slice(None), rows), length, size):
            state = [
                _with_room(spec, value, hops.stop * manifest.hop_slots)
                for spec, value in zip(manifest.states, state, strict=True)
            ]
            try:
                values = engine.inference.run(fetched, engine.feeds(arrays, state) | dict(weights or {}))
            except Exception as error:
                raise_run_error(error)
            values, state = values[: len(names)], values[len(names) :]
            if not manifest.hop:
                yield Piece(rows, hops, values)
            elif set(names) <= outputs.keys():
                kept = (
                    counted(manifest, outputs[name], x, hops, length) for name, x in zip(names, values, strict=True)
                )
                yield Piece(rows, _steps_of(manifest, hops, length), list(kept))
            elif hops.start in inner:  # the others have steps from outside the sequence, which may hold anything
                yield Piece(rows, _steps_of(manifest, hops, length), values)


def _steps_of(manifest: Manifest, hops: range, length: int) -> range:
    """Of the inputs, and at least one."""
    stop = min(hops.stop * (manifest.hop or 1), length)
    return range(min(hops.start * (manifest.hop or 1), stop - 1), stop)


def _with_room(spec: State, value: np.ndarray, steps: int) -> np.ndarray:
    """Attention reads every slot of a cache, so it gets no more than it needs."""
    widths = [(0, steps - size if name == CAPACITY else 0) for name, size in zip(spec.shape, value.shape, strict=True)]
    return np.pad(value, widths) if CAPACITY in spec.shape else value
