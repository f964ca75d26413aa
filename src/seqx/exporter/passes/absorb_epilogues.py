"""Folds what follows a fused op into it: a convolution's SiLU, and a scan's skip connection and gate.

An op whose output is also used elsewhere is left alone, since it would have to run twice.
"""

from collections.abc import Callable

from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.node import Node, coming_from, count_uses
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.ir.torch_source import evaluate

_SCANS = ("SelectiveScan", "MultiHeadScan")
_SKIP, _GATE = 6, 7  # places among a scan's inputs

Absorber = Callable[[Node, Node, Node], Node | None]


def absorb_epilogues(graph: Graph) -> Graph:
    for consumer, absorb in (("silu", _silu), ("add", _skip), ("mul", _gate)):
        graph = _absorb(graph, consumer, absorb)
    return graph


def _absorb(graph: Graph, consumer: str, absorb: Absorber) -> Graph:
    """`absorb` gets the op, its output as the consumer sees it, and the consumer's other operand."""
    uses, found = count_uses(graph.roots), {}
    for node in graph.nodes():
        for seen, other in zip(node.args, node.args[::-1], strict=True) if node.op == consumer else ():
            output = seen.args[0] if seen.op == "reshape" else seen
            is_output = output.op == "result" and output.attrs[0] == 0 and output.args[0].op == "fused"
            if is_output and uses[seen] == uses[output] == 1 and seen.shape == node.shape:
                old = output.args[0]
                with coming_from(old.origin):
                    if new := absorb(old, seen, other):
                        found[node] = build.reshape(recurrent.result(new, 0), node.shape)
                        found[recurrent.result(old, 1)] = recurrent.result(new, 1)
                        break
    return graph.replacing(found.get)


def _changed(op: Node, inputs: dict[int, Node], **flags: int) -> Node:
    args = [inputs.get(place, arg) for place, arg in enumerate(op.args)]
    return recurrent.fused(args, op.attrs[0], dict(op.attrs[1]) | flags)


def _silu(op: Node, seen: Node, other: Node) -> Node | None:
    return _changed(op, {}, silu=1) if recurrent.is_fused(op, "CausalConv") else None


def _skip(op: Node, seen: Node, other: Node) -> Node | None:
    x = op.args[0]
    if not recurrent.is_fused(op, *_SCANS) or other.op != "mul" or x not in other.args:
        return None
    weight = other.args[1 - other.args.index(x)]
    if any(size != 1 for axis, size in enumerate(weight.shape) if axis != 2):
        return None
    if not weight.is_constant or not evaluate(weight).all():  # to the op, 0 means that there is no skip
        return None
    return _changed(op, {_SKIP: build.expand(build.view(weight, [2]), x.shape[2:3])})


def _gate(op: Node, seen: Node, other: Node) -> Node | None:
    if not recurrent.is_fused(op, *_SCANS) or other.op != "silu" or other.shape != seen.shape:
        return None
    return _changed(op, {_GATE: build.reshape(other.args[0], op.args[0].shape)}, gated=1)
