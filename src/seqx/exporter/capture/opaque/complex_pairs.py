"""Makes each complex value a pair of floats on a last axis, as ONNX's translations take it."""

from dataclasses import replace

import torch

from seqx.errors import ExportError
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, coming_from, walk_deep
from seqx.exporter.ir.rewrite import Graph, rebuild

# The calls whose lowerings serve for complex values too, since they only move them or give zeros.
MOVING = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "unsqueeze", "squeeze", "permute", "transpose"}
MOVING |= {"slice", "select", "narrow", "expand", "flip", "cat", "stack", "clone", "copy", "alias", "detach"}
MOVING |= {"zeros", "zeros_like", "new_zeros"}
_APART = "Keep the real and imaginary parts apart there, as `torch.view_as_real` gives them."


def complex_as_pairs(graph: Graph) -> Graph:
    """Only constants, opaque nodes and those that move values may be complex, and not in a loop."""
    if not any(node.dtype.is_complex for node in walk_deep(graph.roots)):
        return graph
    for node in graph.outputs:
        if node.dtype.is_complex:
            raise ExportError(f"{node.origin} gives a complex output, which ONNX Runtime cannot. {_APART}")
    for node in (part for outer in graph.nodes() for part in walk_deep(outer.op.inner)):
        if node.dtype.is_complex:
            raise ExportError(f"{node.origin} computes with complex numbers in a loop, which seqx cannot. {_APART}")
    done: dict[Node, Node] = {}
    for node in graph.nodes():
        with coming_from(node.origin):
            done[node] = _in_pairs(node, [done[arg] for arg in node.args])
    taps = {key: node for key, node in graph.taps.items() if not node.dtype.is_complex}
    return replace(graph, taps=taps).mapped(done)


def _in_pairs(node: Node, args: list[Node]) -> Node:
    if not any(value.dtype.is_complex for value in (node, *node.args)):
        return rebuild(node, args)
    if node.is_constant:
        return build.constant(_pairs(evaluate(node)))
    if view := node.as_(ops.View):
        return build.view(args[0], [*view.axes, args[0].rank - 1])
    if node.is_(ops.Reshape, ops.Expand):
        return (build.reshape if node.is_(ops.Reshape) else build.expand)(args[0], (*node.shape, 2))
    if node.is_(ops.Narrow, ops.Concat, ops.Flip):
        return node.op(*args)
    if node.is_(ops.Cast) and not node.args[0].dtype.is_complex:
        real = build.unsqueeze(build.cast(args[0], node.dtype.to_real()), node.rank)
        return build.pad(real, node.rank, 0, 1)
    if node.is_(ops.Cast) and node.dtype.is_complex:
        return build.cast(args[0], node.dtype.to_real())
    if (op := node.as_(ops.Opaque)) is None:
        raise ExportError(f"{node.origin or 'An input'} has complex numbers where seqx cannot follow them. {_APART}")
    if op.call in ("view_as_real", "view_as_complex"):
        return args[0]
    operands = [
        f"torch.view_as_complex({{{at}}}.contiguous())" if x.dtype.is_complex else f"{{{at}}}"
        for at, x in enumerate(node.args)
    ]
    op = replace(op, expression=op.expression.format(*operands), examples=tuple(map(_pairs, op.examples)))
    if node.dtype.is_complex:
        expression = f"torch.view_as_real({op.expression}.resolve_conj())"
        op = replace(op, expression=expression, shape=(*op.shape, 2), dtype=op.dtype.to_real())
    return op(*args)


def _pairs(x: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
