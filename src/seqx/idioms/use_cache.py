"""Turns off a model's own cache where `use_cache=False` does that, as in transformers. The file carries the state."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from seqx import calling


def without_cache(
    model: nn.Module, named: dict[str, Any], arguments: Callable[[], Mapping[str, Any]]
) -> dict[str, Any]:
    """The named arguments, with the cache off unless they set it. `arguments` gives those of a small trial call."""
    return named | {"use_cache": False} if "use_cache" not in named and _takes_it(model, arguments) else named


def _takes_it(model: nn.Module, arguments: Callable[[], Mapping[str, Any]]) -> bool:
    parameters = calling.signature_of(model).parameters
    if "use_cache" in parameters:
        return True
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()) or not any(map(_knows_it, model.modules())):
        return False
    if getattr(model.forward, "__module__", "").startswith("transformers."):
        return True
    # The user's **kwargs may lead to something else, or to a call that sets it already.
    try:
        trial = copy.deepcopy(model)
        with torch.random.fork_rng(devices=[]), calling.evaluating(trial):
            calling.call(trial, {**arguments(), "use_cache": False})
    except Exception:
        return False
    return True


def _knows_it(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(getattr(module, "forward", module)), "__code__", None)
    words = (*code.co_varnames, *code.co_consts) if code else ()
    return "use_cache" in words or hasattr(getattr(module, "config", None), "use_cache")
