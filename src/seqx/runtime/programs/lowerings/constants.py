"""What is computed as a program is compiled: constants, and the arithmetic on shapes once those are fixed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder
from seqx.runtime.programs.graph import DTYPES, Node, read_tensor
from seqx.runtime.programs.lowerings.registry import FOLDS, lowers
from seqx.runtime.programs.tensors import Tensor, Unsupported

_MOST_MADE = 1 << 20  # elements of a constant that no file holds


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise Unsupported("it divides by zero")
    return (a - np.fmod(a, b)) // b


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def fold(node: Node, *arrays: np.ndarray) -> Any:
        if math.prod(np.broadcast_shapes(*(x.shape for x in arrays))) > max(_MOST_MADE, *(x.size for x in arrays)):
            raise Unsupported("its result is too large")
        return function(*arrays)

    return fold


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Abs": np.abs},
    **{"Max": lambda *xs: functools.reduce(np.maximum, xs), "Min": lambda *xs: functools.reduce(np.minimum, xs)},
    **{"Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"Equal": np.equal, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not},
    "Where": np.where,
}
FOLDS.update({name: _elementwise(function) for name, function in _ELEMENTWISE.items()})
FOLDS["Mod"] = lambda node, a, b: (np.fmod if node.attributes.get("fmod") else np.mod)(a, b)


def _cast(node: Node, x: np.ndarray) -> np.ndarray:
    if node.attributes["to"] not in DTYPES:
        raise Unsupported("it casts to a rare type")
    return x.astype(DTYPES[node.attributes["to"]])


def _range(node: Node, start: np.ndarray, stop: np.ndarray, step: np.ndarray) -> np.ndarray:
    if start.dtype.kind == "f" or not step or len(range(start.item(), stop.item(), step.item())) > _MOST_MADE:
        raise Unsupported("it is too long, or not of integers")
    return np.arange(start.item(), stop.item(), step.item(), dtype=start.dtype)


def _constant(node: Node) -> np.ndarray:
    ((kind, value),) = node.attributes.items()
    if kind == "value":
        return read_tensor(value)
    if not kind.startswith(("value_int", "value_float")):
        raise Unsupported("it is not of numbers")
    return np.array(value, np.int64 if kind.startswith("value_int") else np.float32)


FOLDS.update(Cast=_cast, Range=_range, Constant=_constant)


@lowers("Shape")
def shape(b: Builder, node: Node, x: Tensor) -> Tensor:
    sizes = x.shape[node.attributes.get("start", 0) : node.attributes.get("end")]
    return t.constant([size + 0 for size in sizes], np.int64)


@lowers("Size")
def size(b: Builder, node: Node, x: Tensor) -> Tensor:
    return t.constant(math.prod(x.shape), np.int64)


@lowers("ConstantOfShape", needs=0)
def constant_of_shape(b: Builder, node: Node, sizes: Tensor) -> Tensor:
    value = read_tensor(node.attributes["value"]) if "value" in node.attributes else np.float32(0)
    return t.broadcast(
        t.constant(value.reshape(())), tuple(t.integers(sizes)) if sizes.is_constant else node.declared_shape()
    )
