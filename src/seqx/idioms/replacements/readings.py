"""The ways to read a call as one of the plain recurrences: a part for each argument, and a source for each result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from seqx.idioms.replacements.layouts import BATCH, TIME, Flat, Layout
from seqx.idioms.replacements.recurrences import RECURRENCES, Options, Recurrence, Role

_Form = Callable[[Tensor], Tensor]

# What a function may do to an output or a state before it returns it.
_FORMS: tuple[_Form, ...] = (
    lambda x: x,
    lambda x: x.transpose(-1, -2),
    lambda x: x.flatten(2),
    lambda x: x.squeeze(1),
    lambda x: x.squeeze(-1),
    lambda x: x.unsqueeze(-1),
)


@dataclass(frozen=True)
class Part:
    role: Role
    form: str
    layout: Layout

    def arranged(self, x: Tensor) -> Tensor:
        """As the recurrence takes it."""
        wanted, x = self.role.forms.split()[0], self.layout.leading(x)
        x = x[tuple(0 if letter == "1" else slice(None) for letter in self.form)]
        given = self.form.replace("1", "")
        x = x.permute([given.index(letter) for letter in wanted if letter in given])
        return x[tuple(slice(None) if letter in given else None for letter in wanted)]


@dataclass(frozen=True)
class Reading:
    recurrence: Recurrence
    parts: dict[int, Part]  # by the place of the argument
    options: Options
    results: Flat
    sources: tuple[tuple[int, _Form], ...] = ()  # for each tensor among the results

    def outputs(self, values: Sequence[Any]) -> Sequence[Tensor]:
        given = {part.role.name: part.arranged(values[place]) for place, part in self.parts.items()}
        return self.recurrence.function(**given, **self.options)

    def __call__(self, values: Sequence[Any]) -> Any:
        """What the function returns for these flat arguments."""
        outputs, results = self.outputs(values), list(self.results.values)
        for (place, layout), (index, form) in zip(self.results.layouts.items(), self.sources, strict=True):
            results[place] = layout.restored(form(outputs[index])).contiguous()
        return self.results.spec.unflatten(results)


def castings(layouts: Mapping[int, Layout]) -> list[tuple[Recurrence, dict[int, Part]]]:
    """Each way in which the shapes allow all of these tensors a part."""
    return [(kind, parts) for kind in RECURRENCES for parts in _cast(list(layouts.items()), kind.roles, {})]


def _cast(pending: list[tuple[int, Layout]], roles: Sequence[Role], sizes: dict[str, int]) -> Iterator[dict[int, Part]]:
    if sum(role.required for role in roles) > len(pending):
        return
    if not pending:
        yield {}
        return
    place, layout = pending[0]
    for role in roles if layout.is_float else ():
        for form in role.forms.split():
            if (known := _sizes_with(form, layout, sizes)) is not None:
                for parts in _cast(pending[1:], [other for other in roles if other is not role], known):
                    yield {place: Part(role, form, layout)} | parts


def _sizes_with(form: str, layout: Layout, sizes: dict[str, int]) -> dict[str, int] | None:
    letters = form.lstrip(BATCH + TIME)
    if form != layout.varying + letters or len(form) != len(layout.shape) or len(letters) != len(layout.widths):
        return None
    known = sizes | {"1": 1}
    pairs = zip(letters, layout.widths, strict=True)
    return known if all(size == 1 or known.setdefault(letter, size) == size for letter, size in pairs) else None


def readings(
    recurrence: Recurrence,
    parts: dict[int, Part],
    numbers: Sequence[float],
    results: Flat,
    example: tuple[Sequence[Any], Sequence[Tensor]],
    agree: Callable[[Tensor, Tensor], bool],
) -> Iterator[Reading]:
    """Those that turn the example's flat arguments into its results, which have batch and time first."""
    values, wanted = example
    for options in recurrence.options(numbers):
        reading = Reading(recurrence, parts, options, results)
        try:
            outputs = reading.outputs(values)
        except (RuntimeError, ValueError):  # the heads do not fit their groups
            return
        if not {tensor.numel() for tensor in wanted} <= {output.numel() for output in outputs}:
            return
        sources = []
        for tensor in wanted:
            ways = ((index, form) for index in range(len(outputs)) for form in _FORMS)
            if not (source := next((way for way in ways if agree(way[1](outputs[way[0]]), tensor)), None)):
                break
            sources.append(source)
        else:
            yield replace(reading, sources=tuple(sources))
