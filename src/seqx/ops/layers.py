"""The causal convolution, the norm and the ELU in standard ops."""

from onnxscript import opset17 as op
from onnxscript import script
from onnxscript.values import Opset

from seqx.ops.signatures import DOMAIN, VERSION

fused = Opset(DOMAIN, VERSION)


@script()
def causal_conv(x, weight, bias, past, silu: bool):
    # Conv would need the channel count as an attribute, which a function cannot take from a shape.
    padded = op.Concat(past, x, axis=1)
    steps = op.Range(0, op.Gather(op.Shape(x), 1), 1)
    taps = op.Range(0, op.Gather(op.Shape(weight), 0), 1)
    windows = op.Gather(padded, op.Unsqueeze(steps, [1]) + taps, axis=1)
    y = op.ReduceSum(windows * weight, [2], keepdims=0) + bias
    if silu:
        y = y / (op.Exp(-y) + 1.0)  # not Sigmoid, whose error near 0 is no smaller than elsewhere
    present = op.Slice(padded, op.Shape(x, start=1, end=2), op.Shape(padded, start=1, end=2), [1])
    return y, present


@script()
def _part(y, start, heads: int, width: int):
    sizes = op.Concat(
        op.Unsqueeze(op.Constant(value_int=heads), [0]), op.Unsqueeze(op.Constant(value_int=width), [0]), axis=0
    )
    end = start + op.ReduceProd(sizes)
    part = op.Reshape(op.Slice(y, start, end, [2]), op.Concat(op.Shape(y, end=2), sizes, axis=0), allowzero=1)
    return part, end


@script()
def split_conv(
    x, weight, bias, past, silu: bool, heads1: int, width1: int, heads2: int, width2: int, heads3: int, width3: int
):
    y, present = fused.CausalConv(x, weight, bias, past, silu=silu)
    y1, second = _part(y, op.Constant(value_ints=[0]), heads1, width1)
    y2, third = _part(y, second, heads2, width2)
    y3, _ = _part(y, third, heads3, width3)
    return y1, y2, y3, present


@script()
def rms_norm(x, weight, epsilon: float):
    # ReduceMean would tie the function to one side of opset 18, where its axes became an input.
    last = op.Size(op.Shape(x)) - op.Constant(value_ints=[1])
    mean_square = op.ReduceSum(x * x, last) / op.Cast(op.Size(weight), to=1)
    y = x * op.Reciprocal(op.Sqrt(mean_square + epsilon)) * weight
    return y


@script()
def elu(x, alpha: float):
    half = op.Tanh(x * 0.5)  # ONNX's Elu takes exp(x) - 1, which cancels near 0
    y = op.Where(x > 0.0, x, (half + half) / (1.0 - half) * alpha)
    return y
