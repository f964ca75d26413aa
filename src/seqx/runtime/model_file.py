"""What can be learnt of an exported file without loading its weights."""

import hashlib
import mmap
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from seqx.errors import InputError
from seqx.runtime import wire
from seqx.runtime.files import PathLike, model_bytes
from seqx.runtime.manifest import METADATA_KEY, Manifest
from seqx.runtime.onnx_wire import ENTRY_KEY, ENTRY_VALUE, FUSED_DOMAIN, MODEL_GRAPH, MODEL_METADATA, MODEL_OPSET

_SAMPLES, _SAMPLE_BYTES = 128, 1 << 16


@dataclass(frozen=True)
class ModelFile:
    path: Path
    manifest: Manifest
    size: int  # in bytes, with the weights that are kept beside it
    torchscript: bool
    fused: bool  # the graph imports the domain of the fused ops
    fingerprint: str  # tells this model from others, whatever its path


def read_manifest(path: PathLike) -> Manifest:
    """The manifest of an ONNX or TorchScript file."""
    return read_model_file(path).manifest


def read_model_file(path: PathLike) -> ModelFile:
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a folder or a device, not a model file.")
        with path.open("rb") as file:
            magic = file.read(32)
            if not magic:
                raise InputError(f"{path} is empty.")
            if magic.startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
            torchscript = magic.startswith(b"PK\x03\x04")
            text, fused = (_archived_manifest(file, path), False) if torchscript else _onnx_header(file, path)
            fingerprint = _fingerprint(file, text)
        size = model_bytes(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        return ModelFile(path, Manifest.from_json(text), size, torchscript, fused, fingerprint)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _onnx_header(file: BinaryIO, path: Path) -> tuple[bytes, bool]:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            top = list(wire.fields(data))
            if not any(field.number == MODEL_GRAPH for field in top):
                raise ValueError("no graph")
            keyed = {
                (field.number, *wire.values(data, field, ENTRY_KEY)): field
                for field in top
                if field.number in (MODEL_OPSET, MODEL_METADATA)
            }
            entry = keyed.get((MODEL_METADATA, METADATA_KEY.encode()))
            if entry is None:
                raise InputError(f"{path} has no seqx manifest: it was not written by `seqx export`, or is cut short.")
            return b"".join(wire.values(data, entry, ENTRY_VALUE)), (MODEL_OPSET, FUSED_DOMAIN) in keyed
        except ValueError as error:
            # Every ONNX writer begins with the IR version, which is field 1.
            if isinstance(error, wire.CutShort) and data[0] == 8:
                raise InputError(f"{path} is cut short. Copy or export it again.") from error
            raise InputError(f"{path} is not an ONNX or TorchScript file.") from error


def _archived_manifest(file: BinaryIO, path: Path) -> bytes:
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.endswith(f"/extra/{METADATA_KEY}"):
                    return archive.read(name)
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is cut short or damaged. Copy or export it again.") from error
    raise InputError(f"{path} has no seqx manifest. If it is a checkpoint, run `seqx export` on it first.")


def _fingerprint(file: BinaryIO, manifest: bytes) -> str:
    """A hash of the manifest, whose recorded outputs depend on the weights, and of up to 8 MB spread over the file."""
    size = file.seek(0, 2)
    digest = hashlib.sha256(manifest)
    for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
        file.seek(start)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
