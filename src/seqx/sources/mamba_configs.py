"""Translates the config.json of a Mamba folder, in either layout, into a built-in model's settings."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from seqx.errors import InputError
from seqx.models import Mamba2LM, MambaLM
from seqx.sources.arguments import with_numbers

_HUGGING_FACE = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layer",
    "layer_norm_epsilon": "norm_epsilon",
    "tie_word_embeddings": "tie_embeddings",
    "state_size": "d_state",
    "conv_kernel": "d_conv",
    "expand": "expand",
    "use_bias": "bias",
    "use_conv_bias": "conv_bias",
}
_HUGGING_FACE_MAMBA = {"time_step_rank": "dt_rank"}
_HUGGING_FACE_MAMBA2 = {"head_dim": "headdim", "n_groups": "ngroups", "time_step_limit": "dt_limit"}
_ONLY_HUGGING_FACE = {*_HUGGING_FACE, *_HUGGING_FACE_MAMBA, *_HUGGING_FACE_MAMBA2, "hidden_act", "intermediate_size"}
_ONLY_HUGGING_FACE -= set(_HUGGING_FACE.values())
_NEED_TRANSFORMERS = ("auto_map", "quantization_config", "per_layer_config")
# These choose a kernel or a first value, and do not change what trained weights compute.
_WITHOUT_EFFECT = {
    *("layer", "use_fast_path", "use_mem_eff_path", "chunk_size", "sequence_parallel"),
    *("dt_min", "dt_max", "dt_init", "dt_scale", "dt_init_floor", "conv_init", "A_init_range"),
}


def mamba_settings(
    config: Mapping[str, Any], arguments: Mapping[str, Any]
) -> tuple[type[nn.Module], dict[str, Any]] | None:
    """None where the config describes another model, or a variant that only transformers can build.

    The arguments overrule the config. They may have its names, or those of the built-in class.
    """
    if "model_type" in config:
        theirs = {name: value for name, value in arguments.items() if name in _ONLY_HUGGING_FACE}
        found = _from_hugging_face(with_numbers({**config, **theirs}))
        arguments = {name: value for name, value in arguments.items() if name not in theirs}
    else:
        found = _from_original(with_numbers(config)) if "d_model" in config and "n_layer" in config else None
    return found and (found[0], {**found[1], **arguments})


def as_hugging_face(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of transformers' config for the sizes of a MambaLM."""
    names = _HUGGING_FACE | _HUGGING_FACE_MAMBA
    fields = {theirs: settings[ours] for theirs, ours in names.items() if ours in settings and ours != "expand"}
    return fields | {"intermediate_size": int(settings["expand"] * settings["d_model"])}


def expand_to(inner: int, d_model: int) -> float:
    """The half keeps int(expand * d_model) from rounding down."""
    return (inner + 0.5) / d_model if inner % d_model else inner // d_model


def _from_hugging_face(config: Mapping[str, Any]) -> tuple[type[nn.Module], dict[str, Any]] | None:
    second = config["model_type"] == "mamba2"
    if (
        config["model_type"] not in ("mamba", "mamba2")
        or not set(config.get("architectures") or ()) <= {"Mamba2ForCausalLM" if second else "MambaForCausalLM"}
        or config.get("hidden_act", "silu") not in ("silu", "swish")
        or any(config.get(key) for key in _NEED_TRANSFORMERS)
    ):
        return None
    names = _HUGGING_FACE | (_HUGGING_FACE_MAMBA2 if second else _HUGGING_FACE_MAMBA)
    settings = {ours: config[theirs] for theirs, ours in names.items() if theirs in config}
    if not second:
        if config.get("intermediate_size") and "d_model" in settings:  # Only Mamba's overrules `expand`.
            settings["expand"] = expand_to(config["intermediate_size"], settings["d_model"])
        return MambaLM, {"tie_embeddings": True} | settings
    if "d_state" in settings:
        settings.setdefault("ngroups", 8)
    if "norm_epsilon" in settings:
        settings["gate_epsilon"] = settings["norm_epsilon"]
    return Mamba2LM, {"tie_embeddings": False} | settings


def _from_original(config: Mapping[str, Any]) -> tuple[type[nn.Module], dict[str, Any]]:
    mixer = config.get("ssm_cfg") or {}
    layer = mixer.get("layer", "Mamba1")
    if config.get("attn_layer_idx") or layer not in ("Mamba1", "Mamba2"):
        raise InputError("config.json asks for layers other than Mamba1 and Mamba2, which seqx cannot build.")
    if config.get("d_intermediate"):
        raise InputError(
            "config.json asks for MLP layers (d_intermediate). Export that model as\n"
            "mamba_ssm:MambaLMHeadModel --config FOLDER/config.json --weights FOLDER"
        )
    vocab_size = config.get("vocab_size", 50277)
    settings = {
        "vocab_size": vocab_size + -vocab_size % config.get("pad_vocab_size_multiple", 8),
        "d_model": config["d_model"],
        "n_layer": config["n_layer"],
        "rms_norm": config.get("rms_norm", True),
        "tie_embeddings": config.get("tie_embeddings", True),
    }
    if layer == "Mamba2" and not {"d_state", "ngroups"} & {*mixer, *config}:
        settings["ngroups"] = 1
    settings |= {name: value for name, value in mixer.items() if name not in _WITHOUT_EFFECT}
    return Mamba2LM if layer == "Mamba2" else MambaLM, settings
