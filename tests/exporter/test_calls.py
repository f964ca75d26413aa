"""Models that keep state from one call to the next. Each file is compared with real calls of a fresh model."""

import copy

import numpy as np
import pytest
import torch
from exporting import assert_close, in_chunks, noise
from torch import nn

import seqx

X = noise(3, 24, 4)


class Keeper(nn.Module):
    """Its forward is `function(self, x)`. A tensor among the attributes is a buffer."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            (self.register_buffer if torch.is_tensor(value) else self.__setattr__)(name, value)

    def forward(self, x):
        return self.function(self, x)


def in_calls(model, x, length, join=torch.cat):
    model = copy.deepcopy(model)
    with torch.no_grad():
        return join([model(part).clone() for part in x.split(length, 1)], 1)


def recurrent(m, x):
    if m.state is None:
        y, m.state = m.gru(x)
    else:
        y, m.state = m.gru(x, m.state)
    return y


def convolves(m, x):
    x = x.mT
    x = torch.cat([x.new_zeros(len(x), 4, 2) if m.tail is None else m.tail, x], 2)
    m.tail = x[..., -2:]
    return m.conv(x).mT


def sums_in_place(m, x):
    y = x.cumsum(1) + m.total
    m.total.copy_(y[:, -1:])
    return y


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (Keeper(recurrent, gru=nn.GRU(4, 5, batch_first=True), state=None), 3),
        (Keeper(convolves, conv=nn.Conv1d(4, 5, 3), tail=None), 3),
        (Keeper(sums_in_place, total=torch.zeros(1, 1, 4)), 1),
    ],
    ids=["recurrent", "convolves", "in_place"],
)
def test_cuts_that_do_not_matter_leave_an_ordinary_stream(model, rows, tmp_path):
    want = in_calls(model, X[:rows], 5)
    manifest = seqx.export(model, (X[:1, :8],), tmp_path / "m.onnx").manifest
    assert manifest.calls.any_multiple and manifest.max_length is None and not manifest.unfused
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), X[:rows], [1, 2, 9]), want)
    assert torch.equal(in_calls(model, X[:rows], 5), want)  # the model is as it was


def follows_the_level(m, x):
    m.level = 0.5 * m.level + x.abs().mean(1, keepdim=True)
    return x / m.level


def test_cuts_that_matter_are_those_of_the_example(tmp_path):
    model = Keeper(follows_the_level, level=1.0)
    manifest = seqx.export(model, (X[:1, :6],), tmp_path / "m.onnx").manifest
    assert (manifest.calls.length, manifest.calls.any_multiple) == (6, False) and "`level`" in manifest.notes[0]
    session = seqx.Session(tmp_path / "m.onnx")
    assert_close(session.run(X), in_calls(model, X, 6))
    filled = torch.cat([X[:, :20], torch.zeros(3, 4, 4)], 1)
    assert_close(session.run(X[:, :20]), in_calls(model, filled, 6))
    stream = session.stream(3)
    pieces = [*(stream.feed(piece) for piece in X[:, :20].split([1, 5, 9, 5], 1)), stream.flush()]
    assert [piece.shape[1] for piece in pieces] == [0, 6, 6, 6, 6]
    assert_close(np.concatenate(pieces, 1), in_calls(model, filled, 6))
    for cuts in np.sort(np.random.default_rng(0).random((20, 23)).argsort()[:, :4] + 1):
        assert_close(in_chunks(session, X, np.diff(cuts, prepend=0)), in_calls(model, X, 6))
    assert model.level == 1.0


def resets_when_loud(total):
    if total.abs().max() > 1e20:
        return torch.zeros_like(total)
    return total


@pytest.mark.parametrize(
    "between",
    [lambda total: total.clamp(max=1e20), lambda total: total * 0.999999, resets_when_loud],
    ids=["clamp", "decay", "branch"],
)
def test_work_between_calls_counts_though_no_probe_shows_it(between, tmp_path):
    def sums(m, x):
        y = x.cumsum(1) + m.total
        m.total = between(y[:, -1:])
        return y

    model, x = Keeper(sums, total=0), X.abs() * 1e20
    assert not seqx.export(model, (X[:, :4],), tmp_path / "m.onnx").manifest.calls.any_multiple
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), in_calls(model, x, 4))


def test_calls_stream_where_one_long_call_cannot(tmp_path):
    def sums_backward(m, x):
        y = m.total + x.sum(1, keepdim=True) - x.flip(1).cumsum(1).flip(1) + x
        m.total = y[:, -1:]
        return y

    model = Keeper(sums_backward, total=0)
    assert "cannot stream one long call" in seqx.export(model, (X[:, :4],), tmp_path / "m.onnx").manifest.notes[0]
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), X, [1, 6]), in_calls(model, X, 4))


def test_a_counter_of_calls_is_not_taken_to_be_harmless(tmp_path):
    def forgets(m, x):
        m.calls += 1
        y = x.cumsum(1) + (m.total if m.calls % 20 else 0)
        m.total = y[:, -1:]
        return y

    with pytest.raises(seqx.ExportError, match=r"keeps `calls`.*not known to equal one long call"):
        seqx.export(Keeper(forgets, total=0, calls=0), (X[:, :1],), tmp_path / "m.onnx", max_length=50)


def test_attributes_that_share_memory_are_refused(tmp_path):
    def writes(m, x):
        m.whole.add_(x.mean())
        return x + m.part

    whole = torch.zeros(8)
    with pytest.raises(seqx.ExportError, match="share memory"):
        seqx.export(Keeper(writes, whole=whole, part=whole[:4]), (X,), tmp_path / "m.onnx")
    assert not whole.any()


def test_what_no_later_call_reads_is_no_state(tmp_path):
    def caches(m, x):
        m.ones = torch.ones(4).type_as(x) if m.ones is None else m.ones
        m.seen, m.calls = x, m.calls + 1
        return x.cumsum(1) * m.ones

    manifest = seqx.export(Keeper(caches, ones=None, calls=0), (X,), tmp_path / "m.onnx").manifest
    assert manifest.calls is None and manifest.max_length is None


class Detector(nn.Module):
    """It takes 16 samples a call, starts from empty tensors, and resets itself when the batch changes."""

    def __init__(self):
        super().__init__()
        self.cell, self.context, self.state, self.rows = nn.GRUCell(20, 3), torch.zeros(0), torch.zeros(0), 0

    def forward(self, x, gain: int):
        if x.shape[-1] != 16:
            raise ValueError("It takes 16 samples.")
        if self.rows != x.shape[0]:
            self.context, self.state = torch.zeros(x.shape[0], 4), torch.zeros(x.shape[0], 3)
        x = torch.cat([self.context, x * gain], 1)
        self.state = self.cell(x, self.state)
        self.context, self.rows = x[:, -4:], x.shape[0]
        return self.state.mean(1, keepdim=True)


def test_a_scripted_model_with_no_time_axis_takes_a_call_for_each_step(tmp_path):
    model, x = torch.jit.script(Detector()), noise(3, 6, 16)
    seqx.export(model, (x[:1, 0], 2), tmp_path / "m.onnx", time_axis=None)
    assert model.rows == 0 and model.state.shape == (0,)
    assert seqx.check(tmp_path / "m.onnx", model, example_inputs=(x[:, 0], 2), quick=True).passed
    want = torch.stack([model(frame, 2) for frame in x.unbind(1)], 1)
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), x, [1, 3]), want)


def test_the_file_starts_from_the_state_that_the_model_holds(tmp_path):
    model = Keeper(recurrent, gru=nn.GRU(4, 5, batch_first=True), state=None)
    with torch.no_grad():
        model(X[:1])
    manifest = seqx.export(model, (X[:1, :8],), tmp_path / "m.onnx").manifest
    assert any("reset the model" in note for note in manifest.notes)
    assert_close(seqx.Session(tmp_path / "m.onnx").run(X[:1]), in_calls(model, X[:1], 7))
    model.state = None
    assert "reset it first" in seqx.check(tmp_path / "m.onnx", model, quick=True).summary()


@pytest.mark.parametrize("first", [(), ((torch.zeros(1, 1, 5), torch.zeros(1, 1, 5)),)], ids=["none", "zeros"])
def test_a_carried_argument_is_a_state_and_no_input(first, tmp_path):
    model = nn.LSTM(4, 5, batch_first=True)
    manifest = seqx.export(model, (X[:1, :8], *first), tmp_path / "m.onnx", carry="hx").manifest
    assert [spec.name for spec in (*manifest.inputs, *manifest.outputs)] == ["input", "output.0"]
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), X, [1, 2, 9]), model(X)[0])
    assert seqx.check(tmp_path / "m.onnx", model, quick=True).passed


def test_a_cache_that_is_filled_in_place_is_carried(tmp_path):
    class Filling(nn.Module):
        def forward(self, x, cache=None):
            level = x.abs().mean(1, keepdim=True)
            if cache is not None:
                level = cache["level"] = level + 0.5 * cache.get("level", torch.ones_like(level))
            return x / level, level

    model, cache = Filling(), {}
    seqx.export(model, (X[:1, :6], cache), tmp_path / "m.onnx", carry="cache", outputs=["output.0"])
    assert not cache and seqx.check(tmp_path / "m.onnx", model, quick=True).passed
    want = torch.cat([model(part, cache)[0] for part in X.split(6, 1)], 1)
    assert_close(in_chunks(seqx.Session(tmp_path / "m.onnx"), X, [1, 7]), want)


def test_call_length_cuts_even_a_model_that_keeps_nothing(tmp_path):
    model = Keeper(lambda m, x: m.head(x.reshape(-1, 24)), head=nn.Linear(24, 2))
    seqx.export(model, (X,), tmp_path / "m.onnx", call_length=6)
    assert_close(seqx.Session(tmp_path / "m.onnx").run(X), in_calls(model, X, 6, torch.stack))


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ((X,), {"carry": "h"}, "no argument 'h'"),
        ((X,), {"carry": {"hx": "state"}}, "no output 'state'.*output.1"),
        ((X, np.arange(15, dtype=np.float32).reshape(1, 3, 5)), {"carry": "hx"}, "one number throughout"),
        ((X,), {"call_length": 0}, "at least 1"),
    ],
)
def test_bad_options_are_named(example, options, message, tmp_path):
    with pytest.raises(seqx.InputError, match=message):
        seqx.export(nn.GRU(4, 5, batch_first=True), example, tmp_path / "m.onnx", **options)
