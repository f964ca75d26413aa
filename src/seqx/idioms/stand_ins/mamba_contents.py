"""Where `mamba_ssm` and `causal_conv1d` keep each name."""

from seqx.idioms.stand_ins import functions, language_model, mamba3, mixers, norms
from seqx.idioms.stand_ins.listing import Contents, named


def contents() -> Contents:
    lm = language_model
    convolution = named(functions.causal_conv1d_fn, functions.causal_conv1d_ref, idle="causal_conv1d_update")
    fused_norms = named(norms.RMSNorm, norms.layer_norm_fn, norms.rms_norm_fn)
    scans = named(functions.selective_scan_fn, functions.mamba_inner_fn)
    return {
        "causal_conv1d": convolution,
        "causal_conv1d.causal_conv1d_interface": convolution,
        "causal_conv1d.causal_conv1d_varlen": named(idle="causal_conv1d_varlen_states"),
        "mamba_ssm": named(
            mixers.Mamba, mixers.Mamba2, mamba3.Mamba3, lm.MambaLMHeadModel, **scans, __version__="2.3.2"
        ),
        "mamba_ssm.distributed.distributed_utils": named(idle="all_reduce reduce_scatter"),
        "mamba_ssm.distributed.tensor_parallel": named(idle="ColumnParallelLinear RowParallelLinear"),
        "mamba_ssm.models.config_mamba": named(lm.MambaConfig),
        "mamba_ssm.models.mixer_seq_simple": named(
            lm.MambaConfig,
            lm.MambaLMHeadModel,
            lm.MixerModel,
            lm.create_block,
            # The checkpoint replaces whatever this would have set.
            _init_weights=lambda *args, **kwargs: None,
        ),
        "mamba_ssm.modules.block": named(lm.Block),
        "mamba_ssm.modules.mamba2": named(mixers.Mamba2),
        "mamba_ssm.modules.mamba2_simple": named(mixers.Mamba2Simple),
        "mamba_ssm.modules.mamba3": named(mamba3.Mamba3),
        "mamba_ssm.modules.mamba_simple": named(mixers.Mamba, Block=lm.BlockWithoutMLP),
        "mamba_ssm.modules.mha": named(idle="MHA"),
        "mamba_ssm.modules.mlp": named(lm.GatedMLP),
        "mamba_ssm.modules.ssd_minimal": named(
            functions.segsum, functions.ssd_minimal_discrete, segsum_unstable=functions.segsum
        ),
        "mamba_ssm.ops.cute.mamba3.mamba3_step_fn": named(idle="mamba3_step_fn"),
        "mamba_ssm.ops.selective_scan_interface": named(
            selective_scan_ref=functions.selective_scan_fn, mamba_inner_ref=functions.mamba_inner_fn, **scans
        ),
        "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": named(mamba3.mamba3_mimo),
        "mamba_ssm.ops.triton.layer_norm": fused_norms,
        "mamba_ssm.ops.triton.layernorm": fused_norms,
        "mamba_ssm.ops.triton.layernorm_gated": named(
            norms.layernorm_fn, norms.rmsnorm_fn, LayerNorm=norms.GatedLayerNorm, RMSNorm=norms.GatedRMSNorm
        ),
        "mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step": named(idle="apply_rotary_qk_inference_fwd"),
        "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": named(mamba3.mamba3_siso_combined),
        "mamba_ssm.ops.triton.mamba3.mamba3_siso_step": named(idle="mamba3_siso_step"),
        "mamba_ssm.ops.triton.selective_state_update": named(idle="selective_state_update"),
        "mamba_ssm.ops.triton.ssd_combined": named(
            functions.mamba_chunk_scan_combined, functions.mamba_split_conv1d_scan_combined
        ),
        "mamba_ssm.utils.generation": named(lm.GenerationMixin, idle="InferenceParams"),
        "mamba_ssm.utils.hf": named(lm.load_config_hf, lm.load_state_dict_hf),
    }
