"""The table of lowerings, and the walk that applies it to nodes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Graph, Node, read_tensor
from seqx.runtime.programs.tensors import Tensor, Unsupported

UNKNOWN = t.empty((), np.dtype(object))  # a value whose shape the file does not give

Function = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Lowering:
    function: Function
    is_fused: bool
    needs: int | None  # how many of the first inputs must be known, if not all
    inputs: range  # how many it takes


LOWERINGS: dict[str, Lowering] = {}
FOLDS: dict[str, Callable[..., Any]] = {}  # from a node and its inputs' arrays, for when they are all constants


def lowers(*op_types: str, fused: bool = False, needs: int | None = None) -> Callable[[Function], Function]:
    """Register `function(builder, node, *inputs)`. An omitted input is None. `fused` is for ops of the seqx domain."""

    def register(function: Function) -> Function:
        spec = inspect.getfullargspec(function)
        inputs = range(len(spec.args) - 2 - len(spec.defaults or ()), 1 << 30 if spec.varargs else len(spec.args) - 1)
        LOWERINGS.update(dict.fromkeys(op_types, Lowering(function, fused, needs, inputs)))
        return function

    return register


def has_lowering(node: Node) -> bool:
    lowering = LOWERINGS.get(node.op_type)
    if lowering and lowering.is_fused:
        return node.is_fused
    return node.is_standard and (lowering is not None or node.op_type in FOLDS)


def lower(b: Builder, node: Node, value_of: Callable[[str], Tensor]) -> list[Tensor]:
    """The node's outputs. What its bodies capture comes after its inputs."""
    if not has_lowering(node):
        raise Unsupported(f"{node.op_type} has no lowering")
    inputs = [value_of(name) if name else None for name in node.inputs + node.captured]
    if node.op_type in FOLDS and all(x and x.is_constant and not t.symbols(x.shape) for x in inputs):
        with np.errstate(all="ignore"):
            return [t.constant(FOLDS[node.op_type](node, *(x.array for x in inputs if x)))]
    lowering = LOWERINGS.get(node.op_type)
    if lowering is None or any(x is UNKNOWN for x in inputs[: lowering.needs]) or len(inputs) not in lowering.inputs:
        raise Unsupported(f"{node.op_type} cannot take these inputs")
    results = lowering.function(b, node, *inputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    if len(results) < len(node.outputs):
        raise Unsupported(f"{node.op_type} has more outputs than its lowering")
    return results[: len(node.outputs)]


def lower_body(b: Builder, graph: Graph, given: dict[str, Tensor]) -> list[Tensor]:
    values = given | {name: t.constant(read_tensor(tensor)) for name, tensor in graph.initializers.items()}
    for node in graph.nodes:
        values.update(zip(node.outputs, lower(b, node, values.__getitem__), strict=True))
    return [values[name] for name in graph.outputs]
