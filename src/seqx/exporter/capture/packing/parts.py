"""What a `PackedSequence` holds while a model is captured. A use that could tell it from the true one is refused."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from seqx.errors import ExportError
from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir.node import Node, dependents, walk

_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv matmul pow neg getitem"


def refuse_packed(what: str) -> NoReturn:
    raise ExportError(
        f"{user_line()} {what}. A file holds a packed sequence as its padded tensor: "
        "call `pad_packed_sequence` first, and mask that by the lengths."
    )


class PackedPart:
    device, is_cuda = torch.device("cpu"), False

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_packed("reads how a packed sequence is laid out, which depends on the values of its lengths")

    __getitem__ = __iter__ = __len__ = __bool__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls._refuse(None)  # type: ignore[arg-type]

    def to(self, *args: Any, **kwargs: Any) -> "PackedPart":
        return self


class Lengths(PackedPart):
    """Stands for `batch_sizes`. The rows stay in their own order, so `order` only stands for the indices."""

    def __init__(self, given: Tensor, lengths: Tensor, steps: Any, is_sorted: bool) -> None:
        self.given, self.lengths = given, lengths  # as the model has them, and once the file has checked them
        self.order = None if is_sorted else PackedPart()
        self.steps = torch.arange(steps, device=lengths.device).unsqueeze(1)
        self.is_kept = self.steps < lengths  # [time, batch]

    def masked(self, padded: Tensor, fill: Any = 0) -> Tensor:
        return padded.masked_fill(~self.is_kept.view(*self.is_kept.shape, *[1] * (padded.dim() - 2)), fill)


class Steps(PackedPart):
    """Stands for `data`. It has a row for every step, the padded ones too, and takes what treats each row alone."""

    def __init__(self, rows: Tensor, lengths: Lengths, tracer: Tracer | None) -> None:
        self.rows, self.lengths, self.tracer = rows, lengths, tracer
        self.dtype, self.device, self.is_cuda, self.ndim = rows.dtype, rows.device, rows.is_cuda, rows.dim()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [part for part in tree_leaves((args, kwargs)) if isinstance(part, PackedPart)]
        first = given[0]
        if not isinstance(first, Steps) or any(getattr(part, "lengths", None) is not first.lengths for part in given):
            first._refuse()
        args, kwargs = tree_map_only(Steps, lambda part: part.rows, (args, kwargs or {}))
        before = {first._node(part.rows) for part in given}  # since it may work in place
        result = func(*args, **kwargs)
        if not torch.is_tensor(result) or (first.tracer and not _reads_own_row(first._node(result), before)):
            refuse_packed("combines the steps of a packed sequence, whose number depends on the values of its lengths")
        return first if result is first.rows else Steps(result, first.lengths, first.tracer)

    def _node(self, tensor: Tensor) -> Any:
        """None in a real run."""
        if self.tracer is None:
            return None
        with self.tracer.building("packed sequence"):
            return self.tracer.read(tensor)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(getattr(Tensor, name), (), (self, *args), kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            return super().__getattr__(name)
        return lambda *args, **kwargs: self._call(name, *args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("to", *args, **kwargs)

    def dim(self) -> int:
        return self.ndim

    def size(self, axis: int = 0) -> Any:
        return self.rows.shape[axis] if axis % self.ndim else self._refuse()


for _name in _OPERATORS.split():
    setattr(Steps, f"__{_name}__", partialmethod(Steps._call, f"__{_name}__"))


def _reads_own_row(result: Node, given: set[Node]) -> bool:
    """Whether each place of axis 0 is computed from just that place of the given nodes."""
    varying = dependents(walk([result], stop=given.__contains__), given)
    pending = {(result, 0)}
    while pending:
        node, axis = pending.pop()
        if node in given and axis == 0:
            continue
        if node in given or node not in varying or not node.rank or not (sources := node.op.source_axes(node, axis)):
            return False
        for arg, source in zip(node.args, sources, strict=True):
            if source is not None:
                pending.add((arg, source))
            elif arg in varying:
                return False
    return True
