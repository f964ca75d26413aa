"""Proves that a number counts the rows which have certain keys, as the ends of the runs in a sorted list do."""

from collections.abc import Mapping

import sympy
import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, is_static, product, quotient
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.places import key_count, unmoved

_LINEAR = (ops.View, ops.Reshape, ops.Narrow, ops.Concat, ops.Cumsum, ops.Sum, ops.Add, ops.Sub)
_EXACT = (torch.int32, torch.int64, torch.float32, torch.float64)


def possible_places(mask: Node) -> list[int]:
    """Of a vector. If it tells which keys some row has, the places that stand for no key are left out."""
    places = list(range(mask.shape[0]))
    sources = [node for node in walk([mask], stop=lambda node: bool(key_count(node))) if key_count(node)]
    if len(sources) != 1 or not mask.is_(ops.Lt) or build.fill_value(mask.args[0]) != 0:
        return places
    tally = Tallies(sources[0], key_count(sources[0]) or 0, {}).of(mask.args[1])
    return places if tally is None else [place for place in places if tally[:, place].any()]


class Tallies:
    """A tally has one more axis in front, and says what a row with each key adds to the number."""

    def __init__(self, keys: Node, kinds: int, counts: Mapping[sympy.Symbol, Node]) -> None:
        self._keys, self._kinds, self._counts = unmoved(keys), kinds, counts
        self._rows = product(keys.shape)
        self._known: dict[Node, torch.Tensor | None] = {}

    def first_key_after(self, number: Node | Dim) -> torch.Tensor | None:
        """If just the rows with keys below some bound are counted: that bound."""
        tally = self.of(number) if isinstance(number, Node) else self.of_size(number)
        if tally is None:
            return None
        bound = tally.sum(0)
        is_prefix = tally == (torch.arange(self._kinds).reshape(-1, *[1] * bound.dim()) < bound)
        return bound.long() if is_prefix.all() else None

    def of_size(self, size: Dim) -> torch.Tensor | None:
        times = 0 if size == 0 else None if is_static(size) else quotient(size, self._rows)
        if isinstance(times, int):
            return torch.full([self._kinds], times)
        if is_static(size):
            return torch.ones(self._kinds, dtype=torch.int64) if size == self._rows else None
        if size in self._counts:
            return self.of(self._counts[size])
        factor, rest = size.as_coeff_Mul()
        if factor != 1:
            return None if not factor.is_Integer or (part := self.of_size(rest)) is None else int(factor) * part
        parts = [self.of_size(int(arg) if arg.is_Integer else arg) for arg in size.args]
        kind = type(size).__name__
        if kind not in ("Add", "Min", "Max") or any(part is None for part in parts):
            return None
        both = torch.stack(parts)  # type: ignore[arg-type]
        total = both.sum(0) if kind == "Add" else both.amin(0) if kind == "Min" else both.amax(0)
        return total if kind == "Add" or (both == total).all(1).any() else None

    def of(self, node: Node) -> torch.Tensor | None:
        if node not in self._known:
            self._known[node] = self._tally(node) if is_static(*node.shape) and node.dtype in _EXACT else None
        return self._known[node]

    def _tally(self, node: Node) -> torch.Tensor | None:
        if build.fill_value(node) == 0:
            return torch.zeros(self._kinds, *node.shape, dtype=torch.int64)
        if size := node.as_(ops.Size):
            return self.of_size(size.formula)
        if node.is_(ops.Cast, ops.Checked, ops.Count):
            return self.of(node.args[0])
        if node.op == ops.ScatterElements(0, "add") and node.rank == 1:
            table, places, values = node.args
            counts = (build.fill_value(table), build.fill_value(values)) == (0, 1) and unmoved(places) is self._keys
            return torch.eye(self._kinds, *node.shape).long() if counts and node.shape[0] >= self._kinds else None
        if (total := node.as_(ops.Sum)) and not is_static(*node.args[0].shape):
            return self._summed(node.args[0], total.axes, node)
        parts = [self.of(arg) for arg in node.args] if node.is_(*_LINEAR) else [None]
        if any(part is None for part in parts) or not is_static(*vars(node.op).values()):
            return None
        args = [build.constant(part) for part in parts if part is not None]
        return evaluate(node.op.stack(node, args, [True] * len(args), self._kinds))

    def _summed(self, marks: Node, axes: tuple[int, ...], total: Node) -> torch.Tensor | None:
        while marks.is_(ops.Cast) and marks.args[0].is_(ops.ScatterElements, ops.Cast) and marks.dtype in _EXACT:
            marks = marks.args[0]
        if scatter := marks.as_(ops.ScatterElements):
            table, places, values = marks.args
            order = places.as_(ops.Order)  # so a row's places all differ
            is_whole = places is self._keys and order and order.axis == scatter.axis and scatter.combine != "mul"
            is_plain = (build.fill_value(table), build.fill_value(values)) == (0, 1)
            if not (is_whole and is_plain and product(total.shape) == marks.shape[scatter.axis] >= self._kinds):
                return None
            ones = torch.eye(self._kinds, marks.shape[scatter.axis]).long()
            return None if scatter.axis in axes else ones.reshape(-1, *total.shape)
        by_key = self._by_key(marks, axes)
        if by_key is None or by_key.shape[1:] != total.shape or product(marks.shape[i] for i in axes) != self._rows:
            return None
        tally = evaluate(by_key)
        return tally.long() if (tally == tally.long()).all() else None

    def _by_key(self, node: Node, axes: tuple[int, ...]) -> Node | None:
        """For a function of each row's key alone, where the rows lie on these axes: its value for every key."""
        places: set[Node] = set()

        def lifted(node: Node, axes: frozenset[int]) -> Node | None:
            on_rows = {axis for axis, size in enumerate(node.shape) if size != 1 and axis in axes}
            if node.is_constant:
                return None if on_rows else build.unsqueeze(node, 0)
            if unmoved(node) is self._keys and node.dtype is self._keys.dtype:
                places.add(node)
                alone = product(node.shape[axis] for axis in on_rows) == self._rows and len(places) == 1
                return build.view(build.iota(self._kinds), [0, *[None] * node.rank]) if alone else None
            looks_up = node.op == ops.Gather(0) and node.args[0].is_constant
            if not (looks_up or node.is_(ops.View, ops.Reshape, ops.Elementwise)):
                return None
            if node.is_(ops.Reshape):
                return lifted_rows(node, on_rows)
            sources = [node.op.source_axes(node, axis) or [] for axis in on_rows]
            own = [frozenset(source[place] for source in sources) - {None} for place in range(len(node.args))]
            args = [lifted(arg, axes) for arg, axes in zip(node.args, own, strict=True)][looks_up:]  # type: ignore[arg-type]
            found = [arg for arg in args if arg]
            if len(found) < len(args):
                return None
            return node.op(node.args[0], *found) if looks_up else node.op.stack(node, found, [True] * len(found), 1)

        def lifted_rows(node: Node, on_rows: set[int]) -> Node | None:
            source = node.args[0]
            is_all = all(axis in on_rows or size == 1 for axis, size in enumerate(node.shape))
            inner = lifted(source, frozenset(range(source.rank))) if is_all else None
            return inner and build.reshape(inner, (self._kinds, *[1] * node.rank))

        return lifted(node, frozenset(axes))
