"""Writes a loop's step as `a * h + b`, where that computes what the step does."""

from dataclasses import dataclass

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.ir.rewrite import rebuild

MOST_DRIFT = 3e-5  # as a share of the state


@dataclass(frozen=True)
class LinearStep:
    a: Node
    b: Node
    reads_carry_twice: bool


@dataclass(frozen=True)
class Obstacle:
    node: Node
    what: str

    def __str__(self) -> str:
        return f"`{self.node.origin.call or self.node.op.name}` at {self.node.origin.line} {self.what}"


def linear_step(value: Node, carry: Node) -> LinearStep | Obstacle:
    nodes = walk([value])
    zero, one = (build.scalar(number, carry.dtype) for number in (0, 1))
    forms, twice = {carry: (one, zero)}, False
    inside, written = dependents(nodes, [carry]), set(nodes)
    for node in nodes:
        if node is carry or node not in inside:
            continue
        flags = [arg in inside for arg in node.args]
        parts = [forms.get(arg, (zero, arg)) for arg in node.args]
        if node.is_(ops.Add, ops.Sub, ops.Neg):
            a, b = (node.op(*terms) for terms in zip(*parts, strict=True))
            twice |= flags == [True, True]
        elif node.is_(ops.Where) and not flags[0]:
            if not all(flags[1:]):
                return Obstacle(node, "resets the state, and a product with 0 would not clear a NaN or an infinity")
            a, b = (ops.Where.of(node.args[0], *terms) for terms in zip(*parts[1:], strict=True))
        elif (node.is_(ops.Mul) and not all(flags)) or (node.is_(ops.Div) and not flags[1]):
            factor = node.args[flags.index(False)]
            a, b = parts[flags.index(True)]
            a, b = node.op(a, factor), b if build.fill_value(b) == 0 else node.op(b, factor)
        else:
            return Obstacle(node, "is not an element-wise linear update")
        if drifts(a, written):
            return Obstacle(node, "makes a decay so close to 1 that rounding it would shift the state")
        forms[node] = a, b
    return LinearStep(*forms.get(value, (zero, value)), twice)


def drifts(decay: Node, written: set[Node]) -> bool:
    """A constant decay is rounded the same way in each step, and the state sums those errors over 1 / (1 - decay)."""
    decay = build.unviewed(build.unexpanded(decay))[0]
    if not decay.is_constant or decay in written or not decay.is_(ops.Add, ops.Sub, ops.Mul, ops.Div):
        return False
    wide = torch.promote_types(decay.dtype, torch.float64)
    exact = evaluate(rebuild(decay, [build.constant(evaluate(arg).to(wide)) for arg in decay.args]))
    return bool(((evaluate(decay) - exact).abs() > MOST_DRIFT * (1 - exact.abs()).abs()).any())
