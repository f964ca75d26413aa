"""Builds a built-in architecture from a checkpoint, with the sizes read from its shapes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqx.errors import InputError
from seqx.models import GeometricLM, HybridLM, Mamba2LM, MambaLM, SelectiveLM
from seqx.models.mamba2 import NO_LIMIT
from seqx.sources.arguments import construct, with_numbers
from seqx.sources.checkpoints import Checkpoint
from seqx.sources.mamba_configs import expand_to
from seqx.sources.options import SourceOptions
from seqx.sources.stored_types import refuse_quantised
from seqx.sources.user_code import blaming
from seqx.sources.weights import assign, in_original_layout, listing, same_values, select

# Names that show under which prefix a model's weights are. Any one may be missing, which an error must then name.
_ANCHORS = (
    "backbone.embedding.weight",
    "backbone.embeddings.weight",
    "backbone.norm_f.weight",
    "tok_embeddings.weight",
    "embedding.weight",
    "norm_f.weight",
)
_OR_A_CONFIG = "or its config.json: beside the weights, or with --config."
Settings = dict[str, Any]


@dataclass(frozen=True)
class Shapes:
    """A checkpoint's shapes, looked up by pattern: `#` stands for a layer's number."""

    tensors: Mapping[str, Tensor]
    origin: str

    def names(self, pattern: str) -> list[str]:
        matcher = re.compile(re.escape(pattern).replace(r"\#", r"\d+"))
        return [name for name in self.tensors if matcher.fullmatch(name)]

    def has(self, pattern: str) -> bool:
        return bool(self.names(pattern))

    def of(self, pattern: str, axes: int) -> tuple[int, ...]:
        """The shape that most layers have, so that an odd one is the one that an error names."""
        shapes = Counter(tuple(self.tensors[name].shape) for name in self.names(pattern))
        if not shapes:
            raise InputError(f"{self.origin} lacks the weight {pattern.replace('#', '0')}.")
        shape = shapes.most_common(1)[0][0]
        if len(shape) != axes or 0 in shape:
            raise InputError(f"{self.names(pattern)[0]} in {self.origin} is {list(shape)}, but needs {axes} axes.")
        return shape

    @property
    def layers(self) -> int:
        return len({found[1] for name in self.tensors if (found := re.match(r"(?:backbone\.)?layers\.(\d+)\.", name))})


def _selective(shapes: Shapes, given: Settings) -> Settings:
    vocab_size, dim = shapes.of("tok_embeddings.weight", 2)
    inner, state_dim = shapes.of("layers.#.ssm.A_log", 2)
    return {
        "vocab_size": vocab_size,
        "dim": dim,
        "n_layers": shapes.layers,
        "state_dim": state_dim,
        "expand": max(inner // dim, 1),
        "conv_width": shapes.of("layers.#.ssm.conv1d.weight", 3)[2],
    }


def _mamba_family(shapes: Shapes) -> Settings:
    vocab_size, d_model = shapes.of("backbone.embedding.weight", 2)
    head = shapes.tensors.get("lm_head.weight")
    inner = shapes.of("backbone.layers.#.mixer.out_proj.weight", 2)[1]
    return {
        "vocab_size": vocab_size,
        "d_model": d_model,
        "n_layer": shapes.layers,
        "rms_norm": not shapes.has("backbone.norm_f.bias"),
        "tie_embeddings": head is None or same_values(head, shapes.tensors["backbone.embedding.weight"]),
        "d_conv": shapes.of("backbone.layers.#.mixer.conv1d.weight", 3)[2],
        "expand": expand_to(inner, d_model),
        "bias": shapes.has("backbone.layers.#.mixer.in_proj.bias"),
        "conv_bias": shapes.has("backbone.layers.#.mixer.conv1d.bias"),
    }


def _mamba(shapes: Shapes, given: Settings) -> Settings:
    return _mamba_family(shapes) | {
        "d_state": shapes.of("backbone.layers.#.mixer.A_log", 2)[1],
        "dt_rank": shapes.of("backbone.layers.#.mixer.dt_proj.weight", 2)[1],
    }


def _mamba2(shapes: Shapes, given: Settings) -> Settings:
    (heads,) = shapes.of("backbone.layers.#.mixer.A_log", 1)
    inner = shapes.of("backbone.layers.#.mixer.out_proj.weight", 2)[1]
    # B and C together fill the rest of the convolution. Only the product of groups and states shows.
    shared = (shapes.of("backbone.layers.#.mixer.conv1d.weight", 3)[0] - inner) // 2
    if not (given.get("ngroups") or given.get("d_state")) and (most := math.gcd(heads, shared)) > 1:
        choices = ", ".join(str(groups) for groups in range(1, most + 1) if most % groups == 0)
        raise InputError(
            f"{shapes.origin} holds a Mamba-2, whose shapes allow any of these numbers of groups: {choices}.\n"
            f"Give the one it was trained with as --arg ngroups=N, {_OR_A_CONFIG}"
        )
    ngroups = given.get("ngroups") or max(shared // given.get("d_state", shared), 1)
    return _mamba_family(shapes) | {
        "headdim": inner // heads,
        "ngroups": ngroups,
        "d_state": shared // ngroups,
        "rmsnorm": shapes.has("backbone.layers.#.mixer.norm.weight"),
        "D_has_hdim": shapes.of("backbone.layers.#.mixer.D", 1) != (heads,),
    }


def _attention_family(shapes: Shapes, given: Settings, unseen: tuple[str, ...]) -> Settings:
    if missing := [name for name in unseen if name not in given]:
        raise InputError(
            f"{shapes.origin} holds geometric attention, whose settings do not show in its shapes.\n"
            f"Give those it was trained with: {' '.join(f'--arg {name}=VALUE' for name in missing)}"
        )
    vocab_size, dim = shapes.of("embedding.weight", 2)
    directional = shapes.has("layers.#.attention.side_proj.weight")
    return {"vocab_size": vocab_size, "dim": dim, "n_layers": shapes.layers, "directional": directional}


def _geometric(shapes: Shapes, given: Settings) -> Settings:
    if not shapes.has("position_embedding.weight"):
        return _attention_family(shapes, given, ("n_heads", "order", "positions"))
    table = {"positions": "learned", "max_length": shapes.of("position_embedding.weight", 2)[0]}
    return _attention_family(shapes, given, ("n_heads", "order")) | table


def _hybrid(shapes: Shapes, given: Settings) -> Settings:
    first = min(int(name.split(".")[1]) for name in shapes.names("layers.#.attention.qkv_proj.weight"))
    sizes = {"attention_every": first + 1, "d_state": shapes.of("layers.#.mixer.A_log", 2)[1]}
    return _attention_family(shapes, given, ("n_heads", "order")) | sizes


@dataclass(frozen=True)
class Architecture:
    model: type[nn.Module]
    marks: tuple[str, ...]  # weights that set it apart from the architectures after it
    read_sizes: Callable[[Shapes, Settings], Settings]
    defaults: Settings  # what the shapes cannot show, where the class's default is taken
    unseen: tuple[str, ...] = ()  # the rest of what they cannot show


_ATTENTION = "layers.#.attention.qkv_proj.weight"
_EPSILON = {"norm_epsilon": 1e-5}
_MAMBA2_DEFAULTS = _EPSILON | {"gate_epsilon": 1e-5, "norm_before_gate": False, "dt_limit": NO_LIMIT}
_ATTENTION_DEFAULTS = {"normalize": False, "causal": True}
_TRANSFORMERS_KEYS = {"layer_norm_epsilon", "hidden_act", "n_groups", "time_step_limit", "mixer_rms_eps"}
_HEADS = ("n_heads", "order")
_MAMBAS = (
    Architecture(MambaLM, ("backbone.layers.#.mixer.x_proj.weight",), _mamba, _EPSILON),
    Architecture(Mamba2LM, ("backbone.layers.#.mixer.dt_bias",), _mamba2, _MAMBA2_DEFAULTS, ("ngroups", "d_state")),
)
_ONLY_SEQX = (
    Architecture(SelectiveLM, ("layers.#.ssm.B_proj.weight",), _selective, {}),
    Architecture(
        HybridLM, (_ATTENTION, "layers.#.mixer.A_log"), _hybrid, _ATTENTION_DEFAULTS | {"rotary": False}, _HEADS
    ),
    Architecture(GeometricLM, (_ATTENTION,), _geometric, _ATTENTION_DEFAULTS, (*_HEADS, "positions")),
)


def is_seqx_layout(checkpoint: Checkpoint) -> bool:
    """Whether the weights have names that no model of transformers has, whatever a config's model_type says."""
    names = {re.sub(r".*?(?<![^.])layers\.\d+\.", "layers.#.", name) for name in checkpoint.tensors}
    has_top = any(re.search(r"(?<![^.])norm_f\.weight$", name) for name in names)
    return has_top and any(names.issuperset(architecture.marks) for architecture in _ONLY_SEQX)


def mamba_sizes(checkpoint: Checkpoint, options: SourceOptions) -> Settings:
    return _mamba(Shapes(_model_weights(checkpoint, options, tied=True), str(checkpoint.path)), {})


def build_from_checkpoint(
    checkpoint: Checkpoint,
    options: SourceOptions,
    fields: Settings,
    config: tuple[type[nn.Module], Settings] | None = None,
) -> tuple[nn.Module, tuple[str, ...]]:
    """The model, and a note that says what the checkpoint was taken for.

    `config` is the class and the settings that a config.json names, which overrule the shapes. Of its other `fields`,
    or those of a training run's config.json, the ones count that name a setting which the shapes cannot show.
    """
    given = with_numbers({**(config[1] if config else {}), **options.arguments})
    tensors = _model_weights(checkpoint, options, given.get("tie_embeddings", True))
    shapes = Shapes(tensors, str(checkpoint.path))
    refuse_quantised(tensors, {}, shapes.origin)
    architecture = _recognise(checkpoint, shapes, config and config[0])
    if architecture in _MAMBAS and not config and (theirs := _TRANSFORMERS_KEYS & fields.keys()):
        raise InputError(
            f"The config.json of {checkpoint.path} has transformers' key {min(theirs)}, but no model_type.\n"
            "Give it with --arg model_type=NAME."
        )
    # transformers ignores keys that it does not know, and published configs have stale ones.
    if not (config and {"architectures", "transformers_version"} & fields.keys()):
        unseen = (*architecture.defaults, *architecture.unseen)
        given = with_numbers({name: fields[name] for name in unseen if name in fields}) | given
    _require_types(architecture.defaults, given)
    with blaming(f"fit {given or 'a model'} to {checkpoint.path}"):
        found = architecture.read_sizes(shapes, given)
        if config:
            # The rows of a padded vocabulary are kept, and so is a head that has come apart from the embedding.
            given["vocab_size"] = max(given.get("vocab_size", 0), found["vocab_size"])
            given["tie_embeddings"] = given["tie_embeddings"] and found["tie_embeddings"]
    settings = architecture.defaults | found | given
    with torch.device("meta"):
        model = construct(architecture.model, settings)
    assign(model, tensors, shapes.origin, options)

    note = f"Loaded as seqx.models.{architecture.model.__name__}, which is what the check is against."
    assumed = [f"{name}={settings[name]}" for name in architecture.defaults if name not in given]
    if "lm_head.weight" not in tensors and "tie_embeddings" in found:
        assumed.append("tie_embeddings=True")
    if assumed and not (config and fields.keys() - {"model_type"}):
        note += f" Assumed, since shapes do not show it: {', '.join(assumed)}. Change with --arg."
    return model, (note,)


def _require_types(defaults: Settings, given: Settings) -> None:
    """No shape would show a wrong value of these, and PyTorch takes any text for true and None for its own epsilon."""
    for name in defaults.keys() & given.keys():
        value, kind = given[name], type(defaults[name])
        if kind is bool and value not in (True, False):
            raise InputError(f"{name} must be true or false, not {value!r}.")
        if kind is float and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise InputError(f"{name} must be a number of at least 0, not {value!r}.")


def _recognise(checkpoint: Checkpoint, shapes: Shapes, named: type[nn.Module] | None) -> Architecture:
    known = (*_ONLY_SEQX, *_MAMBAS)
    architecture = next((a for a in known if (a.model is named if named else all(map(shapes.has, a.marks)))), None)
    if architecture is None:
        raise InputError(
            f"{checkpoint.path} is not of a built-in architecture. It has: {listing(checkpoint.tensors)}.\n"
            f"Name the model's class: seqx export FILE.py:CLASS --weights {checkpoint.path}"
        )
    from_transformers = any(name.endswith("backbone.embeddings.weight") for name in checkpoint.tensors)
    if architecture.model is MambaLM and from_transformers and not named:
        raise InputError(
            f"{checkpoint.path} holds a Mamba or a FalconMamba, whose weights look alike but whose maths differs.\n"
            f"Give --arg model_type=mamba or --arg model_type=falcon_mamba, {_OR_A_CONFIG}"
        )
    return architecture


def _model_weights(checkpoint: Checkpoint, options: SourceOptions, tied: bool) -> dict[str, Tensor]:
    """The model's weights without their prefix, under the original layout's names."""
    for anchor in _ANCHORS:
        if tensors := select(checkpoint, [anchor], options.weights_key):
            break
    tensors = {in_original_layout(name): t for name, t in tensors.items()}
    if tied and anchor == "backbone.norm_f.weight" and "lm_head.weight" in tensors:
        tensors["backbone.embedding.weight"] = tensors["lm_head.weight"]  # Of a tied pair, either may be stored.
    return tensors
