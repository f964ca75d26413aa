"""Finds a matrix state in a loop's step, and writes the step in the terms of `MatrixScan`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import torch

from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import is_static
from seqx.exporter.ir.node import Node, dependents, walk
from seqx.exporter.passes.linear_steps import drifts
from seqx.exporter.passes.matrix_terms import Form, Frame, NoFit, Term, require
from seqx.ops.signatures import ALONG_B, ALONG_K, NO_FEEDBACK


@dataclass(frozen=True)
class MatrixStep:
    frame: Frame
    operands: dict[str, Node]  # by the op's names, laid out in the frame
    feedback: int
    reads_past: bool
    y: Node  # a variable for the op's output
    readers: dict[Node, Node]  # for each node that reads the state, an equal one that reads `y`


def matrix_steps(carry: Node, following: Node, others: Sequence[Node]) -> Iterator[MatrixStep]:
    """Each way in which the step fits. `others` are the rest of its results."""
    axes = [axis for axis, size in enumerate(carry.shape) if is_static(size) and size > 1]
    for values, keys in itertools.permutations(reversed(axes), 2) if carry.dtype is torch.float32 else ():
        with suppress(NoFit):
            yield _match(Frame(carry.shape, keys, values), carry, following, others)


def _match(frame: Frame, carry: Node, following: Node, others: Sequence[Node]) -> MatrixStep:
    nodes, past = walk([following]), Form(frame.state_labels, (Term(state=carry),))
    known = {carry: past}
    for node in nodes:
        if any(arg in known for arg in node.args):
            known[node] = frame.form(node, known)
    require(following in known and known[following].labels == frame.state_labels)
    operands, feedback = _update(frame, known[following].terms)
    require(not drifts(operands["decay"], set(nodes)))

    while following.is_(ops.View, ops.Reshape):
        following = following.args[0]
    states = {carry: past, following: Form(known[following].labels, (Term(state=following),))}
    readouts = _readouts(frame, states, others)
    reads = {
        (term.state, frame.swapped(frame.product(frame.along(term, frame.summed))))
        for form in readouts.values()
        for term in form.terms
        if term.state
    }
    require(len(reads) == 1)
    state, operands["q"] = reads.pop()
    require(carry not in walk(operands.values()))
    y = build.variable(
        tuple(1 if a in (frame.keys, frame.summed) else n for a, n in enumerate(frame.shape)), carry.dtype
    )
    readers = {node: frame.take(_total(frame, form.terms, y), form.labels) for node, form in readouts.items()}
    return MatrixStep(frame, operands, feedback, state is carry, y, readers)


def _update(frame: Frame, terms: Sequence[Term]) -> tuple[dict[str, Node], int]:
    """The state once, any number of outer products with one key, and at most one with what was read of the state."""
    kept, fed = ([term for term in terms if term.state and term.is_read == flag] for flag in (False, True))
    driven = [term for term in terms if not term.state]
    require(len(kept) == 1 and driven and len(fed) <= 1 and not frame.along(kept[0], frame.values))
    keys = frame.along(driven[0], frame.keys)
    require(all(Counter(frame.along(term, frame.keys)) == Counter(keys) for term in driven))

    def beside_keys(term: Term) -> Node:
        return frame.product(frame.along(term, None) + frame.along(term, frame.values), term.negated)

    operands = {"decay": frame.product(kept[0].factors, kept[0].negated), "k": frame.product(keys)}
    if len(driven) == 1:
        operands["v"] = frame.product(frame.along(driven[0], frame.values))
        operands["write"] = frame.product(frame.along(driven[0], None), driven[0].negated)
    else:
        operands |= {"v": reduce(ops.Add.of, map(beside_keys, driven)), "write": frame.product([])}
    if not fed:
        return operands, NO_FEEDBACK
    (term,) = fed
    operands["a"] = frame.swapped(frame.product(frame.along(term, frame.summed)))
    operands["erase"] = beside_keys(Term(term.factors, negated=not term.negated))
    if Counter(targets := frame.along(term, frame.keys)) == Counter(keys):
        return operands, ALONG_K
    return operands | {"b": frame.product(targets)}, ALONG_B


def _readouts(frame: Frame, states: dict[Node, Form], roots: Sequence[Node]) -> dict[Node, Form]:
    """The sums over the state's keys, which must be all that the roots see of it."""
    known, found = dict(states), dict[Node, Form]()
    for node in walk(roots, stop=states.__contains__):
        if node in states or not any(arg in known for arg in node.args):
            continue
        form = frame.form(node, known)
        is_done = all(term.is_read for term in form.terms if term.state)
        (found if is_done else known)[node] = form
    require(not any(root in known for root in roots))
    nodes = walk(found)
    inside = dependents(nodes, states)
    require(all(f not in inside for form in found.values() for term in form.terms for f in walk(term.factors)))
    return found


def _total(frame: Frame, terms: Sequence[Term], y: Node) -> Node:
    def value(term: Term) -> Node:
        outside = [factor for factor in term.factors if frame.summed not in frame.kinds(factor)]
        return frame.product([*outside, y] if term.state else outside, term.negated)

    return reduce(ops.Add.of, map(value, terms))
