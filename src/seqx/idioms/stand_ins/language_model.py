"""The blocks and the language model of `mamba_ssm`, with its constructors and weight names."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqx.errors import InputError
from seqx.idioms.stand_ins.mixers import Mamba, Mamba2
from seqx.idioms.stand_ins.norms import RMSNorm
from seqx.idioms.stand_ins.usage import report

Factory = Callable[[int], nn.Module]


@dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


def load_config_hf(model_name: str | Path) -> dict[str, Any]:
    return json.loads(_saved_file(model_name, "config.json").read_bytes())


def load_state_dict_hf(model_name: str | Path, device: Any = None, dtype: Any = None) -> dict[str, Tensor]:
    return torch.load(_saved_file(model_name, "pytorch_model.bin"), map_location="cpu", weights_only=True)


def _saved_file(model_name: str | Path, name: str) -> Path:
    """In a folder, or on the Hugging Face hub."""
    if (file := Path(model_name) / name).is_file():
        return file
    if file.parent.parent.exists():  # then it is a path, which must not be sent anywhere
        raise InputError(f"{file} does not exist.")
    try:
        hub = import_module("huggingface_hub")
    except ImportError as error:
        raise InputError(f"{model_name} is no folder. To download it: pip install 'seqx[transformers]'") from error
    return Path(hub.hf_hub_download(str(model_name), name))


class CausalLMOutput(NamedTuple):
    logits: Tensor


class GenerationMixin:
    """A base class that models inherit. `seqx generate` does its job for an exported file."""


class GatedMLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        width = hidden_features or 8 * in_features // 3
        width += -width % multiple_of
        self.fc1 = nn.Linear(in_features, 2 * width, bias=bias)
        self.fc2 = nn.Linear(width, out_features or in_features, bias=bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(value * self.activation(gate))


class Block(nn.Module):
    """Returns its last branch and the residual apart: the next block, or the final norm, adds them."""

    layer_idx: int | None = None

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        mlp_cls: Factory,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer = norm_cls(dim), mixer_cls(dim)
        self.mlp = None if mlp_cls is nn.Identity else mlp_cls(dim)
        if self.mlp is not None:
            self.norm2 = norm_cls(dim)

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None = None, inference_params: Any = None, **mixer_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        report("mamba_ssm.Block")
        residual = hidden_states if residual is None else hidden_states + residual
        branch = self.mixer(self.norm(residual), inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return branch, residual
        residual = branch + residual
        return self.mlp(self.norm2(residual)), residual


class BlockWithoutMLP(Block):
    """`Block` as the 1.x releases have it, in `modules.mamba_simple`."""

    def __init__(self, dim: int, mixer_cls: Factory, *args: Any, **options: Any) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, *args, **options)


def create_block(
    d_model: int,
    d_intermediate: int = 0,
    ssm_cfg: dict[str, Any] | None = None,
    attn_layer_idx: list[int] | None = None,
    attn_cfg: dict[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Any = None,
    dtype: Any = None,
) -> Block:
    options = dict(ssm_cfg or {})
    layer, mixers = options.pop("layer", "Mamba1"), {"Mamba1": Mamba, "Mamba2": Mamba2}
    attention = layer_idx in (attn_layer_idx or ())
    report("mamba_ssm.Block", attn_layer_idx=attention, **{f"layer={layer!r}": layer not in mixers})
    block = Block(
        d_model,
        partial(mixers[layer], layer_idx=layer_idx, **options),
        partial(GatedMLP, hidden_features=d_intermediate) if d_intermediate else nn.Identity,
        partial(RMSNorm if rms_norm else nn.LayerNorm, eps=norm_epsilon),
        fused_add_norm,
        residual_in_fp32,
    )
    block.layer_idx = layer_idx
    return block


class MixerModel(nn.Module):
    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int = 0,
        vocab_size: Any = None,
        ssm_cfg: dict[str, Any] | None = None,
        attn_layer_idx: list[int] | None = None,
        attn_cfg: dict[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: Any = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(vocab_size, Integral):  # The 1.x releases have no `d_intermediate`.
            d_intermediate, vocab_size, ssm_cfg = 0, d_intermediate, vocab_size or ssm_cfg
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.embedding = nn.Embedding(vocab_size, d_model)
        nn.init.normal_(self.embedding.weight, std=0.02)
        block = partial(
            create_block, d_model, d_intermediate, ssm_cfg, attn_layer_idx, attn_cfg, norm_epsilon, rms_norm
        )
        self.layers = nn.ModuleList(block(residual_in_fp32, fused_add_norm, index) for index in range(n_layer))
        self.norm_f = (RMSNorm if rms_norm else nn.LayerNorm)(d_model, eps=norm_epsilon)

    def forward(self, input_ids: Tensor, inference_params: Any = None, **mixer_kwargs: Any) -> Tensor:
        branch, residual = self.embedding(input_ids), None
        for layer in self.layers:
            branch, residual = layer(branch, residual, inference_params, **mixer_kwargs)
        return self.norm_f(branch + residual)


class MambaLMHeadModel(nn.Module, GenerationMixin):
    def __init__(self, config: MambaConfig, initializer_cfg: Any = None, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.config = config
        vocab_size = config.vocab_size + -config.vocab_size % config.pad_vocab_size_multiple
        self.backbone = MixerModel(
            config.d_model,
            config.n_layer,
            config.d_intermediate,
            vocab_size,
            config.ssm_cfg,
            config.attn_layer_idx,
            rms_norm=config.rms_norm,
            fused_add_norm=config.fused_add_norm,
            residual_in_fp32=config.residual_in_fp32,
        )
        self.lm_head = nn.Linear(config.d_model, vocab_size, bias=False)
        self.tie_weights()

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name: str | Path, device: Any = None, dtype: Any = None, **options: Any
    ) -> "MambaLMHeadModel":
        model = cls(MambaConfig(**load_config_hf(pretrained_model_name)), **options)
        model.load_state_dict(load_state_dict_hf(pretrained_model_name))
        return model

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: Any = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        report("mamba_ssm.MambaLMHeadModel")
        hidden = self.backbone(input_ids, inference_params, **mixer_kwargs)
        return CausalLMOutput(self.lm_head(hidden[:, -num_last_tokens:] if num_last_tokens else hidden))
