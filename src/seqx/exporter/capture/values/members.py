"""A loop over the places at which a mask of fixed size is true, such as over the experts that some token chose.

It runs once for every place, and each turn is a branch on whether that place is listed.
"""

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from seqx.exporter.capture.location import Site, instruction, user_frame
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.capture.tracer import READS_A_VALUE
from seqx.exporter.capture.values.paths import Paths
from seqx.exporter.capture.values.regions import Region, can_repeat, running_nodes, span
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.tallies import possible_places

if TYPE_CHECKING:
    from seqx.exporter.capture.values.reading import ValueReader


class Members:
    """What `unbind` or `tolist` gives for such places. It serves only as the subject of a `for` statement."""

    def __init__(self, reader: "ValueReader", places: Traced, mask: Node, as_numbers: bool) -> None:
        self._reader, self._places, self._mask, self._as_numbers = reader, places, mask, as_numbers

    @classmethod
    def of(cls, reader: "ValueReader", x: Any, as_numbers: bool) -> "Members | None":
        if not isinstance(x, Traced) or not x.dim():
            return None
        with reader.building("nonzero"):
            places, axes = build.unviewed(reader.read(x))
        if not places.is_(ops.Nonzero) or axes[0] != 0 or places.shape[1] != 1 or not is_static(*places.args[0].shape):
            return None
        return cls(reader, x, places.args[0], as_numbers) if reader.is_followed(x) else None

    def __iter__(self) -> "Turns":
        if self._reader.plan.asks_for_turns:
            with self._reader.building("for"):
                return Turns(map(self._turn, possible_places(self._mask)))
        frame = user_frame()
        nodes = running_nodes(frame) if instruction(frame).opname == "GET_ITER" else []
        loop = next((node for node in nodes[:2] if isinstance(node, ast.For)), None)  # or its subject comes first
        if not loop or not can_repeat(loop.body, ends_a_step=True):
            self._reader.refuse(READS_A_VALUE)
        with self._reader.building("for"):
            self._reader.plan.take_turns(Region(Site(frame.f_code.co_filename, span(loop)), "turn"))

    def __len__(self, *_: Any) -> NoReturn:
        self._reader.refuse(READS_A_VALUE)

    __getitem__ = __contains__ = __len__

    def _turn(self, place: int) -> "Turn":
        reader = self._reader
        with reader.building("for"):
            value = torch.full([1] * (self._places.dim() - 1), place)
            test, truly = build.select(self._mask, 0, place), bool((self._places.twin == place).any())
            if self._as_numbers:
                return Turn(value.tolist(), (reader, test, truly))
            tensor = reader.wrap(build.constant(value), value)
        return Turn(reader.ledger.copied(self._places, tensor), (reader, test, truly))


class Turn:
    def __init__(self, value: Any, condition: "tuple[ValueReader, Node, bool] | None" = None) -> None:
        self.value, self._condition = value, condition

    def is_taken(self, paths: Paths) -> bool:
        if not self._condition:
            return True
        reader, test, truly = self._condition
        with reader.building("if"):
            reader.ledger.note_test(None, is_number=True)
            return paths.answer(test, truly)


class Turns(Iterator[Turn]):
    def __init__(self, turns: Iterator[Turn]) -> None:
        self._turns = turns

    def __next__(self) -> Turn:
        return next(self._turns)
