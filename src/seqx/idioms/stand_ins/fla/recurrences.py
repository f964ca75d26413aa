"""The recurrences of `fla.ops`, on [batch, time, heads, size]. Its chunked and fused forms compute the same.

Options after `output_final_state` are keyword-only, since their order differs between its releases.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.errors import ExportError
from seqx.idioms.stand_ins.fla.layers import l2norm
from seqx.idioms.stand_ins.usage import report
from seqx.models import linear_attention

Result = tuple[Tensor, Any]  # the outputs, and the last state if it was asked for

_ONLY_TUNE_A_KERNEL = ("chunk_size", "disable_recompute", "safe_gate", "use_graph", "max_num_seqs")


def _run(
    name: str,
    recurrence: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    options: dict[str, Any],
    **steps: Tensor | None,
) -> Result:
    """What all have in common. `steps` are the recurrence's other sequences, each with four axes."""
    options = {key: value for key, value in options.items() if key not in _ONLY_TUNE_A_KERNEL}
    head_first, reverse = options.pop("head_first", False), options.pop("reverse", False)
    values_first = options.pop("state_v_first", False) | options.pop("transpose_state_layout", False)
    if options.pop("use_qk_l2norm_in_kernel", False):
        q, k = l2norm(q), l2norm(k)
    report(f"fla.ops.{name}", **options)

    def laid_out(x: Tensor) -> Tensor:
        x = x.transpose(1, 2) if head_first else x
        return x.flip(1) if reverse else x

    given = {"q": q * (k.shape[-1] ** -0.5 if scale is None else scale), "k": k, "v": v, **steps}
    if wrong := [key for key, x in given.items() if x is not None and x.dim() != 4]:
        raise ExportError(f"fla.ops.{name} got a {wrong[0]} of the wrong rank. Pass what follows q, k and v by name.")
    parts = {key: laid_out(x) for key, x in given.items() if x is not None}
    if (sharing := parts["v"].shape[2] // parts["k"].shape[2]) > 1:
        parts |= {key: parts[key].repeat_interleave(sharing, dim=2) for key in "qk"}
    y, state = recurrence(
        **parts, state=initial_state.mT if values_first and initial_state is not None else initial_state
    )
    y = y.flip(1) if reverse else y
    return y.transpose(1, 2) if head_first else y, (state.mT if values_first else state) if output_final_state else None


def _for_each_head(x: Tensor | None) -> Tensor | None:
    return x.unsqueeze(-1) if x is not None and x.dim() == 3 else x


def _sum(*terms: Tensor | None) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None


def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    return recurrent_gla(q, k, v, g, None, scale, initial_state, output_final_state, **options)


def recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    common = (scale, initial_state, output_final_state, options | {"gv": gv})
    return _run("gla", linear_attention.gated_linear_attention, q, k, v, *common, log_decay=gk)


def simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    """g is a log decay for each step and head, and g_gamma one for each head."""
    if g_gamma is not None:
        g_gamma = (g_gamma.unsqueeze(-1) if options.get("head_first") else g_gamma).expand(v.shape[:3])
    common, log_decay = (scale, initial_state, output_final_state, options), _for_each_head(_sum(g, g_gamma))
    return _run("simple_gla", linear_attention.gated_linear_attention, q, k, v, *common, log_decay=log_decay)


def retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    heads = torch.arange(q.shape[1 if options.get("head_first") else 2], dtype=q.dtype, device=q.device)
    return simple_gla(q, k, v, None, (1 - 2 ** (-5 - heads)).log(), scale, initial_state, output_final_state, **options)


def parallel_retention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, **options: Any) -> Result:
    return retention(q, k, v, scale, **options)


def parallel_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, scale: float | None = None, **options: Any
) -> Result:
    return simple_gla(q, k, v, g, None, scale, **options)


def linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    *,
    normalize: bool = True,
    **options: Any,
) -> Result:
    """With `normalize`, the state is a pair, whose second part is the sum of the keys."""
    first, earlier_keys = initial_state if normalize and isinstance(initial_state, tuple) else (initial_state, None)
    common = (scale, first, output_final_state, options)
    y, state = _run("linear_attn", linear_attention.gated_linear_attention, q, k, v, *common)
    if not normalize:
        return y, state
    axis, reverse = 2 if options.get("head_first") else 1, options.get("reverse")
    keys = k.flip(axis).cumsum(axis).flip(axis) if reverse else k.cumsum(axis)
    keys = keys if earlier_keys is None else keys + earlier_keys
    total = (q * (k.shape[-1] ** -0.5 if scale is None else scale) * keys).sum(-1, keepdim=True)
    return y / (total + 1e-10), (state, keys.narrow(axis, 0 if reverse else -1, 1))


def recurrent_linear_attn(*args: Any, normalize: bool = False, **options: Any) -> Result:
    return linear_attn(*args, normalize=normalize, **options)


def _delta(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    log_decay: Tensor | None,
    *common: Any,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    **options: Any,
) -> Result:
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    if use_beta_sigmoid_in_kernel:
        beta = 2 * beta.sigmoid() if allow_neg_eigval else beta.sigmoid()
    scale, initial_state, output_final_state = common
    steps = {"rate": _for_each_head(beta), "log_decay": log_decay}
    return _run(name, linear_attention.delta_rule, q, k, v, scale, initial_state, output_final_state, options, **steps)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    return _delta("delta_rule", q, k, v, beta, None, scale, initial_state, output_final_state, **options)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    return recurrent_gated_delta_rule(q, k, v, g, None, None, beta, scale, initial_state, output_final_state, **options)


def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **options: Any,
) -> Result:
    if gk is not None and gk.dim() == 3:
        raise ExportError("fused_recurrent_gated_delta_rule takes gk in fifth place. Pass beta by name.")
    if use_gate_in_kernel and g is not None:
        g = fused_gdn_gate(g, A_log, dt_bias)
    log_decay, common = _sum(_for_each_head(g), gk), (scale, initial_state, output_final_state)
    return _delta("gated_delta_rule", q, k, v, beta, log_decay, *common, gv=gv, **options)


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    **options: Any,
) -> Result:
    g = fused_kda_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    return _delta("kda", q, k, v, beta, g, scale, initial_state, output_final_state, **options)


def recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Result:
    return kda(q, k, v, g, beta, *args, A_log=A_log, dt_bias=dt_bias, **options)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: Any = None,
) -> Tensor:
    """The log decay of each key, from g [..., heads, keys]."""
    g = g if dt_bias is None else g + dt_bias.view(g.shape[-2], -1)
    rate = 1 if A_log is None else A_log.view(-1, 1).exp()
    return -rate * F.softplus(g) if lower_bound is None else lower_bound * torch.sigmoid(rate * g)


def fused_gdn_gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None = None, output_dtype: Any = None) -> Tensor:
    return fused_kda_gate(g.unsqueeze(-1), A_log, dt_bias).squeeze(-1)


def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    def recurrence(**parts: Any) -> tuple[Tensor, Tensor]:
        return linear_attention.rwkv6(**parts, bonus=u)

    return _run("rwkv6", recurrence, r, k, v, scale, initial_state, output_final_state, options, log_decay=w)


def rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    lower_bound: float | None = None,  # a promise about w, for the kernel's sake
    **options: Any,
) -> Result:
    common = (scale, initial_state, output_final_state, options)
    return _run("rwkv7", linear_attention.rwkv7, r, k, v, *common, log_decay=w, a=a, b=b)


def recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    **options: Any,
) -> Result:
    return rwkv7(r, w, k, v, a, b, scale, initial_state, output_final_state, **options)


def fused_mul_recurrent_rwkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, kk: Tensor, a: Tensor, *args: Any, **options: Any
) -> Result:
    return rwkv7(r, w, k, v, -kk, kk * a, *args, **options)
