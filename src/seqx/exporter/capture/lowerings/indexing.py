"""Indexing by tensors, as in `x[rows, :, columns]`, as a look-up or a write along one axis."""

from collections.abc import Sequence

import torch

from seqx.exporter.capture.sizes import depends_on_values, needs
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, Shape, common_shape, product
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.places import ranked_size

_BEYOND_ANY_TABLE = 2**47


def look_up(table: Node, ids: Node, axis: int) -> Node:
    """Looking up the positions limits the length to the table's size."""
    source, shift = ids, 0
    while source.is_(ops.View, ops.Expand, ops.Cast) or (source.is_(ops.Add) and build.fill_value(source.args[1])):
        shift += build.fill_value(source.args[1]) if source.is_(ops.Add) else 0
        source = source.args[0]
    if source.is_(ops.Iota):
        needs(source.shape[0] + shift <= table.shape[axis])
    return build.gather(table, ids, axis)


class Indexing:
    """The keys broadcast to one `grid`. One that only counts through its axis, like `arange(batch)`, picks nothing.

    Such an axis is kept apart like those with no key, so that it can stream. The other keyed axes are merged into one.
    """

    def __init__(self, x: Node, keys: Sequence[Node | None]) -> None:
        rank = max(key.rank for key in keys if key)
        self._x, self._keys = x, {axis: build.to_rank(key, rank) for axis, key in enumerate(keys) if key}
        self._grid = common_shape(*(key.shape for key in self._keys.values()))
        self._unkeyed = [axis for axis in range(x.rank) if axis not in self._keys]
        counters = {axis: _counted_axis(key, x.shape[axis]) for axis, key in self._keys.items()}
        self._counted = {place: axis for axis, place in counters.items() if place is not None}  # by axis of the grid
        self._picked = [axis for axis in self._keys if axis not in self._counted.values()]
        self._free = [place for place in range(rank) if place not in self._counted]
        # PyTorch puts the grid where the keyed axes were if they are neighbours, and otherwise first.
        self._at = min(self._keys) if max(self._keys) - min(self._keys) < len(self._keys) else 0
        others = self._sizes(self._unkeyed)
        self.shape = (*others[: self._at], *self._grid, *others[self._at :])

    def read(self) -> Node:
        if not self._counted:
            order = [*self._unkeyed[: self._at], *self._picked, *self._unkeyed[self._at :]]
            (first, *more) = self._keys.values()
            ids = self._places() if more else build.cast(first, torch.int64)
            return look_up(_merged(build.view(self._x, order), self._at, len(self._picked)), ids, self._at)
        table, order = self._table(), self._order()
        shape = tuple(self.shape[axis] for axis in order)
        if self._picked:
            found = build.reshape(build.gather_elements(table, self._ids(), len(self._counted)), shape)
        else:
            found = build.reshape(
                table, tuple(1 if axis - self._at in self._free else self.shape[axis] for axis in order)
            )
        return build.expand(build.undo_view(found, tuple(order), len(order)), self.shape)

    def write(self, values: Node, accumulate: bool) -> Node:
        op = ops.ScatterElements(len(self._counted), "add" if accumulate else "none")
        values = build.to_rank(build.squeeze(values, *range(values.rank - len(self.shape))), len(self.shape))
        # Where a mask picks the places, only the run shows whether there are as many values.
        pairs = list(zip(values.shape, self.shape, strict=True))
        values = build.reshape(values, tuple(b if a != 1 and depends_on_values(a, b) else a for a, b in pairs))
        values = build.expand(values, common_shape(values.shape, self.shape))
        written = op(self._table(), self._ids(), self._in_rows(values))
        order = (*self._counted.values(), *self._picked, *self._unkeyed)
        return build.undo_view(build.reshape(written, self._sizes(order)), order, len(order))

    def _sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(self._x.shape[axis] for axis in axes)

    def _table(self) -> Node:
        """[counted..., picked, unkeyed...]"""
        ordered = build.view(self._x, [*self._counted.values(), *self._picked, *self._unkeyed])
        return _merged(ordered, len(self._counted), len(self._picked))

    def _order(self) -> list[int]:
        """The result's axes, in the order of the table's."""
        on_grid = [self._at + place for place in (*self._counted, *self._free)]
        return on_grid + [axis for axis in range(len(self.shape)) if axis not in on_grid]

    def _in_rows(self, x: Node) -> Node:
        return _merged(build.view(x, self._order()), len(self._counted), len(self._free))

    def _ids(self) -> Node:
        places = build.view(build.broadcast(self._places(), self._grid), [*self._counted, *self._free])
        ids, rest = _merged(places, len(self._counted), len(self._free)), self._sizes(self._unkeyed)
        return build.expand(build.view(ids, [*range(ids.rank), *[None] * len(rest)]), (*ids.shape, *rest))

    def _places(self) -> Node:
        """On the merged axis. An index outside its own axis must not land inside that."""
        keys = [build.cast(self._keys[axis], torch.int64) for axis in self._picked]
        if len(keys) == 1 and (ranked_size(keys[0]),) == self._sizes(self._picked):  # a ranking of that very axis
            return keys[0]
        flat, fits = build.scalar(0, torch.int64), None
        for key, size in zip(keys, self._sizes(self._picked), strict=True):
            inside = ops.LogicalAnd.of(ops.Le.of(-size, key), ops.Lt.of(key, size))
            place = ops.Where.of(ops.Lt.of(key, 0), ops.Add.of(key, size), key)
            flat = ops.Add.of(ops.Mul.of(flat, size), place) if fits else place
            fits = ops.LogicalAnd.of(fits, inside) if fits else inside
        return ops.Where.of(fits, flat, _BEYOND_ANY_TABLE) if fits else flat


def _merged(x: Node, first: int, count: int) -> Node:
    return build.reshape(x, (*x.shape[:first], product(x.shape[first : first + count]), *x.shape[first + count :]))


def _counted_axis(key: Node, size: Dim) -> int | None:
    """The axis along which the key runs from 0 to this size, if it does nothing else."""
    source, axes = build.unviewed(build.unexpanded(key))
    if source.rank != 1 or source.shape != (size,) or 0 not in axes:
        return None
    held = source.as_(ops.Constant)
    counts = source.is_(ops.Iota) or (held is not None and held.tensor.tolist() == list(range(size)))
    return axes.index(0) if counts else None
