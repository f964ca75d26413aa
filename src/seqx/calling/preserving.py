"""Puts a model back as it was. Running one may fill its caches, move its statistics or rescale its weights."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from seqx.calling.namespaces import is_library

_CONTAINERS = (dict, list, set, deque)


def _held_by(module: nn.Module) -> Iterator[Any]:
    return held_within(vars(module), tuple(compiled_attributes(module).values()))


def held_within(*attributes: Any) -> Iterator[Any]:
    """These, and what their containers hold. An object's own objects, such as a trainer's, are not the model's."""
    pending: list[tuple[Any, bool]] = [(value, True) for value in attributes]
    seen = set()
    while pending:
        value, own = pending.pop()
        if id(value) not in seen and not isinstance(value, nn.Module | type | ModuleType | FunctionType):
            seen.add(id(value))
            yield value
            if isinstance(value, (*_CONTAINERS, tuple)):
                pending += ((item, own) for item in (dict.values(value) if isinstance(value, dict) else value))
            elif own and (isinstance(value, SimpleNamespace) or not is_library(type(value).__module__)):
                pending.append((getattr(value, "__dict__", None), False))


def compiled_attributes(module: nn.Module) -> dict[str, Any]:
    """A scripted module keeps its attributes, weights included, outside Python. Its lists come as copies."""
    if not isinstance(module, torch.jit.ScriptModule):
        return {}
    listed = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in listed if not isinstance(value, torch.ScriptObject)}


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Parameters, buffers and plain attributes, each once."""
    held = {id(value): value for module in model.modules() for value in _held_by(module)}.values()
    return [t for t in held if isinstance(t, Tensor) and not nn.parameter.is_lazy(t) and t.layout is torch.strided]


def _items(container: Any) -> list[Any]:
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _structure(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *module._parameters.keys(), *module._modules.keys()


class Attributes:
    """What each module's attributes refer to now."""

    def __init__(self, model: nn.Module) -> None:
        self.held = {module: list(_held_by(module)) for module in model.modules()}
        self._structures = {module: _structure(module) for module in self.held}
        self._compiled = {module: compiled_attributes(module) for module in self.held}
        self._contents = {
            module: [(value, _items(value)) for value in held if isinstance(value, _CONTAINERS)]
            for module, held in self.held.items()
        }

    def restore(self, only_tensors: bool = False, swaps: Mapping[int, Tensor] | None = None) -> None:
        """With `only_tensors`, in just the modules that hold a new one. A lazy module stays built.

        `swaps` has tensors to put in the place of others, by the ids of those.
        """
        swaps = swaps or {}
        for module, containers in self._contents.items():
            if _structure(module) == self._structures[module] and (not only_tensors or self._has_new_tensor(module)):
                for container, items in containers:
                    _refill(container, [swaps.get(id(item), item) for item in items] if swaps else items)
                for name, value in self._compiled[module].items():
                    if name != "training" and isinstance(value, Tensor | int | float | str | list | dict | None):
                        module._c.setattr(name, swaps.get(id(value), value))  # type: ignore[union-attr, operator]

    def _has_new_tensor(self, module: nn.Module) -> bool:
        before = set(map(id, self.held[module]))
        return any(isinstance(value, Tensor) and id(value) not in before for value in _held_by(module))


def _refill(container: Any, items: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


class WeightGuard(TorchDispatchMode):
    """Copies a parameter just before it is first written, since copying them all would double the model's memory."""

    def __init__(self, parameters: list[Tensor], saved: list[tuple[Any, Any]]) -> None:
        super().__init__()
        self._unsaved: dict[int, list[Tensor]] = {}
        for parameter in parameters:
            self._unsaved.setdefault(parameter.untyped_storage().data_ptr(), []).append(parameter)
        self._saved = saved

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for written in (*(args[0] if isinstance(args[0], list) else args[:1]), kwargs.get("out")):
                if isinstance(written, Tensor) and written.layout is torch.strided:
                    with _disable_current_modes():
                        shared = self._unsaved.pop(written.untyped_storage().data_ptr(), [])
                        self._saved += [(parameter, parameter.clone()) for parameter in shared]
        return func(*args, **kwargs)


@contextmanager
def preserved(model: nn.Module) -> Iterator[WeightGuard]:
    """Run the model under the guard first, so that it learns which parameters the model writes."""
    attributes = Attributes(model)
    held = {id(value): value for values in attributes.held.values() for value in values}.values()
    memories = [(tensor, tensor.data) for tensor in tensors_of(model)]
    # Those of a loaded script are plain tensors.
    weights = {id(t) for t, _ in memories if isinstance(t, nn.Parameter)} | set(map(id, model.parameters()))
    saved: list[tuple[Any, Any]] = [(data, data.clone()) for t, data in memories if id(t) not in weights]
    saved += [(value, value.copy()) for value in held if isinstance(value, np.ndarray) and value.flags.writeable]
    try:
        yield WeightGuard([data for tensor, data in memories if id(tensor) in weights], saved)
    finally:
        attributes.restore()
        for tensor, data in memories:
            if not tensor.is_set_to(data):
                tensor.data = data
        for values, copy in saved:
            if not (values == copy).all():
                values[...] = copy
