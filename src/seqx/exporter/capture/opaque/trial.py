"""Runs a translation in ONNX Runtime, and compares it with PyTorch on other sizes and on extreme values."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir
import onnxruntime
import sympy
import torch
from torch import Tensor

from seqx.exporter.capture.opaque.torch_onnx import Unusable
from seqx.exporter.ir import ops
from seqx.exporter.ir.dims import Shape, bind

Sizes = Mapping[sympy.Symbol, int]

_TOLERANCE = 1e-4  # as a share of the largest result
_ORDINARY = (1e-6, 1e-3, 0.1, 1, 5, 30)
BOUNDS = (30, 1e3, 1e6, 1e9, 1e18, torch.finfo(torch.float32).max, math.inf)  # on the magnitudes that a file takes


def _resized(example: Tensor, shape: Shape, sizes: Sizes) -> Tensor:
    """Repeated or cut."""
    for axis, size in enumerate(bind(size, sizes) for size in shape):
        if not example.numel():
            return example.new_zeros([bind(size, sizes) for size in shape])
        example = example.index_select(axis, torch.arange(size) % example.shape[axis])
    return example.clone(memory_format=torch.contiguous_format)


class Trial:
    """`shapes` are those of the arguments and then of the result. A `fixed` argument keeps the example's values."""

    def __init__(
        self, op: ops.Opaque, translation: ops.Translation, shapes: Sequence[Shape], fixed: Sequence[bool]
    ) -> None:
        self._op, self._shapes, self._fixed = op, shapes, fixed
        self._is_pointwise = len(op.kept) == len(op.shape) > 0
        self._random = torch.Generator().manual_seed(0)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            model = ir.to_proto(translation.model).SerializeToString()
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise Unusable(f"ONNX Runtime cannot load its translation ({str(error).partition(chr(10))[0]})") from error

    def agrees_at(self, sizes: Sizes) -> bool:
        probes = [self._examples(sizes), self._drawn(sizes, 5), self._drawn(sizes, 3, whole=True)]
        return all(self._agrees(probe, sizes) for probe in probes)

    def bound(self, sizes: Sizes) -> float | None:
        """The magnitude up to which the two agree: infinity if only NaN parts them, and None if nothing does."""
        ordinary = [self._drawn(sizes, scale, signed) for scale in _ORDINARY for signed in (True, False)]
        if not all(self._agrees(probe, sizes) for probe in [*ordinary, self._drawn(sizes, 0)]):
            raise Unusable("its translation gives other results than PyTorch")
        for passed, scale in zip(BOUNDS, (*BOUNDS[1:], math.nan), strict=True):
            if not all(self._agrees(probe, sizes) for probe in self._extremes(sizes, scale)):
                return passed
        return None

    def _examples(self, sizes: Sizes) -> list[Tensor]:
        pairs = zip(self._op.examples, self._shapes, strict=False)
        return [_ordered_like(example, _resized(example, shape, sizes)) for example, shape in pairs]

    def _drawn(self, sizes: Sizes, scale: float, signed: bool = True, whole: bool = False) -> list[Tensor]:
        probe = self._examples(sizes)
        for place, x in enumerate(probe):
            if self._fixed[place] or not x.numel():
                continue
            draws = torch.rand(x.shape, generator=self._random, dtype=torch.float64)
            if x.dtype is torch.bool:
                draws = draws < 0.5
            elif x.is_floating_point() or self._is_pointwise:
                draws = (2 * draws - 1 if signed else draws) * min(scale, _largest(x.dtype))
                draws = draws.round() if whole or not x.is_floating_point() else draws
            else:  # it may be an index that a kernel does not check, so it stays within the example's range
                draws = _ordered_like(self._op.examples[place], x.min() + (draws * (x.max() - x.min() + 1)).long())
            probe[place] = draws.to(x.dtype)
        return probe

    def _extremes(self, sizes: Sizes, scale: float) -> Iterator[list[Tensor]]:
        """Such values in all arguments, and then in each alone: at its first place, its last, and here and there."""
        if math.isfinite(scale):
            yield from (self._drawn(sizes, scale, signed) for signed in (True, False))
        floats = [at for at, x in enumerate(self._op.examples) if x.is_floating_point() and not self._fixed[at]]
        for chosen in [floats, *([place] for place in floats if len(floats) > 1)]:
            for where, value in itertools.product((0, -1, 0.1, 0.5, 1.0), (scale, -scale)):
                probe = self._drawn(sizes, 3, whole=where == 0.5)
                for x in (probe[place] for place in chosen if probe[place].numel()):
                    at = where if isinstance(where, int) else torch.rand(x.numel(), generator=self._random) < where
                    x.view(-1)[at] = torch.tensor(value).to(x.dtype)
                yield probe

    def _agrees(self, probe: list[Tensor], sizes: Sizes) -> bool:
        """Where PyTorch itself fails, it has no answer to be held to."""
        if (wanted := self._in_pytorch(probe)) is None:
            return True
        feeds = {spec.name: x.numpy() for spec, x in zip(self._session.get_inputs(), probe, strict=True)}
        try:
            got = torch.from_numpy(self._session.run(None, feeds)[0])
        except Exception:
            return False
        shape = tuple(bind(size, sizes) for size in self._shapes[-1])
        if got.dtype is not wanted.dtype or not got.shape == wanted.shape == shape:
            return False
        if not wanted.is_floating_point() or not wanted.numel():
            return torch.equal(got, wanted)
        tolerance = max(_TOLERANCE, 4 * torch.finfo(wanted.dtype).eps)
        allowed = tolerance * wanted.double().nan_to_num(0, 0, 0).abs().max() + torch.finfo(wanted.dtype).tiny
        return _within(got, wanted, allowed) or _within(got, wanted, allowed + 10 * self._rounding(probe, wanted))

    def _rounding(self, probe: list[Tensor], wanted: Tensor) -> float:
        """How far PyTorch's result moves in float64, or when what it mixes moves by the rounding of its largest."""

        def nudged(x: Tensor) -> Tensor:
            step = torch.finfo(x.dtype).eps * x.nan_to_num(0, 0, 0).abs().max()
            return x + step * torch.randn(x.shape, generator=self._random).to(x.dtype)

        changes = [Tensor.double] if self._is_pointwise else [Tensor.double, nudged]
        probes = ([change(x) if x.is_floating_point() and x.numel() else x for x in probe] for change in changes)
        results = [result for result in map(self._in_pytorch, probes) if result is not None]
        return max((float((result - wanted).nan_to_num(0, 0, 0).abs().max()) for result in results), default=0)

    def _in_pytorch(self, probe: list[Tensor]) -> Tensor | None:
        try:
            return self._op.evaluated(self._op.expression, [x.clone() for x in probe])
        except (RuntimeError, IndexError, ValueError):
            return None


def _ordered_like(example: Tensor, x: Tensor) -> Tensor:
    """Integers that rise may be offsets, which must do so from their first."""
    if example.is_floating_point() or example.dim() != 1 or not example.numel() or (example[1:] < example[:-1]).any():
        return x
    return torch.cat([example[:1].to(x.dtype), x.sort().values[1:]])


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max / 2


def _within(got: Tensor, wanted: Tensor, allowed: Tensor) -> bool:
    return torch.allclose(got.double(), wanted.double(), rtol=0, atol=float(allowed), equal_nan=True)
