"""Models that change their rate or look ahead: chunks and a flush equal one pass, with the least delay."""

import numpy as np
import onnxruntime
import pytest
import torch
from exporting import Lambda, assert_close, noise, op_types
from random_rates import KINDS, attention, fed, random_cuts, random_stack
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.exporter.streaming.hops import timing
from seqx.parity.torchscript import open_session
from seqx.runtime.generation import GenerationSession, generate_ids
from seqx.runtime.hops import whole_calls, whole_state

OPTIONS = [{}, {"step": True, "batch": 2, "max_length": 200}, {}, {"format": "torchscript"}]


def exported(model, path, length=48, **options):
    seqx.export(model.eval(), (noise(2, 2, length),), path, time_axis=2, **options)
    return open_session(path)


@pytest.mark.parametrize("seed", range(8))
def test_chunks_and_a_flush_equal_one_pass(seed, tmp_path):
    model, dice = random_stack(seed, KINDS if seed % 3 else [*KINDS, *[attention] * 4])
    session = exported(model, tmp_path / "m", 157, **OPTIONS[seed % 4])
    stream, shortest = session.stream(2), session.manifest.min_length
    for length in (shortest + 2, *dice.sample(range(shortest + 3, shortest + 90), 5)):
        want = model(x := noise(2, 2, length))
        assert_close(session.run(x), want)
        assert_close(np.concatenate(fed(stream, x, random_cuts(dice, length)), 2), want)


def spectral_gate(m, x):
    window = torch.hann_window(16)
    spectrum = torch.stft(x.flatten(0, 1), 16, 4, window=window, return_complex=True)
    gate = m.gru(spectrum.abs().mT)[0].mT
    return torch.istft(spectrum * gate, 16, 4, window=window).unflatten(0, (-1, 2))


def banded(m, x):
    age = torch.arange(x.shape[2])[:, None] - torch.arange(x.shape[2])
    keys = x.nan_to_num()  # a NaN would reach every query, since a hidden value is only multiplied by 0
    scores = (keys.mT @ x).masked_fill((age < -2) | (age > 4), -torch.inf)
    return (scores.softmax(-1) @ keys.mT).mT


PROMPT = {
    "a frame that is no multiple of its hop": lambda: nn.Conv1d(2, 2, 7, 3),
    "strides in a row": lambda: nn.Sequential(nn.Conv1d(2, 2, 5, 2, 2), nn.Tanh(), nn.Conv1d(2, 2, 3, 3, 1)),
    "upsampling between centred windows": lambda: nn.Sequential(
        nn.Conv1d(2, 2, 5, padding=2), nn.ConvTranspose1d(2, 2, 7, 3, 2), nn.Conv1d(2, 2, 3, padding=2, dilation=2)
    ),
    "a reflection in front": lambda: nn.Sequential(nn.ReflectionPad1d((5, 0)), nn.Conv1d(2, 2, 6)),
    "attention to two later steps": lambda: Lambda(banded),
    "a spectrum and back": lambda: Lambda(spectral_gate, gru=nn.GRU(9, 9, batch_first=True)),
}


@pytest.mark.parametrize("name", PROMPT)
def test_an_output_comes_with_the_last_step_that_it_reads(name, tmp_path):
    model, x, given = PROMPT[name](), noise(2, 2, 64), 0
    stream = exported(model, tmp_path / "m").stream(2)
    for step in range(40):
        given += stream.feed(x[:, :, step : step + 1]).shape[2]
        unknown = model(x.masked_fill(torch.arange(64) > step, torch.nan))[0, 0].isnan()
        assert given == int(unknown.int().argmax()) or step < stream.session.manifest.min_length


def test_a_u_net_streams_and_its_flush_needs_a_whole_number_of_hops(tmp_path):
    def forward(m, x):
        low = m.middle(F.max_pool1d(skip := m.first(x), 4))
        return F.interpolate(low, scale_factor=4, mode="linear") + skip

    model, x = (
        Lambda(forward, first=nn.Conv1d(2, 2, 3, padding=1), middle=nn.Conv1d(2, 2, 3, padding=1)),
        noise(2, 2, 40),
    )
    stream = exported(model, tmp_path / "m").stream(2)
    first = stream.feed(x[:, :, :37])
    with pytest.raises(seqx.InputError, match="multiple of 4"):
        stream.flush()
    assert_close(np.concatenate([first, *fed(stream, x[:, :, 37:], [])], 2), model(x))


def test_steps_outside_the_sequence_pass_no_test_and_no_table(tmp_path):
    def forward(m, x):
        levels = F.avg_pool1d(x.abs() + 1, 3, 2).reciprocal()  # infinite where the window holds no step
        ids = (levels * 3).long()
        return m.conv(m.embed(ids).sum(1).mT + m.places[: ids.shape[2]].T)

    model = Lambda(forward, embed=nn.Embedding(4, 3), places=noise(24, 3), conv=nn.Conv1d(3, 2, 5, padding=2))
    stream = exported(model, tmp_path / "m", 31).stream(2)
    assert_close(np.concatenate(fed(stream, x := noise(2, 2, 50), [1, 9, 10]), 2), model(x))


WHOLE = {
    "a mean over time": (lambda x: F.avg_pool1d(x, 2) - x.mean(2, keepdim=True), "looks ahead"),
    "a padding that wraps around": (lambda x: F.pad(x, (2, 2), "circular"), "depends on its end"),
    "padding in front to a multiple": (lambda x: F.pad(x, (-x.shape[2] % 4 + 1, 0)), "the whole sequence"),
    "the first half": (lambda x: x[:, :, : x.shape[2] // 2 + 1], "where the sequence ends"),
    "rows that are merged": (lambda x: F.avg_pool1d(x, 2).flatten(0, 1), "cannot tell apart"),
    "the sequence twice": (lambda x: torch.cat([x, x], 2), "mixes steps"),
}


@pytest.mark.parametrize(("function", "reason"), WHOLE.values(), ids=WHOLE)
def test_look_ahead_with_no_bound_has_no_state(function, reason, tmp_path):
    manifest = exported(Lambda(lambda m, x: function(x)), tmp_path / "m", 9).manifest
    assert reason in manifest.no_stream_reason and (manifest.hop, manifest.format_version) == (None, 1)


def test_the_graph_refuses_the_calls_that_it_has_no_answer_for(tmp_path):
    manifest = exported(
        nn.Sequential(nn.ReflectionPad1d((4, 2)), nn.Conv1d(2, 2, 5, 2)), tmp_path / "m", max_length=60
    ).manifest
    assert (manifest.format_version, manifest.hop, manifest.lead, manifest.first_calls) == (2, 2, 1, (3,))
    stock = onnxruntime.InferenceSession(tmp_path / "m", providers=["CPUExecutionProvider"])

    def run(length, chunks):
        state = whole_state(manifest, 1, length)
        for chunk in chunks:
            past = {spec.past: value for spec, value in zip(manifest.states, state, strict=True)}
            _, *state = stock.run(None, {manifest.inputs[0].name: chunk, **past})

    def calls(length):
        return [arrays[0] for _, arrays in whole_calls(manifest, [np.ones((1, 2, length), "f4")], length, 8)]

    run(60, calls(60))
    run(5, calls(5))
    zeros = np.zeros((1, 2, 7), "f4")
    for length, chunks in (61, calls(61)), (4, calls(4)), (20, [zeros[:, :, :4]]), (20, [zeros]):
        with pytest.raises(Exception, match="a multiple of 2 steps" if chunks[0] is zeros else "first_calls"):
            run(length, chunks)


def test_a_stream_that_fails_the_check_leaves_the_file_for_whole_sequences(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_overruns", lambda *args: set())  # so that no end is masked
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 3, padding=1)), noise(2, 2, 20)
    session = exported(model, tmp_path / "m")
    assert "failed the check" in session.manifest.no_stream_reason
    assert_close(session.run(x), model(x))


def test_a_model_that_looks_ahead_cannot_generate(tmp_path):
    parts = {"embed": nn.Embedding(7, 4), "conv": nn.Conv1d(4, 4, 3, padding=1), "head": nn.Linear(4, 7)}
    model = Lambda(lambda m, ids: m.head(m.conv(m.embed(ids).mT).mT), **parts)
    seqx.export(model, (torch.zeros(2, 8, dtype=torch.int64),), tmp_path / "m")
    with pytest.raises(seqx.InputError, match="looks ahead"):
        list(generate_ids(GenerationSession(tmp_path / "m"), [1, 2]))


def test_a_causal_step_file_has_no_masks_and_no_shape_arithmetic(tmp_path):
    layers = (
        nn.ZeroPad1d((2, 0)),
        nn.Conv1d(2, 2, 4, 2),
        nn.Tanh(),
        nn.ConvTranspose1d(2, 2, 4, 2),
        nn.ZeroPad1d((0, -2)),
    )
    manifest = exported(nn.Sequential(*layers), tmp_path / "m", step=True).manifest
    assert (manifest.hop, manifest.outputs[0].delay) == (2, 0)
    assert not {"Where", "Shape", "Range"} & set(op_types(tmp_path / "m"))
