"""Mamba-3: a trapezoidal step, and keys and queries that turn by angles which depend on the input."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqx.errors import InputError
from seqx.idioms.stand_ins.norms import GatedRMSNorm
from seqx.idioms.stand_ins.rotation import turned
from seqx.idioms.stand_ins.usage import report
from seqx.models.mamba import initial_dt_bias


def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Any = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Q and K are [batch, time, groups, states], V is [batch, time, heads, size]; ADT, DT and Trap end in time."""
    options = {"Input_States": Input_States, "return_final_states": return_final_states, "cu_seqlens": cu_seqlens}
    report("mamba_ssm.mamba3_siso_combined", **options)
    angles = _angles(Angles, DT, Q.shape[-1])
    q, k = (
        turned(_by_head(x.unsqueeze(2), bias.unsqueeze(1)), angles, halves=False)
        for x, bias in ((Q, Q_bias), (K, K_bias))
    )
    y = _scan(q, k, V.unsqueeze(3), ADT, DT, Trap, D).squeeze(3)
    return y if Z is None else y * F.silu(Z)


def mamba3_mimo(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: Any,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Q and K have a rank before their groups, and the weights are [heads, rank, ...]. MIMO_Out sums over the rank."""
    report("mamba_ssm.mamba3_mimo", return_state=return_state, cu_seqlens=cu_seqlens)
    angles = _angles(Angles[..., : Q.shape[-1] // rotary_dim_divisor], DT, Q.shape[-1])
    q, k = (turned(_by_head(x, bias), angles, halves=True) for x, bias in ((Q, Q_bias), (K, K_bias)))
    y = _scan(q, k, V.unsqueeze(3) * MIMO_V, ADT, DT, Trap, D)
    y = y if Z is None else y * F.silu(Z.unsqueeze(3) * MIMO_Z)
    return y.transpose(2, 3) if MIMO_Out is None else (y * MIMO_Out).sum(3)


def _by_head(x: Tensor, bias: Tensor) -> Tensor:
    """From [batch, time, rank, groups, states] to [batch, time, heads, rank, states]."""
    return x.transpose(2, 3).repeat_interleave(bias.shape[0] // x.shape[3], dim=2) + bias


def _angles(speeds: Tensor, dt: Tensor, states: int) -> Tensor:
    """One for each pair of states. Whole turns are dropped as they come, since a large angle loses its fraction."""
    steps = math.pi * speeds.tanh() * dt.mT.unsqueeze(-1)
    angle, angles = torch.zeros_like(steps[:, 0]), []
    for t in range(steps.shape[1]):
        angle = angle + steps[:, t]
        angle = angle - math.tau * torch.floor(angle / math.tau)
        angles.append(angle)
    return F.pad(torch.stack(angles, dim=1), (0, states // 2 - steps.shape[-1])).unsqueeze(3)


def _scan(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, dt: Tensor, trap: Tensor, D: Tensor | None) -> Tensor:
    """A step's input is a blend of its own keys and values and the last step's. These are [.., heads, rank, size]."""
    decay, dt, own = (x.mT[..., None, None] for x in (log_decay.exp(), dt, trap.sigmoid()))
    last_k, last_v = (F.pad(x, (0, 0, 0, 0, 0, 0, 1, -1)) for x in (k, v))
    keys, values = torch.cat([k, last_k], dim=3), torch.cat([own * v, (1 - own) * decay * last_v], dim=3) * dt
    state, outputs = v.new_zeros(v.shape[0], v.shape[2], k.shape[4], v.shape[4]), []
    for t in range(v.shape[1]):
        state = decay[:, t] * state + keys[:, t].mT @ values[:, t]
        outputs.append(q[:, t] @ state)
    y = torch.stack(outputs, dim=1)
    return y if D is None else y + D[:, None, None] * v


class Mamba3(nn.Module):
    """As in release 2.3.2, where the rate of decay is a softplus."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        **unused: Any,
    ) -> None:
        super().__init__()
        self.d_model, self.d_state, self.expand, self.headdim = d_model, d_state, expand, headdim
        self.d_inner, self.num_bc_heads, self.mimo_rank = int(expand * d_model), ngroups, mimo_rank if is_mimo else 1
        if self.d_inner % (headdim * ngroups) or rope_fraction not in (0.5, 1.0):
            raise InputError("Mamba3 needs whole groups of whole heads, and a rope_fraction of 0.5 or 1.")
        self.nheads, self.num_rope_angles = self.d_inner // headdim, int(d_state * rope_fraction) // 2
        self.A_floor, self.is_outproj_norm, self.is_mimo = A_floor, is_outproj_norm, is_mimo
        self.rotary_dim_divisor, self.chunk_size, self.layer_idx = int(2 / rope_fraction), chunk_size, layer_idx
        shared = d_state * ngroups * self.mimo_rank
        self._widths = (self.d_inner, self.d_inner, shared, shared, *[self.nheads] * 3, self.num_rope_angles)
        self.in_proj = nn.Linear(d_model, sum(self._widths), bias=False)
        self.dt_bias = nn.Parameter(initial_dt_bias(self.nheads, dt_min, dt_max, dt_init_floor))
        self.B_bias, self.C_bias = (nn.Parameter(torch.ones(self.nheads, self.mimo_rank, d_state)) for _ in "BC")
        self.B_norm, self.C_norm = GatedRMSNorm(d_state), GatedRMSNorm(d_state)
        if is_mimo:
            shape, starts = (self.nheads, mimo_rank, headdim), (1 / mimo_rank, 1.0, 1 / mimo_rank)
            self.mimo_x, self.mimo_z, self.mimo_o = (nn.Parameter(torch.full(shape, start)) for start in starts)
        self.D = nn.Parameter(torch.ones(self.nheads))
        if is_outproj_norm:
            self.norm = GatedRMSNorm(self.d_inner, group_size=headdim)
        self.out_proj = nn.Linear(self.d_inner, d_model, bias=False)

    def forward(
        self, u: Tensor, seq_idx: Tensor | None = None, cu_seqlens: Tensor | None = None, inference_params: Any = None
    ) -> Tensor:
        report("mamba_ssm.Mamba3 of release 2.3.2", cu_seqlens=cu_seqlens, inference_params=inference_params)
        z, x, B, C, dt, rate, trap, speeds = self.in_proj(u).split(self._widths, dim=-1)
        z, x = (part.unflatten(-1, (self.nheads, self.headdim)) for part in (z, x))
        B, C = (part.unflatten(-1, (self.mimo_rank, self.num_bc_heads, self.d_state)) for part in (B, C))
        B, C, dt = self.B_norm(B), self.C_norm(C), F.softplus(dt + self.dt_bias)
        steps = (-F.softplus(rate).clamp(min=self.A_floor) * dt).mT, dt.mT, trap.mT
        rest = speeds.unsqueeze(2), self.D, None if self.is_outproj_norm else z
        if self.is_mimo:
            weights = self.C_bias, self.B_bias, self.mimo_x, self.mimo_z
            down = None if self.is_outproj_norm else self.mimo_o
            y = mamba3_mimo(C, B, x, *steps, *weights, down, *rest, self.chunk_size, self.rotary_dim_divisor, x.dtype)
            if self.is_outproj_norm:
                gates = z.unsqueeze(2) * self.mimo_z.transpose(0, 1)
                y = (self.norm(y.flatten(-2), gates.flatten(-2)) * self.mimo_o.transpose(0, 1).flatten(1)).sum(2)
                return self.out_proj(y)
        else:
            y = mamba3_siso_combined(C[:, :, 0], B[:, :, 0], x, *steps, self.C_bias[:, 0], self.B_bias[:, 0], *rest)
        return self.out_proj(self.norm(y.flatten(-2), z.flatten(-2)) if self.is_outproj_norm else y.flatten(-2))
