"""Multiplies out what a loop's step computes from a matrix state, so that all its spellings give the same terms.

Every factor is laid out in one frame: the state's own axes, and then one for the keys that a product has summed over.
What a factor is then shows in the axes that it varies along.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import Dim, Shape, product
from seqx.exporter.ir.interpret import evaluate
from seqx.exporter.ir.node import Node

Labels = tuple[tuple[int, ...], ...]  # for each axis of a value, the axes of the frame that are merged in it

_MOST_TERMS = 16


class NoFit(Exception):
    """The step is not one of a matrix state, with these axes as its keys and values."""


@dataclass(frozen=True)
class Term:
    factors: tuple[Node, ...] = ()
    state: Node | None = None  # the state that is one more factor, if any
    is_read: bool = False  # the state's keys are summed over
    negated: bool = False


@dataclass(frozen=True)
class Form:
    """A value as a sum of terms."""

    labels: Labels
    terms: tuple[Term, ...]


def require(condition: object) -> None:
    if not condition:
        raise NoFit


class Frame:
    def __init__(self, state: Shape, keys: int, values: int) -> None:
        self.shape, self.keys, self.values, self.summed = (*state, state[keys]), keys, values, len(state)
        self.state_labels: Labels = tuple(() if size == 1 else (axis,) for axis, size in enumerate(state))

    def kinds(self, factor: Node) -> set[int]:
        """Which of the keys, the values and the summed keys it varies along."""
        return {axis for axis in (self.keys, self.values, self.summed) if factor.shape[axis] != 1}

    def along(self, term: Term, axis: int | None) -> list[Node]:
        """The factors that vary along one of those three, or along none."""
        return [factor for factor in term.factors if self.kinds(factor) == {axis} - {None}]

    def product(self, factors: Sequence[Node], negated: bool = False) -> Node:
        small_first = sorted(factors, key=lambda factor: (len(self.kinds(factor)), not factor.is_constant))
        return reduce(ops.Mul.of, small_first, build.full(-1 if negated else 1, (1,) * len(self.shape), torch.float32))

    def put(self, x: Node, labels: Labels) -> Node:
        """A value in the frame's layout."""
        axes = tuple(axis for merged, size in zip(labels, x.shape, strict=True) if size != 1 for axis in merged)
        return build.undo_view(build.reshape(x, tuple(self.shape[axis] for axis in axes)), axes, len(self.shape))

    def take(self, x: Node, labels: Labels) -> Node:
        """A value of the frame, at its full size in this layout."""
        axes = [axis for merged in labels for axis in merged]
        full = build.expand(build.view(x, axes), tuple(self.shape[axis] for axis in axes))
        return build.reshape(full, tuple(map(self._size, labels)))

    def form(self, node: Node, known: dict[Node, Form]) -> Form:
        """The form of a node, given those of its arguments that depend on the state."""
        forms = [known.get(arg) for arg in node.args]
        require(node.dtype is torch.float32)
        if node.is_(ops.Matmul):
            return self._matmul(node, forms)
        if (first := forms[0]) and (view := node.as_(ops.View)):
            return Form(tuple(() if axis is None else first.labels[axis] for axis in view.axes), first.terms)
        if first and node.is_(ops.Reshape):
            return Form(self.regrouped(first.labels, node.shape), first.terms)
        if first and (total := node.as_(ops.Sum)):
            require([label for axis in total.axes for label in first.labels[axis]] == [self.keys])
            labels = tuple(() if axis in total.axes else merged for axis, merged in enumerate(first.labels))
            return Form(labels, tuple(map(self._read, first.terms)))
        require(node.is_(ops.Elementwise, ops.Expand) and not (node.is_(ops.Div) and forms[1]))
        labels = self._broadcast([form.labels for form in forms if form], node.shape)
        return Form(labels, self._combined(node, labels, forms))

    def regrouped(self, labels: Labels, shape: Shape) -> Labels:
        """The labels after a reshape."""
        left, groups = [axis for merged in labels for axis in merged], []
        for size in shape:
            count = next((count for count in range(len(left) + 1) if self._size(left[:count]) == size), None)
            require(count is not None)
            groups.append(tuple(left[:count]))
            del left[:count]
        return tuple(groups)

    def _size(self, axes: Sequence[int]) -> Dim:
        return product(self.shape[axis] for axis in axes)

    def _broadcast(self, given: Sequence[Labels], shape: Shape) -> Labels:
        """An axis that the state's side lacks can only be the keys, which an outer product brings back."""
        labels = []
        for size, choices in zip(shape, zip(*given, strict=True), strict=True):
            found = {merged for merged in choices if merged} or {() if size == 1 else (self.keys,)}
            labels.append(found.pop())
            require(not found and self._size(labels[-1]) == size)
        axes = [axis for merged in labels for axis in merged]
        require(len(axes) == len(set(axes)))
        return tuple(labels)

    def _combined(self, node: Node, labels: Labels, forms: Sequence[Form | None]) -> tuple[Term, ...]:
        require(node.is_(ops.Add, ops.Sub, ops.Neg, ops.Mul, ops.Div, ops.Expand))
        args = [node.args[0], ops.Reciprocal.of(node.args[1])] if node.is_(ops.Div) else node.args
        *first, last = (form.terms if form else self._terms(arg, labels) for arg, form in zip(args, forms, strict=True))
        if node.is_(ops.Mul, ops.Div):
            return _times(first[0], last)
        if node.is_(ops.Sub, ops.Neg):
            last = tuple(replace(term, negated=not term.negated) for term in last)
        terms = first[0] + last if first else last
        require(len(terms) <= _MOST_TERMS)
        return terms

    def _terms(self, node: Node, labels: Labels) -> tuple[Term, ...]:
        """For a value that does not depend on the state. A vector stays whole, and a matrix is taken apart."""
        labels = tuple(() if size == 1 else merged for merged, size in zip(labels, node.shape, strict=True))
        if node.is_(ops.Expand):
            return self._terms(node.args[0], labels)
        framed = self.put(node, labels)
        if len(self.kinds(framed)) < 2 or self._is_identity(framed):
            return (Term((framed,)),)
        if view := node.as_(ops.View):
            sources = range(node.args[0].rank)
            return self._terms(
                node.args[0], tuple(labels[view.axes.index(a)] if a in view.axes else () for a in sources)
            )
        if node.is_(ops.Reshape):
            return self._terms(node.args[0], self.regrouped(labels, node.args[0].shape))
        if node.is_(ops.Where) and build.fill_value(node.args[2]) == 0:  # as `diag_embed` is written
            mask = self.put(build.cast(node.args[0], node.dtype), labels)
            require(self._is_identity(mask))
            return _times((Term((mask,)),), self._terms(node.args[1], labels))
        return self._combined(node, labels, [None] * len(node.args))

    def _is_identity(self, factor: Node) -> bool:
        size = self.shape[self.keys]
        if not factor.is_constant or self.kinds(factor) != {self.keys, self.summed} or product(factor.shape) != size**2:
            return False
        return torch.equal(evaluate(factor).reshape(size, size), torch.eye(size))

    def _matmul(self, node: Node, forms: Sequence[Form | None]) -> Form:
        left, right = forms
        form = left or right
        if form is None or (left and right):
            raise NoFit
        padded: Labels = ((),) * (node.rank - len(form.labels)) + form.labels
        *batch, rows, columns = padded
        require((columns if left else rows) == (self.keys,))
        labels = self._broadcast([(*batch, rows, ()) if left else (*batch, (), columns)], node.shape)
        others = (*labels[:-2], (self.summed,), labels[-1]) if left else (*labels[:-1], (self.summed,))
        other = self._terms(build.to_rank(node.args[1 if left else 0], node.rank), others)
        return Form(labels, tuple(map(self._contracted, _times(tuple(map(self._summing, form.terms)), other))))

    def _read(self, term: Term) -> Term:
        return self._contracted(self._summing(term))

    def _summing(self, term: Term) -> Term:
        require(not term.is_read)
        return replace(term, factors=tuple(map(self.swapped, term.factors)))

    def _contracted(self, term: Term) -> Term:
        inner = self.along(term, self.summed)
        rest = [factor for factor in term.factors if factor not in inner]
        identities = [factor for factor in rest if len(self.kinds(factor)) == 2]
        if identities:
            return replace(term, factors=(*(f for f in rest if f not in identities), *map(self.swapped, inner)))
        require(inner)
        if term.state:
            return replace(term, is_read=True)
        return replace(term, factors=(*rest, ops.Sum.over(self.product(inner), [self.summed])))

    def swapped(self, factor: Node) -> Node:
        """With the keys in the place of the summed keys, and the other way round."""
        trade = {self.keys: self.summed, self.summed: self.keys}
        return build.view(factor, [trade.get(axis, axis) for axis in range(factor.rank)])


def _times(first: Sequence[Term], second: Sequence[Term]) -> tuple[Term, ...]:
    require(len(first) * len(second) <= _MOST_TERMS and not any(x.state and y.state for x in first for y in second))
    return tuple(
        Term(x.factors + y.factors, x.state or y.state, x.is_read or y.is_read, x.negated != y.negated)
        for x in first
        for y in second
    )
