"""Each operation as a line of PyTorch, which serves both TorchScript files and constant folding."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from seqx.exporter.ir import build
from seqx.exporter.ir.dims import Dim, is_static, untranslatable
from seqx.exporter.ir.node import Node, walk

_INFIX = {"Add": " + ", "Mul": " * ", "FloorDiv": " // ", "CleanDiv": " // ", "Mod": " % ", "PythonMod": " % "}
_INFIX["Pow"] = " * "  # of its base, repeated


def size_source(size: Dim) -> str:
    if is_static(size) or size.is_Atom:
        return str(size)
    kind = type(size).__name__
    terms = [size.base] * int(size.exp) if kind == "Pow" else size.args
    parts = list(map(size_source, terms))
    if kind in ("Max", "Min"):
        return f"{kind.lower()}([{', '.join(parts)}])"
    if kind not in _INFIX:
        raise untranslatable(size)
    return f"({_INFIX[kind].join(parts)})"


def _sizes(sizes: Sequence[Dim]) -> str:
    return f"[{', '.join(map(size_source, sizes))}]"


def expression(node: Node, args: Sequence[str]) -> str:
    """Source for a node with a single result, in the names of its arguments and `batch` and `time`."""
    op, attrs, x = node.op, node.attrs, args[0] if args else ""
    match op:
        case "scalar" | "size":
            finite = op == "size" or math.isfinite(attrs[0])
            value = size_source(attrs[0]) if finite else f"float('{attrs[0]}')"
            return f"torch.tensor({value}, dtype={node.dtype})"
        case "iota":
            return f"torch.arange({size_source(node.shape[0])})"
        case "cast":
            return f"{x}.to({node.dtype})"
        case "view" if not build.keeps_order(attrs[0]):
            kept = [axis for axis in attrs[0] if axis is not None]
            order = kept + [axis for axis in range(node.args[0].rank) if axis not in kept]
            permuted = f"{x}.permute({order})"
            return permuted if len(kept) == len(order) == node.rank else f"{permuted}.reshape({_sizes(node.shape)})"
        case "view" | "reshape" | "expand":
            return f"{x}.{'expand' if op == 'expand' else 'reshape'}({_sizes(node.shape)})"
        case "narrow":
            return f"{x}[{':, ' * attrs[0]}{':'.join(map(size_source, attrs[1:]))}]"
        case "concat":
            return f"torch.cat([{', '.join(args)}], {attrs[0]})"
        case "flip":
            return f"{x}.flip([{attrs[0]}])"
        case "gather":
            return f"{x}[{':, ' * attrs[0]}{args[1]}]"
        case "gather_elements":
            return f"{x}.gather({attrs[0]}, {args[1]})"
        case "layer_norm":
            return f"torch.layer_norm({x}, {_sizes(node.shape[-1:])}, {args[1]}, {args[2]}, {attrs[0]})"
        case "conv":
            strides, pads, dilations, groups = attrs
            padded = f"torch.constant_pad_nd({x}, {[side for sides in reversed(pads) for side in sides]})"
            options = f"{list(strides)}, {[0] * len(strides)}, {list(dilations)}, {groups}"
            return f"torch.conv{len(strides)}d({padded}, {args[1]}, {args[2]}, {options})"
        case "cache_write":
            rows, steps = "torch.arange(batch).unsqueeze(1)", f"{args[2]}.unsqueeze(1) + torch.arange(time)"
            return f"{x}.index_put([{rows}, {steps}], {args[1]})"
        case "silu" | "softplus":
            return f"torch.nn.functional.{op}({x})"
        case "prod":
            return x + "".join(f".prod({axis}, keepdim=True, dtype={node.dtype})" for axis in attrs[0])
        case "argmax" | "argmin":
            return f"{x}.{op}({attrs[0][0]}, keepdim=True)"
        case "sum":
            return f"{x}.sum({list(attrs[0])}, keepdim=True, dtype={node.dtype})"
        case "cumsum":
            return f"{x}.cumsum({attrs[0]}, dtype={node.dtype})"
    if op in build.REDUCTIONS:
        return f"{x}.{op}({list(attrs[0])}, keepdim=True)"
    return f"torch.{op}({', '.join([*args, *map(str, attrs)])})"


def evaluate(root: Node, sizes: Mapping[sympy.Symbol, int] | None = None) -> torch.Tensor:
    """The value of a node that reads no input."""
    names: dict[str, Any] = {"torch": torch, **{str(symbol): size for symbol, size in (sizes or {}).items()}}
    values: dict[Node, torch.Tensor] = {}
    for node in walk([root]):
        if node.op == "constant":
            values[node] = node.attrs[0].tensor.cpu()
        else:
            args = {f"x{place}": values[arg] for place, arg in enumerate(node.args)}
            values[node] = eval(expression(node, list(args)), names, args)  # the source holds only numbers and ops
    return values[root]


def is_folded(node: Node) -> bool:
    """Whether a file stores the node's value. A large broadcast is cheaper to redo."""
    return node.is_constant and (node.op != "expand" or math.prod(node.shape) <= 2**14)
