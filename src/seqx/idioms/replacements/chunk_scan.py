"""Mamba-2's scan in transformers, which pads the sequence to whole chunks."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from seqx.idioms import stand_ins
from seqx.idioms.replacements.entry import MAGNITUDES, Candidate, Meaning, Probe, Replacement, noise, sets_only
from seqx.idioms.stand_ins.functions import mamba_chunk_scan_combined

_PROBED = ("chunk_size", "D", "dt_bias", "dt_softplus", "dt_limit", "initial_states", "return_final_states")


def for_mamba2_chunk_scan(candidate: Candidate) -> Iterator[Replacement]:
    if candidate.name == "mamba2_chunk_scan":
        yield Replacement(chunk_scan, CHUNK_SCAN, _was_probed)


def chunk_scan(*args: Any, **kwargs: Any) -> Any:
    """transformers passes along every keyword that the model was given."""
    known = inspect.signature(mamba_chunk_scan_combined).parameters
    with stand_ins.recording():  # kept out of the notes, since the check is against the original here
        return mamba_chunk_scan_combined(*args, **{name: kwargs[name] for name in kwargs.keys() & known.keys()})


def _was_probed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == (5 if "chunk_size" in kwargs else 6) and sets_only(_PROBED, kwargs)


def _chunk_scans(length: int, long: bool) -> Iterator[Probe]:
    rows, heads, groups = (1, 2, 1) if long else (2, 4, 2)
    x, dt, A = noise(rows, length, heads, 3), noise(rows, length, heads), -noise(heads).exp()
    B, C = (noise(rows, length, groups, 5, seed=seed) for seed in (1, 2))
    scan = partial(Probe.of, chunk_scan, chunk_size=4)
    if long:
        yield scan(x, dt.sigmoid(), A / length, B, C)
        return
    options = {"D": noise(heads), "dt_bias": noise(heads, seed=1), "dt_softplus": True}
    for size in MAGNITUDES:
        yield scan(x * size, dt, A, B, C, dt_limit=(0.1, 1.5), **options)
    yield scan(x, dt * 8, A / 100, B * 1e8, C * 1e8, **options)
    yield scan(x, dt, A * 10, B, C, initial_states=noise(rows, heads, 3, 5), return_final_states=True)


CHUNK_SCAN = Meaning(partial(_chunk_scans, long=False), partial(_chunk_scans, long=True), 2051, (1,))
