"""What an op is. A subclass is a frozen dataclass: its fields are the op's attributes, and its methods its rules."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, dataclass_transform

import torch

from seqx.exporter.ir.dims import Dim, Shape, is_static
from seqx.exporter.ir.flow import Chunk, Streamed
from seqx.exporter.ir.node import Node, make

if TYPE_CHECKING:
    from seqx.exporter.ir.targets import OnnxTarget, ScriptTarget

Type = tuple[Shape, torch.dtype]
Sources = list[int | None] | None
Range = tuple[float, float]
ANY_VALUE = (-math.inf, math.inf)


class MissingRule(NotImplementedError):
    """A pass asked an op for a rule that it does not have. That is a fault in seqx, not in the model."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Op:
    """Calling an op on nodes gives its node."""

    name: ClassVar[str]  # by default the class's, in snake case. For most ops that is PyTorch's.
    is_foldable: ClassVar[bool] = True  # on constant arguments, it is computed once and stored

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        dataclass(frozen=True)(cls)

    def __str__(self) -> str:
        return self.name + "".join(f" {key}={value}" for key, value in vars(self).items())

    def __call__(self, *args: Node) -> Node:
        return self.simplified(*args) or make(self, args)

    def is_constant(self, shape: Shape, args: Sequence[Node]) -> bool:
        return self.is_foldable and all(arg.is_constant for arg in args) and is_static(*shape, *vars(self).values())

    def _lacks(self, rule: str) -> NoReturn:
        raise MissingRule(f"The op {type(self).__name__} has no rule `{rule}`.")

    # The rules that every op needs.

    def result(self, *args: Any, **_: Any) -> Type:
        """Its shape and type, from its arguments."""
        self._lacks("result")

    def source_axes(self, node: Node, axis: int) -> Sources:
        """If position p of this axis reads only position p of the arguments: that axis in each, or None for no such.

        None if the op mixes positions.
        """
        self._lacks("source_axes")

    def stack(self, node: Node, args: Sequence[Node], stacked: Sequence[bool], count: Dim) -> Node:
        """The node for `count` cases at once, on a new axis 0. The arguments marked as stacked have that axis."""
        self._lacks("stack")

    def onnx(self, node: Node, out: "OnnxTarget") -> Any:
        """Writes the node, and gives its value, or a list if it has several results."""
        self._lacks("onnx")

    def source(self, node: Node, out: "ScriptTarget", args: Sequence[str]) -> str:
        """An expression that TorchScript can compile, in the names of its arguments and `batch` and `time`."""
        self._lacks("source")

    # The rules whose defaults are safe.

    def stream(self, chunk: Chunk) -> Streamed:
        """The node for one chunk, and how it lies in time. By default, it must compute each step from that step."""
        return chunk.step_by_step()

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return True

    def simplified(self, *args: Any, **_: Any) -> Node | None:
        """An equal node that is simpler, so that passes meet few spellings of one thing."""
        return None

    def result_types(self, node: Node) -> list[Type]:
        """For an op with several results, which `Result` picks from."""
        return []

    def resized(self, axis: int, size: Dim) -> "Op":
        """The op for arguments that were cut to `size` along the `source_axes` of this axis."""
        return self

    def permuted(self, node: Node, axes: Sequence[int | None]) -> "Op | None":
        """The op that does the same to the source of its arguments, if they are a view with these axes."""
        return None

    def reads_length(self, node: Node) -> bool:
        """Whether it takes the length as a number, or as a place on an axis other than time."""
        return False

    def reach(self, node: Node) -> int | None:
        """How many steps each output reads, if it keeps a few."""
        return None

    def exact(self, node: Node) -> Node | None:
        """An equal node to write instead, where ONNX Runtime's kernel is missing or differs from PyTorch's."""
        return None

    def precise(self, node: Node, is_cancelled: bool) -> Node | None:
        """The same, for where its last digits can show."""
        return None

    def magnifies(self, node: Node) -> Sequence[Node]:
        """The arguments whose last digits can decide its result."""
        return ()

    def bounds(self, *args: Any, **_: Any) -> Range:
        """Of a float result, from those of its arguments. A NaN is not counted."""
        return ANY_VALUE

    @property
    def inner(self) -> Sequence[Node]:
        """The results of the graph within it, if it has one."""
        return ()


class Whole(Op):
    """Takes its arguments whole: no axis of it can be cut, and it cannot gain one."""

    def source_axes(self, node: Node, axis: int) -> Sources:
        return None

    def can_stack(self, node: Node, stacked: Sequence[bool]) -> bool:
        return False


def aligned(node: Node, arg: Node, axis: int) -> int | None:
    """The axis of an argument that broadcasts to this axis of the node."""
    place = axis - node.rank + arg.rank
    return place if place >= 0 and arg.shape[place] != 1 else None
