"""The small modules and functions that models take from `fla` along with a recurrence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqx.idioms.stand_ins.functions import causal_conv1d_fn
from seqx.idioms.stand_ins.norms import normalized
from seqx.idioms.stand_ins.rotation import turned
from seqx.idioms.stand_ins.usage import report

_GATES: dict[str, Callable[[Tensor], Tensor]] = {"swish": F.silu, "silu": F.silu, "sigmoid": torch.sigmoid}


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    num_groups: int = 1,
) -> Any:
    """Normalise x + residual. With `prenorm`, also return that sum."""
    report("fla's norms")
    total = x if residual is None else x + residual
    out = normalized(total, weight, bias, eps, x.shape[-1] // num_groups, is_rms_norm)
    return (out, total) if prenorm else out


def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    out, total = layer_norm(x, norm_weight, norm_bias, residual, eps, prenorm=True, is_rms_norm=True)
    out = F.linear(out, linear_weight, linear_bias)
    return (out, total) if prenorm else out


class LayerNorm(nn.Module):
    is_rms_norm, num_groups = False, 1

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
        *,
        zero_centered_weight: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        self.zero_centered_weight = zero_centered_weight
        self.weight = nn.Parameter(torch.empty(hidden_size)) if elementwise_affine else None
        self.bias = nn.Parameter(torch.empty(hidden_size)) if elementwise_affine and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, value in self.named_parameters():
            nn.init.constant_(value, name == "weight" and not self.zero_centered_weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        weight = self.weight + 1 if self.zero_centered_weight and self.weight is not None else self.weight
        return layer_norm(x, weight, self.bias, residual, self.eps, prenorm, False, self.is_rms_norm, self.num_groups)


class RMSNorm(LayerNorm):
    is_rms_norm = True


class GroupNorm(LayerNorm):
    def __init__(
        self,
        num_groups: int,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        is_rms_norm: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps)
        self.num_groups, self.is_rms_norm = num_groups, is_rms_norm


class FusedLayerNormGated(LayerNorm):
    """The options are keyword-only, since the gated norms differ in their order."""

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, *, activation: str = "swish", **options: Any
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, **options)
        report("fla's norms", **{f"activation={activation!r}": activation not in _GATES})
        self.activation = activation

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        out, total = super().forward(x, residual, prenorm=True)
        out = out * _GATES[self.activation](g.reshape(x.shape))
        return (out, total) if prenorm else out


class FusedRMSNormGated(FusedLayerNormGated):
    is_rms_norm = True

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        **rest: Any,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps=eps, activation=activation, **rest)


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: Any = None) -> Tensor:
    report("fla's norms")
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str = "triton",
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """x is [batch, time, channels]. A state is the last inputs, [batch, channels, width]: one more than are read."""
    report("fla.modules.ShortConvolution", **options)
    history = None if initial_state is None else initial_state[..., 1:]
    y = causal_conv1d_fn(x.mT, weight, bias, initial_states=history, activation=activation).mT
    y, width = y if residual is None else y + residual, weight.shape[1]
    if not output_final_state:
        return y, None
    return y, (F.pad(x.mT, (width, 0)) if initial_state is None else torch.cat([initial_state, x.mT], 2))[..., -width:]


class ShortConvolution(nn.Conv1d):
    def __init__(
        self, hidden_size: int, kernel_size: int, bias: bool = False, activation: str | None = "silu", **kernel: Any
    ) -> None:
        super().__init__(hidden_size, hidden_size, kernel_size, padding=kernel_size - 1, groups=hidden_size, bias=bias)
        self.hidden_size, self.activation, self.state_size = hidden_size, activation, hidden_size * kernel_size
        self.backend = "triton"  # layers compare it

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        x = x if mask is None else x.mul_(mask.unsqueeze(-1))  # in place, as the original does
        weight = self.weight.squeeze(1)
        return causal_conv1d(x, weight, self.bias, residual, cache, output_final_state, self.activation, **options)


def token_shift(
    x: Tensor, cu_seqlens: Tensor | None = None, cache: Tensor | None = None, output_cache: bool = False, **options: Any
) -> Any:
    """The step before, less this one."""
    report("fla.modules.token_shift", cu_seqlens=cu_seqlens, **options)
    before = F.pad(x, (0, 0, 1, -1)) if cache is None else torch.cat([cache.unsqueeze(1), x], 1)[:, :-1]
    return (before - x, x[:, -1]) if output_cache else before - x


class RotaryEmbedding(nn.Module):
    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        scale_base: float | None = None,
        interleaved: bool = False,
        pos_idx_in_fp32: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__()
        report("fla.modules.RotaryEmbedding", scale_base=scale_base)
        self.dim, self.base, self.interleaved = dim, float(base), interleaved

    def forward(
        self, q: Tensor, k: Tensor, seqlen_offset: int = 0, *, max_seqlen: int | None = None, **options: Any
    ) -> tuple[Tensor, ...]:
        """q and k are [batch, time, heads, size], and the first `dim` values of each head turn."""
        report("fla.modules.RotaryEmbedding", **options, **{"an offset for each row": torch.is_tensor(seqlen_offset)})
        speeds = 1 / self.base ** (torch.arange(0, self.dim, 2, device=q.device) / self.dim)

        def placed(x: Tensor) -> Tensor:
            angles = (torch.arange(x.shape[1], device=x.device) + seqlen_offset)[:, None, None] * speeds
            return torch.cat([turned(x[..., : self.dim], angles, not self.interleaved), x[..., self.dim :]], dim=-1)

        return placed(q), placed(k)


class GatedMLP(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        hidden_ratio: float | None = None,
        intermediate_size: int | None = None,
        hidden_act: str = "swish",
        fuse_swiglu: bool = True,
        powglu_power: float = 3.0,
    ) -> None:
        super().__init__()
        report("fla.modules.GatedMLP", **{f"hidden_act={hidden_act!r}": hidden_act != "swish"})
        usual = int(hidden_size * (hidden_ratio or 4) * 2 / 3)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size or usual + -usual % 256
        self.gate_proj = nn.Linear(hidden_size, self.intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor, **unused: Any) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return F.silu(x) * y


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(swiglu(x, y), weight, bias)


def logsigmoid(x: Tensor, temperature: float = 1.0) -> Tensor:
    return F.logsigmoid(x) / temperature


def sqrelu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def elu_p1(x: Tensor) -> Tensor:
    """elu(x) + 1, without losing the small values."""
    return x.clamp(min=0) + x.clamp(max=0).exp()


ACT2FN = _GATES | {"relu": F.relu, "logsigmoid": logsigmoid, "sqrelu": sqrelu}
ACT2FN["gelu"] = partial(F.gelu, approximate="tanh")


def fused_addcmul_rwkv7(
    hidden_states: Tensor,
    delta: Tensor,
    xr: Tensor,
    xw: Tensor,
    xk: Tensor,
    xv: Tensor,
    xa: Tensor,
    xg: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    return tuple(None if mix is None else hidden_states + delta * mix for mix in (xr, xw, xk, xv, xa, xg))


def fused_k_rwkv7(k: Tensor, a: Tensor, ka: Tensor, cu_seqlens: Any = None, cu_seqlens_cpu: Any = None) -> Tensor:
    return k * (1 + (a - 1) * ka)


def gate_output_correction(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    return g * (o + (v * (r_k * r * k).sum(-1, keepdim=True)).reshape(o.shape))
