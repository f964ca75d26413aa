"""One definition for each op, with a family in each file. `base.Op` lists the rules.

An op's rules build nodes of other ops, so these files use `ops` and `build` only inside their functions.
"""

# ruff: noqa: F401
from typing import Any

from seqx.exporter.ir.ops.attention import AttendToCaches
from seqx.exporter.ir.ops.base import MissingRule, Op, Whole
from seqx.exporter.ir.ops.bfloat16 import Bfloat16
from seqx.exporter.ir.ops.binary import (
    Add,
    Binary,
    Commutative,
    Div,
    Division,
    FloorDivide,
    Fmod,
    Maximum,
    Minimum,
    Mul,
    Pow,
    Remainder,
    Sub,
)
from seqx.exporter.ir.ops.caches import CacheWrite, KeyPositions, Keys, SumOfLater
from seqx.exporter.ir.ops.capturing import AtStep, Captured, OfRow, Put, PutRow, Take
from seqx.exporter.ir.ops.checks import Checked
from seqx.exporter.ir.ops.complex_numbers import AsPairs, Complex, ComplexView, Conj, FromPairs, Imag, Real
from seqx.exporter.ir.ops.counts import AfterCounts, Count, Nonzero
from seqx.exporter.ir.ops.elementwise import (
    Cast,
    Comparison,
    Elementwise,
    Eq,
    IsInf,
    IsNaN,
    Le,
    Logical,
    LogicalAnd,
    LogicalNot,
    LogicalOr,
    LogicalXor,
    Lt,
    Predicate,
    Where,
)
from seqx.exporter.ir.ops.families import AsIs, Computing, OnAxis
from seqx.exporter.ir.ops.fourier import ComplexFft, Fourier, InverseRealFft, RealFft
from seqx.exporter.ir.ops.fused import Fused, GeometricWeights
from seqx.exporter.ir.ops.layers import LayerNorm, Matmul
from seqx.exporter.ir.ops.layout import Alias, Concat, Expand, Flip, Layout, Narrow, Reshape, View
from seqx.exporter.ir.ops.leaves import Constant, Input, Iota, Scalar, Size, Supplied, Variable
from seqx.exporter.ir.ops.lookups import Gather, GatherElements, Lookup, ScatterElements
from seqx.exporter.ir.ops.loops import Body, Group, Recurrence, Result, Scan, Several
from seqx.exporter.ir.ops.networks import Gru, Lstm, Network, RnnRelu, RnnTanh
from seqx.exporter.ir.ops.opaque import Opaque, Translation
from seqx.exporter.ir.ops.ordering import Order
from seqx.exporter.ir.ops.reductions import (
    AlongAxis,
    Amax,
    Amin,
    Argmax,
    Argmin,
    Cumsum,
    LogSoftmax,
    Mean,
    PlaceOfExtreme,
    Prod,
    Reduction,
    Softmax,
    Sum,
)
from seqx.exporter.ir.ops.resizing import Resize
from seqx.exporter.ir.ops.routed import Routed
from seqx.exporter.ir.ops.sliding import AveragePool, Conv, Convolution, ConvTranspose, MaxPool, Pool, Sliding
from seqx.exporter.ir.ops.unary import (
    Abs,
    Acos,
    Asin,
    Atan,
    Ceil,
    Cos,
    Cosh,
    Erf,
    Exp,
    Floor,
    Log,
    Neg,
    Reciprocal,
    Relu,
    Round,
    Rounding,
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Sinh,
    Softplus,
    Sqrt,
    Tan,
    Tanh,
    Unary,
)


def members(family: type[Op]) -> list[type[Any]]:
    """The ops of a family, without the classes that only group them."""
    found = (op for kind in family.__subclasses__() for op in members(kind) or [kind])
    return [op for op in dict.fromkeys(found) if not op.__name__.startswith("_")]
