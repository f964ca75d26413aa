"""What becomes SoftmaxAttention, and how much of a layer the op takes in."""

import math

import onnx
import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise, op_types
from torch import nn
from torch.nn import functional as F

import seqx


def age(x):
    places = torch.arange(x.shape[1])
    return places[:, None] - places


def tables(x, count, base=50.0):
    angles = torch.arange(x.shape[2])[:, None] * base ** -(torch.arange(count) / count)
    return angles.cos(), angles.sin()


def by_halves(x, base=50.0):
    cos, sin = (torch.cat([table, table], -1) for table in tables(x, 4, base))
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def by_neighbours_in_part(x):
    (cos, sin), even, odd = tables(x, 2), x[..., 0:4:2], x[..., 1:4:2]
    return torch.cat([torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2), x[..., 4:]], -1)


def by_thirds(x):
    cos, sin = (torch.cat([table, table], -1) for table in tables(x, 4))
    return x * cos + torch.cat([x[..., 3:], x[..., :3]], -1) * sin


def causal(scores, x):
    return scores.masked_fill(age(x) < 0, -math.inf).softmax(-1)


class Layer(nn.Module):
    def __init__(self, weigh=causal, turn=lambda x: x, turn_keys=None, norm=nn.Identity):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(6, 32, False), nn.Linear(6, 16, False), nn.Linear(6, 6, False)
        self.weigh, self.turn, self.turn_keys = weigh, turn, turn_keys or turn
        self.q_norm, self.k_norm = norm(8), norm(8)
        for weight in (*self.q_norm.parameters(), *self.k_norm.parameters()):
            nn.init.normal_(weight)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (n, -1)).transpose(1, 2) for f, n in ((self.q, 4), (self.k, 2), (self.v, 2)))
        q, k = self.turn(self.q_norm(q)), self.turn_keys(self.k_norm(k))
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return (self.weigh((q * 0.5) @ k.mT, x) @ v).transpose(1, 2).flatten(2)


def fused_settings(path):
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "SoftmaxAttention"]
    return [{attribute.name: attribute.i for attribute in node.attribute} for node in nodes]


def padded(scores, x):
    return scores.masked_fill((x[:, None, None, :, 0] > 0.5) & (age(x) != 0), -1e9).softmax(-1)


def with_sinks(scores, x):
    sinks = torch.arange(4.0).view(1, 4, 1, 1).expand(len(x), 4, x.shape[1], 1)
    return torch.cat([scores.masked_fill(age(x) < 0, -math.inf), sinks], -1).softmax(-1)[..., :-1]


FUSED = {
    "norm_and_rotary": (lambda: Layer(turn=by_halves, norm=nn.RMSNorm), {"turned": 8, "normalize": 1, "groups": 2}),
    "partial_rotary": (lambda: Layer(turn=by_neighbours_in_part), {"turned": 4, "interleaved": 1, "biased": 0}),
    "other_partners": (lambda: Layer(turn=by_thirds), {"turned": 0}),
    "other_angles_for_keys": (lambda: Layer(turn=by_halves, turn_keys=lambda x: by_halves(x, 9.0)), {"turned": 0}),
    "window_and_cap": (
        lambda: Layer(
            lambda s, x: (((s / 2).tanh() * 2).masked_fill((age(x) < 0) | (age(x) > 4), -1e9) / 3).softmax(-1)
        ),
        {"window": 5, "capped": 1, "biased": 0},
    ),
    "holes": (lambda: Layer(lambda s, x: causal(s.masked_fill(age(x) == 3, -math.inf), x)), {"biased": 2}),
    "sinks": (lambda: Layer(with_sinks), {"sunk": 1}),
    "padding_both_ways": (lambda: Layer(padded), {"cached": 0, "causal": 0, "biased": 2}),
}


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused(name, tmp_path):
    torch.manual_seed(0)
    (make, expected), path, x = FUSED[name], tmp_path / "m.onnx", noise(2, 70, 6)
    manifest = export_and_compare(model := make(), x, path, streams=expected.get("cached", 1))
    (settings,) = fused_settings(path)
    assert expected.items() <= settings.items() and "model: SoftmaxAttention" in manifest.fused
    assert_close(seqx.Session(path, kernels=False).run(x), model(x))


def test_another_layer_adds_its_products_and_one_node(tmp_path):
    for count in (1, 2):
        layers = nn.ModuleList(Layer(turn=by_halves, norm=nn.RMSNorm) for _ in range(count))
        model = Lambda(lambda self, x: tuple(layer(x) for layer in self.layers), layers=layers)
        seqx.export(model, (noise(1, 9, 6),), tmp_path / f"{count}.onnx")
    assert len(op_types(tmp_path / "2.onnx")) - len(op_types(tmp_path / "1.onnx")) == 4


@pytest.mark.parametrize(("mask", "is_causal"), [(-math.inf, 1), (-1e4, 0)])
def test_a_stateless_file_skips_only_the_keys_that_weigh_nothing(mask, is_causal, tmp_path):
    model, x = Layer(lambda s, x: (s + (age(x) < 0).float().masked_fill(age(x) < 0, mask)).softmax(-1)), noise(2, 40, 6)
    export_and_compare(model, x, tmp_path / "m.onnx", streams=False, stateless=True)
    assert [settings["causal"] for settings in fused_settings(tmp_path / "m.onnx")] == [is_causal]
    assert_close(seqx.Session(tmp_path / "m.onnx").run(300 * x), model(300 * x), 1e-2)


def test_attention_along_another_axis_streams_with_no_cache(tmp_path):
    def forward(_, x):
        bands = x.unflatten(-1, (1, 20, 3))
        return F.scaled_dot_product_attention(bands, bands.flip(-1), bands.sin()).flatten(2)

    assert not export_and_compare(Lambda(forward), noise(2, 30, 60), tmp_path / "m.onnx").states
    assert len(fused_settings(tmp_path / "m.onnx")) == 1


NEAR_MISSES = {
    "weak_fill": lambda s, x: causal(s.masked_fill(age(x) == 2, 0.0), x),
    "bias_under_the_cap": lambda s, x: causal((s - age(x) / 9).tanh(), x),
    "gated_weights": lambda s, x: causal(s, x) * s.sigmoid(),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_it_goes_to_the_general_rule(name, tmp_path):
    assert not export_and_compare(Layer(NEAR_MISSES[name]), noise(2, 30, 6), tmp_path / "m.onnx").fused


def test_weights_that_several_heads_of_values_share(tmp_path):
    def forward(_, x):
        values = x.unflatten(-1, (2, 3)).transpose(1, 2)
        return (causal(x @ x.sin().mT, x)[:, None] @ values).transpose(1, 2).flatten(2)

    assert not export_and_compare(Lambda(forward), noise(2, 30, 6), tmp_path / "m.onnx").fused


def test_an_input_that_masks_as_hard_as_the_model_does(tmp_path):
    """A query whose earlier keys are all padding then reads later ones."""
    lowest = torch.finfo(torch.float32).min

    def forward(_, x):
        later = torch.zeros(age(x).shape).masked_fill(age(x) < 0, lowest)
        return (x[..., 1:] @ x[..., 1:].mT + later + x[:, None, :, 0]).softmax(-1) @ x[..., 1:]

    model, x = Lambda(forward), noise(2, 30, 6)
    for stateless in (False, True):
        seqx.export(model, (x[:, :9],), tmp_path / f"{stateless}.onnx", stateless=stateless)
    x[:, :5, 0] = lowest
    assert_close(seqx.Session(tmp_path / "True.onnx").run(x), model(x))
    with pytest.raises(seqx.InputError, match="too large for its mask"):
        seqx.Session(tmp_path / "False.onnx").run(x)


def test_heads_that_come_before_the_batch_keep_their_rows(tmp_path):
    def forward(_, x):
        heads = x.unflatten(-1, (2, 3)).permute(2, 0, 1, 3).flatten(0, 1)
        return (causal(heads @ heads.sin().mT, x) @ heads).unflatten(0, (2, -1)).permute(1, 2, 0, 3).flatten(2)

    model, x = Lambda(forward), noise(3, 30, 6)
    export_and_compare(model, x, tmp_path / "m.onnx")
    stream = seqx.Session(tmp_path / "m.onnx").stream(3)
    stream.feed(x[:, :20])
    assert_close(stream.fork([2]).feed(x[2:, 20:]), model(x)[2:, 20:])
