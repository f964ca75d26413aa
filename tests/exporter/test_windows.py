"""Convolutions, pooling, padding and interpolation of any rank, with time on any of their axes."""

import random

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise, op_types
from random_windows import CHANNELS, CHOPPED, FREE, IDLE, PADDED, Layers
from streaming_files import assert_each_close, assert_streams
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.parity.torchscript import open_session

PLACES = [(1, 0), (2, 0), (2, 1), (3, 1)]  # the rank, and which axis is time


def signal(batch, rank, time, length):
    return 3 * noise(batch, CHANNELS, *(length if axis == time else 6 + axis for axis in range(rank)))


@pytest.mark.parametrize(
    ("rank", "time", "options"),
    [*((*place, {}) for place in PLACES), (2, 0, {"format": "torchscript"}), (2, 1, {"step": True, "batch": 2})],
    ids=str,
)
def test_layers_that_do_not_look_ahead_stream(rank, time, options, tmp_path):
    model = Layers(random.Random(f"{rank} {time} {options}"), rank, time, [IDLE, PADDED, CHOPPED])
    seqx.export(model, (signal(2, rank, time, 9),), tmp_path / "m", time_axis=2 + time, **options)
    assert_streams(open_session(tmp_path / "m"), model, signal(2, rank, time, 14), 2 + time, model.settings)


@pytest.mark.parametrize(("rank", "time"), PLACES)
def test_any_layer_exports(rank, time, tmp_path):
    model, format = Layers(random.Random(f"{rank} {time}"), rank, time, [FREE]), ["onnx", "torchscript"][rank == 3]
    seqx.export(model, (signal(2, rank, time, 13),), tmp_path / "m", time_axis=2 + time, format=format)
    for length in (8, 9, 10, 47):
        x = signal(3, rank, time, length)
        assert_each_close(open_session(tmp_path / "m").run(x.numpy()), model(x), model.settings)


def images(function):
    """On [batch, 4, time, 6], and back."""
    return lambda m, x: function(m, x.transpose(1, 2)).transpose(1, 2)


def layers(function):
    torch.manual_seed(0)
    return Lambda(images(function), conv=nn.Conv2d(4, 4, 3), up=nn.ConvTranspose2d(4, 4, (2, 3), (1, 2)))


def test_onnx_has_an_op_for_each_common_layer(tmp_path):
    def forward(m, x):
        y = F.max_pool2d(m.up(x)[:, :, :-1], (1, 2))
        y = F.interpolate(F.avg_pool2d(F.pad(y, (0, 0, 1, 0)), 2, 1), scale_factor=(1, 2), mode="bilinear")
        return F.pixel_unshuffle(F.pixel_shuffle(y, 2), 2) + F.pad(m.conv(y).tanh(), (1, 1, 2, 0))

    export_and_compare(layers(forward), noise(2, 30, 4, 6), tmp_path / "m")
    assert {"ConvTranspose", "MaxPool", "AveragePool", "Resize"} <= set(op_types(tmp_path / "m"))


DELAYED = {
    "a centred window": (lambda m, x: F.max_pool2d(x, 3, 1, 1), (1, 0, 1)),
    "a stride": (lambda m, x: F.avg_pool2d(x, (2, 1)), (2, 0, 0)),
    "a tail that is kept": (lambda m, x: m.up(x), (1, 0, 0)),
    "upsampling": (lambda m, x: F.interpolate(x, scale_factor=2), (1, 0, 0)),
    "a reflection": (lambda m, x: m.conv(F.pad(x, (0, 0, 2, 0), "reflect")), (1, 0, 0)),
}


@pytest.mark.parametrize(("function", "timing"), DELAYED.values(), ids=DELAYED)
def test_any_other_window_in_time_has_a_hop(function, timing, tmp_path):
    manifest = export_and_compare(layers(function), noise(2, 30, 4, 6), tmp_path / "m", False)
    assert (manifest.hop, manifest.lead, manifest.outputs[0].delay) == timing


def test_a_window_can_be_as_long_as_the_sequence(tmp_path):
    def forward(m, x):
        y = x.mT
        pooled = F.max_pool1d(y, y.size(2)), F.avg_pool1d(y, kernel_size=y.shape[-1] - 1, stride=1)
        return torch.cat([*pooled, nn.AdaptiveMaxPool2d((None, 1))(x).mT.expand(-1, 4, -1)], 2)

    model, x = Lambda(forward), noise(3, 50, 4)
    assert seqx.export(model, (x[:, :9],), tmp_path / "m").manifest.max_length is None
    assert_close(seqx.Session(tmp_path / "m").run(x.numpy()), model(x))


def test_wide_frames_and_their_overlap_take_few_nodes(tmp_path):
    def forward(m, x):
        frames = x.unfold(1, 512, 128).tanh().mT
        return F.fold(frames, (1, x.shape[1]), (1, 512), stride=(1, 128)).flatten(1)

    model, x = Lambda(forward), noise(2, 3000)
    seqx.export(model, (x[:, :1000],), tmp_path / "m")
    assert_close(seqx.Session(tmp_path / "m").run(x.numpy()), model(x))
    assert op_types(tmp_path / "m").count("Slice") < 16  # a few for each hop in a frame, not one for each place


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_places_round_as_in_pytorch_far_into_a_sequence(mode, tmp_path):
    model = Lambda(lambda m, x: [F.interpolate(x.mT, scale_factor=scale, mode=mode) for scale in (1 / 3, 2.5, 3, 41)])
    seqx.export(model, (noise(1, 9, 1),), tmp_path / "m")
    x = noise(1, 20011, 1)
    assert_each_close(seqx.Session(tmp_path / "m").run(x.numpy()), model(x))


def test_a_scale_that_rounds_to_a_doubling_picks_what_pytorch_does(tmp_path):
    model = Lambda(lambda m, x: F.interpolate(x[:, None], scale_factor=(1.015625, 2.05)))
    seqx.export(model, (noise(1, 9, 6),), tmp_path / "m")
    for x in (noise(2, length, 6) for length in (12, 70, 200)):
        assert_close(seqx.Session(tmp_path / "m").run(x.numpy()), model(x))
