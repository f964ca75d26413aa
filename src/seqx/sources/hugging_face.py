"""Fetches folders from the Hugging Face hub, and builds their models through transformers."""

import re
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from seqx.errors import InputError
from seqx.sources.arguments import as_number
from seqx.sources.chat_files import TEMPLATE_FILES
from seqx.sources.checkpoints import Checkpoint, read_checkpoint
from seqx.sources.configs import Config
from seqx.sources.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SUFFIXES, file_in, is_standard
from seqx.sources.options import SourceOptions
from seqx.sources.stored_types import is_plain_float, refuse_quantised
from seqx.sources.user_code import blaming
from seqx.sources.weights import is_optional, load_weights, refuse_mismatch, unexpected

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("config.json", "generation_config.json", *TEMPLATE_FILES),
)
# Eager attention is plain PyTorch. It also overrules a config that names a kernel to download and run.
_BUILD = {"dtype": torch.float32, "attn_implementation": "eager"}


def is_hub_id(text: str) -> bool:
    """OWNER/NAME, unless it looks like a mistyped path, which must not be sent anywhere."""
    is_file_name = text.lower().endswith((".py", ".json", ".onnx", ".npz", *SUFFIXES))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", text)) and not is_file_name and not Path(text).parent.exists()


def _download(hub_id: str, *patterns: str, revision: str | None = None) -> Path:
    hub = _extra("huggingface_hub", f"Downloading {hub_id}")
    with blaming(f"download {hub_id}", "No folder has that name either."):
        return Path(hub.snapshot_download(hub_id, allow_patterns=list(patterns), revision=revision))


def download_tokenizer(hub_id: str) -> Path:
    return _download(hub_id, *_TOKENIZER_FILES)


def download_adapter(hub_id: str) -> Path:
    return _download(hub_id, *_TOKENIZER_FILES, ADAPTER_CONFIG, *ADAPTER_WEIGHTS)


def download_model(hub_id: str, options: SourceOptions, revision: str | None = None) -> Path:
    wanted = [*_TOKENIZER_FILES, ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *(["*.py"] if options.trust_code else [])]
    if options.untrained or options.weights:
        return _download(hub_id, *wanted, revision=revision)
    folder = _download(hub_id, *wanted, "model*.safetensors", "model.safetensors.index.json", revision=revision)
    if any(folder.glob("model*.safetensors")):
        return folder
    return _download(hub_id, "pytorch_model*.bin", "pytorch_model.bin.index.json", revision=revision)


def build_with_transformers(saved: Config, checkpoint: Checkpoint | None, options: SourceOptions) -> nn.Module:
    """The model that the config names, with random weights if there is no checkpoint."""
    transformers = _extra("transformers", f"The model type {saved.fields['model_type']!r}")
    origin = saved.path.parent if saved.path else saved.fields["model_type"]
    class_name = (saved.fields.get("architectures") or ["AutoModelForCausalLM"])[0]
    auto_classes = [name for name in saved.fields.get("auto_map", {}) if name.startswith("AutoModel")]
    if auto_classes and not options.trust_code:
        raise InputError(f"{origin} comes with its own Python code. If you trust that code, pass --trust-code.")
    if auto_classes:
        class_name = "AutoModelForCausalLM" if "AutoModelForCausalLM" in auto_classes else auto_classes[0]
    with blaming(f"load {origin} with transformers"):
        config, kind = _config(transformers, saved, options), getattr(transformers, class_name)

        def untrained() -> Any:
            if class_name.startswith("Auto"):
                return kind.from_config(config, trust_remote_code=options.trust_code, **_BUILD)
            return kind._from_config(config, **_BUILD)

        if checkpoint is None:
            return untrained()
        is_its_own_format = is_standard(checkpoint.files[-1]) or "transformers_weights" in saved.fields
        if options.weights or options.weights_key or not is_its_own_format:
            load_weights(model := untrained(), checkpoint, options)
            return model
        if class_name.startswith("Auto") or not all(map(is_plain_float, checkpoint.tensors.values())):
            with torch.device("meta"):
                empty = untrained()
            refuse_quantised(checkpoint.tensors, _slots(empty), str(checkpoint.path))
            kind, config = type(empty), empty.config
        return _from_pretrained(kind, config, checkpoint, options)


def _config(transformers: ModuleType, saved: Config, options: SourceOptions) -> Any:
    if saved.path is None:
        config = transformers.AutoConfig.for_model(**saved.fields)
    else:
        # Code that comes with a config is found through its folder.
        place = saved.path.parent if saved.path.name == "config.json" else saved.path
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=options.trust_code)
    if unknown := [name for name in options.arguments if not hasattr(config, name)]:
        raise InputError(f"{type(config).__name__} has no setting {', '.join(unknown)}.")
    for name, value in options.arguments.items():
        old = getattr(config, name)
        if isinstance(old, transformers.PreTrainedConfig) and isinstance(value, dict):
            old.update(value)
        else:
            setattr(config, name, as_number(value, type(old)) if type(old) in (int, float) else value)
    return config


def _slots(model: Any) -> dict[str, Tensor]:
    """A model's tensors by the names under which transformers takes them: with or without the base's prefix."""
    slots, prefix = dict(model.named_buffers()) | model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    return {key: slot for name, slot in slots.items() for key in (name, name.removeprefix(prefix), prefix + name)}


def _from_pretrained(kind: Any, config: Any, checkpoint: Checkpoint, options: SourceOptions) -> nn.Module:
    tensors = dict(checkpoint.tensors)
    for extra in filter(None, (file_in(checkpoint.path.parent, name) for name in type(config).extra_files)):
        tensors |= read_checkpoint(extra).tensors
    # Given a folder, transformers would choose the files itself, and load an adapter if peft is installed.
    model, report = kind.from_pretrained(
        None, config=config, state_dict=tensors, output_loading_info=True, ignore_mismatched_sizes=True, **_BUILD
    )
    # It would carry on with random values in their place.
    missing = sorted(name for name in report["missing_keys"] if not is_optional(name))
    extra_names = unexpected(sorted(report["unexpected_keys"]), str(checkpoint.path), options)
    refuse_mismatch(str(checkpoint.path), missing, sorted(report["mismatched_keys"]), extra_names)
    return model


def _extra(package: str, purpose: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(f"{purpose} needs {package}: pip install 'seqx[transformers]'") from error
