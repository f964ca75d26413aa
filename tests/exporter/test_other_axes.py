"""Layers that run along another axis, with time or frequency folded into the batch. x is [batch, time, 5, 4]."""

import pytest
import torch
from exporting import Lambda, assert_close, noise, op_types
from streaming_files import assert_streams
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.parity.torchscript import open_session

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def frames(function):
    """On [batch * time, 5, 4]."""
    return lambda m, x: function(m, x.flatten(0, 1)).unflatten(0, x.shape[:2])


def time_major_frames(function):
    return lambda m, x: function(m, x.transpose(0, 1).flatten(0, 1)).unflatten(0, (-1, len(x))).transpose(0, 1)


def bands(function):
    """On [batch * 5, time, 4]."""
    return lambda m, x: function(m, x.transpose(1, 2).flatten(0, 1)).unflatten(0, (-1, 5)).transpose(1, 2)


def cell_loop(m, z):
    h, outputs = z.new_zeros(z.shape[0], 4), []
    for place in range(z.shape[1]):
        h = m.cell(z[:, place], h)
        outputs.append(h)
    return torch.stack(outputs, 1)


def learned_start(m, z):
    return m.gru(z, m.start.expand(2, z.shape[0], 4).contiguous())[0]


ACROSS = {
    "two-way GRU": lambda m, z: m.gru(z)[0],
    "a learned start": learned_start,
    "the last states of an LSTM": lambda m, z: torch.cat(m.lstm(z)[1], 2).transpose(0, 1).flatten(1),
    "a projected LSTM": lambda m, z: m.projected(z, (z[None, :, 0, :2], z[None, :, 1]))[0],
    "a loop": cell_loop,
    "running values": lambda m, z: z.sigmoid().cumprod(1) + z.cummax(1)[0] + z.logcumsumexp(1),
    "a padded convolution and norms": lambda m, z: F.instance_norm(F.group_norm(m.conv(F.pad(z, (1, 2))), 1)),
    "attention": lambda m, z: m.attention(z),
}
ALONG = {
    "an LSTM over time": lambda m, z: m.lstm(z)[0],
    "a projected LSTM over time": lambda m, z: m.projected(z)[0],
    "one with a start": lambda m, z: m.projected(z, (z[None, :, 0, :2], z[None, :, 0]))[0],
    "a loop over time": cell_loop,
}


def model_of(functions):
    torch.manual_seed(0)
    return Lambda(
        lambda m, x: [function(m, x) for function in functions],
        gru=nn.GRU(4, 4, batch_first=True, bidirectional=True),
        lstm=nn.LSTM(4, 3, 2, batch_first=True),
        projected=nn.LSTM(4, 4, batch_first=True, proj_size=2),
        cell=nn.GRUCell(4, 4),
        conv=nn.Conv1d(5, 6, 3, stride=2),
        attention=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        start=noise(2, 1, 4),
    ).eval()


def streamed(functions, path, names=None, **options):
    model = model_of(functions)
    manifest = seqx.export(model, (noise(2, 9, 5, 4),), path, **options).manifest
    assert_streams(open_session(path), model, noise(3, 12, 5, 4), 1, names)
    return manifest


@pytest.mark.parametrize(("folding", "format"), [(frames, "onnx"), (time_major_frames, "torchscript")])
def test_a_layer_across_frequency_streams_with_no_state(folding, format, tmp_path):
    assert not streamed(list(map(folding, ACROSS.values())), tmp_path / "m", list(ACROSS), format=format).states


def test_a_recurrence_over_time_streams_for_each_band(tmp_path):
    streamed(list(map(bands, ALONG.values())), tmp_path / "m", list(ALONG))


def test_both_paths_have_a_step_graph(tmp_path):
    def dual(m, x):
        return bands(ALONG["a projected LSTM over time"])(m, x + frames(ACROSS["two-way GRU"])(m, x)[..., 2:6])

    def nested(m, x):
        h, outputs = x[:, 0], []
        for x_t in x.unbind(1):
            z, (last, _) = m.projected(h + x_t, (h[None, :, 0, :2], h[None, :, 1]))
            outputs.append(h := torch.cat([z, z * last[0, :, None]], 2))
        return torch.stack(outputs, 1)

    def decaying(m, x):
        return x.sigmoid().cumprod(2)

    streamed(
        [dual, nested, decaying, frames(cell_loop), frames(ACROSS["running values"])],
        tmp_path / "m",
        step=True,
        batch=3,
    )


MIXED = {
    "a state from other frames": frames(lambda m, z: m.cell(z[:, 0], z[:, 1].flip(0))),
    "frames folded in two orders": lambda m, x: m.lstm(
        x.flatten(0, 1), [x.transpose(0, 1).flatten(0, 1)[:, :2, :3].transpose(0, 1).contiguous()] * 2
    )[0].unflatten(0, x.shape[:2]),
    "a recurrence along the folded axis": frames(lambda m, z: m.lstm(z.transpose(0, 1))[0].transpose(0, 1)),
}


@pytest.mark.parametrize("name", MIXED)
def test_frames_that_are_mixed_do_not_stream(name, tmp_path):
    model, x = model_of([MIXED[name]]), noise(3, 12, 5, 4)
    assert not seqx.export(model, (x[:2, :9],), tmp_path / "m").manifest.streamable
    assert_close(seqx.Session(tmp_path / "m").run(x.numpy()), model(x)[0])


@pytest.mark.parametrize(("units", "op"), [(6, "FusedLSTM"), (300, "Scan")])
def test_a_projected_lstm_is_a_plain_one_where_that_is_cheap(units, op, tmp_path):
    network = nn.LSTM(4, units, 2, bias=units > 6, batch_first=True, bidirectional=True, proj_size=3)
    model, x = Lambda(lambda m, x: m.network(x), network=network), noise(3, 30, 4)
    seqx.export(model, (x[:, :9],), tmp_path / "m")
    assert op_types(tmp_path / "m").count(op) == 4
    y, (h, c) = model(x)
    for got, want in zip(seqx.Session(tmp_path / "m").run(x.numpy()), (y, h, c), strict=True):
        assert_close(got, want)


def test_a_loop_on_the_last_step_describes_the_sequence_so_far(tmp_path):
    model, x = (
        model_of([lambda m, x: m.gru(x.cumsum(1)[:, -1])[0] + m.gru(m.start.transpose(0, 1))[0][:, :1]]),
        noise(3, 12, 5, 4),
    )
    seqx.export(model, (x[:, :9],), tmp_path / "m")
    stream = seqx.Session(tmp_path / "m").stream(3)
    stream.feed(x[:, :5])
    assert_close(stream.feed(x[:, 5:]), model(x)[0])
