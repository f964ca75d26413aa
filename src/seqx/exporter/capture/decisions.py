"""The operations that act differently on the two sides of a threshold, and which sides a set of runs has reached.

Everything else is smooth, and two smooth functions that agree on probes of every magnitude agree everywhere.
A threshold that no probe has crossed can hide anything.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_ORDERS = ("lt", "le", "gt", "ge", "maximum", "minimum", "fmax", "fmin", "clamp_min", "clamp_max", "threshold")
_AT_ZERO = ("relu", "leaky_relu", "prelu", "elu", "abs", "sign", "sgn", "signbit", "heaviside")
_SPECIAL = ("isnan", "isinf", "isfinite", "isneginf", "isposinf", "nan_to_num")
_WRAPS = ("remainder", "fmod", "floor_divide")
# Each one's ends, in the order of its arguments, with their defaults.
_CLAMPS: dict[str, dict[str, float]] = {
    "clamp": {"min": -math.inf, "max": math.inf},
    "clip": {"min": -math.inf, "max": math.inf},
    "clamp_min": {"min": -math.inf},
    "clamp_max": {"max": math.inf},
    "hardtanh": {"min": -1, "max": 1},
    "relu": {"min": 0},
}


def _thresholds(op: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if op in ("clamp", "clip", "hardtanh"):
        bounds = [bound for bound in (*args[1:], *kwargs.values()) if bound is not None]
        return (
            [bound for bound in bounds if not isinstance(bound, float) or math.isfinite(bound)] if bounds else [-1, 1]
        )
    binary = op in (*_ORDERS, *_WRAPS, "eq", "ne") or (op == "div" and kwargs.get("rounding_mode"))
    if binary or (op in ("max", "min") and len(args) > 1 and isinstance(args[1], Tensor)):
        return [args[1]]
    if op in ("tril", "triu"):
        return list(args[1:])
    return [0] if op in (*_AT_ZERO, *_SPECIAL) else []


def clamped_to(op: str, args: Any, kwargs: dict[str, Any]) -> tuple[float, float] | None:
    """For an operation that leaves NaN and the values in some range as they are: that range, empty if it varies."""
    if op not in _CLAMPS:
        return None
    given = dict(zip(_CLAMPS[op], args[1:], strict=False)) | {key[:3]: value for key, value in kwargs.items()}
    ends = _CLAMPS[op] | {end: given[end] for end in _CLAMPS[op] if given.get(end) is not None}
    low, high = ends.get("min", -math.inf), ends.get("max", math.inf)
    return (low, high) if isinstance(low, int | float) and isinstance(high, int | float) else (math.inf, -math.inf)


def is_decision(op: str, args: Any, kwargs: dict[str, Any]) -> bool:
    return bool(_thresholds(op, args, kwargs))


def _margins(op: str, x: Tensor, threshold: Any) -> Tensor:
    """Positive on one side of the threshold, and not on the other."""
    if op in ("tril", "triu"):
        return torch.tensor([-math.inf, max(x.shape[-2:]) - abs(threshold)])
    if op in _SPECIAL:
        return (x.isnan() if op in ("isnan", "nan_to_num") else x.isinf()).double()
    x, threshold = x.double(), torch.as_tensor(threshold, device=x.device, dtype=torch.float64)
    if op in (*_WRAPS, "div"):
        return x.abs() - threshold.abs()
    gaps = torch.where(x == threshold, 0.0, x - threshold)
    return gaps.abs() if op in ("eq", "ne") else -gaps if op in ("lt", "ge") else gaps


@dataclass
class Decision:
    op: str
    threshold: Any  # None where it is a tensor
    on_input: bool = False
    sides: set[bool] = field(default_factory=set)
    distances: dict[int, float] = field(default_factory=dict)  # the least from the threshold, at each length

    @property
    def comes_nearer(self) -> bool:
        return self.distances[max(self.distances)] < self.distances[min(self.distances)]


class Coverage:
    def __init__(self, length: int = 0) -> None:
        self.length = length
        self._decisions: dict[tuple[Hashable, Any, Any], Decision] = {}

    def note(self, key: Hashable, op: str, args: Any, kwargs: dict[str, Any], on_input: bool, part: Any = 0) -> None:
        """`part` tells apart the decisions that share a key."""
        for place, threshold in enumerate(_thresholds(op, args, kwargs)):
            margins = _margins(op, torch.as_tensor(args[0]), threshold)
            margins = margins[~margins.isnan()]
            if margins.numel():
                number = None if torch.is_tensor(threshold) else threshold
                decision = self._decisions.setdefault(
                    (key, (part, place), number if on_input else None), Decision(op, number)
                )
                decision.on_input |= on_input
                decision.sides |= {margins.min().item() > 0, margins.max().item() > 0}
                self._approach(decision, self.length, margins.abs().min().item())

    @staticmethod
    def _approach(decision: Decision, length: int, distance: float) -> None:
        decision.distances[length] = min(distance, decision.distances.get(length, distance))

    def merge(self, other: "Coverage") -> None:
        for key, theirs in other._decisions.items():
            ours = self._decisions.setdefault(key, Decision(theirs.op, theirs.threshold))
            ours.on_input |= theirs.on_input
            ours.sides |= theirs.sides
            for length, distance in theirs.distances.items():
                self._approach(ours, length, distance)

    def one_sided(self, keys: Iterable[Hashable]) -> list[tuple[Any, Decision]]:
        wanted = set(keys)
        return [(key, made) for (key, _, _), made in self._decisions.items() if key in wanted and len(made.sides) == 1]

    def open_among(self, keys: Iterable[Hashable]) -> list[tuple[Any, Decision]]:
        """Those that some input, or some greater length, could take where no run has."""
        return [(key, made) for key, made in self.one_sided(keys) if made.on_input or made.comes_nearer]
