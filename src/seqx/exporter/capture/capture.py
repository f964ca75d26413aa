"""From a model and its example to a graph."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from seqx.errors import ExportError, InputError, SeqxError
from seqx.exporter.capture import substitutes
from seqx.exporter.capture.interceptor import Interceptor
from seqx.exporter.capture.location import error_line
from seqx.exporter.capture.sizes import Limits, Sizes, current_sizes
from seqx.exporter.capture.stretching import Stretcher
from seqx.exporter.capture.tracer import Tracer
from seqx.exporter.example import Example
from seqx.exporter.graph import build
from seqx.exporter.graph.node import Node
from seqx.exporter.graph.rewrite import Graph
from seqx.exporter.passes.lift_loops import lift_loops
from seqx.models import scans
from seqx.parity import calling
from seqx.parity.namespaces import Namespace, assigned, namespaces_used
from seqx.runtime.manifest import Route


@dataclass(frozen=True)
class Captured:
    graph: Graph
    routes: dict[str, Route]  # of each output, by name
    limits: Limits
    notes: tuple[str, ...]
    adjustments: tuple[str, ...]
    numbers: set[int]  # that the code around the loops names


def capture(model: torch.nn.Module, example: Example, keep: Sequence[str] | None) -> Captured:
    with _ONE_AT_A_TIME, calling.evaluating(model):
        namespaces, tracer = _warm_up(model, example), Tracer(Sizes(example.batch, example.length))
        swaps = substitutes.Substitutes(tracer, namespaces)
        graph, routes = _record(model, example, keep, namespaces, swaps, tracer)
        graph, limits = lift_loops(graph, tracer.loops, tracer.sizes), tracer.sizes.limits()
        if tracer.joins_lists:
            _refuse_cut_lists(model, example, keep, namespaces)
    return Captured(graph, routes, limits, tuple(swaps.notes), tuple(swaps.adjustments), tracer.numbers)


def _refuse_cut_lists(
    model: torch.nn.Module, example: Example, keep: Sequence[str] | None, namespaces: list[Namespace]
) -> None:
    tracer = Tracer(Sizes(example.batch, example.length))
    stretcher = Stretcher(tracer)
    try:
        _record(model, example, keep, namespaces, substitutes.Substitutes(tracer, namespaces), tracer, stretcher)
    except ExportError:
        if stretcher.found_a_cut:  # any other failure is the stretching's own doing
            raise
    finally:
        stretcher.restore()


def _record(
    model: torch.nn.Module,
    example: Example,
    keep: Sequence[str] | None,
    namespaces: list[Namespace],
    swaps: substitutes.Substitutes,
    tracer: Tracer,
    stretcher: Stretcher | None = None,
) -> tuple[Graph, dict[str, Route]]:
    twins, interceptor = list(example.tensors()), Interceptor(tracer, stretcher)
    inputs = tuple(build.graph_input(spec.name, example.shape_of(spec), twin.dtype) for spec, twin in twins)
    with ExitStack() as stack:
        stack.callback(current_sizes.reset, current_sizes.set(tracer.sizes))
        stack.callback(_remember(model), lambda before, after: True)
        stack.enter_context(swaps.installed(model))
        for name, function in interceptor.builtins().items():
            for namespace in (*namespaces, vars(substitutes), vars(scans)):
                if name not in namespace:
                    stack.enter_context(assigned(namespace, name, function))
        # As under torch.export, so that libraries skip their checks of values.
        for flag in ("_is_compiling_flag", "_is_exporting_flag"):
            stack.enter_context(assigned(vars(torch.compiler), flag, True))
        taps = stack.enter_context(_following_modules(model, tracer))
        # In inference mode, whole operations such as `linear` reach the tracer before PyTorch takes them apart.
        with torch.inference_mode(), torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING):
            tensors = [tracer.wrap(node, twin.clone()) for node, (_, twin) in zip(inputs, twins, strict=True)]
            result = _trace(model, example.arguments(tensors), tracer, interceptor, stretcher or nullcontext())
            routes = _output_routes(result, keep, {spec.name for spec in example.inputs})
            outputs = tuple(tracer.read(calling.follow(result, route)) for route in routes.values())
    return Graph(inputs, outputs, taps=taps), routes


_ONE_AT_A_TIME = threading.RLock()  # a capture changes globals, and must find them as it left them
_VIEW_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


def _warm_up(model: torch.nn.Module, example: Example) -> list[Namespace]:
    """Run one row for real: lazy set-up happens, and the code that the model uses shows itself."""
    restore = _remember(model)
    try:
        return namespaces_used(lambda: calling.call(model, example.arguments(example.first_row())))
    except SeqxError:
        raise
    except Exception as error:
        where = error_line(error)
        raise InputError(f"The model fails on one row of its example, at {where}: {error!r}") from error
    finally:
        # A table cached for the example's length would otherwise become a limit on the length.
        restore(lambda before, after: any(torch.is_tensor(v) and before.get(k) is not v for k, v in after.items()))


def _remember(model: torch.nn.Module) -> Callable[[Callable[[dict[str, Any], dict[str, Any]], bool]], None]:
    """Gives a function that undoes assignments to attributes and buffers, in the modules that its test picks."""
    saved = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]

    def restore(picks: Callable[[dict[str, Any], dict[str, Any]], bool]) -> None:
        for module, attributes, buffers in saved:
            if module._parameters.keys() == attributes["_parameters"].keys() and picks(
                attributes | buffers, vars(module) | module._buffers
            ):
                for current, before in ((vars(module), attributes), (module._buffers, buffers)):
                    current.clear()
                    current.update(before)

    return restore


@contextmanager
def _following_modules(model: torch.nn.Module, tracer: Tracer) -> Iterator[dict[tuple[str, int], Node]]:
    """Keeps the tracer's module path current, and collects each module's first output."""
    taps: dict[tuple[str, int], Node] = {}
    paths, calls = {module: path for path, module in model.named_modules()}, Counter[str]()
    in_loops: set[str] = set()  # there, the number of calls depends on the length

    def enter(module: torch.nn.Module, args: Any) -> None:
        tracer.modules.append(paths[module])
        tracer.called[paths[module]] = module

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        path = tracer.modules.pop()
        first = next((value for _, value in calling.leaves(result) if torch.is_tensor(value)), None)
        if tracer.loop:
            in_loops.add(path)
        elif path and path not in in_loops and first is not None:
            with tracer.building("output"):
                taps[path, calls[path]] = tracer.read(first)
        calls[path] += 1

    with ExitStack() as stack:
        for module in paths:
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(module.register_forward_hook(leave))
        yield taps


def _trace(
    model: torch.nn.Module,
    arguments: dict[str, Any],
    tracer: Tracer,
    interceptor: Interceptor,
    above: AbstractContextManager[Any],
) -> Any:
    try:
        with tracer, interceptor, above:
            result = calling.call(model, arguments)
    except Exception as error:
        if tracer.error:
            raise tracer.error from error.__context__
        if isinstance(error, SeqxError):
            raise
        tracer.sizes.limits()  # a size that was fixed earlier is the likelier cause
        cause = str(error).partition("\n")[0]
        if "TorchScript" in cause:
            cause += " Scripted code hides its loops: set PYTORCH_JIT=0 to run it as Python."
        raise ExportError(
            f"{error_line(error)} fails with a symbolic batch and length: {type(error).__name__}: {cause}"
        ) from error
    if tracer.error:
        raise tracer.error
    if tracer.loop:
        raise ExportError(f"{tracer.loop.origin} leaves its loop early. Run every step, and mask the unwanted ones.")
    return result


def _output_routes(result: Any, keep: Sequence[str] | None, taken: set[str]) -> dict[str, Route]:
    routes = {}
    for route, value in calling.leaves(result):
        if torch.is_tensor(value):
            name = ".".join(map(str, route if route and isinstance(route[0], str) else ("output", *route)))
            routes[f"output.{name}" if name in taken or name.startswith(("past.", "present.")) else name] = route
    if not routes:
        raise ExportError("The model returns no tensor. Return tensors, alone or in tuples, dicts or dataclasses.")
    unknown = [name for name in keep or () if name not in routes]
    if unknown:
        raise InputError(f"The model has no output {unknown[0]!r}. It has: {', '.join(routes)}.")
    return {name: routes[name] for name in keep} if keep else routes
