"""Files that earlier releases wrote must keep working. They are never written again.

In each folder, `continuation.npz` holds PyTorch's logits for the tokens that follow those in `stream.npz`.

- format1: the model has a Mamba, a Mamba-2 and an attention layer, and files with other names hold the ops that it
  lacks. The TorchScript file lacks only its debug records, which hold paths.
- format1-unguarded: a maximum length that only the manifest holds, so there is no position, and no hash of the weights.
- format1-guarded: a limit in the graph, a hash, end tokens, and a stream of rows chosen from among longer ones.
- format2: softmax attention, with a full cache and a ring that its saved stream has gone round. Files with other names
  hold the ops of quantised hybrids, experts and signal models.
- format2-hop: a hop, a lead and a delay, and a stream that was saved with steps waiting. Its logits include the flush.
"""

from pathlib import Path

import numpy as np
import pytest
from exporting import assert_close

import seqx
from seqx.runtime.generation import GenerationSession

FORMATS = sorted(Path(__file__).with_name("stored").iterdir())
MODELS = sorted(path for folder in FORMATS for path in folder.iterdir() if path.suffix in (".onnx", ".pt"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_model_replays_its_cases(path):
    report = seqx.check(path)
    assert report.passed, report.summary()


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_saved_stream_goes_on(folder):
    with np.load(folder / "continuation.npz") as continuation:
        stream = seqx.Session(folder / "model.onnx").resume(folder / "stream.npz")
        assert_close(np.concatenate([stream.feed(continuation["tokens"]), stream.flush()], 1), continuation["logits"])


@pytest.mark.parametrize("name", ["model", "int4", "quantized_mamba"])
def test_a_prompt_skips_a_head_that_the_manifest_does_not_record(name):
    path, tokens = Path(__file__).with_name("stored") / "format1" / f"{name}.onnx", np.arange(5)[None]
    assert_close(GenerationSession(path).run(tokens), seqx.Session(path).run(tokens)[:, -1:])


def test_a_limit_that_only_the_manifest_holds_is_still_enforced():
    folder = Path(__file__).with_name("stored") / "format1-unguarded"
    stream = seqx.Session(folder / "model.onnx").resume(folder / "stream.npz")
    with pytest.raises(seqx.InputError, match="at most 30 steps"):
        stream.feed(np.zeros((stream.batch, 26), np.int64))
