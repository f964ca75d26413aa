"""Mamba and Llama models in llama.cpp. For timing, build llama-cpp-python from source: generic builds are slower."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch

from seqx.models import Mamba2LM, MambaLM

FORMATS = {"fp32": "F32", "fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
_NAMES = {
    "norm.weight": "attn_norm.weight",
    "mixer.in_proj.weight": "ssm_in.weight",
    "mixer.conv1d.weight": "ssm_conv1d.weight",
    "mixer.conv1d.bias": "ssm_conv1d.bias",
    "mixer.x_proj.weight": "ssm_x.weight",
    "mixer.dt_proj.weight": "ssm_dt.weight",
    "mixer.dt_proj.bias": "ssm_dt.bias",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.norm.weight": "ssm_norm.weight",
    "mixer.out_proj.weight": "ssm_out.weight",
}

_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENT, None)
llama_cpp.llama_backend_init()


def write_gguf(model: MambaLM, path: Path) -> None:
    """In float32, with the head tied to the embedding."""
    backbone, second = model.backbone, isinstance(model, Mamba2LM)
    mixer, (vocabulary, width) = backbone.layers[0].mixer, backbone.embedding.weight.shape
    writer = gguf.GGUFWriter(path, "mamba2" if second else "mamba")
    writer.add_context_length(1 << 20)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_block_count(len(backbone.layers))
    writer.add_ssm_conv_kernel(mixer.conv1d.kernel_size[0])
    writer.add_ssm_inner_size(mixer.d_inner)
    writer.add_ssm_state_size(mixer.d_state)
    writer.add_ssm_time_step_rank(mixer.nheads if second else mixer.dt_rank)
    if second:
        writer.add_ssm_group_count(mixer.ngroups)
    writer.add_layer_norm_rms_eps(backbone.norm_f.eps)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", backbone.embedding.weight.detach().numpy())
    writer.add_tensor("output_norm.weight", backbone.norm_f.weight.detach().numpy())
    for index, layer in enumerate(backbone.layers):
        for ours, weight in layer.state_dict().items():
            name, array = _NAMES[ours], weight.squeeze().numpy()
            if name == "ssm_a":
                array = -np.exp(array)
            if second and name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
                array = array.reshape(mixer.ngroups if name == "ssm_norm.weight" else mixer.nheads, -1)
            writer.add_tensor(f"blk.{index}.{name}", array)
    _finish(writer)


def write_llama_gguf(model: torch.nn.Module, path: Path) -> None:
    """One of transformers' Llama models, with unscaled rotary angles. It is in float32, and holds no tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels together, and transformers the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    _finish(writer)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, path: Path, mode: str) -> None:
    """With llama.cpp's own quantiser and its defaults, which keep the head of a Q4_0 file at about 6.5 bits."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{FORMATS[mode]}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source}")


class Llama:
    def __init__(self, path: Path, threads: int, longest: int = 512) -> None:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.n_ctx = options.n_batch = options.n_ubatch = longest
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)

    def feed(self, ids: Sequence[int], every_step: bool = False) -> np.ndarray:
        """The logits of the last step, or of every one. They last until the next call."""
        tokens, wanted = (llama_cpp.llama_token * len(ids))(*ids), (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        if every_step:
            batch.logits = wanted
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = len(ids) if every_step else 1, self._vocabulary
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)
