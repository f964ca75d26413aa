"""The states of a file: their names, their first values, and their layout, which has the batch first."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, Dim, Shape, axes_with, bind, capacity_for, quotient, with_size
from seqx.exporter.ir.flow import CacheSlot, NotStreamable, Slot
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, current_origin, walk
from seqx.exporter.ir.rewrite import Graph, StateSlot
from seqx.exporter.streaming.follow_rows import follow_rows
from seqx.runtime.manifest import POSITION

# On rows that are alike, these give rows that are alike.
_KEEP_ROWS_ALIKE = (ops.Elementwise, ops.View, ops.Reshape, ops.Expand, ops.Concat, ops.Lookup, ops.LayerNorm, ops.Conv)


@dataclass(frozen=True)
class _Rows:
    """Where a value has its batch: on one axis, merged with `outer` before it and `inner` after it."""

    axis: int
    outer: Dim
    inner: Dim
    rest: Shape  # its other axes

    @property
    def stored_shape(self) -> Shape:
        per_row = self.outer * self.inner
        return (BATCH, *[per_row] * (per_row != 1), *self.rest)

    def stored(self, value: Node) -> Node:
        return build.reshape(self._swapped(build.move_axis(value, self.axis, 0), self.outer, BATCH), self.stored_shape)

    def restored(self, stored: Node) -> Node:
        merged = (BATCH * self.outer * self.inner, *self.rest)
        return build.move_axis(build.reshape(self._swapped(stored, BATCH, self.outer), merged), 0, self.axis)

    def _swapped(self, value: Node, first: Dim, second: Dim) -> Node:
        if self.outer == 1:
            return value
        return build.move_axis(build.reshape(value, (first, second, self.inner, *self.rest)), 0, 1)


class FileSlots:
    """A state is named after the module of the node that is being streamed."""

    def __init__(self, graph: Graph) -> None:
        self.states: list[StateSlot] = []
        self.rowless: dict[Node, Node] = {}  # stand-ins with no batch axis, and the states that hold one for each row
        self._row_spans = follow_rows(graph.roots)
        self._names: Counter[str] = Counter()
        self._position: Node | None = None

    def position(self) -> Node:
        if self._position is None:
            self._position, keep = self._slot(self._name(POSITION, ""), build.scalar(0, torch.int64))
            keep(ops.Add.of(self._position, TIME))
        return self._position

    def carry(self, kind: str, initial: Node) -> Slot:
        return self._slot(self._name(kind, current_origin().module), initial)

    def cache(self, kind: str, steps: Node, axis: int, window: int | None) -> CacheSlot:
        name, capacity = self._name(kind, current_origin().module), capacity_for(window)
        rows = self._rows_of(build.full(0, with_size(steps.shape, axis, capacity), steps.dtype))
        shape = rows.stored_shape if rows else (BATCH, *with_size(steps.shape, axis, capacity))
        past = value = build.graph_input(f"past.{name}", shape, steps.dtype)
        if rows:
            steps = replace(rows, rest=tuple(TIME if size == capacity else size for size in rows.rest)).stored(steps)
        else:
            self.rowless[value := build.variable(shape[1:], steps.dtype)] = past

        def keep(present: Node) -> Node:
            self.states.append(StateSlot(name, past, present, cache_axis=shape.index(capacity), window=window))
            return rows.restored(present) if rows else present

        return CacheSlot(value, steps, value.shape.index(capacity), rows is not None, keep)

    def batch_within(self, node: Node) -> tuple[int, Dim, Dim] | None:
        """The axis that holds a value's batch, and the sizes that were merged with it, before and after."""
        rows = self._rows_of(node)
        return (rows.axis, rows.outer, rows.inner) if rows else None

    def _name(self, kind: str, module: str) -> str:
        name = f"{module}.{kind}" if module else kind
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}{self._names[name]}"

    def _slot(self, name: str, initial: Node) -> Slot:
        rows = self._rows_of(initial)
        stored = rows.stored if rows else lambda value: value
        past = build.graph_input(f"past.{name}", rows.stored_shape if rows else (BATCH, *initial.shape), initial.dtype)
        value = past if rows else build.like(initial)
        if not rows:
            self.rowless[value] = past
        start = _row_values(stored(initial))
        if start is None:
            value = ops.Where.of(ops.Eq.of(self.position(), 0), stored(initial), value)
        return Slot(
            rows.restored(value) if rows else value,
            lambda present: self.states.append(StateSlot(name, past, stored(present), start or 0)),
        )

    def _rows_of(self, state: Node) -> _Rows | None:
        axes = axes_with(state.shape, BATCH)
        if len(axes) > 1:
            raise NotStreamable(state, "keeps a state that relates the rows of a batch to each other")
        if not axes:
            return None
        size, *rest = build.move_axis(state, axes[0], 0).shape
        per_row = bind(size, {BATCH: 1})
        inner, *others = self._row_spans[size] or {per_row}
        outer = None if others or inner is None else quotient(per_row, inner)
        if outer is None or size != per_row * BATCH:
            raise NotStreamable(state, "keeps a state in which seqx cannot tell the rows of a batch apart")
        return _Rows(axes[0], outer, inner, tuple(rest))


def _row_values(initial: Node) -> float | tuple[float, ...] | None:
    """One row of a state that is known before any input, as the manifest holds it."""
    if (fill := build.fill_value(initial)) is not None:
        return fill
    if not all(node.is_constant or node.is_(*_KEEP_ROWS_ALIKE) for node in walk([initial])):
        return None
    values = evaluate(initial, {BATCH: 1}).flatten().tolist()
    return values[0] if len(set(values)) == 1 else tuple(values)
