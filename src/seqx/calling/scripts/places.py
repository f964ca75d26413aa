"""Gives each node of a graph a Python frame at the line it was compiled from. Capture knows code by its frames."""

import ast
import builtins
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from seqx.calling.scripts.graphs import Node

# Capture takes code with these globals for the model's, and puts its own `range` and `len` among them.
_MODEL: dict[str, Any] = {"__name__": "<TorchScript>", "__builtins__": builtins}
_LIBRARY: dict[str, Any] = {"__name__": "torch", "__builtins__": builtins}

_CALL = "def scripted(function, args): return function(*args)"
_LOOP = """def scripted(items, step, values):
    for item in items:
        if not step(values, item):
            break"""

# A script has one line for a node. A trace has a stack, innermost first.
_LINE = re.compile(r'^\s*File "(.+)", line (\d+)|^(\S.*)\((\d+)\): \S+$', re.MULTILINE)
_IN_TORCH = re.compile(r"(?:-packages|^)[/\\]torch[/\\]")


def builtin(name: str) -> Any:
    """A built-in, as the model's code has it now."""
    return _MODEL.get(name) or getattr(builtins, name)


def users_line(node: Node) -> tuple[str, int] | None:
    """None for a node of PyTorch's own code."""
    lines = [(a or c, int(b or d)) for a, b, c, d in _LINE.findall(node.sourceRange())]
    own = str(Path(torch.__file__).parent)
    return next((line for line in lines if not line[0].startswith((own, "<")) and not _IN_TORCH.search(line[0])), None)


class Place:
    """`column` tells apart the nodes of one line."""

    def __init__(self, line: tuple[str, int] | None, column: int) -> None:
        self._line, self._column = line, column

    def __str__(self) -> str:
        return f"{Path(self._line[0]).name}:{self._line[1]}" if self._line else "A scripted module"

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._call(function, args)

    @cached_property
    def _call(self) -> Callable[..., Any]:
        return self._compiled(_CALL, _MODEL if self._line else _LIBRARY)

    @cached_property
    def loop(self) -> Callable[..., None]:
        """Capture compares `values` between steps, as it does the variables of a loop in Python."""
        return self._compiled(_LOOP, _MODEL)

    def _compiled(self, template: str, namespace: dict[str, Any]) -> Callable[..., Any]:
        file, line = self._line or ("TorchScript", 1)
        tree = ast.parse(template)
        for part in ast.walk(tree):
            vars(part).update(lineno=line, end_lineno=line, col_offset=self._column, end_col_offset=self._column + 1)
        return FunctionType(compile(tree, file, "exec").co_consts[0], namespace)
