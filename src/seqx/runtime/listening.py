"""Runs a recording through a model: in blocks if the model streams, so that memory stays constant."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from seqx.runtime.inputs import require_length, require_whole_length
from seqx.runtime.manifest import Manifest
from seqx.runtime.session import Session
from seqx.runtime.sound import Recording
from seqx.runtime.stream import Result
from seqx.runtime.waveforms import input_layout, time_axis

Outputs = tuple[np.ndarray, ...]


def silence_needed(manifest: Manifest, length: int) -> int:
    """How many zeros make a length one that the model takes."""
    require_length(manifest, length)
    start = max(length, manifest.min_length)
    filled = next(total for total in range(start, start + manifest.length_period) if manifest.has_remainder(total))
    require_whole_length(manifest, filled)
    return filled - length


def listen(session: Session, recording: Recording) -> Iterator[Outputs]:
    """The outputs, piece by piece. All that can be refused is refused before the first."""
    manifest = session.manifest
    layout = input_layout(manifest)
    recording.require_rate(manifest.sample_rate)
    silence = np.zeros((silence_needed(manifest, recording.length), recording.channels), np.float32)
    batch = len(recording.rows(silence, layout, manifest.step_batch or manifest.max_batch))
    blocks = (block for block in chain(recording.blocks(), [silence]) if len(block))

    def pieces() -> Iterator[Outputs]:
        if not session.streamable:
            yield as_outputs(session.run(layout.arranged(recording.rows(np.concatenate(list(blocks)), layout))))
            return
        stream = session.stream(batch)
        for block in blocks:
            yield as_outputs(stream.feed(layout.arranged(recording.rows(block, layout))))
        if manifest.hop:
            yield as_outputs(stream.flush())
        if manifest.hop:
            yield as_outputs(stream.flush())

    return pieces()


def as_outputs(result: Result) -> Outputs:
    return result if isinstance(result, tuple) else (result,)


def joined(manifest: Manifest, pieces: Iterable[Outputs]) -> Outputs:
    """An output with no time axis describes the sequence so far, so its last piece is all of it."""
    axes = [time_axis(spec.shape) for spec in manifest.outputs]
    each = zip(axes, zip(*pieces, strict=True), strict=True)
    return tuple(parts[-1] if axis is None else np.concatenate(parts, axis) for axis, parts in each)
