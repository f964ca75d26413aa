"""`while t < length:` as a captured loop.

Python gives no hold on such a loop but its test. So the test runs the steps, and puts each step's index in the counter.
"""

import ast
import ctypes
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.fx.experimental.sym_node import SymNode

from seqx.calling.namespaces import is_model_code
from seqx.exporter.capture.location import instruction
from seqx.exporter.capture.loops.step_index import Step
from seqx.exporter.capture.loops.steps import LoopRunner
from seqx.exporter.ir.dims import tidy

# With the counter on the left: which way it counts, and whether it takes the bound itself.
_TESTS = {ast.Lt: (1, 0), ast.LtE: (1, 1), ast.Gt: (-1, 0), ast.GtE: (-1, 1)}
_SYMINT_MODULES = (torch.__name__, SymNode.__module__)
_COMPARISONS = ("lt", "le", "gt", "ge")


class _Head(NamedTuple):
    counter: str
    sign: int
    takes_bound: int


class _Running(NamedTuple):
    head: _Head
    start: Any
    bound: Any
    steps: Iterator[Step]


@contextmanager
def capturing_while_loops(runner: LoopRunner) -> Iterator[None]:
    loops = _WhileLoops(runner)
    with ExitStack() as stack:
        for name in _COMPARISONS:
            stack.enter_context(patch.object(SymNode, name, loops.beginning(getattr(SymNode, name))))
            stack.enter_context(patch.object(Step, f"__{name}__", loops.continuing(getattr(Step, f"__{name}__"))))
        yield


class _WhileLoops:
    def __init__(self, runner: LoopRunner) -> None:
        self._runner, self._tracer, self._sizes = runner, runner.tracer, runner.tracer.sizes
        self._running: dict[tuple[FrameType, Any], _Running] = {}  # by frame and test

    def beginning(self, compare: Callable[..., Any]) -> Callable[..., Any]:
        """For a comparison of sizes, as the loop's first test is."""

        def test(left: SymNode, right: SymNode) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in _SYMINT_MODULES:
                frame = frame.f_back
            head = _head_at(frame) if left.shape_env is self._sizes.env and left.is_int() and right.is_int() else None
            start = head and frame.f_locals.get(head.counter)
            if not head or type(start) not in (int, torch.SymInt):
                return compare(left, right)
            start = self._sizes.formula(start)
            bound = tidy(sum(self._sizes.formula(torch.SymInt(side)) for side in (left, right)) - start)
            count = tidy((bound - start) * head.sign + head.takes_bound)
            if (
                not self._runner.varies(count)
                or self._sizes.depends_on_values(count)
                or not self._runner.plan.lifts_here()
            ):
                return compare(left, right)
            self._sizes.require(count >= 0, self._tracer.origin("").line)
            running = self._running[frame, _span(frame)] = _Running(head, start, bound, self._runner.run(count, frame))
            return left.wrap_bool(self._advance(frame, running))

        return test

    def continuing(self, compare: Callable[..., Any]) -> Callable[..., Any]:
        """For a comparison of the step index, as each later test is."""

        def test(step: Step, other: Any) -> Any:
            frame = sys._getframe(1)
            if (running := self._running.get((frame, _span(frame)))) is None:
                return compare(step, other)
            sign = running.head.sign
            is_next = step.loop.frame is frame and (step.sign, step.offset) == (sign, tidy(running.start + sign))
            if not is_next or type(other) not in (int, torch.SymInt) or self._sizes.formula(other) != running.bound:
                self._tracer.refuse("has a `while` loop that does not count in single steps to a fixed end")
            return self._advance(frame, running)

        return test

    def _advance(self, frame: FrameType, running: _Running) -> bool:
        head, step = running.head, next(running.steps, None)
        if step is None:
            del self._running[frame, _span(frame)]
            value = self._sizes.symint(tidy(running.bound + head.sign * head.takes_bound))
        else:
            value = Step(self._tracer, step.loop, head.sign, running.start)
        frame.f_locals[head.counter] = value
        if sys.version_info < (3, 13):  # until then, `f_locals` is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        return step is not None


def _span(frame: FrameType) -> Any:
    return instruction(frame).positions


def _head_at(frame: FrameType) -> _Head | None:
    if not is_model_code(frame.f_globals) or instruction(frame).opname != "COMPARE_OP":
        return None
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return _heads(source).get(tuple(_span(frame))) if "while" in source else None


@lru_cache(maxsize=32)
def _heads(source: str) -> dict[tuple[Any, ...], _Head]:
    """By the place of its test, each `while` that compares a name which it assigns to with something else."""
    try:
        loops = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While)]
    except SyntaxError:  # the file has changed since it was imported
        return {}
    heads = {}
    for loop in loops:
        test = loop.test
        if not isinstance(test, ast.Compare) or len(test.ops) > 1 or type(test.ops[0]) not in _TESTS:
            continue
        stored = {n.id for n in ast.walk(loop) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        sign, takes_bound = _TESTS[type(test.ops[0])]
        for side, way in ((test.comparators[0], -sign), (test.left, sign)):
            if isinstance(side, ast.Name) and side.id in stored:
                span = test.lineno, test.end_lineno, test.col_offset, test.end_col_offset
                heads[span] = _Head(side.id, way, takes_bound)
    return heads
