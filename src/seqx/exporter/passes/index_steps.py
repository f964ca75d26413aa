"""Removes indexing by the step from a lifted loop: reads become sequences, and writes become stacked outputs.

A loop that is a few steps shorter than the sequence idles at its start instead, so that it can stream.
"""

from seqx.errors import ExportError
from seqx.exporter.capture.loop import Loop
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.ir import build
from seqx.exporter.ir.dims import TIME, Dim, at_most, is_static, tidy
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.ir.rewrite import substitute, transform


def is_captured(node: Node) -> bool:
    return node.op == "captured"


def _uncaptured(roots: list[Node]) -> dict[Node, Node]:
    return {node: node.args[0] for node in walk(roots, stop=is_captured) if is_captured(node)}


def _wrapped(position: Dim, size: Dim) -> Dim:
    return tidy(position + size) if at_most(position, -1) else tidy(position)


def at_first_step(value: Node, loop: Loop) -> Node:
    """A value of the first step, as a node outside the loop."""

    def index_now(_: Node, node: Node) -> Node | None:
        if node.op not in ("take", "put"):
            return None
        x, axis = node.args[0], node.attrs[0]
        position = _wrapped(node.attrs[2], x.shape[axis])
        if node.op == "take":
            return build.select(x, axis, position)
        return build.overwrite(x, build.unsqueeze(node.args[1], axis), axis, position)

    return transform([value], _uncaptured([value]) | {loop.index: build.scalar(0, loop.index.dtype)}, index_now)[value]


class StepIndexer:
    def __init__(self, loop: Loop, start: int, sizes: Sizes) -> None:
        """The scan covers the loop's steps from `start` on."""
        self.loop, self.start, self.sizes = loop, start, sizes
        self.count = tidy(loop.count - start)
        shortfall = tidy(TIME - self.count)
        self.idle = max(shortfall, 0) if is_static(shortfall) else 0
        sizes.require(self.count >= (0 if self.idle else 1), loop.origin.line)
        self.initial: dict[Node, Node] = {}
        self.nexts: dict[Node, Node] = {}
        self.buffers: dict[Node, tuple[Node, Node]] = {}  # a carry that each step writes one slice of: before, write

    def _refuse(self, node: Node, what: str) -> ExportError:
        return ExportError(f"{node.origin} {what}.")

    def add_carry(self, carry: Node, initial: Node, value: Node) -> None:
        if value.op == "put" and value.args[0] is carry:
            self.buffers[carry] = initial, value
        else:
            self.initial[carry], self.nexts[carry] = initial, value

    def close(self, finals: dict[Node, tuple[Node, Node]], outputs: dict[Node, tuple[Node, Node]]) -> dict[Node, Node]:
        """`finals` has values of the last step, with those for no steps; `outputs` has steady and last values."""
        index, filled, holders = self.loop.index, {}, {}
        outputs = dict(outputs)
        for use, (value, empty) in finals.items():
            if value.op == "put" and value.args[0] in self.buffers:
                filled[use] = before, write = self.buffers[value.args[0]]
                if write.attrs != value.attrs:
                    raise self._refuse(value, "writes to another place in the last step. Do that after the loop")
                outputs[use] = write.args[1], value.args[1]
            else:
                holders[use] = next((c for c in self.nexts if self.nexts[c] is value), None) or build.like(value)
                self.initial.setdefault(holders[use], empty)
                self.nexts[holders[use]] = value
        is_last = build.apply("eq", index, self.loop.count - 1)
        stacked = [build.apply("where", is_last, last, steady) for steady, last in outputs.values()]
        done = self._read_buffers([*self.nexts.values(), *stacked])
        nexts = {carry: done.get(value, value) for carry, value in self.nexts.items()}
        if self.idle:
            waiting = build.apply("lt", index, self.start)
            nexts = {carry: build.apply("where", waiting, carry, value) for carry, value in nexts.items()}
        stacked = [done[value] for value in stacked]
        total = tidy(self.count + self.idle)
        sequences = self._sequences([*nexts.values(), *stacked])
        sequences[index] = build.apply("add", build.iota(total), self.start - self.idle)
        last, every = close_scan(self.initial, nexts, stacked, sequences, total)
        results = {use: build.narrow(value, 0, self.idle, total) for use, value in zip(outputs, every, strict=True)}
        for use, (before, write) in filled.items():
            results[use] = self._written(before, write, results[use])
        return results | {use: last[list(self.initial).index(holder)] for use, holder in holders.items()}

    def _read_buffers(self, roots: list[Node]) -> dict[Node, Node]:
        """A slice that the loop has not reached is read from the old contents. One that it wrote is a carry."""
        roots = [*roots, *(write.args[1] for _, write in self.buffers.values())]
        delayed: dict[tuple[Node, int], Node] = {}

        def written_ago(buffer: Node, lag: int) -> Node:
            before, write = self.buffers[buffer]
            axis, sign, offset = write.attrs
            if lag and (buffer, lag) not in delayed:
                carry = delayed[buffer, lag] = build.like(write.args[1])
                position = _wrapped(offset + sign * (self.start - lag), before.shape[axis])
                self.initial[carry] = build.select(before, axis, position)
                self.nexts[carry] = written_ago(buffer, lag - 1)
            return delayed[buffer, lag] if lag else write.args[1]

        def read(_: Node, node: Node) -> Node | None:
            if node.op != "take" or node.args[0] not in self.buffers:
                return None
            before, write = self.buffers[node.args[0]]
            lag = tidy((write.attrs[2] - node.attrs[2]) * node.attrs[1])
            if write.attrs[:2] != node.attrs[:2] or not is_static(lag):
                return None
            if lag > 0:
                return written_ago(node.args[0], lag)
            return substitute([node], {node.args[0]: before})[0]

        return transform(roots, _uncaptured(roots), read)

    def _sequences(self, roots: list[Node]) -> dict[Node, Node]:
        nodes = walk(roots)
        varying = dependents(nodes, [*self.initial, *self.buffers, self.loop.index])
        for node in nodes:
            reads_buffer = not self.buffers.keys().isdisjoint(node.args) or node in self.buffers
            if reads_buffer or node.op == "put" or (node.op == "take" and node.args[0] in varying):
                raise self._refuse(
                    node,
                    "indexes by the step into a tensor that changes as a whole in the loop. "
                    "Write one `y[:, t]` in each step, and read only `y[:, t]` or `y[:, t - k]`",
                )
        return {node: self._window(node) for node in nodes if node.op == "take"}

    def _first_position(self, access: Node, size: Dim) -> Dim:
        """Where the scan's first step falls, on the axis as the loop walks it. Python wraps what is negative."""
        _, sign, offset = access.attrs
        first = tidy(offset + sign * self.start)
        if sign < 0:
            return tidy(size - 1 - _wrapped(first, size))
        return first if is_static(first) else _wrapped(first, size)

    def _must_fit(self, access: Node, first: Dim, size: Dim) -> None:
        if at_most(size + 1, first + self.count):
            raise self._refuse(access, "indexes past the end of the sequence in some step")
        self.sizes.require(tidy(first + self.count) <= size, access.origin.line)

    def _window(self, take: Node) -> Node:
        axis, sign, _ = take.attrs
        x = build.move_axis(take.args[0], axis, 0)
        size = x.shape[0]
        x, first = x if sign > 0 else build.along("flip", x, 0), self._first_position(take, size)
        if is_static(first) and first < 0:
            x, first = build.concat([build.narrow(x, 0, size + first, size), x], 0), 0
        if self.loop.is_last and tidy(first + self.count - x.shape[0]) == 1:
            x = build.pad(x, 0, 0, 1)  # the last step does not read it
        self._must_fit(take, first, x.shape[0])
        lead = min(self.idle, first) if is_static(first) else 0
        return build.pad(build.narrow(x, 0, first - lead, first + self.count), 0, self.idle - lead, 0)

    def _written(self, before: Node, write: Node, values: Node) -> Node:
        axis, sign, _ = write.attrs
        size = before.shape[axis]
        first = self._first_position(write, size)
        if at_most(first, -1):
            raise self._refuse(write, "writes before the start of the sequence in its first step")
        self._must_fit(write, first, size)
        if sign < 0:
            values, first = build.along("flip", values, 0), size - first - self.count
        return build.overwrite(before, build.move_axis(values, 0, axis), axis, first)
