"""Loops as people write them. Each function takes a module with a few parts, and x of [batch, time, 5]."""

import dataclasses

import numpy as np
import pytest
import torch
from einops import einsum, rearrange
from exporting import Lambda, assert_close, export_and_compare, noise, op_types
from torch import nn

import seqx

STREAMING, ONE_PASS = [], []


def streaming(function):
    STREAMING.append(function)


def one_pass(function):
    ONE_PASS.append(function)


def build(function):
    torch.manual_seed(0)
    return Lambda(
        function,
        mix=nn.Linear(5, 5),
        cell=nn.GRUCell(5, 5),
        memory=nn.LSTMCell(5, 5),
        h0=noise(5),
        gru=nn.GRU(5, 5, batch_first=True),
    )


@streaming
def stacked(m, x):
    h, ys = torch.zeros(x.size(0), 5), []
    for t in range(x.size(1)):
        h = torch.tanh(m.mix(h) + x[:, t])
        ys.append(h)
    return torch.stack(ys, dim=1)


@streaming
def concatenated_slices(m, x):
    h, ys = torch.zeros_like(x[:, :1]), []
    for t in range(x.shape[1]):
        h = 0.9 * h + x[:, t : t + 1]
        ys.append(h)
    return torch.cat(ys, 1)


@streaming
def tensor_that_grows(m, x):
    h, ys = torch.zeros_like(x[:, 0]), None
    for t in range(x.shape[1]):
        h = 0.9 * h + x[:, t]
        ys = h[:, None] if ys is None else torch.cat([ys, h[:, None]], 1)
    return ys


@streaming
def tensor_that_grows_from_a_start(m, x):
    h = torch.zeros_like(x[:, 0])
    ys = h.unsqueeze(1)
    for t in range(x.shape[1]):
        h = m.mix(torch.cat([h, x[:, t]], 1)[:, 2:7])
        ys = torch.cat([ys, h.unsqueeze(1)], 1)
    return ys[:, 1:]


@streaming
def gru_called_for_each_step(m, x):
    h, ys = None, []
    for t in range(x.shape[1]):
        y, h = m.gru(x[:, t : t + 1], h)
        ys.append(y)
    return torch.cat(ys, 1)


@streaming
def indexed_writes_in_place(m, x):
    h, y = x.new_zeros(len(x), 5), torch.empty_like(x)
    for t in range(x.shape[1]):
        h.mul_(0.8).add_(x[:, t].sin())
        y[:, t] = h
        y[:, t, :2] += 1
    return y


@streaming
def reads_its_own_output(m, x):
    y = torch.zeros_like(x)
    y[:, 0] = x[:, 0]
    for t in range(1, x.shape[1]):
        y[:, t] = 0.7 * y[:, t - 1] + x[:, t]
    return y


@streaming
def writes_one_ahead(m, x):
    h = torch.zeros(x.shape[0], x.shape[1] + 1, 5)
    for t in range(x.shape[1]):
        h[:, t + 1] = torch.tanh(h[:, t] + x[:, t])
    return h[:, 1:]


@streaming
def updates_the_input_in_place(m, x):
    y = x.clone()
    for t in range(1, x.shape[1]):
        y[:, t] += 0.5 * y[:, t - 1]
    return y


@streaming
def starts_from_the_first_input(m, x):
    h = x[:, 0]
    ys = [h]
    for t in range(1, x.shape[1]):
        h = torch.tanh(h) + x[:, t] - x[:, t - 1]
        ys.append(h)
    return torch.stack(ys, 1)


@streaming
def branches_on_the_first_step(m, x):
    ys = []
    for t in range(x.shape[1]):
        h = 2 * x[:, t] if t == 0 else 0.9 * ys[-1] + 0.1 * x[:, t]
        ys.append(h)
    return torch.stack(ys, 1)


@streaming
def starts_from_none(m, x):
    h, ys = None, []
    for x_t in x.unbind(1):
        h = x_t if h is None else x_t.sigmoid() * h + x_t
        ys.append(h)
    return torch.stack(ys, 1)


@streaming
def starts_from_a_number(m, x):
    h, ys = 0, []
    for x_t in x.unbind(dim=1):
        h = h * x_t.sigmoid() + x_t
        ys.append(h)
    return torch.stack(ys, 1)


@streaming
def learned_start_and_output_before_update(m, x):
    h, ys = m.h0.expand(x.shape[0], -1), []
    for t in range(x.shape[1]):
        ys.append(m.mix(h) * x[:, t])
        h = m.cell(x[:, t], h)
    return torch.stack(ys, 1)


@streaming
def start_that_broadcasts(m, x):
    h, ys = m.h0, []
    for t in range(x.shape[1]):
        h = 0.9 * h + x.select(1, t)
        ys.append(h)
    return torch.stack(ys, 1)


@streaming
def iterates_a_tensor(m, x):
    state, ys = (torch.zeros(len(x), 5), torch.ones(len(x), 5)), []
    for x_t in x.transpose(0, 1):
        state = m.memory(x_t, state)
        ys.append(state[0])
    return torch.stack(ys).transpose(0, 1)


@streaming
def enumerates_and_zips(m, x):
    h, y = torch.zeros_like(x[:, 0]), torch.zeros_like(x)
    for t, (a, b) in enumerate(zip(x.sigmoid().unbind(1), x.unbind(1), strict=True)):
        h = a * h + b
        y[:, t] = h / (t + 1)
    return y


@streaming
def time_last(m, x):
    x = rearrange(x, "b t d -> b d t")
    h, ys = torch.zeros_like(x[..., 0]), []
    for t in range(x.shape[-1]):
        h = torch.maximum(0.9 * h, x[..., t])
        ys.append(h)
    return rearrange(torch.stack(ys, -1), "b d t -> b t d")


@streaming
def matrix_state_by_einsum(m, x):
    s, ys = x.new_zeros(x.shape[0], 5, 5), []
    for x_t in x.split(1, dim=1):
        key, value = m.mix(x_t[:, 0]).softmax(-1), x_t[:, 0]
        error = value - torch.einsum("bkv,bk->bv", s, key)
        s = s + einsum(key, error, "b k, b v -> b k v")
        ys.append(torch.einsum("bk,bkv->bv", value, s))
    return torch.stack(ys, 1)


@streaming
def list_of_carries_and_inner_loop(m, x):
    states, ys = [torch.zeros_like(x[:, 0])] * 3, []
    for t in range(x.shape[1]):
        value = x[:, t]
        for layer in range(len(states)):
            value = states[layer] = m.cell(value, states[layer])
        ys.append(value)
    return torch.stack(ys, 1)


@streaming
def queue_of_old_inputs(m, x):
    queue, ys = [torch.zeros_like(x[:, 0])] * 5, []
    for t in range(x.shape[1]):
        ys.append(x[:, t] + queue[0])
        queue = [*queue[1:], x[:, t]]
    return torch.stack(ys, 1)


@streaming
def window_of_a_padded_input(m, x):
    padded = nn.functional.pad(x, (0, 0, 2, 0))
    return torch.stack([padded[:, t : t + 3].amax(1) for t in range(x.shape[1])], 1)


@streaming
def step_index_as_a_number(m, x):
    h, ys = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = torch.where(torch.tensor(t % 7 == 6), x[:, t], torch.tanh(h + x[:, t] / (1 + 0.1 * t)))
        ys.append(h)
    return torch.stack(ys, 1)


@streaming
def carry_without_a_batch(m, x):
    h, weight, ys = torch.zeros_like(x[:, 0]), torch.ones(()), []
    for t in range(x.shape[1]):
        h, weight = 0.9 * h + 0.1 * x[:, t], 0.9 * weight
        ys.append(h / (1 - weight))
    return torch.stack(ys, 1)


@streaming
def work_on_the_list_afterwards(m, x):
    h, hs = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = m.cell(x[:, t], h)
        hs.append(h)
    return torch.cat([m.mix(h).unsqueeze(1) for h in hs], 1)


@streaming
def counts_by_the_list(m, x):
    total, ys = torch.zeros_like(x[:, 0]), []
    for x_t in x.unbind(1):
        total = total + x_t
        ys.append(total / (len(ys) + 1))
    return torch.stack(ys, 1)


@streaming
def only_the_last_state(m, x):
    h = torch.zeros_like(x[:, 0])
    for t in range(x.shape[1]):
        h = m.cell(x[:, t], h)
        y = m.mix(h)
    return y


@one_pass
def backward(m, x):
    h, ys = torch.zeros_like(x[:, 0]), []
    for t in reversed(range(x.shape[1])):
        h = m.cell(x[:, t], h)
        ys.insert(0, h)
    return torch.stack(ys, 1)


@one_pass
def backward_from_the_last_but_one(m, x):
    y = x.clone()
    for t in range(x.shape[1] - 2, -1, -1):
        y[:, t] = x[:, t] + 0.9 * y[:, t + 1]
    return y


@one_pass
def backward_over_a_list_of_steps(m, x):
    h, y = 0, torch.zeros_like(x)
    for t in list(range(x.shape[1]))[::-1]:
        y[:, t] = h = 0.5 * h + x[:, t]
    return y


@streaming
def iterates_an_arange(m, x):
    y = torch.zeros_like(x)
    for t in torch.arange(x.shape[1]):
        y[:, t] = x[:, t] + (0.5 * y[:, t - 1] if t > 0 else 0)
    return y


@one_pass
def both_ways(m, x):
    f = b = torch.zeros_like(x[:, 0])
    forward, back = [], []
    for t in range(x.shape[1]):
        f, b = m.cell(x[:, t], f), 0.5 * b + x[:, -1 - t]
        forward.append(f)
        back.append(b)
    return torch.stack(forward, 1) + torch.stack(back[::-1], 1)


@one_pass
def branches_on_the_last_step(m, x):
    h, ys = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        h = torch.tanh(h + x[:, t + 1]) if t < x.shape[1] - 1 else -h
        ys.append(h + x[:, t])
    return torch.stack(ys, 1)


@one_pass
def wraps_around_at_the_first_step(m, x):
    return torch.stack([x[:, t] * x[:, t - 1] for t in range(x.shape[1])], 1)


@pytest.mark.parametrize("function", STREAMING)
def test_streams(function, tmp_path):
    export_and_compare(build(function), noise(3, 60, 5), tmp_path / "m.onnx")
    assert len(op_types(tmp_path / "m.onnx")) < 100


@pytest.mark.parametrize("function", ONE_PASS)
def test_exports_without_state(function, tmp_path):
    manifest = export_and_compare(build(function), noise(3, 60, 5), tmp_path / "m.onnx", streams=False)
    assert "test_loops.py:" in manifest.no_stream_reason


@pytest.mark.parametrize("function", STREAMING + ONE_PASS)
def test_torchscript(function, tmp_path):
    model, x = build(function), noise(3, 41, 5)
    seqx.export(model, (x[:, :9],), tmp_path / "m.pt", format="torchscript", stateless=True)
    assert_close(torch.jit.load(tmp_path / "m.pt")(x).numpy(), model(x))


@pytest.mark.parametrize("function", STREAMING)
def test_step_graph(function, tmp_path):
    export_and_compare(build(function), noise(2, 30, 5), tmp_path / "m.onnx", step=True, batch=2)
    assert not {"Scan", "Shape", "LinearRecurrence"} & set(op_types(tmp_path / "m.onnx"))


def test_linear_update_is_fused_however_it_starts(tmp_path):
    names = {"starts_from_none", "starts_from_a_number", "start_that_broadcasts", "reads_its_own_output"}
    for function in (function for function in STREAMING if function.__name__ in names):
        manifest = seqx.export(build(function), (noise(2, 9, 5),), tmp_path / "m.onnx").manifest
        assert manifest.fused == ("model: LinearRecurrence",) and not manifest.unfused


@dataclasses.dataclass
class Reading:
    signal: torch.Tensor
    gaps: torch.Tensor


class Nested(nn.Module):
    def forward(self, reading: Reading, state, gain=1.0):
        h, ys = state["h"], []
        for t in range(reading.signal.shape[1]):
            h = torch.exp(-reading.gaps[:, t, None].abs()) * h + gain * reading.signal[:, t]
            ys.append(h)
        return {"smooth": torch.stack(ys, 1), "state": {"h": h}}


def test_nested_arguments_and_a_state_passed_in(tmp_path):
    path, signal, gaps, h = tmp_path / "m.onnx", noise(3, 30, 5), noise(3, 30), noise(3, 5)
    manifest = seqx.export(Nested(), (Reading(signal[:, :5], gaps[:, :5]), {"h": h}, 2.0), path).manifest
    assert [spec.name for spec in manifest.inputs] == ["reading.signal", "reading.gaps", "state.h"]
    want = Nested()(Reading(signal, gaps), {"h": h}, 2.0)
    stream = seqx.Session(path).stream(batch=3)
    stream.feed(signal[:, :11].numpy(), gaps[:, :11].numpy(), h.numpy())
    smooth, last = stream.feed(signal[:, 11:].numpy(), gaps[:, 11:].numpy(), h.numpy())
    assert_close(smooth, want["smooth"][:, 11:])
    assert_close(last, want["state"]["h"])
    assert seqx.check(path, Nested(), quick=True).passed


def test_time_first_layout(tmp_path):
    model, x = Lambda(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(5, 6, 2)), noise(40, 3, 5)
    seqx.export(model, (x[:8],), tmp_path / "m.onnx", time_axis=0)
    stream = seqx.Session(tmp_path / "m.onnx").stream(batch=3)
    assert_close(np.concatenate([stream.feed(x[:7].numpy()), stream.feed(x[7:].numpy())]), model(x))


def test_each_row_starts_from_its_own_state(tmp_path):
    def forward(m, x):
        h, ys = m.starts[: len(x)], []
        for x_t in x.unbind(1):
            h = torch.tanh(h + x_t)
            ys.append(h)
        return torch.stack(ys, 1)

    export_and_compare(Lambda(forward, starts=noise(64, 5)), noise(50, 30, 5), tmp_path / "m.onnx")
