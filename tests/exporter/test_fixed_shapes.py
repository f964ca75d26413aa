"""Models with no time axis, no batch axis, or one size that works."""

import pytest
import torch
from exporting import Lambda, assert_close, in_chunks, noise
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.exporter.capture import unrolling
from seqx.parity.torchscript import open_session

FORMATS = pytest.mark.parametrize("format", ["onnx", "torchscript"])


class Several(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def exported(model, inputs, folder, **options):
    seqx.export(model, inputs, folder / "m", **options)
    return open_session(folder / "m")


@FORMATS
def test_with_no_time_axis_only_the_batch_varies(format, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Linear(16, 2))
    session = exported(model, (noise(1, 3, 8, 8),), tmp_path, time_axis=None, format=format)
    assert session.manifest.inputs[0].shape == ("batch", 3, 8, 8)
    assert not session.manifest.notes
    assert_close(session.run(noise(5, 3, 8, 8)), model(noise(5, 3, 8, 8)))
    assert seqx.check(tmp_path / "m", model).passed
    assert seqx.check(tmp_path / "m").passed
    with pytest.raises(seqx.InputError, match="no time axis"):
        session.stream()


@FORMATS
@pytest.mark.parametrize("shapes", [[()], [(3,), ()], [(4, 3), (3, 4)], [(0, 3), (3,)]], ids=str)
def test_inputs_with_no_batch(shapes, format, tmp_path):
    model = Several(lambda a, *rest: a @ rest[0] if rest and rest[0].dim() else a.exp() + sum(rest))
    stated = {f"tensors.{place}": shape for place, shape in enumerate(shapes)}
    session = exported(model, tuple(noise(*shape) for shape in shapes), tmp_path, time_axis=stated, format=format)
    inputs = [noise(*shape, seed=1) for shape in shapes]
    torch.testing.assert_close(torch.as_tensor(session.run(*inputs)), model(*inputs))


def test_a_vector_is_not_taken_for_a_batch(tmp_path):
    model = nn.Linear(8, 3)
    assert_close(exported(model, (noise(8),), tmp_path).run(noise(8, seed=1)), model(noise(8, seed=1)))


def halving(m, x):
    t, h = 0, 0
    while t != x.shape[1]:
        h, t = h / 2 + x[:, t], t + 1
    return h


NEEDS, LOST = "the model needs it", "seqx cannot follow"
ONE_LENGTH = {
    "a window": (Lambda(lambda m, x: m.head(x.mT), head=nn.Linear(6, 5)), NEEDS),
    "a flattened window": (Lambda(lambda m, x: m.head(x.flatten(1)), head=nn.Linear(18, 5)), NEEDS),
    "a list": (Lambda(lambda m, x: x * torch.tensor([[0.9**t] for t, _ in enumerate([0] * x.shape[1])])), LOST),
    "a while loop": (Lambda(halving), LOST),
}


@pytest.mark.parametrize("name", ONE_LENGTH)
def test_a_length_that_cannot_vary_is_fixed(name, tmp_path):
    model, reason = ONE_LENGTH[name]
    session = exported(model, (noise(1, 6, 3),), tmp_path)
    (note,) = session.manifest.notes
    assert "length is fixed at 6" in note
    assert reason in note
    assert "test_fixed_shapes.py:" in note
    assert_close(session.run(noise(4, 6, 3)), model(noise(4, 6, 3)))
    with pytest.raises(seqx.InputError, match="exactly 6 steps, not 7"):
        session.run(noise(4, 7, 3))


@pytest.mark.parametrize("options", [{}, {"format": "torchscript"}, {"step": True, "max_length": 40}], ids=str)
@pytest.mark.parametrize("batch", [1, 5])
def test_a_batch_that_cannot_vary_is_fixed_and_streams(batch, options, tmp_path):
    def forward(m, x):
        y = m.gru(x, m.first)[0].cumsum(1) + torch.arange(x.shape[1])[:, None].sin()
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)

    model = Lambda(forward, gru=nn.GRU(3, 4, batch_first=True), first=noise(1, batch, 4))
    session = exported(model, (noise(batch, 9, 3),), tmp_path, batch=batch, **options)
    assert_close(in_chunks(session, noise(batch, 30, 3), [1, 2, 9]), model(noise(batch, 30, 3)))
    if batch > 1:
        with pytest.raises(seqx.InputError, match="cannot be told apart"):
            session.stream().reset([1])
    assert f"batch size is fixed at {batch}, because {NEEDS}" in session.manifest.notes[0]
    assert_close(session.run(noise(batch, 30, 3)), model(noise(batch, 30, 3)))
    with pytest.raises(seqx.InputError, match=f"exactly {batch}, not 2"):
        session.run(noise(2, 9, 3))


def test_an_image_with_the_default_time_axis_is_fixed(tmp_path):
    model = nn.Conv2d(8, 2, 3)  # as many channels as the shortest trace has steps
    session = exported(model, (noise(1, 8, 5, 5),), tmp_path)
    assert session.manifest.fixed_length == 8
    assert_close(session.run(noise(3, 8, 5, 5)), model(noise(3, 8, 5, 5)))


@pytest.mark.parametrize(("batch", "limits"), [(1, (1, 1)), (4, (2, None))])
def test_squeezing_the_batch_away_limits_it(batch, limits, tmp_path):
    model = Lambda(lambda m, x: x.sum(1).squeeze())
    session = exported(model, (noise(batch, 9, 3),), tmp_path)
    assert (session.manifest.min_batch, session.manifest.max_batch) == limits
    assert_close(session.run(noise(limits[0], 20, 3)), model(noise(limits[0], 20, 3)))


def test_unrolling_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(unrolling, "MOST_OPERATIONS", 10)
    with pytest.raises(seqx.ExportError, match=r"(?s)one length alone.*more than 10 operations"):
        seqx.export(Lambda(halving), (noise(1, 9, 3),), tmp_path / "m")


@pytest.mark.parametrize(
    "option", [{"step": True}, {"last_only": True}, {"max_length": 60}, {"synthetic": True}], ids=str
)
def test_a_length_that_is_meant_to_vary_is_not_fixed(option, tmp_path):
    with pytest.raises(seqx.ExportError, match=r"(?s)one length alone.* fix"):
        seqx.export(Lambda(halving), (noise(1, 9, 3),), tmp_path / "m", **option)


def test_flat_token_ids_are_one_sequence(tmp_path):
    model, ids = nn.Embedding(7, 3), torch.tensor([1, 2, 6])
    assert_close(exported(model, (ids,), tmp_path).run(ids), model(ids[None]))
