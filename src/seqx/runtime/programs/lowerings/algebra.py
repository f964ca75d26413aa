"""Products, reductions and norms."""

import math
from collections.abc import Callable

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import Node
from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.lowerings.elementwise import as_floats, negated
from seqx.runtime.programs.lowerings.registry import lowers
from seqx.runtime.programs.tensors import Tensor, Unsupported


@lowers("MatMul")
def matmul(b: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    result = b.matmul(x if x.rank > 1 else t.unsqueeze(x, 0), y if y.rank > 1 else t.unsqueeze(y, 1))
    result = result if x.rank > 1 else t.select(result, -2, 0)
    return result if y.rank > 1 else t.select(result, -1, 0)


@lowers("Gemm")
def gemm(b: Builder, node: Node, x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    if (node.attributes.get("alpha", 1), node.attributes.get("beta", 1)) != (1, 1):
        raise Unsupported("it has factors")
    x, y = (t.swap_last(z) if node.attributes.get(flag) else z for z, flag in ((x, "transA"), (y, "transB")))
    return b.matmul(x, y, bias or 0.0)


def mean(b: Builder, x: Tensor, axes: list[int]) -> Tensor:
    sizes = tuple(x.shape[axis] for axis in axes)
    ones = t.broadcast(t.constant(1, t.FLOAT), sizes)
    count = b.reshape(b.sum(ones, range(ones.rank)), ()) if t.symbols(sizes) else float(math.prod(sizes))
    return b.map(Op.DIV, b.sum(x, axes), count)


def _product(b: Builder, x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        while (size := x.shape[axis]) > 1:
            halves = (t.narrow(x, axis, start, start + size // 2) for start in (0, size // 2))
            x = b.concat([b.map(Op.MUL, *halves), t.narrow(x, axis, size - size % 2, None)], axis)
    return x


_REDUCTIONS: dict[str, Callable[[Builder, Tensor, list[int]], Tensor]] = {
    "ReduceSum": Builder.sum,
    "ReduceMax": Builder.max,
    "ReduceMean": mean,
    "ReduceProd": _product,
    "ReduceMin": lambda b, x, axes: negated(b, b.max(negated(b, x), axes)),
    "ReduceL1": lambda b, x, axes: b.sum(b.map(Op.ABS, x), axes),
    "ReduceSumSquare": lambda b, x, axes: b.sum(b.map(Op.MUL, x, x), axes),
    "ReduceL2": lambda b, x, axes: b.map(Op.SQRT, b.sum(b.map(Op.MUL, x, x), axes)),
}


@lowers(*_REDUCTIONS)
def reduce(b: Builder, node: Node, x: Tensor, given: Tensor | None = None) -> Tensor:
    if node.attributes.get("noop_with_empty_axes") or not x.size:
        raise Unsupported("it may reduce nothing")
    axes = sorted(
        {axis % x.rank for axis in (t.integers(given) if given else node.attributes.get("axes")) or range(x.rank)}
    )
    if node.op_type == "ReduceSum" and x.is_constant and x.dtype.kind == "i":
        result = t.constant(t.known(x).sum(tuple(axes), keepdims=True), x.dtype)
    elif x.dtype == t.FLOAT or (x.dtype == t.COUNT and node.op_type in ("ReduceSum", "ReduceMax", "ReduceMin")):
        result = _REDUCTIONS[node.op_type](b, as_floats(x), axes)
        result = t.retyped(result, t.count_type(x.dtype.metadata["type"])) if x.dtype.metadata else result
    else:
        raise Unsupported(f"it reduces {x.dtype}")
    for axis in [] if node.attributes.get("keepdims", 1) else axes[::-1]:
        result = t.select(result, axis, 0)
    return result


@lowers("Softmax", "LogSoftmax")
def softmax(b: Builder, node: Node, x: Tensor) -> Tensor:
    axes = [node.attributes.get("axis", -1)]
    shifted = b.map(Op.SUB, x, b.max(x, axes))
    weights = b.map(Op.EXP, shifted)
    total = b.sum(weights, axes)
    return b.map(Op.DIV, weights, total) if node.op_type == "Softmax" else b.map(Op.SUB, shifted, b.map(Op.LOG, total))


def _normalized(b: Builder, x: Tensor, axes: list[int], epsilon: float) -> Tensor:
    squares, count = b.sum(b.map(Op.MUL, x, x), axes), math.prod(x.shape[axis] for axis in axes)
    return b.map(Op.DIV, x, b.map(Op.SQRT, b.map(Op.FMA, squares, 1 / max(count, 1), epsilon)))


@lowers("LayerNormalization")
def layer_norm(b: Builder, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = list(range(node.attributes.get("axis", -1) % x.rank, x.rank))
    centred = b.map(Op.SUB, x, mean(b, x, axes))
    return b.map(Op.FMA, _normalized(b, centred, axes, node.attributes.get("epsilon", 1e-5)), weight, bias or 0.0)


@lowers("RMSNorm", fused=True)
def rms_norm(b: Builder, node: Node, x: Tensor, weight: Tensor) -> Tensor:
    return b.map(Op.MUL, _normalized(b, x, [-1], node.attributes["epsilon"]), weight)


@lowers("Gate", fused=True)
def gate(b: Builder, node: Node, x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    activation, gating, group = (node.attributes[key] for key in ("activation", "gating", "group"))
    factor = b.map((Op.SILU, Op.SIGMOID)[activation - 1], factor) if activation else factor
    x = b.map(Op.MUL, x, factor) if gating == 1 else x
    if group:
        groups = t.windows(x, -1, group, group)
        x = b.map(Op.MUL, b.reshape(_normalized(b, groups, [-1], node.attributes["epsilon"]), x.shape), weight)
    return b.map(Op.MUL, x, factor) if gating == 2 else x
