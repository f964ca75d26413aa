"""Makes everything that reaches back in time an input and an output, so that chunks equal one pass.

That is: the carries of scans, whatever is put before a sequence, running sums, the first step, keys and values, and
the position. Raises `NotStreamable` for a model that looks ahead.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.dims import BATCH, CAPACITY, TIME, Dim, axes_with, bind, mentions, quotient, with_size
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph, StateSlot, rebuild, transform
from seqx.exporter.ir.torch_source import evaluate
from seqx.exporter.streaming.expose_shifts import expose_shifts
from seqx.exporter.streaming.follow_rows import follow_rows
from seqx.exporter.streaming.follow_time import NotStreamable, follow_time, state_places, takes_first_step
from seqx.exporter.streaming.separate_rows import separate_rows
from seqx.runtime.manifest import POSITION

Keep = Callable[[Node], None]


def make_stateful(graph: Graph, count_steps: bool = False) -> Graph:
    """`count_steps` keeps the position even if the model has no use for it."""
    graph = expose_shifts(graph).rewrite(_rows_by_last_step)
    maker = _StateMaker(graph)
    graph = graph.mapped(transform(graph.roots, maker.done, maker.rule))
    if count_steps:
        maker.position()
    return separate_rows(replace(graph, states=tuple(maker.states)), maker.rowless)


def _rows_by_last_step(node: Node) -> Node | None:
    """Rows of a table that the length picks, as in `table[:time][-1]`, would pass for a constant. So look them up."""
    if node.op != "narrow":
        return None
    table, (axis, start, _, step) = node.args[0], node.attrs
    if not mentions(start, TIME) or mentions(table.shape[axis], TIME):
        return None
    last = build.narrow(build.iota(TIME), 0, TIME - 1, TIME)
    rows = build.apply("add", build.apply("mul", build.iota(node.shape[axis]), step), start - (TIME - 1))
    return build.gather(table, build.apply("add", last, rows), axis)


class _StateMaker:
    def __init__(self, graph: Graph) -> None:
        self.flows = follow_time(graph)
        self.row_spans = follow_rows(graph.nodes())
        self.done: dict[Node, Node] = {}
        self.states: list[StateSlot] = []
        self.rowless: dict[Node, Node] = {}  # stand-ins with no batch axis, and the states that hold one for each row
        self._names: Counter[str] = Counter()
        self._position: Node | None = None

    def position(self) -> Node:
        if self._position is None:
            self._position, keep = self._state("", POSITION, build.scalar(0, torch.int64))
            keep(build.apply("add", self._position, TIME))
        return self._position

    def _name(self, module: str, kind: str) -> str:
        name = f"{module}.{kind}" if module else kind
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}{self._names[name]}"

    def _state(self, module: str, kind: str, initial: Node) -> tuple[Node, Keep]:
        """A value that is `initial` in the first chunk, and a function that sets it for the next."""
        name, batch_axes = self._name(module, kind), axes_with(initial.shape, BATCH)
        if len(batch_axes) > 1:
            raise NotStreamable(initial, "keeps a state that relates the rows of a batch to each other")
        axis = batch_axes[0] if batch_axes else 0
        # Stored with the batch first, and unmerged from any other axis.
        own = build.move_axis(initial, axis, 0).shape if batch_axes else (BATCH, *initial.shape)
        outer, inner = self._around_batch(initial, own[0])
        per_row = outer * inner
        past = build.graph_input(f"past.{name}", (BATCH, *[per_row] * (per_row != 1), *own[1:]), initial.dtype)

        def swap(node: Node, first: Dim, second: Dim) -> Node:
            return node if outer == 1 else build.move_axis(build.reshape(node, (first, second, inner, *own[1:])), 0, 1)

        def stored(node: Node) -> Node:
            if not batch_axes:
                return node
            return build.reshape(swap(build.move_axis(node, axis, 0), outer, BATCH), past.shape)

        value = past if batch_axes else build.like(initial)
        if not batch_axes:
            self.rowless[value] = past
        start = _row_values(stored(initial))
        if start is None:
            value = build.apply("where", build.apply("eq", self.position(), 0), stored(initial), value)
        if batch_axes:
            value = build.move_axis(build.reshape(swap(value, BATCH, outer), own), 0, axis)
        return value, lambda present: self.states.append(StateSlot(name, past, stored(present), start or 0))

    def _around_batch(self, state: Node, size: Dim) -> tuple[Dim, Dim]:
        """The sizes that are merged with the batch into an axis of this size: before it, and after it."""
        per_row = bind(size, {BATCH: 1})
        inner, *others = self.row_spans[size] or {per_row}
        outer = None if others or inner is None else quotient(per_row, inner)
        if outer is None or inner is None or size != per_row * BATCH:
            raise NotStreamable(state, "keeps a state in which seqx cannot tell the rows of a batch apart")
        return outer, inner

    def rule(self, old: Node, node: Node) -> Node | None:
        op, module, flowing = old.op, old.origin.module, old in self.flows
        if flowing and recurrent.result_types(old):
            return self._carry(node, module)
        if flowing and recurrent.is_fused(old, "GeometricAttention"):
            return self._cache(node, module)
        if op == "iota" and flowing:
            return build.apply("add", node, self.position())
        if op not in ("narrow", "concat", "cumsum"):
            return None
        axis = old.attrs[0]
        if takes_first_step(old):
            first, keep = self._state(module, "first", node)
            keep(first)
            return first
        if not mentions(old.shape[axis], TIME):
            return None
        if op == "narrow" and old.args[0] not in self.flows:
            steps = build.apply("add", build.iota(old.shape[axis]), build.apply("add", self.position(), old.attrs[1]))
            return build.gather(self.done[old.args[0]], steps, axis)
        if op == "concat":
            *head, steps = (self.done[arg] for arg in old.args)
            history, keep = self._state(module, "shift", build.concat(head, axis))
            node = build.concat([history, steps], axis)
            keep(build.narrow(node, axis, TIME, TIME + history.shape[axis]))
        elif op == "cumsum":
            node = self._continued_sum(node, axis, module)
        return node

    def _continued_sum(self, sums: Node, axis: int, module: str) -> Node:
        """What rounding takes from the total is carried too, or over many chunks it would add up."""
        zero = build.full(0, with_size(sums.shape, axis, 1), sums.dtype)
        total, keep_total = self._state(module, "sum", zero)
        if sums.dtype is torch.float32:
            lost, keep_lost = self._state(module, "remainder", zero)
            sums = build.apply("add", sums, lost)
        result = build.apply("add", sums, total)
        keep_total(new_total := build.narrow(result, axis, TIME - 1, TIME))
        if sums.dtype is torch.float32:
            lost = build.apply("sub", build.narrow(sums, axis, TIME - 1, TIME), build.apply("sub", new_total, total))
            keep_lost(build.apply("where", build.apply("lt", build.apply("abs", lost), math.inf), lost, zero))
        return result

    def _carry(self, node: Node, module: str) -> Node:
        kind = {"scan": "carry", "rnn": node.attrs[0]}.get(node.op) or recurrent.STATE_KINDS[node.attrs[0]]
        args, keeps = list(node.args), []
        for place in state_places(node):
            args[place], keep = self._state(module, kind, args[place])
            keeps.append(keep)
        node = rebuild(node, args)
        for keep, last in zip(keeps, recurrent.results(node)[node.op != "scan" :], strict=False):
            keep(last)
        return node

    def _cache(self, node: Node, module: str) -> Node:
        q, k, v, start, offset, bias = node.args
        if build.fill_value(offset) != 0 or q.shape[0] != BATCH:
            raise NotStreamable(node, "has queries that are not the keys' own steps")
        positions, caches = build.broadcast(self.position(), (BATCH,)), []
        for kind, steps in (("keys", k), ("values", v)):
            name = self._name(module, kind)
            past = build.graph_input(f"past.{name}", with_size(steps.shape, 1, CAPACITY), steps.dtype)
            caches.append(recurrent.cache_write(past, steps, positions))
            self.states.append(StateSlot(name, past, caches[-1], is_cache=True))
        return rebuild(node, [q, *caches, start, positions, bias])


def _row_values(initial: Node) -> float | tuple[float, ...] | None:
    """One row of a state that is known before any input, as the manifest holds it."""
    if (fill := build.fill_value(initial)) is not None:
        return fill
    if not all(node.is_constant or node.op not in _UNKNOWABLE for node in walk([initial])):
        return None
    values = evaluate(initial, {BATCH: 1}).flatten().tolist()
    return values[0] if len(set(values)) == 1 else tuple(values)


# Unless they are constant, their rows depend on an input or differ from each other.
_UNKNOWABLE = {"input", "variable", "size", "iota", "result", "fused", "weights", "narrow", "matmul"}
_UNKNOWABLE |= build.REDUCTIONS | build.ALONG_AXIS
