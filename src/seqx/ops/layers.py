"""The causal convolution and the norm in standard ops."""

from onnxscript import opset17 as op
from onnxscript import script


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
def rms_norm(x, weight, epsilon: float):
    # ReduceMean would tie the function to one side of opset 18, where its axes became an input.
    last = op.Size(op.Shape(x)) - op.Constant(value_ints=[1])
    mean_square = op.ReduceSum(x * x, last) / op.Cast(op.Size(weight), to=1)
    y = x * op.Reciprocal(op.Sqrt(mean_square + epsilon)) * weight
    return y
