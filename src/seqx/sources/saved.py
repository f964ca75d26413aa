"""Builds the model that a folder or a checkpoint holds, and finds the adapters that go with it."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from seqx.errors import InputError
from seqx.sources.adapters import read_adapter_config
from seqx.sources.arguments import construct, with_numbers
from seqx.sources.builtin import build_from_checkpoint, is_seqx_layout, mamba_sizes
from seqx.sources.checkpoints import Checkpoint, read_checkpoint
from seqx.sources.configs import Config, read_config
from seqx.sources.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    checkpoints_in,
    file_in,
    holds_adapter,
    is_standard,
)
from seqx.sources.hugging_face import build_with_transformers, download_model, is_hub_id
from seqx.sources.mamba_configs import as_hugging_face, mamba_settings
from seqx.sources.options import SourceOptions
from seqx.sources.source import Source
from seqx.sources.user_code import as_script, blaming

_MEAN_THEIR_FOLDER = ("config.json", ADAPTER_CONFIG, *ADAPTER_WEIGHTS)


def load_saved(path: Path, options: SourceOptions, adapters_above: tuple[Path, ...] = ()) -> Source:
    folder = path if path.is_dir() else path.parent
    path = folder if path.name.lower() in _MEAN_THEIR_FOLDER else path
    if path != folder or not holds_adapter(folder) or checkpoints_in(folder):
        return _load_model(folder, path, options)
    if options.weights and file_in(folder, "config.json"):
        base = _load_model(folder, path, replace(options, ignore_adapter=True))
    else:
        adapters_above = (*adapters_above, folder.resolve())
        base = load_saved(_base_of(folder, options, adapters_above), options, adapters_above)
    return replace(base, adapters=(*base.adapters, folder), folders=(folder, *base.folders))


def adapter_beside(folder: Path, checkpoint: Checkpoint | None, options: SourceOptions) -> tuple[Path, ...]:
    """A folder's adapter belongs to that folder's one checkpoint. Any other may have it merged already."""
    if checkpoint is None or options.ignore_adapter or not holds_adapter(folder):
        return ()
    path = checkpoint.path
    is_its_own = path.parent.samefile(folder) and (
        is_standard(path) or set(checkpoints_in(folder)) <= {*checkpoint.files}
    )
    is_named = options.adapter is not None and folder.samefile(options.adapter)
    if not (is_its_own or is_named):
        raise InputError(
            f"{folder} holds an adapter, which may or may not belong on {path}.\n"
            f"Merge it with --adapter {folder}, or leave it out with --ignore-adapter."
        )
    return (folder,)


def _base_of(folder: Path, options: SourceOptions, adapters: tuple[Path, ...]) -> Path:
    file, fields = read_adapter_config(folder)
    name = fields.get("base_model_name_or_path")
    if isinstance(name, str) and name:
        # A relative path starts where the training ran, which is often the adapter's parent.
        for start in (Path(), folder.parent, folder):
            if (base := start / Path(name).expanduser()).exists() and base.resolve() not in adapters:
                return base
        if is_hub_id(name) and (base := download_model(name, options, fields.get("revision"))) not in adapters:
            return base
    problem = f"names the base model {name}, whose weights are not there" if name else "names no base model"
    raise InputError(f"{file} {problem}.\nName the base as the SOURCE, and add --adapter {folder}")


def _load_model(folder: Path, path: Path, options: SourceOptions) -> Source:
    config, options = read_config(folder, options)
    if options.weights or options.untrained:
        if not (config.names_a_model or mamba_settings(config.fields, {})):
            raise InputError(
                f"{path} is read as a checkpoint, since no config.json names its model. "
                "So it takes neither --weights nor --untrained."
            )
    elif path == folder and isinstance(named := config.fields.get("transformers_weights"), str):
        path = file_in(folder, Path(named).name) or folder
    with as_script(""):
        checkpoint = None if options.untrained else read_checkpoint(options.weights or path, options.trust_code)
    folders = tuple(dict.fromkeys([folder, checkpoint.path.parent] if checkpoint else [folder]))
    adapters = tuple(found for place in folders for found in adapter_beside(place, checkpoint, options))
    model, notes = _build(config, checkpoint, options)
    files = checkpoint.files if checkpoint else ()
    if config.names_a_model:
        files += tuple(f for f in folder.iterdir() if f.suffix.lower() in (".json", ".py", ".safetensors", ".bin"))
    return Source(model, notes, (*files, *filter(None, [config.path])), folders=folders, adapters=adapters)


def _build(config: Config, checkpoint: Checkpoint | None, options: SourceOptions) -> tuple[nn.Module, tuple[str, ...]]:
    if checkpoint and checkpoint.module is not None and not options.weights:
        return checkpoint.module, ()
    if checkpoint and (not config.names_a_model or ("auto_map" not in config.fields and is_seqx_layout(checkpoint))):
        return build_from_checkpoint(checkpoint, options, config.fields)
    with blaming(f"understand {config.path or 'the settings'}"):
        mamba = mamba_settings(config.fields, options.arguments)
    if mamba is None:
        if checkpoint and config.fields["model_type"] in ("mamba", "falcon_mamba") and config.path is None:
            config = Config(None, as_hugging_face(mamba_sizes(checkpoint, options)) | config.fields)
        return build_with_transformers(config, checkpoint, options), ()
    if checkpoint is None:
        return construct(mamba[0], with_numbers(mamba[1])), ()
    return build_from_checkpoint(checkpoint, replace(options, arguments={}), config.fields, mamba)
