"""Operations for which ONNX Runtime's own kernel is missing or differs from PyTorch, in terms of those that agree.

Its reductions skip NaN. Its int64 Max, Min, Sign and ReduceMax misorder numbers beyond 2**31, and its integer sums,
products and powers go through float64. A form may use operations that have forms of their own.
"""

import math
from collections.abc import Callable
from functools import reduce

import torch

from seqx.errors import ExportError
from seqx.exporter.ir import build, recurrent
from seqx.exporter.ir.build import apply, cast
from seqx.exporter.ir.dims import TIME, at_most, axes_with, is_static, product
from seqx.exporter.ir.node import Node, make
from seqx.exporter.ir.rewrite import rebuild

_WIDER = {torch.float16: torch.float32} | dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16), torch.int32)
_COMPUTING = (build.ELEMENTWISE | build.REDUCTIONS | build.ALONG_AXIS | {"matmul", "conv", "layer_norm"}) - {
    *("cast", "flip", "eq", "logical_and", "logical_or", "logical_xor", "logical_not")
}
_FLOAT32_ONLY = ("erf", "asin", "acos", "atan", "conv")
_FORMS: dict[str, Callable[..., Node | None]] = {}


def exact_form(node: Node) -> Node | None:
    """An equal node to write instead, if this one needs it."""
    if node.op not in _COMPUTING:
        return None
    dtype = node.args[-1].dtype
    if dtype is torch.bool and node.op == "where":
        condition, x, y = node.args
        otherwise = apply("logical_and", apply("logical_not", condition), y)
        return apply("logical_or", apply("logical_and", condition, x), otherwise)
    if node.op in _FLOAT32_ONLY and dtype not in (torch.float32, torch.float16):
        raise ExportError(f"{node.origin} computes `{node.op}` in {dtype}, which ONNX Runtime cannot. Use float32.")
    if dtype in _WIDER:
        return _computed_in(_WIDER[dtype], node)
    return _FORMS[node.op](node, *node.args) if node.op in _FORMS else None


def precise_form(node: Node, is_cancelled: bool) -> Node | None:
    """The same for an activation that is `magnified`."""
    if node.op in ("sigmoid", "silu") and node.dtype not in _WIDER:
        x = node.args[0]
        divisor = apply("add", apply("exp", apply("neg", x)), 1)
        return apply("reciprocal", divisor) if node.op == "sigmoid" else apply("div", x, divisor)
    if node.op == "tanh" and node.dtype is torch.float32 and is_cancelled:
        return _computed_in(torch.float64, node)
    return None


def _computed_in(dtype: torch.dtype, node: Node) -> Node:
    conditions = int(node.op == "where")
    args = [*node.args[:conditions], *(cast(arg, dtype) for arg in node.args[conditions:])]
    return cast(rebuild(node, args), node.dtype)


def _form(ops: str) -> Callable[[Callable[..., Node | None]], None]:
    return lambda function: _FORMS.update(dict.fromkeys(ops.split(), function))


def _as_is(node: Node) -> Node:
    """Whatever ONNX Runtime's kernel gives."""
    return make("as_is", node.args, (node,), node.shape, node.dtype)


def _is_whole(node: Node) -> bool:
    return not node.dtype.is_floating_point


def _is_small(node: Node) -> bool:
    """Whether its integers are known to be far inside 32 bits."""
    if node.op in ("view", "reshape", "expand", "narrow", "cast") and _is_whole(node.args[0]):
        return node.args[0].dtype in _WIDER or _is_small(node.args[0])
    return node.op == "scalar" and abs(node.attrs[0]) < 2**15


def _in_float64(ops: str, formula: Callable[[Node], Node]) -> None:
    _form(ops)(lambda node, x: formula(x) if x.dtype is torch.float64 else None)


def _log1p(x: Node) -> Node:
    """For x from 0 to 1: with what the sum rounded away added back."""
    rounded = apply("add", x, 1)
    return apply("add", apply("log", rounded), apply("div", apply("sub", x, apply("sub", rounded, 1)), rounded))


def _cosh(x: Node) -> Node:
    return apply("div", apply("add", apply("exp", x), apply("exp", apply("neg", x))), 2)


_in_float64("tan", lambda x: apply("div", apply("sin", x), apply("cos", x)))
_in_float64("cosh", _cosh)
_in_float64("sinh", lambda x: apply("mul", apply("tanh", x), _cosh(x)))
_in_float64("softplus", lambda x: apply("add", apply("relu", x), _log1p(apply("exp", apply("neg", apply("abs", x))))))
_form("relu")(lambda node, x: apply("maximum", x, 0) if _is_whole(x) else None)


@_form("sign")
def _sign(node: Node, x: Node) -> Node:
    return apply("sub", cast(apply("lt", 0, x), x.dtype), cast(apply("lt", x, 0), x.dtype))


@_form("maximum minimum")
def _larger_or_smaller(node: Node, x: Node, y: Node) -> Node | None:
    if node.dtype is not torch.int64:
        return None
    return apply("where", apply("lt", x, y), *((y, x) if node.op == "maximum" else (x, y)))


def _wrong_side(rest: Node, y: Node) -> Node:
    """Whether what `fmod` left is not zero, and has the other sign than the divisor."""
    return apply("lt", apply("mul", rest, apply("sign", y)), 0)


@_form("remainder")
def _remainder(node: Node, x: Node, y: Node) -> Node | None:
    if _is_whole(node):
        return None
    rest = apply("fmod", x, y)
    return apply("where", _wrong_side(rest, y), apply("add", rest, y), rest)


@_form("floor_divide")
def _floor_divide(node: Node, x: Node, y: Node) -> Node:
    rest = apply("fmod", x, y)
    below = cast(_wrong_side(rest, y), node.dtype)
    if _is_whole(node):
        if (divisor := build.fill_value(y)) is not None and divisor != -1:
            return apply("sub", apply("div", x, y), below)
        negates = apply("eq", y, -1)  # dividing the least integer by it would kill the process
        quotient = apply("div", x, apply("where", negates, 1, y))
        return apply("where", negates, apply("neg", x), apply("sub", quotient, below))
    nearly_whole = apply("sub", apply("div", apply("sub", x, rest), y), below)
    nearest = apply("floor", nearly_whole)
    nearest = apply("add", nearest, cast(apply("lt", 0.5, apply("sub", nearly_whole, nearest)), node.dtype))
    return nearest if build.fill_value(y) else apply("where", apply("eq", y, 0), apply("div", x, y), nearest)


@_form("pow")
def _power(node: Node, x: Node, y: Node) -> Node | None:
    """By repeated squaring. A negative power is 0, unless it is of 1 or -1."""
    if not _is_whole(node):
        return None
    known = build.fill_value(y)
    result, square, bits = build.full(1, node.shape, node.dtype), x, y
    for place in range(torch.iinfo(y.dtype).bits - 1 if known is None else known.bit_length()):
        is_even = apply("eq", apply("fmod", bits, 2), 0)
        if known is not None:
            is_even = build.scalar(abs(known) >> place & 1 == 0, torch.bool)
        result = apply("mul", result, apply("where", is_even, 1, square))
        square, bits = apply("mul", square, square), apply("div", bits, 2)
    if known is not None and known >= 0:
        return result
    vanishes = apply("logical_and", apply("lt", y, 0), apply("logical_not", apply("eq", apply("abs", x), 1)))
    return apply("where", vanishes, 0, result)


def _has_nan(x: Node, reduction: Node) -> Node:
    """A sum of magnitudes is NaN only if one of them is."""
    return apply("isnan", make("sum_of_magnitudes", (x,), reduction.attrs, reduction.shape, x.dtype))


@_form("amax amin")
def _extreme(node: Node, x: Node) -> Node | None:
    def pick(values: Node, axis: int) -> Node:
        return build.gather_elements(values, build.reduce(f"arg{node.op[1:]}", values, [axis]), axis)

    if not _is_whole(x):
        return apply("where", _has_nan(x, node), math.nan, _as_is(node))
    return reduce(pick, node.attrs[0], x) if x.dtype is torch.int64 and not _is_small(x) else None


@_form("argmax argmin")
def _place_of_extreme(node: Node, x: Node) -> Node | None:
    if _is_whole(x):
        return None
    return apply("where", _has_nan(x, node), build.reduce("argmax", apply("isnan", x), node.attrs[0]), _as_is(node))


def _is_long(node: Node) -> bool:
    """Whether it adds up a whole sequence, which costs little, and in float32 would lose the later terms."""
    over_time = axes_with(node.args[0].shape, TIME)
    return node.dtype is torch.float32 and len(over_time) == 1 and over_time[0] in node.attrs[0]


@_form("sum")
def _sum(node: Node, x: Node) -> Node | None:
    def total(values: Node, axis: int) -> Node:
        size = values.shape[axis]
        return build.narrow(build.along("cumsum", build.pad(values, axis, 1, 0), axis), axis, size, size + 1)

    if _is_whole(x):
        return None if x.dtype is torch.int64 and _is_small(x) else reduce(total, node.attrs[0], x)
    return _computed_in(torch.float64, node) if _is_long(node) else None


@_form("mean")
def _mean(node: Node, x: Node) -> Node | None:
    count = product(x.shape[axis] for axis in node.attrs[0])
    if not at_most(1, count):
        return apply("div", build.reduce("sum", x, node.attrs[0]), count)
    return _computed_in(torch.float64, node) if _is_long(node) else None


@_form("prod")
def _product(node: Node, x: Node) -> Node | None:
    def multiplied(values: Node, axis: int) -> Node:
        size = values.shape[axis]
        if not is_static(size):
            running = recurrent.running(lambda a, b: apply("mul", a, b), build.pad(values, axis, 1, 0, 1), axis, 1, "")
            return build.narrow(running, axis, size, size + 1)
        if size == 1:
            return values
        even, half = build.pad(values, axis, 0, size % 2, 1), (size + 1) // 2
        return multiplied(apply("mul", *(build.narrow(even, axis, at, at + half) for at in (0, half))), axis)

    return reduce(multiplied, node.attrs[0], x) if _is_whole(x) else None


@_form("log_softmax")
def _log_softmax(node: Node, x: Node) -> Node | None:
    if x.dtype is not torch.float64:
        return None
    shifted = apply("sub", x, build.reduce("amax", x, node.attrs))
    return apply("sub", shifted, apply("log", build.reduce("sum", apply("exp", shifted), node.attrs)))
