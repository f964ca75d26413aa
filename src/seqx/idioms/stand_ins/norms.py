"""The fused norms of `mamba_ssm`. Options are keyword-only, since their order differs between its releases."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqx.idioms.stand_ins.usage import report
from seqx.models import mamba2


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group_size: int | None, is_rms_norm: bool
) -> Tensor:
    """Each run of `group_size` channels on its own."""
    if group_size is not None and group_size != x.shape[-1]:
        out = normalized(x.unflatten(-1, (-1, group_size)), None, None, eps, None, is_rms_norm).flatten(-2)
        out = out if weight is None else out * weight
    elif is_rms_norm:
        out = F.rms_norm(x, x.shape[-1:], weight, eps)
    else:
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return out if bias is None else out + bias


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalise x + residual. With `prenorm`, also return that sum."""
    report(
        "mamba_ssm.rms_norm_fn" if is_rms_norm else "mamba_ssm.layer_norm_fn",
        x1=x1,
        weight1=weight1,
        bias1=bias1,
        dropout_p=dropout_p > 0,
        rowscale=rowscale,
        return_dropout_mask=return_dropout_mask,
    )
    total = x if residual is None else x + residual
    out = normalized(total, weight, bias, eps, None, is_rms_norm)
    return (out, total) if prenorm else out


def rms_norm_fn(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None, **options: Any) -> Any:
    return layer_norm_fn(x, weight, bias, residual, is_rms_norm=True, **options)


class RMSNorm(nn.Module):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.bias, self.eps, self.dropout_p = None, eps, dropout_p

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = self.dropout_p if self.training else 0.0
        return rms_norm_fn(x, self.weight, None, residual, eps=self.eps, prenorm=prenorm, dropout_p=dropout_p)


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    report(f"mamba_ssm's gated {'RMSNorm' if is_rms_norm else 'LayerNorm'}")
    x = x if z is None or norm_before_gate else x * F.silu(z)
    out = normalized(x, weight, bias, eps, group_size, is_rms_norm)
    return out * F.silu(z) if z is not None and norm_before_gate else out


def rmsnorm_fn(*args: Any, **options: Any) -> Tensor:
    return layernorm_fn(*args, **options, is_rms_norm=True)  # type: ignore[misc]


class GatedRMSNorm(mamba2.GatedRMSNorm):
    def __init__(self, *args: Any, device: Any = None, dtype: Any = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.bias: Tensor | None = None

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)


class GatedLayerNorm(GatedRMSNorm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.bias = nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return layernorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)
