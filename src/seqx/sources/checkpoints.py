"""Reads the tensors out of checkpoint files, without running code that is stored in them."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from seqx.errors import InputError
from seqx.runtime.files import read_arrays
from seqx.sources.folders import only_checkpoint, shards
from seqx.sources.user_code import blaming

_TRUST = "If you trust the file, pass --trust-code. Otherwise save model.state_dict() in its place."


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]  # nested containers flattened into dotted names
    files: tuple[Path, ...]
    module: nn.Module | None = None  # set where the file is a whole model, pickled or scripted


def read_checkpoint(path: Path, trust_code: bool = False) -> Checkpoint:
    """Read a file, a set of shards or a folder. The tensors are mapped from the files where the format allows."""
    if path.is_dir():
        path = only_checkpoint(path)
    files = shards(path)
    contents = [_read_file(file, trust_code) for file in files]
    tensors = {name: tensor for content in contents for name, tensor in _flatten(content)}
    module = contents[0] if isinstance(contents[0], nn.Module) else None
    if not tensors and not isinstance(module, torch.jit.ScriptModule):  # a frozen one has them in its code
        raise InputError(f"{path} holds no weights." + ("" if trust_code else f" It may be a pickled model. {_TRUST}"))
    return Checkpoint(path, tensors, (path, *files), module)


def _read_file(path: Path, trust_code: bool) -> Any:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    with blaming(f"read {path}", "The file may be cut short, or may not be a checkpoint."):
        with path.open("rb") as file:
            head = file.read(40)
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        # A safetensors file starts with the length of its JSON header.
        if head[4:9] == b"\0\0\0\0{":
            return load_file(path)
        if not head.startswith((b"PK", b"\x80")):
            raise InputError(f"{path} is {'neither a safetensors nor a PyTorch checkpoint' if head else 'empty'}.")
        zipped = head.startswith(b"PK")
        if zipped:
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
            if any(name.endswith("/constants.pkl") for name in members):
                if not trust_code:
                    raise InputError(f"{path} is TorchScript, which is a program and not just weights.\n{_TRUST}")
                return torch.jit.load(path, map_location="cpu")
            if all(name.lower().endswith(".npy") for name in members):
                return _read_numpy(path)
            if not any(name.endswith("/data.pkl") for name in members):
                raise InputError(f"{path} is a zip archive, but neither a PyTorch checkpoint nor a NumPy .npz file.")
        if not trust_code:
            return _unpickle_weights(path, zipped)
    with blaming(f"unpickle {path}", "Its classes must be importable from the current folder."):
        return _unpickle(path, zipped, weights_only=False)


def _read_numpy(path: Path) -> dict[str, Tensor]:
    arrays = read_arrays(path)
    assert isinstance(arrays, dict)
    return {
        name: torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
        for name, array in arrays.items()
        if array.dtype.kind in "biufc"  # Text is a remark, never a weight.
    }


def _unpickle(path: Path, zipped: bool, *, weights_only: bool) -> Any:
    return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=zipped)


class _Skipped:
    """Takes the place of a pickled class or function. It accepts anything and does nothing."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _plain_dict(*args: Any) -> OrderedDict[Any, Any]:
    return OrderedDict()


class _SkippedDict:
    """PyTorch's restricted unpickler sets items only on built-in dicts."""

    __new__ = _plain_dict  # type: ignore[assignment]


def _unpickle_weights(path: Path, zipped: bool) -> Any:
    """Training scripts save their arguments and metrics beside the weights. Those are skipped, never imported."""
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} uses a pickle protocol that PyTorch cannot read safely.\n{_TRUST}") from error
    # One class for each name, since PyTorch keeps its allow-list by identity.
    substitutes: list[Any] = [
        (type("Skipped", (_SkippedDict if name.lower().endswith("dict") else _Skipped,), {}), name) for name in foreign
    ]
    try:
        with torch.serialization.safe_globals(substitutes):
            return _unpickle(path, zipped, weights_only=True)
    except pickle.UnpicklingError as error:
        names = f" ({', '.join(sorted(foreign)[:3])})" if foreign else ""
        raise InputError(f"{path} cannot be read without running pickled code{names}.\n{_TRUST}") from error


def _flatten(content: Any, name: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, Tensor):
        yield name, content.detach()
    elif isinstance(content, Mapping | list | tuple) and id(content) not in parents:
        for key, value in content.items() if isinstance(content, Mapping) else enumerate(content):
            yield from _flatten(value, f"{name}.{key}" if name else str(key), (*parents, id(content)))
