"""PyTorch operations in terms of simpler ones, by their ATen names.

PyTorch has its own for most operations. These are for the ones where it would fix a size, lose accuracy or hide a
pattern that a later pass looks for. One may decline with NotImplemented.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
_EXPM1_ENDS = -24 * math.log(2)  # below this, the vectorised expm1 of PyTorch gives -1


def decomposes(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        DECOMPOSITIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _in_floats(function: Callable[..., Any], least: torch.dtype = torch.float32) -> Callable[..., Any]:
    """Integers give float32, and a narrow result is rounded only once, as in PyTorch's own kernels."""

    @functools.wraps(function)
    def widened(x: Tensor, *args: Any, **options: Any) -> Any:
        dtype = x.dtype if x.is_floating_point() else torch.float32
        wide = torch.promote_types(dtype, least)
        result = function(x.to(dtype).to(wide), *args, **options)
        return result.to(dtype) if result is not NotImplemented and result.dtype is wide else result

    return widened


decomposes("dropout feature_dropout alpha_dropout")(lambda x, p, train: NotImplemented if train and p else x)
decomposes("_assert_async _assert_scalar _assert_tensor_metadata")(lambda *args, **options: None)
decomposes("detach_")(lambda x: x)
decomposes("square")(lambda x: x**2)
decomposes("addcmul")(lambda x, a, b, value=1: x + a * value * b)
decomposes("addcdiv")(lambda x, a, b, value=1: x + a * value / b)
decomposes("addmm baddbmm")(lambda x, a, b, beta=1, alpha=1: (a @ b) * alpha + (x * beta if beta else 0))
decomposes("exp2")(_in_floats(lambda x: 2**x))
# In float32, the logarithm of a power of the base could fall just short of a whole number.
decomposes("log2")(_in_floats(lambda x: x.log() / math.log(2), torch.float64))
decomposes("log10")(_in_floats(lambda x: x.log() / math.log(10), torch.float64))
decomposes("log_sigmoid")(lambda x: -F.softplus(-x, threshold=40))
decomposes("mish")(_in_floats(lambda x: x * torch.tanh(F.softplus(x))))
decomposes("leaky_relu")(lambda x, slope=0.01: torch.where(x > 0, x, x * slope))
decomposes("hardtanh")(
    lambda x, low=-1, high=1: x.clamp(*(b if x.is_floating_point() else int(b) for b in (low, high)))
)
decomposes("clamp_min")(lambda x, low: x.clamp(low, None))
decomposes("clamp_max")(lambda x, high: x.clamp(None, high))
decomposes("isneginf")(lambda x: x == -math.inf)
decomposes("isposinf")(lambda x: x == math.inf)
decomposes("outer")(lambda a, b: a[:, None] * b[None, :])
decomposes("bitwise_not")(lambda x: x.logical_not() if x.dtype is torch.bool else -1 - x)


@decomposes("one_hot")
def _one_hot(ids: Tensor, classes: int = -1) -> Any:
    if classes == -1:
        return NotImplemented
    places = torch.arange(classes)
    return (F.embedding(ids, places[:, None]) == places).long()  # the look-up fails on an id with no class


def _any_or_all(wanted: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """`any` looks for a true value, and `all` for a false one."""
    found = x.bool() if wanted else x.logical_not()
    found = found.clone() if dim == [] else found.sum(dim, keepdim) > 0
    return (found if wanted else ~found).to(torch.uint8 if x.dtype is torch.uint8 else torch.bool)


decomposes("any")(functools.partial(_any_or_all, True))
decomposes("all")(functools.partial(_any_or_all, False))


def _bitwise(logical: Callable[[Tensor, Tensor], Tensor], x: Any, y: Any) -> Any:
    """With a truth value on one side, only the other's lowest bit is in question."""
    dtype = torch.result_type(x, y)
    x, y = (part if torch.is_tensor(part) else torch.scalar_tensor(part, dtype=_type_of(part)) for part in (x, y))
    flag, number = (x, y) if x.dtype is torch.bool else (y, x)
    if flag.dtype is not torch.bool:
        return NotImplemented
    if number.dtype is torch.bool:
        return logical(x, y)
    lowest = number % 2
    return logical(flag, lowest).to(dtype) + (0 if logical is torch.logical_and else number - lowest)


def _type_of(number: Any) -> torch.dtype:
    return torch.bool if isinstance(number, bool) else torch.int64


for _name in ("and", "or", "xor"):
    decomposes(f"bitwise_{_name}")(functools.partial(_bitwise, getattr(torch, f"logical_{_name}")))


@decomposes("lerp")
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that a weight of 1 gives `end` however large `start` is."""
    gap, is_small = end - start, abs(weight) < 0.5
    if not torch.is_tensor(weight):
        return start + weight * gap if is_small else end + (weight - 1) * gap
    return torch.where(is_small, start + weight * gap, end + (weight - 1) * gap)


@decomposes("expm1")
@_in_floats
def _expm1(x: Tensor) -> Tensor:
    """Near 0, exp(x) - 1 would cancel. Near -1 it rounds as PyTorch does, which `elu(x) + 1` lays bare."""
    power = x.exp()
    far = torch.where(x < _EXPM1_ENDS, -1, power - 1) if x.dtype is torch.float32 else power - 1
    return torch.where(x < -0.5, far, torch.tanh(x / 2) * (power + 1))


@decomposes("log1p")
@_in_floats
def _log1p(x: Tensor) -> Tensor:
    # Dividing by the rounded (1 + x) - 1 cancels the rounding error of 1 + x.
    shifted = x + 1
    return torch.where((shifted == 1) | (x == math.inf), x, shifted.log() * (x / (shifted - 1)))


def _promoted(x: Tensor, number: Any) -> torch.dtype:
    kind = {torch.SymInt: int, torch.SymFloat: float}.get(type(number), type(number))
    return torch.result_type(x, kind())


@decomposes("clamp clip")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, op in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            x = op(x, bound if torch.is_tensor(bound) else torch.scalar_tensor(bound, dtype=_promoted(x, bound)))
    return x


def _extreme(name: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if torch.is_tensor(dim):
        return getattr(torch, f"{name}imum")(x, dim)
    if dim is None:
        return getattr(x, f"a{name}")()
    ordered = x.int() if x.dtype is torch.bool else x
    return getattr(x, f"a{name}")(dim, keepdim), getattr(ordered, f"arg{name}")(dim, keepdim)


decomposes("max")(lambda *args, **options: _extreme("max", *args, **options))
decomposes("min")(lambda *args, **options: _extreme("min", *args, **options))


@decomposes("gelu")
@_in_floats
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * 0.5 * (torch.erf(x / math.sqrt(2)) + 1)


@decomposes("elu")
@_in_floats
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, torch.expm1(x * input_scale) * (alpha * scale))


@decomposes("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    limit = torch.finfo(x.dtype).max
    result = torch.where(x.isnan(), 0.0 if nan is None else nan, x)
    result = torch.where(x == math.inf, limit if posinf is None else posinf, result)
    return torch.where(x == -math.inf, -limit if neginf is None else neginf, result)


@decomposes("rms_norm")
@_in_floats
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    mean_square = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    normed = x * torch.rsqrt(mean_square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return normed if weight is None else normed * weight


def _per_channel(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = [-1] + [1] * (x.dim() - 2)
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@decomposes("batch_norm")
@_in_floats
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, _: Any, eps: float, *rest: Any
) -> Any:
    if training:
        return NotImplemented
    return _per_channel(_per_channel(_per_channel(x, None, -mean), torch.rsqrt(var + eps), None), weight, bias)


@decomposes("group_norm")
@_in_floats
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    grouped = x.unflatten(1, (groups, -1))
    axes = list(range(2, grouped.dim()))
    centred = grouped - grouped.mean(axes, keepdim=True)
    normed = centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + eps)
    return _per_channel(normed.flatten(1, 2), weight, bias)


@decomposes("linalg_vector_norm norm")
def _norm(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _vector_norm(x.to(dtype or x.dtype), 2 if order is None else order, dim or [], keepdim)


@_in_floats
def _vector_norm(x: Tensor, order: float, dim: list[int], keepdim: bool) -> Tensor:
    if math.isinf(order):
        return (x.abs().amax if order > 0 else x.abs().amin)(dim, keepdim)
    if order == 0:
        return (x != 0).sum(dim, keepdim).to(x.dtype)
    return (x * x if order == 2 else x.abs() ** order).sum(dim, keepdim) ** (1 / order)


def _var(x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    dim = dim or list(range(x.dim()))
    count = math.prod(x.shape[axis] for axis in dim)
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    return squares / torch.scalar_tensor(count - (unbiased if correction is None else correction), dtype=x.dtype).relu()


decomposes("var")(_in_floats(_var))
decomposes("std")(_in_floats(lambda *args, **options: _var(*args, **options).sqrt()))


@decomposes("logsumexp")
@_in_floats
def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    if any(isinstance(x.shape[axis], int) and x.shape[axis] == 0 for axis in dim):
        return x.sum(dim, keepdim).log()
    peak = x.amax(dim, keepdim=True)
    peak = torch.where(peak.isinf(), 0.0, peak)
    total = (x - peak).exp().sum(dim, keepdim=True).log() + peak
    return total if keepdim else total.squeeze(dim)


@decomposes("logaddexp")
@_in_floats
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    high = torch.maximum(a, b)
    return torch.where(high.isinf(), high, high + F.softplus(torch.minimum(a, b) - high))


def _offsets(rows: Any, columns: Any) -> Tensor:
    return torch.arange(columns)[None, :] - torch.arange(rows)[:, None]


decomposes("triu")(lambda x, diagonal=0: torch.where(_offsets(*x.shape[-2:]) >= diagonal, x, x.new_zeros(())))
decomposes("tril")(lambda x, diagonal=0: torch.where(_offsets(*x.shape[-2:]) <= diagonal, x, x.new_zeros(())))


@decomposes("eye")
def _eye(rows: Any, columns: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    return (_offsets(rows, rows if columns is None else columns) == 0).to(dtype or torch.float32)


@decomposes("roll")
def _roll(x: Tensor, shifts: list[int], dims: Any = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        shift = shift % x.shape[dim] if isinstance(x.shape[dim], int) else shift
        x = torch.cat(torch.tensor_split(x, [-shift], dim)[::-1], dim)
    return x


@decomposes("diff")
def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if n == 0:
        return x.clone()
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim)
    subtract = torch.logical_xor if x.dtype is torch.bool else torch.sub
    for _ in range(n):
        x = subtract(x.narrow(dim, 1, x.shape[dim] - 1), x.narrow(dim, 0, x.shape[dim] - 1))
    return x


@decomposes("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    starts = x.shape[dim] - size + 1
    return torch.stack([torch.ops.aten.slice(x, dim, shift, shift + starts, step) for shift in range(size)], -1)


@decomposes("avg_pool1d")
def _avg_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), ceil: bool = False, pads_count: bool = True
) -> Any:
    if ceil or (padding[0] and not pads_count):
        return NotImplemented
    return F.pad(x, padding * 2).unfold(-1, size[0], (stride or size)[0]).mean(-1)


@decomposes("max_pool1d")
def _max_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False
) -> Any:
    if ceil or dilation[0] != 1:
        return NotImplemented
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return torch.constant_pad_nd(x, padding * 2, lowest).unfold(-1, size[0], (stride or size)[0]).amax(-1)


@decomposes("conv_transpose1d")
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = (1,),
    padding: Any = (0,),
    extra: Any = (0,),
    groups: int = 1,
    dilation: Any = (1,),
) -> Tensor:
    """A plain convolution, by the mirrored weights, of the input with zeros put between its steps."""
    edge = dilation[0] * (weight.shape[-1] - 1) - padding[0]
    spaced = F.pad(F.pad(x[..., None], (0, stride[0] - 1)).flatten(-2), (edge, edge + extra[0] - stride[0] + 1))
    mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(-1)
    return F.conv1d(spaced, mirrored, bias, dilation=dilation, groups=groups)


decomposes("adaptive_avg_pool1d")(lambda x, size: x.mean(-1, keepdim=True) if size[0] == 1 else NotImplemented)


@decomposes("pad")
def _pad(x: Tensor, pads: list[Any], mode: str = "constant", value: Any = None) -> Any:
    if mode == "constant":
        return torch.constant_pad_nd(x, pads, 0 if value is None else value)
    if mode not in ("replicate", "reflect") or len(pads) != 2:
        return NotImplemented
    before, after = (side if side > 0 else 0 for side in pads)
    if mode == "reflect":
        sides = x[..., 1 : before + 1].flip(-1), x[..., -after - 1 : -1].flip(-1)
    else:
        sides = x[..., :1].expand(*x.shape[:-1], before), x[..., -1:].expand(*x.shape[:-1], after)
    return torch.constant_pad_nd(torch.cat([sides[0], x, sides[1]], -1), [pads[0] - before, pads[1] - after])


@decomposes("repeat_interleave")
def _repeat_interleave(x: Tensor, repeats: Any = None, dim: int | None = None, **options: Any) -> Any:
    if not isinstance(repeats, int):
        return NotImplemented
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]).flatten(dim, dim + 1)


@decomposes("index_put")
def _index_put(x: Tensor, keys: list[Any], value: Tensor, accumulate: bool = False) -> Any:
    if len(keys) != 1 or keys[0].dtype is not torch.bool or value.dim() or accumulate:
        return NotImplemented
    return torch.where(keys[0].reshape(*keys[0].shape, *[1] * (x.dim() - keys[0].dim())), value, x)


@decomposes("scaled_dot_product_attention")
def _softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0, causal: bool = False, **options: Any
) -> Any:
    if dropout:
        return NotImplemented
    if options.get("enable_gqa"):
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    logits = q @ k.transpose(-1, -2) * (q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"])
    if causal:
        logits = logits.masked_fill(_offsets(*logits.shape[-2:]) > 0, -math.inf)
    if mask is None:
        return logits.softmax(-1) @ v
    logits = logits + (torch.where(mask, 0.0, -math.inf).to(logits.dtype) if mask.dtype is torch.bool else mask)
    return logits.softmax(-1).masked_fill(logits.amax(-1, keepdim=True) == -math.inf, 0) @ v


@decomposes("gru_cell")
def _gru_cell(x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
    from_x, from_h = F.linear(x, w_x, b_x).chunk(3, -1), F.linear(h, w_h, b_h).chunk(3, -1)
    reset, keep = torch.sigmoid(from_x[0] + from_h[0]), torch.sigmoid(from_x[1] + from_h[1])
    candidate = torch.tanh(from_x[2] + reset * from_h[2])
    return candidate + keep * (h - candidate)


@decomposes("lstm_cell")
def _lstm_cell(x: Tensor, state: list[Tensor], w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Any:
    write, keep, candidate, show = (F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h)).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


for _name, _activation in {"rnn_tanh_cell": torch.tanh, "rnn_relu_cell": torch.relu}.items():
    decomposes(_name)(
        lambda x, h, w_x, w_h, b_x=None, b_h=None, activate=_activation: activate(
            F.linear(x, w_x, b_x) + F.linear(h, w_h, b_h)
        )
    )
