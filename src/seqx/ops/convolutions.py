"""The convolutions with their channels last, in standard ops, which lay each window's steps side by side.

A function cannot give `Conv` a list that it builds from its attributes. The weights unpack in nodes of constants.
"""

from onnxscript import opset17 as op
from onnxscript import script


@script()
def _first(values, count: int):
    return op.Slice(values, [0], op.Unsqueeze(op.Constant(value_int=count), [0]), [-1])


@script()
def _by_tap(panels, columns: int):
    """From [panels, taps, depth, 16] to [taps, depth, columns]."""
    return _first(op.Reshape(op.Transpose(panels, perm=[1, 2, 0, 3]), [0, 0, -1]), columns)


@script()
def _windows(x, taps: int, stride: int, dilation: int):
    offsets = op.Range(0, op.Constant(value_int=taps), 1) * dilation
    ends = op.Gather(op.Shape(x), -2) - op.Gather(offsets, -1)
    return op.Gather(x, op.Unsqueeze(op.Range(0, ends, op.Constant(value_int=stride)), [1]) + offsets, axis=-2)


@script()
def depthwise_conv(x, weight, bias, taps: int, stride: int, dilation: int):
    taps_axis = op.Size(op.Shape(x)) - op.Constant(value_ints=[1])
    y = op.ReduceSum(_windows(x, taps, stride, dilation) * weight, taps_axis, keepdims=0) + bias
    return y


@script()
def _convolve(x, weights, bias, columns: int, taps: int, stride: int, dilation: int):
    matrix = op.Flatten(weights, axis=2)
    if (taps > 1) | (stride > 1):
        windows = _windows(x, taps, stride, dilation)
        shape = op.Concat(op.Shape(windows, end=-2), op.Shape(matrix, end=1), axis=0)
        product = op.MatMul(op.Reshape(windows, shape, allowzero=1), matrix)
    else:
        product = op.MatMul(x, matrix)
    return product + _first(bias, columns)


@script()
def dense_conv(x, weight, bias, columns: int, taps: int, stride: int, dilation: int):
    y = _convolve(x, _by_tap(weight, columns), bias, columns, taps, stride, dilation)
    return y


@script()
def quantized_conv(x, gain, codes, scales, bias, columns: int, taps: int, stride: int, dilation: int):
    panels = op.Reshape(op.Transpose(op.Cast(codes, to=1), perm=[0, 1, 2, 4, 3]), [0, 0, -1, 16])
    levels = _by_tap(op.Slice(panels, [0], op.Shape(gain), [2]), columns)
    weights = levels * op.Unsqueeze(gain, [1]) * _first(scales, columns)
    y = _convolve(x, weights, bias, columns, taps, stride, dilation)
    return y
