"""Reads a LoRA adapter as PEFT saves it, and refuses the kinds that are more than a change of the weights."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from seqx.errors import InputError
from seqx.sources.arguments import as_number, read_json
from seqx.sources.checkpoints import read_checkpoint
from seqx.sources.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, file_in
from seqx.sources.weights import same_values, unwrapped

_HONOURED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
_HONOURED |= {"modules_to_save", "init_lora_weights", "base_model_name_or_path", "revision"}
# The saved tensors, and the layers that they belong to, show all that these say.
_SHOWN_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"}
_SHOWN_BY_TENSORS |= {"fan_in_fan_out", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"}
_WITHOUT_EFFECT = {"task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "merge_weights"}
_WITHOUT_EFFECT |= {"megatron_core", "qalora_group_size", "eva_config", "runtime_config"}
# The others, such as PiSSA and LoftQ, change the base's weights before training starts.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # by their names within the base model
    files: tuple[Path, ...]

    def rank(self, module: str) -> int:
        return int(self._setting("r", "rank_pattern", module))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def has_own_copy(self, module: str) -> bool:
        """Whether PEFT trained a copy of this module or of one around it, and so untied its weights."""
        return any(f"{name}." in f"{module}." for name in self.config.get("modules_to_save") or ())

    def is_same_as(self, other: "Adapter") -> bool:
        return self.tensors.keys() == other.tensors.keys() and all(
            same_values(tensor, other.tensors[name]) for name, tensor in self.tensors.items()
        )

    def _setting(self, default: str, patterns: str, module: str) -> float:
        own = (self.config.get(patterns) or {}).items()
        matches = (value for pattern, value in own if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module))
        value = as_number(next(matches, self.config.get(default, 8)))
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise InputError(f"{default} in {self.files[0]} must be a number, not {value!r}.")
        return value


def read_adapter_config(folder: Path) -> tuple[Path, dict[str, Any]]:
    path = file_in(folder, ADAPTER_CONFIG)
    if path is None:
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}, without which an adapter's scale is unknown.")
    return path, read_json(path)


def read_adapter(folder: Path, trust_code: bool) -> Adapter:
    path, config = read_adapter_config(folder)
    _refuse_variants(path, config)
    weights = file_in(folder, *ADAPTER_WEIGHTS)
    if weights is None:
        raise InputError(f"{folder} has an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_WEIGHTS)}.")
    stored = read_checkpoint(weights, trust_code).tensors
    tensors = {unwrapped(name).removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise InputError(f"{weights} holds some tensors twice, under different prefixes.")
    return Adapter(folder, config, tensors, (path, weights))


def _refuse_variants(path: Path, config: dict[str, Any]) -> None:
    fix = "Merge it with PEFT's merge_and_unload() if that can, and export the result."
    if str(config.get("peft_type")).upper() != "LORA":
        raise InputError(f"{path} has the peft_type {config.get('peft_type')!r}, and seqx merges only LORA.\n{fix}")
    known = _HONOURED | _SHOWN_BY_TENSORS | _WITHOUT_EFFECT
    others = [key for key, value in config.items() if value and key not in known]
    if str(start := config.get("init_lora_weights") or False).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        others.insert(0, f"init_lora_weights={start}")
    if others:
        raise InputError(f"{path} sets {', '.join(others)}, which seqx cannot merge.\n{fix}")
    for key in ("use_rslora", "use_dora"):
        if isinstance(config.get(key), str):
            raise InputError(f"{key} in {path} must be true or false, not the text {config[key]!r}.")
