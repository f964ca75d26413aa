"""Finds the whole numbers that are only a roundabout position or constant, such as a running count of ones.

They then need no state, and the masks that are made of them can be read.
"""

from typing import NamedTuple

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME, axes_with, is_static
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, walk
from seqx.exporter.ir.rewrite import Graph

_LARGEST = 2**10  # of a number that goes into a line, so that nothing is rounded or wraps around


class _Line(NamedTuple):
    """Each entry is `slope * step + start`."""

    slope: int
    start: int


def fold_positions(graph: Graph) -> Graph:
    lines: dict[Node, _Line | None] = {}

    def line_of(root: Node) -> _Line | None:
        for node in walk([root], stop=lambda node: node in lines or not _may_be_a_line(node)):
            if node not in lines:
                lines[node] = _line(node, [lines[arg] for arg in node.args]) if _may_be_a_line(node) else None
        return lines[root]

    def rule(node: Node) -> Node | None:
        line, axes = line_of(node), axes_with(node.shape, TIME)
        if line is None or not axes or not (node.is_(ops.Cumsum, ops.Predicate) or _leaves_floats(node)):
            return None
        if not line.slope:
            return build.full(line.start, node.shape, node.dtype)
        steps = ops.Add.of(ops.Mul.of(build.iota(node.shape[axes[0]]), line.slope), line.start)
        return build.expand(build.undo_view(build.cast(steps, node.dtype), (axes[0],), node.rank), node.shape)

    return graph.rewrite(rule)


def _leaves_floats(node: Node) -> bool:
    return node.is_(ops.Cast) and node.args[0].dtype.is_floating_point


def _may_be_a_line(node: Node) -> bool:
    holds_positions = node.dtype in (torch.bool, torch.int32, torch.int64, torch.float32)
    return holds_positions and node.is_(ops.Iota, ops.Scalar, ops.Layout, ops.Elementwise, ops.Cumsum)


def _line(node: Node, given: list[_Line | None]) -> _Line | None:
    args, axes = [line for line in given if line], axes_with(node.shape, TIME)
    if node.is_(ops.Iota):
        return _Line(1, 0) if axes else None
    if len(args) < len(given):
        return None
    is_flat = not any(line.slope for line in args)
    if is_flat and node.is_(ops.Scalar, ops.Elementwise) and not node.is_(ops.Division):
        numbers = [build.scalar(line.start, arg.dtype) for line, arg in zip(args, node.args, strict=True)]
        value = float(evaluate(node.op(*numbers)))
        return _Line(0, int(value)) if value.is_integer() and abs(value) < _LARGEST else None
    if is_flat and node.is_(ops.Layout) and len(set(args)) == 1:
        return args[0]
    return _sloping(node, args, axes) if len(axes) < 2 else None


def _sloping(node: Node, args: list[_Line], axes: list[int]) -> _Line | None:
    first, last = args[0], args[-1]
    if node.is_(ops.Add, ops.Sub):
        sign = -1 if node.is_(ops.Sub) else 1
        return _Line(first.slope + sign * last.slope, first.start + sign * last.start)
    if node.is_(ops.View) or (node.is_(ops.Cast) and node.dtype is not torch.bool):
        return first
    if node.is_(ops.Expand) or ((cut := node.as_(ops.Narrow)) and cut.axis not in axes_with(node.args[0].shape, TIME)):
        return first
    if (cut := node.as_(ops.Narrow)) and cut.step == 1 and is_static(cut.start) and (axes or node.shape[cut.axis] == 1):
        return _Line(first.slope * len(axes), first.start + first.slope * cut.start)
    if axes and node.op == ops.Cumsum(axes[0]) and not first.slope:
        return _Line(first.start, first.start)
    if axes and node.op == ops.Concat(axes[0]) and len(args) == 2 and node.args[0].shape[axes[0]] == 1:
        return _Line(last.slope, first.start) if first.start == last.start - last.slope else None
    return None
