"""The ways in which a check runs a file."""

from collections.abc import Iterator, Sequence

import numpy as np

from seqx.parity.report import CHUNKS, ONE_PASS
from seqx.runtime.inputs import along, read_chunk, select
from seqx.runtime.manifest import TIME, concrete
from seqx.runtime.session import Session
from seqx.runtime.state import initial_values
from seqx.runtime.stream import Result, raise_run_error

# Single steps follow both other steps and long chunks, and the first chunks are shorter than a convolution.
_CHUNK_SIZES = (1, 2, 1, 1, 3, 7, 1, 33, 2, 64, 1, 129)


def modes(session: Session) -> list[str]:
    if session.manifest.step_batch:
        return [CHUNKS]
    return [ONE_PASS, CHUNKS] if session.streamable else [ONE_PASS]


def run_in(mode: str, session: Session, inputs: Sequence[np.ndarray], batch: int, length: int) -> list[np.ndarray]:
    manifest = session.manifest
    if manifest.hop:
        return _in_hops(mode, session, inputs, batch, length)
    if mode == ONE_PASS:
        # Not session.run, which cuts long inputs into pieces: other programs give the graph the whole sequence.
        try:
            return session.engine.run(inputs, initial_values(manifest, batch, length))
        except Exception as error:
            raise_run_error(error)
    stream = session.stream(batch)
    outputs = [np.empty(concrete(spec.shape, batch, length), spec.dtype) for spec in manifest.outputs]
    for steps in uneven_chunks(length):
        pieces = _listed(stream.feed(*select(manifest, inputs, steps)))
        for spec, output, piece in zip(manifest.outputs, outputs, pieces, strict=True):
            output[along(spec.shape, steps)] = piece
    return outputs


def _in_hops(mode: str, session: Session, inputs: Sequence[np.ndarray], batch: int, length: int) -> list[np.ndarray]:
    if mode == ONE_PASS:
        return _listed(session.run(*inputs))
    manifest, stream = session.manifest, session.stream(batch)
    results = [stream.feed(*select(manifest, inputs, steps)) for steps in uneven_chunks(length, manifest.hop or 1)]
    parts = zip(manifest.outputs, *map(_listed, [*results, stream.flush()]), strict=True)
    return [np.concatenate(pieces, spec.shape.index(TIME)) for spec, *pieces in parts]


def _listed(result: Result) -> list[np.ndarray]:
    return list(result) if isinstance(result, tuple) else [result]


def run_simply(session: Session, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    """In one pass, if the file has that way of running."""
    chunk = read_chunk(session.manifest, inputs, {}, None, session.manifest.step_batch or 1)
    return tuple(run_in(modes(session)[0], session, inputs, chunk.batch, chunk.length))


def uneven_chunks(length: int, hop: int = 1) -> Iterator[slice]:
    start, in_hops = 0, [hop * size for size in _CHUNK_SIZES if hop > 1]
    for size in (*_CHUNK_SIZES, *in_hops, length):
        if start < length:
            yield slice(start, start + size)
        start += size
