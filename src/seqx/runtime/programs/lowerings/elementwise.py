"""Element-wise ops. Truth is 1 or 0, so logic is arithmetic."""

import functools
import math
from collections.abc import Callable

import numpy as np

from seqx.runtime.programs import tensors as t
from seqx.runtime.programs.builder import Builder, Operand
from seqx.runtime.programs.graph import DTYPES, Node
from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.lowerings.registry import lowers
from seqx.runtime.programs.tensors import BOOL, COUNT, FLOAT, Tensor, Unsupported

# Float32 values that a file has widened, for a tanh whose last digit matters. The kernel's own tanh keeps that digit.
_WIDENED, _WIDE_TANH = np.dtype([("widened", FLOAT)]), np.dtype([("tanh", FLOAT)])
# To sort, a file widens x and takes Where(IsNaN(x), inf, Min(x, 1e300)). A program just holds x.
_CAPPED, SORT_KEY = np.dtype([("capped", FLOAT)]), np.dtype([("key", FLOAT)])
_LARGEST = float(np.finfo(FLOAT).max)
_MOST_FACTORS = 8  # of a power that is written as products


def _direct(op: Op, dtype: np.dtype = FLOAT) -> Callable[..., Tensor]:
    return lambda b, node, *inputs: b.map(op, *inputs, dtype=dtype)


def _chained(op: Op) -> Callable[..., Tensor]:
    return lambda b, node, *inputs: functools.reduce(functools.partial(b.map, op), inputs)


for _name in "Add Sub Mul Div Abs Sqrt Exp Log Sigmoid Softplus Erf Floor Round Sin Cos Atan PRelu".split():  # noqa: SIM905
    lowers(_name)(_direct(Op[_name.upper()]))
lowers("And")(_direct(Op.MUL, BOOL))
lowers("Or")(_direct(Op.MAX, BOOL))
for _name, _op in {"Max": Op.MAX, "Sum": Op.ADD}.items():
    lowers(_name)(_chained(_op))


def as_floats(x: Tensor) -> Tensor:
    return t.retyped(x, FLOAT) if x.dtype == COUNT else x


def negated(b: Builder, x: Tensor) -> Tensor:
    return b.map(Op.MUL, x, -1.0)


def _not(b: Builder, x: Tensor) -> Tensor:
    return b.map(Op.SUB, 1.0, x, dtype=BOOL)


def _half_exp(b: Builder, x: Tensor) -> Tensor:
    """Which is finite for as long as cosh is."""
    root = b.map(Op.EXP, b.map(Op.MUL, b.map(Op.ABS, x), 0.5))
    return b.map(Op.MUL, b.map(Op.MUL, root, 0.5), root)


def _cosh(b: Builder, x: Tensor) -> Tensor:
    half = _half_exp(b, x)
    return b.map(Op.ADD, half, b.map(Op.DIV, 0.25, half))


def _asin(b: Builder, x: Tensor) -> Tensor:
    square = b.map(Op.MUL, b.map(Op.SUB, 1.0, x), b.map(Op.ADD, 1.0, x))
    return b.map(Op.ATAN, b.map(Op.DIV, x, b.map(Op.SQRT, square)))


def _acos(b: Builder, x: Tensor) -> Tensor:
    ratio = b.map(Op.DIV, b.map(Op.SUB, 1.0, x), b.map(Op.ADD, 1.0, x))
    return b.map(Op.MUL, b.map(Op.ATAN, b.map(Op.SQRT, ratio)), 2.0)


lowers("Neg")(lambda b, node, x: negated(b, x))
lowers("Reciprocal")(lambda b, node, x: b.map(Op.DIV, 1.0, x))
lowers("Relu")(lambda b, node, x: b.map(Op.MAX, x, 0.0))
lowers("LeakyRelu")(lambda b, node, x: b.map(Op.PRELU, x, node.attributes.get("alpha", 0.01)))
lowers("Ceil")(lambda b, node, x: negated(b, b.map(Op.FLOOR, negated(b, x))))
lowers("Tan")(lambda b, node, x: b.map(Op.DIV, b.map(Op.SIN, x), b.map(Op.COS, x)))
lowers("Cosh")(lambda b, node, x: _cosh(b, x))
lowers("Sinh")(lambda b, node, x: b.map(Op.MUL, b.map(Op.TANH, x), _cosh(b, x)))
lowers("Asin")(lambda b, node, x: _asin(b, x))
lowers("Acos")(lambda b, node, x: _acos(b, x))
lowers("Not")(lambda b, node, x: _not(b, x))
lowers("Xor")(lambda b, node, x, y: _not(b, b.map(Op.EQUAL, x, y)))
lowers("IsNaN")(lambda b, node, x: _not(b, b.map(Op.EQUAL, x, x)))


@lowers("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual")
def compare(b: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if COUNT in (x.dtype, y.dtype):
        x, y = (as_floats(z) if z.dtype == COUNT else t.constant(t.known(z), FLOAT) for z in (x, y))
    op = Op.EQUAL if node.op_type == "Equal" else Op.LESS_OR_EQUAL if node.op_type.endswith("Equal") else Op.LESS
    return b.map(op, *((y, x) if node.op_type.startswith("Greater") else (x, y)), dtype=BOOL)


@lowers("Min")
def minimum(b: Builder, node: Node, x: Tensor, *others: Tensor) -> Tensor:
    if x.dtype == _WIDENED and [y.size for y in others] == [1] and _LARGEST < t.known(others[0]).item() < math.inf:
        return t.retyped(x, _CAPPED)
    return _chained(Op.MIN)(b, node, x, *others)


def _replaces_nans(where: Node) -> bool:
    """Whether its condition tests the very value that has been widened and capped."""
    makers = {name: node for node in where.graph.nodes for name in node.outputs}
    test, cast = makers[where.inputs[0]], makers[makers[where.inputs[2]].inputs[0]]
    return (test.op_type, cast.op_type, test.inputs) == ("IsNaN", "Cast", cast.inputs)


@lowers("Where")
def where(b: Builder, node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    choices = [] if condition.array is None else np.unique(condition.array).tolist()
    if len(choices) == 1 and x.dtype == y.dtype == FLOAT:
        return t.broadcast(x if choices[0] else y, t.common_shape(condition.shape, x.shape, y.shape))
    if y.dtype == _CAPPED and x.size == 1 and t.known(x).item() == math.inf and _replaces_nans(node):
        return t.retyped(y, SORT_KEY)
    return b.map(Op.WHERE, condition, as_floats(t.counted(x)), as_floats(t.counted(y)), dtype=t.shared_type([x, y]))


@lowers("Elu", fused=True)
def elu(b: Builder, node: Node, x: Tensor) -> Tensor:
    half = b.map(Op.TANH, b.map(Op.MUL, x, 0.5))
    below = b.map(Op.DIV, b.map(Op.MUL, half, 2 * node.attributes["alpha"]), b.map(Op.SUB, 1.0, half))
    return b.map(Op.WHERE, b.map(Op.LESS, 0.0, x), x, below)


@lowers("Mod")
def fmod(b: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    """On floats, ONNX has no other kind."""
    return b.map(Op.FMOD, x, y)


@lowers("IsInf")
def is_inf(b: Builder, node: Node, x: Tensor) -> Tensor:
    if node.attributes.get("detect_negative", 1) and node.attributes.get("detect_positive", 1):
        return b.map(Op.EQUAL, b.map(Op.ABS, x), math.inf, dtype=BOOL)
    raise Unsupported("it looks for one sign")


@lowers("Clip")
def clip(b: Builder, node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else b.map(Op.MAX, x, low)
    return x if high is None else b.map(Op.MIN, x, high)


@lowers("Tanh")
def tanh(b: Builder, node: Node, x: Tensor) -> Tensor:
    return b.map(Op.TANH, t.retyped(x, FLOAT), dtype=_WIDE_TANH) if x.dtype == _WIDENED else b.map(Op.TANH, x)


@lowers("Cast")
def cast(b: Builder, node: Node, x: Tensor) -> Tensor:
    """An input of any other type has been cast to float on its way in."""
    dtype = DTYPES.get(node.attributes["to"], np.dtype(object))
    if dtype == x.dtype or (dtype == FLOAT and not x.is_constant and x.dtype not in (_CAPPED, SORT_KEY)):
        return t.retyped(x, dtype)
    if x.dtype in (BOOL, COUNT) and dtype in (np.int32, np.int64):
        return t.retyped(x, t.count_type(dtype, 1 if x.dtype == BOOL else t.largest_count(x)))
    if dtype == BOOL and (x.dtype.kind in "iu" or x.dtype in (FLOAT, COUNT)):
        return _not(b, b.map(Op.EQUAL, t.retyped(x, FLOAT), 0.0))
    if dtype == np.float64 and x.dtype == FLOAT:
        return t.retyped(x, _WIDENED)
    raise Unsupported(f"it casts to {dtype}")


@lowers("Pow")
def power(b: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    exponent = float(t.known(y).flat[0]) if y.is_constant and y.size == 1 and y.rank <= x.rank else math.nan
    if exponent.is_integer() and 0 < abs(exponent) <= _MOST_FACTORS:
        x = x if exponent > 0 else b.map(Op.DIV, 1.0, x)
        return functools.reduce(functools.partial(b.map, Op.MUL), [x] * int(abs(exponent)))
    if abs(exponent) == 0.5:
        return b.map(Op.SQRT, x) if exponent > 0 else b.map(Op.DIV, 1.0, b.map(Op.SQRT, x))
    return _any_power(b, x, y)


def _any_power(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    def where(condition: Tensor, chosen: Operand, other: Operand) -> Tensor:
        return b.map(Op.WHERE, condition, chosen, other)

    def is_whole(number: Tensor) -> Tensor:
        return b.map(Op.EQUAL, b.map(Op.FLOOR, number), number)

    size = b.map(Op.ABS, x)
    is_one = b.map(Op.MAX, b.map(Op.EQUAL, size, 1.0), b.map(Op.EQUAL, y, 0.0))
    result = where(is_one, 1.0, b.map(Op.EXP, b.map(Op.MUL, b.map(Op.LOG, size), y)))
    of_fraction = where(b.map(Op.EQUAL, size, math.inf), 1.0, math.nan)
    sign = where(is_whole(y), where(is_whole(b.map(Op.MUL, y, 0.5)), 1.0, -1.0), of_fraction)
    return b.map(Op.MUL, result, where(b.map(Op.LESS, x, 0.0), sign, 1.0))
