"""Finds a model that treats a sequence of a length that its file rules out otherwise than as the start of a longer one.

A stream cannot know whether more steps will follow, so it always gives such a start. That suits a model that merely
fails at that length, but not one that has another answer there.
"""

from pathlib import Path

import numpy as np

from seqx.parity.comparison import compare
from seqx.parity.criteria import DEFAULT_TOLERANCE
from seqx.parity.original import Original
from seqx.parity.probes import draw
from seqx.parity.report import CHUNKS
from seqx.parity.runs import run_in
from seqx.parity.torchscript import open_session
from seqx.runtime.inputs import select
from seqx.runtime.manifest import concrete
from seqx.runtime.session import Session

_MAGNITUDES = (1, 1e2, 1e4, 1e8, 1e-4)
_ROWS = 3


def length_with_another_answer(path: Path, original: Original) -> int | None:
    """A length that the file takes only as a stream's start, at which the model runs, and disagrees with a stream."""
    manifest = original.manifest
    if (manifest.min_length == 1 and not manifest.remainder_rule) or not manifest.streamable:
        return None
    if manifest.hop:  # such a file is told the length, and refuses it
        return None
    session, shortest = open_session(path), manifest.min_length
    if not session.streamable:
        return None
    batch = manifest.fitted_batch(_ROWS)
    longest = manifest.fitted_length(shortest + manifest.length_period) if manifest.remainder_rule else shortest
    between = list(range(shortest, longest))
    nearby = {
        *range(1, min(shortest, 5)),
        shortest // 2,
        shortest - 1,
        *between[:: len(between) // 16 + 1],
        longest - 1,
    }
    lengths = [length for length in sorted(nearby) if length and not manifest.takes_length(length)]
    for seed, magnitude in enumerate(_MAGNITUDES):
        with np.errstate(over="ignore"):
            drawn = draw(manifest, batch, longest, seed)
            inputs = [x * x.dtype.type(magnitude) if x.dtype.kind == "f" else x for x in drawn]
        # At a magnitude where valid lengths disagree too, rounding is the cause.
        if not _disagrees(session, original, inputs, batch, longest):
            for length in lengths:
                if _disagrees(session, original, select(manifest, inputs, slice(length)), batch, length):
                    return length
    return None


def _disagrees(session: Session, original: Original, inputs: list[np.ndarray], batch: int, length: int) -> bool:
    manifest = session.manifest
    try:
        expected = original(*inputs)
    except Exception:  # any failure of the model's own means that it has no answer here
        return False
    return any(
        want.shape == concrete(spec.shape, batch, length)
        and not np.isnan(want).any()
        and not compare(got, want).within(manifest.tolerance or DEFAULT_TOLERANCE)
        for spec, got, want in zip(
            manifest.outputs, run_in(CHUNKS, session, inputs, batch, length), expected, strict=True
        )
    )
