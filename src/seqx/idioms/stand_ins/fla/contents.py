"""Where `fla` keeps each name, in its present layout and in earlier ones."""

from functools import partial
from typing import Any

from seqx.idioms.stand_ins import norms
from seqx.idioms.stand_ins.fla import layers, recurrences
from seqx.idioms.stand_ins.listing import Contents, named

# Each folder of `fla.ops`: its chunked form, and its recurrent one where that has other arguments or defaults.
_FORMS = {
    "gla": (recurrences.gla, recurrences.recurrent_gla),
    "simple_gla": (recurrences.simple_gla,),
    "retention": (recurrences.retention,),
    "linear_attn": (recurrences.linear_attn, recurrences.recurrent_linear_attn),
    "delta_rule": (recurrences.delta_rule,),
    "gated_delta_rule": (recurrences.gated_delta_rule, recurrences.recurrent_gated_delta_rule),
    "kda": (recurrences.kda, recurrences.recurrent_kda),
    "rwkv6": (recurrences.rwkv6,),
    "rwkv7": (recurrences.rwkv7, recurrences.recurrent_rwkv7),
}


def contents() -> Contents:
    return _ops() | _modules() | {"fla": {"__version__": "0.6.2"}, "fla.layers": {}, "fla.models": {}}


def _ops() -> Contents:
    files: Contents = {}
    for name, forms in _FORMS.items():
        for file, function in (("chunk", forms[0]), ("fused_chunk", forms[0]), ("fused_recurrent", forms[-1])):
            files[f"{name}.{file}"] = {f"{file}_{name}": function}
    files["gated_delta_rule.chunk"]["chunk_gdn"] = recurrences.gated_delta_rule
    files["gated_delta_rule.fused_recurrent"]["fused_recurrent_gdn"] = recurrences.recurrent_gated_delta_rule
    files["rwkv7.fused_recurrent"] |= named(recurrences.fused_mul_recurrent_rwkv7)
    files |= {
        "gated_delta_rule.gate": named(recurrences.fused_gdn_gate),
        "kda.gate": named(recurrences.fused_kda_gate),
        "retention.parallel": named(recurrences.parallel_retention),
        "simple_gla.parallel": named(recurrences.parallel_simple_gla),
    }
    found = {f"fla.ops.{file}": members for file, members in files.items()}
    for file, members in files.items():
        for package in ("fla.ops", f"fla.ops.{file.partition('.')[0]}"):
            found[package] = found.get(package, {}) | members
    return found | {
        "fla.ops.rwkv7.fused_addcmul": named(layers.fused_addcmul_rwkv7),
        "fla.ops.rwkv7.fused_k_update": named(layers.fused_k_rwkv7),
        "fla.ops.rwkv7.gate_output_correction": named(layers.gate_output_correction),
    }


def _modules() -> Contents:
    classes = named(layers.GroupNorm, layers.LayerNorm, layers.RMSNorm)
    gated = named(
        layers.FusedLayerNormGated,
        layers.FusedRMSNormGated,
        FusedLayerNormSwishGate=layers.FusedLayerNormGated,
        FusedRMSNormSwishGate=layers.FusedRMSNormGated,
    )
    rms_norm = partial(layers.layer_norm, is_rms_norm=True)
    norm_files: dict[str, dict[str, Any]] = {
        "layernorm": classes | named(layers.layer_norm, layers.rms_norm_linear, rms_norm=rms_norm),
        "fused_norm_gate": gated,
        "l2norm": named(layers.l2norm, l2_norm=layers.l2norm),
        "layernorm_gated": named(norms.layernorm_fn, norms.rmsnorm_fn),
    }
    convolution = named(layers.ShortConvolution, layers.causal_conv1d)
    activations = named(layers.swiglu, layers.swiglu_linear, layers.logsigmoid, layers.sqrelu, layers.elu_p1)
    return {
        **{f"fla.modules.{at}{file}": members for file, members in norm_files.items() for at in ("", "norm.")},
        "fla.modules": classes | gated | named(layers.GatedMLP, layers.RotaryEmbedding, layers.ShortConvolution),
        "fla.modules.activations": activations
        | {name: layers.ACT2FN[name] for name in ("swish", "sigmoid")}
        | {"ACT2FN": layers.ACT2FN},
        "fla.modules.causal_conv1d": convolution,
        "fla.modules.convolution": convolution,
        "fla.modules.mlp": named(layers.GatedMLP),
        "fla.modules.norm": classes | gated,
        "fla.modules.rotary": named(layers.RotaryEmbedding),
        "fla.modules.token_shift": named(layers.token_shift),
    }
