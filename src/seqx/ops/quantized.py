"""The quantised ops in standard ops. The weights unpack in nodes of constants, which a runtime computes as it loads."""

from onnxscript import opset17 as op
from onnxscript import script

from seqx.ops.signatures import CHUNK, PANEL

# A script takes a list by its name, but not a list of names.
_CHUNK, _PANEL, _ROUND_UP = [CHUNK], [PANEL], [PANEL - 1]


@script()
def _hadamard(block: int):
    """Entry i, j is -1 to the power of the number of bits that i and j share."""
    index = op.Unsqueeze(op.Range(0, op.Constant(value_int=block), 1), [1])
    digits = op.Cast(op.Mod(op.Div(index, op.Constant(value_ints=[1, 2, 4, 8, 16, 32, 64])), 2), to=1)
    return 1.0 - 2.0 * op.Mod(op.MatMul(digits, op.Transpose(digits)), 2.0, fmod=1)


@script()
def _unpack(codes, bits: int):
    """To [depth, columns]. It has no branches, since ONNX Runtime would compute the constants of every one."""
    size = op.Constant(value_int=bits)
    spare = op.Cast(8 - size, to=2)
    chunks = op.Shape(codes, start=1, end=2)
    planes = op.Reshape(op.Transpose(codes, perm=[1, 2, 4, 0, 3]), [0, 0, -1])
    low = op.BitShift(op.BitShift(planes, spare, direction="LEFT"), spare, direction="RIGHT")
    # In two steps, as a shift by all 8 bits is not defined.
    high = op.BitShift(planes, op.Cast(4, to=2), direction="RIGHT")
    high = op.BitShift(high, op.Cast(size - 4, to=2), direction="RIGHT")
    places = op.Slice(op.Constant(value_floats=[1.0, 4.0, 16.0, 64.0]), [0], op.Shape(codes, start=2, end=3))
    joined = op.Cast(op.MatMul(op.Unsqueeze(places, [0]), op.Cast(high, to=1)), to=2)
    # The first four of these are the quads, but with three planes the fourth is `joined`.
    chosen = op.Constant(value_ints=[0, 1, 2, 3]) + op.Constant(value_ints=[0, 0, 0, 3]) * op.Mod(size / 2, 2)
    quads = op.Gather(op.Concat(low, high, joined, axis=1), chosen, axis=1)
    return op.Reshape(quads, op.Concat(chunks * _CHUNK, [-1], axis=0))


@script()
def _levels(codes, bits: int):
    middle = op.Pow(2.0, op.Cast(op.Constant(value_int=bits), to=1)) * 0.5 - 0.5
    return op.Cast(codes, to=1) - middle


@script()
def _rotate(rows, block: int):
    size = op.Unsqueeze(op.Constant(value_int=block), [0])
    return op.MatMul(op.Reshape(rows, op.Concat([-1], size, axis=0)), _hadamard(block))


@script()
def _product(rows, gain, codes, bits: int, block: int):
    padded = op.Shape(codes, start=1, end=2) * _CHUNK
    scaled = op.Pad(rows * gain, op.Concat([0, 0, 0], padded - op.Shape(gain), axis=0))
    rotated = op.Reshape(_rotate(scaled, block), op.Concat([-1], padded, axis=0))
    return op.MatMul(rotated, _levels(_unpack(codes, bits), bits))


@script()
def _part(y, leading, start, width):
    columns = op.Unsqueeze(width, [0])
    part = op.Slice(y, start, start + columns, [1])
    following = start + op.Add(columns, _ROUND_UP) / _PANEL * _PANEL
    return op.Reshape(part, op.Concat(leading, columns, axis=0), allowzero=1), following


@script()
def quantized_linear(
    x,
    gain,
    codes,
    scales,
    bias,
    residual,
    bits: int,
    block: int,
    first: int,
    second: int,
    third: int,
    normalize: bool,
    biased: bool,
    added: bool,
    epsilon: float,
):
    rows = op.Reshape(x, op.Concat([-1], op.Shape(gain), axis=0))
    if normalize:
        rows = rows / op.Sqrt(op.ReduceSum(rows * rows, [1]) / op.Cast(op.Size(gain), to=1) + epsilon)
    y = _product(rows, gain, codes, bits, block) * scales
    if biased:
        y = y + bias
    leading = op.Shape(x, end=-1)
    y1, start2 = _part(y, leading, op.Constant(value_ints=[0]), op.Constant(value_int=first))
    y2, start3 = _part(y, leading, start2, op.Constant(value_int=second))
    y3, _ = _part(y, leading, start3, op.Constant(value_int=third))
    if added:
        y1 = y1 + op.Reshape(residual, op.Shape(y1), allowzero=1)
    return y1, y2, y3


@script()
def quantized_embedding(ids, scales, gain, codes, bits: int, block: int, count: int):
    padded = op.Shape(codes, start=1, end=2) * _CHUNK
    table = op.Transpose(_unpack(codes, bits))
    chosen = op.Gather(op.Slice(table, [0], op.Unsqueeze(op.Constant(value_int=count), [0])), ids)
    rows = op.Reshape(_rotate(_levels(chosen, bits), block), op.Concat([-1], padded, axis=0))
    y = op.Slice(rows, [0], op.Shape(gain), [1]) * gain * op.Reshape(scales, [-1, 1])
    y = op.Reshape(y, op.Concat(op.Shape(ids), op.Shape(gain), axis=0), allowzero=1)
    return y


@script()
def quantized_experts(x, ids, gain, codes, scales, bits: int, block: int, columns: int):
    rows, choices = op.Reshape(x, op.Concat([-1], op.Shape(gain, start=1), axis=0)), op.Reshape(ids, [-1])
    width = op.Unsqueeze(op.Constant(value_int=columns), [0])
    y = op.ConstantOfShape(op.Concat(op.Shape(choices), width, axis=0))
    chosen, _, _, _ = op.Unique(op.Compress(choices, op.And(choices >= 0, choices < op.Shape(gain, end=1))))
    for turn in range(op.Size(chosen)):
        expert = op.Gather(chosen, turn)
        places = op.Transpose(op.NonZero(op.Equal(choices, expert)))
        own = _product(op.GatherND(rows, places), op.Gather(gain, expert), op.Gather(codes, expert), bits, block)
        y = op.ScatterND(y, places, op.Slice(own * op.Gather(scales, expert), [0], width, [1]))
    return op.Reshape(y, op.Concat(op.Shape(ids), width, axis=0), allowzero=1)
