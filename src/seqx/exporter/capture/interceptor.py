"""Handles the calls that PyTorch itself cannot take with a step index or a symbolic count."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from seqx.errors import ExportError
from seqx.exporter.capture.decompositions import DECOMPOSITIONS
from seqx.exporter.capture.decompositions.ramps import is_sized_ramp
from seqx.exporter.capture.location import user_site
from seqx.exporter.capture.loops.indexing import StepIndexing
from seqx.exporter.capture.loops.step_index import Step
from seqx.exporter.capture.loops.step_lists import Watched
from seqx.exporter.capture.loops.steps import LoopRunner
from seqx.exporter.capture.sized_pooling import is_sized_pooling, sized_pooling
from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.capture.tracer import READS_A_VALUE
from seqx.exporter.capture.values.members import Members
from seqx.exporter.capture.values.numbers import Number, held_by
from seqx.exporter.capture.values.reading import ValueReader
from seqx.exporter.ir import build
from seqx.exporter.ir.dims import BATCH, is_static

_MEASURES = frozenset({"get_shape", "size", "numel", "len", "getitem", "narrow", "split", "unfold", "tril", "triu"})
_MOST_LISTED = 512
_CONVERSIONS = (torch.Tensor.__int__, torch.Tensor.__float__)


class Interceptor(StepIndexing, TorchFunctionMode):
    """A method named `on_NAME` takes the PyTorch call NAME, or declines it with NotImplemented."""

    def __init__(self, runner: LoopRunner, reader: ValueReader) -> None:
        super().__init__(runner)
        self._reader = reader

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except ExportError as refusal:
            if not self.tracer.goes_past(refusal):
                raise
        return self._unknown_result(func, args, kwargs or {})

    def _unknown_result(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Of the shape that the call gives on copies of the twins."""
        tracer = self.tracer
        with tracer.building(_name_of(func)), torch.random.fork_rng(devices=[]):
            args, kwargs = tree_map_only(torch.Tensor, lambda x: tracer.real(x).clone(), (args, kwargs))
            result = func(*args, **kwargs)
            return tree_map_only(
                torch.Tensor, lambda x: tracer.wrap(build.variable(tuple(x.shape), x.dtype), x), result
            )

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tuple(map(self._plain, args)), {key: self._plain(v) for key, v in kwargs.items()}
        name = _name_of(func)
        if self._reader.has_numbers and any(isinstance(leaf, Number) for leaf in tree_leaves((args, kwargs))):
            args, kwargs = self._without_numbers(name, args, kwargs)
        if name in ("getitem", "setitem"):
            args = (args[0], self._sized(args[1]), *args[2:])
        if func in _CONVERSIONS and self._reader.is_followed(*args):
            self._reader.take_call()
        self.tracer.ledger.visited.add(user_site())
        for loop in self.tracer.running if name in _MEASURES and args and isinstance(args[0], Traced) else ():
            loop.measured.add(args[0].cell.node)
        is_listing = name == "tolist" or (name == "unbind" and args[1:] in ((), (0,)) and not kwargs)
        if is_listing and (members := Members.of(self._reader, args[0], name == "tolist")) is not None:
            return members
        if name == "tolist" and (numbers := self._numbers_in(*args)) is not None:
            return numbers
        if name in ("numpy", "tolist", "array", "format"):
            return self._value_of(func, name, *args, **kwargs)
        if is_sized_pooling(name, args, kwargs):
            return sized_pooling(self.tracer, name, args, kwargs)
        if is_sized_ramp(name, args, kwargs):
            return self.tracer.ledger.as_one(name, DECOMPOSITIONS[name])(*args, **kwargs)
        handler = getattr(self, f"on_{name}", None)
        result = handler(*args, **kwargs) if handler else NotImplemented
        if result is not NotImplemented:
            return result
        if self.tracer.running:
            args, kwargs = tree_map(lambda x: x.tensor() if isinstance(x, Step) else x, (args, kwargs))
        return func(*args, **kwargs)

    def _plain(self, value: Any) -> Any:
        return self.runner.lists.whole(value) if isinstance(value, Watched) else value

    def _without_numbers(self, name: str, args: Any, kwargs: Any) -> Any:
        """Where PyTorch wants a size and gets a tensor, it asks for that tensor's value."""
        if name in ("clamp", "clip"):  # its bounds are both numbers or both tensors
            args, kwargs = tree_map_only((int, float), lambda x: Number(self._reader, held_by(x)), (args, kwargs))
        dtypes = [x.dtype if torch.is_tensor(x) else x for x in tree_leaves((args, kwargs))]
        dtype = torch.float64 if any(each is torch.float64 for each in dtypes) else torch.float32
        return tree_map_only(Number, lambda number: number.tensor(dtype), (args, kwargs))

    def _sized(self, key: Any) -> Any:
        """A slice would take its bounds as fixed numbers."""
        if type(key) is tuple:
            return tuple(map(self._sized, key))
        if not isinstance(key, slice):
            return key
        return slice(*map(self._reader.size, (key.start, key.stop, key.step)))

    def on_full(self, size: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
        is_tensor = isinstance(fill_value, Traced)
        return torch.zeros(size, dtype=dtype or fill_value.dtype).fill_(fill_value) if is_tensor else NotImplemented

    def on_full_like(self, input: torch.Tensor, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
        return self.on_full(input.shape, fill_value, dtype or input.dtype)

    def on_new_full(self, x: torch.Tensor, size: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
        return self.on_full(size, fill_value, dtype or x.dtype)

    def on_istft(self, input: torch.Tensor, *args: Any, **options: Any) -> Any:
        """PyTorch would fix a `length` at the example's."""
        if not any(isinstance(value, torch.SymInt) for value in (*args, *options.values())):
            return NotImplemented
        call = partial(self.tracer.__torch_dispatch__, torch.ops.aten.istft.default, ())
        return self.tracer.ledger.as_one("istft", lambda *given, **named: call(given, named))(input, *args, **options)

    def on_item(self, x: torch.Tensor) -> Any:
        return self._reader.item(x) if self._reader.is_followed(x) and x.numel() == 1 else NotImplemented

    def _numbers_in(self, x: torch.Tensor) -> Any:
        """A list of one for each row fixes the batch, as any list of that length does."""
        count = self.tracer.sizes.formula(x.numel())
        if x.dim() > 1 or not (count == BATCH or (is_static(count) and count <= _MOST_LISTED)):
            return None
        if not self._reader.is_followed(x):
            return None
        with self.tracer.ledger.unseen():
            return [self._reader.number(x[row]) for row in range(x.numel())] if x.dim() else self._reader.number(x)

    def _value_of(self, func: Any, name: str, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with self.tracer.building(name):
            if name != "format" and not self.tracer.guesses and not self.tracer.is_constant(x):
                self.tracer.refuse(READS_A_VALUE)
            value = func(self.tracer.real(x), *args, **kwargs)
        if isinstance(value, np.ndarray) and isinstance(x, Traced):
            value.flags.writeable = False  # the graph would miss the write
        return value

    def on_is_contiguous(self, x: torch.Tensor, **options: Any) -> bool:
        return self.tracer.real(x).is_contiguous(**options)

    def on_contiguous(self, x: torch.Tensor, **options: Any) -> Any:
        return x if self.tracer.real(x).is_contiguous() else x.clone()

    def on_tensor(self, data: Any, dtype: Any = None, **options: Any) -> Any:
        if isinstance(data, list | tuple) and any(isinstance(item, (Step, Traced, *SYMBOLIC)) for item in data):
            return torch.stack([self._any_tensor(item, dtype) for item in data])
        if isinstance(data, SYMBOLIC):
            data = torch.scalar_tensor(data, dtype=torch.int64 if isinstance(data, torch.SymInt) else torch.float32)  # type: ignore[arg-type]
        data = data.tensor() if isinstance(data, Step) else data
        return data.to(dtype or data.dtype, copy=True) if isinstance(data, Traced) else NotImplemented

    def on_as_tensor(self, data: Any, dtype: Any = None, *device: Any, copy: bool | None = None, **options: Any) -> Any:
        if isinstance(data, Traced):
            return data.to(dtype or data.dtype, copy=bool(copy))
        return self.on_tensor(data, dtype)

    on_asarray = on_as_tensor

    def on_set_data(self, x: torch.Tensor, value: torch.Tensor) -> None:
        self.tracer.rebind(x, value.detach())

    def _any_tensor(self, data: Any, dtype: Any = None) -> torch.Tensor:
        tensor = self.on_tensor(data, dtype)
        return torch.tensor(data, dtype=dtype) if tensor is NotImplemented else tensor


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "").strip("_")
    return (
        f"{name}_{getattr(func.__self__, '__name__', '')}"
        if name in ("get", "set") and hasattr(func, "__self__")
        else name
    )
