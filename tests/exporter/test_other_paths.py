"""Paths that a model takes only when traced, or only when not. Each function takes x of [batch, time, 5]."""

import copy
import math

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, noise
from torch import nn
from torch.compiler import is_compiling

import seqx

FAR = 1e9  # a threshold that the parity check's probes do not cross


def export(function, tmp_path, **parts):
    model = Lambda(lambda m, x: function(x), **parts)
    return model, seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx").manifest


def writing(through):
    def function(x):
        y = x * 1
        through(y)
        return y

    return function


def assign_data(y):
    y.data = y.data.clamp(-FAR, FAR)


def assigns_data_in_a_loop(x):
    h, ys = torch.zeros_like(x[:, 0]), []
    for x_t in x.unbind(1):
        h = h + x_t
        assign_data(h)
        ys.append(h)
    return torch.stack(ys, 1)


def fills_gaps_from_the_second_step(x):
    ys = [x[:, 0]]
    for t in range(1, x.shape[1]):
        ys.append(torch.where(x[:, t].isnan(), ys[-1], x[:, t]))
    return torch.stack(ys, 1)


def checked(then):
    """Reads a value, so that only its path for exporters can be traced."""

    def function(x):
        if not is_compiling() and x.isnan().any():
            raise ValueError("NaN")
        return then(x)

    return function


FOLLOWED = {
    "type": lambda x: x.clamp(-FAR, FAR) if type(x) is torch.Tensor else x * 1,
    "the type's name": lambda x: x.clamp(-FAR, FAR) if type(x).__name__ == "Tensor" else x * 1,
    "class": lambda x: x.clamp(-FAR, FAR) if x.__class__ is torch.Tensor else x * 1,
    "compiling": lambda x: x * 1 if is_compiling() else x.clamp(-FAR, FAR),
    "exporting": lambda x: x.clamp(-FAR, FAR) if torch.compiler.is_exporting() else x * 1,
    "data": writing(assign_data),
    "data in a loop": assigns_data_in_a_loop,
    "as_tensor": writing(lambda y: torch.as_tensor(y).clamp_(-FAR, FAR)),
    "asarray": writing(lambda y: torch.asarray(y).clamp_(-FAR, FAR)),
    "out": writing(lambda y: torch.clamp(y, -FAR, FAR, out=y)),
    "a copy by asarray": writing(lambda y: torch.asarray(y, copy=True).clamp_(-FAR, FAR)),
    "a conversion by as_tensor": writing(lambda y: torch.as_tensor(y, dtype=torch.float64).clamp_(-FAR, FAR)),
    "a check that raises": checked(lambda x: x.clamp(-FAR, FAR)),
    "a shortcut": lambda x: x if not is_compiling() and (x <= FAR).all() else x.clamp(max=FAR),
    "a number that is only shown": checked(
        lambda x: (is_compiling() or str(x.mean().item()), x.exp().log1p())[1] * 0 + x
    ),
    "a copy by layout": lambda x: (x.mT.contiguous() if x.mT.stride(-1) != 1 else x.mT).mT * 1,
    "a clamp by layout": lambda x: x * 1 if x.mT.is_contiguous() and x.shape[1] > 1 else x.clamp(-FAR, FAR),
    "a batch that was squeezed": lambda x: y[None].exp() if (y := x.sin().squeeze(0)).dim() == 2 else y.exp(),
    "no step at length 1": fills_gaps_from_the_second_step,
    "the same at batch 1": lambda x: x[0].clamp(-FAR, FAR)[None] if len(x) == 1 else x.clamp(-FAR, FAR),
    "the same at length 1": lambda x: x.relu() if x.shape[1] == 1 else torch.where(x > 0, x, 0).cumsum(1),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_file_takes_the_users_path(name, tmp_path):
    model, manifest = export(FOLLOWED[name], tmp_path)
    assert (manifest.min_length, manifest.max_length, manifest.max_batch) == (1, None, None)
    for batch, length in ((3, 20), (1, 20), (3, 1)):
        x = noise(batch, length, 5) * (1 if "shown" in name else 10 * FAR)
        assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))


def write_through_numpy(x):
    limit = torch.full((5,), math.inf)
    limit.numpy()[:] = FAR
    return x.minimum(limit)


def rescaled(x):
    if not is_compiling() and x.abs().max().item() > 1e20:
        return x / 2
    return x * 1


# The path for exporters differs, so the user's is followed after all.
FOR_USERS = {
    "a clamp for users alone": checked(lambda x: x * 1 if is_compiling() else x.clamp(-1e20, 1e20)),
    "a clamp for exporters alone": checked(lambda x: x.clamp(-1e20, 1e20) if is_compiling() else x * 1),
    "a test for users alone": lambda x: x * 2 if not is_compiling() and x.max() > 1e20 else x * 1,
    "a cure for users alone": lambda x: x.nan_to_num() if not is_compiling() and x.isnan().any() else x * 1,
    "a number for users alone": rescaled,
    "a write through unfold": writing(lambda y: y.unfold(2, 1, 1).clamp_(-1e20, 1e20)),
}


@pytest.mark.parametrize("name", FOR_USERS)
def test_a_path_that_no_probe_tells_apart_is_still_the_users(name, tmp_path):
    model = export(FOR_USERS[name], tmp_path)[0]
    for x in (noise(2, 9, 5) * 1e22, noise(2, 9, 5).log() if "cure" in name else noise(1, 3, 5)):
        assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))


REFUSED = {
    "inference mode": lambda x: x * 1 if torch.is_inference_mode_enabled() else x.clamp(-1e20, 1e20),
    "a write through NumPy": write_through_numpy,
}
ONE_LENGTH = {
    "digits": lambda x: x * len(str(x.shape[1])[3:]) + x,
    "digits as a key": lambda x: x * {"777": 2}.get(f"{x.shape[1]}", 3),
    "digits in a text": lambda x: x * 2 if len(f"n={x.shape[1]}") > 7 else x * 3,
    "digits of a shape": lambda x: x * 2 if len(str(x.shape)) > 26 else x * 3,
    "a window by layout": lambda x: (x[:, -700:] if x.mT.stride(1) == 1 else x).sum(1),
    "a window for plain tensors": lambda x: (x if torch.overrides.has_torch_function((x,)) else x[:, -700:]).sum(1),
}
SEVERAL_ROWS = {
    "a clamp at batch 1": lambda x: x.clamp(-1e20, 1e20) if len(x) == 1 else x * 1,
    "a sentinel at batch 1": lambda x: torch.where(x == -999, 0, x) if len(x) < 2 else x * 1,
    "a soft cap at batch 1": lambda x: 1e5 * torch.tanh(x / 1e5) if len(x) == 1 else x * 1,
    "a write through a view that only batch 1 has": writing(lambda y: y.transpose(0, 2).flatten(1).clamp_(-1e20, 1e20)),
}


@pytest.mark.parametrize("name", [*ONE_LENGTH, *SEVERAL_ROWS])
def test_a_path_that_differs_at_other_sizes_rules_them_out(name, tmp_path):
    model, manifest = export((ONE_LENGTH | SEVERAL_ROWS)[name], tmp_path)
    assert manifest.fixed_length == (9 if name in ONE_LENGTH else None)
    assert name in ONE_LENGTH or (manifest.min_batch, manifest.max_batch) == (2, None)
    assert any("test_other_paths.py:" in note for note in manifest.notes)
    assert_close(seqx.Session(tmp_path / "m.onnx").run(1e22 * noise(2, 9, 5)), model(1e22 * noise(2, 9, 5)))


@pytest.mark.parametrize("name", REFUSED)
def test_a_path_that_differs_is_refused_by_its_line(name, tmp_path):
    with pytest.raises(seqx.ExportError, match=r"test_other_paths\.py:\d+"):
        export(REFUSED[name], tmp_path)


LIMITED = {
    "a window at batch 1": (lambda x: (x[:, :700] if len(x) == 1 else x).mean(1), (1, 700, None)),
    "a window that probes miss": (lambda x: (x[:, -700:] if len(x) == 1 else x).sign().amax(1), (1, 700, None)),
    "a long input at batch 1": (lambda x: -x if len(x) == 1 and x.shape[1] > 10**6 else x * 1, (1, 10**6, None)),
    "a long input for users": (
        checked(lambda x: -x if not is_compiling() and x.shape[1] > 700 else x * 1),
        (1, 700, None),
    ),
    "a harmless branch for users": (
        checked(lambda x: x * 1 if is_compiling() or x.shape[1] > 20 else +x),
        (1, None, None),
    ),
    "a position at batch 1": (
        lambda x: x * (torch.arange(x.shape[1])[:, None] < 5000) if len(x) == 1 else x * 1,
        (1, 4096, None),
    ),
    "no clamp at length 1": (lambda x: x * 1 if x.shape[1] == 1 else x.clamp(-1e20, 1e20), (2, None, None)),
    "a count that is at least 1": (lambda x: x * max(x.shape[1] - 1, 1), (2, None, None)),
    "a wide batch at length 1": (lambda x: -x if x.shape[1] == 1 and len(x) > 64 else x * 1, (1, None, 64)),
    "the length's type": (lambda x: -x if type(x.shape[1]) is int and x.shape[1] > 9000 else x.exp(), (1, 9000, None)),
}


@pytest.mark.parametrize("name", LIMITED)
def test_a_path_that_differs_at_some_sizes_becomes_a_limit(name, tmp_path):
    function, limits = LIMITED[name]
    manifest = export(function, tmp_path)[1]
    assert (manifest.min_length, manifest.max_length, manifest.max_batch) == limits
    assert (limits == (1, None, None)) == (not manifest.notes)


def test_a_model_that_cannot_be_audited_is_refused(tmp_path):
    def only_at_the_examples_length(x):
        assert torch.overrides.has_torch_function((x,)) or x.shape[1] == 9
        return x * 1

    model = Lambda(lambda m, x: only_at_the_examples_length(x))
    with pytest.raises(seqx.ExportError, match=r"test_other_paths\.py:\d+ when it is run again"):
        seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx", max_length=60)


def test_a_model_with_another_answer_for_one_step_does_not_stream(tmp_path):
    manifest = export(LIMITED["no clamp at length 1"][0], tmp_path)[1]
    assert not manifest.streamable


class Padded(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.embed, self.encode = nn.Embedding(5000, 8), nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), **options)

    def forward(self, ids):
        return self.encode(self.embed(ids), src_key_padding_mask=ids == 0)


@pytest.mark.parametrize("options", [{}, {"enable_nested_tensor": False}, {"mask_check": False}], ids=str)
def test_an_encoder_gives_what_its_shortcut_does(options, tmp_path):
    torch.manual_seed(0)
    model = Padded(**options).eval()
    seqx.export(model, (torch.randint(1, 5000, (2, 9)),), tmp_path / "m.onnx")
    for ids in ([[5, 6, 7, 8], [5, 6, 0, 0]], [[5, 6, 7, 8], [5, 0, 6, 0]]):
        with torch.no_grad():
            assert_close(seqx.Session(tmp_path / "m.onnx").run(np.array(ids)), copy.deepcopy(model)(torch.tensor(ids)))
