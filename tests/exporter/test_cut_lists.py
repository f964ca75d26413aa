"""A list of outputs that is cut to a count longer than any probe, and lists that only look so."""

import collections
import itertools
import time

import pytest
import torch
from exporting import Lambda, export_and_compare, noise

import seqx


def appended(x):
    h, ys = 0, []
    for t in range(x.shape[1]):
        h = 0.5 * h + x[:, t]
        ys.append(h)
    return ys


def comprehended(x):
    return [x_t.exp() for x_t in x.unbind(1)]


def generated(x):
    return list(x_t.exp() for x_t in x.unbind(1))  # noqa: C400


def unzipped(x):
    return list(zip(*[(x_t.exp(), x_t.sin()) for x_t in x.unbind(1)], strict=True))[1]


def deleted(m, ys):
    del ys[: -24 * m.days]
    return ys


CUTS = {
    "last": lambda m, ys: ys[-24 * m.days :],
    "first": lambda m, ys: ys[: m.days + m.days**2 // 10],
    "long": lambda m, ys: ys[-50_000:],
    "after a copy": lambda m, ys: [ys[0], *ys][-24 * m.days :],
    "then mapped": lambda m, ys: [m.head(y) for y in ys[-24 * m.days :]],
    "after mapping": lambda m, ys: [m.head(y).relu() for y in ys][-24 * m.days :],
    "islice": lambda m, ys: list(itertools.islice(ys, 24 * m.days)),
    "queue": lambda m, ys: list(collections.deque(ys, maxlen=24 * m.days)),
    "in place": deleted,
}
WHOLE = {
    "reversed": lambda m, ys: ys[::-1],
    "shifted": lambda m, ys: [torch.zeros_like(ys[-1]), *ys[1:]],
    "mapped": lambda m, ys: [m.head(y) for y in ys],
    "mapped with new tensors": lambda m, ys: [y + torch.ones(5) for y in ys],
    "if it is a list": lambda m, ys: ys if type(ys) is list and issubclass(type(ys), list) else [-y for y in ys],
    "scaled by the count": lambda m, ys: [y / len(ys) for y in ys],
}


def model_of(fill, pick):
    torch.manual_seed(0)
    return Lambda(lambda m, x: torch.stack(pick(m, fill(x)), 1), days=365, head=torch.nn.Linear(5, 3))


@pytest.mark.parametrize(
    ("fill", "cut"),
    [*((appended, cut) for cut in CUTS), *((fill, "last") for fill in (comprehended, generated, unzipped))],
)
def test_a_cut_is_refused_by_its_line(fill, cut, tmp_path):
    with pytest.raises(seqx.ExportError, match=r"test_cut_lists\.py:\d+.* joins only some steps"):
        seqx.export(model_of(fill, CUTS[cut]), (noise(2, 9, 5),), tmp_path / "m.onnx")


@pytest.mark.parametrize("use", WHOLE)
def test_a_whole_list_exports(use, tmp_path):
    streams = use not in ("reversed", "scaled by the count")
    export_and_compare(model_of(appended, WHOLE[use]), noise(2, 40, 5), tmp_path / "m.onnx", streams)


def test_a_stacked_list_may_be_repeated(tmp_path):
    model = Lambda(lambda m, x: torch.cat([torch.stack(appended(x), 1).exp()] * 40, -1))
    export_and_compare(model, noise(2, 40, 5), tmp_path / "m.onnx")


@pytest.mark.parametrize("count", [2, 3, 4, 30, 33, 34, 35])
def test_a_short_cut_never_exports(count, tmp_path):
    with pytest.raises(seqx.SeqxError):
        seqx.export(model_of(appended, lambda m, ys: ys[-count:]), (noise(2, 9, 5),), tmp_path / "m.onnx")


def test_a_list_that_the_model_keeps_is_not_left_long(tmp_path):
    kept = []
    model = model_of(appended, lambda m, ys: kept.append(ys) or ys)
    seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx")
    assert max(map(len, kept)) < 1000


@pytest.mark.parametrize("pause", [0, 0.2])
def test_the_check_goes_past_a_slice_of_a_tuple_even_after_a_pause(pause, tmp_path):
    def forecast(m, x):
        until = time.process_time() + pause * (type(x) is torch.Tensor and x.shape[1] == 67)
        while time.process_time() < until:
            pass
        return torch.stack(tuple(x_t.exp() for x_t in x.unbind(1))[-m.horizon :], 1)

    with pytest.raises(seqx.CheckError, match="its shape"):
        seqx.export(Lambda(forecast, horizon=500), (noise(2, 9, 5),), tmp_path / "m.onnx")


def test_the_length_has_the_type_of_a_number(tmp_path):
    model = Lambda(lambda m, x: -x if type(x.shape[1]) is int and x.shape[1] > 9000 else x.exp())
    assert seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx").manifest.max_length == 9000
