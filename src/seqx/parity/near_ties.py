"""Runs the original with near-ties in its rankings decided the other way, as a router's may be by rounding alone.

Nothing is excused: a file passes only if it agrees, within the usual tolerance, with one such run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from seqx.parity.original import Original

_NEAR = 1e-5  # of the largest score that is ranked with them
_MOST_RUNS = 32
_RANKINGS = ("topk", "argmax", "max", "sort", "argsort")


class Tie(NamedTuple):
    gap: float
    call: int
    row: int
    winner: int
    loser: int


class _Deciding(TorchFunctionMode):
    """Lets the loser of each of these ties win, and finds the others."""

    def __init__(self, reversed_ties: Sequence[Tie]) -> None:
        super().__init__()
        self._reversed, self._calls = reversed_ties, 0
        self.found: list[Tie] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _RANKINGS and args and torch.is_tensor(args[0]) and args[0].is_floating_point() and args[0].dim():
            names = ("k", "dim", "largest") if name == "topk" else ("dim",)
            given = dict(zip(names, args[1:], strict=False)) | kwargs
            dim = given.get("dim", None if "max" in name else -1)
            if isinstance(dim, int) and args[0].numel():
                kept = 1 if "max" in name else given.get("k")
                kept = kept if kept is None or given.get("largest", True) else args[0].shape[dim] - kept
                args = (self._decided(args[0].movedim(dim, -1), kept).movedim(-1, dim), *args[1:])
        return func(*args, **kwargs)

    def _decided(self, scores: torch.Tensor, kept: int | None) -> torch.Tensor:
        """With `kept`, only the tie between the last that is kept and the next one counts."""
        self._calls += 1
        rows = scores.detach().reshape(-1, scores.shape[-1]).clone()
        own = [tie for tie in self._reversed if tie.call == self._calls and tie.row < len(rows)]
        ranked, order = rows.sort(dim=1, descending=True, stable=True)
        gaps = (ranked[:, :-1] - ranked[:, 1:]) / ranked.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        is_near = (gaps <= _NEAR) & (ranked[:, 1:] != 0)  # zeros are masks
        for row, place in is_near.nonzero().tolist():
            if kept in (None, place + 1):
                self.found.append(
                    Tie(gaps[row, place].item(), self._calls, row, *order[row, place : place + 2].tolist())
                )
        for tie in own:
            best = rows[tie.row, tie.winner]
            if best - rows[tie.row, tie.loser] <= _NEAR * rows[tie.row].nan_to_num(0, 0, 0).abs().max():
                rows[tie.row, tie.loser] = best.nextafter(best.new_tensor(torch.inf))
        return rows.reshape(scores.shape) if own else scores


def nearest_outputs(
    original: Original, inputs: Sequence[np.ndarray], wrongness: Callable[[Sequence[np.ndarray]], float]
) -> Sequence[np.ndarray] | None:
    """Reverses ties one at a time, the closest first, and keeps each that lessens the wrongness. None if none does."""

    def run(ties: list[Tie]) -> tuple[Sequence[np.ndarray], list[Tie]]:
        with _Deciding(ties) as deciding:
            return original(*inputs), deciding.found

    kept: list[Tie] = []
    (best, found), tried = run(kept), set[tuple[int, ...]]()
    least = wrongness(best)
    while least and len(tried) < _MOST_RUNS and (tie := min((t for t in found if t[1:] not in tried), default=None)):
        tried.add(tie[1:])
        outputs, others = run([*kept, tie])
        if (now := wrongness(outputs)) < least:
            kept, best, found, least = [*kept, tie], outputs, others, now
    return best if kept else None
