"""Seeded float32 samples from PyTorch's OpInfo database, each as a module with its inputs and its eager results."""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

OPS = {
    op.full_name: op for op in op_db if op.supports_dtype(torch.float32, "cpu") and not op.has_nondeterministic_output
}


class Call(torch.nn.Module):
    """Every tensor of a sample is an input, and all else is fixed. A complex result is given as pairs of floats."""

    def __init__(self, function: Any, arguments: Any) -> None:
        super().__init__()
        self.function = function
        leaves, self.structure = tree_flatten(arguments, is_leaf=lambda part: isinstance(part, torch.Size))
        self.places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        self.fixed = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = {place: tensor.clone() for place, tensor in zip(self.places, tensors, strict=False)}
        args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(self.fixed)], self.structure)
        result = self.function(*args, **kwargs)
        results = tree_leaves(tuple(result) if isinstance(result, tuple) else result)
        return tuple(
            torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results if torch.is_tensor(x)
        )


@dataclass
class Sample:
    model: Call
    inputs: tuple[torch.Tensor, ...]
    expected: tuple[torch.Tensor, ...]


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0 and not tensor.is_complex()


def samples(name: str) -> Iterator[Sample]:
    """In a seeded order, without those that have an empty, sparse or complex input, or no result that NumPy holds."""
    op = OPS[name]
    torch.manual_seed(0)
    drawn = list(op.sample_inputs("cpu", torch.float32))
    random.Random(name).shuffle(drawn)
    for sample in drawn:
        arguments = ((sample.input, *sample.args), sample.kwargs)
        tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
        if all(map(_is_plain, tensors)):
            # A factory such as `eye` gets an input that it ignores.
            inputs = tuple(tensor.detach().contiguous() for tensor in tensors) or (torch.zeros(2),)
            model, expected = Call(op.op, arguments).eval(), ()
            with suppress(RuntimeError, ValueError, TypeError, IndexError, AssertionError):
                expected = model(*inputs)
            if expected and all(x.layout is torch.strided and x.dtype is not torch.bfloat16 for x in expected):
                yield Sample(model, inputs, expected)
