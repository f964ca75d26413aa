"""Tells the kinds of SOURCE apart, and builds each into a module that is ready to run."""

import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from seqx.calling.precision import widen
from seqx.errors import InputError
from seqx.idioms import stand_ins
from seqx.sources.adapters import Adapter, read_adapter
from seqx.sources.arguments import construct, read_json
from seqx.sources.chat_files import chat_settings
from seqx.sources.checkpoints import read_checkpoint
from seqx.sources.end_tokens import end_tokens
from seqx.sources.folders import file_in
from seqx.sources.hugging_face import download_adapter, download_model, download_tokenizer, is_hub_id
from seqx.sources.lora import merge
from seqx.sources.options import SourceOptions
from seqx.sources.saved import adapter_beside, load_saved
from seqx.sources.source import Source
from seqx.sources.user_code import as_script, blaming, find, import_place, seeded
from seqx.sources.weights import listing, load_weights

_REFERENCE = re.compile(r"(?P<place>.+\.(?i:py)|[\w.]+):(?P<name>[\w.]*)")
_UNTRAINED = "The weights are untrained: seeded random values."


def load_source(source: str, options: SourceOptions | None = None) -> Source:
    """Load FILE.py:Name, package.module:Name, a Hugging Face folder or id, or a built-in architecture's checkpoint."""
    options = options or SourceOptions()
    if options.weights and options.untrained:
        raise InputError("Give either --weights or --untrained, not both.")
    named = None if options.adapter is None else _find_adapter(options.adapter)
    with seeded(), stand_ins.installed():
        loaded = _load(source, replace(options, adapter=str(named) if named else None))
    if named:
        loaded = replace(loaded, adapters=(*loaded.adapters, named), folders=(named, *loaded.folders))
    loaded = _merged(_in_float32(loaded), options)
    # One pass with no temporary copy. Infinity is left alone, since models use it in masks.
    weights = loaded.model.named_parameters()
    if damaged := [name for name, w in weights if w.is_floating_point() and w.numel() and w.max().isnan()]:
        raise InputError(f"These weights hold NaN: {listing(damaged)}. Use a checkpoint from before training diverged.")
    beside = filter(None, (file_in(folder, "tokenizer.json") for folder in loaded.folders))
    tokenizer = _find_tokenizer(options.tokenizer) if options.tokenizer else next(beside, None)
    with blaming("read the end tokens from the tokenizer's files"):
        ends = end_tokens(loaded.model, loaded.folders, tokenizer)
    notes = loaded.notes + ((_UNTRAINED,) if options.untrained else ())
    return _with_chat(replace(loaded, notes=notes, tokenizer=tokenizer, end_tokens=ends))


def _with_chat(source: Source) -> Source:
    """A model can do everything but chat without its template, so a bad one does not stop the export."""
    try:
        return replace(source, chat=chat_settings(source.folders, source.tokenizer))
    except InputError as error:
        return replace(source, notes=(*source.notes, f"The file cannot chat. {error}"))


def _in_float32(source: Source) -> Source:
    model, notes = source.model, source.notes
    while isinstance(model, nn.DataParallel) or hasattr(model, "_orig_mod"):
        model = next(model.children())
    notes += widen(model)
    if others := {str(w.dtype) for w in model.parameters() if w.is_floating_point() and w.dtype != torch.float32}:
        notes += (f"The model was converted from {', '.join(sorted(others))} to float32.",)
        model.float()
    model.cpu().eval()
    return replace(source, model=model, notes=notes)


def _merged(source: Source, options: SourceOptions) -> Source:
    done: list[Adapter] = []
    for folder in source.adapters:
        adapter = read_adapter(folder, options.trust_code)
        source = replace(source, files=source.files + adapter.files)
        if not any(map(adapter.is_same_as, done)):
            merge(source.model, adapter)
            done.append(adapter)
            source = replace(source, notes=(*source.notes, f"Merged the LoRA adapter in {folder.resolve().name}."))
    return source


def _load(source: str, options: SourceOptions) -> Source:
    path = Path(source).expanduser()
    if source.lower().endswith(".py"):
        return _from_code(str(path), "", options)
    if path.is_dir() or path.is_file():
        return load_saved(path, options)
    if reference := _REFERENCE.fullmatch(str(path)):
        return _from_code(reference["place"], reference["name"], options)
    if is_hub_id(source):
        return load_saved(download_model(source, options), options)
    raise InputError(
        f"{source} does not exist. A source is FILE.py:Name, package.module:Name, a checkpoint, "
        "or a Hugging Face folder or id."
    )


def _from_code(place: str, name: str, options: SourceOptions) -> Source:
    options = options.with_config_as_arguments()
    with as_script(place):
        module = import_place(place)
        target = find(module, name, place)
        if isinstance(target, nn.Module):
            if options.arguments:
                raise InputError(f"{name} is already built, so it takes no --arg.")
            model = target
        elif callable(target):
            if isinstance(target, type) and not (options.weights or options.untrained):
                raise InputError(f"{name} is a class, so it needs --weights FILE, or --untrained for random weights.")
            model = construct(target, options.arguments, _config_class(module, place, options.config_class))
        else:
            model = target
        if not isinstance(model, nn.Module):
            raise InputError(f"{name} gives a {type(model).__name__}, not a torch.nn.Module.")
        return _with_weights(Source(model, files=(Path(module.__file__ or place),)), options)


def _config_class(module: ModuleType, place: str, name: str | None) -> Any:
    if name is None:
        return None
    if reference := _REFERENCE.fullmatch(name):
        place, name = reference.groups()
        module = import_place(place)
    return find(module, name, place)


def _with_weights(source: Source, options: SourceOptions) -> Source:
    if options.weights is None:
        return source
    checkpoint = read_checkpoint(options.weights, options.trust_code)
    load_weights(source.model, checkpoint, options)
    folder = checkpoint.path.parent
    adapters = adapter_beside(folder, checkpoint, options)
    return replace(source, files=source.files + checkpoint.files, folders=(folder,), adapters=adapters)


def _find_adapter(place: str) -> Path:
    path = Path(place).expanduser()
    if not path.exists() and is_hub_id(place):
        return download_adapter(place)
    if not place or not path.exists():
        raise InputError(f"The adapter {place} does not exist.")
    if path.is_file() and not path.name.lower().startswith("adapter_"):
        raise InputError(f"--adapter takes the folder that PEFT saved, with its adapter_config.json, not {path}.")
    return path if path.is_dir() else path.parent


def _find_tokenizer(place: str) -> Path:
    path = Path(place).expanduser()
    if not path.exists() and is_hub_id(place):
        path = download_tokenizer(place)
    path = (file_in(path, "tokenizer.json") or path / "tokenizer.json") if path.is_dir() else path
    if "model" not in read_json(path):
        raise InputError(f"{path} is not a tokenizer.json of the tokenizers library.")
    return path
