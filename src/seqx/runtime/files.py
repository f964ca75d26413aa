"""Writing files so that a failure loses nothing, and reading NumPy's."""

import errno
import os
import re
import secrets
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from seqx.errors import InputError

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")  # NumPy's `tofile` gives no errno


def weights_beside(model: Path) -> Path:
    """Where a model of more than 2 GB keeps its weights."""
    return Path(f"{model}.data")


def model_bytes(model: Path) -> int:
    return sum(file.stat().st_size for file in (model, weights_beside(model)) if file.exists())


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a draft of `path` in a fresh folder beside it. On success, all that is in the folder moves into place.

    Until then an older file is untouched, whatever happens to the process. The main file moves last.
    """
    path = Path(path)
    drafting = False
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".seqx-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            drafting = True
            yield draft
            drafting = False
            _publish(draft, path.parent)
    except OSError as error:
        if error.errno is None and _SHORT_WRITE.fullmatch(str(error)):
            raise InputError(f"Cannot write {path}: there is no room for all of it.") from error
        if drafting and error.errno not in _NO_ROOM:
            raise  # the caller's own failure, which need not be about this file
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _publish(draft: Path, destination: Path) -> None:
    moves = {file: file.name for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft)}
    weights, spare = weights_beside(draft), None
    if weights.exists() and (destination / weights.name).exists():
        # Two renames would pair the old graph with the new weights for a moment. So a graph that reads a spare copy
        # goes first. The spare's name is as long as the true one, which keeps the protobuf valid.
        spare, interim = weights.with_suffix(f".{secrets.token_hex(2)}"), weights.with_suffix(".interim")
        shutil.copyfile(weights, spare)
        interim.write_bytes(draft.read_bytes().replace(weights.name.encode(), spare.name.encode()))
        moves = {spare: spare.name, interim: draft.name} | moves
    for file in moves:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
    for file, name in moves.items():
        file.replace(destination / name)
    if spare:
        (destination / spare.name).unlink()


def read_arrays(path: PathLike) -> np.ndarray | dict[str, np.ndarray]:
    """The array of a .npy file, or the named arrays of a .npz file. Pickled objects are refused."""
    try:
        with Path(path).open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else {name: np.asarray(loaded[name]) for name in loaded}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, TokenError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a whole .npy or .npz file of numbers.") from error
    except MemoryError as error:
        raise InputError(f"{path} declares arrays that do not fit in memory.") from error
