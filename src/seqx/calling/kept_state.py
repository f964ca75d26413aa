"""What a model keeps in its attributes from one call to the next."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from seqx.calling.preserving import Attributes, compiled_attributes, held_within
from seqx.calling.scripts.attributes import following_assignments

_MACHINERY = frozenset(vars(nn.Module()))
_PLAIN = bool | int | float | str | None

Kept = dict[str, list[Any]]  # by the name of each attribute: its value, and all that this holds


def kept_by(model: nn.Module) -> Kept:
    kept = {}
    for path, module in model.named_modules():
        attributes = compiled_attributes(module) or vars(module) | dict(module._buffers.items())
        for name in attributes.keys() - _MACHINERY:
            kept[f"{path}.{name}".lstrip(".")] = list(held_within(attributes[name]))
    return kept


def changed(before: Kept, after: Kept, by_shape: bool = False) -> list[str]:
    """The attributes that hold other numbers or tensors. With `by_shape`, only the sizes of a tensor count."""

    def marks(values: list[Any]) -> list[Any]:
        def mark(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.shape if by_shape else id(value)
            return repr(value) if isinstance(value, _PLAIN) else type(value)

        return list(map(mark, values))

    return sorted(name for name, values in after.items() if marks(values) != marks(before.get(name, [])))


@contextmanager
def restarting(model: nn.Module, written: Sequence[Tensor]) -> Iterator[None]:
    """The model works on copies of the tensors that it writes into, and has its attributes back afterwards."""
    attributes = Attributes(model)
    try:
        attributes.restore(swaps={id(tensor): tensor.clone() for tensor in written})
        with following_assignments():
            yield
    finally:
        attributes.restore()
