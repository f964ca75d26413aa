"""Imports and runs the user's code, and turns its failures into errors that point at the line."""

import random
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

import seqx
from seqx.errors import InputError, SeqxError

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(seqx.__file__).parent), "<")


@contextmanager
def blaming(action: str, fix: str = "") -> Iterator[None]:
    """Report any failure in the block as an InputError, with the innermost line that the user wrote."""
    try:
        yield
    except SeqxError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
        cause = str(error).strip().partition("\n")[0]
        lines = [f"Cannot {action}: {type(error).__name__}: {cause}"]
        lines += [f"  {frame.filename}:{frame.lineno}: {frame.line}" for frame in own[-1:]]
        if "relative import" in cause:
            fix = "Name it as package.module:Name, from the folder that holds the package."
        raise InputError("\n".join([*lines, fix]).strip()) from error


@contextmanager
def seeded() -> Iterator[None]:
    """Fix every global generator, so that the same source gives the same model in every process."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            np.random.seed(0)
            random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def as_script(place: str) -> Iterator[None]:
    """Give code the path and arguments that `python FILE.py` or `python -m MODULE` would."""
    folder = str(Path(place).resolve().parent if place.lower().endswith(".py") else Path.cwd())
    arguments, sys.argv = sys.argv, [place]
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv = arguments
        # Last, not gone: `forward` may still import a neighbour, but none may shadow a library that seqx loads later.
        if folder in sys.path:
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def import_place(place: str) -> ModuleType:
    """Import FILE.py or package.module."""
    if place.lower().endswith(".py") and not Path(place).is_file():
        raise InputError(f"{place} does not exist.")
    with blaming(f"import {place}"):
        if place.lower().endswith(".py"):
            return _import_file(Path(place).resolve())
        return __import__(place, fromlist=["*"])  # Unlike importlib, this sees the stand-ins.


def _import_file(path: Path) -> ModuleType:
    # Its own name where that is free, so that a neighbour which imports it back gets the same classes.
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    spec = spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    # Compiled here, as a script is, so that no bytecode is left beside the file.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module


def find(module: ModuleType, name: str, place: str) -> Any:
    """Look up a name, which may be dotted."""
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            choices = get_close_matches(part, dir(found)) or [
                key
                for key, value in vars(module).items()
                if isinstance(value, type)
                and issubclass(value, torch.nn.Module)
                and value.__module__ == module.__name__
            ]
            problem = f"{place} has no {name!r}." if name else f"Say which model: {place}:NAME."
            raise InputError(f"{problem} It has: {', '.join(choices)}." if choices else problem)
        found = getattr(found, part)
    return found
