"""The models on which seqx meets its peers. All but SmolLM2 have random weights, at about a published model's shape."""

from dataclasses import dataclass
from typing import Any

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# As the published models began. With transformers' larger defaults, 24 random layers amplify any rounding a lot.
_MAMBA = {"hidden_size": 768, "num_hidden_layers": 24, "initializer_range": 0.02, "rescale_prenorm_residual": True}
# llama.cpp's converter needs a real tokenizer, so the hybrids take SmolLM2's.
_HYBRID = {"vocab_size": 49152, "max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class PeerModel:
    title: str
    kind: str  # transformers' `model_type`
    config: dict[str, Any] | None = None  # with none, it is SmolLM2


def _layers(count: int, usual: str, attention: tuple[int, ...]) -> dict[str, Any]:
    kinds = ["full_attention" if index in attention else usual for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds}


def _attention(heads: int, key_heads: int) -> dict[str, int]:
    return {"num_attention_heads": heads, "num_key_value_heads": key_heads}


MODELS = {
    "mamba": PeerModel("Mamba-130M's shape", "mamba", _MAMBA | {"vocab_size": 50280}),
    "mamba2": PeerModel(
        "Mamba-2-130M's shape", "mamba2", _MAMBA | {"vocab_size": 50288, "num_heads": 24, "head_dim": 64, "n_groups": 1}
    ),
    "smollm2": PeerModel("SmolLM2-135M", "llama"),
    "lfm2": PeerModel(
        "LFM2-350M's shape",
        "lfm2",
        _HYBRID
        | {"hidden_size": 1024, "intermediate_size": 4608, "block_auto_adjust_ff_dim": False}
        | _layers(16, "conv", (2, 5, 8, 10, 12, 14))
        | _attention(16, 8),
    ),
    "granite": PeerModel(
        "Granite-4.0-H-350M's shape",
        "granitemoehybrid",
        _HYBRID
        | {"hidden_size": 768, "intermediate_size": 2048, "shared_intermediate_size": 2048}
        | {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "position_embedding_type": "nope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0}
        # The chunk changes no result. At 256, transformers takes many seconds for each of export's runs.
        | {"mamba_chunk_size": 16}
        | {
            "embedding_multiplier": 12,
            "attention_multiplier": 1 / 64,
            "residual_multiplier": 0.246,
            "logits_scaling": 3,
        }
        | _layers(32, "linear_attention", (10, 13, 17, 27))
        | _attention(12, 4),
    ),
    "qwen3_5": PeerModel(
        "Qwen3.5-0.8B's shape",
        "qwen3_5_text",
        _HYBRID
        | {"hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | _layers(24, "linear_attention", (3, 7, 11, 15, 19, 23))
        | _attention(8, 2),
    ),
}
