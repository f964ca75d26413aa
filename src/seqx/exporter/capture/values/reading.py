"""Answers a model that asks for a tensor's value: as a test, a number or a size."""

import ast
import builtins
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqx.errors import ExportError
from seqx.exporter.capture.dispatch import Dispatcher
from seqx.exporter.capture.ledger import VALUE_READERS
from seqx.exporter.capture.location import Site, user_frame, user_line, user_site
from seqx.exporter.capture.loops.python_state import Reach
from seqx.exporter.capture.loops.record import role
from seqx.exporter.capture.loops.rows import RowLoop
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.capture.tensors import Cell, Traced, Uncertain
from seqx.exporter.capture.tracer import READS_A_VALUE
from seqx.exporter.capture.values.assertions import Assertion, passing_answer
from seqx.exporter.capture.values.formulas import formula_near_example, formula_of, reads_only_sizes
from seqx.exporter.capture.values.numbers import FORMS, Number, held_by
from seqx.exporter.capture.values.paths import Paths, all_of
from seqx.exporter.capture.values.plan import ValuePlan
from seqx.exporter.capture.values.regions import Region, running_nodes, span
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import TIME
from seqx.exporter.ir.node import Node, Origin, walk, walk_deep
from seqx.exporter.ir.rewrite import Graph

_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "_is_all_true": torch.all,
    "_is_any_true": torch.any,
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    "allclose": lambda *args, **options: bool(torch.isclose(*args, **options).all()),
}
# An operand on which an operation can fail, by its place, with a value on which it cannot.
_FALLIBLE = {
    **dict.fromkeys(("embedding", "index", "index_put", "index_put_", "take", "take_along_dim"), (1, 0)),
    **dict.fromkeys(("gather", "index_select", "scatter", "scatter_", "scatter_add", "scatter_add_"), (2, 0)),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "div"), (1, 1)),
    "one_hot": (0, 0),
}


class ValueReader(Dispatcher):
    """Where it `follows` values, it traces both sides of a branch, and keeps numbers as tensors."""

    def __init__(
        self, sizes: Sizes, guesses: bool, follows: Callable[[Site], bool], plan: ValuePlan, reach: Reach
    ) -> None:
        super().__init__(sizes, guesses)
        self.follows, self.plan, self.reach = follows, plan, reach
        self.ledger.in_branch = lambda: any(paths.tests for paths in self.active)
        self.has_numbers, self.followed_at = False, set[Site]()
        self.active: list[Paths] = []  # outermost first
        self.assertions: list[Assertion] = []
        self.assumptions: list[tuple[Node, str]] = []  # without which the graph is not the model, each with a message
        self.unbound: dict[str, tuple[Region, str]] = {}  # the variables that a region could not merge
        self.integers: dict[Node, Region] = {}  # those that a region merged

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        reads = name in (*VALUE_READERS, *_SPELLED_OUT, "_assert_async") and not self.decomposing
        if reads and self.is_followed(*args[:2]):
            with self:
                return self._read(name, *args, **kwargs or {})
        if name in _FALLIBLE and self._tests():
            args = self._made_harmless(list(args), *_FALLIBLE[name])
        self.note_clamp(name, args, kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)

    def is_followed(self, *values: Any) -> bool:
        """A constant is simply read."""
        with self.building("item"):
            tensors = [value for value in values if isinstance(value, Traced)]
            if self.is_constant(tensors):
                return False
            if self.follows(site := user_site()):
                self.followed_at.add(site)
            return site in self.followed_at or all(reads_only_sizes(self.read(tensor)) for tensor in tensors)

    def _read(self, name: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if name in _SPELLED_OUT:
            return _SPELLED_OUT[name](x, *args, **kwargs)
        if name == "_assert_async":
            return self.require(x.bool(), user_line())
        if x.numel() != 1:
            self.refuse("takes a tensor of several values for a single one. Use `.any()` or `.all()`")
        self.ledger.follow_read()
        return self.truth(x) if name == "is_nonzero" or x.dtype is torch.bool else self._plain(x)

    def read_outputs(self, outputs: list[Tensor]) -> tuple[Node, ...]:
        """Each with the checks that the graph cannot do without."""
        with self.building("item"):
            for valid, message in dict.fromkeys(self.assumptions):
                outputs = [self.wrap(ops.Checked(message)(self.read(output), valid)) for output in outputs]
        return super().read_outputs(outputs)

    def finished(self, graph: Graph) -> Graph:
        """The graph, once its loops are lifted, if it reads nothing that a branch has left uncertain."""
        for node in walk_deep(graph.roots):
            if isinstance(key := role(node), Uncertain):
                self.refuse(
                    "writes in place into a tensor that has another name on only one side of a branch, and that name "
                    "is read later. Write `x = x + y` in place of `x += y`",
                    key.origin,
                )
        return graph

    # Tests.

    def truth(self, x: Tensor, is_number: bool = False) -> bool:
        with self.building("if"):
            test, truly = build.cast(build.reshape(self.read(x), ()), torch.bool), bool(self.real(x))
            if test.is_constant:
                return truly
            if reads_only_sizes(test):
                return self.sizes.holds(formula_near_example(test, self.sizes))
            if test in self._tests():
                self.ledger.repeats_tests = True
                return self._tests()[test][1]
            passing = passing_answer()
            self.ledger.note_test(passing, is_number)
            if passing is not None:
                self._require(test if passing else ops.LogicalNot.of(test), user_line())
                return passing
            region = self.plan.region_here()
            paths = next((paths for paths in reversed(self.active) if paths.region == region), None)
            if paths is None:
                self.plan.widen(region)
            if paths.loops != self.running:
                self.refuse(self.plan.reason or "leaves a loop by a tensor's value. Run every step, and mask the rest")
            return paths.answer(test, truly)

    def _tests(self) -> dict[Node, tuple[Traced, bool]]:
        """Those that led to where the model is now."""
        return {test: given for paths in self.active for test, given in paths.tests.items()}

    def require(self, valid: Tensor | None, line: str) -> None:
        """With None, the model rejects every input that comes this way."""
        with self.building("assert"):
            self._require(build.scalar(False, torch.bool) if valid is None else self.read(valid), line)

    def _require(self, valid: Node, line: str) -> None:
        self.assertions.append(Assertion(self._or_elsewhere(valid), Origin(self.modules[-1], line, "assert")))

    def _or_elsewhere(self, valid: Node) -> Node:
        if not self._tests():
            return valid
        elsewhere = ops.LogicalNot.of(all_of(self, self._tests()))
        return elsewhere if valid.is_constant and not build.fill_value(valid) else ops.LogicalOr.of(valid, elsewhere)

    def _made_harmless(self, args: list[Any], place: int, harmless: int) -> list[Any]:
        """A file computes the side that is not taken too, on values that it is not meant for."""

        def guarded(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return list(map(guarded, x))
            if not isinstance(x, Traced) or x.dtype not in (torch.int32, torch.int64) or self.is_constant(x):
                return x
            is_taken = all(bool(test.twin) == answer for test, answer in self._tests().values())
            node = ops.Where.of(all_of(self, self._tests()), self.read(x), harmless)
            return self.wrap(node, x.twin if is_taken else torch.full_like(x.twin, harmless))

        with self.building("if"):
            return [guarded(arg) if index == place else arg for index, arg in enumerate(args)]

    def store(self, cell: Cell, value: Node, twin: Tensor | None = None) -> None:
        for paths in self.active:
            paths.before_write(cell, twin)
        super().store(cell, value, twin)

    def widen_for(self, error: Exception) -> None:
        """If the model failed for want of a variable that a region left unbound, that region must go on for longer."""
        for name, (region, reason) in self.unbound.items() if isinstance(error, NameError) else ():
            if repr(name) in str(error):
                self.plan.widen(region, reason)

    # Numbers and sizes.

    def item(self, x: Tensor) -> Any:
        self.ledger.enter_read(x)
        with self.ledger.unseen():
            return self.number(x)

    def number(self, x: Tensor) -> Any:
        """As plain as it can be: Python's own, a symbolic size, or a `Number`."""
        held = held_by(x)
        with self.building("item"):
            if (node := self.read(held)).is_constant:
                return self.real(held).item()
            is_size = held.dtype is torch.int64 and reads_only_sizes(node)
            formula = formula_of(node, self.sizes) if is_size else None
            return Number(self, held) if formula is None else self.sizes.symint(formula)

    def converted(self, number: Number) -> Any:
        """For code that insists on a plain number."""
        self.take_call()
        try:
            return self._plain(number.held)
        except ExportError as refusal:
            if not self.goes_past(refusal):
                raise
        return number.in_example()

    def size(self, value: Any) -> Any:
        if isinstance(value, Traced) and self.is_followed(value):
            value = self.item(value)
        return self._plain(value.held) if isinstance(value, Number) else value

    def _plain(self, x: Tensor) -> Any:
        """The value as a size, which may be symbolic."""
        with self.building("item"):
            node, whole = build.reshape(self.read(x), ()), not x.is_floating_point()
            if reads_only_sizes(node):
                return self.sizes.symint(formula_near_example(node, self.sizes))
            for region in filter(None, map(self.integers.get, walk([node]))):
                self.plan.widen(region, "branches on a tensor's value to choose a size or an index. Use `torch.where`")
            if not whole:
                self.refuse(READS_A_VALUE)
            self.ledger.reads_sizes = True
            is_length = not self.running and self.real(x).item() == self.sizes.hint(TIME)
            self.plan.could_be_whole |= is_length
            if is_length and self.plan.whole_rows:
                self._assume(ops.Eq.of(node, TIME), "needs this size to be the length of the input")
                return self.sizes.symint(TIME)
            if self.real(x).item() < 0:
                self.refuse("takes a negative size or index from a tensor's value. Count from the start")
            self._assume(ops.Le.of(0, node), "needs this size not to be negative")
        return self.counted(x)

    def _assume(self, valid: Node, what: str) -> None:
        valid = self._or_elsewhere(valid)
        valid = self.rows.in_every_row(valid) if isinstance(self.rows, RowLoop) and not self.loop else valid
        self.assumptions.append((valid, f"{user_line()} {what}"))

    def take_call(self) -> None:
        """If the model is calling a function such as `int` or `math.sqrt`, traces again with that call handed over."""
        frame = user_frame()
        call = next(iter(running_nodes(frame)), None)
        if isinstance(call, ast.Call) and span(call) == user_site().span and not call.keywords:
            function = _named(call.func, vars(builtins) | frame.f_globals | dict(frame.f_locals))
            if any(function is known for known in FORMS):
                self.plan.take_call(user_site())


def _named(expression: ast.expr, names: dict[str, Any]) -> Any:
    if isinstance(expression, ast.Attribute):
        return inspect.getattr_static(_named(expression.value, names), expression.attr, None)
    return names.get(expression.id) if isinstance(expression, ast.Name) else None
