"""Example inputs: from --example, from --input, or inferred where the model starts with an embedding."""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from seqx import calling
from seqx.calling.precision import as_input
from seqx.calling.preserving import preserved
from seqx.calling.scripts import as_python
from seqx.calling.scripts.attributes import following_assignments
from seqx.errors import InputError
from seqx.exporter import example
from seqx.exporter.calls.memory import trying
from seqx.runtime.files import read_arrays
from seqx.runtime.inputs import with_batch_axis
from seqx.runtime.manifest import BATCH, DTYPES, TIME, Shape, concrete
from seqx.runtime.sound import is_sound
from seqx.sources.arguments import parse_arguments
from seqx.sources.sound_examples import sound_example
from seqx.sources.user_code import blaming, seeded

_BATCH_SIZE, _LENGTH = 2, 16
_MOST_VALUES = 1 << 28
_SPEC = re.compile(r"\s*(\w+)\s*:\s*(?:torch\.)?(\w+)\s*\[(.*)\]\s*")
_FIXED = re.compile(r"\s*\w+\s*=")
_DTYPE_ALIASES = dict.fromkeys(("float", "fp32", "f32", "bfloat16"), "float32") | {"long": "int64", "int": "int64"}
_SPEC_HELP = "--input 'NAME:DTYPE[batch,time,...]'"


@dataclass(frozen=True)
class Example:
    """The arguments of `seqx.export` that describe a call of the model."""

    inputs: tuple[Tensor, ...] | dict[str, Any]
    time_axis: int | dict[str, Any] | None
    synthetic: bool
    outputs: tuple[str, ...] | None  # those worth keeping, where not all are
    sample_rate: int | None = None  # of a recording


def make_example(
    model: nn.Module,
    specs: Sequence[str] = (),
    file: Path | None = None,
    *,
    time_axis: int | None = 1,
    max_length: int | None = None,
    carried: Sequence[str] = (),
    call_length: int | None = None,
) -> Example:
    """A call that is known to run. With both a file and specs, the file gives the values and the specs the axes."""
    fixed = parse_arguments([spec for spec in specs if _FIXED.match(spec)])
    declared = {name: (dtype, shape) for name, dtype, shape in (_parse_spec(s) for s in specs if not _FIXED.match(s))}
    if len(declared.keys() | fixed.keys()) < len(specs):
        raise InputError("Two --input options have the same name.")
    inferred, length = not declared and file is None, call_length or min(_LENGTH, max_length or _LENGTH)
    if inferred and time_axis is None:
        raise InputError(
            "With no time axis, the sizes are unknown. Give --input 'NAME:DTYPE[batch,SIZE]' or --example."
        )
    if inferred:
        declared = {_token_parameter(model): ("int64", (TIME, BATCH) if time_axis == 0 else (BATCH, TIME))}
    rate = None
    # The first call gets None for a state that it cannot go without.
    fixed = dict.fromkeys(name for name in carried if name in _required(model)) | fixed
    with seeded():
        if file and is_sound(file):
            others = {name: _random(name, *declared[name], length) * 0 for name in carried if name in declared}
            name = next(n for n in (*declared, *_parameters(model), "x") if n not in fixed and n not in carried)
            shape, samples, rate = sound_example(
                file,
                declared[name][1] if name in declared else None,
                call_length,
                lambda array: _fault(model, _bind(model, fixed | others | {name: torch.tensor(array)})),
            )
            declared[name], tensors = ("float32", shape), {name: torch.tensor(samples), **others}
        elif file is None:
            tensors = {name: _random(name, dtype, shape, length) for name, (dtype, shape) in declared.items()}
        else:
            tensors = _read_example(file, model, declared, time_axis)
    tensors = {name: t * 0 if name in carried and file is None else t for name, t in tensors.items()}
    inputs = _bind(model, fixed | {name: as_input(model, tensor) for name, tensor in tensors.items()})
    axes: dict[str, Any] = {name: shape for name, (_, shape) in declared.items()}
    if time_axis is None:
        axes = dict.fromkeys(tensors) | axes
    elif time_axis != 1:  # On the usual axis, the exporter tells sequences from the other inputs itself.
        axes = {name: time_axis for name, tensor in tensors.items() if tensor.dim() > max(time_axis, 1)} | axes
    if isinstance(inputs, tuple):  # The exporter names the members of *args by their place.
        routes = [".".join(map(str, route)) for route, _ in calling.leaves(calling.name_arguments(model, inputs))]
        axes = {route: axes[name] for name, route in zip(tensors, routes, strict=True) if name in axes}
    layout = {name: axis for name, axis in axes.items() if name not in carried} if declared else time_axis
    if carried or call_length:  # the exporter finds how such calls run
        return Example(inputs, layout, not file, None, rate)
    trial = example.Example.of(model, inputs, layout, max_length)
    # One row, as in the exporter: a model may be right only for rows that run alone.
    arguments = trial.named if inferred else trial.arguments(trial.first_row())
    fix = f"Describe its inputs with {_SPEC_HELP}, or give real ones with --example."
    fix += " If it takes pieces of one length, give --call-length." * (not inferred)
    with (
        preserved(model) as guard,  # a model that keeps state must start from what it was loaded with
        seeded(),
        blaming("run the model", fix),
        torch.no_grad(),
        as_python(),
        following_assignments(),
        guard,
        _Lookups() as lookups,
    ):
        try:
            result = calling.call(model, arguments)
        except Exception:
            if file is None:
                raise
            result = calling.call(model, trial.named)  # it may work at the example's own sizes alone
    if inferred and not lookups.saw(*tensors.values()):
        raise InputError(f"The model does not start with an embedding, so its input is unknown. Give {_SPEC_HELP}.")
    only_logits = _is_from_transformers(model) and isinstance(result, Mapping) and "logits" in result
    return Example(inputs, layout, not file, ("logits",) if only_logits else None, rate)


def _fault(model: nn.Module, inputs: tuple[Tensor, ...] | dict[str, Any]) -> str:
    try:
        with trying(model):
            calling.call(model, calling.name_arguments(model, inputs))
    except Exception as error:  # the user's own code
        return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    return ""


def _parse_spec(text: str) -> tuple[str, str, Shape]:
    match = _SPEC.fullmatch(text)
    if not match:
        raise InputError(f"Cannot read the input {text!r}. Write it like 'x:float32[batch,time,64]'.")
    dtype = _DTYPE_ALIASES.get(match[2].lower(), match[2].lower())
    if dtype not in DTYPES:
        raise InputError(f"{match[2]} in {text!r} is not a type. Use float32, int64 or bool, for example.")
    words = match[3].lower().replace(",", " ").split()
    shape = tuple(int(word) if word.isdecimal() else word for word in words)
    if wrong := [size for size in shape if size == 0 or (isinstance(size, str) and size not in (BATCH, TIME))]:
        raise InputError(f"{wrong[0]} in {text!r} is not an axis. An axis is batch, time or a positive size.")
    return match[1], dtype, shape


def _random(name: str, dtype: str, shape: Shape, length: int) -> Tensor:
    sizes, kind = concrete(shape, _BATCH_SIZE, length), getattr(torch, dtype)
    if math.prod(sizes) > _MOST_VALUES:
        raise InputError(f"An example of {name} would hold more than {_MOST_VALUES:,} values. Check its sizes.")
    # Every table has rows 0 and 1. The exporter finds out how many more.
    return (torch.randn(sizes) if kind.is_floating_point else torch.randint(2, sizes)).to(kind)


def _read_example(
    file: Path, model: nn.Module, declared: Mapping[str, tuple[str, Shape]], time_axis: int | None
) -> dict[str, Tensor]:
    arrays = read_arrays(file)
    arrays = arrays if isinstance(arrays, dict) else {"arr_0": arrays}
    # np.savez names its positional arguments arr_0, arr_1, ...
    unnamed = {f"arr_{index}": name for index, name in enumerate(declared or _parameters(model))}
    arrays = {unnamed.get(name, name): array for name, array in arrays.items()}
    if absent := [name for name in declared if name not in arrays]:
        raise InputError(f"{file} has no array {absent[0]!r}. It has: {', '.join(arrays)}.")
    tensors = {}
    for name, array in arrays.items():
        if array.dtype.name not in DTYPES or not array.size or np.isnan(array).any():
            raise InputError(f"{name} in {file} must hold numbers, at least one and no NaN.")
        # NumPy's defaults and compact storage types are rarely what a float32 model takes.
        natural = "float32" if array.dtype.kind == "f" else "bool" if array.dtype.kind == "b" else "int64"
        dtype, shape = declared.get(name, (natural, array.shape))
        array = with_batch_axis(shape, array)
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) != array.ndim or any(want != got for want, got in sizes if isinstance(want, int)):
            raise InputError(f"{name} in {file} has the shape {list(array.shape)}, but --input says {list(shape)}.")
        tensors[name] = torch.from_numpy(array.astype(dtype, order="C"))
    undeclared = {name: tensor for name, tensor in tensors.items() if name not in declared}
    return tensors | example.as_one_row(undeclared, time_axis)


def _parameters(model: nn.Module) -> dict[str, inspect.Parameter]:
    everything = calling.signature_of(model).parameters
    return {name: p for name, p in everything.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _required(model: nn.Module) -> list[str]:
    return [name for name, parameter in _parameters(model).items() if parameter.default is parameter.empty]


def _token_parameter(model: nn.Module) -> str:
    names = _required(model) or list(_parameters(model))[:1] or ["tokens"]
    if len(names) > 1 or not any(map(_is_an_embedding, model.modules())):
        examples = " ".join(f"--input '{name}:float32[batch,time,SIZE]'" for name in names)
        raise InputError(
            f"Cannot tell what the model takes. Give {examples} with the axes in the model's own order, "
            "or --example INPUTS.npz."
        )
    return names[0]


def _is_an_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or getattr(module, "original_name", None) == "Embedding"  # if scripted


def _bind(model: nn.Module, tensors: dict[str, Any]) -> tuple[Tensor, ...] | dict[str, Any]:
    kinds = {parameter.kind for parameter in calling.signature_of(model).parameters.values()}
    parameters = _parameters(model)
    if inspect.Parameter.VAR_POSITIONAL in kinds and not parameters:
        return tuple(tensors.values())
    unknown = [name for name in tensors if name not in parameters and inspect.Parameter.VAR_KEYWORD not in kinds]
    missing = [name for name in _required(model) if name not in tensors]
    if unknown or missing:
        problem = f"has no input {unknown[0]!r}" if unknown else f"also needs {', '.join(missing)}"
        advice = "" if unknown else f" If that is no tensor, give --input {missing[0]}=VALUE."
        raise InputError(f"The model's forward({', '.join(parameters)}) {problem}.{advice}")
    return {name: tensors[name] for name in parameters if name in tensors} | tensors


def _is_from_transformers(model: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(model).__mro__)


class _Lookups(TorchFunctionMode):
    """Collects the ids that reach an embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            self.ids.append(args[0])
        elif func is torch.ops.aten.embedding.default:
            self.ids.append(args[1])
        return func(*args, **(kwargs or {}))

    def saw(self, tokens: Tensor) -> bool:
        """Whether the tokens did: whole, transposed or a step at a time, but not a table of positions."""
        return any(ids.numel() > 1 and ids.max() <= tokens.max() for ids in self.ids)
