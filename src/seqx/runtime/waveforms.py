"""Where sound lies in a model's inputs and outputs."""

import ast
import operator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from seqx.errors import InputError
from seqx.runtime.manifest import BATCH, TIME, Input, Manifest, Output, Shape

_MOST_CHANNELS = 16  # a wider axis holds features
MOST_RESAMPLING = 6  # as from 8 to 48 kHz. Beyond that, one side is frames and not samples.
_LONG = 2**62
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def time_axis(shape: Shape) -> int | None:
    """An output's may be a formula."""
    return next((axis for axis, size in enumerate(shape) if isinstance(size, str) and TIME in size), None)


def steps_for_each(spec: Output) -> Fraction | None:
    """How many steps an output has for each step of a long input, if its formula is plain arithmetic."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name():
                return _LONG if node.id == TIME else 1
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](value(left), value(right))
        raise KeyError(node)

    try:
        steps = value(ast.parse(str(spec.shape[time_axis(spec.shape) or 0]), mode="eval").body)
    except (KeyError, SyntaxError, ZeroDivisionError, RecursionError):
        return None
    return Fraction(steps, _LONG).limit_denominator(2**16) * Fraction(*spec.rate) or None


def described(spec: Input | Output) -> str:
    return f"{spec.name} {spec.dtype}[{','.join(map(str, spec.shape))}]"


@dataclass(frozen=True)
class Layout:
    """Floats along time, with at most one axis of channels beside the batch."""

    shape: Shape
    channels: int

    @classmethod
    def of(cls, dtype: str, shape: Shape) -> "Layout | None":
        axis = time_axis(shape)
        others = [size for place, size in enumerate(shape) if place != axis and size not in (BATCH, 1)]
        channels = others[0] if others else 1
        fits = isinstance(channels, int) and 0 < channels <= _MOST_CHANNELS and len(others) <= 1
        return cls(shape, int(channels)) if fits and axis is not None and dtype.startswith("float") else None

    def arranged(self, rows: np.ndarray) -> np.ndarray:
        """From [rows, samples, channels]."""
        labels = [BATCH, TIME, self.channels if self.channels > 1 else None]
        order = [labels.index(size) for size in self.shape if size in labels]
        moved = rows.transpose(*order, *(axis for axis in range(3) if axis not in order))
        return moved.reshape([rows.shape[labels.index(size)] if size in labels else 1 for size in self.shape])

    def samples(self, array: np.ndarray) -> np.ndarray:
        """As [samples, channels], in which the rows are channels too."""
        moved = np.moveaxis(array, time_axis(self.shape) or 0, 0)
        return moved.reshape(len(moved), int(np.prod(moved.shape[1:])))


def input_layout(manifest: Manifest) -> Layout:
    first, *others = manifest.inputs
    if others or not (layout := Layout.of(first.dtype, first.shape)):
        raise InputError(
            f"The model takes {' and '.join(map(described, manifest.inputs))}, and not one waveform. Give its inputs "
            "in a .npy or .npz file, or export it together with the code that makes them from sound."
        )
    return layout


def steps_per_second(manifest: Manifest) -> float | None:
    """Of the input. The sample rate is that of the sound that a model takes or, if it takes none, gives."""
    if not manifest.sample_rate:
        return None
    if manifest.calls and manifest.calls.adds_time:
        samples = manifest.inputs[0].shape[-1]
        return manifest.sample_rate / samples if isinstance(samples, int) else None
    ratios = (steps_for_each(spec) for spec in manifest.outputs if Layout.of(spec.dtype, spec.shape))
    ratio = max(filter(None, ratios), default=None)
    if any(Layout.of(spec.dtype, spec.shape) for spec in manifest.inputs) and (ratio or 1) <= MOST_RESAMPLING:
        return manifest.sample_rate
    return float(manifest.sample_rate / ratio) if ratio else None


def output_rate(spec: Output, input_rate: float | None, manifest: Manifest) -> int:
    """In hertz. `input_rate` is that of a recording, where one is the input."""
    ratio, rate = steps_for_each(spec), input_rate or steps_per_second(manifest)
    if not ratio or not rate:
        raise InputError(f"The sample rate of {spec.name} is unknown. Give it with --sample-rate.")
    if ratio * MOST_RESAMPLING < 1:
        raise InputError(
            f"{spec.name} has one step for every {float(1 / ratio):g} samples, so it is no waveform. "
            "Save it in a .npy or .npz file."
        )
    return max(1, round(ratio * rate))


def usual_frame(manifest: Manifest, rate: float | None) -> int:
    """How many steps a live program feeds at a time: a hop or, if that is shorter, the hops in about 10 ms."""
    hop = manifest.hop or 1
    return hop * max(1, round((rate or 0) / 100 / hop))


def output_layout(manifest: Manifest) -> tuple[int, Layout]:
    """Also the place of the one output that can be sound."""
    layouts = (Layout.of(spec.dtype, spec.shape) for spec in manifest.outputs)
    found = [(place, layout) for place, layout in enumerate(layouts) if layout]
    if len(found) != 1:
        raise InputError(
            f"The model gives {' and '.join(map(described, manifest.outputs))}, and not one waveform. "
            f"Save that in a .npy or .npz file{', or export it with one --output' if found else ''}."
        )
    return found[0]
