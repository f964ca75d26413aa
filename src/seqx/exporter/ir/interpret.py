"""Computes a graph's values, a node at a time: in PyTorch, and for a fused op by its definition."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch

from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import bind
from seqx.exporter.ir.node import Node, count_uses, walk
from seqx.exporter.ir.onnx_writer import Writer, onnx_type
from seqx.exporter.ir.targets import SOURCE_NAMES
from seqx.ops import DOMAIN, attach_definitions

Observer = Callable[[Node, Sequence[Any]], None]
Sizes = Mapping[sympy.Symbol, int]

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def evaluate(root: Node, sizes: Sizes | None = None) -> torch.Tensor:
    """The value of a node that reads no input."""
    return Interpreter(sizes or {}).run([root], {})[0]


class Interpreter:
    """A `precise` one computes in float64 in place of float32. `observe` sees each node and its arguments."""

    def __init__(self, sizes: Sizes, precise: bool = False, observe: Observer = lambda node, args: None) -> None:
        self._names: dict[str, Any] = SOURCE_NAMES | {str(symbol): size for symbol, size in sizes.items()}
        self._sizes, self._precise, self._observe = dict(sizes), precise, observe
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
        return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype)) if self._precise else tensor

    def _function(self, node: Node) -> Callable[..., Any]:
        if constant := node.as_(ops.Constant):
            return lambda: self._widened(constant.tensor.cpu())
        if scan := node.as_(ops.Scan):
            return self._scan(scan)
        if (fused := node.as_(ops.Fused)) and not fused.has_source:
            return lambda *args: _by_definition(fused, args)
        names = [f"x{place}" for place in range(len(node.args))]
        source = f"lambda {', '.join(names)}: {node.op.source(node, self, names)}"  # it holds only numbers and ops
        for narrow, wide in _WIDER.items() if self._precise else ():
            source = source.replace(str(narrow), str(wide))
        return eval(source, self._names)

    def loop(self, scan: ops.Scan, args: Sequence[str]) -> str:
        raise AssertionError("a scan is run step by step, so that each of its nodes is observed")

    def define_size(self, symbol: sympy.Symbol, number: str) -> str:
        def define(value: torch.Tensor) -> torch.Tensor:
            self._names[str(symbol)] = self._sizes[symbol] = int(value)
            return value

        self._names[f"define_{symbol}"] = define
        return f"define_{symbol}({number})"

    def _scan(self, scan: ops.Scan) -> Callable[..., Any]:
        step, carried = self._plan(scan.inner), len(scan.body.carries)

        def run(*args: torch.Tensor) -> list[torch.Tensor]:
            (carries, sequences, fixed), outputs = scan.parts(args), []
            for index in range(bind(scan.count, self._sizes)):
                given = [*carries, *(sequence[index] for sequence in sequences), *fixed]
                results = step(dict(zip(scan.body.parameters, given, strict=True)))
                carries = results[:carried]
                outputs.append(results[carried:])
            return [*carries, *map(torch.stack, zip(*outputs, strict=True))]

        return run


def _by_definition(op: ops.Fused, args: Sequence[torch.Tensor]) -> Any:
    import onnxruntime

    writer, signature = Writer(17, {}), op.signature
    names = [tensor.name for tensor in signature.inputs]
    inputs = [writer.add_input(name, tuple(arg.shape), arg.dtype) for name, arg in zip(names, args, strict=True)]
    outputs = writer.many(f"{DOMAIN}.{signature.name}", inputs, len(signature.outputs), **dict(op.attributes))
    for value, tensor in zip(outputs, signature.outputs, strict=True):
        value.dtype = onnx_type(getattr(torch, tensor.dtype))
    writer.root.outputs.extend(outputs)
    attach_definitions(model := ir.Model(writer.root, ir_version=8))
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = {name: arg.contiguous().numpy() for name, arg in zip(names, args, strict=True)}
    results = list(map(torch.from_numpy, session.run(None, feeds)))
    return results if len(results) > 1 else results[0]
