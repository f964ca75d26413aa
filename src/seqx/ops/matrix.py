"""MatrixScan in standard ops. Inside it, time comes first, keys are rows or columns, and values are rows."""

from onnxscript import graph, script
from onnxscript import opset17 as op


@script()
def _by_time(x):
    return op.Transpose(x, perm=[1, 0, 2, 3])


@script()
def _for_heads(x, v):
    heads = op.Gather(op.Shape(v), 2)
    return op.Gather(_by_time(x), op.Range(0, heads, 1) * op.Gather(op.Shape(x), 2) / heads, axis=2)


@script()
def _plain(past, decay, k, written, q):
    @graph()
    def advance(S, decay_t, k_t, written_t, q_t):
        S_next = decay_t * S + k_t * written_t
        y_t = op.MatMul(q_t, S_next)
        return S_next, y_t

    present, y = op.Scan(past, decay, k, written, q, body=advance, num_scan_inputs=4)
    return present, y


@script()
def _along_k(past, decay, k, written, q, a, erase):
    @graph()
    def advance(S, decay_t, k_t, written_t, q_t, a_t, erase_t):
        S_next = decay_t * S + k_t * (written_t - erase_t * op.MatMul(a_t, S))
        y_t = op.MatMul(q_t, S_next)
        return S_next, y_t

    present, y = op.Scan(past, decay, k, written, q, a, erase, body=advance, num_scan_inputs=6)
    return present, y


@script()
def _along_b(past, decay, k, written, q, a, erase, b):
    @graph()
    def advance(S, decay_t, k_t, written_t, q_t, a_t, erase_t, b_t):
        S_next = decay_t * S + k_t * written_t - b_t * (erase_t * op.MatMul(a_t, S))
        y_t = op.MatMul(q_t, S_next)
        return S_next, y_t

    present, y = op.Scan(past, decay, k, written, q, a, erase, b, body=advance, num_scan_inputs=7)
    return present, y


@script()
def matrix_scan(
    q, k, v, decay, write, erase, a, b, past, feedback: int, per_key: bool, per_value: bool, reads_past: bool
):
    decays, keys = op.Unsqueeze(_by_time(decay), [4]), op.Unsqueeze(_for_heads(k, v), [4])
    written, queries = op.Unsqueeze(_by_time(write * v), [3]), op.Unsqueeze(_for_heads(q, v), [3])
    first = op.Slice(queries, [0], [1], [0])
    if reads_past:  # each state then meets the query of the step after it
        queries = op.Concat(op.Slice(queries, [1], [2147483647], [0]), first, axis=0)
    if feedback == 0:
        present, scanned = _plain(past, decays, keys, written, queries)
    else:
        probes, rates = op.Unsqueeze(_for_heads(a, v), [3]), op.Unsqueeze(_by_time(erase), [3])
        if feedback == 1:
            present, scanned = _along_k(past, decays, keys, written, queries, probes, rates)
        else:
            targets = op.Unsqueeze(_for_heads(b, v), [4])
            present, scanned = _along_b(past, decays, keys, written, queries, probes, rates, targets)
    if reads_past:
        scanned = op.Concat(op.MatMul(first, past), op.Slice(scanned, [0], [-1], [0]), axis=0)
    y = _by_time(op.Squeeze(scanned, [3]))
    return y, present
