"""Takes an LSTM or GRU out of a loop that runs it a step at a time, so that it runs once over the whole sequence.

What feeds it stays in a loop before it, and what reads it in a loop after it. Hoisting usually removes both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, is_static
from seqx.exporter.ir.loops import close_scan, open_scan
from seqx.exporter.ir.node import Node, coming_from, walk
from seqx.exporter.ir.rewrite import Graph, substitute

Values = dict[Node, Node]


@dataclass(frozen=True)
class _Loop:
    initial: Values
    nexts: Values
    outputs: Sequence[Node]
    sequences: Values
    count: Dim

    def needing(self, roots: Sequence[Node]) -> list[Node]:
        """The carries that these are computed from, in this step or an earlier one."""
        found: list[Node] = []
        while new := [n for n in walk(roots, self.sequences.__contains__) if n in self.initial and n not in found]:
            found += new
            roots = [self.nexts[carry] for carry in new]
        return found

    def part(self, carries: Sequence[Node], outputs: Sequence[Node]) -> "_Loop":
        initial = {carry: self.initial[carry] for carry in carries}
        return replace(self, initial=initial, nexts={carry: self.nexts[carry] for carry in carries}, outputs=outputs)


@dataclass(frozen=True)
class _Layer:
    op: ops.Network
    x: Node  # [steps, rows, width], in one step of the loop
    weights: Sequence[Node]
    states: Sequence[Node]  # carries; the first is the output of the latest step
    y: Node | None = None  # every step's output, where the loop has that


def lift_networks(graph: Graph) -> Graph:
    def rule(node: Node) -> Node | None:
        scan = node.as_(ops.Scan)
        inner = walk(scan.inner) if scan else []
        if not scan or not any(n.is_(ops.Network, ops.Tanh) for n in inner) or any(n.is_(ops.Count) for n in inner):
            return None
        loop, wholes = _apart(_Loop(*open_scan(scan, node.args), scan.count))
        if (solved := _without_a_layer(loop)) is None:
            return None
        return ops.Group()(*substitute(wholes, solved[0]), *solved[1])

    return graph.rewrite(rule)


def _apart(loop: _Loop) -> tuple[_Loop, list[Node]]:
    """With a carry for each of the states that one stacks together. Also the old carries, in terms of the new."""
    initial: Values = {}
    nexts: Values = {}

    def split(first: Node, value: Node) -> Node:
        if (view := value.as_(ops.View)) and first.shape == value.shape:
            return view(split(build.undo_view(first, view.axes, value.args[0].rank), value.args[0]))
        if (join := value.as_(ops.Concat)) and all(part.shape[join.axis] == 1 for part in value.args):
            parts = (split(build.narrow(first, join.axis, at, at + 1), part) for at, part in enumerate(value.args))
            return join(*parts)
        initial[carry := build.like(value)], nexts[carry] = first, value
        return carry

    wholes = {carry: split(first, loop.nexts[carry]) for carry, first in loop.initial.items()}
    roots = substitute([*nexts.values(), *loop.outputs], dict(wholes))
    parted = replace(loop, initial=initial, nexts=dict(zip(nexts, roots, strict=False)), outputs=roots[len(nexts) :])
    return parted, list(wholes.values())


def _solved(loop: _Loop) -> tuple[Values, list[Node]]:
    """The last value of each carry, and the outputs."""
    if found := _without_a_layer(loop):
        return found
    finals, outputs = close_scan(loop.initial, loop.nexts, loop.outputs, loop.sequences, loop.count)
    return dict(zip(loop.initial, finals, strict=True)), outputs


def _without_a_layer(loop: _Loop) -> tuple[Values, list[Node]] | None:
    for layer in _layers(loop):
        given = [loop.nexts[layer.states[0]], *filter(None, [layer.y])]
        before, others = loop.needing([layer.x]), [carry for carry in loop.initial if carry not in layer.states]
        rest = [carry for carry in others if carry not in before]
        after = replace(loop, sequences=loop.sequences | {node: node for node in given})
        after_needs = after.needing([*loop.outputs, *(loop.nexts[carry] for carry in rest)])
        if not {*before, *after_needs}.isdisjoint(layer.states):
            continue
        finals, (xs,) = _solved(loop.part(before, [layer.x]))
        steps, *row = layer.x.shape
        with coming_from(given[0].origin):
            x = build.reshape(xs, (loop.count * steps, *row))
            y, *lasts = build.results(layer.op(x, *layer.weights, *(loop.initial[state] for state in layer.states)))
            y = build.reshape(y, (loop.count, steps, *y.shape[1:]))
            known = dict(zip(given, (build.select(y, 1, steps - 1), y), strict=False))
        after = replace(loop, sequences=loop.sequences | {layer.x: xs} | known)
        later, outputs = _solved(after.part(list(dict.fromkeys([*rest, *after_needs])), loop.outputs))
        return later | finals | dict(zip(layer.states, lasts, strict=True)), outputs
    return None


def _layers(loop: _Loop) -> Iterator[_Layer]:
    nodes = walk(loop.nexts.values(), loop.sequences.__contains__)
    for node in nodes:
        if network := node.as_(ops.Network):
            (x, weights, states), (y, *lasts) = network.parts(node.args), build.results(node)
            is_carried = all(loop.nexts.get(state) is last for state, last in zip(states, lasts, strict=True))
            if is_carried and is_static(x.shape[0]) and all(weight.is_constant for weight in weights):
                yield _Layer(network, x, weights, states, y)
    products = [(node, parts) for node in nodes if (parts := _projection(node))]
    for (from_h, (h, w_h, b_h)), (from_x, (x, w_x, b_x)) in product(
        [p for p in products if p[1][0] in loop.nexts], products
    ):
        if x is h or from_x.shape != from_h.shape or h.dtype is not torch.float32:
            continue
        given = build.unsqueeze(x, 0), (w_x, w_h, b_x, b_h)
        if from_h.shape[1] == 3 * h.shape[1] and _gru_step(from_x, from_h, h) is loop.nexts[h]:
            yield _Layer(ops.Gru(), *given, [h])
        for c in loop.nexts if from_h.shape[1] == 4 * h.shape[1] else ():
            if c.shape == h.shape and _lstm_step(from_x, from_h, c) == (loop.nexts[h], loop.nexts[c]):
                yield _Layer(ops.Lstm(), *given, [h, c])


def _projection(node: Node) -> tuple[Node, Node, Node] | None:
    """The input, weight and bias, if this is a linear layer on [rows, width]."""
    matmul, bias = node.args if node.is_(ops.Add) else (node, None)
    if not matmul.is_(ops.Matmul) or matmul.rank != 2 or matmul.shape != node.shape or not matmul.args[1].is_constant:
        return None
    (x, weight), width = matmul.args, matmul.shape[1]
    if bias is not None and not (bias.is_constant and bias.shape == (1, width)):
        return None
    bias = build.full(0, (width,), node.dtype) if bias is None else build.squeeze(bias, 0)
    return x, build.transpose(weight), bias


def _gates(drive: Node, count: int) -> list[Node]:
    width = drive.shape[1] // count
    return [build.narrow(drive, 1, gate * width, (gate + 1) * width) for gate in range(count)]


def _gru_step(from_x: Node, from_h: Node, h: Node) -> Node:
    """As `nn.GRUCell` is captured."""
    xs, hs = _gates(from_x, 3), _gates(from_h, 3)
    reset, keep = (ops.Sigmoid.of(ops.Add.of(xs[gate], hs[gate])) for gate in (0, 1))
    candidate = ops.Tanh.of(ops.Add.of(xs[2], ops.Mul.of(reset, hs[2])))
    return ops.Add.of(candidate, ops.Mul.of(keep, ops.Sub.of(h, candidate)))


def _lstm_step(from_x: Node, from_h: Node, c: Node) -> tuple[Node, Node]:
    """As `nn.LSTMCell` is captured."""
    write, keep, candidate, show = _gates(ops.Add.of(from_x, from_h), 4)
    added = ops.Mul.of(ops.Sigmoid.of(write), ops.Tanh.of(candidate))
    memory = ops.Add.of(ops.Mul.of(ops.Sigmoid.of(keep), c), added)
    return ops.Mul.of(ops.Sigmoid.of(show), ops.Tanh.of(memory)), memory
