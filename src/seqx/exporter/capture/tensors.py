"""The tensors that a model sees while it is captured."""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from seqx.calling.namespaces import is_model_code
from seqx.errors import ExportError
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import product
from seqx.exporter.ir.node import Node, Origin, walk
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
    doubles: list["Cell"] = field(default_factory=list)  # which are this very memory on one side of a branch
    count: ClassVar[Callable[[], int]] = itertools.count().__next__
    serial: int = field(default_factory=count)

    def may_be(self, other: "Cell") -> None:
        for cell in (other, *other.doubles):
            if cell is not self and cell not in self.doubles:
                self.doubles.append(cell)
                cell.doubles.append(self)


@dataclass(frozen=True)
class Uncertain:
    """The key of the variable in a cell whose double was written. The graph must not come to read it."""

    origin: Origin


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


def write_through(base: Node, recipe: Recipe, value: Node) -> Node:
    """The base after `value` is stored in the view that the recipe takes of it."""
    hole = build.like(base)
    part, chain = recipe(hole), []
    while alias := part.as_(ops.Alias):
        chain.append((alias, part))
        part = part.args[0]
    if any(0 in node.shape for node in (part, *(node for _, node in chain))):
        return base
    sources = [base]
    for _, node in reversed(chain[1:]):
        sources.append(rebuild(node, [sources[-1], *node.args[1:]]))
    written: Node | None = value if part is hole else None
    for (alias, node), source in zip(chain, reversed(sources), strict=False):
        written = written and alias.written_back(node, source, written)
    return written or _scattered(base, recipe, value)


def _scattered(base: Node, recipe: Recipe, value: Node) -> Node:
    """Any view at all, taken of the places of the base's elements, says where the values go."""

    def flat(x: Node) -> Node:
        return build.reshape(x, (product(x.shape),))

    if any(node.is_(ops.ComplexView) for node in walk([recipe(build.like(base))])):
        raise Refusal("writes through a view of complex numbers that seqx cannot follow. Compute a new tensor instead")
    places = recipe(build.reshape(build.iota(product(base.shape)), base.shape))
    return build.reshape(ops.ScatterElements(0)(flat(base), flat(places), flat(value)), base.shape)
