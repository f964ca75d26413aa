"""A PyTorch call as opaque nodes, one for each result."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map, tree_map_only, tree_unflatten

from seqx.exporter.capture.sizes import holds
from seqx.exporter.capture.tensors import Recipe, Refusal
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Shape, common_shape, is_static
from seqx.exporter.ir.node import Node

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")
_ACROSS_DIM = ("renorm", "_weight_norm", "_weight_norm_interface")  # they mix every axis but their `dim`


def opaque_call(tracer: Tracer, func: Any, args: Any, kwargs: Any) -> Any:
    # A fraction or a truth value that comes from a size can only be passed on as it is now, which fixes that size.
    args, kwargs = tree_map_only(torch.SymFloat, float, tree_map_only(torch.SymBool, bool, (args, kwargs)))
    twins, structure = tree_flatten_with_path(func(*tree_map(tracer.real, args), **tree_map(tracer.real, kwargs)))
    if any(not torch.is_tensor(twin) or twin.layout is not torch.strided for _, twin in twins if twin is not None):
        raise Refusal(f"calls {func}, whose result is not a dense tensor")
    call = _Call(tracer, func, args, kwargs)
    shapes = _shapes(tracer, func, args, kwargs, [twin for _, twin in twins])
    results = []
    for (path, twin), shape in zip(twins, shapes, strict=True):
        if twin is not None:
            node = call.result("".join(f"[{step.idx}]" for step in path), shape, twin.dtype)  # type: ignore[attr-defined]
            is_view = func.is_view and twin.untyped_storage() is tracer.real(args[0]).untyped_storage()
            twin = tracer.wrap(
                node, twin.resolve_conj().resolve_neg(), *((args[0], _recipe(node, func)) if is_view else ())
            )
        results.append(twin)
    return tree_unflatten(results, structure)


def _recipe(node: Node, func: Any) -> Recipe:
    def view(source: Node) -> Node:
        if source.dtype is not node.args[0].dtype:
            raise Refusal(f"writes through {func}, which seqx cannot follow. Compute a new tensor instead")
        return node.op(source, *node.args[1:])

    return view


def _shapes(tracer: Tracer, func: Any, args: Any, kwargs: Any, twins: Sequence[Any]) -> list[Shape]:
    """From fake tensors, which also note what they assume of the sizes."""
    try:
        with FakeTensorMode(shape_env=tracer.sizes.env), enable_python_dispatcher():
            fakes = tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), (args, kwargs))
            results = tree_leaves(func(*fakes[0], **fakes[1]))
        shapes = [() if fake is None else tuple(map(tracer.sizes.formula, fake.shape)) for fake in results]
        if is_static(*(tracer.sizes.hint(size) for shape in shapes for size in shape)):
            return shapes
    except DynamicOutputShapeException:
        pass
    except RuntimeError:  # it has no rule for its shapes, so they are known for the example's sizes alone
        for leaf in tree_leaves((args, kwargs)):
            for size in leaf.shape if torch.is_tensor(leaf) else [leaf] * isinstance(leaf, torch.SymInt):
                int(size)
        if torch.Tag.dynamic_output_shape not in func.tags:
            return [() if twin is None else tuple(twin.shape) for twin in twins]
    raise Refusal(f"calls {func}, whose result has a size that depends on values in a way that seqx cannot follow")


class _Call:
    def __init__(self, tracer: Tracer, func: Any, args: Any, kwargs: Any) -> None:
        self._tracer, self._func, self._name = tracer, func, func.overloadpacket.__name__
        self._nodes: list[Node] = []
        self._examples: list[torch.Tensor] = []
        self._takes_sizes = False
        given = [*map(self._spelled, args)]
        given += (f"{key}={self._spelled(value)}" for key, value in kwargs.items() if key not in _PLACEMENT)
        self._expression = f"torch.ops.{func.namespace}.{self._name}({', '.join(given)})"
        parameters = func._schema.arguments
        self._named = {p.name: p.default_value for p in parameters if p.has_default_value()} | kwargs
        self._named |= {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
        if torch.Tag.pointwise in func.tags:
            self._broadcast()

    def result(self, pick: str, shape: Shape, dtype: torch.dtype) -> Node:
        examples = tuple(example.clone() for example in self._examples)
        return ops.Opaque(self._name, self._expression + pick, shape, dtype, self._kept(shape), examples)(*self._nodes)

    def _spelled(self, value: Any) -> str:
        """As TorchScript reads it. Only a plain word gets through as text."""
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._spelled, value))}]"
        if torch.is_tensor(value):
            return self._operand(self._tracer.read(value), self._tracer.real(value))
        if isinstance(value, torch.SymInt):
            size, hint = self._tracer.symbolic(value), self._tracer.real(value)
            if is_static(size) or hint < 2:
                return str(int(value))
            holds(size >= 0)  # it is passed as the length of a tensor
            self._takes_sizes = True
            return self._operand(build.iota(size), torch.arange(hint)) + ".size(0)"
        if isinstance(value, complex):
            return f"complex({self._spelled(value.real)}, {self._spelled(value.imag)})"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, torch.device):
            return "torch.device('cpu')"
        if isinstance(value, int | float | torch.dtype | torch.memory_format | None):
            return repr(value)
        if isinstance(value, str) and re.fullmatch(r"[\w .,>-]*", value, re.ASCII):
            return repr(value)
        raise Refusal(f"gives {self._func} a {type(value).__name__} that seqx cannot put in a file")

    def _operand(self, node: Node, example: torch.Tensor) -> str:
        self._nodes.append(node)
        self._examples.append(example.detach().cpu())
        return f"{{{len(self._nodes) - 1}}}"

    def _broadcast(self) -> None:
        """Those with no axis stay so, since PyTorch promotes them as it does numbers."""
        rank = max(node.rank for node in self._nodes)
        if self._takes_sizes:
            return
        shape = common_shape(*(build.to_rank(node, rank).shape for node in self._nodes))
        sizes = [self._tracer.sizes.hint(size) for size in shape]
        self._nodes = [build.broadcast(node, shape) if node.rank else node for node in self._nodes]
        self._examples = [example.expand(sizes) if example.dim() else example for example in self._examples]

    def _kept(self, shape: Shape) -> tuple[tuple[int, int], ...]:
        """Every axis of a pointwise call, and every other axis of one with a `dim`."""
        shapes = [node.shape for node in self._nodes if node.rank]
        dim = self._named.get("dim")
        dims = [] if torch.Tag.pointwise in self._func.tags else [dim] if isinstance(dim, int) else dim or None
        if dims is None or self._takes_sizes or self._name in _ACROSS_DIM or len(set(map(len, shapes))) != 1:
            return ()
        rank = len(shapes[0])
        others = [axis for axis in range(rank) if axis not in [dim % rank for dim in dims]]
        is_reduced = self._named.get("keepdim") is False and len(shape) == len(others)
        if not is_reduced and len(shape) != rank:
            return ()
        kept = tuple((place if is_reduced else axis, axis) for place, axis in enumerate(others))
        return kept if all(given[source] == shape[axis] for axis, source in kept for given in shapes) else ()
