"""Code without a loop: shifts, convolutions, running sums, positions and the common layers. x is [batch, time, 6]."""

import math

import onnx_ir
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise, op_types
from op_graphs import open_session
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.parity import torchscript


def channels_first(function):
    return lambda m, x: function(m, x.transpose(1, 2)).transpose(1, 2)


def rolled(m, x):
    shifted = x.roll(1, 1)
    shifted[:, 0] = m.table[0]
    return x * shifted


def rotary(m, x):
    angles = torch.outer(torch.arange(x.shape[1]).float(), 1 / 100 ** (torch.arange(3) / 3))
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack(
        [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1
    ).flatten(2)


def sinusoids(m, x):
    angles, table = torch.arange(0, x.shape[1], dtype=torch.float)[:, None] * m.table[0, :3], torch.zeros(x.shape[1], 6)
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return x + table


def cached_table(m, x):
    if getattr(m, "cached", None) is None or len(m.cached) < x.shape[1]:
        m.cached = torch.arange(x.shape[1])[:, None].sin()
    return x + m.cached[: x.shape[1]]


def masked_writes(m, x):
    y = x.clone()
    y[y > 1] = 0.5
    y[..., 2:4].mul_(3)
    y.view(*y.shape[:2], 2, 3)[:, :, 0, 1] = x[..., 5]
    return y.masked_fill_(x < -1, 2)


def outs(x):
    return torch.empty_like(x), torch.empty(0, dtype=torch.int64)


def cleared_diagonal(m, x):
    pairs = x[..., None] * x[..., None, :]
    pairs.diagonal(1, -2, -1).zero_()
    return pairs.sum(-1)


def every_other_step(m, x):
    y = x.repeat(1, 2, 1)
    y[:, 1::2] = x.exp()
    return y


STREAMING = {
    "softmax attention": lambda m, x: F.scaled_dot_product_attention(x, m.linear(x), x, is_causal=True),
    "shift by padding": lambda m, x: x - F.pad(x, (0, 0, 1, -1)),
    "shift by cat": lambda m, x: x * torch.cat([torch.ones_like(x[:, :1]).repeat(1, 2, 1), x], 1)[:, :-2],
    "shift that repeats the first step": lambda m, x: x - torch.cat([x[:, :1], x[:, :-1]], 1),
    "shift by roll": rolled,
    "difference": lambda m, x: F.pad((x[:, 1:] - x[:, :-1]).tanh(), (0, 0, 1, 0)),
    "diff": lambda m, x: x.diff(dim=1, prepend=x[:, :1] * 0),
    "relative to the first step": lambda m, x: x - x[:, 0, None],
    "depthwise conv": channels_first(lambda m, x: F.gelu(m.depthwise(x))[..., : x.shape[-1]]),
    "dilated conv": channels_first(lambda m, x: m.dilated(F.pad(x, (4, 0))).relu()),
    "replicate padding": channels_first(lambda m, x: m.dilated(F.pad(x, (4, 0), mode="replicate"))),
    "causal pooling": channels_first(
        lambda m, x: F.avg_pool1d(F.pad(x, (2, 0)), 3, 1) + F.max_pool1d(F.pad(x, (1, 0)), 2, 1)
    ),
    "running mean": lambda m, x: x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None],
    "cumprod": lambda m, x: (1 + x / 20).cumprod(1),
    "logcumsumexp": lambda m, x: (x * 60).logcumsumexp(1),
    "cummax": lambda m, x: x.cummax(1).values + x.cummin(1).indices,
    "sinusoids": sinusoids,
    "position table": lambda m, x: x + m.table[: x.shape[1]],
    "position embedding": lambda m, x: x + F.embedding(torch.arange(x.size(1)).unsqueeze(0), m.table),
    "rotary": rotary,
    "table cached by the model": cached_table,
    "merged batch and time": lambda m, x: m.linear(x.reshape(-1, 6)).view(x.shape[0], -1, 6),
    "frames through conv2d": lambda m, x: m.image(x.reshape(-1, 1, 2, 3)).reshape(*x.shape[:2], -1),
    "gru": lambda m, x: m.gru(x)[0],
    "lstm": lambda m, x: m.lstm(x)[0],
    "rnn": lambda m, x: m.rnn(x)[0],
    "norms": lambda m, x: m.layer_norm(x) + m.rms(x) + F.normalize(x, dim=-1) + m.batch_norm(x.mT).mT,
    "group norm": lambda m, x: F.group_norm(x.flatten(0, 1), 2).view_as(x) * x.std(-1, keepdim=True),
    "activations": lambda m, x: (
        F.elu(x) + F.mish(x) + F.leaky_relu(x) + F.hardswish(x) + F.logsigmoid(x) + F.softplus(x, 2, 3) + F.selu(x)
    ),
    "more activations": lambda m, x: (
        F.gelu(x, approximate="tanh") + F.softsign(x) + F.relu6(x) + F.hardsigmoid(x) + F.prelu(x, m.table[0, :1])
    ),
    "gated unit": lambda m, x: F.glu(F.dropout(x, 0.5, m.training)).log_softmax(-1),
    "small arguments": lambda m, x: torch.expm1(x * 1e-6) + torch.log1p(x.abs() * 1e-7),
    "arithmetic": lambda m, x: x % 0.3 + x // 0.7 + 2**x + (1 - x).clamp(min=0.1).rsqrt() + x.fmod(-0.4) + x.trunc(),
    "comparisons": lambda m, x: ((x > 0) & ~(x >= 1) | (x.long() == -1)).float() + (x > 1).any(-1, keepdim=True),
    "reductions": lambda m, x: torch.stack(
        [x.max(-1).values, x.logsumexp(-1), x.var(-1), x.argmin(-1), x.prod(-1)], -1
    ),
    "indexing": lambda m, x: x[..., [4, 0, -1]] + x.gather(2, x.argmax(2, keepdim=True)) + x.flip(-1)[..., 1:4],
    "writes": masked_writes,
    "weights alone": lambda m, x: x @ torch.linalg.inv(m.table[:6]) * m.table[0, 0].item(),
    "einsum with a diagonal": lambda m, x: torch.einsum("btii->bti", x[..., None] * x.flip(-1)[..., None, :]),
    "out of another shape": lambda m, x: torch.add(x, 1, out=torch.empty(0)) * torch.sort(x, out=outs(x))[0],
    "write to a diagonal": cleared_diagonal,
    "einsum": lambda m, x: torch.einsum("...i,ij,...k->...jk", x, m.table[:6], x).flatten(2),
}
ONE_PASS = {
    "centred conv": channels_first(lambda m, x: F.conv1d(x, m.dilated.weight, padding="same")),
    "strided conv": channels_first(lambda m, x: F.conv1d(x, m.dilated.weight, stride=2, padding=1)),
    "transposed conv": channels_first(lambda m, x: F.conv_transpose1d(x, m.depthwise.weight, None, 3, 1, 2, 2)),
    "mean over time": lambda m, x: x - x.mean(1, keepdim=True),
    "scaled by the length": lambda m, x: x / x.shape[1] + x * x.shape[1] ** -0.5,
    "evenly spaced steps": lambda m, x: x + torch.linspace(0, 1, x.shape[1])[:, None],
    "relative to the last step": lambda m, x: x - x[:, -1:],
    "write to every other step": every_other_step,
    "fractional arange": lambda m, x: x.repeat(1, 4, 1) * torch.arange(0, x.shape[1], 0.25)[:, None],
    "next step": lambda m, x: F.pad(x, (0, 0, -1, 1)),
    "two-way lstm": lambda m, x: m.two_way(x)[0],
    "attention to all steps": lambda m, x: F.scaled_dot_product_attention(x, m.linear(x), x),
    "transformer layer": lambda m, x: m.transformer(x),
}


def build(function):
    torch.manual_seed(0)
    batch_norm = nn.BatchNorm1d(6)
    batch_norm(noise(4, 6, 3) * 3 + 1)
    return Lambda(
        function,
        table=noise(100, 6),
        linear=nn.Linear(6, 6),
        depthwise=nn.Conv1d(6, 6, 5, padding=4, groups=6),
        dilated=nn.Conv1d(6, 4, 3, dilation=2),
        image=nn.Conv2d(1, 2, 2, padding=1),
        gru=nn.GRU(6, 7, 2, batch_first=True),
        lstm=nn.LSTM(6, 7, 2, batch_first=True),
        rnn=nn.RNN(6, 7, nonlinearity="relu", bias=False, batch_first=True),
        two_way=nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True),
        layer_norm=nn.LayerNorm(6),
        rms=nn.RMSNorm(6),
        batch_norm=batch_norm,
        transformer=nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    )


@pytest.mark.parametrize("name", [*STREAMING, *ONE_PASS])
def test_onnx(name, tmp_path):
    model = build((STREAMING | ONE_PASS)[name])
    export_and_compare(model, noise(3, 70, 6), tmp_path / "m.onnx", streams=name in STREAMING)


@pytest.mark.parametrize("name", [*STREAMING, *ONE_PASS])
def test_torchscript(name, tmp_path):
    model = build((STREAMING | ONE_PASS)[name])
    result = seqx.export(model, (noise(1, 9, 6),), tmp_path / "m.pt", format="torchscript")
    assert (result.manifest.streamable and not result.manifest.hop) == (name in STREAMING)
    assert max(row.length for row in result.report.rows if row.passed) >= 100


@pytest.mark.parametrize("name", ["shift by roll", "dilated conv", "rotary", "position table", "lstm", "cumprod"])
def test_step_graph(name, tmp_path):
    export_and_compare(build(STREAMING[name]), noise(1, 30, 6), tmp_path / "m.onnx", step=True)


@pytest.mark.parametrize("opset", [18, 21])
def test_later_opsets(opset, tmp_path):
    export_and_compare(build(STREAMING["norms"]), noise(2, 30, 6), tmp_path / "m.onnx", opset=opset)


def test_running_operations_stay_right_on_long_inputs(tmp_path):
    x = noise(1, 20_000, 6) + torch.linspace(0, 5, 20_000)[:, None]
    seqx.export(build(STREAMING["logcumsumexp"]), (x[:, :9],), tmp_path / "m.onnx")
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x.numpy()), (x.double() * 60).logcumsumexp(1), 1e-5)
    decay = torch.full((1, 2000, 6), -2.0)
    seqx.export(build(STREAMING["cumprod"]), (x[:, :9],), tmp_path / "m.onnx")
    assert seqx.Session(tmp_path / "m.onnx").run(decay.numpy())[0, 499, 0] == pytest.approx(0.9**500, rel=1e-4, abs=0)


@pytest.mark.parametrize("name", ["position table", "position embedding"])
def test_position_table_limits_the_length(name, tmp_path):
    manifest = seqx.export(build(STREAMING[name]), (noise(1, 9, 6),), tmp_path / "m.onnx").manifest
    assert manifest.max_length == 100
    stream = seqx.Session(tmp_path / "m.onnx").stream()
    stream.feed(noise(1, 100, 6).numpy())
    with pytest.raises(seqx.SeqxError, match="100"):
        stream.feed(noise(1, 1, 6).numpy())


@pytest.mark.parametrize(
    ("branch", "limits"),
    [
        (lambda length: length > 4096, (1, 4096)),
        (lambda length: isinstance(length, int) and length > 400, (1, 400)),
        (lambda length: length < 4, (4, None)),
        (lambda length: length == 3_000_000, (1, 2_999_999)),
        (lambda length: length % 64 == 0, (1, None)),
    ],
)
def test_branch_on_the_length_becomes_a_limit(branch, limits, tmp_path):
    model = Lambda(lambda m, x: -x if branch(x.shape[1]) else x.exp())
    manifest = seqx.export(model, (noise(1, 9, 6),), tmp_path / "m.onnx").manifest
    assert (manifest.min_length, manifest.max_length) == limits
    assert all(not manifest.takes_length(length) for length in range(1, 5000) if branch(length))
    assert "test_operations.py:" in manifest.notes[0]


def test_length_that_must_vary_and_cannot_be_followed_is_refused(tmp_path):
    model = Lambda(lambda m, x: x * len([0] * x.shape[1]))
    with pytest.raises(seqx.ExportError, match="one length alone"):
        seqx.export(model, (noise(1, 9, 6),), tmp_path / "m.onnx", max_length=60)


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_rounded_quotient_of_the_length_is_followed(format, tmp_path):
    model = Lambda(lambda m, x: x + math.ceil(x.shape[1] / 100))
    seqx.export(model, (noise(1, 9, 6),), tmp_path / "m", format=format)
    for length in (100, 101):
        x = noise(1, length, 6)
        assert_close(torchscript.open_session(tmp_path / "m").run(x), model(x))


def test_each_row_keeps_its_own_position(tmp_path):
    model, x = build(rotary), noise(2, 12, 6)
    seqx.export(model, (x,), tmp_path / "m.onnx")
    stream = seqx.Session(tmp_path / "m.onnx").stream(batch=2)
    stream.feed(x[:, :5].numpy())
    stream.reset(1)
    got = stream.feed(x[:, 5:].numpy())
    assert_close(got[:1], model(x)[:1, 5:])
    assert_close(got[1:], model(x[1:, 5:]))


def linear_attention(features):
    def attend(m, x):
        scores = (features(x) @ features(x.flip(-1)).mT).tril()
        return m.linear(scores @ x.sin() / scores.sum(-1, keepdim=True))

    return attend


def gated_loop(m, x):
    h, outputs = torch.zeros_like(x[:, 0]), []
    for step in x.unbind(1):
        h = (step + h).sigmoid() * (h + 1).tanh()
        outputs.append(h)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize(
    ("function", "shift"),
    [
        (lambda m, x: m.linear((x.sigmoid() + 1e-10).log()), -30),
        (lambda m, x: m.linear(F.silu(x) * 1e6), -15),
        (lambda m, x: m.linear((1 - x.tanh() ** 2 + 1e-6).log()), 7),
        (lambda m, x: x.sigmoid() @ m.table[:6], -12),
        (linear_attention(torch.sigmoid), -30),
        (linear_attention(lambda x: F.elu(x) + 1), -13),
        (gated_loop, -12),
    ],
)
def test_activations_keep_the_digits_that_show(function, shift, tmp_path):
    model, x = build(function), noise(2, 16, 6)
    seqx.export(model, (x,), tmp_path / "m.onnx")
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x + shift), model(x + shift))


def test_activations_inside_a_residual_block_stay_fast(tmp_path):
    model = build(lambda m, x: m.layer_norm(x + (F.silu(x) * (1 + x.tanh())) @ m.table[:6]))
    seqx.export(model, (noise(2, 9, 6),), tmp_path / "m.onnx")
    assert {"Exp", "Cast"}.isdisjoint(op_types(tmp_path / "m.onnx"))


@pytest.mark.parametrize("function", [lambda m, ids: m.table[ids * 0, ids], lambda m, ids: F.one_hot(ids, 50)])
def test_an_index_outside_its_own_axis_fails(function, tmp_path):
    model, ids = Lambda(function, table=noise(4, 50)), torch.tensor([[0, 49]])
    seqx.export(model, (ids,), tmp_path / "m.onnx")
    session = open_session(onnx_ir.load(tmp_path / "m.onnx"), kernels=False)
    assert_close(session.run(None, {"x": ids.numpy()})[0], model(ids))
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"x": ids.numpy() + 1})


def test_a_number_may_be_the_first_operand(tmp_path):
    model = Lambda(lambda m, x: torch.sub(1, x) * torch.add(2, x, alpha=3) + torch.sub(x, 2, alpha=3).sigmoid().logit())
    export_and_compare(model, noise(2, 30, 5) + 6, tmp_path / "m.onnx")
