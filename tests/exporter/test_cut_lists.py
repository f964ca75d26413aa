"""What a model does with a list of its steps, which in capture holds only a few of them."""

import builtins
import collections
import itertools

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise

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


def prepended(x):
    ys = []
    for x_t in x.unbind(1):
        ys.insert(0, x_t.exp())
    return ys[::-1]


def added(x):
    ys = ()
    for x_t in x.unbind(1):
        ys = ys + (x_t.exp(),)  # noqa: RUF005
    return ys


def spread(x):
    ys = []
    for x_t in x.unbind(1):
        ys = [*ys, x_t.exp()]
    return ys


def tupled(x):
    return tuple(x_t.exp() for x_t in x.unbind(1))


def queued(x):
    ys = collections.deque()
    for x_t in x.unbind(1):
        ys.append(x_t.exp())
    return list(ys)


def deleted(m, ys):
    del ys[: -m.horizon]
    return ys


def extended(ys):
    out, alias = [], []
    out.extend(ys)
    more = alias
    more += out
    return alias


def last_or_else(ys, back):
    try:
        return [ys[-back]]
    except IndexError:
        return [ys[-1]]


FILLS = [appended, comprehended, generated, unzipped, prepended, added, spread, tupled, queued]
CUTS = {
    "last": lambda m, ys: ys[-m.horizon :],
    "first": lambda m, ys: ys[: m.horizon],
    "first of the last": lambda m, ys: ys[-m.horizon :][0],
    "last of the first": lambda m, ys: ys[: m.horizon][-1],
    "every so often": lambda m, ys: ys[:: m.horizon][-1],
    "after a copy": lambda m, ys: [torch.zeros_like(ys[-1]), *ys][-m.horizon - 1 :],
    "after a sum": lambda m, ys: ([torch.zeros_like(ys[-1])] + ys.copy())[-m.horizon - 1 :],  # noqa: RUF005
    "after extending": lambda m, ys: extended(ys)[-m.horizon :],
    "after reversing": lambda m, ys: list(reversed(ys))[: m.horizon],
    "then mapped": lambda m, ys: [m.head(y) for y in ys[-m.horizon :]],
    "after mapping": lambda m, ys: list(map(m.head, ys))[-m.horizon :],
    "after mapping with new tensors": lambda m, ys: [y + torch.ones(5) for y in ys][-m.horizon :],
    "in place": deleted,
    "by its copy's length": lambda m, ys: ys if len(list(ys)) <= m.horizon else [-y for y in ys],
    "by catching an error": lambda m, ys: last_or_else(ys, m.horizon + 1),
}
UNSEEN_CUTS = {
    "islice": lambda m, ys: list(itertools.islice(ys, m.horizon)),
    "queue": lambda m, ys: list(collections.deque(ys, maxlen=m.horizon)),
    "starred": lambda m, ys: (*ys,)[-m.horizon :][0],
    "passed on": lambda m, ys: (lambda *items: items[-m.horizon :])(*ys),
    "numbered": lambda m, ys: [y for place, y in enumerate(ys) if place < m.horizon],
    "counted in C": lambda m, ys: ys if builtins.len(ys) <= m.horizon else [-y for y in ys],
}
WHOLE = {
    "reversed": lambda m, ys: ys[::-1],
    "shifted": lambda m, ys: [torch.zeros_like(ys[-1]), *ys[1:]],
    "mapped": lambda m, ys: [m.head(y) for y in ys],
    "mapped with new tensors": lambda m, ys: [y + torch.ones(5) for y in ys],
    "zipped": lambda m, ys: [a * b for a, b in zip(ys, [y.sin() for y in ys], strict=True)],
    "extended": lambda m, ys: extended(ys),
    "as a tuple": lambda m, ys: tuple(ys) if ys and ys != [] else (),
    "if it is a list": lambda m, ys: ys if type(ys) is list and issubclass(type(ys), list) else [-y for y in ys],
    "scaled by the count": lambda m, ys: [y / len(ys) for y in ys],
    "the end of a cut": lambda m, ys: ys[-m.horizon :][-1],
}


def joined(picked):
    return picked if torch.is_tensor(picked) else torch.stack(picked, 1)


def model_of(fill, pick, horizon=40):
    torch.manual_seed(0)
    return Lambda(lambda m, x: joined(pick(m, fill(x))), horizon=horizon, head=torch.nn.Linear(5, 3))


@pytest.mark.parametrize(("fill", "cut"), [*((appended, cut) for cut in CUTS), *((fill, "last") for fill in FILLS[1:])])
def test_a_cut_limits_the_length_to_its_count(fill, cut, tmp_path):
    model, x = model_of(fill, CUTS[cut]), noise(2, 40, 5)
    manifest = seqx.export(model, (x[:, :9],), tmp_path / "m.onnx", stateless=True).manifest
    assert manifest.max_length == 40
    assert "test_cut_lists.py:" in manifest.notes[0]
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))


def test_a_cut_of_any_count_is_seen(tmp_path):
    model = model_of(appended, CUTS["last"], horizon=10**9)
    assert seqx.export(model, (noise(2, 9, 5),), tmp_path / "m.onnx").manifest.max_length == 10**9


@pytest.mark.parametrize("cut", UNSEEN_CUTS)
def test_a_cut_that_python_hides_is_refused(cut, tmp_path):
    with pytest.raises(seqx.ExportError, match=r"test_cut_lists\.py:\d+"):
        seqx.export(model_of(appended, UNSEEN_CUTS[cut]), (noise(2, 9, 5),), tmp_path / "m.onnx", max_length=60)


@pytest.mark.parametrize(
    ("fill", "use"), [*((appended, use) for use in WHOLE), *((fill, "mapped") for fill in FILLS[1:])]
)
def test_a_whole_list_exports_with_no_limit(fill, use, tmp_path):
    streams = use not in ("reversed", "scaled by the count")
    manifest = export_and_compare(model_of(fill, WHOLE[use]), noise(2, 50, 5), tmp_path / "m.onnx", streams)
    assert manifest.max_length is None


@pytest.mark.parametrize("kept", [5, 700])
def test_a_history_that_is_trimmed_in_the_loop_sets_no_limit(kept, tmp_path):
    def forward(m, x):
        history, ys = [x[:, 0]], []
        for x_t in x.unbind(1):
            history.append(0.5 * history[-1] + x_t)
            del history[:-kept]
            ys.append(history[-1])
        return torch.stack(ys, 1)

    assert export_and_compare(Lambda(forward), noise(2, 50, 5), tmp_path / "m.onnx").max_length is None


def test_a_list_that_is_trimmed_in_the_loop_and_joined_limits_the_length(tmp_path):
    def forward(m, x):
        ys = []
        for x_t in x.unbind(1):
            ys = (ys + [x_t.exp()])[-700:]  # noqa: RUF005
        return torch.stack(ys, 1)

    assert export_and_compare(Lambda(forward), noise(2, 50, 5), tmp_path / "m.onnx").max_length == 700


def test_a_stacked_list_may_be_repeated(tmp_path):
    model = Lambda(lambda m, x: torch.cat([torch.stack(appended(x), 1).exp()] * 40, -1))
    export_and_compare(model, noise(2, 40, 5), tmp_path / "m.onnx")


@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_a_cut_shorter_than_the_example_is_the_least_length(count, tmp_path):
    manifest = export_and_compare(model_of(appended, CUTS["last"], count), noise(2, 50, 5), tmp_path / "m.onnx", False)
    assert (manifest.min_length, manifest.max_length) == (count, None)


def test_a_list_that_outlives_the_export_is_a_plain_one_again(tmp_path):
    kept = []
    seqx.export(model_of(appended, lambda m, ys: kept.append(ys) or ys), (noise(2, 9, 5),), tmp_path / "m.onnx")
    assert {type(ys) for ys in kept} == {list}
