"""Calibrates and rounds a stack of experts' matrices [experts, depth, columns], each by the rows that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from seqx.quantization.encoding import Encoded, Moments, encode

_MOST_PRODUCTS = 1 << 24  # kept for one stack; a larger one has only each channel's power
_ROWS_WAITING = 8192  # in one stack
_BORROWED_ROWS = 16  # how much the other experts' rows count in an expert's own moments


class Sum(Protocol):
    def add(self, x: np.ndarray) -> None: ...

    def moments(self) -> Moments | None: ...


class SumsByExpert:
    """`new` takes whether to keep the products of different channels, and how many rows to gather first."""

    def __init__(self, shape: tuple[int, ...], full: bool, new: Callable[[bool, int], Sum]) -> None:
        count, depth, _ = shape
        full = full and count * depth * depth <= _MOST_PRODUCTS
        self._sums = [new(full, _ROWS_WAITING // count) for _ in range(count)]

    def add(self, x: np.ndarray) -> None:
        """The last column names each row's expert."""
        for expert in np.unique(x[:, -1]):
            if expert < len(self._sums):
                self._sums[int(expert)].add(x[x[:, -1] == expert, :-1])

    def moments(self) -> list[Moments] | None:
        """An expert with few rows, or none, is taken to be like the others."""
        found = [total.moments() for total in self._sums]
        if not (seen := [moments for moments in found if moments]):
            return None
        powers = [moments.products if moments.products.ndim == 1 else moments.products.diagonal() for moments in seen]
        usual = np.average(powers, axis=0, weights=[moments.count for moments in seen])

        def blended(own: Moments) -> Moments:
            count, borrowed = own.count + _BORROWED_ROWS, usual if own.products.ndim == 1 else np.diag(usual)
            return Moments((own.count * own.products + _BORROWED_ROWS * borrowed) / count, count)

        return [blended(own) if own else Moments(usual, _BORROWED_ROWS) for own in found]


@dataclass(frozen=True)
class EncodedStack:
    experts: Sequence[Encoded]

    @classmethod
    def of(cls, matrices: np.ndarray, bits: int, moments: Sequence[Moments | None] | None) -> "EncodedStack":
        pairs = zip(matrices, moments or [None] * len(matrices), strict=True)
        return cls([encode(matrix, bits, own, looked_up=False) for matrix, own in pairs])

    @property
    def bits(self) -> int:
        return self.experts[0].bits

    def decoded(self) -> np.ndarray:
        return np.stack([expert.decoded() for expert in self.experts])
