"""Code that keeps a compiled kernel for when gradients are off, and runs plain PyTorch when they are on."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType

import torch

from seqx.calling.namespaces import Namespace, is_model_code, model_namespaces, swapped

WITH_GRADIENTS = (
    "The model asks `torch.is_grad_enabled()`, and seqx follows the path that it takes with gradients. "
    "The check is against the other."
)
_ARE_ENABLED = torch.is_grad_enabled


def askers(code: Iterable[tuple[CodeType, Namespace]]) -> list[Namespace]:
    """The globals of the model code that asks whether gradients are on."""
    return model_namespaces(
        (part, space)
        for part, space in code
        if any(name == _ARE_ENABLED.__name__ or space.get(name) is _ARE_ENABLED for name in part.co_names)
    )


@contextmanager
def as_with_gradients(model: torch.nn.Module, namespaces: list[Namespace]) -> Iterator[None]:
    """Only the model is told so. PyTorch must know better, since it restores the mode from the answer."""

    def are_enabled() -> bool:
        return is_model_code(sys._getframe(1).f_globals) or _ARE_ENABLED()

    with swapped(model, [vars(torch), *namespaces], _ARE_ENABLED, are_enabled):
        yield
