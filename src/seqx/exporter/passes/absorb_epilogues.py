"""Folds what follows a fused op into it: a convolution's SiLU, and a scan's skip connection and gate.

An op whose output is also used elsewhere is left alone, since it would have to run twice.
"""

from collections.abc import Callable
from typing import Any

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, coming_from, count_uses
from seqx.exporter.ir.rewrite import Graph

Changes = dict[str, Any]  # to a fused op's inputs and attributes
Absorber = Callable[[Changes, Node, Node], Changes | None]


def absorb_epilogues(graph: Graph) -> Graph:
    for consumer, absorb in ((ops.Silu, _silu), (ops.Add, _skip), (ops.Mul, _gate)):
        graph = _absorb(graph, consumer, absorb)
    return graph


def _absorb(graph: Graph, consumer: type[ops.Op], absorb: Absorber) -> Graph:
    """`absorb` gets what the op takes, its output as the consumer sees it, and the consumer's other operand."""
    uses, found = count_uses(graph.roots), {}
    for node in graph.nodes():
        for seen, other in zip(node.args, node.args[::-1], strict=True) if node.is_(consumer) else ():
            output = seen.args[0] if seen.is_(ops.Reshape) else seen
            old = build.producer(output, 0)
            if old and (op := old.as_(ops.Fused)) and uses[seen] == uses[output] == 1 and seen.shape == node.shape:
                with coming_from(old.origin):
                    if changes := absorb(given := op.named(old.args), seen, other):
                        first, *rest = build.results(op.of(op.signature, **given | changes))
                        found[node] = build.reshape(first, node.shape)
                        found.update(zip(build.results(old)[1:], rest, strict=True))
                        break
    return graph.replacing(found.get)


def _silu(given: Changes, seen: Node, other: Node) -> Changes | None:
    return {"silu": 1} if given.get("silu") == 0 else None


def _skip(given: Changes, seen: Node, other: Node) -> Changes | None:
    if "skip" not in given or not other.is_(ops.Mul) or (x := given["x"]) not in other.args:
        return None
    weight = other.args[1 - other.args.index(x)]
    if any(size != 1 for axis, size in enumerate(weight.shape) if axis != 2):
        return None
    if not weight.is_constant or not evaluate(weight).all():  # to the op, 0 means that there is no skip
        return None
    return {"skip": build.expand(build.view(weight, [2]), x.shape[2:3])}


def _gate(given: Changes, seen: Node, other: Node) -> Changes | None:
    if given.get("gated") != 0 or not other.is_(ops.Silu) or other.shape != seen.shape:
        return None
    return {"gate": build.reshape(other.args[0], given["x"].shape), "gated": 1}
