"""The scans in standard ops.

Each runs along axis 0, since ONNX Runtime's Scan along any other axis kills the process on an empty input.
"""

from onnxscript import graph, script
from onnxscript import opset17 as op


@script()
def _step_size(dt, dt_bias, softplus: bool):
    step = dt + dt_bias
    if softplus:
        step = op.Softplus(step)
    return step


@script()
def _scan(step, A, drive, B, C, past):
    """The state's last two axes are [states, channels], so that every element-wise op runs along long rows."""

    @graph()
    def advance(h, step_t, drive_t, B_t, C_t):
        h_next = op.Exp(step_t * A) * h + B_t * drive_t
        y_t = op.MatMul(C_t, h_next)
        return h_next, y_t

    present, y = op.Scan(
        past,
        step,
        op.Unsqueeze(drive, [-2]),
        op.Unsqueeze(B, [-1]),
        op.Unsqueeze(C, [-2]),
        body=advance,
        num_scan_inputs=4,
    )
    return op.Squeeze(y, [-2]), present


@script()
def _finish(scanned, skip, x, gate, gated: bool):
    y = scanned + op.Where(skip == 0.0, 0.0, skip * x)
    if gated:
        y = y * (gate / (op.Exp(-gate) + 1.0))  # not Sigmoid, whose error near 0 would show through a norm
    return y


@script()
def selective_scan(x, dt, A, B, C, dt_bias, skip, gate, past, softplus: bool, gated: bool):
    step = op.Transpose(_step_size(dt, dt_bias, softplus), perm=[1, 0, 2])
    drive = step * op.Transpose(x, perm=[1, 0, 2])
    scanned, present = _scan(
        op.Unsqueeze(step, [2]), A, drive, op.Transpose(B, perm=[1, 0, 2]), op.Transpose(C, perm=[1, 0, 2]), past
    )
    y = _finish(op.Transpose(scanned, perm=[1, 0, 2]), skip, x, gate, gated)
    return y, present


@script()
def multi_head_scan(x, dt, A, B, C, dt_bias, skip, gate, past, softplus: bool, gated: bool):
    heads = op.Size(A)
    group = op.Range(0, heads, 1) * op.Gather(op.Shape(B), 2) / heads
    step = op.Unsqueeze(op.Transpose(_step_size(dt, dt_bias, softplus), perm=[1, 0, 2]), [3])
    scanned, present = _scan(
        op.Unsqueeze(step, [4]),
        op.Unsqueeze(A, [1, 2]),
        step * op.Transpose(x, perm=[1, 0, 2, 3]),
        op.Gather(op.Transpose(B, perm=[1, 0, 2, 3]), group, axis=2),
        op.Gather(op.Transpose(C, perm=[1, 0, 2, 3]), group, axis=2),
        past,
    )
    y = _finish(op.Transpose(scanned, perm=[1, 0, 2, 3]), op.Unsqueeze(skip, [1]), x, gate, gated)
    return y, present


@script()
def linear_recurrence(a, b, past):
    @graph()
    def advance(h_last, a_t, b_t):
        h_t = a_t * h_last + b_t
        return h_t, op.Identity(h_t)

    present, scanned = op.Scan(
        past, op.Transpose(a, perm=[1, 0, 2]), op.Transpose(b, perm=[1, 0, 2]), body=advance, num_scan_inputs=2
    )
    h = op.Transpose(scanned, perm=[1, 0, 2])
    return h, present
