"""Finds a model's files in its folder, in whatever case their names are written."""

import re
from pathlib import Path

from seqx.errors import InputError
from seqx.sources.arguments import read_json

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SHARD = re.compile(r"(.*-)(\d+)(-of-)(\d+)(\.\w+)", re.IGNORECASE)
# What PEFT and transformers' Trainer leave beside the weights.
_NOT_THE_MODEL = re.compile(r"adapter_model|training_args|optimizer|scheduler|scaler|rng_state(_\d+)?", re.IGNORECASE)


def file_in(folder: Path, *names: str) -> Path | None:
    """The first of the names that the folder has."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
        if others := sorted(file for file in folder.glob("*") if file.name.lower() == name.lower() and file.is_file()):
            return others[0]
    return None


def holds_adapter(folder: Path) -> bool:
    return file_in(folder, ADAPTER_CONFIG, *ADAPTER_WEIGHTS) is not None


def is_standard(path: Path) -> bool:
    """Whether the weights are named as `save_pretrained` names them."""
    shard = _SHARD.fullmatch(path.name)
    return (shard[1][:-1] + shard[5] if shard else path.name).lower() in _STANDARD_NAMES


def checkpoints_in(folder: Path) -> list[Path]:
    """The checkpoint with a standard name, or else one file for each that there is."""
    if standard := file_in(folder, *_STANDARD_NAMES):
        return [standard]
    files = [file for file in folder.iterdir() if not _NOT_THE_MODEL.fullmatch(file.stem)]
    return sorted({shards(file)[0] for file in files if file.suffix.lower() in SUFFIXES})


def only_checkpoint(folder: Path) -> Path:
    found = checkpoints_in(folder)
    if not found and holds_adapter(folder):
        raise InputError(f"{folder} holds an adapter, not a model's weights. Give it with --adapter.")
    # These may as well be example inputs, so they count only where nothing else does.
    found = found or sorted(file for file in folder.iterdir() if file.suffix.lower() == ".npz")
    if not found:
        raise InputError(f"{folder} holds no checkpoint ({', '.join(SUFFIXES)}).")
    if len(found) > 1:
        raise InputError(f"{folder} holds several checkpoints. Name one of: {', '.join(f.name for f in found[:8])}.")
    return found[0]


def shards(path: Path) -> list[Path]:
    """All the files of the checkpoint that an index, a shard or a whole file stands for."""
    if path.suffix.lower() == ".json":
        return _beside(path, _indexed(path))
    if shard := _SHARD.fullmatch(path.name):
        stem, number, of, count, suffix = shard.groups()
        if 1 <= int(number) <= int(count) < 100_000:
            return _beside(path, [f"{stem}{n:0{len(number)}}{of}{count}{suffix}" for n in range(1, int(count) + 1)])
    for index in sorted(path.parent.glob("*")):
        if index.name.lower().endswith(f"{path.suffix.lower()}.index.json") and path in (files := shards(index)):
            return files
    return [path]


def _indexed(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or any(not isinstance(n, str) or Path(n).name != n for n in files.values()):
        raise InputError(f"{index} is no index of shards: it needs a weight_map that names files beside it.")
    return sorted(set(files.values()))


def _beside(path: Path, names: list[str]) -> list[Path]:
    return [file_in(path.parent, name) or path.with_name(name) for name in names]
