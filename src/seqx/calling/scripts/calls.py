"""Sends every call of a scripted function or method to its graph's `Program`, wherever the callee is kept."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from seqx.calling.arguments import signature_of
from seqx.calling.scripts.operators import Untranslatable
from seqx.calling.scripts.places import builtin
from seqx.calling.scripts.program import Program

Enter = Callable[[nn.Module, Any], None]
Leave = Callable[[nn.Module, Any, Any], None]


@dataclass
class _Running:
    programs: dict[Any, Program] = field(default_factory=dict)
    watched: dict[int, tuple[nn.Module, Enter, Leave]] = field(default_factory=dict)  # by the compiled module's hash

    def function(self, function: Any, *arguments: Any) -> Any:
        return self._program(function, function)(*arguments)

    def method(self, owner: Any, name: str, *arguments: Any) -> Any:
        if not isinstance(owner, torch.ScriptObject):
            raise Untranslatable("calls a method of a scripted class. Make that object a module, or a local variable")
        program = self._program((hash(owner), name), owner._get_method(name))
        if name != "forward" or hash(owner) not in self.watched:
            return program(owner, *arguments)
        module, enter, leave = self.watched[hash(owner)]
        enter(module, arguments)
        result = program(owner, *arguments)
        leave(module, arguments, result)
        return result

    def _program(self, key: Any, callee: Any) -> Program:
        if key not in self.programs:
            self.programs[key] = Program(callee, self.method)
        return self.programs[key]


_running: ContextVar[_Running | None] = ContextVar("scripts", default=None)


@contextmanager
def as_python() -> Iterator[None]:
    """Within the block, and in this thread alone, TorchScript's own interpreter is not used."""
    with ExitStack() as stack:
        stack.callback(_running.reset, _running.set(_Running()))
        for kind in (torch.ScriptFunction, torch.ScriptMethod):  # type: ignore[attr-defined]
            stack.enter_context(patch.object(kind, "__call__", _redirected(kind.__call__)))
        yield


def _redirected(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (running := _running.get()) is None:
            return compiled(callee, *args, **kwargs)
        is_method = isinstance(callee, torch.ScriptMethod)
        bound = signature_of(callee).bind(*args, **kwargs)
        bound.apply_defaults()
        declared = callee.schema.arguments[is_method:]
        arguments = [_as_declared(value, a.type) for value, a in zip(bound.arguments.values(), declared, strict=True)]
        if is_method:
            return running.method(callee.owner, callee.name, *arguments)
        return running.function(callee, *arguments)

    return call


def _as_declared(value: Any, kind: Any) -> Any:
    """What TorchScript makes of an argument from Python. It copies containers."""
    if value is None:
        return None
    if isinstance(kind, torch.OptionalType):
        return _as_declared(value, kind.getElementType())
    if isinstance(kind, torch.FloatType):
        return value if isinstance(value, float) else value * 1.0
    if isinstance(kind, torch.ListType):
        return [value] if isinstance(value, int | float) else builtin("list")(value)
    if isinstance(kind, torch.DictType):
        return dict(value)
    return value._c if isinstance(value, torch.jit.ScriptModule) else value


@contextmanager
def around_calls(model: nn.Module, enter: Enter, leave: Leave) -> Iterator[None]:
    """Forward hooks on every module, the scripted ones too, which take none from Python."""
    running = _running.get() or _Running()
    with ExitStack() as stack:
        stack.callback(running.watched.clear)
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                running.watched[hash(module._c)] = module, enter, leave
            else:
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(leave))
        yield
