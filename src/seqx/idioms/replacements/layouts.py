"""Where batch and time lie in a function's arguments or results, as two calls at different sizes show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten

BATCH, TIME = "b", "t"

Label = Callable[[int | None, int, int], int | str | None]  # says what a size is, from its axis and its two values

_BY_VALUE = (bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int | str, ...]
    is_float: bool

    @property
    def varying(self) -> str:
        return "".join(label for label in (BATCH, TIME) if label in self.shape)

    @property
    def widths(self) -> list[int]:
        return [size for size in self.shape if isinstance(size, int)]

    def leading(self, x: Tensor) -> Tensor:
        """With batch and time first."""
        axes = [self.shape.index(label) for label in self.varying]
        return x.movedim(axes, list(range(len(axes))))

    def restored(self, x: Tensor) -> Tensor:
        axes = [self.shape.index(label) for label in self.varying]
        return x.movedim(list(range(len(axes))), axes)

    def fits(self, x: Any) -> bool:
        if not torch.is_tensor(x) or (x.dim(), x.is_floating_point()) != (len(self.shape), self.is_float):
            return False
        pairs = zip(self.shape, x.shape, strict=True)
        return all(isinstance(size, str) or (type(given) is int and given == size) for size, given in pairs)


@dataclass
class Flat:
    """A nested value as a list."""

    spec: TreeSpec
    values: list[Any]
    layouts: dict[int, Layout] = field(default_factory=dict)  # of the tensors, by their places
    sizes: dict[int, str] = field(default_factory=dict)  # the numbers that are the batch or the length

    @classmethod
    def of(cls, first: Any, second: Any, label: Label) -> "Flat | None":
        """None if the two differ in more than batch, length and their tensors' values."""
        (others, other_spec), (values, spec) = tree_flatten(first), tree_flatten(second)
        if spec != other_spec:
            return None
        flat = cls(spec, values)
        for place, (other, value) in enumerate(zip(others, values, strict=True)):
            if torch.is_tensor(other) and torch.is_tensor(value) and other.dim() == value.dim():
                shape = list(map(label, range(value.dim()), other.shape, value.shape))
                if None in shape:
                    return None
                flat.layouts[place] = Layout(tuple(shape), value.is_floating_point())  # type: ignore[arg-type]
            elif not _same(other, value):
                if not type(other) is type(value) is int or not isinstance(name := label(None, other, value), str):
                    return None
                flat.sizes[place] = name
        return flat

    def fits(self, nested: Any, free: Sequence[int] = ()) -> bool:
        """Whether it is the same but for batch, length, the tensors' values and the `free` places."""
        values, spec = tree_flatten(nested)
        return spec == self.spec and all(
            self.layouts[place].fits(value) if place in self.layouts else _same(value, self.values[place])
            for place, value in enumerate(values)
            if place not in (*self.sizes, *free)
        )

    def sequences(self) -> list[tuple[int, int]]:
        """The place and time axis of each."""
        return [(place, layout.shape.index(TIME)) for place, layout in self.layouts.items() if TIME in layout.shape]


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _BY_VALUE) and a == b)
