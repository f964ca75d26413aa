"""Packed sequences, which a file holds as the padded tensor and its lengths."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from exporting import Lambda, assert_close, noise
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import seqx
from seqx.parity.torchscript import open_session

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Encoder(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.mix, self.function = network, nn.Linear(4, 4), function

    def forward(self, x, lengths):
        return self.function(self, x, lengths)


def exported(function, path, network=None, **options):
    torch.manual_seed(0)
    model = Encoder(network or nn.GRU(4, 3), function).eval()
    seqx.export(model, (noise(3, 9, 4), torch.tensor([9, 5, 2])), path, **options)
    return model, open_session(path)


def compare(model, session, lengths, steps=None):
    """The padding is NaN, which must reach nothing."""
    x, lengths = noise(len(lengths), steps or max(lengths), 4), torch.tensor(lengths)
    x[torch.arange(x.shape[1]) >= lengths[:, None]] = math.nan
    got = tree_leaves(session.run(x.numpy(), lengths.numpy()))
    for mine, want in zip(got, tree_leaves(model(x, lengths)), strict=True):
        assert_close(mine, want)


def packed(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


CASES = [*itertools.product(["LSTM", "GRU"], [False, True]), ("RNN", True), ("projected", True)]


@pytest.mark.parametrize(("kind", "two_way"), CASES)
def test_each_row_gives_what_it_does_alone(kind, two_way, tmp_path):
    dice = random.Random(f"{kind} {two_way}")
    layers, is_sorted, has_start = dice.randint(1, 2), dice.random() < 0.4, dice.random() < 0.5
    options = {"bidirectional": two_way, "bias": dice.random() < 0.7, "batch_first": dice.random() < 0.5}
    options |= {"proj_size": 2} if kind == "projected" else {}
    network = getattr(nn, kind, nn.LSTM)(4, 3, layers, **options)

    def forward(m, x, lengths):
        start = x[None, :, 0].expand(layers * (1 + two_way), -1, -1).tanh()
        start = (start[..., : network.proj_size or 3], start[..., 1:]) if network.mode == "LSTM" else start[..., 1:]
        rows = pack_padded_sequence(x.transpose(0, 1), lengths.cpu(), enforce_sorted=is_sorted)
        rows, last = m.network(rows, start if has_start else None)
        return pad_packed_sequence(rows, batch_first=True, padding_value=-2.0), last

    model, session = exported(forward, tmp_path / "m", network, format="torchscript" if kind == "RNN" else "onnx")
    for lengths in ([1], [40, 1, 40, 17], [3, 12]):
        compare(model, session, sorted(lengths, reverse=True) if is_sorted else lengths)


def test_the_longest_row_sets_the_length(tmp_path):
    def forward(m, x, lengths):
        y, again = pad_packed_sequence(m.network(packed(x, lengths))[0], True)
        z, last = m.network(packed(m.mix(y), again))
        is_kept = torch.arange(lengths.max().item()) < lengths[:, None]
        return (pad_packed_sequence(z, True)[0] + y + 1) * is_kept.unsqueeze(2), last

    model, session = exported(forward, tmp_path / "m", nn.LSTM(4, 2, bidirectional=True))
    compare(model, session, [2, 6], steps=11)
    for lengths in ([0, 7], [8, 7]):
        with pytest.raises(seqx.SeqxError, match=r"test_packed_sequences.py:\d+ needs lengths from 1"):
            session.run(noise(2, 7, 4).numpy(), np.array(lengths))


def test_a_model_that_needs_a_whole_row_gives_a_file_that_needs_one(tmp_path):
    def forward(m, x, lengths):
        return pad_packed_sequence(m.network(packed(x, lengths))[0], True)[0] + x[..., :3].nan_to_num()

    model, session = exported(forward, tmp_path / "m")
    compare(model, session, [2, 7])
    with pytest.raises(seqx.SeqxError, match=r"test_packed_sequences.py:\d+ needs"):
        session.run(noise(2, 7, 4).numpy(), np.array([2, 6]))


def test_rows_may_all_be_padded_where_that_length_is_not_used(tmp_path):
    def forward(m, x, lengths):
        rows, last = m.network(packed(x, lengths))
        whole, longer = (pad_packed_sequence(rows, True, 0.5, x.shape[1] + more)[0] for more in (0, 2))
        return whole, longer, last, pad_packed_sequence(rows)[1]

    compare(*exported(forward, tmp_path / "m"), [4, 2, 6], steps=11)


def test_lengths_can_come_from_the_values(tmp_path):
    def forward(m, ids):
        return m.network(packed(m.table(ids), (ids != 0).sum(1).clamp(min=1)))[1][1]

    model = Lambda(forward, table=nn.Embedding(20, 4), network=nn.LSTM(4, 3, bidirectional=True))
    seqx.export(model, (torch.tensor([[5, 6, 7, 8, 0], [9, 3, 0, 0, 0]]),), tmp_path / "m")
    ids = torch.tensor([[4, 0, 0, 0], [1, 2, 3, 0], [7, 7, 0, 0]])
    assert_close(seqx.Session(tmp_path / "m").run(ids.numpy()), model(ids))


def test_lengths_can_pass_through_a_list_or_an_array(tmp_path):
    def forward(m, x, lengths):
        forms = lengths.tolist(), lengths.cpu().numpy(), lengths.data.numpy().tolist()
        return [m.network(packed(x, form))[1] for form in forms]

    model, session = exported(forward, tmp_path / "m")
    assert session.manifest.max_length is None
    compare(model, session, [4, 2, 6, 1])


def test_layers_can_be_applied_to_the_packed_steps(tmp_path):
    def forward(m, x, lengths):
        rows = packed(x, lengths).to("cpu")
        data = F.dropout(F.layer_norm(m.mix(rows.data), [4]).relu() * 2 + rows.data, 0.5, m.training)
        rows = m.network(PackedSequence(data, *rows[1:]))[0]
        return pad_packed_sequence(rows._replace(data=rows.data.softmax(-1)[:, 1:]))[0]

    compare(*exported(forward, tmp_path / "m"), [4, 2, 6])


def test_a_list_of_sequences_can_be_packed(tmp_path):
    model = Lambda(lambda m, x: m.network(pack_sequence([x.mean(0), x[0, :1]]))[1], network=nn.GRU(4, 3))
    seqx.export(model, (noise(2, 9, 4),), tmp_path / "m")
    assert_close(seqx.Session(tmp_path / "m").run(noise(3, 21, 4).numpy()), model(noise(3, 21, 4)))


REFUSED = {
    "a mean of the steps": (lambda m, x, n: packed(x, n).data.mean(0), "combines the steps"),
    "a sum in place": (lambda m, x, n: (packed(x, n).data.cumsum_(0), x)[1], "combines the steps"),
    "their number": (lambda m, x, n: x / packed(x, n).data.shape[0], "how a packed sequence is laid out"),
    "the batch sizes": (lambda m, x, n: x * packed(x, n).batch_sizes[0], "how a packed sequence is laid out"),
    "the indices": (lambda m, x, n: x[packed(x, n).sorted_indices], "how a packed sequence is laid out"),
    "listed lengths": (lambda m, x, n: m.network(packed(x, n))[1] * sum(n.tolist()), "needs a tensor's value"),
    "no indices": (lambda m, x, n: m.network(PackedSequence(*packed(x, n)[:2]))[1], "rebuilt without"),
    "a packed output": (lambda m, x, n: m.network(packed(x, n)), "returns a packed sequence"),
}


@pytest.mark.parametrize(("function", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_use_that_could_see_the_padding_is_refused(function, cause, tmp_path):
    forward = nn.GRU.forward
    with pytest.raises(seqx.ExportError, match=cause):
        exported(function, tmp_path / "m")
    assert nn.GRU.forward is forward and nn.utils.rnn.pack_padded_sequence is pack_padded_sequence
