"""Finds the activations whose last digits can show in a result.

ONNX Runtime's Sigmoid and Tanh are off by about 1e-7, however near to 0 or 1 the answer is. Their exact forms are
slower, so they are kept for where that error can grow, or be all that an output holds.
"""

from collections.abc import Iterable

from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node, walk

_MAGNIFIERS = frozenset(
    {"log", "sqrt", "pow", "reciprocal", "layer_norm", "sign", "floor", "ceil", "eq", "lt", "le", "argmax", "argmin"}
)
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})
_MOVES = frozenset({"view", "reshape", "expand", "narrow", "cast"})
_LARGE_FACTOR = 30


def magnified(nodes: list[Node], results: Iterable[Node]) -> set[Node]:
    """Those of the nodes whose relative error reaches one of the results, or an operation that magnifies it.

    The error is lost once it has been through a layer of weights, and a bias or a residual has been added.
    """
    pending, known = [*results, *(part for node in nodes for part in _magnified_by(node))], set(nodes)
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in known and node not in found:
            found.add(node)
            pending += [arg for arg in node.args if not (node.op in ("add", "sub") and _is_layer(arg))]
    return found


def cancelled(nodes: Iterable[Node]) -> set[Node]:
    """What the nodes take from a constant, as in `1 - tanh(x) ** 2`, where only the last digits may be left."""
    sums = [node for node in nodes if node.op in ("add", "sub") and any(arg.is_constant for arg in node.args)]
    terms = [arg for node in sums for arg in node.args]
    return set(walk(terms, stop=lambda node: node.op not in (*_MOVES, "mul", "neg", "abs")))


def _magnified_by(node: Node) -> tuple[Node, ...]:
    if node.op == "scan":  # any value in a loop may come round to a magnifier in it
        return (node,) if any(map(_magnified_by, walk(node.attrs[0].results))) else ()
    factors = [abs(factor) for factor in map(build.fill_value, node.args) if factor is not None]
    if node.op in _DIVISIONS:
        return node.args if any(factor * _LARGE_FACTOR < 1 for factor in factors) else node.args[1:]
    scales_up = node.op == "mul" and any(factor > _LARGE_FACTOR for factor in factors)
    truncates = node.op == "cast" and not node.dtype.is_floating_point
    return node.args if scales_up or truncates or node.op in _MAGNIFIERS else ()


def _is_layer(node: Node) -> bool:
    while node.op in _MOVES:
        node = node.args[0]
    return node.op in ("matmul", "conv") and any(arg.is_constant for arg in node.args[:2])
