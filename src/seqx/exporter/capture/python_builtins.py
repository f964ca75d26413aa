"""Versions of Python's built-ins that know symbolic lengths, for the model's globals."""

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from seqx.exporter.capture.loops.step_index import Step
from seqx.exporter.capture.loops.step_lists import Watched
from seqx.exporter.capture.loops.steps import LoopRunner, Steps
from seqx.exporter.capture.tensors import Traced
from seqx.exporter.capture.values.numbers import Number

_REDUCE = functools.reduce


def symbolic_builtins(runner: LoopRunner) -> dict[str, Any]:
    def steps_of(items: Any) -> Any:
        if isinstance(items, Watched) and (steps := runner.as_steps(items)) is not None:
            return steps
        return items.unbind(0) if isinstance(items, Traced) and items.dim() else items

    def any_range(*bounds: Any) -> Any:
        bounds = tuple(map(runner.tracer.size, bounds))
        if any(isinstance(bound, Step) for bound in bounds):
            runner.tracer.refuse("has an inner loop that grows with the step. Carry a running value, or use cumsum")
        if any(map(runner.varies, bounds)):
            start, stop, stride = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        else:
            fixed = range(*bounds)
            start, stop, stride = fixed.start, fixed.stop, fixed.step
            if stride not in (1, -1) or not runner.captures((stop - start) * stride, walks_a_tensor=False):
                return fixed
        if stride not in (1, -1):
            runner.tracer.refuse("loops in strides. Loop over single steps; seqx makes that fast")
        count = (stop - start) * stride
        if isinstance(count, int) and runner.varies(start):
            return [start + stride * step for step in range(count)]
        return Steps(runner, count, lambda step: (step if stride == 1 else -step) + start)

    def any_len(items: Any) -> Any:
        if isinstance(items, Traced | Steps):
            return items.length if isinstance(items, Steps) else items.shape[0]
        return runner.length_of(items) if isinstance(items, Watched) else len(items)

    def any_enumerate(iterable: Any, start: Any = 0) -> Any:
        items = steps_of(iterable)
        if not isinstance(items, Steps):
            return enumerate(items, start)
        return Steps(runner, items.length, lambda step: (step + start, items[step]))

    def any_zip(*iterables: Any, **options: Any) -> Any:
        if (unzipped := runner.lists.unzipped(iterables, **options)) is not None:
            return unzipped
        columns = list(map(steps_of, iterables))
        if not all(isinstance(column, Steps) for column in columns):
            columns = [c.unrolled() if isinstance(c, Steps) and c.is_fixed else c for c in columns]
        if not any(isinstance(column, Steps) for column in columns):
            return zip(*columns, **options)  # noqa: B905
        if not all(isinstance(column, Steps) for column in columns):
            runner.tracer.refuse("zips the steps with a Python sequence. Use enumerate, and index a tensor")
        return Steps(runner, min(c.length for c in columns), lambda step: tuple(c[step] for c in columns))

    def any_list(items: Any = ()) -> Any:
        return items if isinstance(items, Steps) else list(items)

    def any_tuple(items: Any = ()) -> Any:
        listed = list(items)
        if not isinstance(listed, Watched):
            return items if type(items) is tuple else tuple(listed)
        return runner.lists.watch(tuple(listed.recorded()), runner.lists.missing(listed))

    def any_isinstance(value: Any, kinds: Any) -> bool:
        return isinstance(_of_plain_type(value), kinds)

    def any_type(value: Any, *rest: Any, **options: Any) -> type:
        kind = type(_of_plain_type(value), *rest, **options)
        kind = torch.Tensor if kind is Traced else value.plain if isinstance(value, Watched) else kind
        return next((stand_in for stand_in in posing.values() if stand_in == kind), kind)  # for `type(x) is list`

    classes: dict[str, Any] = {"list": any_list, "range": any_range, "enumerate": any_enumerate, "zip": any_zip}
    classes |= {"tuple": any_tuple, "type": any_type}
    posing = {name: posing_as(getattr(builtins, name), new) for name, new in classes.items()}
    return {"len": any_len, "isinstance": any_isinstance, "min": _min, "sum": _sum, **posing}


def reduce_in_python(function: Callable[[Any, Any], Any], items: Any, *initial: Any) -> Any:
    """`functools.reduce`, with its running value in a variable, where capture can see it."""
    total = list(initial)
    for item in items:
        total = [function(total[0], item) if total else item]
    return _REDUCE(function, total)


def _min(*items: Any, **options: Any) -> Any:
    """A step wins a tie, so that `min(length, t + 1)` is the same index at the last step as at any other."""
    return min(*(items if options else sorted(items, key=lambda item: not isinstance(item, Step))), **options)


def _sum(items: Any, start: Any = 0) -> Any:
    return reduce_in_python(operator.add, items, start)


def _of_plain_type(value: Any) -> Any:
    if isinstance(value, Number):
        return value.in_example()
    if isinstance(value, Steps) and value.is_fixed:
        value.runner.tracer.refuse("asks for the type of a sequence of steps")  # so that it becomes a plain one
    return 0 if isinstance(value, torch.SymInt | Step) else 0.0 if isinstance(value, torch.SymFloat) else value


def posing_as(original: type, function: Callable[..., Any]) -> type:
    """A function that still works as the class in `isinstance`, comparisons and annotations."""

    class Posing(type):
        __call__ = staticmethod(function)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return subclass is cls or issubclass(subclass, original)

        def __getitem__(cls, parameters: Any) -> Any:
            return original[parameters]  # type: ignore[index]

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

    return Posing(original.__name__, (), {})
