"""Makes probes for a recorded call, knowing nothing of what its arguments mean.

They start from the model's own values, which are surely valid. Each row of a probe then changes one argument.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from seqx.idioms.replacements.layouts import BATCH, TIME, Flat

_NARROW = 2
_HUGE, _LARGE, _USUAL = 1e20, 1e4, 16

Values = list[Any]  # flat arguments


class Prober:
    """With `narrow`, every axis but batch and time is cut to 2."""

    def __init__(self, arguments: Flat, narrow: bool, unread: Sequence[int] = ()) -> None:
        self._flat, self._narrow = arguments, narrow
        read = {place: layout for place, layout in arguments.layouts.items() if place not in unread}
        self.floats = [place for place, layout in read.items() if layout.is_float]
        self._others = [place for place in read if place not in self.floats]
        self._generator = torch.Generator().manual_seed(0)

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float64).to(like.device)

    def usual(self, steps: int) -> Values:
        """One row like the model's own, in float64, with no two values alike."""
        values = list(self._flat.values)
        for place, layout in self._flat.layouts.items():
            x = values[place].detach()
            for axis, size in enumerate(layout.shape):
                if isinstance(size, str):
                    picks = torch.randint(x.shape[axis], (steps if size == TIME else 1,), generator=self._generator)
                    x = x.index_select(axis, picks.to(x.device))
                elif self._narrow:
                    x = x.narrow(axis, 0, min(size, _NARROW))
            if layout.is_float:
                x = torch.where(x == 0, self._noise(x) / 10, x.double() * (1 - self._noise(x).sigmoid() / 4))
                x = x * (_USUAL / _largest(x)).clamp(max=1)  # so that a large argument meets no other
            values[place] = x
        return self._sized(values, 1, steps)

    def _sized(self, values: Values, rows: int, steps: int | None = None) -> Values:
        for place, label in self._flat.sizes.items():
            values[place] = rows if label == BATCH else steps or values[place]
        return values

    def batch(self, rows: Sequence[Values]) -> Values:
        """What has no batch axis comes from the first row."""
        values = list(rows[0])
        for place, layout in self._flat.layouts.items():
            if BATCH in layout.shape:
                values[place] = torch.cat([row[place] for row in rows], layout.shape.index(BATCH))
        return self._sized(values, len(rows))

    def _has(self, place: int, label: str) -> bool:
        return label in self._flat.layouts[place].shape

    def linear_places(self, result: Callable[[Values], Tensor]) -> list[int]:
        """The arguments that the result is linear in. In any other, rounding hides all else at 1e20."""
        row = self.usual(3)
        usual = result(row)

        def is_linear(place: int) -> bool:
            slope, far = (result(_with(row, place, row[place] * factor)) - usual for factor in (2, _HUGE))
            return bool((far / _HUGE - slope).abs().max() < 1e-6 * slope.abs().max())

        return list(filter(is_linear, self.floats))

    def extreme(self, steps: int, linear: Sequence[int], shared_too: bool) -> Iterator[list[Values]]:
        """The rows of each probe. An argument that rows share needs a probe for each of its changes."""
        row, rows = self.usual(steps), []
        # After so large a first step, it shows whether a gate closes entirely.
        spiked = [self._spiked(place, x) if place in linear else x for place, x in enumerate(row)]
        for place in self.floats:
            x, noise = row[place], self._noise(row[place])
            large = x * _LARGE / _largest(x)
            changes = [x / _HUGE, large, noise, noise * 30, noise * _LARGE, *[x * _HUGE] * (place in linear)]
            changed = [*(_with(row, place, new) for new in changes), _with(spiked, place, large)]
            if self._has(place, BATCH):
                rows += changed
            elif shared_too:
                yield from ([one] for one in changed)
        for place in self._others:
            x = row[place]
            mixed = self._noise(x) > 0
            changed = [_with(row, place, mixed if x.dtype is torch.bool else torch.where(mixed, x, (x == 0).to(x)))]
            yield changed
        yield [row, *rows]

    def _spiked(self, place: int, x: Tensor) -> Tensor:
        if not self._has(place, TIME) or not self._has(place, BATCH):
            return x
        x = x.clone()
        x.narrow(self._flat.layouts[place].shape.index(TIME), 0, 1).mul_(1e6)
        return x

    def lasting(self, steps: int) -> list[Values]:
        """Rows in one of which nothing is forgotten, whether a decay is a logarithm, a factor or a gate's input."""
        row = self.usual(steps)
        tiny = [x / steps if place in self.floats else x for place, x in enumerate(row)]
        sequences = [place for place in self.floats if self._has(place, BATCH)]
        near_one = [_with(tiny, place, 1 - tiny[place].abs()) for place in sequences]
        return [tiny, row, *near_one, *(_with(tiny, place, 12 + tiny[place]) for place in sequences)]


def _largest(x: Tensor) -> Tensor:
    """A mask's infinities aside."""
    return x.abs().nan_to_num(0, 0).max()


def _with(values: Values, place: int, value: Any) -> Values:
    return [*values[:place], value, *values[place + 1 :]]
