"""FusedLSTM and FusedGRU in ONNX's own ops. The weights unpack in nodes of constants, computed as a runtime loads."""

from onnxscript import opset17 as op
from onnxscript import script


@script()
def _unpack(panels, order, hidden: int):
    """From [panels, depth, gates, 16] to [depth, gates x hidden], with the gates in ONNX's order."""
    wide = op.Reshape(op.Transpose(op.Gather(panels, order, axis=2), perm=[1, 2, 0, 3]), [0, 0, -1])
    return op.Reshape(op.Slice(wide, [0], op.Unsqueeze(op.Constant(value_int=hidden), [0]), [2]), [0, -1])


@script()
def _weights(input_weight, hidden_weight, bias, order, hidden: int):
    W = op.Unsqueeze(op.Transpose(_unpack(input_weight, order, hidden)), [0])
    R = op.Unsqueeze(op.Transpose(_unpack(hidden_weight, order, hidden)), [0])
    return W, R, op.Reshape(_unpack(bias, order, hidden), [1, -1])


@script()
def fused_lstm(x, input_weight, hidden_weight, bias, past, past_cell, hidden: int):
    W, R, B = _weights(input_weight, hidden_weight, bias, op.Constant(value_ints=[0, 3, 1, 2]), hidden)
    steps, last, last_cell = op.LSTM(
        x, W, R, B, None, op.Unsqueeze(past, [0]), op.Unsqueeze(past_cell, [0]), hidden_size=hidden
    )
    y = op.Squeeze(steps, [1])
    present = op.Squeeze(last, [0])
    present_cell = op.Squeeze(last_cell, [0])
    return y, present, present_cell


@script()
def fused_gru(x, input_weight, hidden_weight, bias, past, hidden: int):
    W, R, B = _weights(input_weight, hidden_weight, bias, op.Constant(value_ints=[1, 0, 2]), hidden)
    steps, last = op.GRU(x, W, R, B, None, op.Unsqueeze(past, [0]), hidden_size=hidden, linear_before_reset=1)
    y = op.Squeeze(steps, [1])
    present = op.Squeeze(last, [0])
    return y, present
