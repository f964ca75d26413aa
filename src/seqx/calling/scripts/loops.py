"""TorchScript counts every loop from 0. This finds the range or the lists that the count stood for."""

import itertools
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from seqx.calling.scripts.graphs import Node, Value
from seqx.calling.scripts.operators import UNBOUNDED, Function
from seqx.calling.scripts.places import builtin


class Looped(NamedTuple):
    items: Function  # gives the iterable
    operands: list[Value]  # of that function
    fetched: dict[str, Function]  # the block's values that come from an item, by name


def what_is_looped_over(loop: Node) -> Looped:
    count, block = next(loop.inputs()), next(loop.blocks())
    index, source = next(block.inputs()), count.node()
    users = [use.user for use in index.uses() if use.user.kind() != "aten::__derive_index" or use.user.hasUses()]
    unread = {use.user.output().debugName(): _nothing for use in index.uses() if not any(use.user is u for u in users)}

    def takes(user: Node, kind: str, *arguments: Value) -> bool:
        is_in_block = user.owningBlock() is block
        return (
            is_in_block
            and user.kind() == kind
            and [v.unique() for v in user.inputs()] == [v.unique() for v in arguments]
        )

    if source.kind() == "aten::__range_length":
        start, stop, step = source.inputs()
        if all(takes(user, "aten::__derive_index", index, start, step) for user in users):
            return Looped(_range, [start, stop, step], unread | {user.output().debugName(): _whole for user in users})
    if (lists := _lists_counted(count)) and not any(_may_change(items, loop) for items in lists):
        fetched = {
            user.output().debugName(): itemgetter(place) if len(lists) > 1 else _whole
            for user in users
            for place, items in enumerate(lists)
            if takes(user, "aten::__getitem__", items, index)
        }
        if len(fetched) == len(users):
            return Looped(_zip if len(lists) > 1 else _whole, lists, unread | fetched)
    return Looped(_count, [count], {})


def _lists_counted(count: Value) -> list[Value]:
    """One list, or those that are zipped. `enumerate` zips with a range that has no end."""
    node = count.node()
    if node.kind() == "aten::len":
        return [node.input()] if isinstance(node.input().type(), torch.ListType) else []
    if node.kind() != "prim::min" or node.inputsSize() != 1 or node.input().node().kind() != "prim::ListConstruct":
        return []
    parts = [_lists_counted(part) for part in node.input().node().inputs() if part.toIValue() != UNBOUNDED]
    return [items for part in parts for items in part] if all(parts) else []


def _may_change(items: Value, loop: Node) -> bool:
    def is_inside(node: Node) -> bool:
        owner = node.owningBlock().owningNode()
        return node is loop or (owner is not None and is_inside(owner))

    return any(use.user.kind() != "aten::__getitem__" and is_inside(use.user) for use in items.uses())


def _whole(value: Any) -> Any:
    return value


def _nothing(item: Any) -> None:
    return None


def _zip(*lists: Any) -> Any:
    return builtin("zip")(*lists)


def _range(*bounds: Any) -> Any:
    return builtin("range")(*bounds)


def _count(count: Any) -> Any:
    return itertools.count() if isinstance(count, int) and count == UNBOUNDED else _range(count)
