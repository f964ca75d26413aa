"""Finds whether one call of a model bears on the next, and through which attributes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqx import calling
from seqx.calling.kept_state import changed, kept_by
from seqx.calling.preserving import preserved

_TOLERANCE = 1e-4  # of the largest output

Call = Callable[[Sequence[Tensor]], Any]  # from a call's inputs to its result


@dataclass(frozen=True)
class Memory:
    matters: bool = False  # a later call's result depends on it
    names: tuple[str, ...] = ()  # of the attributes
    written: tuple[Tensor, ...] = ()  # in place
    moving: tuple[str, ...] = ()  # the attributes in which a number or a size moves on with every call
    preset: tuple[str, ...] = ()  # those that start from other values than zeros


@contextmanager
def trying(model: nn.Module) -> Iterator[None]:
    """For calls that leave no trace, in the model or in the random generator."""
    with preserved(model) as guard, calling.evaluating(model), torch.random.fork_rng(devices=[]), guard:
        yield


def memory_of(model: nn.Module, call: Call, inputs: Sequence[Tensor]) -> Memory | None:
    """None if a call leaves the model as it was.

    It matters if a later result is computed from an earlier input, or if the same input gives another result.
    """
    with trying(model), _Influence() as influence:
        start, seed = kept_by(model), torch.get_rng_state()
        tensors = {name: [value for value in held if _is_plain_tensor(value)] for name, held in start.items()}

        def outputs(given: Sequence[Tensor], marked: bool) -> list[Tensor]:
            torch.set_rng_state(seed)
            given = [tensor.clone() for tensor in given]
            influence.mark(given if marked else ())
            return [leaf.clone() for _, leaf in calling.leaves(call(given)) if torch.is_tensor(leaf)]

        first = outputs(inputs, marked=True)
        weights = set(map(id, model.parameters()))
        written = {id(t): t for held in tensors.values() for t in held if influence.wrote(t) and id(t) not in weights}
        if not written and not changed(start, kept_by(model)):
            return None
        outputs([x * 2 if x.is_floating_point() else x for x in inputs], marked=True)
        later, before = outputs(inputs, marked=False), kept_by(model)
        last, after = outputs(inputs, marked=False), kept_by(model)
        matters = any(map(influence.reaches, later)) or not (agree(first, later) and agree(first, last))
        moving = changed(before, after, by_shape=True)
        written |= {id(t): t for held in tensors.values() for t in held if influence.wrote(t) and id(t) not in weights}
        holders = [
            name
            for name, held in after.items()
            if any(_is_plain_tensor(value) and (influence.reaches(value) or id(value) in written) for value in held)
        ]
        names = sorted({*holders, *moving}) or changed(start, after)
    preset = [name for name in names if any(tensor.any() for tensor in tensors.get(name, ()))]
    return Memory(matters, tuple(names), tuple(written.values()), tuple(moving), tuple(preset))


def agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def close(a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()) or not a.numel():
            return torch.equal(a, b)
        scale = float(a.abs().nan_to_num(0, 0).max())
        return torch.allclose(a, b, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)

    return len(first) == len(second) and all(map(close, first, second))


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not nn.parameter.is_lazy(value)


class _Influence(TorchDispatchMode):
    """Follows the memory whose values come from the marked tensors, and notes what is written in place."""

    def __init__(self) -> None:
        super().__init__()
        self._reached: WeakSet[Any] = WeakSet()
        self._written: WeakSet[Any] = WeakSet()

    def mark(self, values: Sequence[Any]) -> None:
        self._reached.update(value.untyped_storage() for value in values if _is_plain_tensor(value))

    def reaches(self, value: Any) -> bool:
        return _is_plain_tensor(value) and value.untyped_storage() in self._reached

    def wrote(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._written

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result = func(*args, **kwargs)
        results = tree_leaves(result)
        is_write = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if is_write:
            self._written.update(value.untyped_storage() for value in results if _is_plain_tensor(value))
        # These read only the shape of their first operand.
        ignored = name.endswith("_like") or name.startswith("new_") or name in ("copy_", "zero_", "fill_")
        if any(map(self.reaches, tree_leaves((args[ignored:], kwargs)))):
            self.mark(results)
        elif is_write and ignored and _is_plain_tensor(result) and result.nbytes == result.untyped_storage().nbytes():
            self._reached.discard(result.untyped_storage())
        return result
