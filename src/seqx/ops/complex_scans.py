"""The scans with a complex state, in standard ops. Each runs along axis 0, as those in `recurrences` do."""

from onnxscript import graph, script
from onnxscript import opset17 as op


@script()
def _swapped(x):
    return op.Transpose(x, perm=[1, 0, 2])


@script()
def complex_recurrence(a_real, a_imag, b_real, b_imag, past_real, past_imag):
    @graph()
    def advance(real, imag, a_re, a_im, b_re, b_im):
        next_real = a_re * real - a_im * imag + b_re
        next_imag = a_re * imag + a_im * real + b_im
        return next_real, next_imag, op.Identity(next_real), op.Identity(next_imag)

    present_real, present_imag, reals, imags = op.Scan(
        past_real,
        past_imag,
        _swapped(a_real),
        _swapped(a_imag),
        _swapped(b_real),
        _swapped(b_imag),
        body=advance,
        num_scan_inputs=4,
    )
    h_real = _swapped(reals)
    h_imag = _swapped(imags)
    return h_real, h_imag, present_real, present_imag


@script()
def modal_scan(x, rate_real, rate_imag, weight_real, weight_imag, past_real, past_imag):
    @graph()
    def advance(real, imag, x_t):
        next_real = real + (rate_real * real - rate_imag * imag + x_t)
        next_imag = imag + (rate_real * imag + rate_imag * real)
        y_t = op.ReduceSum(weight_real * next_real - weight_imag * next_imag, [1], keepdims=0)
        return next_real, next_imag, y_t

    steps = op.Unsqueeze(_swapped(x), [2])
    present_real, present_imag, scanned = op.Scan(past_real, past_imag, steps, body=advance, num_scan_inputs=1)
    y = _swapped(scanned)
    return y, present_real, present_imag
