"""A gate and a norm over groups, in standard ops."""

from onnxscript import opset17 as op
from onnxscript import script


@script()
def gate(x, gate, weight, activation: int, gating: int, group: int, epsilon: float):
    # Not Sigmoid, whose error near 0 is no smaller than elsewhere.
    if activation == 1:
        factor = gate / (op.Exp(-gate) + 1.0)
    elif activation == 2:
        factor = op.Reciprocal(op.Exp(-gate) + 1.0)
    else:
        factor = op.Identity(gate)
    if gating == 1:
        y = x * factor
    else:
        y = op.Identity(x)
    if group > 0:
        size = op.Constant(value_int=group)
        groups = op.Reshape(y, op.Concat([-1], op.Unsqueeze(size, [0]), axis=0))
        mean_square = op.ReduceSum(groups * groups, [1]) / op.Cast(size, to=1)
        y = op.Reshape(groups * op.Reciprocal(op.Sqrt(mean_square + epsilon)), op.Shape(x), allowzero=1) * weight
    if gating == 2:
        y = y * factor
    return y
