"""Branches on the values of tensors. Each function takes x of [batch, time, 5], and must be right on every side."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, in_chunks, noise, op_types
from torch import nn

import seqx

FAR = 1e9  # a threshold that the parity check's probes do not cross
INPUTS = [noise(3, 30, 5), noise(1, 30, 5) + 3, noise(2, 1, 5) - 3, noise(2, 30, 5) * 10 * FAR]
WHOLE, STREAMING = {}, {}


def whole(function):
    WHOLE[function.__name__] = function
    return function


def streaming(function):
    STREAMING[function.__name__] = function
    return function


def export(function, tmp_path, **options):
    model = Lambda(lambda m, x: function(x))
    return seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx", **options).manifest


def assert_right(function, tmp_path, streams):
    manifest, session = export(function, tmp_path), seqx.Session(tmp_path / "m.onnx")
    assert (manifest.min_length, manifest.max_length, manifest.max_batch) == (1, None, None), manifest.notes
    assert manifest.streamable == streams, manifest.no_stream_reason
    for x in INPUTS:
        assert_close(session.run(x), function(x.clone()))
        if streams and x.shape[1] > 1:
            assert_close(in_chunks(session, x, [1, 1, 2, 17]), function(x.clone()))


@whole
def assigns_variables(x):
    if x.mean() > 1:
        y, gain = x.sin(), 2
    elif x.max() > FAR and not x.isnan().any():
        spare = x[..., :2]
        y, gain = x * spare.sign().sum(-1, keepdim=True), 0.5
    else:
        y, gain = x, 1
    return y * gain


@whole
def writes_in_place(x):
    y = x * 1
    view = y[..., 1:3]
    if x.max() > FAR:
        view.clamp_(-FAR, FAR)
    elif x.mean() < -1:
        y += 1
    return y + view.sum(-1, keepdim=True)


@whole
def returns_early(x):
    for limit in (FAR, 4):
        if x.max() > limit:
            return x / limit
    if torch.equal(x, x.clamp(max=1)):
        return x.cos()
    return -x


@whole
def breaks_out_of_layers(x):
    for _ in range(4):
        if x.abs().mean() < 1:
            break
        x = x / 2
    return x


def mask_or_none(x):
    mask = x.abs() < FAR
    return None if mask.all() else mask


@whole
def drops_a_mask(x):
    mask = mask_or_none(x)
    return x.exp() if mask is None else x * mask


@whole
def chooses_a_size(x):
    count = 2 if x.mean() > 1 else 4
    return x[..., :count].sum(-1)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: float


@whole
def fills_containers(x):
    notes = {"y": x}
    if x.mean() > 1:
        notes["y"], pair = x.cos(), Pair(x, 2.0)
    else:
        pair = Pair(-x, 3.0)
    return notes["y"] + pair.first * pair.second


@whole
def looks_up_only_where_it_can(x):
    ids, table = x.long(), torch.arange(20.0)
    return table[ids] if ids.abs().max() < 20 else x


@whole
def loops_on_one_side(x):
    if x.mean() > 1:
        h, ys = 0, []
        for x_t in x.unbind(1):
            ys.append(h := 0.5 * h + x_t)
        x = torch.stack(ys, 1)
    return x


@whole
def branches_on_a_number(x):
    peak = x.abs().max().item()
    is_large = peak > FAR
    return x / peak if is_large else x * min(peak, 2.5)


@whole
def skips_an_empty_selection(x):
    rows, total = x.flatten(0, 1), torch.zeros(5)
    for limit in (1, FAR):
        chosen = rows[rows[:, 0] > limit]
        if len(chosen) == 0:
            continue
        total = total + chosen.mean(0)
    return x + total


WHOLE["in a lambda"] = lambda x: x.clamp(-FAR, FAR) if x.max() > FAR else x.tanh()


@streaming
def resets_a_state(x):
    h, ys = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        if (h == 0).all() or h.max() > 4:
            h = x[:, t]
            ys.append(h)
            continue
        h = h + x[:, t]
        ys.append(h.tanh())
    return torch.stack(ys, 1)


@streaming
def writes_some_steps(x):
    y = torch.zeros_like(x)
    for t in range(x.shape[1]):
        if x[:, t].sum() > 0:
            y[:, t] = x[:, t] * 2
    return y


@streaming
def grows_a_tensor(x):
    ys = x[:, :0]
    for x_t in x.split(1, 1):
        ys = torch.cat([ys, x_t * 2], 1) if x_t.sum() > 0 else torch.cat([ys, -x_t], 1)
    return ys


@streaming
def branches_on_the_step(x):
    h, ys = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = x[:, t] if t % 3 == 0 or t == 20 else h + x[:, t]
        ys.append(h)
    return torch.stack(ys, 1)


@streaming
def branches_in_a_comprehension(x):
    return torch.stack([x_t if x_t.sum() > 0 else -x_t for x_t in x.unbind(1)], 1)


@pytest.mark.parametrize("name", [*WHOLE, *STREAMING])
def test_both_sides_are_in_the_file(name, tmp_path):
    function = (WHOLE | STREAMING)[name]
    code = function.__code__
    assert_right(function, tmp_path, streams=name in STREAMING)
    assert function.__code__ is code
    assert "__seqx__" not in globals()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 5)

    def forward(self, x):
        x = self.mix(x) + x
        if x.abs().max() > 100:
            x = x.clamp(-100, 100)
        return x


def test_each_layer_adds_one_select(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(Layer() for _ in range(12)))
    seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx")
    assert op_types(tmp_path / "m.onnx").count("MatMul") == 12
    for x in INPUTS:
        assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))


def test_a_branch_in_a_loop_is_in_torchscript_and_step_files(tmp_path):
    x = INPUTS[0][:1]
    export(resets_a_state, tmp_path, step=True)
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), x, [1] * 29), resets_a_state(x))
    export(resets_a_state, tmp_path, format="torchscript", stateless=True)
    assert_close(torch.jit.load(tmp_path / "m.onnx")(x).numpy(), resets_a_state(x))


class Resetting(nn.Module):
    def forward(self, x):
        assert not bool(x.isnan().any())
        h, ys = torch.zeros_like(x[:, 0]), []
        for t in range(x.size(1)):
            h = x[:, t] if bool(h.max() > 4) else h + x[:, t]
            ys.append(h)
        return torch.stack(ys, 1)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_scripted_module_branches_too(tmp_path):
    seqx.export(torch.jit.script(Resetting()), (noise(2, 9, 5),), tmp_path / "m.onnx")
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), INPUTS[0], [1, 9]), Resetting()(INPUTS[0]))


def repeats_until_small(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


def stops_at_a_step(x):
    h = torch.zeros_like(x[:, 0])
    for t in range(x.shape[1]):
        h = h + x[:, t]
        if h.max() > FAR:
            break
    return h


def writes_through_a_name_of_one_side(x):
    y = x * 1
    z = y if x.max() > FAR else y.exp()
    z += 1
    return y


def differs_at_batch_1_on_a_rare_side(x):
    y = x * 2
    if x.max() > 1e20:
        y = y if len(x) == 1 else y.clamp(-1, 1)
    return y


def catches_its_own_check(x):
    try:
        if x.max() > 1e20:
            raise ValueError
    except ValueError:
        return x / 2
    return x * 1


def catches_a_check_of_a_number(x):
    with contextlib.suppress(AssertionError):
        assert x.max().item() < 1e20
        return x * 1
    return x / 2


REFUSED = {
    repeats_until_small: "fixed number of steps",
    stops_at_a_step: "Run every step",
    writes_through_a_name_of_one_side: "another name",
    (lambda x: x if x.max() > FAR else x[..., :2]): "different in shape",
    catches_its_own_check: "other side",
    catches_a_check_of_a_number: "other side",
}


@pytest.mark.parametrize(("function", "advice"), REFUSED.items())
def test_a_branch_that_no_select_can_hold_is_refused(function, advice, tmp_path):
    with pytest.raises(seqx.ExportError, match=advice) as caught:
        export(function, tmp_path, max_length=60)
    assert "test_branches.py:" in str(caught.value)


def test_the_side_that_no_probe_takes_is_audited(tmp_path):
    export(differs_at_batch_1_on_a_rare_side, tmp_path)
    session, x = seqx.Session(tmp_path / "m.onnx"), noise(2, 9, 5) * 1e21
    np.testing.assert_array_equal(session.run(x), differs_at_batch_1_on_a_rare_side(x))
    with pytest.raises(seqx.InputError, match="batch"):
        session.run(x[:1])
