"""Joins what several paths through a region left behind into values that select by the paths' conditions."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from functools import reduce
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from seqx.exporter.capture.loops.record import role
from seqx.exporter.capture.loops.step_lists import Watched
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.capture.tracer import KEEPS_STATE
from seqx.exporter.capture.values.numbers import Number, held_by, is_number
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.node import Node

if TYPE_CHECKING:
    from seqx.exporter.capture.values.reading import ValueReader

UNSET = object()  # the value of a variable that a path left unbound
_COMPARABLE = (str, bytes, int, float, torch.dtype, torch.device)


class Unmergeable(Exception):
    """The paths differ in more than the values of tensors and numbers."""


def select(conditions: Sequence[Node], values: Sequence[Node]) -> Node:
    """The value whose condition holds. The last needs none."""
    pairs = reversed(list(zip(conditions, values[:-1], strict=False)))
    return reduce(lambda otherwise, pair: _where(pair[0], pair[1], otherwise), pairs, values[-1])


def _where(condition: Node, yes: Node, no: Node) -> Node:
    """A write at the step, or an appended piece, stays outermost, where the lifting of loops looks for it."""
    yes, no = _given(condition, yes, 1), _given(condition, no, 2)
    for side, other in ((yes, no), (no, yes)):
        if yes is not no and (put := side.as_(ops.Put)):
            before, _, index = side.args
            if other is before or (other.op == put and other.args[0] is before):
                return put(before, _where(condition, *(ops.Take(*put.place)(x, index) for x in (yes, no))), index)
    if yes.is_(ops.Concat) and yes.op == no.op and [x.shape for x in yes.args] == [x.shape for x in no.args]:
        return yes.op(*(_where(condition, *pair) for pair in zip(yes.args, no.args, strict=True)))
    return ops.Where.of(condition, yes, no)


def _given(condition: Node, value: Node, side: int) -> Node:
    is_decided = value.is_(ops.Where) and value.args[0] is build.to_rank(condition, value.rank)
    return build.expand(value.args[side], value.shape) if is_decided else value


class Merger:
    """`existing` has the ids of the objects that were there before. One of those cannot stand for another."""

    def __init__(self, reader: "ValueReader", conditions: list[Node], taken: int, existing: Collection[int]) -> None:
        self._reader, self._conditions, self._taken, self._existing = reader, conditions, taken, existing
        self._done: dict[tuple[int, ...], tuple[Any, Sequence[Any]]] = {}  # so that one object stays one
        self.integers: list[Node] = []  # that it made
        self.joined: list[Traced] = []  # of those that it merged, the ones that extend an earlier step's

    def merged(self, values: Sequence[Any]) -> Any:
        if all(value is values[0] for value in values):
            return values[0]
        if (key := tuple(map(id, values))) not in self._done:
            self._done[key] = self._new(values), values
        return self._done[key][0]

    def _new(self, values: Sequence[Any]) -> Any:
        first, alike = values[0], len(set(map(type, values))) == 1
        if all(isinstance(value, Tensor) for value in values):
            return self._tensor(values)
        if alike and isinstance(first, _COMPARABLE) and len(set(map(repr, values))) == 1:
            return first
        if all(map(is_number, values)):
            return self._number(values)
        if not alike or any(isinstance(value, Watched) or id(value) in self._existing for value in values):
            raise Unmergeable
        if isinstance(first, dict | list | tuple):
            return self.contents(values)
        if not dataclasses.is_dataclass(first) and not isinstance(first, SimpleNamespace):
            raise Unmergeable
        result = copy.copy(first)
        vars(result).update(self.contents(list(map(vars, values))))
        return result

    def contents(self, containers: Sequence[Any]) -> Any:
        first = containers[0]
        if any(
            (list(each) != list(first) if isinstance(first, dict) else len(each) != len(first)) for each in containers
        ):
            raise Unmergeable
        if isinstance(first, dict):
            result = copy.copy(first)
            for key in first:
                result[key] = self.merged([each[key] for each in containers])
            return result
        items = [self.merged(column) for column in zip(*containers, strict=True)]
        if isinstance(first, torch.Size) and any(isinstance(item, Number) for item in items):
            raise Unmergeable
        return first._make(items) if hasattr(first, "_make") else type(first)(items)

    def _tensor(self, tensors: Sequence[Tensor]) -> Traced:
        reader = self._reader
        with reader.building("if"):
            nodes = list(map(reader.read, tensors))
            if len({(node.shape, tensor.dtype) for node, tensor in zip(nodes, tensors, strict=True)}) > 1:
                raise Unmergeable
            result = reader.wrap(select(self._conditions, nodes), reader.real(tensors[self._taken]).detach().clone())
        reader.ledger.set_contents(result, *map(reader.ledger.contents_of, tensors))
        for tensor in tensors:
            result.cell.frozen = result.cell.frozen or (
                tensor.cell.frozen if isinstance(tensor, Traced) else KEEPS_STATE
            )
            if isinstance(tensor, Traced):
                result.cell.may_be(tensor.cell)
                node = tensor.cell.node
                self.joined += [tensor] * (not tensor.recipe and node.is_(ops.Concat) and bool(role(node.args[0])))
        return result

    def _number(self, numbers: Sequence[Any]) -> Any:
        reader = self._reader
        sizes = {reader.sizes.formula(number) if isinstance(number, torch.SymInt) else None for number in numbers}
        if len(sizes) == 1 and None not in sizes:
            return numbers[0]
        with reader.ledger.unseen():
            tensors = list(map(held_by, numbers))
            dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
            tensor = self._tensor([tensor.to(dtype) for tensor in tensors])
        with reader.building("if"):
            self.integers += [reader.read(tensor)] * (dtype is torch.int64)
        return Number(reader, tensor)
