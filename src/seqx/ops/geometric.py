"""Geometric attention in standard ops.

A key's weight is exp(log p - the cost of the keys before it), where a key costs -log(1 - p). Costs are always summed
away from the query: the difference of two prefix sums would lose three digits over a few thousand keys.
`distance` is a key's position less its query's.
"""

from math import inf

from onnxscript import opset17 as op
from onnxscript import script

MINUS_INFINITY = -inf


@script()
def _distance(logits, offset):
    shape = op.Shape(logits)
    position = op.Unsqueeze(op.Range(0, op.Gather(shape, 2), 1), [1]) + offset
    key = op.Range(0, op.Gather(shape, 3), 1)
    return key - position, key


@script()
def _gather_keys(values, index):
    shape = op.Shape(values)
    return op.GatherElements(values, op.Expand(op.Clip(index, 0, op.Gather(shape, 3) - 1), shape), axis=3)


@script()
def _log1p(x):
    """log(1 + x), with what the sum rounded away added back. ONNX Runtime's Softplus is five times slower."""
    rounded = x + 1.0
    return op.Log(rounded) + (x - (rounded - 1.0))


@script()
def _weights(logits, distance, key, order: int, one_sided):
    tail = _log1p(op.Exp(-op.Abs(logits)))
    cost = op.Relu(logits) + tail
    if order == 0:
        before = op.CumSum(cost, 3, exclusive=1)
    elif one_sided:
        before = op.CumSum(cost, 3, exclusive=1, reverse=1)
    else:
        on_left = distance < 0
        left = op.Where(on_left, cost, 0.0)
        right = op.Where(on_left, 0.0, cost)
        before = op.CumSum(left, 3, exclusive=1, reverse=1) + op.CumSum(right, 3, exclusive=1)
        if order == 2:
            # The other side counts up to the key's mirror image. At equal distance the right key comes first.
            mirror = key - distance - distance
            from_right = _gather_keys(op.CumSum(right, 3), mirror)
            from_left = _gather_keys(op.CumSum(left, 3, reverse=1), mirror + 1)
            before = before + op.Where(on_left, from_right, from_left)
    return op.Exp(op.Min(logits, 0.0) - tail - before)


@script()
def _total(weights):
    return op.Max(op.ReduceSum(weights, [3]), 1e-12)


@script()
def geometric_weights(logits, order: int, normalize: bool):
    distance, key = _distance(logits, op.Constant(value_int=0))
    if order == 0:
        masked = op.Identity(logits)
    else:
        masked = op.Where(distance == 0, MINUS_INFINITY, logits)
    weights = _weights(masked, distance, key, order, op.Constant(value_int=0) > 0)
    if normalize:
        weights = weights / _total(weights)
    return weights


@script()
def geometric_attention(
    q, k, v, start, offset, bias, order: int, causal: bool, normalize: bool, mask_self: bool, biased: bool, scale: float
):
    # Padding is cleared as well as masked, since it may hold NaN.
    padding = op.Range(0, op.Gather(op.Shape(k), 1), 1) < op.Unsqueeze(start, [1])
    cleared = op.Unsqueeze(padding, [2, 3])
    keys = op.Transpose(op.Where(cleared, 0.0, k), perm=[0, 2, 3, 1])
    values = op.Transpose(op.Where(cleared, 0.0, v), perm=[0, 2, 1, 3])
    logits = op.MatMul(op.Transpose(q * scale, perm=[0, 2, 1, 3]), keys)
    distance, key = _distance(logits, op.Unsqueeze(offset, [1, 2, 3]))
    if biased:
        sides = op.Transpose(bias, perm=[0, 2, 1, 3])
        logits = logits + op.Where(distance < 0, op.Slice(sides, [0], [1], [3]), 0.0)
        logits = logits + op.Where(distance > 0, op.Slice(sides, [1], [2], [3]), 0.0)
    hidden = op.Unsqueeze(padding, [1, 2])
    if causal:
        hidden = op.Or(hidden, distance >= 0)
    elif op.Or(mask_self, order > 0):
        hidden = op.Or(hidden, distance == 0)
    # Adding -inf would be faster, but would let a hidden key's NaN through.
    masked = op.Where(hidden, MINUS_INFINITY, logits)
    weights = _weights(masked, distance, key, order, op.Cast(op.Constant(value_int=causal), to=9))
    mixed = op.MatMul(weights, values)
    if normalize:
        mixed = mixed / _total(weights)
    out = op.Transpose(mixed, perm=[0, 2, 1, 3])
    return out
