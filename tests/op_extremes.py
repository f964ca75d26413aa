"""Calls of every PyTorch operation that seqx takes, and the values to try them on.

A call is an expression in x and y, which are [batch, time, 6]. It is tried in each type in which PyTorch can run it.
"""

import math

import torch
from torch.nn import functional as F

DTYPES = [
    getattr(torch, name)
    for name in ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
]


def each(template, words):
    return [template.replace("@", word) for word in words.split()]


def listed(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(";")]


# Each result depends on one element of x and of y, or only moves values. These meet every pair of extreme values.
POINTWISE = [
    *each("x.@()", "neg abs exp log sqrt rsqrt reciprocal sigmoid tanh relu erf sin cos tan asin acos atan floor ceil"),
    *each("x.@()", "round sign sgn trunc frac square exp2 log2 log10 expm1 log1p nan_to_num isnan isinf isfinite"),
    *each("x.@()", "isneginf isposinf logical_not bitwise_not bool float double half logit triu tril clone detach"),
    *each("x.clamp(-88, 88).@()", "sinh cosh"),  # PyTorch overflows a little early
    *each("F.@(x)", "silu softplus logsigmoid mish elu selu celu leaky_relu hardtanh relu6 softsign hardshrink"),
    *each("F.@(x)", "softshrink hardsigmoid"),
    *each("torch.@(x, y)", "add sub rsub mul div true_divide maximum minimum max min eq ne lt le gt ge"),
    *each("torch.@(x, y)", "logical_and logical_or logical_xor pow"),
    *each("x @ (y > 0)", "& | ^ + * =="),
    *each("x @ 3", "+ - * / // % ** == < >="),
    *each("x @ -7", "* // % <="),
    *each("x @ 0.1", "+ * / == < >"),
    *each("x @ 300", "+ * == <"),
    *each("x @ 3_000_000_000", "+ // % == <"),
    *each("x @ (2**53 + 1)", "- == >"),
    *each("x @ 1e39", "* <"),
    *each("x ** @", "0 1 2 7 0.5 -0.5 -1.0 -2.0 1.5"),
    *each("x * @", "nan inf True 1.0"),
    *each("1 / (x * @)", "0.0 -0.0"),
    *each("x.clamp(@)", "0 None,3_000_000_000 -1,1 2,1 0.1 nan y None,y"),
    *each("x.clamp(-99, 99).nan_to_num().to(torch.@)", "int64 int32 int16 int8"),
    *each("torch.div(x, divisor(x, y), rounding_mode=@)", "'floor' 'trunc'"),
    *each("x.round(decimals=@)", "1 -1"),
    *each("torch.full_like(x, @).double()", "0.1 16_777_217 1e39 nan"),
    *each("x.sort(stable=True, dim=@", "2)[0] 2)[1] 1,descending=True)[1]"),
    *each("x.@", "signbit() erfc() atan2(y) fmax(y) fmin(y) take((y>0).long()) tensor_split(torch.tensor([2]),2)[1]"),
    *each("x.@", "argsort(stable=True) topk(2)[0] topk(3,1,False)[0] flatten()[0].topk(1)[0] kthvalue(2)[0]"),
    *each("x.@", "median() median(2)[0] median(1)[1] nanmedian(2,True)[0] nanmedian(2)[1]"),
    *each("x.@", "copysign(y) copysign(-1) hypot(y) erfinv() take_along_dim((y[:1]>0).long(),2)"),
    *each("torch.@", "special.erfcx(x) rrelu(x) isin(x,y[0,0]) isin(x,1,invert=True)"),
    *each("torch.@", "isin(3,x) searchsorted(torch.arange(3),x)"),
    *each("torch.nn.utils.rnn.pad_sequence([x[0, 0], y[0, 0, :4]], @)", "True padding_side='left'"),
    *each("x.scatter(2, torch.tensor([[[4, 0]]]), @)", "y 1"),
    *each("x.index_@", "fill(2,torch.tensor([-1,2]),1) copy(2,torch.tensor([3,0]),y[...,:2])"),
    *listed("""
    x.flip(()); x[..., :1].squeeze(()); x.narrow(2, (y[0, 0, 0] > 0).long() - 3, 2)
    x.as_strided_scatter(y[0, 0, :2], (2,), (3,), 1)
    x.diagonal(1, 1, 2); x.diagonal_scatter(y.diagonal(0, 1, 2), 0, 1, 2); x.as_strided((2, 3), (1, 2), 1)
    x.masked_select(y > 0); (x > 0).flatten().long().bincount(); (x > 0).long().unique(); x.histc(4, -2, 2)
    (x > 0).flatten(0, 1).long().unique(dim=0); (x > 0).long().unique_consecutive()
    x.slice_scatter(y[..., :2], 2, 1, 5, 2); x.select_scatter(y[:, 0], 1, -1); x.masked_scatter(y > 0, y)
    x.put(torch.tensor([-1, 3]), y[0, 0, :2]); x.index_put([y[..., 0] > 0], y[0, 0])
    aten._unsafe_index(x, [torch.tensor([0, -1]), None, torch.tensor([[-1], [2]])])
    aten._unsafe_index_put(x, [torch.tensor([0, -1]), None, torch.tensor([-1, 2])], y[0, :, 0])
    x.remainder(divisor(x, y)); x.fmod(divisor(x, y)); x // -1; 2 ** x; 5 - x; x.add(y, alpha=-1); x.sub(3, alpha=2)
    x.clip(0, 5); x.clamp_min(1); x.clamp_max(1); x.nan_to_num(inf, 1, -1); x == y.double()
    x < y.float().new_tensor(0.1); x < torch.tensor(0.1, dtype=torch.float64); x & True; x.bool() | 2
    x * torch.tensor([0.0, -0.0] * 3); x / torch.tensor([0.0, -0.0] * 3); x / torch.tensor([-0.0, 0.0] * 3)
    x * x.sigmoid(); x * x.shape[1]; x < x.shape[1] / 2; F.elu(x) + 1; (F.elu(x) + 1).log(); (1 - x.sigmoid()).log()
    (1 - x.float().tanh() ** 2 + 1e-6).log(); x.sigmoid() > 0; x.log2().floor(); (x.half() * 2).float() + 1
    x.relu().clamp(-1, 6); 1 / x * y; x // 0.0; x // inf; (-1) ** x; F.softplus(x, 2, 3); F.softplus(x, -1)
    F.softplus(x, 0.5); F.elu(x, 0.5); F.threshold(x, 1, 7); F.softplus(x).clamp(0); torch.where(x > y, x, y)
    torch.where(y > 0, x, 0.1); torch.where(y > 0, 2**40 + 1, 0); x.masked_fill(y > 0, 1)
    x.index_put([y > 0], x.new_ones(())); x.clone().fill_(3); x.clone().copy_(y); x.new_full((2,), 0.1) * x[..., :2]
    torch.full(x.shape, 0.1, dtype=torch.float64); torch.ones(x.shape) * torch.zeros(x.shape); x.new_ones(x.shape)
    x.new_zeros(x.shape); torch.zeros_like(x); torch.ones_like(x); torch.empty_like(x).copy_(y); x.type_as(y.long())
    torch.empty(x.shape).copy_(y); x.new_empty(x.shape).copy_(y); x[..., :1] * torch.arange(x.shape[1], 0, -1)[:, None]
    x[..., None] * torch.eye(6); F.one_hot((x > 0).long(), 3); x.view(-1, x.shape[1], 2, 3)
    x.flatten(1).reshape(x.shape); x.unflatten(2, (3, 2)).permute(0, 1, 3, 2); x.transpose(0, 1); x[0].t()
    x[..., None].squeeze(); x.flip(1, 2); x[..., :1].expand(-1, -1, 3); x[..., :1].expand_as(y)
    x[..., :1].broadcast_to(y.shape); x.view_as(y); x.reshape_as(y); x.narrow(2, -3, 2); x[..., 4:2]; x[..., 1::2]
    x[:, 1:]; x.split(4, 2)[1]; x.split([1, 5], 2)[1]; x.chunk(4, 2)[2]; x.tensor_split(4, 2)[3]; x.unbind(2)[5]
    x.unsafe_split(4, 2)[1]; x.unsafe_chunk(2, 2)[1]; x.repeat(1, 1, 2); torch.cat([x, y.long() * 0, x[..., :0]], 2)
    torch.stack([x, y], -1); x.roll(-8, 2); x.repeat_interleave(2, 2); x.unfold(2, 3, 2); x.diff(); x.diff(0, prepend=y)
    F.pad(x, (2, -1), value=1); F.pad(x, (-1, 2), 'replicate'); F.pad(x, (2, -1), 'reflect'); x[..., [4, -1]]
    x.index_select(2, torch.tensor([5, 0])); x.gather(2, (y > 0).long())
    x.unflatten(2, (2, 3))[:, :, torch.tensor([-1, 0]), torch.tensor([-2, 2])]; F.embedding((y > 0).long(), x[0, :2])
    F.dropout(x, 0.5, False); F.alpha_dropout(x); torch.feature_dropout(x, 0.5, False); x.clone().detach_()
    x.mT.contiguous(); x.resolve_conj().resolve_neg(); aten.alias(x); aten._unsafe_view(x, x.shape)
    aten._to_copy(x, dtype=torch.float64); aten.lift_fresh_copy(x); aten.resolve_conj(x); aten.resolve_neg(x)
    aten.contiguous.default(x); prims.convert_element_type(x, torch.float64)
    prims.broadcast_in_dim(x, [*x.shape, 2], [0, 1, 2])
    aten._assert_async(x.new_ones(())) or aten._assert_scalar(1, '') or aten._assert_tensor_metadata(x) or x
    """),
]

# These compare or add up several elements. Integers still meet the extremes; floats meet `sprinkled` values.
MIXING = [
    *each("x.@(2)", "sum mean prod amax amin argmax argmin any all cumsum cumprod softmax log_softmax logsumexp"),
    *each("x.@(2)", "logcumsumexp var std nansum count_nonzero"),
    *each("x.@(1)", "sum mean amax argmin any cumsum softmax"),
    *each("x.@", "max(2)[0] max(2)[1] min(2)[0] min(2)[1]"),
    *each("x.cummax(@", "1)[0] 1)[1] 2)[0] 2)[1]"),
    *each("x.cummin(@", "1)[0] 1)[1]"),
    *each("x[..., :0].@(2)", "sum mean prod any all logsumexp cumsum"),
    *each("x[..., :1].@(2)", "var argmax softmax"),
    *each("x[..., :2].sum(2, dtype=torch.@)", "float64 int32"),
    *each("torch.linalg.vector_norm(x, @, 2)", "2 1 0 3 inf -inf"),
    *each("attention(x.clamp(-2, 2), y.clamp(-2, 2), y, @)", "scale=0.0 None w(2,2)>0 w(2,2)>9 w(2,2)"),
    *each("x.scatter_reduce(2, (y > 0).long() * 3, y, @)", "'sum' 'prod' 'amax' 'amin' 'amax',include_self=False"),
    *each("x.clamp(0, 9).scatter_reduce(2, (y > 0).long(), y.clamp(0, 9), @)", "'mean' 'mean',include_self=False"),
    *each("(x * 1.3).@", "lgamma() digamma()"),
    *each("x.@", "lgamma() digamma()"),
    *each("torch.linalg.solve(matrices(x) - 4 * torch.eye(3), @)", "matrices(y) w(3) matrices(y),left=False"),
    *each("torch.linalg.solve_triangular(matrices(x), @)", "w(3,2),upper=True w(2,3),upper=False,left=False"),
    *each("torch.linalg.@", "inv(matrices(x).flip(-1)) cholesky(matrices(x)) cholesky(matrices(x),upper=True)"),
    *each("torch.@(matrices(x))", "inverse cholesky"),
    *each("torch.@", "linspace(-1,2,x.shape[1]) logspace(0,1,x.shape[1]) hann_window(x.shape[1])"),
    *listed("""
    torch.hamming_window(x.shape[1], False); torch.cholesky_solve(w(3, 2), matrices(x))
    torch.linalg.solve_triangular(matrices(x), matrices(y), upper=False, unitriangular=True)
    x.scatter_add(1, (y > 0).long(), y); x.index_add(2, torch.tensor([1, 1]), y[..., :2], alpha=2)
    x.index_reduce(2, torch.tensor([1, 1]), y[..., :2], 'amin'); x.index_put([torch.tensor([0, 0])], y[0], True)
    F.bilinear(x.clamp(-9, 9), y.clamp(-9, 9), w(2, 6, 6), w(2)); x[0, 0, 0].max(0)[1]
    torch.cdist(x, y[:, :3], 1); torch.searchsorted(x, y, side="right"); torch.searchsorted(x[0, :, 0], y)
    x.max(); x.amin((1, 2)); x.flatten(1).argmax(1); x[:, :9].prod(1); (x[:, :5] * 2 + 1).prod(1); x.any(())
    (x > 0).sum(2); x.var(2, correction=7); x.std(2, False); torch.var_mean(x, 2)[0]; x.norm(dim=2)
    aten.norm(x, 2, [2]); torch.linalg.vector_norm(x, dim=2, dtype=torch.float64); x.softmax(2, torch.float64)
    x.cumsum(2, dtype=x.dtype); aten._softmax(x, 2, False); aten._log_softmax(x, 2, False); F.normalize(x, dim=2)
    torch.logaddexp(x, y); F.glu(x); x.lerp(y, 0.25); x.lerp(y, 1); x.lerp(y, (y > x) * 0.75 + x.new_tensor(0.25))
    x.addcmul(x, y, value=2); x.addcdiv(x, y); F.gelu(x.clamp(-9e3, 9e3)); F.gelu(x, approximate='tanh'); F.hardswish(x)
    F.prelu(x, w(1)); F.layer_norm(x, [6]); F.layer_norm(x + y, [6], w(6), w(6)); F.rms_norm(x, [6], w(6), 1e-5)
    F.rms_norm(x, [6]); F.group_norm(x.flatten(0, 1), 2, w(6), w(6)); F.batch_norm(x.mT, w(6), w(6).abs(), w(6), w(6))
    x @ w(6, 4); x @ w(6); x[..., :0] @ w(0, 3); F.linear(x, w(4, 6), w(4)).relu(); x[0].mm(w(6, 2)); x[0].mv(w(6))
    x[0, 0].dot(y[0, 0]); x[:, :1].bmm(y.mT); torch.addmm(y[0], x[0], w(6, 6), beta=0); torch.outer(x[0, 0], y[0, 0])
    torch.baddbmm(y, x, w(6, 6).expand(x.shape[0], 6, 6), alpha=2); torch.einsum('bti,btj->btj', x, y)
    F.conv1d(x.mT, w(4, 6, 3), w(4), padding=1).relu(); F.conv1d(x.mT, w(4, 6, 1)).clamp(0, 6)
    F.conv1d(x.mT, w(4, 6, 1)).tanh(); F.silu(F.conv1d(F.pad(x.mT, (2, 0)), w(6, 1, 3), w(6), groups=6))
    F.conv2d(x[:, None], w(2, 1, 1, 3)); F.conv3d(x[:, None, None], w(2, 1, 1, 1, 3))
    F.conv_transpose1d(x.mT, w(6, 2, 3), stride=2); F.avg_pool1d(x / 1, 2, 1, 1); F.max_pool1d(x, 3, 2, 1)
    F.conv_transpose2d(x[:, None], w(1, 2, 1, 3), w(2), (1, 2)); F.conv_transpose3d(x[:, None, None], w(1, 2, 1, 1, 1))
    F.conv1d(x.mT, w(4, 6, 1)) + torch.convolution(x.mT, w(6, 4, 1), None, [1], [0], [1], True, [0], 1)
    F.avg_pool2d(x, 3, 2, 1, True, False); F.avg_pool3d(x[:, None, None], (1, 2, 2), ceil_mode=True)
    F.max_pool2d(x, 2); F.max_pool2d(x, 2, 1, 1, 2); F.max_pool3d(x[:, None], (1, 3, 2), 2, ceil_mode=True)
    F.max_pool1d(x, 3, 1, 1, return_indices=True)[1]; F.max_pool2d(x, 2, 1, 1, return_indices=True)[1]
    F.max_pool3d(x[:, None], (1, 2, 2), return_indices=True)[1]; F.adaptive_max_pool1d(x, 4, True)[1]
    F.adaptive_max_pool2d(x, (3, 4)); F.adaptive_max_pool3d(x[:, None], (1, 2, 3), True)[1]
    F.adaptive_avg_pool2d(x, (3, 4)); F.adaptive_avg_pool3d(x[:, None, None], (1, None, 3))
    F.unfold(x[:, None], (2, 3), 1, 1, 2); F.fold(x.mT, (2, x.shape[1] + 2), (2, 3)); F.pad(x, (2, -1), 'circular')
    aten.reflection_pad1d(x, [1, 2]); aten.reflection_pad2d(x, [1, 2, 1, 0]); aten.replication_pad1d(x, [1, 2])
    aten.replication_pad2d(x, [1, 2, 1, 0]); aten.replication_pad3d(x[:, None], [1, 2, 1, 0, 1, 0])
    aten.reflection_pad3d(x[:, None], [1, 2, 1, 0, 0, 0]); F.interpolate(x, 12); F.interpolate(x[:, None], (5, 4))
    F.interpolate(x[:, None, None], scale_factor=2); F.interpolate(x, 4, mode='nearest-exact')
    F.interpolate(x[:, None], 7, mode='nearest-exact'); F.interpolate(x[:, None, None], 3, mode='nearest-exact')
    F.interpolate(x / 1, 4, mode='linear'); F.interpolate(x[:, None].tanh(), (16, 4), mode='bilinear')
    F.interpolate(x[:, None].tanh().nan_to_num(), (16, 4), mode='bicubic')
    F.interpolate(x[:, None, None].tanh().nan_to_num(), (2, 16, 4), mode='trilinear')
    F.interpolate(x[:, None].tanh().nan_to_num(), (16, 4), mode='bilinear', antialias=True)
    F.interpolate(x[:, None].tanh().nan_to_num(), (16, 4), mode='bicubic', antialias=True)
    F.adaptive_avg_pool1d(x, 1); torch.gru_cell(x[0], y[0].tanh(), w(18, 6), w(18, 6), w(18), w(18))
    torch.rnn_relu_cell(x[0], y[0], w(6, 6), w(6, 6)); torch.lstm_cell(x[0], [y[0], y[0]], w(24, 6), w(24, 6))[0]
    torch.rnn_tanh_cell(x[0], y[0], w(6, 6), w(6, 6))
    """),
]


def divisor(x, y):
    """PyTorch raises at an integer 0. Its `fmod` gives NaN where the quotient overflows, but only in whole vectors."""
    if y.is_floating_point():
        return torch.where((x / y).isinf() & x.isfinite() & (y != 0), 3, y)
    return torch.where((y == 0) | (y == -1), 3, y)


def matrices(x):
    """Of 3 by 3, finite and far from singular, but not symmetric."""
    entries = x.nan_to_num().clamp(-1, 1) / 2
    return torch.stack([entries[..., :3], entries[..., 3:], entries[..., 1:4]], -2) + 8 * torch.eye(3, dtype=x.dtype)


def attention(q, k, v, *args, **options):
    """With three axes, since with four PyTorch takes a kernel that turns some NaNs into 0."""
    return F.scaled_dot_product_attention(*(part.reshape(-1, 2, 3) for part in (q, k, v)), *args, **options)


def function_of(call, dtype):
    def weights(*shape):
        steps = torch.arange(math.prod(shape)) * 5 % 7 - 3
        return ((steps + 0.5) / 2 if dtype.is_floating_point else steps).reshape(shape).to(dtype)

    names = {"torch": torch, "F": F, "aten": torch.ops.aten, "prims": torch.ops.prims, "nan": math.nan, "inf": math.inf}
    return eval(
        f"lambda x, y: {call}", names | {"w": weights, "divisor": divisor, "matrices": matrices, "attention": attention}
    )


def extremes(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        sizes = [0, limits.tiny / 4, 1e-20, 1e-7, 1e-3, 0.1, 0.5, 1, 1.5, 2.5, 3, 8, 10, 17, 20, 30, 80, 100, 1e3, 1e9]
        sizes += [1e20, limits.max, math.inf]
        return torch.tensor([*sizes, *(-size for size in sizes), -0.0, math.nan], dtype=torch.float64).to(dtype)
    limits = torch.iinfo(dtype)
    sizes = [0, 1, 2, 3, 7, 44, 63, 300, 2**24 + 1, 2**31 - 1, 2**31, 3_000_000_000, 2**32 + 5, 2**53, 2**53 + 1, 3**39]
    values = {limits.min, limits.max, *sizes, *(-size for size in sizes)}
    return torch.tensor(sorted(value for value in values if limits.min <= value <= limits.max), dtype=dtype)


def every_pair(dtype):
    pairs = torch.cartesian_prod(extremes(dtype), extremes(dtype))
    places = torch.arange(12 * max(math.ceil(len(pairs) / 12), 9)) % len(pairs)
    return [part.reshape(2, -1, 6) for part in pairs[places].T.contiguous()]


def sprinkled(dtype):
    """With many ties. Floats are halves, which add up exactly, with NaN and infinities in the later rows."""
    generator, shape = torch.Generator().manual_seed(0), (2, 5, 40, 6)
    if not dtype.is_floating_point:
        values = extremes(dtype)
        return list(values[torch.randint(len(values), shape, generator=generator)])
    values, draws = torch.randint(-6, 7, shape, generator=generator) / 2, torch.rand(shape, generator=generator)
    for rows, special, low in ((1, math.nan, 0), (2, math.inf, 0.1), (3, -math.inf, 0.2)):
        for row in (rows, 4):
            values[:, row][(low < draws[:, row]) & (draws[:, row] < low + 0.1)] = special
    values[:, 3, 5] = -math.inf
    return list(values.to(dtype))
