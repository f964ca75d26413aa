"""Symbolic batch and length, the conditions that the model puts on them, and the limits that follow."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any
from unittest.mock import patch

import numpy as np
import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from seqx.calling.namespaces import is_model_code
from seqx.errors import ExportError
from seqx.exporter.capture.location import user_line
from seqx.exporter.capture.tensors import Refusal
from seqx.exporter.ir.dims import BATCH, TIME, Dim, bind, is_static, tidy
from seqx.runtime.size_limits import SizeLimits

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PASSES_ON = ("torch", f"{__package__}.values.hooks")  # the methods of SymInt and its kin, and their wrappers
_HUGE = 2**31
_FUNCTIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
    "Max": lambda *values: reduce(np.maximum, values),
    "Min": lambda *values: reduce(np.minimum, values),
    "ToFloat": np.float64,
}


class Tied(ExportError):
    """The trace does not hold for other sizes of this axis."""

    def __init__(self, message: str, axis: str) -> None:
        super().__init__(message)
        self.axis = axis


@dataclass(frozen=True, kw_only=True)
class Limits(SizeLimits):
    causes: dict[str, str] = field(default_factory=dict)  # by the name of each limit that is set

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.causes.values())

    def taking(self, other: "Limits", name: str) -> "Limits":
        """With one limit, and its cause, from the other."""
        causes = {
            key: note
            for source in (self, other)
            for key, note in source.causes.items()
            if (key == name) == (source is other)
        }
        return replace(self, causes=causes, **{name: getattr(other, name)})

    def __and__(self, other: "Limits") -> "Limits":
        result = self
        for name in ("min_length", "min_batch"):
            if getattr(other, name) > getattr(self, name):
                result = result.taking(other, name)
        for name in ("max_length", "max_batch"):
            if (getattr(other, name) or _HUGE) < (getattr(self, name) or _HUGE):
                result = result.taking(other, name)
        return result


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
    """`digits` is the text that the model gets for any size. By default that is the example's."""

    def __init__(self, batch: int, time: int, digits: str = "") -> None:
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
        self._guards = self.env.guards = _Guards()

    def formula(self, value: Any) -> Any:
        return tidy(value.node._expr.xreplace(self._ours)) if isinstance(value, SYMBOLIC) else value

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

    def require(self, condition: Any, line: str) -> None:
        if condition is not True and condition is not sympy.true:
            self._conditions.setdefault(sympy.sympify(condition), line)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Torch takes every size to be at least 2, and prints it as a symbol, without noting either."""
        decide, spell = SymNode.bool_, SymNode._graph_repr

        def deciding(node: Any) -> bool:
            answer = decide(node)
            if node.shape_env is self.env and _model_is_asking():
                condition = node._expr.xreplace(self._ours)
                for symbol in condition.free_symbols & self.hints.keys():
                    others = [self.hints | {symbol: 1}, dict.fromkeys(self.hints, 1)]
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

    def read_guards(self) -> None:
        """Take over the conditions that torch has noted, from each `if` and `int()` on a size."""
        for condition, line in self._guards.taken():
            self.require(condition.xreplace(self._ours), line)

    def limits(self) -> Limits:
        self.read_guards()
        ranges, causes = {BATCH: (1, _HUGE), TIME: (1, _HUGE)}, {}
        for condition, line in self._conditions.items():
            symbol = BATCH if condition.free_symbols == {BATCH} else TIME
            noun = "batch size" if symbol == BATCH else "length"
            (old_low, old_high), (low, high) = ranges[symbol], self._interval(condition, symbol)
            for bound, tighter, size in (("least", low > old_low, low), ("most", high < old_high, high)):
                if tighter:
                    name = f"{'min' if bound == 'least' else 'max'}_{'batch' if symbol == BATCH else 'length'}"
                    causes[name] = f"The {noun} is at {bound} {size}, because {line} relies on {condition}."
            low, high = ranges[symbol] = max(low, old_low), min(high, old_high)
            if low >= high:
                raise Tied(
                    f"{line} relies on {condition}, which holds for one {noun} alone.\n"
                    "To let it vary, use `x.shape[i]` as it is, with no `int()`, `float()`, `math` call or "
                    "`[item] * length`, and loop with `for t in range(length)`, not `while`.",
                    symbol.name,
                )
        longest, widest = (None if ranges[symbol][1] == _HUGE else ranges[symbol][1] for symbol in (TIME, BATCH))
        return Limits(
            min_length=ranges[TIME][0], max_length=longest, min_batch=ranges[BATCH][0], max_batch=widest, causes=causes
        )

    def _interval(self, condition: Any, symbol: sympy.Symbol) -> tuple[int, int]:
        """The widest range around the example's size in which the condition holds."""
        hint, others = self.hints[symbol], (2 if symbol == BATCH else max(self.hints[BATCH], 2), 2**20)
        function = sympy.lambdify((BATCH, TIME), condition, [_FUNCTIONS, "numpy"])

        def holds(sizes: np.ndarray) -> np.ndarray:
            answers = [function(*((sizes, other) if symbol == BATCH else (other, sizes))) for other in others]
            return np.broadcast_to(answers[0] & answers[1], sizes.shape)

        near_constants = [abs(int(atom)) + shift for atom in condition.atoms(sympy.Integer) for shift in range(-8, 9)]
        sizes = np.unique(np.clip([*range(1, 2**16), *near_constants, hint, _HUGE], 1, _HUGE))
        try:
            failing = sizes[~holds(sizes)]
        except (NameError, TypeError):
            failing = sizes
        low = int(failing[failing <= hint].max(initial=0)) + 1
        high, beyond = hint, int(failing[failing > hint].min(initial=_HUGE + 1))
        while beyond - high > 1 and low <= hint:
            middle = (high + beyond) // 2
            high, beyond = (middle, beyond) if holds(np.array([middle]))[0] else (high, middle)
        return low, high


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
