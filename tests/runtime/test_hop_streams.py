"""A stream of a file with a hop can be saved, forked, reset by row and given rows of unequal length."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from exporting import assert_close, noise
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.cli.inspect import inspect
from seqx.runtime.manifest import Manifest


class Codec(nn.Module):
    """Two rates of output, a recurrence and two kinds of cache behind a delay, and an input with no time axis."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv1d(2, 4, 9, 4, 4, padding_mode="reflect"), nn.ConvTranspose1d(4, 2, 8, 4)
        self.ahead, self.gru = nn.Conv1d(4, 4, 3, padding=1), nn.GRU(4, 4, batch_first=True)

    def forward(self, x, gain):
        codes = self.gru(self.ahead(self.down(x.mT)).mT)[0][:, None]
        age = torch.arange(codes.shape[2])[:, None] - torch.arange(codes.shape[2])
        for seen in age >= 0, (age >= 0) & (age < 3):
            codes = codes + F.scaled_dot_product_attention(codes, codes, codes, seen)
        return self.up(codes[:, 0].mT).mT * gain[:, None], codes[:, 0]


torch.manual_seed(0)
MODEL, X, GAIN = Codec().eval(), noise(3, 700, 2), noise(3, 2)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    path = tmp_path_factory.mktemp("hops") / "m.onnx"
    seqx.export(MODEL, (X[:, :30], GAIN), path, time_axis={"x": 1, "gain": None}, sample_rate=1000)
    return seqx.Session(path)


def assert_whole(results, x, gain=GAIN):
    for parts, want in zip(zip(*results, strict=True), MODEL(x, gain), strict=True):
        assert_close(np.concatenate(parts, 1), want)


def own_rows(stream, result):
    return [[y[row : row + 1, : ready[row]] for y, ready in zip(result, stream.ready, strict=True)] for row in range(3)]


def test_one_hop_a_feed_and_a_flush_that_starts_again(session):
    stream, gain = session.stream(3), GAIN.numpy()
    assert [y.shape for y in stream.flush()] == [(3, 0, 2), (3, 0, 4)]
    for length in 700, 41:
        chunks = [np.ascontiguousarray(chunk) for chunk in X[:, :length].split(4, 1)]
        assert_whole([*(stream.feed(chunk, gain) for chunk in chunks), stream.flush()], X[:, :length])
        assert not stream.steps.any()


@pytest.mark.parametrize("cut", [2, 11, 603])
def test_a_saved_a_forked_and_a_pickled_stream_go_on(session, cut, tmp_path):
    stream = session.stream(3)
    first = stream.feed(X[:, :cut], GAIN)
    stream.save(tmp_path / "s.npz")
    for twin in session.resume(tmp_path / "s.npz"), stream.fork(), pickle.loads(pickle.dumps(stream)), stream:
        assert_whole([first, twin.feed(X[:, cut:], GAIN), twin.flush()], X)
    twin, rows = session.resume(tmp_path / "s.npz").fork([2, 0]), [2, 0]
    assert_whole([[y[rows] for y in first], twin.feed(X[rows, cut:], GAIN[rows]), twin.flush()], X[rows], GAIN[rows])


@pytest.mark.parametrize("cut", [40, 43])
def test_a_row_that_is_reset_starts_alone(session, cut):
    stream = session.stream(3)
    results = [own_rows(stream, stream.feed(X[:, :cut], GAIN))]
    stream.reset(1)
    for chunk in X[:, cut:140].split(7, 1):
        results.append(own_rows(stream, stream.feed(chunk, GAIN)))
        stream.restore(stream.state())  # which puts rows together again, where it can
    assert stream.steps.tolist() == [140, 140 - cut, 140]
    results.append(own_rows(stream, stream.flush()))
    for row, start in enumerate([0, cut, 0]):
        assert_whole([result[row] for result in results[bool(start) :]], X[[row], start:140], GAIN[[row]])


def test_rows_of_unequal_length(session):
    lengths, stream = [50, 9, 23], session.stream(3)
    x = X[:, :50].masked_fill(torch.arange(50)[:, None] >= torch.tensor(lengths)[:, None, None], torch.nan)
    sound, codes = session.run(x, GAIN, lengths=lengths)
    results = [own_rows(stream, stream.feed(x[:, :20], GAIN, lengths=[20, 9, 20]))]
    results.append(own_rows(stream, stream.feed(x[:, 20:], GAIN, lengths=[30, 0, 3])))
    results.append(own_rows(stream, stream.flush()))
    for row, length in enumerate(lengths):
        assert_whole([result[row] for result in results], X[[row], :length], GAIN[[row]])
        count = MODEL(X[[row], :length], GAIN[[row]])[1].shape[1]
        assert_whole([(sound[[row], : 4 * count + 4], codes[[row], :count])], X[[row], :length], GAIN[[row]])
        assert not codes[row, count:].any()


def test_a_refused_feed_or_flush_leaves_the_stream_as_it_was(session):
    stream = session.stream(3)
    first = stream.feed(X[:, :3], GAIN)
    with pytest.raises(seqx.InputError, match="at least 5 steps"):
        stream.flush()
    with pytest.raises(seqx.InputError, match="batch of 3"):
        stream.feed(X[:2], GAIN[:2])
    state = stream.state()
    with pytest.raises(seqx.InputError, match="damaged"):
        stream.restore(replace(state, values=state.values | {"waiting/x": np.zeros(3)}))
    assert_whole([first, stream.feed(X[:, 3:30], GAIN), stream.flush()], X[:, :30])


@pytest.mark.parametrize("change", [{"hop": 0}, {"hop": 8}, {"hop": None}, {"lead": 4}, {"first_calls": [0]}])
def test_a_manifest_whose_timing_does_not_add_up_is_damaged(session, change):
    with pytest.raises(seqx.InputError, match="damaged"):
        Manifest.from_json(json.dumps(json.loads(session.manifest.to_json()) | change))


def test_inspect_shows_the_hop_and_each_rate_and_delay(session, capsys):
    inspect(session.path)
    shown = " ".join(capsys.readouterr().out.split())
    assert "hop 4 steps (4 ms)" in shown and "1 out for every 4 in" in shown and "2 steps (8 ms)" in shown
