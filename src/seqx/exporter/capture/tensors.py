"""The tensors that a model sees while it is captured."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from seqx.calling.namespaces import is_model_code
from seqx.errors import ExportError
from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import Dim, is_static
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import rebuild

Recipe = Callable[[Node], Node]


class Refusal(Exception):
    """Something that cannot be captured. The tracer adds the user's file and line."""


class Memory:
    """Stands for a tensor's storage."""


@dataclass(eq=False)
class Cell:
    """A tensor's memory, as the node that describes its contents now. Views share one."""

    node: Node
    written_in: Any = None  # the loop and step of the last write
    ordinal: int = -1  # its place among the values of that step, once the step is over
    frozen: str = ""  # why it must not be written
    memory: Memory = field(default_factory=Memory)


class Traced(torch.Tensor):
    """Has symbolic sizes and no data. Its twin, a real tensor of the example's size, settles types and aliasing."""

    cell: Cell
    recipe: Recipe | None  # for a view: from the cell's node to this tensor's
    twin: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, sizes: list[Any], twin: torch.Tensor) -> "Traced":
        strides = torch._prims_common.make_contiguous_strides_for(sizes, row_major=True)
        return torch.Tensor._make_wrapper_subclass(cls, sizes, strides, 0, dtype=twin.dtype, device=twin.device)

    def __init__(self, sizes: list[Any], twin: torch.Tensor) -> None:
        self.twin = twin

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise ExportError("The model kept a tensor from its export in a global or a cache. Clear that cache.")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.Tensor if is_model_code(sys._getframe(1).f_globals) else Traced

    @__class__.setter
    def __class__(self, kind: Any) -> None:
        """`swap_tensors` sets it, to what it is."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)})"


def _is_writable(part: Node) -> bool:
    return part.attrs[3] == 1 or is_static(part.args[0].shape[part.attrs[0]])


def _overwrite(x: Node, value: Node, axis: int, start: Dim, stop: Dim, stride: int) -> Node:
    if stride == 1:
        return build.overwrite(x, value, axis, start)
    sources = torch.arange(x.shape[axis])
    sources[start:stop:stride] = torch.arange(value.shape[axis]) + x.shape[axis]
    return build.gather(build.concat([x, value], axis), build.constant(sources), axis)


def write_through(base: Node, recipe: Recipe, value: Node) -> Node:
    """The base after `value` is stored in the view that the recipe takes of it."""
    hole = build.like(base)
    part = recipe(hole)
    chain = []
    while part is not hole:
        if part.op not in ("view", "reshape", "narrow", "take") or (part.op == "narrow" and not _is_writable(part)):
            if 0 in part.shape:
                return base
            raise Refusal("writes into an expanded view, or into every n-th step. Use torch.stack or torch.where")
        chain.append(part)
        part = part.args[0]
    sources = [base]
    for step in reversed(chain[1:]):
        sources.append(rebuild(step, [sources[-1], *step.args[1:]]))
    for step, source in zip(chain, reversed(sources), strict=False):
        if step.op == "view":
            value = build.undo_view(value, step.attrs[0], source.rank)
        elif step.op == "reshape":
            value = build.reshape(value, source.shape)
        elif step.op == "narrow":
            value = _overwrite(source, value, *step.attrs)
        else:
            value = recurrent.put(source, value, step.args[1], *step.attrs)
    return value
