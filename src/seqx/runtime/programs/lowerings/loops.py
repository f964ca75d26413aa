"""The ops that take one step after another, where the number of steps is known."""

from collections.abc import Sequence

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Body, Builder
from seqx.runtime.programs.graph import Graph, Node
from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.lowerings.registry import UNKNOWN, lower_body, lowers
from seqx.runtime.programs.tensors import Tensor, Unsupported

Turn = tuple[Sequence[Tensor], Sequence[Tensor]]


def carry_count(scan: Node) -> int:
    if any(any(value) for key, value in scan.attributes.items() if key.startswith("scan_")):
        raise Unsupported("it runs backward, or along another axis")
    return len(scan.inputs) - scan.attributes["num_scan_inputs"]


def scan_body(b: Builder, scan: Node, captured: Sequence[Tensor]) -> Body:
    graph: Graph = scan.attributes["body"]

    def body(carries: list[Tensor], items: list[Tensor]) -> Turn:
        if any(node.op_type == "Scan" for node in graph.nodes):  # only the innermost loop can advance an operand
            items = [b.copy(item) if item.advance else item for item in items]
        given = dict(zip([*graph.inputs, *scan.captured], [*carries, *items, *captured], strict=True))
        results = lower_body(b, graph, given)
        if any(x is UNKNOWN for x in results) or any(
            x.shape != y.shape for x, y in zip(carries, results, strict=False)
        ):
            raise Unsupported("a carry changes its shape")
        return results[: len(carries)], results[len(carries) :]

    return body


@lowers("Scan", needs=0)
def scan(b: Builder, node: Node, *given: Tensor) -> list[Tensor]:
    carries, inputs = carry_count(node), len(node.inputs)
    if any(x is UNKNOWN for x in given[:inputs]):
        raise Unsupported("its inputs' shapes are not known")
    body = scan_body(b, node, given[inputs:])
    return b.loop(given[carries].shape[0], given[:carries], given[carries:inputs], body)


@lowers("CumSum")
def cumsum(b: Builder, node: Node, x: Tensor, axis: Tensor) -> Tensor:
    if node.attributes.get("exclusive") or node.attributes.get("reverse"):
        raise Unsupported("it is not a plain running sum")
    along = t.integers(axis)[0] % x.rank
    order = [along, *(place for place in range(x.rank) if place != along)]
    terms = t.transpose(x, order)

    def add(totals: list[Tensor], items: list[Tensor]) -> Turn:
        return [total := b.map(Op.ADD, totals[0], items[0])], [total]

    _, sums = b.loop(x.shape[along], [t.broadcast(t.constant(0, t.FLOAT), terms.shape[1:])], [terms], add)
    return t.transpose(sums, [order.index(place) for place in range(x.rank)])


@lowers("LinearRecurrence", fused=True)
def linear_recurrence(b: Builder, node: Node, decay: Tensor, term: Tensor, past: Tensor) -> list[Tensor]:
    def step(states: list[Tensor], items: list[Tensor]) -> Turn:
        return [state := b.map(Op.FMA, items[0], states[0], items[1])], [state]

    present, states = b.loop(decay.shape[1], [past], [t.transpose(x, (1, 0, 2)) for x in (decay, term)], step)
    return [t.transpose(states, (1, 0, 2)), present]


@lowers("ComplexRecurrence", fused=True)
def complex_recurrence(b: Builder, node: Node, *inputs: Tensor) -> list[Tensor]:
    def step(states: list[Tensor], items: list[Tensor]) -> Turn:
        (real, imag), (a_real, a_imag, b_real, b_imag) = states, items
        states = [
            b.map(Op.SUB, b.map(Op.FMA, a_real, real, b_real), b.map(Op.MUL, a_imag, imag)),
            b.map(Op.FMA, a_real, imag, b.map(Op.FMA, a_imag, real, b_imag)),
        ]
        return states, states

    results = b.loop(inputs[0].shape[1], inputs[4:], [t.transpose(x, (1, 0, 2)) for x in inputs[:4]], step)
    return [*(t.transpose(x, (1, 0, 2)) for x in results[2:]), *results[:2]]


def causal_conv(b: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor, past: Tensor) -> list[Tensor]:
    steps, padded, y = x.shape[1], b.concat([past, x], 1), bias
    for tap in range(weight.shape[0]):
        y = b.map(Op.FMA, t.narrow(padded, 1, tap, tap + steps), t.select(weight, 0, tap), y)
    return [b.map(Op.SILU, y) if node.attributes["silu"] else y, t.narrow(padded, 1, steps, None)]


lowers("CausalConv", fused=True)(causal_conv)


@lowers("SplitConv", fused=True)
def split_conv(b: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor, past: Tensor) -> list[Tensor]:
    y, present = causal_conv(b, node, x, weight, bias, past)
    parts, start = [], 0
    for number in "123":
        heads, width = node.attributes[f"heads{number}"], node.attributes[f"width{number}"]
        parts.append(b.reshape(t.narrow(y, 2, start, start + heads * width), (*y.shape[:2], heads, width)))
        start += heads * width
    return [*parts, present]
