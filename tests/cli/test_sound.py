"""Sound files in and out of the commands."""

import json
import tracemalloc
from itertools import permutations

import numpy as np
import pytest
import soundfile
import torch
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.cli import execute
from seqx.runtime.manifest import Output
from seqx.runtime.sound import BLOCK, Recording, excerpts
from seqx.runtime.waveforms import Layout, steps_for_each

RATE = 8000
SIGNAL = np.random.default_rng(0).integers(-8000, 8000, (BLOCK + 501, 2)) / 32768


class Echo(nn.Module):
    def forward(self, x):
        return F.conv1d(F.pad(x, (2, 0)), torch.tensor([[[1.0, 0.0, 1.0]]]))


def echoed(signal):
    return signal + np.pad(signal, [(2, 0)] + [(0, 0)] * (signal.ndim - 1))[:-2]


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "echo.onnx"
    return seqx.export(Echo(), (torch.randn(1, 1, 16),), path, time_axis=2, sample_rate=RATE).path


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    def call(*arguments, status=0):
        got, printed = execute([str(argument) for argument in arguments]), capsys.readouterr()
        assert got == status, printed.err
        return printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    return call


@pytest.mark.parametrize(("name", "encoding"), [("A.WAV", "PCM_16"), ("a.wav", "FLOAT"), ("a.flac", "PCM_24")])
def test_each_channel_streams_and_keeps_its_encoding(cli, echo, name, encoding):
    soundfile.write(name, SIGNAL, RATE, encoding)
    assert "a row of its own" in cli("run", echo, name, "-o", "out.wav")
    got, rate = soundfile.read("out.wav")
    assert np.array_equal(got, echoed(SIGNAL)) and (rate, soundfile.info("out.wav").subtype) == (RATE, encoding)


def test_blocks_of_an_mp3_are_its_samples(tmp_path):
    soundfile.write(tmp_path / "in.mp3", np.sin(np.arange(4 * BLOCK) / 9) / 2, 16000)
    blocks = np.concatenate(list(Recording(tmp_path / "in.mp3").blocks()))
    assert np.allclose(blocks[:, 0], soundfile.read(tmp_path / "in.mp3")[0], atol=1e-6)


def test_what_would_clip_is_kept_or_refused(cli, echo, tmp_path):
    soundfile.write("in.wav", SIGNAL[:, 0] * 4, RATE)
    assert "beyond full scale" in cli("run", echo, "in.wav", "-o", "out.wav")
    assert np.array_equal(soundfile.read("out.wav")[0], echoed(SIGNAL[:, 0] * 4))
    assert "would clip" in cli("run", echo, "in.wav", "-o", "out.flac", status=2)
    assert not (tmp_path / "out.flac").exists()


def test_memory_does_not_grow_with_the_recording(cli, echo):
    soundfile.write("in.wav", np.zeros(100 * BLOCK, np.int16), RATE)
    tracemalloc.start()
    cli("run", echo, "in.wav", "-o", "out.wav")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 25 * BLOCK and soundfile.info("out.wav").frames == 100 * BLOCK


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: soundfile.write(path, SIGNAL, 44100), "44100 Hz, and the model takes 8000"),
        (lambda path: soundfile.write(path, SIGNAL[:0], RATE), "no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], RATE, "FLOAT"), "NaN or infinity at 0.000 s"),
        (lambda path: path.write_text("words"), "not a sound file"),
        (lambda path: None, "No such file"),
    ],
)
def test_a_bad_recording_is_named(cli, echo, tmp_path, write, message):
    write(tmp_path / "in.wav")
    assert message in cli("run", echo, "in.wav", "-o", "out.wav", status=2)


def test_a_recording_is_an_example_and_sets_the_rate(cli, tmp_path):
    soundfile.write("in.wav", SIGNAL[:, 0], RATE)
    soundfile.write("two.wav", SIGNAL, RATE)
    layers = "nn.Sequential(nn.Conv1d(1, 1, 8, 8), nn.Tanh())"
    (tmp_path / "net.py").write_text(f"from torch import nn\n\ndef frames():\n    return {layers}\n")
    assert "[batch,1,time]" in cli("export", "net.py:frames", "--untrained", "--example", "in.wav", "-o", "m.onnx")
    assert seqx.Session("m.onnx").manifest.sample_rate == RATE
    assert "one step for every 8 samples" in cli("run", "m.onnx", "in.wav", "-o", "out.wav", status=2)
    cli("run", "m.onnx", "two.wav", "-o", "out.npy")
    assert np.allclose(np.load("out.npy"), seqx.Session("m.onnx").run(SIGNAL.T[:, None]), atol=1e-6)


def test_a_model_that_changes_the_rate_is_flushed_and_changes_the_files(cli):
    model = nn.ConvTranspose1d(1, 1, 5, stride=2, bias=False)
    seqx.export(model, (torch.randn(1, 1, 16),), "m.onnx", time_axis=2)
    soundfile.write("in.wav", SIGNAL[:, 0], RATE, "FLOAT")
    assert "sample rate is unknown" in cli("run", "m.onnx", "in.wav", "-o", "out.wav")
    got, rate = soundfile.read("out.wav")
    want = model(torch.tensor(SIGNAL[None, :, 0]).float())[0].detach()
    assert rate == 2 * RATE and got.shape == want.shape and np.allclose(got, want, atol=1e-6)


def test_a_model_of_features_takes_no_recording(cli):
    soundfile.write("in.wav", SIGNAL, RATE)
    seqx.export(nn.Linear(40, 2), (torch.randn(1, 8, 40),), "m.onnx")
    assert "[batch,time,40], and not one waveform" in cli("run", "m.onnx", "in.wav", "-o", "out.wav", status=2)
    np.save("in.npy", np.zeros((1, 50, 40)))
    assert "--sample-rate" in cli("run", "m.onnx", "in.npy", "-o", "out.wav", status=2)
    assert "0.50 s at 100 Hz, 2 channels" in cli("run", "m.onnx", "in.npy", "-o", "out.wav", "--sample-rate", 100)


def test_excerpts_come_from_all_over_a_recording(tmp_path):
    soundfile.write(tmp_path / "in.wav", SIGNAL[:, 0], RATE)
    model = nn.Sequential(nn.Unflatten(1, (-1, 1)), nn.Linear(1, 64), nn.Linear(64, 64))
    layer = seqx.export(model, (torch.randn(1, 8),), tmp_path / "m.onnx").path
    rows = excerpts(tmp_path / "in.wav", seqx.Session(layer).manifest)
    size = rows.shape[1]
    assert len(rows) == 3 and np.array_equal(rows[[0, -1]], [SIGNAL[:size, 0], SIGNAL[2 * size : 3 * size, 0]])
    report = seqx.quantize(layer, tmp_path / "small.onnx", "fp16", data=tmp_path / "in.wav")
    assert "in.wav" in report.summary()


def test_bench_gives_the_real_time_factor(cli, echo):
    figures = json.loads(cli("bench", echo, "--seconds", 0, "--json"))
    assert figures["frame"] == 80 and figures["step_p99_seconds"] >= figures["step_seconds"]
    assert figures["real_time_factor"] == pytest.approx(figures["prefill_seconds"] / 4)
    assert figures["frame_real_time_factor"] == pytest.approx(figures["step_seconds"] / 0.01)
    assert "a frame of 16 steps (2.0 ms of sound)" in cli("bench", echo, "--seconds", 0, "--frame", 16)


@pytest.mark.parametrize("channels", [1, 3])
def test_any_layout_gives_its_samples_back(channels):
    rows = np.arange(5 * channels).reshape(1, 5, -1)
    for shape in permutations(["batch", "time", channels, 1]):
        layout = Layout.of("float32", shape)
        assert layout.arranged(rows).shape == tuple({"batch": 1, "time": 5}.get(size, size) for size in shape)
        assert np.array_equal(layout.samples(layout.arranged(rows)), rows[0])


@pytest.mark.parametrize(("size", "ratio"), [("128*((time//128)) - 384", 1), ("320*time", 320), ("exit(time)", None)])
def test_an_outputs_rate_is_read_from_its_formula(size, ratio):
    assert steps_for_each(Output("y", "float32", ("batch", size), ())) == ratio
