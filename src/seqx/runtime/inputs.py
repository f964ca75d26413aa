"""Turns what a caller passes into the arrays that the graph takes, or says why it cannot."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqx.errors import InputError
from seqx.runtime.manifest import BATCH, TIME, Input, Manifest, Shape


class Chunk(NamedTuple):
    """Inputs of the right types and shapes. Token ids are checked apart, since padding may hold anything."""

    arrays: list[np.ndarray]
    batch: int
    length: int
    lengths: np.ndarray | None = None  # of each row, where some are shorter than `length`


def read_chunk(
    manifest: Manifest, positional: Sequence[Any], named: dict[str, Any], lengths: Any, default_batch: int
) -> Chunk:
    names = [spec.name for spec in manifest.inputs]
    rest = names[len(positional) :]
    if lengths is not None and "lengths" in rest:  # the model's own input of that name comes first
        named, lengths = {**named, "lengths": lengths}, None
    if len(positional) > len(names) or set(named) != set(rest):
        given = f"{len(positional)} by position" + (f" and {', '.join(named)} by name" if named else "")
        raise InputError(f"The model's inputs are {', '.join(names)}, but it was given {given}.")
    values = [*positional, *(named[name] for name in rest)]
    arrays = [_convert(spec, value) for spec, value in zip(manifest.inputs, values, strict=True)]
    arrays = [with_batch_axis(spec.shape, array) for spec, array in zip(manifest.inputs, arrays, strict=True)]
    sizes = _named_sizes(manifest.inputs, arrays)
    batch, length = sizes.get(BATCH, default_batch), sizes.get(TIME, 1)
    return Chunk(arrays, batch, length, None if lengths is None else _row_lengths(lengths, batch, length))


def with_batch_axis(shape: Shape, array: np.ndarray) -> np.ndarray:
    """A flat list, such as one of token ids, is one sequence."""
    is_one_row = array.ndim == 1 and shape in ((BATCH, TIME), (TIME, BATCH))
    return np.expand_dims(array, shape.index(BATCH)) if is_one_row else array


def require_ids(manifest: Manifest, arrays: Sequence[np.ndarray]) -> None:
    """The graph checks them too, but less clearly, not on a GPU, and in older files not for a negative id."""
    for spec, array in zip(manifest.inputs, arrays, strict=True):
        if spec.bounds and array.size:
            least, greatest = spec.bounds
            for token in (int(array.min()), int(array.max())):
                if not least <= token <= greatest:
                    raise InputError(f"{spec.name} holds the id {token}, but valid ids are {least} to {greatest}.")


def require_batch(manifest: Manifest, batch: int) -> None:
    if not isinstance(batch, int | np.integer) or not 1 <= batch <= 2**31:
        raise InputError(f"The batch must be a whole number of at least 1 and at most {2**31:,}, not {batch!r}.")
    if manifest.step_batch not in (None, batch):
        raise InputError(
            f"This step file takes a batch of exactly {manifest.step_batch}, not {batch}. Export it for that batch."
        )
    if batch != (nearest := manifest.fitted_batch(batch)):
        bound = "exactly" if manifest.fixed_batch else "at most" if nearest < batch else "at least"
        raise InputError(f"This model takes a batch of {bound} {nearest}, not {batch}.")


def require_whole_length(manifest: Manifest, length: int) -> None:
    if not manifest.has_axis(TIME) and length != 1:
        raise InputError("This model has no time axis, so it has no length to choose.")
    if manifest.fixed_length not in (None, length):
        raise InputError(
            f"This model takes exactly {manifest.fixed_length} steps, not {length}. `seqx inspect` says why."
        )
    if length < manifest.min_length:
        raise InputError(f"This model needs at least {manifest.min_length} steps, not {length}.")
    require_length(manifest, length)
    if not manifest.has_remainder(length):
        raise InputError(f"This model needs a length that is {manifest.remainder_rule}, not {length}.")


def require_length(manifest: Manifest, total: int) -> None:
    if manifest.max_length is not None and total > manifest.max_length:
        raise InputError(f"This model takes at most {manifest.max_length} steps in all, and this would make {total}.")


def step_test(manifest: Manifest, batch: int) -> Callable[[Sequence[Any]], bool]:
    """A test, quick enough for every token, that inputs are one valid step, or one hop, and need no conversion."""
    expected = [
        (index, manifest.call_shape(spec, batch), np.dtype(spec.dtype), spec.bounds)
        for index, spec in enumerate(manifest.inputs)
    ]
    count, ndarray = len(expected), np.ndarray

    def is_step(inputs: Sequence[Any]) -> bool:
        if len(inputs) != count:
            return False
        for index, shape, dtype, bounds in expected:
            array = inputs[index]
            if (
                type(array) is not ndarray
                or array.shape != shape
                or (array.dtype is not dtype and array.dtype != dtype)
            ):
                return False
            if bounds is not None:
                least, greatest = bounds
                for token in (array.item(),) if array.size == 1 else array.ravel().tolist():
                    if not least <= token <= greatest:
                        return False
        return True

    return is_step


def along(shape: Shape, steps: slice, rows: Any = slice(None)) -> tuple[Any, ...]:
    """The index that takes some steps and rows of an array, wherever its shape has those axes."""
    return (*(steps if size == TIME else rows if size == BATCH else slice(None) for size in shape), ...)


def select(manifest: Manifest, arrays: Sequence[np.ndarray], steps: slice, rows: Any = slice(None)) -> list[np.ndarray]:
    """Some steps and rows of every input."""
    return [array[along(spec.shape, steps, rows)] for spec, array in zip(manifest.inputs, arrays, strict=True)]


def _convert(spec: Input, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        hint = " For rows of unequal length, pad them and pass lengths=." if isinstance(value, list | tuple) else ""
        raise InputError(f"{spec.name} is not an array: {str(error).rstrip('.')}.{hint}") from error
    if spec.is_complex and array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    dtype = np.dtype(spec.dtype)
    if array.dtype == dtype:
        return array
    kinds = "biuf" if dtype.kind == "f" else "biu" if spec.vocabulary is None else "iu"
    if array.size and array.dtype.kind not in kinds:
        raise InputError(f"{spec.name} must hold {dtype} values, not {array.dtype}.")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    lost = np.isinf(converted) & np.isfinite(array) if dtype.kind == "f" and array.size else converted != array
    if lost.any():
        raise InputError(f"{spec.name} holds {array[lost][0]}, which does not fit in {dtype}.")
    return converted


def _named_sizes(specs: Sequence[Input], arrays: Sequence[np.ndarray]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for spec, array in zip(specs, arrays, strict=True):
        pairs = list(zip(spec.shape, array.shape, strict=False))
        if array.ndim != len(spec.shape) or any(isinstance(want, int) and want != got for want, got in pairs):
            wanted = ", ".join(map(str, spec.shape))
            raise InputError(f"{spec.name} must have the shape [{wanted}], not {list(array.shape)}.")
        for axis, size in pairs:
            if isinstance(axis, int):
                continue
            if size == 0:
                raise InputError(f"{spec.name} is empty: its {axis} axis has size 0.")
            if sizes.setdefault(axis, size) != size:
                raise InputError(f"{spec.name} has {size} on its {axis} axis, where an earlier one has {sizes[axis]}.")
    return sizes


def _row_lengths(value: Any, batch: int, length: int) -> np.ndarray | None:
    lengths = _convert(Input("lengths", "int64", (BATCH,), ()), value)
    if lengths.shape != (batch,) or lengths.min() < 0 or lengths.max() > length:
        raise InputError(f"lengths must hold a number from 0 to {length} for each of the {batch} rows.")
    return None if lengths.min() == length else lengths
