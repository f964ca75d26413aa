"""Loops over the batch. Each function takes a module, and x of [batch, time, 5]."""

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise
from torch import nn
from torch.nn import functional as F

import seqx


def model_of(function):
    torch.manual_seed(0)
    parts = {"mix": nn.Linear(5, 5), "cell": nn.GRUCell(5, 5), "lstm": nn.LSTM(5, 5), "conv": nn.Conv1d(5, 5, 3)}
    return Lambda(function, **parts)


def gated(row):
    h, ys = torch.zeros(5), []
    for x_t in row:
        h = x_t.sigmoid() * h + x_t
        ys.append(h)
    return torch.stack(ys)


def filled_row_by_row(m, x):
    y = torch.zeros_like(x)
    for b in range(len(x)):
        h = torch.zeros(5)
        for t in range(x.shape[1]):
            h = torch.tanh(m.mix(h) + x[b, t])
            y[b, t] = h
    return y


def filled_step_by_step(m, x):
    y, h = torch.zeros_like(x), x.new_zeros(len(x), 5)
    for t in range(x.shape[1]):
        for b in range(len(x)):
            h[b] = 0.9 * h[b] + x[b, t]
            y[b, t] = h[b]
    return y


def with_time_first(m, x):
    x = x.transpose(0, 1)
    y, h = x.new_zeros(x.shape), x.new_zeros(x.shape[1], 5)
    for t in range(x.shape[0]):
        h = torch.stack([m.cell(now, own) for now, own in zip(x[t], h, strict=True)])
        for b in range(x.shape[1]):
            y[t, b] = h[b]
    return y.transpose(0, 1)


def in_stages(m, x):
    rows = [gated(x[b : b + 1][0]) for b in range(len(x))]
    rows = [m.conv(F.pad(row.T, (2, 0))).T for row in rows]
    return torch.cat([(row + old)[None] for row, old in zip(rows, x, strict=True)])


def changed_in_place(m, x):
    y = x.clone()
    for row in y:
        row.mul_(row.sigmoid())
    return y


def unzipped(m, x):
    ys, zs = zip(*[(gated(row), row.exp()) for row in x], strict=True)
    return torch.stack(ys) + torch.stack(zs)


def grown(m, x):
    y = None
    for row in x.split(1):
        y = row.exp() if y is None else torch.cat([y, row.exp()])
    return y


def changed_under_its_rows(m, x):
    y = x.clone()
    rows = [y[b] for b in range(len(y))]
    y.mul_(2)
    return torch.stack(rows)


STREAMING = {
    "changed under its rows": changed_under_its_rows,
    "grown": grown,
    "filled row by row": filled_row_by_row,
    "filled step by step": filled_step_by_step,
    "with time first": with_time_first,
    "in stages": in_stages,
    "changed in place": changed_in_place,
    "unzipped": unzipped,
    "a network": lambda m, x: torch.stack([m.lstm(row)[0] for row in x.unbind()]),
    "merged with an axis": lambda m, x: (
        torch.stack([r.cumsum(0) for r in x.mT.flatten(0, 1)]).view(-1, 5, x.shape[1]).mT
    ),
}


@pytest.mark.parametrize("name", STREAMING)
def test_any_batch_streams(name, tmp_path):
    model, x, path = model_of(STREAMING[name]), noise(5, 30, 5), tmp_path / "m.onnx"
    manifest = export_and_compare(model, x[:2], path)
    assert manifest.max_batch is manifest.max_length is None
    for batch in (1, 5):
        assert_close(seqx.Session(path).run(x[:batch]), model(x[:batch]))


@pytest.mark.parametrize("options", [{}, {"step": True, "batch": 3}, {"format": "torchscript"}])
def test_the_loop_over_time_within_is_fused(options, tmp_path):
    model = model_of(lambda m, x: torch.stack([gated(row) for row in x]))
    result = seqx.export(model, (noise(1, 9, 5),), tmp_path / "m", **options)
    assert result.manifest.fused == ("model: LinearRecurrence",) and result.manifest.streamable


def masked_mean(m, x):
    lengths, steps = (x[..., 0] > 0).sum(1) + 1, torch.arange(x.shape[1])[:, None]
    return torch.stack([(row * (steps < n)).sum(0) / n for row, n in zip(x, lengths, strict=True)])


def last_of_each(m, x):
    lengths = (x[..., 0] > 0).sum(1)
    return torch.stack([x[b, lengths[b] - 1] for b in range(len(x))])


def totalled(m, x):
    total = torch.ones_like(x[0])
    for row in x:
        total += gated(row)
    return x - total


WHOLE = {
    "totalled": totalled,
    "summed": lambda m, x: x - sum(row.exp() for row in x) / len(x),
    "masked mean": masked_mean,
    "last of each": last_of_each,
    "by its number": lambda m, x: torch.stack([row * b + x[b - 1] for b, row in enumerate(x)]),
    "backward": lambda m, x: torch.stack([x[b] for b in reversed(range(len(x)))]),
    "looked up in itself": lambda m, x: torch.stack([row[row.argmax(0)] for row in x]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_batch_in_one_pass(name, tmp_path):
    model, x, path = model_of(WHOLE[name]), noise(5, 30, 5), tmp_path / "m.onnx"
    seqx.export(model, (x[:2, :9],), path)
    for batch in (1, 5):
        assert_close(seqx.Session(path).run(x[:batch]), model(x[:batch]))


def counted_in_python(m, x):
    seen, ys = 0, []
    for row in x:
        seen += 1  # noqa: SIM113
        ys.append(row if seen < 50 else -row)
    return torch.stack(ys)


def doubled_in_a_tensor(m, x):
    scale = torch.ones(())
    for _ in x:
        scale *= 2
    return x / scale


def sums_the_last_three(m, x):
    one = two = three = 0
    for row in x:
        one, two, three = row, one + row, two + row
    return x + three


def measures_what_it_grows(m, x):
    y = x[:0]
    for row in x.split(1):
        y = torch.cat([y, row if len(y) < 50 else -row])
    return y


def reads_what_it_fills(m, x):
    y = torch.zeros_like(x)
    for b in range(len(x)):
        y[b] = x[b] + y.sum(0)
    return y


def fills_a_new_tensor_for_each(m, x):
    ys = []
    for b in range(len(x)):
        one = torch.zeros_like(x)
        one[b] = x[b]
        ys.append(one.sum(0))
    return torch.stack(ys)


def changes_under_a_row(m, x):
    ys = []
    for b in range(len(x)):
        own = x.clone()
        row = own[b]
        own.mul_(2)
        ys.append(row)
    return torch.stack(ys)


def changes_its_rows_later(m, x):
    y = x.clone()
    for row in [y[b] for b in range(len(y))]:
        row.clamp_(max=1000)
    return y


def treats_the_first_otherwise(m, x):
    ys = []
    for row in x:
        ys.append(gated(row) if ys else gated(-row))
    return torch.stack(ys)


TIED = [counted_in_python, doubled_in_a_tensor, sums_the_last_three, measures_what_it_grows]
TIED += [reads_what_it_fills, fills_a_new_tensor_for_each, changes_under_a_row]
TIED += [changes_its_rows_later, treats_the_first_otherwise, lambda m, x: torch.stack([row.exp() for row in x][::-1])]


@pytest.mark.parametrize("function", TIED)
def test_rows_that_depend_on_each_other_fix_the_batch(function, tmp_path):
    model, x, path = model_of(function), noise(3, 30, 5), tmp_path / "m.onnx"
    manifest = seqx.export(model, (x[:, :9],), path).manifest
    assert manifest.max_batch == 3 and "test_batch_loops.py:" in manifest.notes[0]
    assert_close(seqx.Session(path).run(x), model(x))
