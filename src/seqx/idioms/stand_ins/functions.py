"""The scans and the convolution, with the signatures and tensor layouts of the CUDA packages."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from seqx.idioms.stand_ins.usage import report
from seqx.models.linear_attention import gated_linear_attention
from seqx.models.mamba2 import NO_LIMIT, gated_rms_norm
from seqx.models.scans import causal_conv, multi_head_scan, selective_scan


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """x is [batch, channels, time] and weight is [channels, width]."""
    if isinstance(seq_idx, str):  # The first releases took the activation in fourth place.
        seq_idx, activation = None, seq_idx
    other_activation = activation not in (None, "silu", "swish")
    report("causal_conv1d.causal_conv1d_fn", seq_idx=seq_idx, **{f"activation={activation!r}": other_activation})
    channels, width = weight.shape
    if initial_states is None and not return_final_states:
        out = causal_conv(x.transpose(1, 2), weight.unsqueeze(1), bias).transpose(1, 2)
        return F.silu(out) if activation else out
    history = F.pad(x, (width - 1, 0)) if initial_states is None else torch.cat([initial_states, x], dim=2)
    out = F.conv1d(history, weight.unsqueeze(1), bias, groups=channels)
    out = F.silu(out) if activation else out
    if not return_final_states:
        return out
    tail = history[:, :, x.shape[2] :]
    return out, tail if final_states_out is None else final_states_out.copy_(tail)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Any = None,
    *args: Any,
    seq_idx: Tensor | None = None,
    **options: Any,
) -> Any:
    """Unlike the function that it defines, it has no `seq_idx` in fourth place."""
    if isinstance(initial_states, str):  # The first releases took the activation there.
        return causal_conv1d_fn(x, weight, bias, activation=initial_states)
    return causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, *args, **options)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """u, delta and z are [batch, channels, time].

    B and C are [batch, states, time], [batch, groups, states, time] or, if constant, [channels, states].
    """
    report("mamba_ssm.selective_scan_fn", **{"a complex A": A.is_complex()})
    x, dt = u.transpose(1, 2), delta.transpose(1, 2)
    dt = _step_sizes(dt, delta_bias, delta_softplus)
    B, C = (part.unsqueeze(1) if part.dim() == 3 else part for part in (B, C))
    if B.dim() == C.dim() == 4 and B.shape[1] == C.shape[1]:
        y, state = _scan_groups(x, dt, A, B, C)
    else:
        y, state = _scan_channels(x, dt, A, B, C)
    if D is not None:
        y = y + D * x
    if z is not None:
        y = y * F.silu(z.transpose(1, 2))
    return (y.transpose(1, 2), state) if return_last_state else y.transpose(1, 2)


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return F.softplus(dt) if softplus else dt


def _scan_groups(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """One scan for each group of channels, so that each can become a fused op."""
    groups = B.shape[1]
    if groups == 1:
        return selective_scan(x, dt, A, B.squeeze(1).transpose(1, 2), C.squeeze(1).transpose(1, 2))
    parts = zip(x.chunk(groups, 2), dt.chunk(groups, 2), A.chunk(groups), B.split(1, 1), C.split(1, 1), strict=True)
    outputs, states = zip(*(_scan_groups(*part) for part in parts), strict=True)
    return torch.cat(outputs, dim=2), torch.cat(states, dim=1)


def _scan_channels(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """The general case, in which each channel has its own B or C."""
    batch, length, channels = x.shape

    def at(part: Tensor, t: int) -> Tensor:
        return part if part.dim() == 2 else part[..., t].repeat_interleave(channels // part.shape[1], dim=1)

    state, outputs = x.new_zeros(batch, *A.shape), []
    for t in range(length):
        step = dt[:, t].unsqueeze(-1)
        state = torch.exp(step * A) * state + step * x[:, t].unsqueeze(-1) * at(B, t)
        outputs.append((state * at(C, t)).sum(-1))
    return torch.stack(outputs, dim=1), state


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """A Mamba mixer after its input projection: [batch, 2 * channels, time] to [batch, time, d_model]."""
    report(
        "mamba_ssm.mamba_inner_fn", b_rms_weight=b_rms_weight, c_rms_weight=c_rms_weight, dt_rms_weight=dt_rms_weight
    )
    rank, states = delta_proj_weight.shape[1], A.shape[1]
    x, z = xz.transpose(1, 2).chunk(2, dim=-1)
    x = F.silu(causal_conv(x, conv1d_weight, conv1d_bias))
    projected = F.linear(x, x_proj_weight)

    def selected(part: Tensor, bias: Tensor | None) -> Tensor:
        return (part if bias is None else part + bias).transpose(1, 2)

    B = selected(projected[..., rank : rank + states], B_proj_bias) if B is None else B
    C = selected(projected[..., -states:], C_proj_bias) if C is None else C
    delta = F.linear(projected[..., :rank], delta_proj_weight).transpose(1, 2)
    y = selective_scan_fn(x.transpose(1, 2), delta, A, B, C, D, z.transpose(1, 2), delta_bias, delta_softplus)
    return F.linear(y.transpose(1, 2), out_proj_weight, out_proj_bias)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: Any = None,
) -> Any:
    """Laid out like `multi_head_scan`. D is [heads] or [heads, size].

    `chunk_size` and `state_dtype` only tune the CUDA kernel.
    """
    report(
        "mamba_ssm.mamba_chunk_scan_combined",
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
        return_varlen_states=return_varlen_states,
    )
    dt = _step_sizes(dt, dt_bias, dt_softplus)
    if tuple(dt_limit) != NO_LIMIT or not dt_softplus:  # A softplus is already within the default limits.
        dt = dt.clamp(*dt_limit)
    y, state = multi_head_scan(x, dt, A, B, C, initial_states)
    if D is not None:
        y = y + D.view(x.shape[2], -1) * x
    if z is not None:
        y = y * F.silu(z)
    return (y, state) if return_final_states else y


def ssd_minimal_discrete(
    X: Tensor, A: Tensor, B: Tensor, C: Tensor, block_len: int, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """X and A are already scaled by the step size. `initial_states` is [batch, 1, heads, size, states]."""
    report("mamba_ssm.ssd_minimal_discrete")
    first = None if initial_states is None else initial_states[:, 0].mT
    y, state = gated_linear_attention(C, B, X, A.unsqueeze(-1), first)
    return y, state.mT


def segsum(x: Tensor) -> Tensor:
    """At [..., i, j], the sum of x over j < k <= i. Above the diagonal, minus infinity."""
    places = torch.arange(x.shape[-1], device=x.device)
    lag = places.unsqueeze(1) - places
    return torch.where(lag > 0, x.unsqueeze(-1), 0).cumsum(-2).masked_fill(lag < 0, -torch.inf)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: Any = None,
) -> Any:
    """A Mamba-2 mixer after its input projection, whose result is [batch, time, gate + x + B + C + dt]."""
    heads, convolved = A.shape[0], conv1d_weight.shape[0]
    inner = heads * (headdim or D.shape[1])
    shared = (convolved - inner) // 2
    with_mlp = zxbcdt.shape[-1] != inner + convolved + heads
    report("mamba_ssm.mamba_split_conv1d_scan_combined", seq_idx=seq_idx, **{"d_ssm < d_inner": with_mlp})
    gate, xBC, dt = zxbcdt.split([inner, convolved, heads], dim=-1)
    xBC = causal_conv1d_fn(xBC.transpose(1, 2), conv1d_weight, conv1d_bias, activation=activation).transpose(1, 2)
    x, B, C = xBC.split([inner, shared, shared], dim=-1)
    y, state = mamba_chunk_scan_combined(
        x.unflatten(-1, (heads, -1)),
        dt,
        A,
        B.unflatten(-1, (ngroups, -1)),
        C.unflatten(-1, (ngroups, -1)),
        chunk_size,
        D,
        dt_bias=dt_bias,
        initial_states=initial_states,
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=True,
    )
    if rmsnorm_weight is None:
        y = y.flatten(-2) * F.silu(gate)
    else:
        y = gated_rms_norm(y.flatten(-2), rmsnorm_weight, gate, rmsnorm_eps, inner // ngroups, norm_before_gate)
    if outproj_weight is not None:
        y = F.linear(y, outproj_weight, outproj_bias)
    return (y, state) if return_final_states else y
