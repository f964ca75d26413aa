"""Finds the gate of a mixture, and how many experts it can let through for one token."""

import math
from typing import NamedTuple

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Shape, is_static, product
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node
from seqx.exporter.passes.experts.rerolling import DEEPEST
from seqx.exporter.passes.experts.strides import groups


class Gate(NamedTuple):
    """A value is zero wherever the mask is false. Along the experts' axis, at `most` so many are true."""

    mask: Node
    most: int


class _Sparse(NamedTuple):
    """Along an axis, all but at `most` so many elements have this value."""

    most: int
    value: float


def regrouped(marks: Node, old: Shape, new: Shape) -> Node:
    """Something that broadcasts to one shape, for a reshape of that to another."""
    before, after = list(marks.shape), [1] * len(new)
    for sources, targets in groups(old, new):
        if any(marks.shape[axis] != 1 for axis in sources):
            before = [old[axis] if axis in sources else size for axis, size in enumerate(before)]
            after = [new[axis] if axis in targets else size for axis, size in enumerate(after)]
    return build.reshape(build.expand(marks, tuple(before)), tuple(after))


def gate_of(node: Node, axis: int, depth: int = DEEPEST // 2) -> Gate | None:
    if node.shape[axis] == 1 or node.is_constant or not depth:
        return None
    if node.is_(ops.Reshape) and not node.op.source_axes(node, axis) and node.args[0].is_(ops.Mul):
        factors = (regrouped(arg, node.args[0].shape, node.shape) for arg in node.args[0].args)
        return gate_of(ops.Mul.of(*factors), axis, depth - 1)
    sources = node.op.source_axes(node, axis) or [None] * len(node.args)
    inner = [(arg, sources[place]) for place, arg in enumerate(node.args) if place in _zeroing_places(node)]
    found = [gate for arg, at in inner if at is not None and (gate := gate_of(arg, at, depth - 1))]
    gates = [gate for gate in (_carried(node, gate) for gate in found) if gate]
    if (sparse := _sparse(node, axis, depth)) and sparse.value == 0:
        gates.append(Gate(node if node.dtype is torch.bool else ops.LogicalNot.of(ops.Eq.of(node, 0)), sparse.most))
    best = min(gates, key=lambda gate: gate.most, default=None)
    return best and Gate(best.mask, min(best.most, node.shape[axis]))


def _zeroing_places(node: Node) -> tuple[int, ...]:
    """Of the arguments whose zeros stay zeros."""
    if node.is_(ops.Mul, ops.LogicalAnd):
        return 0, 1
    if node.is_(ops.Where):
        return (0, 1) if build.fill_value(node.args[2]) == 0 else ()
    kinds = ops.View, ops.Reshape, ops.Expand, ops.Narrow, ops.Cast, ops.Div, ops.Sum, ops.Matmul
    return (0,) if node.is_(*kinds, ops.Silu, ops.Relu, ops.Tanh) else ()


def _carried(node: Node, gate: Gate) -> Gate | None:
    """From an argument to the node."""
    mask, most = gate
    if node.is_(ops.View):
        return Gate(node.op(mask), most)
    if node.is_(ops.Reshape):
        return Gate(regrouped(mask, node.args[0].shape, node.shape), most)
    if cut := node.as_(ops.Narrow):
        return gate if mask.shape[cut.axis] == 1 else Gate(cut(mask), most)
    if node.is_(ops.Matmul):
        return gate if mask.shape[-1] == 1 else None
    if total := node.as_(ops.Sum):
        if not is_static(cells := product(mask.shape[axis] for axis in total.axes)):
            return None
        return Gate(ops.Lt.of(0, total(build.cast(mask, torch.int64))), most * cells) if cells > 1 else gate
    return gate


def _sparse(node: Node, axis: int, depth: int) -> _Sparse | None:
    size = node.shape[axis]
    if (value := build.fill_value(node)) is not None:
        return _Sparse(0, value)
    if size == 1 or not depth or node.is_constant:
        return None
    if (scatter := node.as_(ops.ScatterElements)) and scatter.axis == axis:
        table, written = _sparse(node.args[0], axis, depth - 1), node.args[1].shape[axis]
        return table._replace(most=table.most + written) if table and is_static(written) else None
    if node.is_(ops.Eq) and any(_picks_one(a, b, axis) for a, b in (node.args, node.args[::-1])):
        return _Sparse(1, False)
    if node.is_(ops.Softmax, ops.Narrow) and node.op.axis == axis:  # type: ignore[attr-defined]
        inner = _sparse(node.args[0], axis, depth - 1)
        if node.is_(ops.Narrow) or not inner:
            return inner
        return _Sparse(inner.most, 0) if inner.value == -math.inf else None
    if not node.is_(ops.Elementwise, ops.View, ops.Reshape, ops.Expand, ops.Sum, ops.Amax):
        return None
    if not (sources := node.op.source_axes(node, axis)):
        return None
    args = [
        _sparse(arg, at or 0, depth - 1) if at is not None else _filled(arg)
        for arg, at in zip(node.args, sources, strict=True)
    ]
    if isinstance(node.op, ops.Reduction):
        cells = product(node.args[0].shape[other] for other in node.op.axes)
        return _Sparse(args[0].most * cells, 0) if args[0] and args[0].value == 0 and is_static(cells) else None
    return _combined(node, args, size) if node.is_(ops.Elementwise) else args[0]


def _filled(node: Node) -> _Sparse | None:
    return None if (value := build.fill_value(node)) is None else _Sparse(0, value)


def _combined(node: Node, args: list[_Sparse | None], size: int) -> _Sparse | None:
    if node.is_(ops.Where):
        test, *sides = args
        side = test and sides[not test.value]
        if test and side:
            return side._replace(most=test.most + side.most)
        return next((side._replace(most=size) for side in sides if side), None)
    zeros = [arg for place, arg in enumerate(args) if arg and arg.value == 0 and place in _zeroing_places(node)]
    if zeros:
        return min(zeros)
    if known := [arg for arg in args if arg] if all(args) else []:
        values = (build.scalar(arg.value, source.dtype) for arg, source in zip(known, node.args, strict=True))
        return _Sparse(sum(arg.most for arg in known), evaluate(node.op(*values)).item())
    return _Sparse(size, 0) if node.is_(ops.Predicate, ops.Relu) else None


def _picks_one(ids: Node, labels: Node, axis: int) -> bool:
    """Whether one id is compared with labels that all differ."""
    if ids.shape[axis] != 1 or not labels.is_constant or product(labels.shape) != labels.shape[axis]:
        return False
    return len(evaluate(labels).unique()) == labels.shape[axis]
