"""Lists that are made as `[None] * length` and filled by index."""

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, in_chunks, noise

import seqx
from seqx.parity.torchscript import open_session


def by_index(m, x):
    h, ys = x[:, 0] * 0, [None] * x.shape[1]
    for t in range(x.shape[1]):
        ys[t] = h = torch.tanh(h + x[:, t])
    return torch.stack(ys, 1)


def rewritten_in_its_step(m, x):
    ys = x.shape[1] * [None]
    for t, step in enumerate(x.unbind(1)):
        ys[t] = step if t == 0 else step + ys[t - 1]
        ys[t] = torch.tanh(ys[t])
    return torch.stack([2 * y for y in ys], 1)


def with_a_first_state(m, x):
    states = [None] * (x.shape[1] + 1)
    states[0] = torch.ones_like(x[:, 0])
    for t in range(x.shape[1]):
        states[t + 1] = torch.sin(states[t] + x[:, t])
    return torch.stack(states[1:], 1)


def read_by_a_second_loop(m, x):
    gates, ys, h = [None] * x.shape[1], [None] * x.shape[1], x[:, 0] * 0
    for t in range(x.shape[1]):
        gates[t] = x[:, t].sigmoid()
    for t in range(len(gates)):
        ys[t] = h = gates[t] * h + x[:, t]
    return torch.stack(ys, 1)


@pytest.mark.parametrize("forward", [by_index, rewritten_in_its_step, with_a_first_state, read_by_a_second_loop])
def test_a_list_that_is_filled_from_the_front_streams(forward, tmp_path):
    assert export_and_compare(Lambda(forward), noise(3, 50, 2), tmp_path / "m.onnx").max_length is None


@pytest.mark.parametrize("options", [{"step": True, "batch": 3}, {"format": "torchscript"}])
def test_in_other_forms(options, tmp_path):
    x, path = noise(3, 30, 2), tmp_path / "m"
    seqx.export(Lambda(with_a_first_state), (x[:, :9],), path, **options)
    assert_close(in_chunks(open_session(path), x, [1, 7]), with_a_first_state(None, x))


def backwards(m, x):
    h, ys = x[:, 0] * 0, [None] * x.shape[1]
    for t in reversed(range(x.shape[1])):
        ys[t] = h = torch.tanh(h + x[:, t])
    return torch.stack(ys, 1)


def counted_while_empty(m, x):
    return x * len([None] * x.shape[1])


def never_full(m, x):
    ys = [None] * (x.shape[1] + 2)
    for t in range(x.shape[1]):
        ys[t] = x[:, t].tanh()
    return x if ys[-1] is None else -x


def appended_to(m, x):
    ys = [None] * x.shape[1]
    for t in range(x.shape[1]):
        ys.append(x[:, t])
    return x * len(ys)


@pytest.mark.parametrize("forward", [backwards, counted_while_empty, never_full, appended_to])
def test_any_other_use_fixes_the_length(forward, tmp_path):
    x, path = noise(3, 9, 2), tmp_path / "m.onnx"
    manifest = seqx.export(Lambda(forward), (x[:2],), path).manifest
    assert manifest.fixed_length == 9
    assert "list of Nones from test_reserved_lists.py:" in manifest.notes[0]
    assert_close(seqx.Session(path).run(x), forward(None, x))
