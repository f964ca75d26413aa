"""The fused norms of `mamba_ssm`. Options are keyword-only, since their order differs between its releases."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqx.idioms.stand_ins.usage import report
from seqx.models import mamba2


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
    if is_rms_norm:
        out = F.rms_norm(total, weight.shape, weight, eps)
        out = out if bias is None else out + bias
    else:
        out = F.layer_norm(total, weight.shape, weight, bias, eps)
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


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    report("mamba_ssm's gated RMSNorm", bias=bias)
    return mamba2.gated_rms_norm(x, weight, z, eps, group_size, norm_before_gate)


class GatedRMSNorm(mamba2.GatedRMSNorm):
    def __init__(self, *args: Any, device: Any = None, dtype: Any = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.bias = None

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, None, z, self.eps, self.group_size, self.norm_before_gate)
