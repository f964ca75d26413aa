"""Softmax attention in standard ops. Heads are laid out as [batch, heads, time, channels].

ONNX Runtime cannot fold a branch within a branch if the outer one goes on to use its result.
"""

from math import inf

from onnxscript import opset17 as op
from onnxscript import script

MINUS_INFINITY = -inf


@script()
def _reshape(x, first, second, third, fourth):
    return op.Reshape(x, op.Concat(first, second, third, fourth, axis=0), allowzero=1)


@script()
def _by_head(x, heads: int, channels: int):
    last = op.Concat(op.Unsqueeze(heads, [0]), op.Unsqueeze(channels, [0]), axis=0)
    return op.Reshape(x, op.Concat(op.Constant(value_ints=[0, 0]), last, axis=0))


@script()
def _turn(x, partners, cos, sin):
    return x * op.Unsqueeze(cos, [2]) + partners * op.Unsqueeze(sin, [2])


@script()
def _prepare(x, gain, cos, sin, depth: int, normalize: bool, turned: int, interleaved: bool, epsilon: float):
    if normalize:
        x = x * op.Reciprocal(op.Sqrt(op.ReduceSum(x * x, [3]) / op.Cast(depth, to=1) + epsilon)) * gain
    if op.Or(op.Equal(turned, 0), op.Equal(turned, depth)):
        front = op.Identity(x)
    else:
        front = op.Slice(x, [0], op.Unsqueeze(turned, [0]), [3])
    if op.Equal(turned, 0):
        mixed = op.Identity(front)
    elif interleaved:
        channel = op.Range(0, turned, 1)
        mixed = _turn(front, op.Gather(front, channel + 1 - 2 * op.Mod(channel, 2), axis=3), cos, sin)
    else:
        first, second = op.Split(front, op.Expand(op.Div(turned, 2), [2]), axis=3)
        mixed = _turn(front, op.Concat(second, first, axis=3), cos, sin)
    if op.Or(op.Equal(turned, 0), op.Equal(turned, depth)):
        whole = op.Identity(mixed)
    else:
        whole = op.Concat(mixed, op.Slice(x, op.Unsqueeze(turned, [0]), op.Unsqueeze(depth, [0]), [3]), axis=3)
    return whole


@script()
def _places(slots, groups: int):
    """[batch, time, groups, 3], as ScatterND takes them."""
    row = op.Unsqueeze(op.Range(0, op.Gather(op.Shape(slots), 0), 1), [1, 2, 3])
    group = op.Unsqueeze(op.Range(0, groups, 1), [1])
    slot = op.Unsqueeze(slots, [2, 3])
    rest = row * op.Constant(value_ints=[1, 0, 0]) + group * op.Constant(value_ints=[0, 1, 0])
    return rest + slot * op.Constant(value_ints=[0, 0, 1])


@script()
def softmax_attention(
    q,
    k,
    v,
    gains,
    cos,
    sin,
    bias,
    sinks,
    positions,
    past_keys,
    past_values,
    heads: int,
    groups: int,
    depth: int,
    width: int,
    normalize: bool,
    turned: int,
    interleaved: bool,
    causal: bool,
    window: int,
    cached: bool,
    cache_type: int,
    capped: bool,
    biased: int,
    sunk: bool,
    guarded: bool,
    epsilon: float,
    scale: float,
    cap: float,
    fill: float,
):
    queries = _prepare(
        _by_head(q, heads, depth), op.Gather(gains, 0), cos, sin, depth, normalize, turned, interleaved, epsilon
    )
    new_keys = _prepare(
        _by_head(k, groups, depth), op.Gather(gains, 1), cos, sin, depth, normalize, turned, interleaved, epsilon
    )
    new_values = _by_head(v, groups, width)
    if cached:  # all layers have the same positions, so ONNX Runtime computes what follows from them once
        own, length = op.Identity(positions), op.Shape(past_keys, start=2, end=3)
        rows, count = op.Split(op.Shape(positions), [1, 1])
    else:
        rows, count = op.Split(op.Shape(q, end=2), [1, 1])
        own, length = op.Unsqueeze(op.Range(0, op.Squeeze(count), 1), [0]), op.Shape(k, start=1, end=2)
    slot, now = op.Range(0, op.Squeeze(length), 1), op.Unsqueeze(own, [1, 3])
    if op.Greater(window, 0):
        # A ring that is too small gets a slot that it lacks, so that the write fails.
        needed = op.Min(op.Slice(own, [0], [1], [1]), op.Sub(window, 1)) + count
        slots = op.Where(needed <= length, op.Mod(own, length), length)
        last = op.Slice(now, [-1], count, [2])
        step = last - op.Mod(last - slot, length)
        shown = op.And(op.Max(now - op.Sub(window, 1), 0) <= step, step <= now)
    else:
        slots, shown = op.Identity(own), slot <= now
    if cached:
        places = _places(slots, groups)
        present_keys = op.ScatterND(past_keys, places, op.Cast(new_keys, to=cache_type))
        present_values = op.ScatterND(past_values, places, op.Cast(new_values, to=cache_type))
    else:
        present_keys, present_values = op.Identity(past_keys), op.Identity(past_values)
    if cached:
        keys, values = op.Cast(present_keys, to=1), op.Cast(present_values, to=1)
    else:
        keys, values = op.Transpose(new_keys, perm=[0, 2, 1, 3]), op.Transpose(new_values, perm=[0, 2, 1, 3])

    # The heads of a group become more rows of one product.
    all_heads, all_groups = op.Unsqueeze(heads, [0]), op.Unsqueeze(groups, [0])
    readers = count * (all_heads / all_groups)
    queries = op.Transpose(queries * scale, perm=[0, 2, 1, 3])
    queries = _reshape(queries, rows, all_groups, readers, op.Unsqueeze(depth, [0]))
    scores = _reshape(op.MatMul(queries, op.Transpose(keys, perm=[0, 1, 3, 2])), rows, all_heads, count, length)
    if capped:
        scores = op.Tanh(scores) * cap
    if op.Equal(biased, 1):
        scores = scores + bias
    elif op.Equal(biased, 2):
        scores = op.Where(bias == fill, fill, scores + bias)
    if causal:
        scores = op.Where(shown, scores, MINUS_INFINITY)

    peak = op.ReduceMax(scores, axes=[3])
    if sunk:
        sink = op.Unsqueeze(sinks, [1, 2])
        top = op.Max(peak, sink)
        powers = op.Exp(scores - top)
        weights = powers / (op.ReduceSum(powers, [3]) + op.Exp(sink - top))
    else:
        weights = op.Softmax(scores, axis=3)
    mixed = op.MatMul(_reshape(weights, rows, all_groups, readers, length), values)
    mixed = _reshape(mixed, rows, all_heads, count, op.Unsqueeze(width, [0]))
    if guarded:
        # The sum sees a NaN that the maximum can miss.
        mixed = op.Where(op.Max(peak, op.ReduceSum(scores, [3])) == MINUS_INFINITY, 0.0, mixed)
    out = op.Reshape(
        op.Transpose(mixed, perm=[0, 2, 1, 3]),
        op.Concat(op.Constant(value_ints=[0, 0]), all_heads * op.Unsqueeze(width, [0]), axis=0),
    )
    peaks = op.Transpose(op.Squeeze(peak, [3]), perm=[0, 2, 1])
    return out, peaks, present_keys, present_values
