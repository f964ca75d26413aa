"""Other ways to index by the step, to keep states, and to use a list of steps. x is [batch, time, 5]."""

import math

import pytest
import torch
from exporting import Lambda, export_and_compare, noise
from torch import nn


def model_of(function):
    torch.manual_seed(0)
    cells = nn.ModuleList(nn.GRUCell(5, 5) for _ in range(3))
    return Lambda(function, cells=cells, lstm=nn.LSTM(5, 5, batch_first=True))


def decayed(x, read=lambda x, t: x[:, t]):
    h, ys = 0, []
    for t in range(x.shape[1]):
        h = 0.5 * h + read(x, t)
        ys.append(h)
    return ys


READS = {
    "a list": lambda x, t: x[:, [t]][:, 0],
    "a list after an ellipsis": lambda x, t: x[..., [t], :].sum(1),
    "scaled by math": lambda x, t: x[:, t] * math.cos(t),
    "a tensor": lambda x, t: x[:, torch.tensor([t])][:, 0],
    "index_select": lambda x, t: x.index_select(1, torch.tensor(t))[:, 0],
    "a sum so far": lambda x, t: torch.sum(x[:, : t + 1], dim=1),
    "a mean so far": lambda x, t: x[:, : t + 1, :].mean(1, keepdim=True)[:, 0],
}
WRAPPING_READS = {
    "two steps": lambda x, t: x[:, [t - 1, t]].diff(dim=1)[:, 0],
    "from the end": lambda x, t: x[:, torch.tensor([x.shape[1] - 1 - t])][:, 0],
    "two lists": lambda x, t: x[:, [t, t - 1], [0, 1]].diff(dim=1),
    "not a step": lambda x, t: x[:, torch.tensor([t]) // 2][:, 0],
}


@pytest.mark.parametrize("name", READS | WRAPPING_READS)
def test_reads_by_the_step(name, tmp_path):
    model = model_of(lambda m, x: torch.stack(decayed(x, (READS | WRAPPING_READS)[name]), 1))
    manifest = export_and_compare(model, noise(2, 40, 5), tmp_path / "m.onnx", streams=name in READS)
    assert manifest.max_length is None


def listed_steps(m, x):
    state, y = None, torch.zeros_like(x)
    for t in range(x.shape[1]):
        y[:, [t]], state = m.lstm(x[:, [t]], state)
    return y


def states_from_nothing(m, x):
    states, ys = [], []
    for h in x.unbind(1):
        for layer, cell in enumerate(m.cells):
            if len(states) <= layer:
                states.append(None)
            h = states[layer] = cell(h, states[layer])
        ys.append(h)
    return torch.stack(ys, 1)


def states_in_a_dict(m, x):
    states, ys = {}, []
    for h in x.unbind(1):
        for cell in m.cells:
            h = states[cell] = cell(h, states.get(cell))
        ys.append(h)
    return torch.stack(ys, 1)


def second_loop(m, x):
    g, zs = 0, []
    for y in decayed(x):
        g = torch.tanh(g + y)
        zs.append(g)
    return torch.stack(zs, 1)


def starred(m, x):
    ys = ()
    for x_t in x.unbind(1):
        ys = (*ys, x_t.exp())
    return torch.stack(ys, 1)


def with_while(m, x):
    t, h, ys = 0, 0, []
    while t < x.shape[1]:
        h = 0.5 * h + x[:, t]
        ys.append(h)
        t += 1
    return torch.stack(ys, 1)


def with_two_whiles(m, x):
    y, b = x.clone(), 0
    while len(x) > b:
        t = 0
        while t <= x.shape[1] - 2:
            t = t + 1
            y[b, t] += 0.5 * y[b, t - 1]
        b += 1
    return y


FORMS = {
    "while": with_while,
    "two whiles": with_two_whiles,
    "listed steps": listed_steps,
    "states from nothing": states_from_nothing,
    "states in a dict": states_in_a_dict,
    "second loop": second_loop,
    "starred": starred,
    "summed": lambda m, x: sum(decayed(x)),
    "indexed": lambda m, x: torch.stack(decayed(x, lambda _, t, ys=decayed(x): ys[t]), 1),  # noqa: B008
    "enumerated": lambda m, x: torch.stack([y / (t + 1) + x[:, t] for t, y in enumerate(decayed(x))], 1),
}


@pytest.mark.parametrize("name", FORMS)
def test_streams_with_no_limit(name, tmp_path):
    assert export_and_compare(model_of(FORMS[name]), noise(2, 40, 5), tmp_path / "m.onnx").max_length is None


def counts_down(m, x):
    t, h = x.shape[1] - 1, 0
    while t >= 0:
        h, t = torch.tanh(h + x[:, t]), t - 1
    return h * t


def test_a_while_loop_may_count_down(tmp_path):
    assert export_and_compare(model_of(counts_down), noise(2, 40, 5), tmp_path / "m.onnx", False).max_length is None


def test_a_while_loop_that_doubles_is_unrolled(tmp_path):
    def scan(m, x):
        reach = 1
        while reach < x.shape[1]:
            x, reach = x + nn.functional.pad(x, (0, 0, reach, 0))[:, :-reach], 2 * reach
        return x

    manifest = export_and_compare(model_of(scan), noise(2, 16, 5), tmp_path / "m.onnx", False, stateless=True)
    assert (manifest.min_length, manifest.max_length) == (9, 16)


def starred_and_cut(m, x):
    ys = ()
    for x_t in x.unbind(1):
        ys = (*ys, x_t.exp())
        ys = ys[-5000:]
    return torch.stack(ys, 1)


def filled_in_pairs(m, x):
    ys = []
    for x_t in x.unbind(1):
        ys += [x_t, -x_t]
    return x.exp() if len(ys[:10000]) == 2 * x.shape[1] else -x


@pytest.mark.parametrize("function", [starred_and_cut, filled_in_pairs])
def test_a_late_cut_is_still_a_limit(function, tmp_path):
    assert export_and_compare(model_of(function), noise(2, 40, 5), tmp_path / "m.onnx").max_length <= 5000
