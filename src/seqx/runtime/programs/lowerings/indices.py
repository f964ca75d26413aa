"""Indices that are computed from values. Only those that are known to lie within their table can look anything up.

No instruction takes an address from a value, which would defeat the checks. So a lookup compares every place.
"""

import math

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.lowerings.elementwise import SORT_KEY, as_floats, negated
from seqx.runtime.programs.lowerings.registry import lowers
from seqx.runtime.programs.tensors import FLOAT, Tensor, Unsupported

_MOST_COMPARED, _MOST_WRITTEN = 1 << 18, 16


def _places(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2 and so on along the axis."""
    return t.constant(np.arange(x.shape[axis] + 0).reshape(-1, *[1] * (x.rank - 1 - axis % x.rank)), FLOAT)


@lowers("ArgMax", "ArgMin")
def place_of_extreme(b: Builder, node: Node, x: Tensor) -> Tensor:
    axis = node.attributes.get("axis", 0) % x.rank
    if node.attributes.get("select_last_index"):
        raise Unsupported("it takes the last of equals")
    x = as_floats(x) if node.op_type == "ArgMax" else negated(b, as_floats(x))
    last, is_best = x.shape[axis] - 1, b.map(Op.EQUAL, x, b.max(x, [axis]))
    from_end = b.max(b.map(Op.MUL, is_best, t.narrow(_places(x, axis), 0, None, None, -1)), [axis])
    first = b.map(Op.SUB, float(last), from_end, dtype=t.count_type(np.dtype(np.int64), last))
    return first if node.attributes.get("keepdims", 1) else t.select(first, axis, 0)


def _is_chosen(b: Builder, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`indices` broadcasts with the table, and has one element along the axis."""
    if t.largest_count(indices) >= table.shape[axis]:
        raise Unsupported("an index may lie outside its table")
    if math.prod(t.per_row(t.common_shape(table.shape, indices.shape))) > _MOST_COMPARED:
        raise Unsupported("its table is too large to search")
    return b.map(Op.EQUAL, as_floats(indices), _places(table, axis))


def _looked_up(b: Builder, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    table = t.counted(table)
    values, is_chosen = as_floats(table), _is_chosen(b, table, indices, axis)
    if values.is_constant and np.isfinite(values.array).all():  # type: ignore[arg-type]
        found = b.sum(b.map(Op.MUL, is_chosen, values), [axis])
    else:
        found = b.max(b.map(Op.WHERE, is_chosen, values, -math.inf), [axis])
    return t.retyped(t.select(found, axis, 0), table.dtype)


def gathered(b: Builder, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    added, after = indices.rank, table.rank - axis
    for _ in range(added):
        table = t.unsqueeze(table, axis)
    for _ in range(after):
        indices = t.unsqueeze(indices, -1)
    return _looked_up(b, table, indices, axis + added)


@lowers("TopK")
def top(b: Builder, node: Node, x: Tensor, count: Tensor) -> list[Tensor]:
    """An element's rank counts those that come before it. NaN is the greatest, and equals keep their order."""
    axis, wanted = node.attributes.get("axis", -1) % x.rank, t.integers(count)[0]
    keys = t.retyped(x, FLOAT) if x.dtype == SORT_KEY else as_floats(x)
    if keys.size * x.shape[axis] > _MOST_COMPARED or not 0 < wanted <= x.shape[axis]:
        raise Unsupported("it sorts too many")
    is_number = b.map(Op.EQUAL, keys, keys)

    def is_less(place: int, other: int) -> Tensor:
        by_value = b.map(Op.LESS, t.unsqueeze(keys, place), t.unsqueeze(keys, other))
        return b.map(Op.MAX, by_value, b.map(Op.LESS, t.unsqueeze(is_number, other), t.unsqueeze(is_number, place)))

    # Along `axis` runs the other element, and along the next one the element that is ranked.
    own, other = (axis, axis + 1) if node.attributes.get("largest", 1) else (axis + 1, axis)
    wins, loses = is_less(own, other), is_less(other, own)
    is_earlier = t.constant(t.known(_places(wins, axis)) < t.known(_places(wins, axis + 1)))
    ranks = b.sum(b.map(Op.WHERE, is_earlier, b.map(Op.SUB, 1.0, loses), wins), [axis])
    has_rank = b.map(Op.EQUAL, ranks, t.narrow(_places(wins, axis), 0, 0, wanted))
    places = t.select(b.sum(b.map(Op.MUL, has_rank, _places(wins, axis + 1)), [axis + 1]), axis + 1, 0)
    places = t.retyped(places, t.count_type(np.dtype(np.int64), x.shape[axis] - 1))
    values = _looked_up(b, t.unsqueeze(keys, axis), t.unsqueeze(places, axis + 1), axis + 1)
    return [t.retyped(values, x.dtype), places]


@lowers("GatherElements")
def gather_elements(b: Builder, node: Node, table: Tensor, indices: Tensor) -> Tensor:
    axis = node.attributes.get("axis", 0) % table.rank
    _require_same_elsewhere(table, indices, axis)
    return _looked_up(b, t.unsqueeze(table, axis), t.unsqueeze(t.counted(indices), axis + 1), axis + 1)


@lowers("ScatterElements")
def scatter_elements(b: Builder, node: Node, table: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    axis, indices = node.attributes.get("axis", 0) % table.rank, t.counted(indices)
    if node.attributes.get("reduction", "none") != "none" or indices.shape[axis] > _MOST_WRITTEN:
        raise Unsupported("it combines values, or writes too many")
    _require_same_elsewhere(table, indices, axis)
    for place in range(indices.shape[axis]):
        index, value = (t.narrow(x, axis, place, place + 1) for x in (indices, values))
        table = b.map(Op.WHERE, _is_chosen(b, table, index, axis), value, table, dtype=table.dtype)
    return table


def _require_same_elsewhere(table: Tensor, indices: Tensor, axis: int) -> None:
    """ONNX lets the indices cover only a corner of the table."""
    if any(a != b for place, (a, b) in enumerate(zip(table.shape, indices.shape, strict=True)) if place != axis):
        raise Unsupported("its indices cover a part of the table")
