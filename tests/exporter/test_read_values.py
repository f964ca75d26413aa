"""Values that a model reads in Python to assert, to compute with, or as sizes. x is [batch, time, 5]."""

import math

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, in_chunks, noise
from torch import nn
from torch.nn import functional as F

import seqx

X = noise(3, 30, 5)


def exported(function, tmp_path, x=X, **options):
    return export_and_compare(Lambda(lambda m, x: function(x)), x, tmp_path / "m.onnx", **options)


def asserts(x):
    assert (x.abs() < 1e4).all(), f"too large: {x.max()}"
    return x.cumsum(1)


def raises(x):
    if x.isnan().any() or x.abs().max() >= 1e4:
        raise ValueError("bad input")
    return x.cumsum(1)


def calls_assert(x):
    torch._assert(x.max() < 1e4, "too large")
    torch._check((x > -1e4).all().item())
    return x.cumsum(1)


@pytest.mark.parametrize("function", [asserts, calls_assert])
def test_an_assertion_on_the_input_streams_and_is_enforced(function, tmp_path):
    assert not exported(function, tmp_path).notes
    with pytest.raises(seqx.InputError, match=r"test_read_values\.py:\d+ rejects this input"):
        seqx.Session(tmp_path / "m.onnx").run(X * 1e5)


@pytest.mark.parametrize("options", [{"format": "torchscript", "stateless": True}, {"step": True}], ids=str)
def test_other_files_enforce_it_too(options, tmp_path):
    seqx.export(Lambda(lambda m, x: raises(x)), (X,), path := tmp_path / "m", **options)
    x = X[:1, :1]
    run = torch.jit.load(path) if "format" in options else lambda x: seqx.Session(path).stream().feed(x)
    assert_close(np.asarray(run(x)), x)
    with pytest.raises(Exception, match="rejects this input"):
        run(x * math.nan)


def test_padding_is_not_held_to_an_assertion(tmp_path):
    def positive(x):
        assert (x > 0).all()
        return x.log().cumsum(1)

    exported(positive, tmp_path, x := X.abs() + 1)
    padded = x.clone()
    padded[1:, 4:] = 0
    got = seqx.Session(tmp_path / "m.onnx").stream(3).feed(padded, lengths=[30, 4, 4])
    assert_close(got[:, :4], positive(x)[:, :4])


def asserts_in_a_loop(x):
    h, ys = 0, []
    for x_t in x.unbind(1):
        h = 0.5 * h + x_t
        assert h.isfinite().all()
        ys.append(h)
    return torch.stack(ys, 1)


def raises_from_a_helper(x):
    def fail():
        raise ValueError("flat")

    if x.std() == 0:
        fail()
    return x.cumsum(1)


def distributed(x):
    """torch.compile turns validation off for the whole process, so this asks for it."""
    return torch.distributions.Normal(x.cumsum(1), x.sigmoid() + 1, validate_args=True).log_prob(x)


@pytest.mark.parametrize("function", [asserts_in_a_loop, raises_from_a_helper, distributed])
def test_an_assertion_on_a_computed_value_is_noted_and_streams(function, tmp_path):
    (note,) = exported(function, tmp_path).notes
    assert "does not repeat the check of values at test_read_values.py:" in note


def pads_as_encodec(x):
    """To a whole number of frames, with the sizes in tensors."""
    length, stride = torch.tensor(x.shape[1]), torch.tensor(4)
    extra = ((length - 3) / stride).ceil().long() * stride + 3 - length
    padded = F.pad(x, (0, 0, 3, extra), value=1)
    return padded[:, : int(length + extra) + 1].cumsum(1)[:, extra:]


def logs_a_number(x):
    seen = [f"{x.mean().item():.2f}", float(x.max())]
    return x.cumsum(1) * len(seen)


NUMBERS = {
    "item": lambda x: x / (x.abs().max().item() + 1) - 2 ** -x.min().item() % 3,
    "float and math": lambda x: x * math.sqrt(float(x.var()) + 1) + max(x.mean().item(), 0),
    "a list of numbers": lambda x: x * sum(x.mean((0, 1)).tolist()) + np.float32(2) * x.max().item(),
    "a count": lambda x: x.sum(1) / (int((x > 0).sum()) // 2 + 1),
    "a bound and a fill": lambda x: x.clamp(-1, x.std().item()) + torch.full_like(x, x.mean().item()),
    "root of the length": lambda x: x.sum(1) / math.sqrt(x.shape[1]) + math.log(x.shape[1]),
    "float of the length": lambda x: x.sum(1) / float(x.size(1)) + int(x.shape[0]),
    "a share of the length": lambda x: x[:, : math.ceil(x.shape[1] / 4)].sum(1) + x[:, int(x.shape[1] * 0.5) :].sum(1),
    "a size that is rounded towards 0": lambda x: x[:, : int((x.shape[1] - 3) / 2) + 2].sum(1),
    "a reflection to a whole frame": lambda x: F.pad(x.mT, (1, -torch.tensor(x.shape[1]) % 2), "reflect"),
    "sizes in tensors": pads_as_encodec,
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_stays_in_the_graph(name, tmp_path):
    seqx.export(Lambda(lambda m, x: NUMBERS[name](x)), (X[:, :9],), tmp_path / "m.onnx")
    session = seqx.Session(tmp_path / "m.onnx")
    for x in (X, X[:1, :4] * 3, X[:2, :7], noise(2, 1001, 5)):
        assert_close(session.run(x), NUMBERS[name](x))


def test_a_number_that_is_only_logged_costs_nothing(tmp_path):
    assert not exported(logs_a_number, tmp_path).notes


def test_numbers_of_each_step_stream(tmp_path):
    def function(x):
        peak, ys = 0.0, []
        for t in range(int(x.shape[1])):
            peak = max(0.9 * peak, x[:, t].abs().max().item())
            ys.append(x[:, t] / peak * math.cos(t) + float(t))
        return torch.stack(ys, 1)

    assert exported(function, tmp_path).max_length is None
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), X * 5, [3, 9]), function(X * 5))


def test_a_size_with_no_formula_limits_the_length_to_where_it_holds(tmp_path):
    def function(x):
        return F.pad(x, (0, 0, 0, 2 ** math.ceil(math.log2(x.shape[1])) - x.shape[1])).mean(1)

    manifest = seqx.export(Lambda(lambda m, x: function(x)), (X[:, :20],), tmp_path / "m.onnx").manifest
    assert (manifest.min_length, manifest.max_length) == (17, 32)
    assert_close(seqx.Session(tmp_path / "m.onnx").run(X), function(X))


class Masked(nn.Module):
    def forward(self, x, lengths):
        kept = torch.arange(int(lengths.max().item())).expand(len(x), -1) < lengths[:, None]
        return (x * kept[..., None]).sum(1)


class Trimmed(nn.Module):
    def forward(self, x, lengths):
        return x[:, : lengths.max().item()].mean(1)


def test_a_size_that_is_read_may_be_any(tmp_path):
    seqx.export(Trimmed(), (X[:2, :9], torch.tensor([9, 4])), tmp_path / "m.onnx")
    lengths = torch.tensor([7, 8, 1])
    assert_close(seqx.Session(tmp_path / "m.onnx").run(X, lengths), Trimmed()(X, lengths))


def test_a_size_that_must_be_the_length_is_right_or_raises(tmp_path):
    seqx.export(Masked(), (X[:2, :9], torch.tensor([9, 4])), tmp_path / "m.onnx")
    session, lengths = seqx.Session(tmp_path / "m.onnx"), torch.tensor([7, 30, 1])
    assert_close(session.run(X, lengths), Masked()(X, lengths))
    with pytest.raises(seqx.InputError, match=r"test_read_values\.py:\d+"):
        session.run(X, torch.tensor([7, 8, 1]))
