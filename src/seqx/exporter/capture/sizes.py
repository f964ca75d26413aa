"""Symbolic batch and length, the conditions that the model puts on them, and the limits that follow."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv

from seqx.calling.namespaces import is_model_code
from seqx.errors import ExportError
from seqx.exporter.capture.conditions import Limits, Tied, is_single, limits_of, sizes_where
from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir.dims import BATCH, TIME, Dim, bind, is_static, tidy
from seqx.exporter.ir.periods import assumed_remainder

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PASSES_ON = ("torch", f"{__package__}.values.hooks")  # the methods of SymInt and its kin, and their wrappers


class _Guards(list[Any]):
    """Torch notes its own line with each condition, and this the model's."""

    def __init__(self) -> None:
        super().__init__()
        self._unread: list[tuple[Any, str]] = []

    def append(self, guard: Any) -> None:
        super().append(guard)
        self._unread.append((guard.expr, user_line()))

    def taken(self) -> list[tuple[Any, str]]:
        unread, self._unread = self._unread, []
        return unread


class Sizes:
    """`digits` is the text that the model gets for any size. By default that is the example's.

    With `pretend`, the model's own tests of the length are answered for that one, while the tensors stay small.
    """

    def __init__(self, batch: int, time: int, digits: str = "", pretend: int | None = None) -> None:
        self._decided_at = {BATCH: batch, TIME: pretend or time}
        self.hints, self._digits = {BATCH: batch, TIME: time}, digits
        self.differ_at_one: set[sympy.Symbol] = set()  # the sizes that the model treats differently when they are 1
        self.cuts: set[Any] = set()  # the conditions that come from slices
        self.counts: dict[sympy.Symbol, int] = {}  # the sizes that depend on values, as they are in the example
        self.written_at = ""  # a line that makes text of a size
        self.env = ShapeEnv(duck_shape=False)
        self._theirs = {
            symbol: self.env.create_symbol(max(hint, 2), ConstantSource(str(symbol)), DimDynamic.DYNAMIC)
            for symbol, hint in self.hints.items()
        }
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        self._symints: dict[Dim, torch.SymInt] = {}
        self._conditions: dict[Any, str] = {}
        self._needs: set[Any] = set()  # the conditions that are more than a branch of the model's
        self._guards = self.env.guards = _Guards()

    def formula(self, value: Any) -> Any:
        return tidy(_in_whole_numbers(value.node._expr.xreplace(self._ours))) if isinstance(value, SYMBOLIC) else value

    def hint(self, size: Dim) -> int:
        return bind(size, self.hints | self.counts)

    def new_count(self, hint: int) -> sympy.Symbol:
        """Torch is not told the hint, so the model cannot branch on it."""
        symbol = sympy.Symbol(f"count{len(self.counts)}", nonnegative=True, integer=True)
        torch._check((theirs := self.env.create_unbacked_symint()) >= 0)
        self.counts[symbol], self._theirs[symbol], self._ours[theirs.node._expr] = hint, theirs.node._expr, symbol
        return symbol

    def depends_on_values(self, *sizes: Any) -> bool:
        return any(not is_static(size) and size.free_symbols & self.counts.keys() for size in sizes)

    def symint(self, size: Dim) -> Any:
        if is_static(size):
            return size
        if size not in self._symints:
            hint = None if self.depends_on_values(size) else self.hint(size)
            self._symints[size] = self.env.create_symintnode(size.xreplace(self._theirs), hint=hint)  # type: ignore[assignment]
        return self._symints[size]

    def holds(self, condition: Any) -> bool:
        """Whether it holds for the example. The file is then limited to the sizes with the same answer."""
        if condition in (True, False):
            return bool(condition)
        if self.depends_on_values(condition):
            raise Refusal(f"relies on {condition}, in which a size depends on values")
        answer = bool(condition.subs(self.hints))
        self.require(condition if answer else ~condition, user_line())
        return answer

    def require(self, condition: Any, line: str, is_branch: bool = False) -> None:
        if condition is not True and condition is not sympy.true:
            self._conditions.setdefault(sympy.sympify(condition), line)
            self._needs |= set() if is_branch else {sympy.sympify(condition)}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Torch takes every size to be at least 2, and prints it as a symbol, without noting either."""
        decide, spell = SymNode.bool_, SymNode._graph_repr

        def deciding(node: Any) -> bool:
            if node.shape_env is not self.env or not _model_is_asking():
                return decide(node)
            condition = node._expr.xreplace(self._ours)
            if self._decided_at != self.hints and condition.has(TIME):
                answer = bool(condition.subs(self._decided_at))
                self.require(condition if answer else ~condition, user_line(), is_branch=True)
            else:
                self.read_guards()
                answer = decide(node)
                self.read_guards(are_branches=True)
            for symbol in condition.free_symbols & self.hints.keys():
                others = [self._decided_at | {symbol: 1}, dict.fromkeys(self.hints, 1)]
                if any(condition.subs(sizes) != answer for sizes in others):
                    self.differ_at_one.add(symbol)
            return answer

        def spelling(node: SymNode) -> str:
            return self.text(node.hint) if node.shape_env is self.env and _model_is_asking() else spell(node)

        with ExitStack() as stack:
            stack.callback(current_sizes.reset, current_sizes.set(self))
            stack.enter_context(patch.object(SymNode, "bool_", deciding))
            stack.enter_context(patch.object(SymNode, "_graph_repr", spelling))
            yield

    def text(self, value: Any) -> str:
        self.written_at = self.written_at or user_line()
        return _SizeText(self._digits or value)

    def read_guards(self, are_branches: bool = False) -> None:
        """Take over the conditions that torch has noted, from each `if` and `int()` on a size."""
        for condition, line in self._guards.taken():
            self.require(condition.xreplace(self._ours), line, are_branches)

    def limits(self) -> Limits:
        self.read_guards()
        start, (remainder, period) = Limits(), assumed_remainder()
        if period > 1:
            start = Limits(length_period=period, length_remainders=(remainder,), assumed=(remainder, period))
        limits = limits_of(self._conditions, self._decided_at, start)
        needs = {condition: line for condition, line in self._conditions.items() if condition in self._needs}
        asked = [condition for condition in self._conditions if condition not in needs]
        branches = frozenset(note for note in limits.notes for condition in asked if note.endswith(f" {condition}."))
        at = self._decided_at
        asks = any(each.has(TIME) and sizes_where(each, TIME, at[TIME], at[BATCH]).remainder_rule for each in asked)
        return replace(limits, needs=needs, branches=branches, asks_remainder=asks)

    def mismatch(self, sizes: tuple[Dim, ...], origin: object) -> None:
        """Sizes that must be equal are so for the example. If one axis is to blame, this raises `Tied` for it."""
        self.limits()  # a size that was fixed earlier is the likelier cause
        condition = sympy.And(*(sympy.Eq(sizes[0], size, evaluate=False) for size in sizes[1:]))
        if len(symbols := condition.free_symbols) != 1 or not symbols <= self.hints.keys():
            return
        (symbol,) = symbols
        limits = sizes_where(condition, symbol, self.hints[symbol], self.hints[BATCH])
        # Sizes that always agree may yet have two spellings, which a known remainder makes one.
        divisors = [part.divisor for part in condition.atoms(FloorDiv) if part.divisor.is_Integer]
        period = 1 if symbol == BATCH or is_single(limits, symbol) else math.lcm(limits.length_period, *divisors)
        when = "at some lengths" if period > 1 else "for this example, as when an axis is misplaced"
        raise Tied(
            f"{origin} combines sizes {' and '.join(map(str, sizes))}, which agree only {when}.", symbol.name, period
        )


@lru_cache(maxsize=4096)
def _in_whole_numbers(formula: Any) -> Any:
    """With `//` in place of `%` and of rounded quotients, so that equal sizes are spelled alike."""

    def rewritten(part: Any) -> Any:
        kind, (first, *rest) = type(part).__name__, part.args
        if kind in ("Mod", "PythonMod") and rest[0].is_Integer:
            return first - rest[0] * FloorDiv(sympy.expand(first), rest[0])
        if kind == "CleanDiv":
            return FloorDiv(first, *rest)
        if kind in ("CeilToInt", "FloorToInt", "TruncToInt") and type(first).__name__ == "IntTrueDiv":
            size, divisor = first.args
            if divisor.is_Integer and divisor > 0 and (kind != "TruncToInt" or size.is_nonnegative):
                return FloorDiv(size + (divisor - 1 if kind == "CeilToInt" else 0), divisor)
        return FloorDiv(sympy.expand(first), *rest) if kind == "FloorDiv" else part

    return formula.replace(lambda part: part.is_Function, rewritten) if formula.atoms(sympy.Function) else formula


def _model_is_asking() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _PASSES_ON:
        frame = frame.f_back
    return is_model_code(frame.f_globals)


class _SizeText(str):
    """It may be shown. To read it ties the model to that one size."""

    __slots__ = ()

    def __str__(self) -> str:
        return self

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if spec else self

    def _read(self, *args: Any, **kwargs: Any) -> Any:
        raise ExportError(f"{user_line()} reads the digits of a size, which a graph cannot follow. Compare the number.")

    __len__ = __iter__ = __getitem__ = __contains__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _read
    __hash__ = __int__ = __float__ = startswith = endswith = count = find = index = _read  # type: ignore[assignment]


current_sizes: ContextVar[Sizes] = ContextVar("sizes")


def holds(condition: Any) -> bool:
    return current_sizes.get().holds(condition)


def depends_on_values(*sizes: Any) -> bool:
    return current_sizes.get().depends_on_values(*sizes)


def needs(condition: Any) -> None:
    """For a condition without which both PyTorch and the file fail. So one that depends on values needs no limit."""
    if not depends_on_values(condition):
        holds(condition)


def fits(count: Dim, size: Dim) -> bool:
    """Whether the count is at most the size, for a choice in which both answers are right where they are equal."""
    sizes = current_sizes.get()
    answer = sizes.hint(count) <= sizes.hint(size)
    condition = count <= size if answer else size <= count
    sizes.cuts |= {condition} - {True}
    return holds(condition) and answer
