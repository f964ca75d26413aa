"""Computes a graph's values in PyTorch, a node at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from seqx.exporter.ir import recurrent
from seqx.exporter.ir.dims import bind
from seqx.exporter.ir.node import Node, count_uses, walk
from seqx.exporter.ir.torch_source import expression
from seqx.models.geometric import attend, weigh

Observer = Callable[[Node, Sequence[Any]], None]


class Interpreter:
    """A `precise` one computes in float64 in place of float32. `observe` sees each node and its arguments."""

    def __init__(
        self, sizes: Mapping[sympy.Symbol, int], precise: bool = False, observe: Observer = lambda node, args: None
    ) -> None:
        self._names = {"torch": torch, **{str(symbol): size for symbol, size in sizes.items()}}
        self._sizes, self._precise, self._observe = sizes, precise, observe
        self._functions: dict[Node, Callable[..., Any]] = {}

    def run(self, roots: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
        return self._plan(roots)({node: self._widened(value) for node, value in given.items()})

    def _plan(self, roots: Sequence[Node]) -> Callable[[dict[Node, Any]], list[Any]]:
        nodes, all_uses = walk(roots), count_uses(roots)

        def run(values: dict[Node, Any]) -> list[Any]:
            uses = dict(all_uses)
            for node in nodes:
                if node not in values:
                    args = [values[arg] for arg in node.args]
                    self._observe(node, args)
                    if node not in self._functions:
                        self._functions[node] = self._function(node)
                    values[node] = self._functions[node](*args)
                    for arg in set(node.args):
                        uses[arg] -= 1
                        if not uses[arg]:
                            del values[arg]
            return [values[root] for root in roots]

        return run

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.double() if self._precise and tensor.dtype is torch.float32 else tensor

    def _function(self, node: Node) -> Callable[..., Any]:
        if node.op == "constant":
            return lambda: self._widened(node.attrs[0].tensor.cpu())
        if node.op == "result":
            return lambda results: results[node.attrs[0]]
        if node.op == "scan":
            return self._scan(node)
        if node.op == "rnn":
            return lambda x, *args: _network(node.attrs[0], x, args[:4], args[4:])
        if node.op == "weights":
            return lambda logits: weigh(logits, *node.attrs)
        if recurrent.is_fused(node, "GeometricAttention"):
            return lambda *args: attend(*args, **dict(node.attrs[1]))
        names = [f"x{place}" for place in range(len(node.args))]
        source = f"lambda {', '.join(names)}: {expression(node, names)}"  # it holds only numbers and ops
        return eval(source.replace("torch.float32", "torch.float64") if self._precise else source, self._names)

    def _scan(self, node: Node) -> Callable[..., Any]:
        body, count = node.attrs
        step, carried, passed = self._plan(body.results), len(body.carries), len(body.carries) + len(body.items)
        steps = bind(count, self._sizes)

        def scan(*args: torch.Tensor) -> list[torch.Tensor]:
            carries, outputs = list(args[:carried]), []
            for index in range(steps):
                items = [sequence[index] for sequence in args[carried:passed]]
                results = step(dict(zip(body.parameters, [*carries, *items, *args[passed:]], strict=True)))
                carries = results[:carried]
                outputs.append(results[carried:])
            return [*carries, *map(torch.stack, zip(*outputs, strict=True))]

        return scan


def _network(kind: str, x: torch.Tensor, weights: Sequence[Any], states: Sequence[Any]) -> list[torch.Tensor]:
    layered = [state.unsqueeze(0) for state in states]
    options = (True, 1, 0.0, False, False, False)
    output, *finals = getattr(torch, kind)(x, layered if kind == "lstm" else layered[0], list(weights), *options)
    return [output, *(final[0] for final in finals)]
