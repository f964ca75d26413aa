"""The ways by which a model's Python reaches the reader, other than through PyTorch's dispatcher."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from seqx.calling.namespaces import is_model_code
from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.loops.step_index import Step
from seqx.exporter.capture.sizes import SYMBOLIC
from seqx.exporter.capture.values.members import Turn, Turns
from seqx.exporter.capture.values.numbers import FORMS, Number, compute, held_by, is_number
from seqx.exporter.capture.values.paths import Paths
from seqx.exporter.capture.values.reading import ValueReader
from seqx.exporter.ir.dims import tidy

_CONVERSIONS = {"__int__", "__float__", "__index__", "__ceil__", "__floor__"}


class Hooks:
    """The rewritten code calls `paths`, `turns`, `value` and `call`."""

    def __init__(self, reader: ValueReader) -> None:
        self._reader, self._regions = reader, {number: region for region, number in reader.plan.regions.items()}

    def paths(self, number: int, names: tuple[str, ...]) -> Paths:
        return Paths(self._reader, self._regions[number], sys._getframe(1), names)

    def turns(self, items: Any) -> Iterator[Turn]:
        with patch.object(self._reader.plan, "asks_for_turns", True):
            found = iter(items)
        return found if isinstance(found, Turns) else map(Turn, found)

    def value(self, number: int, expression: Callable[[], Any]) -> Any:
        paths = Paths(self._reader, self._regions[number], sys._getframe(1), ())
        while paths.another():
            with paths:
                paths.leave(expression())
        return paths.result

    def call(self, function: Any, *args: Any) -> Any:
        reader, is_single = self._reader, len(args) == 1
        if not any(function is known for known in FORMS) or (is_single and function in (max, min)):
            return function(*args)
        if function is int and is_single and isinstance(args[0], torch.SymInt | Step):
            return args[0]
        numbers: list[Any] = [Number(reader, arg.tensor()) if isinstance(arg, Step) else arg for arg in args]
        if function not in (max, min):
            numbers = [reader.item(x) if reader.is_followed(x) and x.numel() == 1 else x for x in numbers]
        varies = any(isinstance(number, (Number, *SYMBOLIC)) for number in numbers)
        return (
            compute(reader, FORMS[function], *numbers)
            if varies and all(map(is_number, numbers))
            else function(*numbers)
        )

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._reader.plan.installed(self))
            stack.enter_context(patch.object(torch, "_check_with", self._checking(torch._check_with)))
            stack.enter_context(patch.object(torch.SymBool, "__bool__", self._testing(torch.SymBool.__bool__)))
            for kind in (torch.SymInt, torch.SymFloat, Step):
                for name in _CONVERSIONS & vars(kind).keys():
                    stack.enter_context(patch.object(kind, name, self._converting(getattr(kind, name))))
            yield

    def _converting(self, plainly: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def convert(value: Any) -> Any:
            varies = isinstance(value, Step) or (self._is_ours(value) and not value.node._expr.is_number)
            if varies and is_model_code(sys._getframe(1).f_globals):
                self._reader.take_call()
            return plainly(value)

        return convert

    def _is_ours(self, size: Any) -> bool:
        return size.node.shape_env is self._reader.sizes.env

    def _checking(self, plainly: Callable[..., None]) -> Callable[..., None]:
        def check(kind: Any, condition: Any, *message: Any) -> None:
            if isinstance(condition, Number):
                return self._reader.require(condition.held, user_line())
            return plainly(kind, condition, *message)

        return check

    def _testing(self, plainly: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """A test of a size that depends on values, as in `if len(x[mask]) == 0`, is a branch on those values."""

        def test(condition: torch.SymBool) -> bool:
            try:
                return plainly(condition)
            except GuardOnDataDependentSymNode:
                if self._reader.ledger.running or not self._is_ours(condition):
                    raise
            with self._reader.ledger.unseen():
                tensor = self._as_tensor(self._reader.sizes.formula(condition))
            return self._reader.truth(tensor, is_number=True)

        return test

    def _as_tensor(self, condition: Any) -> torch.Tensor:
        if isinstance(condition, sympy.And | sympy.Or):
            join = torch.logical_and if isinstance(condition, sympy.And) else torch.logical_or
            return reduce(join, map(self._as_tensor, condition.args))
        gap = held_by(self._reader.sizes.symint(tidy(condition.lhs - condition.rhs)))
        return {"==": gap.eq, "!=": gap.ne, "<": gap.lt, "<=": gap.le, ">": gap.gt, ">=": gap.ge}[condition.rel_op](0)
