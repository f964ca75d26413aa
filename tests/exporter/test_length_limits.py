"""Lengths that must leave some remainder, and limits that are no narrower than they need be."""

import math

import pytest
import torch
from exporting import Lambda, assert_close, noise
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.parity.torchscript import open_session


def by_blocks(x):
    return x.reshape(x.shape[0], x.shape[1] // 8, 8, -1).softmax(2).flatten(1, 2)


def u_net(m, x):
    skips = [x.mT]
    for _ in range(3):
        skips.append(m.down(skips[-1]))
    y = skips.pop()
    while skips:
        y = y[..., None].expand(-1, -1, -1, 2).flatten(2) + skips.pop()
    return y.mT


def padded(amount):
    def forward(m, x):
        length = x.shape[1]
        if length % 8:
            x = F.pad(x, (0, 0, 0, amount(length)))
        return (x + by_blocks(x))[:, :length]

    return forward


def table_or_not(m, x):
    length = x.shape[1]
    keep = torch.ones(length, length, dtype=torch.bool).tril() if length < 24 else m.table
    return (x @ x.mT * keep) @ x


def looping(m, x):
    h, outputs = x[:, 0], []
    for t in range(x.shape[1]):
        outputs.append(h := torch.tanh(h + x[:, t]))
    return torch.stack(outputs, 1) if x.shape[1] > 20 else torch.stack(outputs, dim=1)


def every(length):
    return True


# The example's length, and the lengths that the file must take.
CASES = {
    "blocks": (lambda m, x: by_blocks(x), 16, lambda n: n % 8 == 0),
    "blocks and a residual": (lambda m, x: x + by_blocks(x), 16, lambda n: n % 8 == 0),
    "a U-Net": (u_net, 16, lambda n: n % 8 == 0),
    "pairs after the first": (lambda m, x: x[:, 1::2] + x[:, 2::2], 9, lambda n: n % 2),
    "another sign": (lambda m, x: x.exp() if x.shape[1] % 3 else -x, 4, lambda n: n % 3),
    "padding, seen": (padded(lambda n: 8 - n % 8), 17, every),
    "padding, unseen": (padded(lambda n: 8 - n % 8), 16, every),
    "padding to a ceiling": (padded(lambda n: math.ceil(n / 8) * 8 - n), 16, every),
    "padding to the next block": (padded(lambda n: (n // 8 + 1) * 8 - n), 19, every),
    "a table": (table_or_not, 9, lambda n: n <= 24),
    "a harmless branch": (looping, 9, every),
    "a harmless branch below": (looping, 30, every),
    "a far clamp": (lambda m, x: x.exp() if x.shape[1] < 20 else x.exp().clamp(max=1e30), 9, lambda n: n < 20),
    "another table": (
        lambda m, x: table_or_not(m, x) if x.shape[1] < 24 else (x @ x.mT * m.table.mT) @ x,
        9,
        lambda n: n < 24,
    ),
}


def check_lengths(name, folder, **options):
    function, example, takes = CASES[name]
    model = Lambda(function, down=nn.Conv1d(3, 3, 3, 2, 1))
    model.register_buffer("table", torch.ones(24, 24, dtype=torch.bool).tril())
    manifest = seqx.export(model, (noise(1, example, 3),), folder / "m", **options).manifest
    session = open_session(folder / "m")
    assert bool(manifest.notes) == (takes is not every)
    assert all("test_length_limits.py:" in note for note in manifest.notes)
    for length in (*range(2, 27), 64, 131):
        x = noise(2, length, 3)
        if takes(length):
            assert_close(session.run(x), model(x))
            continue
        with pytest.raises(seqx.InputError, match=f"not {length}|make {length}"):
            session.run(x)
        if not manifest.streamable:
            with pytest.raises(Exception, match=r"_(length|period): this model"):
                session.engine.run([x.numpy()], [])
    return manifest


@pytest.mark.parametrize("name", CASES)
def test_the_file_takes_exactly_the_lengths_that_it_can(name, tmp_path):
    check_lengths(name, tmp_path)


@pytest.mark.parametrize("name", ["a U-Net", "padding, unseen"])
def test_torchscript_does_too(name, tmp_path):
    check_lengths(name, tmp_path, format="torchscript")


@pytest.mark.parametrize("codes", [4, 40])
def test_distances_to_a_codebook_set_no_limit(codes, tmp_path):
    model, x = Lambda(lambda m, x: torch.cdist(x, m.codebook), codebook=noise(codes, 3)), noise(2, 60, 3)
    manifest = seqx.export(model, (x[:, :9],), tmp_path / "m.onnx").manifest
    assert (manifest.min_length, manifest.max_length, manifest.streamable) == (1, None, True)
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))


def test_a_strided_convolution_keeps_its_size_when_it_is_fused(tmp_path):
    def residual(m, x):
        frames = m.down(x.mT)
        return frames + m.mix(frames.relu()) + F.avg_pool1d(x.mT, 4)[:, :1]

    model, x = Lambda(residual, down=nn.Conv1d(16, 32, 4, 4), mix=nn.Conv1d(32, 32, 1)), noise(2, 61, 16)
    seqx.export(model, (x[:, :16],), tmp_path / "m.onnx", stateless=True)
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x), model(x))
