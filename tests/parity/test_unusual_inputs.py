"""The example itself, its special values, and much larger and smaller inputs."""

import math

import pytest
import torch
from exporting import Lambda, noise
from torch import nn

import seqx

X = noise(2, 12, 4)


def marked(value, where=(1, slice(8, None))):
    x = X.clone()
    x[where] = value
    return x


def of(function):
    return Lambda(lambda _, x: function(x))


def failing(report):
    return {row.inputs for row in report.rows if not row.passed}


@pytest.fixture(scope="module")
def doubling(tmp_path_factory):
    path = tmp_path_factory.mktemp("doubling") / "m.onnx"
    return seqx.export(of(lambda x: 2 * x), (noise(5, 37, 4),), path)


def test_the_example_is_compared_at_its_own_size(doubling):
    assert {(row.batch, row.length) for row in doubling.report.rows if row.inputs == "the example"} == {(5, 37)}
    model = of(lambda x: (2.01 if x.shape[:2] == (5, 37) else 2) * x)
    report = seqx.check(doubling.path, model, example_inputs=(noise(5, 37, 4),), quick=True)
    assert failing(report) == {"the example"} and "on the example at batch 5 and length 37" in report.summary()


def test_an_example_that_cannot_be_compared_is_named(doubling):
    for model, example, message in [
        (None, X, "only with the PyTorch model"),
        (of(abs), {"x": 3}, "no tensor for x"),
        (of(abs), X[..., :2], "must have the shape"),
    ]:
        with pytest.raises(seqx.InputError, match=message):
            seqx.check(doubling.path, model, example_inputs=example, quick=True)


def test_the_example_is_cut_to_the_files_limits(tmp_path):
    report = seqx.export(of(torch.tanh), (X,), tmp_path / "m.onnx", step=True, max_length=10).report
    assert {(row.batch, row.length) for row in report.rows if row.inputs == "the example"} == {(1, 10)}
    assert "cut to batch 1 and length 10" in report.summary()


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: 2 * x.clamp(-10, 10), {"30", "1000", "100000"}),
        (lambda x: 2 * x.clamp(max=6e4), {"100000"}),
        (lambda x: 2 * x * (x.abs().amax() > 1e-4), {"1e-05"}),
    ],
)
def test_a_fault_at_another_magnitude_is_caught(doubling, function, kinds):
    report = seqx.check(doubling.path, of(function), quick=True)
    assert failing(report) == {f"values times {kind}" for kind in kinds}


@pytest.mark.parametrize("value", [-1, 0, -999.9, math.nan, -math.inf])
def test_a_later_check_keeps_the_special_values(value, tmp_path):
    seqx.export(of(lambda x: x + 1), (marked(value),), tmp_path / "m.onnx")
    assert seqx.check(tmp_path / "m.onnx", of(lambda x: x + 1), quick=True).passed
    model = of(lambda x: torch.where(x.isnan() | (x == value), 5, x + 1))
    assert failing(seqx.check(tmp_path / "m.onnx", model, quick=True)) == {"special values"}


def test_a_later_check_keeps_the_padding_id_behind_an_additive_mask(tmp_path):
    def pooling(hidden):
        def forward(self, ids):
            x = self.table(ids)
            return (x * (x + (1 - (ids != 0).float()[..., None]) * hidden).softmax(1)).sum(1)

        torch.manual_seed(0)
        return Lambda(forward, table=nn.Embedding(30_000, 4))

    seqx.export(pooling(-4), (torch.tensor([[5, 6, 7, 8], [5, 6, 0, 0]]),), tmp_path / "m.onnx")
    assert failing(seqx.check(tmp_path / "m.onnx", pooling(-1e9), quick=True)) == {"special values"}


def driven(self, x):
    """It forgets small inputs, and is chaotic under large ones."""
    h, steps = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = torch.sin(0.1 * self.mix(h) * x[:, t] + 1)
        steps.append(h)
    return torch.stack(steps, 1)


ILL_CONDITIONED = {
    "a sine": lambda self, x: torch.sin(self.mix(x)),
    "a rare threshold": lambda self, x: (torch.sin(self.mix(x)) > 0.999).float(),
    "chaos": driven,
    "a cancellation": lambda self, x: self.mix(x) - x @ self.mix.weight.T + x.tanh(),
    "an overflow": lambda self, x: self.mix(x).exp() / self.mix(x).exp().sum(-1, keepdim=True) + self.mix(x).cos(),
}


class Reordered(nn.Linear):
    """The same product as the file's, with the other rounding errors that another library would have."""

    def forward(self, x):
        if x.dtype == torch.float64:
            raise TypeError("so that the check cannot fall back on float64")
        return x.flip(-1) @ self.weight.flip(-1).T + self.bias


def mixing(function, kind=nn.Linear):
    torch.manual_seed(0)
    return Lambda(function, mix=kind(32, 32))


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_a_right_file_passes_where_the_original_is_ill_conditioned(name, tmp_path):
    seqx.export(mixing(ILL_CONDITIONED[name]), (noise(2, 12, 32),), tmp_path / "m.onnx", max_length=20)
    model = mixing(ILL_CONDITIONED[name], Reordered)
    report = seqx.check(tmp_path / "m.onnx", model, quick=True)
    assert report.passed and "its own rounding moves some outputs" in report.summary(), report.summary()
    assert torch.equal(model.mix.weight, mixing(None).mix.weight)


def test_ill_conditioned_outputs_excuse_no_others(tmp_path):
    def beside_a_sine(limit):
        return lambda self, x: torch.cat([self.mix(x).sin(), x.clamp(-limit, limit).atan()], -1)

    seqx.export(mixing(beside_a_sine(1e9)), (noise(2, 12, 32),), tmp_path / "m.onnx", max_length=20)
    report = seqx.check(tmp_path / "m.onnx", mixing(beside_a_sine(500), Reordered), quick=True)
    assert "values times 1000" in failing(report)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_whose_padded_rows_become_nested_tensors(tmp_path):
    def forward(self, x):
        padded = (x == 0).all(-1)
        return self.encoder(x, src_key_padding_mask=padded).masked_fill(padded[..., None], 0)

    torch.manual_seed(0)
    model = Lambda(forward, encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1))
    seqx.export(model.eval(), (marked(0),), tmp_path / "m.onnx", max_length=20)
    report = seqx.check(tmp_path / "m.onnx", model)
    assert report.passed and "special values" in report.summary(), report.summary()
