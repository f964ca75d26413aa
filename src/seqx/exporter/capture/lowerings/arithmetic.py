"""Element-wise operations, and those that make a tensor."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch

from seqx.exporter.capture.lowerings.registry import lowers
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, floor_div, is_static
from seqx.exporter.ir.node import Node

_FORMULAS = {"Add": ops.Add, "Mul": ops.Mul, "Pow": ops.Pow, "FloatPow": ops.Pow}
_FORMULAS |= {"FloatTrueDiv": ops.Div, "IntTrueDiv": ops.Div}

Kind = type[ops.Elementwise]


def number(value: Any, dtype: torch.dtype) -> Node:
    """A node for a tensor, a number or a formula."""
    if isinstance(value, Node):
        return build.cast(value, dtype)
    if is_static(value) or value.is_integer:
        return build.scalar(value, dtype)
    if value.is_number:
        return build.scalar(float(value), dtype)
    kind, parts = type(value).__name__, [number(part, dtype) for part in value.args]
    if kind == "ToFloat":
        return parts[0]
    if kind not in _FORMULAS:
        raise Refusal(f"computes {value} from a size, which seqx cannot translate. Compute it with tensors")
    return reduce(_FORMULAS[kind].of, parts)


def binary(op: Kind, x: Any, y: Any) -> Node:
    dtype = (x if isinstance(x, Node) else y).dtype
    if dtype is torch.float16 and op in (ops.Mul, ops.Div, ops.FloorDivide) and not isinstance(y, Node):
        return build.cast(binary(op, build.cast(x, torch.float32), y), dtype)  # PyTorch keeps the number's digits
    if dtype is torch.bool and op in (ops.Add, ops.Mul):
        op = ops.LogicalOr if op is ops.Add else ops.LogicalAnd
    return op.of(number(x, dtype), number(y, dtype))


def _scaled(y: Any, alpha: Any) -> Any:
    return y if alpha == 1 else binary(ops.Mul, y, alpha) if isinstance(y, Node) else y * alpha


def _rounding(op: Kind, x: Node, decimals: int = 0) -> Node:
    if not x.dtype.is_floating_point:
        return x
    if not decimals:
        return op.of(x)
    wide, scale = build.cast(x, torch.promote_types(x.dtype, torch.float32)), 10.0 ** abs(decimals)
    there, back = (ops.Mul, ops.Div) if decimals > 0 else (ops.Div, ops.Mul)
    return back.of(op.of(there.of(wide, scale)), scale)


@lowers("rsqrt", 0)
def _rsqrt(x: Node) -> Node:
    return ops.Reciprocal.of(ops.Sqrt.of(x))


def _float_test(op: Kind, x: Node) -> Node:
    return op.of(x) if x.dtype.is_floating_point else build.full(False, x.shape, torch.bool)


# A function of one or two numbers needs only its class. A lowering further down takes the place of this one.
for _op in ops.members(ops.Unary):
    lowers(_op.name, 0)(partial(_rounding, _op) if issubclass(_op, ops.Rounding) else _op.of)
for _op in (*ops.members(ops.Binary), ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor):
    lowers(_op.name, 0)(partial(binary, _op))
for _op in (ops.IsNaN, ops.IsInf):
    lowers(_op.name)(partial(_float_test, _op))
lowers("add", 0)(lambda x, y, alpha=1: binary(ops.Add, x, _scaled(y, alpha)))
lowers("sub", 0)(lambda x, y, alpha=1: binary(ops.Sub, x, _scaled(y, alpha)))
lowers("rsub", 0)(lambda x, y, alpha=1: binary(ops.Sub, y, binary(ops.Mul, x, alpha)))
lowers("logical_not")(lambda x: ops.LogicalNot.of(build.cast(x, torch.bool)))


@lowers("pow", 0)
def _power(x: Any, y: Any) -> Node:
    # PyTorch takes a root, which differs at -inf.
    if isinstance(y, float) and abs(y) == 0.5 and x.dtype is not torch.float16:
        return ops.Sqrt.of(x) if y > 0 else _rsqrt(x)
    return binary(ops.Pow, x, y)


@lowers("trunc", 0)
def _truncate(x: Node) -> Node:
    return ops.Where.of(ops.Lt.of(0, x), _rounding(ops.Floor, x), _rounding(ops.Ceil, x))


@lowers("div true_divide", 0)
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode != "trunc":
        return binary(ops.FloorDivide if rounding_mode else ops.Div, x, y)
    if (x if isinstance(x, Node) else y).dtype.is_floating_point:
        return _truncate(binary(ops.Div, x, y))
    return binary(ops.FloorDivide, binary(ops.Sub, x, binary(ops.Fmod, x, y)), y)


def _stand_in(value: Any) -> Any:
    """Something that PyTorch promotes as it does the value."""
    if isinstance(value, Node):
        return torch.empty([0] * min(value.rank, 1), dtype=value.dtype)
    return value if is_static(value) else 1 if value.is_integer else 1.0


def _compare(op: Kind, swap: bool, negate: bool, x: Node, y: Any) -> Node:
    dtype = torch.result_type(_stand_in(x), _stand_in(y))
    result = op.of(*[number(x, dtype), number(y, dtype)][:: -1 if swap else 1])
    return ops.LogicalNot.of(result) if negate else result


for _name, _op in {"eq": ops.Eq, "ne": ops.Eq, "lt": ops.Lt, "gt": ops.Lt, "le": ops.Le, "ge": ops.Le}.items():
    lowers(_name)(partial(_compare, _op, _name in ("gt", "ge"), _name == "ne"))


@lowers("softplus")
def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = ops.Mul.of(x, beta)
    smooth = ops.Div.of(ops.Softplus.of(scaled), beta)
    # From here on softplus(x) rounds to x, so the threshold changes nothing.
    is_moot = beta == 1 and threshold >= (37 if x.dtype is torch.float64 else 17)
    return smooth if is_moot else ops.Where.of(ops.Lt.of(threshold, scaled), x, smooth)


@lowers("where", 1)
def _where(condition: Node, x: Any, y: Any) -> Node:
    default = torch.float32 if isinstance(x, float) or isinstance(y, float) else torch.int64
    dtype = next((value.dtype for value in (x, y) if isinstance(value, Node)), default)
    return ops.Where.of(build.cast(condition, torch.bool), number(x, dtype), number(y, dtype))


lowers("masked_fill")(lambda x, mask, value: ops.Where.of(mask, number(value, x.dtype), x))
lowers("clone detach alias lift_fresh lift_fresh_copy to _to_copy type_as contiguous resolve_conj resolve_neg")(
    lambda x, *args, **options: x
)
lowers("convert_element_type")(lambda x, dtype: x)
lowers("copy")(lambda x, source, non_blocking=False: build.broadcast(source, x.shape))
lowers("fill")(lambda x, value: build.broadcast(number(value, x.dtype), x.shape))


def _filled(shape: Sequence[Dim], value: Any, dtype: torch.dtype | None = None, **options: Any) -> Node:
    whole = isinstance(value, int) or getattr(value, "is_integer", None) is True
    fraction = torch.float64 if is_static(value) or dtype is torch.float64 else torch.float32
    if isinstance(value, complex):
        return build.full(value, tuple(shape), torch.complex128)
    return build.broadcast(number(value, torch.int64 if whole else fraction), tuple(shape))


lowers("full")(_filled)
lowers("new_full")(lambda x, shape, value, dtype=None, **options: _filled(shape, value, dtype or x.dtype))
lowers("full_like")(lambda x, value, dtype=None, **options: _filled(x.shape, value, dtype or x.dtype))
lowers("scalar_tensor")(partial(_filled, ()))
for _name, _value in {"zeros": 0, "empty": 0, "ones": 1}.items():
    lowers(_name)(partial(_filled, value=_value))
    lowers(f"new_{_name}")(lambda x, shape, value=_value, **options: _filled(shape, value))
    lowers(f"{_name}_like")(lambda x, value=_value, **options: _filled(x.shape, value))


@lowers("arange")
def _arange(*bounds: Any, **options: Any) -> Node:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if is_static(*bounds):
        return build.constant(torch.arange(start, stop, step, dtype=options.get("dtype")))
    if any(isinstance(bound, float) and not bound.is_integer() for bound in bounds):
        return _fractional_arange(start, stop, step)
    start, stop, step = (int(value) if isinstance(value, float) else value for value in (start, stop, step))
    count = floor_div((stop - start) * (1 if step > 0 else -1) + abs(step) - 1, abs(step))
    return ops.Add.of(ops.Mul.of(build.iota(count), step), start)


def _fractional_arange(start: Any, stop: Any, step: Any) -> Node:
    """PyTorch divides in float64, which only for halves, quarters and so on gives the count that integers do."""
    unit = max(bound.as_integer_ratio()[1] for bound in (start, stop, step) if isinstance(bound, float))
    if unit > 2**16:
        raise Refusal("takes an arange whose count depends on rounding")
    whole = _arange(*(bound * unit for bound in (start, stop, step)))
    return ops.Div.of(build.cast(whole, torch.float64), unit)
