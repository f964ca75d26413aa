"""A path outside export that branches on the length, farther away than any real run goes."""

import pytest
import torch
import transformers
from exporting import Lambda, assert_close, noise
from torch.compiler import is_compiling

import seqx
from seqx.exporter.capture.recorder import Recorder

WINDOW = 5000


def windowed(users_mask, branch=WINDOW):
    def forward(m, x):
        if not is_compiling() and x.isnan().any():
            raise ValueError
        query, key = torch.arange(x.shape[1])[:, None], torch.arange(x.shape[1])
        mask = key <= query
        if is_compiling():
            mask = mask & (key > query - WINDOW)
        elif x.shape[1] >= branch:
            mask = users_mask(mask, query, key)
        return (x @ x.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ x

    return Lambda(forward)


def same_window(mask, query, key):
    return mask & (key > query - WINDOW)


@pytest.mark.parametrize(
    ("model", "longest"),
    [
        (windowed(same_window), None),
        (windowed(lambda mask, query, key: mask), WINDOW - 1),
        (windowed(lambda mask, query, key: mask & (key > query - WINDOW - 1)), WINDOW - 1),
        (windowed(lambda mask, query, key: same_window(mask, query, key) & (key < 9000)), WINDOW - 1),
        (windowed(same_window, branch=WINDOW + 10), WINDOW),
    ],
    ids=["the same", "no window", "another window", "one more test", "a late branch"],
)
def test_only_the_same_graph_lifts_the_limit(model, longest, tmp_path, monkeypatch):
    monkeypatch.setattr("seqx.exporter.capture.audit.limits._LONG_AUDIT", 64)  # so that a doubt costs little
    found = seqx.export(model, (noise(2, 9, 2),), tmp_path / "m.onnx").manifest.max_length
    assert found is None if longest is None else found <= longest


@pytest.mark.parametrize("masked", [False, True])
def test_a_sliding_window_sets_no_limit_and_needs_no_long_run(masked, tmp_path, monkeypatch):
    lengths, run = [], Recorder.run
    monkeypatch.setattr(Recorder, "run", lambda *args: lengths.append(args[1][0].shape[1]) or run(*args))
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=32, num_hidden_layers=1, sliding_window=1100, **sizes)
    model, ids = transformers.MistralForCausalLM(config).eval(), torch.randint(32, (1, 1300))
    inputs = {"input_ids": ids} | ({"attention_mask": torch.ones_like(ids)} if masked else {})
    example = {name: value[:, :9] for name, value in inputs.items()}
    assert seqx.export(model, example, tmp_path / "m.onnx", outputs=["logits"]).manifest.max_length is None
    assert max(lengths) < 64
    assert_close(seqx.Session(tmp_path / "m.onnx").run(**inputs), model(**inputs).logits)
