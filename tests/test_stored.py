"""Files that earlier releases wrote must keep working. They are never written again.

The model in each folder has a Mamba, a Mamba-2 and an attention layer, and `continuation.npz` holds PyTorch's logits
for the tokens that follow those in `stream.npz`. The TorchScript file lacks only its debug records, which hold paths.
Files with other names hold the ops that this model lacks.
"""

from pathlib import Path

import numpy as np
import pytest
from exporting import assert_close

import seqx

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
        assert_close(stream.feed(continuation["tokens"]), continuation["logits"])
