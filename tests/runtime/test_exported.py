"""The runtime on what the exporter really writes."""

import numpy as np
import pytest
import torch

import seqx
from seqx.parity.torchscript import open_session
from seqx.runtime.generation import GenerationSession, generate_ids


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return seqx.models.HybridLM(50, 16, 2, n_heads=2).eval().requires_grad_(False)


@pytest.fixture(scope="module", params=[{}, {"step": True, "batch": 2, "max_length": 210}], ids=["chunks", "step"])
def path(request, model, tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrid") / "model.onnx"
    seqx.export(model, (torch.zeros(1, 8, dtype=torch.int64),), path, **request.param)
    return path


def test_greedy_tokens_equal_pytorch_for_200_steps(model, path):
    prompt, session = [3, 1, 4, 1, 5], GenerationSession(path, threads=1)
    ids = list(generate_ids(session, prompt, max_tokens=200))
    assert ids == model(torch.tensor([prompt + ids]))[0, 4:-1].argmax(-1).tolist()
    assert len(ids) == 200
    assert session.manifest.step_batch or session.manifest.outputs[0].last_of == 1


@pytest.mark.parametrize("kernels", [True, False])
def test_rows_at_different_positions_equal_their_own_runs(model, path, kernels, tmp_path):
    ids, session = np.random.default_rng(0).integers(50, size=(2, 90)), seqx.Session(path, threads=1, kernels=kernels)
    want, stream = model(torch.tensor(ids)).numpy(), session.stream(2)
    stream.feed(ids[::-1, :30])
    stream.reset(0)
    stream.reset(1)
    stream.feed(ids[:, :70], lengths=[70, 3])
    stream.save(tmp_path / "state")
    stream = session.resume(tmp_path / "state")
    for start, end in ((0, 1), (1, 9)):
        steps = np.arange(start, end) + np.array([[70], [3]])
        got = stream.feed(np.take_along_axis(ids, steps, 1))
        np.testing.assert_allclose(got, want[[[0], [1]], steps], atol=1e-4 * np.abs(want).max())


@pytest.mark.parametrize("options", [{}, {"format": "torchscript"}, {"quantize": "fp16"}], ids=str)
def test_the_hash_sees_one_changed_weight(options, tmp_path):
    model, ids = torch.nn.Embedding(3000, 8), torch.zeros(1, 8, dtype=torch.int64)
    first, again = (seqx.export(model, (ids,), tmp_path / name, **options).manifest for name in "ab")
    model.weight.data[1234, 5] += 1
    tuned = seqx.export(model, (ids,), tmp_path / "c", **options).manifest
    assert first.weights_hash == again.weights_hash != tuned.weights_hash
    with pytest.raises(seqx.InputError, match="another model"):
        open_session(tmp_path / "c").resume(open_session(tmp_path / "a").stream().state())


def test_end_tokens_are_kept_and_the_hash_is_new_after_quantising(model, tmp_path):
    ids = (torch.zeros(1, 8, dtype=torch.int64),)
    full = seqx.export(model, ids, tmp_path / "m.onnx", end_tokens=np.array([7, 50, 3, 7])).manifest
    assert full.end_tokens == (7, 3) and any("end token 50" in note for note in full.notes)
    small = seqx.Session(seqx.quantize(tmp_path / "m.onnx", tmp_path / "q.onnx", "fp16").path).manifest
    assert small.end_tokens == (7, 3) and small.weights_hash not in ("", full.weights_hash)


@pytest.mark.parametrize("tokens", ["</s>", "", [-1], [1.0], [True], [[1]], None, b"1"], ids=repr)
def test_end_tokens_must_be_ids(model, tokens, tmp_path):
    with pytest.raises(seqx.InputError, match="end_tokens must be token ids"):
        seqx.export(model, (torch.zeros(1, 8, dtype=torch.int64),), tmp_path / "m.onnx", end_tokens=tokens)
