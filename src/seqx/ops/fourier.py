"""The Fourier transforms in standard ops.

A `direct` one is a product with a matrix that depends on the window alone, so a runtime computes it once. Any other is
ONNX's DFT, in float64 because ONNX Runtime's loses digits in float32 as the size grows.
"""

import math

import numpy as np
from onnx.numpy_helper import from_array
from onnxscript import DOUBLE, FLOAT, script
from onnxscript import opset17 as op

_QUARTER_TURN = from_array(np.array(math.pi / 2))


@script()
def _is_real(places, size):
    """Whether the root of unity at each place is 1 or -1."""
    return op.Mod(places * 2, size) == 0


@script()
def _roots(size, bins):
    """exp(-2 pi i j k / size) as two matrices [size, bins]."""
    places = op.Range(0, size, 1)
    quarter = op.Constant(value=_QUARTER_TURN)
    angles = op.Cast(places * -4, to=DOUBLE.dtype) * quarter / op.Cast(size, to=DOUBLE.dtype)
    cosines = op.Cast(op.Sin(angles + quarter), to=FLOAT.dtype)  # ONNX Runtime 1.18 has no Cos in float64
    sines = op.Where(_is_real(places, size), 0.0, op.Cast(op.Sin(angles), to=FLOAT.dtype))
    products = op.Mod(op.Unsqueeze(places, [1]) * op.Range(0, bins, 1), size)
    return op.Gather(cosines, products), op.Gather(sines, products)


@script()
def _dft(real, imag):
    """On three axes, the default one is the same in every opset."""
    pairs = op.Concat(op.Unsqueeze(real, [-1]), op.Unsqueeze(imag, [-1]), axis=-1)
    rows = op.Reshape(pairs, op.Concat(op.Constant(value_ints=[-1]), op.Shape(pairs, start=-2), axis=0))
    spectra = op.Cast(op.DFT(op.Cast(rows, to=DOUBLE.dtype)), to=FLOAT.dtype)
    shaped = op.Reshape(spectra, op.Shape(pairs), allowzero=1)
    return op.Gather(shaped, 0, axis=-1), op.Gather(shaped, 1, axis=-1)


@script()
def real_fft(x, window, direct: bool):
    size = op.Size(window)
    bins = size / 2 + 1
    if direct:
        cosines, sines = _roots(size, bins)
        y = op.MatMul(x, op.Concat(cosines, sines, axis=1) * op.Unsqueeze(window, [1]))
    else:
        real, imag = _dft(x * window, op.ConstantOfShape(op.Shape(x)))
        kept = op.Range(0, bins, 1)
        exact = op.Where(_is_real(kept, size), 0.0, op.Gather(imag, kept, axis=-1))
        y = op.Concat(op.Gather(real, kept, axis=-1), exact, axis=-1)
    return y


@script()
def inverse_real_fft(real, imag, window, direct: bool):
    size = op.Size(window)
    bins = size / 2 + 1
    is_single = _is_real(op.Range(0, bins, 1), size)  # the other bins stand for their mirror images too
    counts = op.Where(is_single, op.Constant(value_float=1.0), op.Constant(value_float=2.0))
    if direct:
        cosines, sines = _roots(size, bins)
        matrix = op.Transpose(op.Concat(cosines * counts, sines * counts, axis=1), perm=[1, 0]) * window
        y = op.MatMul(op.Concat(real, imag, axis=-1), matrix)
    else:
        zeros = op.ConstantOfShape(op.Concat(op.Shape(real, end=-1), op.Unsqueeze(size - bins, [0]), axis=0))
        conjugate = op.Where(is_single, 0.0, imag * -2.0)
        samples, _ = _dft(op.Concat(real * counts, zeros, axis=-1), op.Concat(conjugate, zeros, axis=-1))
        y = samples * window
    return y


@script()
def complex_fft(real, imag, window, direct: bool):
    if direct:
        cosines, sines = _roots(op.Size(window), op.Size(window))
        column = op.Unsqueeze(window, [1])
        of_real = op.Concat(cosines, sines, axis=1) * column
        of_imag = op.Concat(-sines, cosines, axis=1) * column
        y = op.MatMul(real, of_real) + op.MatMul(imag, of_imag)
    else:
        y_real, y_imag = _dft(real * window, imag * window)
        y = op.Concat(y_real, y_imag, axis=-1)
    return y
