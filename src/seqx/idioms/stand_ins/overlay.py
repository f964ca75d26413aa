"""A package of stand-ins that lies over the installed one, if there is one, and takes all else from its files.

An installed `__init__` would import every kernel. So it is only read, for where each name comes from.
"""

import ast
import sys
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from seqx.idioms.stand_ins.listing import Contents


def overlay(package: str, contents: Contents, folder: Path | None) -> str:
    """Puts it into `sys.modules`, and returns the name that it has there."""
    root = next(name for copy in count() if (name := f"{package}_stand_in{copy or ''}") not in sys.modules)

    def module(parts: tuple[str, ...]) -> ModuleType:
        name = ".".join((root, *parts))
        if name not in sys.modules:
            sys.modules[name] = _module(name, folder and folder.joinpath(*parts))
            if parts:
                setattr(module(parts[:-1]), parts[-1], sys.modules[name])
        return sys.modules[name]

    for name, members in contents.items():
        vars(module(tuple(name.split(".")[1:]))).update(members)
    return root


def _module(name: str, place: Path | None) -> ModuleType:
    module = module_from_spec(ModuleSpec(name, None, is_package=True))
    module.__file__ = "seqx's stand-in"  # An ImportError for a missing name quotes this.
    if place and place.is_dir():
        module.__path__.append(str(place))
    file = place and (place / "__init__.py" if place.is_dir() else place.with_suffix(".py"))
    if file and file.is_file():
        vars(module)["__getattr__"] = partial(_from_installed, name, file)
    return module


def _from_installed(module: str, file: Path, name: str) -> Any:
    statement = _bindings(file).get(name)
    if statement is None or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if not isinstance(statement, ast.ImportFrom):
        return getattr(_run(module, file), name)
    original = next(alias.name for alias in statement.names if (alias.asname or alias.name) == name)
    if statement.module is None and statement.level == 1:  # a submodule, which the import statement goes on to load
        raise AttributeError(name)
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    namespace = {"__name__": module, "__package__": package}
    return getattr(__import__(statement.module or "", namespace, None, [original], statement.level), original)


@cache
def _bindings(file: Path) -> dict[str, ast.stmt]:
    """The statement that gives each of a file's global names."""
    found: dict[str, ast.stmt] = {}
    for statement in ast.parse(file.read_bytes()).body:
        if isinstance(statement, ast.ImportFrom):
            found |= {alias.asname or alias.name: statement for alias in statement.names}
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name] = statement
        elif isinstance(statement, ast.Assign):
            found |= {target.id: statement for target in statement.targets if isinstance(target, ast.Name)}
    return found


@cache
def _run(module: str, file: Path) -> ModuleType:
    """The installed file itself, beside the stand-in for it."""
    name = f"{module}.installed" if file.stem == "__init__" else f"{module}_installed"
    spec = spec_from_file_location(name, file, submodule_search_locations=None)
    assert spec
    assert spec.loader
    real = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(real)
    return real
