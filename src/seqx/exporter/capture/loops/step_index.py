"""The opaque index that a captured loop yields."""

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any, NoReturn

import sympy
import torch

from seqx.errors import ExportError
from seqx.exporter.capture.loops.record import Loop
from seqx.exporter.capture.loops.rows import RowLoop
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, at_most, is_static, product, tidy
from seqx.exporter.ir.node import Node

_ARITHMETIC: dict[type, Callable[..., Any]] = {ops.Add: operator.add, ops.Sub: operator.sub, ops.Mul: operator.mul}


class Step:
    """`sign * i + offset`, where i counts a loop's steps from 0.

    It indexes tensors, and it can be compared with the first and last step. Other arithmetic gives a tensor.
    """

    def __init__(self, tracer: Tracer, loop: Loop, sign: int = 1, offset: Dim = 0) -> None:
        self.tracer, self.loop, self.sign = tracer, loop, sign
        self._offset, self._made_in = tidy(offset), len(loop.steps)

    @property
    def offset(self) -> Dim:
        if self.loop.finished:
            self.tracer.refuse("uses a step index after its loop has ended. Use the length instead")
        return self._offset - self.sign * (len(self.loop.steps) - self._made_in)

    @property
    def is_plain(self) -> bool:
        """Whether it is the count of steps so far."""
        return (self.sign, self.offset) == (1, 0)

    def position(self) -> int:
        """A value for it in the example."""
        steps = 0 if self.loop.is_over_rows else len(self.loop.steps)
        return self.sign * steps + self.tracer.sizes.hint(self.offset)

    def tensor(self) -> torch.Tensor:
        offset, self.loop.computes_with_index = self.offset, True
        with self.tracer.building("step index"):
            node = ops.Add.of(ops.Mul.of(self.loop.index, self.sign), offset)
            return self.tracer.ledger.step_index(self.tracer.wrap(node, torch.tensor(max(self.position(), 0))))

    def slice_of(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        tracer, loop, axis, place = self.tracer, self.loop, axis % x.dim(), (self.sign, self.offset)
        if isinstance(loop, RowLoop):
            return self._row_of(loop, x, axis)

        def recipe(source: Node) -> Node:
            return ops.Take(axis, *place)(source, loop.index)

        with tracer.building("indexing by the step"):
            return tracer.wrap(recipe(tracer.read(x)), self._twin(x, axis), x, recipe)

    def _twin(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        twin = self.tracer.real(x)
        return twin.select(axis, self.position() % twin.shape[axis])

    def _row_of(self, loop: RowLoop, x: torch.Tensor, axis: int) -> torch.Tensor:
        tracer, size = self.tracer, self.tracer.sizes.formula(x.shape[axis])
        with tracer.building("indexing by the row"):
            if self.is_plain and size == loop.count and (row := loop.row_of(tracer, x, axis)) is not None:
                return row
            for end in (self.offset, tidy(self.offset + self.sign * (loop.count - 1))):
                tracer.sizes.require(end < size, tracer.origin("").line)
            index = ops.Add.of(ops.Mul.of(loop.index, self.sign), self.offset)
            if not (at_most(0, self.offset) and at_most(0, end)):
                index = ops.Remainder.of(index, size)

            def recipe(source: Node) -> Node:
                return build.gather(source, index, axis)

            return tracer.wrap(recipe(tracer.read(x)), self._twin(x, axis), x, recipe)

    def __repr__(self) -> str:
        if is_static(self.loop.count):
            self.tracer.refuse("makes text of the index of a loop, which must then be unrolled")
        return self.tracer.sizes.text(self.position())

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Step) and other.loop is self.loop and other.sign == -self.sign:
            return self.tracer.sizes.symint(tidy(self.offset + other.offset))
        if isinstance(other, int | torch.SymInt):
            return Step(self.tracer, self.loop, self.sign, self.offset + self.tracer.sizes.formula(other))
        return self.tensor() + other

    def __neg__(self) -> "Step":
        return Step(self.tracer, self.loop, -self.sign, -self.offset)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__ = __add__

    def __mul__(self, other: Any) -> Any:
        return self if type(other) is int and other == 1 else self.tensor() * other

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        return bool(self._compare(operator.ne, 0))

    def _compare(self, test: Callable[[Any, Any], Any], other: Any) -> Any:
        gap = self - other if isinstance(other, int | torch.SymInt | Step) else None
        if isinstance(gap, int | torch.SymInt):
            return test(gap, 0)
        if not isinstance(gap, Step) or self.loop.is_over_rows:
            is_number = gap is not None or isinstance(other, float | torch.Tensor)
            return test(self.tensor(), other) if is_number else NotImplemented
        root = tidy(-gap.offset * gap.sign)  # the step at which the two are equal
        from_end = tidy(root - self.loop.count)
        if is_static(root, self.loop.count):
            first, last = 0, self.loop.count - 1
            middle: tuple[int, ...] = tuple(min(max(step, 1), last - 1) for step in (0, root - 1, root, root + 1, last))
        elif is_static(root):
            first, middle, last = 0, (1, max(root, 1), max(root, 1) + 1), 1
        elif is_static(from_end):
            root, first, middle, last = from_end, -2, (-2, min(from_end, -2), min(from_end, -2) - 1), -1
        else:
            return test(self.tensor(), other)
        answers = {test(gap.sign * (step - root), 0) for step in middle}
        if len(answers) > 1:
            return test(self.tensor(), other)
        at_first, at_last = (test(gap.sign * (step - root), 0) for step in (first, last))
        self.loop.asks_for_last |= at_last not in answers
        return at_last if self.loop.is_last else answers.pop() if self.loop.steps else at_first

    def __index__(self) -> NoReturn:
        # Not through `refuse`, which is final: PyTorch's argument parser tries this before it tries `Interceptor`.
        raise ExportError(
            f"{self.tracer.origin('')} needs the step index as a Python number (for a list, a slice, or `math`). "
            "Index tensors with it, as in `x[:, t]`, or compute with it as with a tensor. "
            "Fill a list with `append`, and read its last item as `ys[-1]`."
        )

    __int__ = __float__ = __hash__ = __index__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Its presence lets a step through PyTorch's argument parser, to `Interceptor`."""
        return NotImplemented


def _define_operators() -> None:
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Step, f"__{name}__", partialmethod(Step._compare, getattr(operator, name)))
    for name in ("truediv", "floordiv", "mod", "pow", "and_"):
        function, name = getattr(operator, name), name.rstrip("_")
        setattr(Step, f"__{name}__", lambda self, other, function=function: function(self.tensor(), other))
        setattr(Step, f"__r{name}__", lambda self, other, function=function: function(other, self.tensor()))


_define_operators()


def step_places(node: Node, index: Node) -> list[tuple[int, Dim]] | None:
    """The sign and offset of each element of a vector, if they are all a loop's index plus or minus something fixed."""
    counter = sympy.Dummy(integer=True)

    def formulas(node: Node) -> list[Any]:
        if node.is_(ops.Concat, ops.View):
            return [formula for arg in node.args for formula in formulas(arg)]
        if (combine := _ARITHMETIC.get(type(node.op))) and product(node.shape) == 1:
            return [combine(*(formulas(arg)[0] for arg in node.args))]
        if size := node.as_(ops.Size):
            return [size.formula]
        value = build.fill_value(node) if product(node.shape) == 1 else None
        return [counter if node is index else sympy.nan if value is None else value]

    found = [sympy.expand(formula) for formula in formulas(node)]
    places = [(tidy(formula.coeff(counter)), tidy(formula.subs(counter, 0))) for formula in found]
    is_linear = all(
        sign in (1, -1) and tidy(f - sign * counter) == at for f, (sign, at) in zip(found, places, strict=True)
    )
    return places if is_linear and len(places) == product(node.shape) else None
