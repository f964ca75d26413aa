"""A tiny config for each causal language model of transformers, with every kind of layer that its default has."""

from typing import Any

import transformers

VOCABULARY = 128
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size "
    "shape_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab",
    64: "adapter_in_dim adapter_out_dim adapter_input_size "
    "hidden_size d_model n_embd n_embed emb_dim embedding_size embed_dim word_embed_proj_dim "
    "lru_width input_embedding_size output_embedding_size attention_hidden_size embedding_dim",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner dim_ff ffn_hidden_size "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_intermediate_size "
    "first_dense_intermediate_size shared_experts_intermediate_size mlp_only_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size expert_intermediate_size moe_dense_intermediate_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size mamba_head_dim "
    "mamba_d_head mamba_headdim chunk_size mamba_chunk_size index_head_dim swa_head_dim swa_v_head_dim qk_head_dim "
    "hidden_size_per_layer_input laurel_rank adapter_rank",
    24: "sliding_window attention_window_size window_size attention_chunk_size local_attention sliding_window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts",
    2: "num_experts_per_token "
    "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts n_groups "
    "swa_num_key_value_heads num_global_key_value_heads kv_n_heads zero_expert_num",
    1: "num_expert_group n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "num_blocks")
_DERIVED = ("rope_theta", "transformers_version", "_name_or_path", "model_type", "per_layer_config")
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")  # though None by default
_SPARSE = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 32}
_THREE_LAYERS = {"num_hidden_layers": 3}

# Where the sizes above break a rule of the type's own, or would leave out a kind of layer.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "doge": {"keep_window_size": 256},
    "dory": dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2)
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "full_attention", "mlp"],
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_layers": None,
        "kv_source_layers": None,
        "layer_types": None,
        "num_hidden_layers": 5,
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _SPARSE | {"indexer_compress_ratio": 4},
    "recurrent_gemma": _THREE_LAYERS,
    "reformer": {"axial_pos_embds": False},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _THREE_LAYERS
    | {"layers_block_type": ["mamba", "hybrid", "hybrid"], "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "hybrid_layer_ids": [1],
        "num_key_value_heads": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(kind: str) -> Any:
    default = transformers.AutoConfig.for_model(kind)
    return type(default)(**_shrunk(default))


def _shrunk(config: Any) -> dict[str, Any]:
    fields = {name: value for name, value in config.to_dict().items() if name not in _DERIVED}
    depth = next((fields[name] for name in _DEPTHS if fields.get(name)), None)
    by_layer = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == depth}
    kinds = {repr([value[layer] for value in by_layer.values()]): layer for layer in reversed(range(depth or 0))}
    layers = sorted(kinds.values())[:4] if len(kinds) > 1 else [0, 0]
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = _shrunk(part) | {"model_type": part.model_type} if part.model_type else _shrunk(part)
        elif name in by_layer:
            fields[name] = [_SMALL[name] if name in _SMALL else value[layer] for layer in layers]
        elif name in _DEPTHS and value:
            fields[name] = len(layers)
        elif name in _SMALL and ((type(value) is int and value > 0) or (value is None and name in _NEEDED)):
            fields[name] = _SMALL[name]
        elif name.endswith("token_id") and value:
            fields[name] = value if type(value) is int and value < VOCABULARY else VOCABULARY - 1
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in fields else {})
    return (
        fields
        | {name: True for name in ("is_decoder", "causal") if name in fields}
        | OVERRIDES.get(config.model_type, {})
    )
