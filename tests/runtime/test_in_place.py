"""Steps that overwrite their state give the same results as those that do not, whatever fails on the way."""

import random

import numpy as np
import onnx
import pytest
import torch
from exporting import Lambda, noise

import seqx
from seqx.models import Mamba
from seqx.ops import SIGNATURES
from seqx.runtime import engine, in_place


def hybrid(self, x):
    x = self.mamba(x) + torch.nn.functional.pad(x, (0, 0, 1, 0))[:, :-1]
    distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    scores = (x @ x.mT).masked_fill((distance < 0) | (distance > 5), -torch.inf)
    return self.mamba(scores.softmax(-1) @ x)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    path = tmp_path_factory.mktemp("in_place") / "m.onnx"
    seqx.export(Lambda(hybrid, mamba=Mamba(4, 2)), (noise(2, 9, 4),), path)
    return seqx.Session(path, threads=1)


def test_the_table_of_kernels_follows_their_signatures():
    for name, count in in_place.OVERWRITERS.items():
        inputs, outputs = len(SIGNATURES[name].inputs), len(SIGNATURES[name].outputs)
        assert SIGNATURES[name].states == {inputs - back: outputs - back for back in range(1, count + 1)}


def test_only_a_state_that_a_kernel_alone_reads_is_owned(session, tmp_path):
    owned = in_place.owned_states(session.path, session.manifest)
    assert owned == {"mamba.conv", "mamba.scan", "mamba.conv2", "mamba.scan2"}
    model = onnx.load(session.path)
    model.graph.node.append(onnx.helper.make_node("Neg", ["past.mamba.scan"], ["unused"]))
    onnx.save(model, tmp_path / "read.onnx")
    assert in_place.owned_states(tmp_path / "read.onnx", session.manifest) == owned - {"mamba.scan"}


def test_the_definitions_never_share_a_buffer(session, monkeypatch):
    monkeypatch.setattr(engine, "LEAST_BYTES", 1)
    assert not isinstance(seqx.Session(session.path, kernels=False).stream()._now[0].slots, in_place.InPlaceSlots)


@pytest.mark.parametrize("longest_run", [1, 4, 1000])
def test_failures_and_chunks_among_the_steps_change_nothing(session, monkeypatch, longest_run):
    dice, rng, inference = random.Random(longest_run), np.random.default_rng(0), session.engine.inference
    run, calls = inference.run_with_iobinding, []

    def fails_afterwards(*arguments):
        run(*arguments)
        raise dice.choice([KeyboardInterrupt, RuntimeError])

    lengths = [*(dice.choice([1] * 9 + [3]) for _ in range(150)), *[1] * 300]
    chunks = [rng.standard_normal((2, length, 4), np.float32) for length in lengths]
    expected = list(map(session.stream(2).feed, chunks))
    monkeypatch.setattr(engine, "LEAST_BYTES", 1)
    monkeypatch.setattr(in_place, "LONGEST_RUN", longest_run)
    stream = session.stream(2)
    assert isinstance(stream._now[0].slots, in_place.InPlaceSlots)
    for number, (chunk, want) in enumerate(zip(chunks, expected, strict=True)):
        while dice.random() < (0.2 if number < 150 else 0.005):
            with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, seqx.SeqxError)):
                patch.setattr(inference, "run_with_iobinding", fails_afterwards)
                calls.append(number)
                stream.feed(np.full_like(chunk, np.nan))
        if dice.random() < 0.05:
            np.testing.assert_allclose(stream.fork().feed(chunk), want, atol=1e-6)
        np.testing.assert_allclose(stream.feed(chunk), want, atol=1e-6)
    assert calls
