"""`Mamba` and both `Mamba2`s, with the constructors of `mamba_ssm`. They are always built in float32 on the CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from seqx.idioms.stand_ins.functions import mamba_split_conv1d_scan_combined
from seqx.idioms.stand_ins.norms import GatedRMSNorm
from seqx.idioms.stand_ins.usage import report
from seqx.models import mamba, mamba2


class Mamba(mamba.Mamba):
    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(d_model, d_state, d_conv, expand, dt_rank, conv_bias=conv_bias, bias=bias)
        self.dt_proj.bias = nn.Parameter(mamba.initial_dt_bias(self.d_inner, dt_min, dt_max, dt_init_floor))
        # Subclasses with a forward of their own read these.
        self.d_model, self.d_conv, self.expand, self.layer_idx = d_model, d_conv, expand, layer_idx
        self.use_fast_path, self.activation, self.act = use_fast_path, "silu", nn.SiLU()

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        report("mamba_ssm.Mamba", inference_params=inference_params)
        return super().forward(hidden_states)


class Mamba2(mamba2.Mamba2):
    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = mamba2.NO_LIMIT,
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        report("mamba_ssm.Mamba2", d_ssm=d_ssm not in (None, expand * d_model), process_group=process_group)
        super().__init__(
            d_model,
            d_state,
            d_conv,
            expand=expand,
            headdim=headdim,
            ngroups=ngroups,
            D_has_hdim=D_has_hdim,
            rmsnorm=rmsnorm,
            norm_before_gate=norm_before_gate,
            dt_limit=dt_limit,
            bias=bias,
            conv_bias=conv_bias,
        )
        self.dt_bias = nn.Parameter(mamba.initial_dt_bias(self.nheads, dt_min, dt_max, dt_init_floor))
        # Subclasses with a forward of their own read these.
        self.d_model, self.d_conv, self.expand, self.layer_idx = d_model, d_conv, expand, layer_idx
        self.d_ssm, self.D_has_hdim, self.rmsnorm = self.d_inner, D_has_hdim, rmsnorm
        self.norm_before_gate, self.chunk_size, self.use_mem_eff_path = norm_before_gate, chunk_size, use_mem_eff_path
        self.process_group, self.activation, self.act = None, "silu", nn.SiLU()

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        report(
            "mamba_ssm.Mamba2", seqlen=seqlen, seq_idx=seq_idx, cu_seqlens=cu_seqlens, inference_params=inference_params
        )
        return super().forward(u)


class Mamba2Simple(Mamba2):
    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 128,
        ngroups: int = 1,
        *,
        learnable_init_states: bool = False,
        activation: str = "swish",
        **options: Any,
    ) -> None:
        super().__init__(d_model, d_state, d_conv, conv_init, expand, headdim, ngroups=ngroups, **options)
        self.learnable_init_states, self.activation = learnable_init_states, activation
        if learnable_init_states:
            self.init_states = nn.Parameter(torch.zeros(self.nheads, headdim, d_state))
        # The original normalises each group apart only in its fused kernel.
        group_size = self.d_inner // ngroups if self.use_mem_eff_path else None
        self.norm = GatedRMSNorm(self.d_inner, group_size=group_size, norm_before_gate=False)

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Tensor:  # type: ignore[override]
        report("mamba_ssm.Mamba2Simple")
        assert self.norm is not None
        gated = mamba_split_conv1d_scan_combined(
            self.in_proj(u),
            self.conv1d.weight.squeeze(1),
            self.conv1d.bias,
            self.dt_bias,
            -self.A_log.exp(),
            self.D,
            self.chunk_size,
            self.init_states.expand(u.shape[0], -1, -1, -1) if self.learnable_init_states else None,
            seq_idx,
            self.dt_limit,  # type: ignore[arg-type]
            activation=self.activation,
            headdim=self.headdim,
            ngroups=self.ngroups,
        )
        return self.out_proj(self.norm(gated))
