"""Answers import statements for the GPU-only packages with the stand-ins.

Those have names of their own in `sys.modules`. A library that probes for the packages with `importlib`, as
transformers does, therefore still learns the truth and keeps to its own PyTorch path.
"""

import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from seqx.idioms.stand_ins import mamba_contents
from seqx.idioms.stand_ins.fla import contents as fla_contents
from seqx.idioms.stand_ins.overlay import overlay

_CONTENTS = {
    "mamba_ssm": mamba_contents.contents,
    "causal_conv1d": mamba_contents.contents,
    "fla": fla_contents.contents,
}
# Its releases compute different things from the same weights, so an installed one is followed.
_DIFFERS_BY_RELEASE = "Mamba3"


def _origin(package: str) -> Path | None:
    """A file of the package that an ordinary import would find."""
    spec = find_spec(package)
    if spec is None:
        return None
    if spec.origin:
        return Path(spec.origin)
    return next((file for folder in spec.submodule_search_locations or () for file in Path(folder).glob("*.py")), None)


def _is_the_users(package: str) -> bool:
    """A module made by hand is followed, and so is a copy that pip did not install, since it may have been edited."""
    if package in sys.modules and not getattr(sys.modules[package], "__spec__", None):
        return True
    if (origin := _origin(package)) is None:
        return False
    in_site = not {"site-packages", "dist-packages"}.isdisjoint(origin.parts)
    return not in_site and not any(origin.parent.parent.glob(f"{package}[-_]*.dist-info"))


@cache
def _root(package: str, origin: Path | None) -> str:
    contents = {
        module: {name: value for name, value in members.items() if not (origin and name == _DIFFERS_BY_RELEASE)}
        for module, members in _CONTENTS[package]().items()
        if module.partition(".")[0] == package
    }
    return overlay(package, contents, origin and origin.parent)


@contextmanager
def installed() -> Iterator[None]:
    """Within the block, import statements for the GPU-only packages give the stand-ins."""
    ordinary_import = builtins.__import__

    def import_or_stand_in(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package = name.partition(".")[0]
        if level or package not in _CONTENTS:
            return ordinary_import(name, globals, locals, fromlist, level)
        importer = str((globals or {}).get("__name__")).partition(".")[0]
        if importer in ("transformers", *_CONTENTS) or _is_the_users(package):
            return ordinary_import(name, globals, locals, fromlist, level)
        root = _root(package, _origin(package))
        try:
            return ordinary_import(root + name.removeprefix(package), globals, locals, fromlist, 0)
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] != root:
                raise
            missing = package + str(error.name).removeprefix(root)
            raise ModuleNotFoundError(f"seqx has no stand-in for {name}", name=missing) from None

    builtins.__import__ = import_or_stand_in
    try:
        yield
    finally:
        builtins.__import__ = ordinary_import
