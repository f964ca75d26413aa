"""What stands just before a product by weights becomes `Gate`: a gate, with a norm over groups before or after it.

This covers a SwiGLU, attention's output gate and a gated norm for each head. Reshapes between the parts do not matter.
"""

from collections import Counter
from dataclasses import dataclass

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, axes_with, is_static, product
from seqx.exporter.ir.node import Node, coming_from, count_uses
from seqx.exporter.ir.rewrite import Graph
from seqx.ops.signatures import GATE, GATE_FIRST, GATE_LAST, RMS_NORM, SIGMOID, SILU

_ACTIVATIONS: dict[type[ops.Op], int] = {ops.Silu: SILU, ops.Sigmoid: SIGMOID}


@dataclass(frozen=True)
class _Norm:
    x: Node
    weight: Node  # for all channels
    group: int
    epsilon: float


def fuse_gates(graph: Graph) -> Graph:
    uses, found = count_uses(graph.roots), {}
    for node in graph.nodes():
        if node.is_(ops.Matmul, ops.Routed) and node.args[-1].is_constant and _has_rows(x := node.args[0]):
            with coming_from(x.origin):
                if gate := _Matcher(x, uses).gate():
                    found[x] = gate
    return graph.replacing(found.get)


def _has_rows(x: Node) -> bool:
    return x.dtype is torch.float32 and bool(axes_with(x.shape, BATCH)) and is_static(x.shape[-1]) and x.shape[-1] != 0


class _Matcher:
    def __init__(self, result: Node, uses: Counter[Node]) -> None:
        self.result, self.uses, self.channels = result, uses, int(result.shape[-1])

    def gate(self) -> Node | None:
        if norm := self._norm(self.result):
            if factors := self._factors(norm.x):
                return self._fused(*factors, GATE_FIRST, norm)
            return self._fused(norm.x, norm.x, 0, norm) if norm.group < self.channels else None
        if not (factors := self._factors(self.result)):
            return None
        for x, gate in (factors, factors[::-1]):
            if x is not gate and (norm := self._norm(x)):
                return self._fused(norm.x, gate, GATE_LAST, norm)
        return self._fused(*factors, GATE_FIRST, None)

    def _own(self, node: Node) -> Node | None:
        """What the node reshapes or is, unless something else reads that too."""
        while node is self.result or self.uses[node] == 1:
            if not node.is_(ops.Reshape) and not ((view := node.as_(ops.View)) and view.keeps_order):
                return node
            node = node.args[0]
        return None

    def _activated(self, node: Node) -> tuple[Node, int]:
        inner = self._own(node)
        return (inner.args[0], _ACTIVATIONS[type(inner.op)]) if inner and inner.is_(*_ACTIVATIONS) else (node, 0)

    def _factors(self, node: Node) -> tuple[Node, Node] | None:
        """Two of one shape. The second is the one with an activation, if either has."""
        whole = self._own(node)
        if not whole or not whole.is_(ops.Mul) or any(x.shape != whole.shape or x.is_constant for x in whole.args):
            return None
        x, gate = whole.args if self._activated(whole.args[1])[1] else whole.args[::-1]
        # `1 + erf(x)` is a part of GELU, which ONNX Runtime fuses if it is left whole.
        shifted = any(
            part.is_(ops.Add) and any(build.fill_value(term) == 1 for term in part.args) for part in (x, gate)
        )
        return None if shifted else (x, gate)

    def _norm(self, node: Node) -> _Norm | None:
        if not (whole := self._own(node)):
            return None
        if (op := whole.as_(ops.Fused)) and op.signature is RMS_NORM:
            given = op.named(whole.args)
            weight = self._for_all_channels(given["weight"], whole)
            return _Norm(given["x"], weight, int(whole.shape[-1]), given["epsilon"]) if weight else None
        for x, factor in (whole.args, whole.args[::-1]) if whole.is_(ops.Mul) else ():
            if x.shape == whole.shape and (weight := self._for_all_channels(factor, whole)) and (norm := self._norm(x)):
                return _Norm(norm.x, ops.Mul.of(norm.weight, weight), norm.group, norm.epsilon)
        return None

    def _for_all_channels(self, weight: Node, within: Node) -> Node | None:
        """A constant that is the same for each row of the result, where its last axes make up such a row."""
        if not weight.is_constant:
            return None
        weight = build.to_rank(weight, within.rank)
        first = next((axis for axis, size in enumerate(weight.shape) if size != 1), within.rank - 1)
        sizes = within.shape[first:]
        if not all(map(is_static, sizes)) or self.channels % product(sizes):
            return None
        repeated = build.broadcast(
            build.view(weight, range(first, within.rank)), (self.channels // product(sizes), *sizes)
        )
        return build.reshape(repeated, (self.channels,))

    def _fused(self, x: Node, gate: Node, gating: int, norm: _Norm | None) -> Node:
        gate, activation = self._activated(gate) if gating else (gate, 0)
        return ops.Fused.of(
            GATE,
            x=build.reshape(x, self.result.shape),
            gate=build.reshape(gate, self.result.shape),
            weight=norm.weight if norm else build.full(1, (1,), x.dtype),
            activation=activation,
            gating=gating,
            group=norm.group if norm else 0,
            epsilon=norm.epsilon if norm else 0,
        )
