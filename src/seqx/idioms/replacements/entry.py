"""What an entry among the replacements is given, and what it gives."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Candidate(NamedTuple):
    """Something callable among the globals of the model's code."""

    name: str
    function: Any
    ran: bool  # it is a Python function of that same module, and the model called it


@dataclass(frozen=True)
class Probe:
    """With nothing `expected`, it only serves to cross thresholds. `floor` is an error that never counts."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    expected: Any = None
    floor: float | None = None  # by default a share of the largest expected value

    @classmethod
    def of(cls, plain: Callable[..., Any], *arguments: Any, **options: Any) -> "Probe":
        return cls(arguments, options, plain(*arguments, **options))


@dataclass(frozen=True)
class Meaning:
    """What a replacement computes, as probes of a given length. A long one must let its first step bear on its last."""

    short_probes: Callable[[int], Iterable[Probe]]
    long_probes: Callable[[int], Iterable[Probe]]
    longest: int
    time_axes: tuple[int, ...]  # of each positional argument that is a sequence
    excuses: Callable[[str, Any], bool] = lambda op, threshold: False  # a test of values that no probe need cross
    # Set for a parallel scan, which must go on gaining levels: its arguments at a length, with no data.
    blanks: Callable[[int], tuple[Tensor, ...]] | None = None
    utmost: int = 0  # a greater length that is probed if the function's numbers call for it
    numbers: tuple[int, ...] = ()  # that it may measure positions against, besides those that it is seen to
    # For a function that is given another: a call of the model's in the probes' terms. None if it means something else.
    as_probed: Callable[[tuple[Any, ...], dict[str, Any]], Probe | None] | None = None


@dataclass(frozen=True)
class Replacement:
    plain: Callable[..., Any]  # a Python function that is called as the original is. Its loops are captured.
    meaning: Meaning | None  # None where the plain form runs the original itself, so that there is nothing to prove
    takes: Callable[[tuple[Any, ...], dict[str, Any]], bool] = lambda args, kwargs: True  # other calls stay as they are
    note: str = "`{name}` is exported as the plain recurrence that it computes."
    correction: str = ""  # the kind of correction that makes the original agree, if it needs one


def noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape) + seed))
