"""Finds the activations whose last digits can show in a result.

ONNX Runtime's Sigmoid and Tanh are off by about 1e-7, however near to 0 or 1 the answer is. Their exact forms are
slower, so they are kept for where that error can grow, or be all that an output holds.
"""

from collections.abc import Iterable

from seqx.exporter.ir import ops
from seqx.exporter.ir.node import Node, walk


def magnified(nodes: list[Node], results: Iterable[Node]) -> set[Node]:
    """Those of the nodes whose relative error reaches one of the results, or an operation that magnifies it.

    The error is lost once it has been through a layer of weights, and a bias or a residual has been added.
    """
    pending, known = [*results, *(part for node in nodes for part in node.op.magnifies(node))], set(nodes)
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in known and node not in found:
            found.add(node)
            pending += [arg for arg in node.args if not (node.is_(ops.Add, ops.Sub) and _is_layer(arg))]
    return found


def cancelled(nodes: Iterable[Node]) -> set[Node]:
    """What the nodes take from a constant, as in `1 - tanh(x) ** 2`, where only the last digits may be left."""
    sums = [node for node in nodes if node.is_(ops.Add, ops.Sub) and any(arg.is_constant for arg in node.args)]
    terms = [arg for node in sums for arg in node.args]
    return set(walk(terms, stop=lambda node: not node.is_(ops.Alias, ops.Cast, ops.Mul, ops.Neg, ops.Abs)))


def _is_layer(node: Node) -> bool:
    while node.is_(ops.Alias, ops.Cast):
        node = node.args[0]
    return node.is_(ops.Matmul, ops.Convolution) and any(arg.is_constant for arg in node.args[:2])
