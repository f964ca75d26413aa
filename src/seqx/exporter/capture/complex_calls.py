"""Which forms a call with complex numbers may take.

Such values stay whole during capture, so that loops, views and the audit treat them like any others.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqx.exporter.capture.decompositions.registry import current_tracer
from seqx.exporter.capture.lowerings.fourier import TRANSFORMS
from seqx.exporter.capture.lowerings.registry import lowers
from seqx.exporter.ir import ops

# The calls whose usual lowerings and decompositions are right for complex values too.
AS_USUAL = TRANSFORMS.union(
    """
    view reshape _unsafe_view flatten unflatten unsqueeze squeeze permute transpose t view_as reshape_as flip diagonal
    slice select narrow split split_with_sizes unsafe_split tensor_split chunk unsafe_chunk unbind cat stack
    expand expand_as broadcast_to broadcast_in_dim repeat repeat_interleave roll tril triu unfold im2col col2im
    pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    clone copy alias detach detach_ lift_fresh lift_fresh_copy contiguous resolve_conj resolve_neg dropout
    to _to_copy type_as convert_element_type _assert_tensor_metadata
    fill full full_like new_full scalar_tensor eye zeros zeros_like new_zeros ones ones_like new_ones
    empty empty_like new_empty
    index _unsafe_index index_select gather embedding take take_along_dim index_put _unsafe_index_put index_add
    index_copy index_fill scatter scatter_add slice_scatter select_scatter diagonal_scatter
    add sub rsub mul div true_divide neg reciprocal exp square addcmul addcdiv diff where masked_fill eq ne
    sum mean cumsum cumprod matmul mm bmm mv dot outer linear einsum addmm baddbmm
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    fft_fftshift fft_ifftshift complex real imag conj _conj conj_physical _conj_physical view_as_real view_as_complex
    """.split()  # noqa: SIM905 (as a list, it would fill a page)
)
_MOST_PRODUCTS = 8

lowers("complex")(ops.Complex.of)
lowers("real")(lambda z: ops.Real()(z) if z.dtype.is_complex else z)
lowers("imag")(lambda z: ops.Imag()(z))
lowers("conj _conj conj_physical _conj_physical")(lambda z: ops.Conj()(z) if z.dtype.is_complex else z)
lowers("view_as_real")(lambda z: ops.AsPairs()(z))
lowers("view_as_complex")(lambda x: ops.FromPairs()(x))


def is_complex_call(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    values = (*args, *kwargs.values())
    flat = (part for value in values for part in (value if isinstance(value, list | tuple) else [value]))
    return name == "polar" or any(map(_is_complex, flat))


def _is_complex(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


def _abs(z: Tensor) -> Tensor:
    """In units of the larger part, so that no square overflows or vanishes."""
    limits = torch.finfo(z.dtype)
    unit = (z.real.abs() + z.imag.abs()).clamp(limits.tiny, 1 / limits.tiny)
    return ((z.real / unit).square() + (z.imag / unit).square()).sqrt() * unit


def _sgn(z: Tensor) -> Tensor:
    size = z.abs()
    return z / torch.where(size == 0, 1, size)


def _sqrt(z: Tensor) -> Tensor:
    """The larger part comes from a sum, and the smaller by division, so that nothing cancels."""
    large = (z.abs() / 2 + z.real.abs() / 2).sqrt()
    small = z.imag.abs() / (2 * torch.where(large == 0, 1, large))
    is_right = z.real >= 0
    return torch.complex(torch.where(is_right, large, small), torch.where(is_right, small, large).copysign(z.imag))


def _pow(z: Any, power: Any) -> Tensor:
    dtype = torch.result_type(z, power)
    z = z.to(dtype) if torch.is_tensor(z) else torch.scalar_tensor(z, dtype=dtype)
    if isinstance(power, int | float) and abs(power) in range(_MOST_PRODUCTS + 1):
        product = math.prod([z] * int(abs(power)), start=torch.ones_like(z))
        return product if power >= 0 else product.reciprocal()
    if isinstance(power, float) and abs(power) == 0.5:
        return z.sqrt() if power > 0 else z.rsqrt()
    tracer = current_tracer()
    with tracer.building("pow"):
        may_be_zero = not tracer.is_constant(z) or bool((tracer.real(z) == 0).any())
    result = (power * z.log()).exp()
    if not may_be_zero:
        return result
    power = power.to(dtype) if torch.is_tensor(power) else torch.scalar_tensor(power, dtype=dtype)
    return torch.where((z == 0) & (power.real > 0), 0, torch.where(power == 0, 1, result))


def _expm1(z: Tensor) -> Tensor:
    x, y = z.real, z.imag
    return torch.complex(x.expm1() * y.cos() - 2 * (y / 2).sin().square(), x.exp() * y.sin())


def _tanh(z: Tensor) -> Tensor:
    real, imag = z.real.tanh(), z.imag.tan()
    return torch.complex(real, imag) / torch.complex(torch.ones_like(real), real * imag)


def _times_i(z: Tensor, sign: int = 1) -> Tensor:
    return torch.complex(-sign * z.imag, sign * z.real)


def _of_sizes(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def applied(z: Tensor, *args: Any, dtype: Any = None, **options: Any) -> Tensor:
        return function(z.abs(), *args, dtype=dtype and dtype.to_real(), **options)

    return applied


def _var(z: Tensor, *args: Any, **options: Any) -> Tensor:
    return torch.ops.aten.var(z.real, *args, **options) + torch.ops.aten.var(z.imag, *args, **options)


# In terms of real operations, and of those above. A call on weights alone is run instead, and keeps PyTorch's digits.
IN_PARTS: dict[str, Callable[..., Any]] = {
    "abs": _abs,
    "angle": lambda z: torch.atan2(z.imag, z.real),
    "polar": lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()),
    "sgn": _sgn,
    "log": lambda z: torch.complex(z.abs().log(), z.angle()),
    "log2": lambda z: z.log() / math.log(2),
    "log10": lambda z: z.log() / math.log(10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: z.sqrt().reciprocal(),
    "pow": _pow,
    "expm1": _expm1,
    "sinh": lambda z: torch.complex(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin()),
    "cosh": lambda z: torch.complex(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin()),
    "tanh": _tanh,
    "sin": lambda z: _times_i(_times_i(z).sinh(), -1),
    "cos": lambda z: _times_i(z).cosh(),
    "tan": lambda z: _times_i(_times_i(z).tanh(), -1),
    "sigmoid": lambda z: (z / 2).tanh() / 2 + 0.5,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    "nan_to_num": lambda z, *fills: torch.complex(z.real.nan_to_num(*fills), z.imag.nan_to_num(*fills)),
    "linalg_vector_norm": _of_sizes(torch.linalg.vector_norm),
    "vdot": lambda a, b: (a.conj() * b).sum(),
    "var": _var,
    "std": lambda *args, **options: _var(*args, **options).sqrt(),
}
