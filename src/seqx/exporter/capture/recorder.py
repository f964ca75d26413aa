"""Runs a model in the two ways that capture needs: on symbolic tensors, and for real."""

import functools
import gc
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from types import CodeType
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from seqx import calling
from seqx.calling.namespaces import (
    Namespace,
    assigned,
    code_used,
    is_model_code,
    model_namespaces,
    swapped,
    with_builtins,
)
from seqx.calling.precision import from_pairs
from seqx.calling.preserving import Attributes
from seqx.calling.scripts import around_calls
from seqx.errors import ExportError, InputError, SeqxError
from seqx.exporter import stages
from seqx.exporter.capture.caches import Caches
from seqx.exporter.capture.interceptor import Interceptor
from seqx.exporter.capture.ledger import Ledger, whole_operations
from seqx.exporter.capture.location import Site, error_line
from seqx.exporter.capture.loops.lift_loops import lift_loops
from seqx.exporter.capture.loops.plan import LoopPlan
from seqx.exporter.capture.loops.python_state import Reach
from seqx.exporter.capture.loops.reserved_lists import reserving_lists
from seqx.exporter.capture.loops.steps import LoopRunner
from seqx.exporter.capture.loops.while_loops import capturing_while_loops
from seqx.exporter.capture.packing.parts import PackedPart
from seqx.exporter.capture.python_builtins import reduce_in_python, symbolic_builtins
from seqx.exporter.capture.sizes import Sizes
from seqx.exporter.capture.substitutes import Substitutes
from seqx.exporter.capture.tracer import READS_A_VALUE, Tracer
from seqx.exporter.capture.unrolling import UnrollingLimit
from seqx.exporter.capture.values.hooks import Hooks
from seqx.exporter.capture.values.plan import Retrace, ValuePlan
from seqx.exporter.capture.values.reading import ValueReader
from seqx.exporter.example import Example
from seqx.exporter.ir import build, ops
from seqx.exporter.ir.dims import BATCH, TIME, bind
from seqx.exporter.ir.node import Node
from seqx.exporter.ir.rewrite import Graph
from seqx.idioms import gradients
from seqx.idioms.encoders import without_shortcuts
from seqx.models import scans
from seqx.runtime.manifest import Route

_VIEW_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
_COMPILER_QUESTIONS = (torch.compiler.is_compiling, torch.compiler.is_exporting)


@dataclass(frozen=True)
class Way:
    """One way to trace a model."""

    compiling: bool = False  # as under torch.export, where libraries skip their checks of values
    guesses: bool = False
    ones: frozenset[sympy.Symbol] = frozenset()  # the sizes that are fixed at 1
    length: int | None = None  # in place of the example's
    digits: str = ""
    pretend: int | None = None  # the length for which the model's tests of it are answered


@dataclass(frozen=True)
class Trace:
    way: Way
    graph: Graph
    routes: dict[str, Route]  # of each output, by name
    tracer: ValueReader


class Recorder:
    def __init__(
        self, model: torch.nn.Module, example: Example, keep: Sequence[str] | None, guard: AbstractContextManager[Any]
    ) -> None:
        self.example, self.model, self._keep, self._guard = example, model, keep, guard
        code = self._warm_up()
        self.asks_if_compiling, self.gradient_askers = _asks_if_compiling(code), gradients.askers(code)
        self.substitutes, self._reach = Substitutes(code, model, example), Reach(code)
        self._namespaces = [*model_namespaces(code), *self.substitutes.plain_namespaces, vars(scans)]
        self._attributes, self.caches = Attributes(model), Caches()
        self.loop_plan, self.value_plan = LoopPlan(), ValuePlan([part for part, _ in code])
        self.follows_values: Callable[[Way, Site], bool] = lambda way, site: True  # where it reads one
        self.obstacles: list[str] | None = None  # with a list, a trace goes on past each refusal, and notes it here
        self.files = {Path(part.co_filename) for part, space in code if is_model_code(space)}

    def _warm_up(self) -> list[tuple[CodeType, Namespace]]:
        """Run one row for real: lazy set-up happens, and the code that the model uses shows itself."""
        attributes, arguments = Attributes(self.model), self.example.arguments(self.example.first_row())
        try:
            with without_shortcuts(self.model), self._guard:
                return code_used(lambda: calling.call(self.model, arguments))
        except SeqxError:
            raise
        except Exception as error:
            where, rows = error_line(error), self.example.least_batch
            raise InputError(
                f"The model fails on {'one row' if rows == 1 else f'{rows} rows'} of its example, at {where}: {error!r}"
            ) from error
        finally:
            # A table cached for the example's length would otherwise become a limit on the length.
            attributes.restore(only_tensors=True)

    def run(self, inputs: Sequence[torch.Tensor], routes: Mapping[str, Route], ledger: Ledger) -> list[torch.Tensor]:
        """The outputs on plain tensors, with Python's own built-ins."""
        inputs = [tensor.to(like.device, copy=True) for tensor, like in zip(inputs, self.example.values, strict=True)]
        arguments = self.example.arguments(inputs)
        ledger.inputs(inputs)
        try:
            with self.substitutes.installed(self.model, ledger), whole_operations(), self._guard, ledger:
                result = calling.call(self.model, arguments)
        finally:
            self.caches.reset()
            self._attributes.restore()
        outputs = [calling.follow(result, route) for route in routes.values()]
        ledger.outputs(outputs)
        return [output.cpu() for output in outputs]

    def trace(self, way: Way) -> Trace:
        return self.loop_plan.best(lambda: self._trace_as_planned(way), lambda trace: trace.tracer.doubts)

    def _trace_as_planned(self, way: Way) -> Trace:
        while True:
            try:
                with suppress(Retrace):
                    return self._trace_once(way)
            except ExportError:
                if not self.value_plan.assume_whole_rows():
                    raise

    def _trace_once(self, way: Way) -> Trace:
        example = replace(self.example, length=way.length or self.example.length)
        with _collector_paused():
            sizes = Sizes(example.batch, example.length, way.digits, way.pretend)
            follows = functools.partial(self.follows_values, way)
            tracer = ValueReader(sizes, way.guesses, follows, self.value_plan, self._reach)
            tracer.obstacles = self.obstacles
            graph, routes = self._record(replace(example, length=1) if TIME in way.ones else example, way, tracer)
        if not way.guesses and self.obstacles is None:
            graph = stages.run(_lift_loops, graph, tracer)
        return Trace(way, graph, routes, tracer)

    def _record(self, example: Example, way: Way, tracer: ValueReader) -> tuple[Graph, dict[str, Route]]:
        twins, ones = list(example.tensors(1 if BATCH in way.ones else example.batch)), dict.fromkeys(way.ones, 1)
        inputs = tuple(
            build.graph_input(spec.name, tuple(bind(size, ones) for size in example.shape_of(spec)), twin.dtype)
            for spec, twin in twins
        )
        runner = LoopRunner(tracer, self._reach, self.loop_plan)
        with ExitStack() as stack:
            stack.callback(self._attributes.restore)
            stack.enter_context(runner.lists)
            stack.enter_context(reserving_lists(runner))
            stack.enter_context(capturing_while_loops(runner))
            stack.enter_context(torch.backends.opt_einsum.flags(enabled=False))  # its planner fixes the sizes
            stack.enter_context(tracer.sizes.installed())
            stack.enter_context(Hooks(tracer).installed())
            stack.enter_context(self.caches.keyed_by_sizes(tracer))
            stack.enter_context(self.substitutes.installed(self.model, tracer.ledger, tracer))
            stack.enter_context(with_builtins(self._namespaces, symbolic_builtins(runner)))
            stack.enter_context(swapped(self.model, [*self._namespaces, vars(functools)], reduce, reduce_in_python))
            for flag in ("_is_compiling_flag", "_is_exporting_flag") if way.compiling else ():
                stack.enter_context(assigned(vars(torch.compiler), flag, True))
            if example.has_fixed_size:
                stack.enter_context(UnrollingLimit())
            taps = stack.enter_context(_following_modules(self.model, tracer))
            # In inference mode, whole operations such as `linear` reach the tracer before PyTorch takes them apart.
            with torch.inference_mode(), torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING):
                tensors = [
                    tracer.wrap(ops.FromPairs()(x) if spec.is_complex else x, from_pairs(twin.clone(), spec.is_complex))
                    for x, (spec, twin) in zip(inputs, twins, strict=True)
                ]
                tracer.ledger.inputs(tensors)
                result = _call_traced(self.model, example.arguments(tensors), tracer, runner)
                routes = _output_routes(result, self._keep, {spec.name for spec in example.inputs})
                outputs = [calling.follow(result, route) for route in routes.values()]
                tracer.ledger.outputs(outputs)
                return Graph(inputs, tracer.read_outputs(outputs), taps=taps), routes


@functools.wraps(lift_loops, assigned=["__name__"])
def _lift_loops(graph: Graph, tracer: ValueReader) -> Graph:
    return tracer.finished(lift_loops(graph, tracer.loops, tracer.sizes))


def _asks_if_compiling(code: list[tuple[CodeType, Namespace]]) -> bool:
    """PyTorch asks too, to no effect, around every module and every dispatch mode."""
    named = (
        (name, space.get(name))
        for part, space in code
        if not part.co_qualname.startswith(("DisableContext.", "Module._call_impl"))
        for name in part.co_names
    )
    return any(name == asked.__name__ or value is asked for name, value in named for asked in _COMPILER_QUESTIONS)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """So that the collector's youngest generation holds just what is made from now on."""
    enabled = gc.isenabled()
    gc.disable()
    gc.collect(0)
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _following_modules(model: torch.nn.Module, tracer: Tracer) -> Iterator[dict[tuple[str, int], Node]]:
    """Keeps the tracer's module path current, and collects each module's first output."""
    taps: dict[tuple[str, int], Node] = {}
    paths, calls = {module: path for path, module in model.named_modules()}, Counter[str]()
    in_loops: set[str] = set()  # there, the number of calls depends on the length or on values

    def enter(module: torch.nn.Module, args: Any) -> None:
        tracer.modules.append(paths[module])

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        path = tracer.modules.pop()
        first = next((value for _, value in calling.leaves(result) if torch.is_tensor(value)), None)
        if tracer.running or tracer.ledger.in_branch():
            in_loops.add(path)
        elif path and path not in in_loops and first is not None:
            with tracer.building("output"):
                taps[path, calls[path]] = tracer.read(first)
        calls[path] += 1

    with around_calls(model, enter, leave):
        yield taps


def _call_traced(model: torch.nn.Module, arguments: dict[str, Any], tracer: ValueReader, runner: LoopRunner) -> Any:
    try:
        with tracer, tracer.ledger, Interceptor(runner, tracer):
            result = calling.call(model, arguments)
    except Exception as error:
        if tracer.error:
            raise tracer.error from error.__context__
        if isinstance(error, SeqxError):
            raise
        tracer.widen_for(error)
        tracer.sizes.limits()  # a size that was fixed earlier is the likelier cause
        if isinstance(error, GuardOnDataDependentSymNode):
            raise ExportError(f"{error_line(error)} {READS_A_VALUE}.") from error
        cause = str(error).partition("\n")[0]
        raise ExportError(f"{error_line(error)} fails when it is traced: {type(error).__name__}: {cause}") from error
    if tracer.error:
        raise tracer.error
    for loop in tracer.running:
        raise ExportError(f"{loop.origin} leaves its loop early. Run every step, and mask the unwanted ones.")
    return result


def _output_routes(result: Any, keep: Sequence[str] | None, taken: set[str]) -> dict[str, Route]:
    routes = {}
    for route, value in calling.leaves(result):
        if isinstance(value, PackedPart) and not keep:
            raise ExportError("The model returns a packed sequence. Pad it first, or name the outputs to keep.")
        if torch.is_tensor(value):
            name = ".".join(map(str, route if route and isinstance(route[0], str) else ("output", *route)))
            routes[f"output.{name}" if name in taken or name.startswith(("past.", "present.")) else name] = route
    if not routes:
        raise ExportError("The model returns no tensor. Return tensors, alone or in tuples, dicts or dataclasses.")
    unknown = [name for name in keep or () if name not in routes]
    if unknown:
        raise InputError(f"The model has no output {unknown[0]!r}. It has: {', '.join(routes)}.")
    return {name: routes[name] for name in keep} if keep else routes
