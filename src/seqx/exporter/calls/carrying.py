"""The arguments that take a part of the last call's result, as the option `carry` names them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from seqx import calling
from seqx.errors import InputError
from seqx.exporter.example import dtype_name
from seqx.runtime.calls import Start
from seqx.runtime.manifest import BATCH, Route

Carry = str | Sequence[str] | Mapping[str, str | None] | None


def carried_names(carry: Carry) -> dict[str, str | None]:
    """Each argument, with the name of the output that it takes if that was given."""
    return (
        dict(carry) if isinstance(carry, Mapping) else dict.fromkeys([carry] if isinstance(carry, str) else carry or ())
    )


def without_first_state(
    model: nn.Module, given: Any, names: Sequence[str]
) -> tuple[dict[str, Any], dict[Route, torch.Tensor]]:
    """The named arguments with None in place of each carried tensor, and those tensors."""
    parameters = calling.signature_of(model).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if unknown := [name for name in names if name not in parameters and not takes_any]:
        raise InputError(f"The model's forward({', '.join(parameters)}) has no argument {unknown[0]!r} to carry.")
    named = calling.name_arguments(model, given if isinstance(given, tuple | list | Mapping) else (given,))
    tensors = {}
    for route, value in calling.leaves({name: named[name] for name in names if name in named}):
        if isinstance(value, torch.Tensor | np.ndarray):
            tensors[route] = tensor = torch.as_tensor(value)
            if (tensor != tensor.flatten()[:1]).any() if tensor.numel() else False:
                raise InputError(
                    f"The example's {route[0]!r} is the state at the start of every row, so each of its tensors must "
                    "hold one number throughout. Pass zeros, or None if the model takes that."
                )
        elif not isinstance(value, bool | int | float | str | None):
            raise InputError(f"The example's {route[0]!r} holds a {type(value).__name__}. Pass None, or plain tensors.")
    return calling.replace_leaves(named, dict.fromkeys(tensors)), tensors


def possible_starts(tensors: Mapping[Route, torch.Tensor], batch: int | None) -> list[tuple[Start, ...]]:
    """For each guess at their batch axis: the first that has the batch's size, the second, the third, or none."""

    def start(route: Route, tensor: torch.Tensor, guess: int | None) -> Start:
        axes = [axis for axis, size in enumerate(tensor.shape) if size == batch]
        chosen = axes[min(guess, len(axes) - 1)] if axes and guess is not None else None
        shape = tuple(BATCH if axis == chosen else size for axis, size in enumerate(tensor.shape))
        fill = float(tensor.flatten()[0]) if tensor.numel() else 0.0
        return Start(route, dtype_name(tensor.dtype), shape, fill)

    guesses = (tuple(start(*pair, guess) for pair in tensors.items()) for guess in (0, 1, 2, None))
    return list(dict.fromkeys(guesses))


def differ(first: Any, second: Any) -> bool:
    a, b = dict(calling.leaves(first)), dict(calling.leaves(second))

    def is_same(x: Any, y: Any) -> bool:
        return type(x) is type(y) and (torch.equal(x, y) if torch.is_tensor(x) else x == y)

    return a.keys() != b.keys() or not all(is_same(a[route], b[route]) for route in a)


def result_routes(
    names: Mapping[str, str | None], result: Any, updated: Mapping[str, Any]
) -> tuple[tuple[str, Route | None], ...]:
    """By default, an argument takes the output of its own name. In a tuple, the arguments take the last outputs.

    One that the call has `updated` in place takes none, unless that output is of its kind.
    """
    routes = {route[:depth] for route, _ in calling.leaves(result) for depth in range(1, len(route) + 1)}
    by_name = {".".join(map(str, ("output",) * isinstance(route[0], int) + route)): route for route in routes}
    parts = dict.fromkeys(route[:1] for route, _ in calling.leaves(result)) if isinstance(result, tuple | list) else {}
    in_order = [name for part in parts for name, route in by_name.items() if route == part]
    found: list[tuple[str, Route | None]] = []
    for place, (name, output) in enumerate(names.items(), len(in_order) - len(names)):
        output = output or (name if name in by_name or place < 1 else in_order[place])
        candidate = calling.follow(result, by_name[output]) if output in by_name else None
        if name in updated and not names[name] and type(candidate) is not type(updated[name]):
            found.append((name, None))
            continue
        if output not in by_name:
            raise InputError(
                f"The model has no output {output!r} to hand on as {name!r}. Name one, as in "
                f"carry={{{name!r}: 'output.1'}} or --carry {name}=output.1. "
                f"For a cache that it fills in place, give an empty one in the example. "
                f"Its outputs are: {', '.join(sorted(by_name)) or 'output'}."
            )
        found.append((name, by_name[output]))
    return tuple(found)
