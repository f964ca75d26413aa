"""The parallel scan of mambapy and of its copies, whose number of levels depends on the length."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqx.idioms.replacements.entry import Candidate, Meaning, Probe, Replacement, noise

_MAGNITUDES = (1, 1e-12, 1e4, 1e20)


def for_pscan(candidate: Candidate) -> Iterator[Replacement]:
    if candidate.name == "pscan":
        yield Replacement(linear_scan, LINEAR_SCAN, _was_probed)


def linear_scan(a: Tensor, b: Tensor) -> Tensor:
    state, states = torch.zeros_like(b[:, 0]), []
    for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True):
        state = a_t * state + b_t
        states.append(state)
    return torch.stack(states, 1)


def _was_probed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 2 and all(value is None or value is False for value in kwargs.values())


def _short_scans(length: int) -> Iterator[Probe]:
    b = noise(2, length, 3, 4)
    decays = noise(2, length, 3, 4, seed=1)
    for size in _MAGNITUDES:
        yield Probe.of(linear_scan, decays.sigmoid(), b * size)
    for a in (decays, (20 * decays).sigmoid(), 1 + decays.abs()):
        yield Probe.of(linear_scan, a[:1], b[:1])


def _long_scans(length: int) -> Iterator[Probe]:
    """Made backwards from its answer, so that no loop need run. Its sums are exact, and nothing in it is forgotten."""
    gains = 2.0 ** noise(1, length + 1, 1, 2).round().clamp(-1, 1)
    totals = torch.cat([torch.zeros(1, 1, 1, 2), (4 * noise(1, length, 1, 2)).round() + 50], 1)
    yield Probe((gains[:, 1:] / gains[:, :-1], gains[:, 1:] * totals.diff(dim=1)), {}, (gains * totals)[:, 1:])


def _blanks(length: int) -> tuple[Tensor, ...]:
    steps = torch.empty(1, length, 1, 1, device="meta")
    return steps, torch.empty_like(steps)


LINEAR_SCAN = Meaning(_short_scans, _long_scans, 2**20 - 1, (1,), blanks=_blanks)
