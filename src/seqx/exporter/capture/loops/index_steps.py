"""Removes indexing by the step from a lifted loop: reads become sequences, and writes become stacked outputs.

A loop that is a few steps shorter than the sequence idles at its start instead, so that it can stream.
"""

from dataclasses import dataclass

import torch

from seqx.errors import ExportError
from seqx.exporter.capture.loops.record import Loop
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, Dim, at_most, is_static, tidy
from seqx.exporter.ir.loops import close_scan
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.ir.rewrite import substitute, transform

Pair = tuple[Node, Node]


def is_captured(node: Node) -> bool:
    return node.is_(ops.Captured)


def _uncaptured(roots: list[Node]) -> dict[Node, Node]:
    return {node: node.args[0] for node in walk(roots, stop=is_captured) if is_captured(node)}


def _wrapped(position: Dim, size: Dim) -> Dim:
    return tidy(position + size) if at_most(position, -1) else tidy(position)


def _refusal(node: Node, what: str) -> ExportError:
    return ExportError(f"{node.origin} {what}.")


def at_first_step(value: Node, loop: Loop) -> Node:
    """A value of the first step, as a node outside the loop."""

    def index_now(_: Node, node: Node) -> Node | None:
        if not (access := node.as_(ops.AtStep)):
            return None
        x, axis = node.args[0], access.axis
        position = _wrapped(access.offset, x.shape[axis])
        if node.is_(ops.Take):
            return build.select(x, axis, position)
        return build.overwrite(x, build.unsqueeze(node.args[1], axis), axis, position)

    return transform([value], _uncaptured([value]) | {loop.index: build.scalar(0, loop.index.dtype)}, index_now)[value]


@dataclass(frozen=True)
class _Buffer:
    """A carry that each step writes one slice of."""

    before: Node
    write: Node
    place: ops.Put

    @property
    def value(self) -> Node:
        return self.write.args[1]


class StepIndexer:
    def __init__(self, loop: Loop, start: int, sizes: Sizes) -> None:
        """The scan covers the loop's steps from `start` on."""
        self.loop, self.start, self.sizes = loop, start, sizes
        self.count = tidy(loop.count - start)
        shortfall = tidy(TIME - self.count)
        # A count that depends on values may be 0, and a scan needs a step.
        self.idle = max(shortfall, 0) if is_static(shortfall) else int(sizes.depends_on_values(self.count))
        self._checks: list[Node] = []
        self.needs_steps(start + (0 if self.idle else 1))
        self.initial: dict[Node, Node] = {}
        self.nexts: dict[Node, Node] = {}
        self.buffers: dict[Node, _Buffer] = {}
        self._delayed: dict[tuple[Node, int], Node] = {}

    def needs_steps(self, least: int) -> None:
        """A limit of the file or, where the count depends on values, a check in it."""
        if not self.sizes.depends_on_values(self.count):
            self.sizes.require(self.loop.count >= least, self.loop.origin.line)
        elif not at_most(least, self.loop.count):
            self._checks.append(ops.Le.of(least, build.scalar(self.loop.count, torch.int64)))

    def checked(self, result: Node) -> Node:
        for valid in self._checks:
            result = ops.Checked(f"{self.loop.origin.line} has too few steps to loop over")(result, valid)
        return result

    def add_carry(self, carry: Node, initial: Node, value: Node) -> None:
        if (place := value.as_(ops.Put)) and value.args[0] is carry:
            self.buffers[carry] = _Buffer(initial, value, place)
        else:
            self.initial[carry], self.nexts[carry] = initial, value

    def close(self, finals: dict[Node, Pair], outputs: dict[Node, Pair]) -> dict[Node, Node]:
        """`finals` has values of the last step, with those for no steps; `outputs` has steady and last values."""
        filled = {use: found for use, (value, _) in finals.items() if (found := self._buffer_written_by(value))}
        outputs = outputs | {use: (buffer.value, finals[use][0].args[1]) for use, buffer in filled.items()}
        holders = {use: self._holder_of(*pair) for use, pair in finals.items() if use not in filled}
        is_last = ops.Eq.of(self.loop.index, self.loop.count - 1)
        last, every = self._scan([ops.Where.of(is_last, last, steady) for steady, last in outputs.values()])
        results = dict(zip(outputs, every, strict=True))
        results |= {use: self._written(buffer, results[use]) for use, buffer in filled.items()}
        return results | {use: last[holder] for use, holder in holders.items()}

    def _buffer_written_by(self, value: Node) -> _Buffer | None:
        buffer = self.buffers.get(value.args[0]) if value.is_(ops.Put) else None
        if buffer and buffer.place != value.op:
            raise _refusal(value, "writes to another place in the last step. Do that after the loop")
        return buffer

    def _holder_of(self, value: Node, empty: Node) -> Node:
        """A carry that ends as the value does."""
        holder = next((carry for carry, step in self.nexts.items() if step is value), None) or build.like(value)
        self.initial.setdefault(holder, empty)
        self.nexts[holder] = value
        return holder

    def _scan(self, outputs: list[Node]) -> tuple[dict[Node, Node], list[Node]]:
        """Each carry's last value, and each output at every step."""
        roots = [*self.nexts.values(), *outputs, *(buffer.value for buffer in self.buffers.values())]
        done = transform(roots, _uncaptured(roots), self._read_from_buffer)
        nexts = {carry: done.get(value, value) for carry, value in self.nexts.items()}
        if self.idle:
            waiting = ops.Lt.of(self.loop.index, self.start)
            nexts = {carry: ops.Where.of(waiting, carry, value) for carry, value in nexts.items()}
        outputs, total = [done[value] for value in outputs], tidy(self.count + self.idle)
        sequences = self._sequences([*nexts.values(), *outputs])
        sequences[self.loop.index] = ops.Add.of(build.iota(total), self.start - self.idle)
        last, every = close_scan(self.initial, nexts, outputs, sequences, total)
        return dict(zip(self.initial, last, strict=True)), [build.narrow(x, 0, self.idle, total) for x in every]

    def _read_from_buffer(self, _: Node, node: Node) -> Node | None:
        """A slice that the loop has not reached is read from the old contents. One that it wrote is a carry."""
        if not (take := node.as_(ops.Take)) or not (buffer := self.buffers.get(node.args[0])):
            return None
        lag = tidy(take.steps_behind(buffer.place))
        if lag is None or not is_static(lag):
            return None
        return self._written_ago(node.args[0], lag) if lag > 0 else substitute([node], {node.args[0]: buffer.before})[0]

    def _written_ago(self, key: Node, lag: int) -> Node:
        buffer = self.buffers[key]
        if lag and (key, lag) not in self._delayed:
            axis, sign, offset = buffer.place.place
            carry = self._delayed[key, lag] = build.like(buffer.value)
            position = _wrapped(offset + sign * (self.start - lag), buffer.before.shape[axis])
            self.initial[carry] = build.select(buffer.before, axis, position)
            self.nexts[carry] = self._written_ago(key, lag - 1)
        return self._delayed[key, lag] if lag else buffer.value

    def _sequences(self, roots: list[Node]) -> dict[Node, Node]:
        nodes = walk(roots)
        varying = dependents(nodes, [*self.initial, *self.buffers, self.loop.index])
        for node in nodes:
            reads_buffer = not self.buffers.keys().isdisjoint(node.args) or node in self.buffers
            if reads_buffer or node.is_(ops.Put) or (node.is_(ops.Take) and node.args[0] in varying):
                raise _refusal(
                    node,
                    "indexes by the step into a tensor that changes as a whole in the loop. "
                    "Write one `y[:, t]` in each step, and read only `y[:, t]` or `y[:, t - k]`",
                )
        return {node: self._window(node, take) for node in nodes if (take := node.as_(ops.Take))}

    def _first_position(self, access: ops.AtStep, size: Dim) -> Dim:
        """Where the scan's first step falls, on the axis as the loop walks it. Python wraps what is negative."""
        first = tidy(access.offset + access.sign * self.start)
        if access.sign < 0:
            return tidy(size - 1 - _wrapped(first, size))
        return first if is_static(first) else _wrapped(first, size)

    def _must_fit(self, access: Node, first: Dim, size: Dim) -> None:
        if at_most(size + 1, first + self.count):
            raise _refusal(access, "indexes past the end of the sequence in some step")
        if not self.sizes.depends_on_values(self.count, size):  # else the model fails where the file does
            self.sizes.require(tidy(first + self.count) <= size, access.origin.line)

    def _window(self, node: Node, take: ops.Take) -> Node:
        x = build.move_axis(node.args[0], take.axis, 0)
        size = x.shape[0]
        x, first = x if take.sign > 0 else ops.Flip(0)(x), self._first_position(take, size)
        if is_static(first) and first < 0:
            x, first = build.concat([build.narrow(x, 0, size + first, size), x], 0), 0
        if self.loop.is_last and tidy(first + self.count - x.shape[0]) == 1:
            x = build.pad(x, 0, 0, 1)  # the last step does not read it
        self._must_fit(node, first, x.shape[0])
        lead = min(self.idle, first) if is_static(first) else 0
        return build.pad(build.narrow(x, 0, first - lead, first + self.count), 0, self.idle - lead, 0)

    def _written(self, buffer: _Buffer, values: Node) -> Node:
        axis = buffer.place.axis
        size = buffer.before.shape[axis]
        first = self._first_position(buffer.place, size)
        if at_most(first, -1):
            raise _refusal(buffer.write, "writes before the start of the sequence in its first step")
        self._must_fit(buffer.write, first, size)
        if buffer.place.sign < 0:
            values, first = ops.Flip(0)(values), size - first - self.count
        return build.overwrite(buffer.before, build.move_axis(values, 0, axis), axis, first)
