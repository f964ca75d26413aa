"""The fused ops in float64, step by step and key by key. Nothing here shares code with the product."""

import numpy as np


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def selective_scan(x, dt, A, B, C, dt_bias, skip, gate, past, softplus, gated):
    step = np.logaddexp(0, dt + dt_bias) if softplus else dt + dt_bias
    y, h = skip * x, past
    for t in range(x.shape[1]):
        h = np.exp(step[:, t, None] * A) * h + (step[:, t] * x[:, t])[:, None] * B[:, t, :, None]
        y[:, t] += (h * C[:, t, :, None]).sum(1)
    return y * (gate * sigmoid(gate)) if gated else y, h


def multi_head_scan(x, dt, A, B, C, dt_bias, skip, gate, past, softplus, gated):
    y, present = np.empty_like(x), np.empty_like(past)
    for head in range(len(A)):
        group = head // (len(A) // B.shape[2])
        y[:, :, head], present[:, head] = selective_scan(
            *(x[:, :, head], dt[:, :, head, None], A[head], B[:, :, group], C[:, :, group]),
            *(dt_bias[head], skip[head], gate[:, :, head], past[:, head], softplus, gated),
        )
    return y, present


def matrix_scan(q, k, v, decay, write, erase, a, b, past, feedback, per_key, per_value, reads_past):
    q, k, a, b = (np.repeat(x, v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k, a, b))
    y, state = np.empty_like(v), past
    for t in range(v.shape[1]):
        written, erased = write[:, t] * v[:, t], erase[:, t] * (a[:, t] * state).sum(2)
        added = k[:, t] * (written - erased if feedback == 1 else written)[:, :, None]
        if feedback == 2:
            added -= b[:, t] * erased[:, :, None]
        before, state = state, decay[:, t, :, :, None] * state + added
        y[:, t] = (q[:, t] * (before if reads_past else state)).sum(2)
    return y, state


def linear_recurrence(a, b, past):
    h = np.empty_like(a)
    for t in range(a.shape[1]):
        past = h[:, t] = a[:, t] * past + b[:, t]
    return h, past


def complex_recurrence(a_real, a_imag, b_real, b_imag, past_real, past_imag):
    h = np.empty((2, *b_real.shape))
    for t in range(b_real.shape[1]):
        real = a_real[:, t] * past_real - a_imag[:, t] * past_imag + b_real[:, t]
        past_real, past_imag = h[:, :, t] = real, a_real[:, t] * past_imag + a_imag[:, t] * past_real + b_imag[:, t]
    return *h, past_real, past_imag


def modal_scan(x, rate_real, rate_imag, weight_real, weight_imag, past_real, past_imag):
    y, real, imag = np.empty_like(x), past_real, past_imag
    for t in range(x.shape[1]):
        change = rate_real * real - rate_imag * imag + x[:, t, None], rate_real * imag + rate_imag * real
        real, imag = real + change[0], imag + change[1]
        y[:, t] = (weight_real * real - weight_imag * imag).sum(1)
    return y, real, imag


def causal_conv(x, weight, bias, past, silu):
    padded, time = np.concatenate([past, x], 1), x.shape[1]
    y = bias + sum(tap * padded[:, k : k + time] for k, tap in enumerate(weight))
    return y * sigmoid(y) if silu else y, padded[:, time:]


def rms_norm(x, weight, epsilon):
    return (x / np.sqrt((x * x).sum(-1, keepdims=True) / max(len(weight), 1) + epsilon) * weight,)


def elu(x, alpha):
    return (np.where(x > 0, x, alpha * np.expm1(x)),)


def weigh_row(logits, keys, position, order, normalize):
    """The weights of one query, for logits [..., keys], of which only `keys` are visible."""
    left, right = [j for j in reversed(keys) if j < position], [j for j in keys if j > position]
    nearest = sorted(left + right, key=lambda j: (abs(j - position), j < position))
    weights = np.zeros_like(logits)
    for queue in ([keys], [left, right], [nearest])[order]:
        queued = logits[..., queue]
        passed = np.concatenate([np.ones((*logits.shape[:-1], 1)), sigmoid(-queued)], -1)
        weights[..., queue] = sigmoid(queued) * np.cumprod(passed, -1)[..., :-1]
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-12) if normalize else weights


def geometric_weights(logits, order, normalize):
    weights = np.empty_like(logits)
    for i in range(logits.shape[2]):
        weights[:, :, i] = weigh_row(logits[:, :, i], list(range(logits.shape[3])), i, order, normalize)
    return (weights,)


def geometric_attention(q, k, v, start, offset, bias, order, causal, normalize, mask_self, biased, scale):
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for b, i in np.ndindex(q.shape[:2]):
        position = int(offset[b]) + i
        keys = [
            j
            for j in range(max(int(start[b]), 0), k.shape[1])
            if not (causal and j >= position) and not ((mask_self or order) and j == position)
        ]
        logits = scale * np.einsum("hd,jhd->hj", q[b, i], k[b])
        if biased:
            logits[:, [j for j in keys if j < position]] += bias[b, i, :, :1]
            logits[:, [j for j in keys if j > position]] += bias[b, i, :, 1:]
        weights = weigh_row(logits, keys, position, order, normalize)
        out[b, i] = np.einsum("hj,jhd->hd", weights[:, keys], v[b, keys])
    return (out,)


REFERENCES = {
    "SelectiveScan": selective_scan,
    "MultiHeadScan": multi_head_scan,
    "MatrixScan": matrix_scan,
    "LinearRecurrence": linear_recurrence,
    "ComplexRecurrence": complex_recurrence,
    "ModalScan": modal_scan,
    "CausalConv": causal_conv,
    "RMSNorm": rms_norm,
    "Elu": elu,
    "GeometricAttention": geometric_attention,
    "GeometricWeights": geometric_weights,
}


def reference(name, inputs, **attributes):
    wide = {key: value.astype(np.float64) if value.dtype.kind == "f" else value for key, value in inputs.items()}
    with np.errstate(all="ignore"):
        return REFERENCES[name](**wide, **attributes)


def assert_matches(results, expected, tolerance=1e-5):
    """Each result is within `tolerance` of its largest expected value, with NaN and infinity in the same places."""
    for got, want in zip(results, expected, strict=True):
        assert got.shape == want.shape
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest + 1e-37)
