"""FusedLSTM and FusedGRU in ONNX's own ops. The weights unpack in nodes of constants, computed as a runtime loads.

Where ONNX Runtime's LSTM and GRU add a bias, they turn a NaN into a number. So the LSTM's bias becomes the weights of
one more input, which is always 1. A GRU has a bias that cannot move, so its NaNs are put back afterwards.
"""

from onnxscript import opset17 as op
from onnxscript import script

from seqx.ops.signatures import ONNX_GATES


@script()
def _unpack(panels, order, hidden: int):
    """From [panels, depth, gates, 16] to [depth, gates x hidden], with the gates in ONNX's order."""
    wide = op.Reshape(op.Transpose(op.Gather(panels, order, axis=2), perm=[1, 2, 0, 3]), [0, 0, -1])
    return op.Reshape(op.Slice(wide, [0], op.Unsqueeze(op.Constant(value_int=hidden), [0]), [2]), [0, -1])


@script()
def _by_gate(matrix):
    return op.Unsqueeze(op.Transpose(matrix), [0])


@script()
def with_ones(x):
    return op.Pad(x, [0, 0, 0, 0, 0, 1], 1.0)


@script()
def with_nans(x, past, steps, last):
    """A GRU's results, with each row NaN from its first step that holds a NaN, or two infinities that may cancel."""
    infinities = op.ReduceSum(op.Where(op.IsInf(x), 1.0, x * 0.0), [2])
    poison = (op.Sqrt(1.0 - infinities) + op.ReduceSum(past * 0.0, [1])) * 0.0
    return steps + op.CumSum(poison, 0), last + op.ReduceSum(poison, [0], keepdims=0)


@script()
def fused_lstm(x, input_weight, hidden_weight, bias, past, past_cell, hidden: int):
    order = op.Constant(value_ints=ONNX_GATES["lstm"])
    both_biases = op.ReduceSum(_unpack(bias, order, hidden), [0])
    W = _by_gate(op.Concat(_unpack(input_weight, order, hidden), both_biases, axis=0))
    R = _by_gate(_unpack(hidden_weight, order, hidden))
    steps, last, last_cell = op.LSTM(
        with_ones(x), W, R, None, None, op.Unsqueeze(past, [0]), op.Unsqueeze(past_cell, [0]), hidden_size=hidden
    )
    y = op.Squeeze(steps, [1])
    present = op.Squeeze(last, [0])
    present_cell = op.Squeeze(last_cell, [0])
    return y, present, present_cell


@script()
def fused_gru(x, input_weight, hidden_weight, bias, past, hidden: int):
    order = op.Constant(value_ints=ONNX_GATES["gru"])
    W = _by_gate(_unpack(input_weight, order, hidden))
    R = _by_gate(_unpack(hidden_weight, order, hidden))
    B = op.Reshape(_unpack(bias, order, hidden), [1, -1])
    steps, last = op.GRU(x, W, R, B, None, op.Unsqueeze(past, [0]), hidden_size=hidden, linear_before_reset=1)
    y, present = with_nans(x, past, op.Squeeze(steps, [1]), op.Squeeze(last, [0]))
    return y, present


@script()
def _decode(gain, codes, scales, side):
    """From [panels, pairs, gates, 16, 2] to [panels, depth, gates, 16]."""
    spread = op.Transpose(op.Cast(codes, to=1), perm=[0, 1, 4, 2, 3])
    levels = op.Reshape(spread, op.Concat([0, -1], op.Shape(scales, start=2), axis=0))
    return op.Slice(levels, [0], op.Shape(gain), [1]) * op.Unsqueeze(gain, [1, 2]) * op.Gather(scales, side, axis=1)


@script()
def quantized_lstm(x, input_gain, input_codes, hidden_gain, hidden_codes, scales, bias, past, past_cell, hidden: int):
    input_weight = _decode(input_gain, input_codes, scales, op.Constant(value_ints=[0]))
    hidden_weight = _decode(hidden_gain, hidden_codes, scales, op.Constant(value_ints=[1]))
    y, present, present_cell = fused_lstm(x, input_weight, hidden_weight, bias, past, past_cell, hidden)
    return y, present, present_cell


@script()
def quantized_gru(x, input_gain, input_codes, hidden_gain, hidden_codes, scales, bias, past, hidden: int):
    input_weight = _decode(input_gain, input_codes, scales, op.Constant(value_ints=[0]))
    hidden_weight = _decode(hidden_gain, hidden_codes, scales, op.Constant(value_ints=[1]))
    y, present = fused_gru(x, input_weight, hidden_weight, bias, past, hidden)
    return y, present
