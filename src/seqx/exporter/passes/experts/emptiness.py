"""Decides tests such as `mask.any()` and `len(rows) == 0`, given that the mask has a true element."""

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import product
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import cut_along


def answer_if_any(test: Node, mask: Node) -> bool | None:
    if product(test.shape) != 1:
        return None
    test = _core(test)
    if test.is_(ops.LogicalNot):
        return None if (answer := answer_if_any(test.args[0], mask)) is None else not answer
    if isinstance(test.op, ops.Comparison):
        for side, answers in enumerate((test.op.answers, test.op.answers[::-1])):
            number = build.fill_value(test.args[1 - side])
            if number is not None and number <= 1 and _counts(test.args[side], mask):
                possible = set(answers[1 if number == 1 else 2 :])
                return bool(*possible) if len(possible) == 1 else None
    return _counts(test, mask) or None


def _counts(node: Node, mask: Node) -> bool:
    """Whether its elements are whole and not negative, and one of them is positive."""
    return (root := _root(node)) is _root(mask) and (root.dtype is torch.bool or _core(node) is _core(mask))


def _root(node: Node) -> Node:
    """The mask of which this counts the true elements, or tells whether there are any."""
    node = _core(node)
    is_test = node.is_(ops.Lt) and build.fill_value(node.args[0]) == 0
    is_multiple = node.is_(ops.Mul) and (build.fill_value(node.args[1]) or 0) >= 1
    is_count = is_test or is_multiple or node.is_(ops.Sum, ops.Amax)
    if is_count and (root := _root(node.args[is_test])).dtype is torch.bool:
        return root
    return node


def _core(node: Node) -> Node:
    """Without what keeps each element's truth, and with a slice taken as early as it can be."""
    while True:
        source = node.args[0] if node.args else node
        widens = node.is_(ops.Cast) and (source.dtype is torch.bool or node.dtype in (torch.bool, torch.int64))
        if node.is_(ops.View, ops.Reshape, ops.Count, ops.Checked) or (widens and not source.dtype.is_floating_point):
            node = source
        elif node.is_(ops.LogicalNot) and source.is_(ops.Eq) and _is_mask_tested(source):
            node = source.args[0]
        elif node.is_(ops.Eq) and node.args[1].is_constant and product(node.args[1].shape) == 1:
            while source.is_(ops.View, ops.Reshape):
                source = source.args[0]
            return ops.Eq.of(source, evaluate(node.args[1]).item())
        elif (cut := node.as_(ops.Narrow)) and source.is_(ops.Elementwise, ops.Reduction):
            if not (axes := source.op.source_axes(source, cut.axis)):
                return node
            ends = cut.start, cut.stop, cut.step
            args = [x if at is None else build.narrow(x, at, *ends) for x, at in zip(source.args, axes, strict=True)]
            node = cut_along(source, cut.axis, args, node.shape[cut.axis])
        else:
            return node


def _is_mask_tested(test: Node) -> bool:
    """As in `mask.long() != 0`."""
    return build.fill_value(test.args[1]) == 0 and _core(test.args[0]).dtype is torch.bool
