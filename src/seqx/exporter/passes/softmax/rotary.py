"""Reads a rotary embedding, however it is spelled, by following each channel through slices, joins and products."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Axes, is_static, product
from seqx.exporter.ir.node import Node


class Rotary(NamedTuple):
    """The first channels become `x * cos + partner * sin`. The tables have the last axis of those channels."""

    x: Node
    cos: Node
    sin: Node
    interleaved: bool  # a channel's partner is its neighbour, and not the one in the other half


class _Part(NamedTuple):
    """A channel of the source, times a sign and an entry of a table."""

    channel: int
    sign: int = 1
    table: Node | None = None
    entry: int = 0


class _Placed(NamedTuple):
    """A value whose first axes are the root's leading ones, in some order. Its other axes hold channels."""

    node: Node
    lead: Axes  # where each of the root's is

    @property
    def first(self) -> int:
        return max((axis + 1 for axis in self.lead if axis is not None), default=0)

    @property
    def flat(self) -> Node:
        """Laid out as the root."""
        shape = self.node.shape
        return build.view(
            build.reshape(self.node, (*shape[: self.first], product(shape[self.first :]))), [*self.lead, self.first]
        )

    @property
    def entries(self) -> np.ndarray:
        return np.arange(self.flat.shape[-1]).reshape(self.node.shape[self.first :])

    def moved_from(self) -> list["_Placed"]:
        """Its arguments, if it is a layout that does not mix channels with the other axes."""
        node, first = self.node, self.first
        if view := node.as_(ops.View):
            source = _Placed(node.args[0], tuple(None if axis is None else view.axes[axis] for axis in self.lead))
            return [source] if all(axis is None or axis >= source.first for axis in view.axes[first:]) else []
        along = node.as_(ops.OnAxis)
        if not node.is_(ops.Alias, ops.Concat, ops.Flip) or (along and along.axis < first):
            return []
        keeps_lead = all(arg.shape[:first] == node.shape[:first] for arg in node.args)
        return [self._replace(node=arg) for arg in node.args] if keeps_lead else []


class _NotRotary(Exception):
    pass


def read_rotary(node: Node) -> Rotary | None:
    reader = _Reader()
    with suppress(_NotRotary):
        sums = reader.sums(_Placed(node, tuple(range(node.rank - 1))), False).tolist()
        turned = sum(len(parts) == 2 for parts in sums)
        for interleaved in (False, True) if turned and turned % 2 == 0 else ():
            if reader.source and (rotary := _rotary(reader.source.flat, sums, turned, interleaved)):
                return rotary
    return None


class _Reader:
    def __init__(self) -> None:
        self.source: _Placed | None = None

    def sums(self, placed: _Placed, is_multiplied: bool) -> np.ndarray:
        """For each channel, the list of parts that add up to it."""
        node, at = placed.node, placed._replace
        if not is_static(*node.shape[placed.first :]):
            raise _NotRotary
        if placed != self.source:
            whole = [arg for arg in node.args if arg.shape == node.shape]
            if node.is_(ops.Neg):
                return _each(_negated, self.sums(at(node=node.args[0]), is_multiplied))
            if args := placed.moved_from():
                return _moved(placed, args[0].first, [self.sums(arg, is_multiplied) for arg in args])
            if node.is_(ops.Add, ops.Sub) and not is_multiplied and len(whole) == 2:
                left, right = (self.sums(at(node=arg), False) for arg in node.args)
                return np.asarray(left + (_each(_negated, right) if node.is_(ops.Sub) else right))
            if node.is_(ops.Mul) and not is_multiplied and whole:
                table = at(node=node.args[node.args[0] is whole[0]])
                return _each(partial(_times, table.flat), self.sums(at(node=whole[0]), True), table.entries)
            if self.source:
                raise _NotRotary
            self.source = placed
        return _each(lambda channel: [_Part(channel)], placed.entries)


def _moved(placed: _Placed, first_of_args: int, args: list[np.ndarray]) -> np.ndarray:
    node, first, x = placed.node, placed.first, args[0]
    if view := node.as_(ops.View):
        kept = [axis - first_of_args for axis in view.axes[first:] if axis is not None]
        x = x.transpose(*kept, *(axis for axis in range(x.ndim) if axis not in kept))
    if cut := node.as_(ops.Narrow):
        return x.take(range(cut.start, cut.stop, cut.step), cut.axis - first)
    if joined := node.as_(ops.Concat):
        return np.concatenate(args, joined.axis - first)
    if flip := node.as_(ops.Flip):
        return np.flip(x, flip.axis - first)
    return np.broadcast_to(x, node.shape[first:]) if node.is_(ops.Expand) else x.reshape(node.shape[first:])


def _rotary(source: Node, sums: list[list[_Part]], turned: int, interleaved: bool) -> Rotary | None:
    start, own, other = min(part.channel for part in sums[0]), [], []
    for channel, parts in enumerate(sums[:turned]):
        partner = channel ^ 1 if interleaved else (channel + turned // 2) % turned
        by_channel = {part.channel - start: part for part in parts}
        if len(parts) != 2 or by_channel.keys() != {channel, partner}:
            return None
        own.append(by_channel[channel])
        other.append(by_channel[partner])
    if sums[turned:] != [[_Part(start + channel)] for channel in range(turned, len(sums))]:
        return None
    return Rotary(
        build.narrow(source, source.rank - 1, start, start + len(sums)), _table(own), _table(other), interleaved
    )


def _table(parts: list[_Part]) -> Node:
    table = parts[0].table
    if table is None or any(part.table is not table for part in parts):
        raise _NotRotary
    if (entries := [part.entry for part in parts]) != list(range(table.shape[-1])):
        table = build.gather(table, build.constant(torch.tensor(entries)), table.rank - 1)
    signs = torch.tensor([float(part.sign) for part in parts])
    return table if signs.min() > 0 else ops.Mul.of(table, build.constant(signs))


def _negated(parts: list[_Part]) -> list[_Part]:
    return [part._replace(sign=-part.sign) for part in parts]


def _times(table: Node, parts: list[_Part], entry: int) -> list[_Part]:
    return [part._replace(table=table, entry=entry) for part in parts]


def _each(function: Any, *arrays: np.ndarray) -> np.ndarray:
    result = np.empty(np.broadcast_shapes(*(array.shape for array in arrays)), object)
    np.frompyfunc(function, len(arrays), 1)(*arrays, out=result)
    return result
