"""The text that a model writes for its own calibration."""

import chat_models as tiny
import numpy as np
import pytest
import torch

import seqx
from seqx.quantization.openings import OPENINGS
from seqx.quantization.own_text import written_by
from seqx.quantization.samples import gather
from seqx.runtime.text import tokenizer_path


def test_rows_begin_in_different_ways_and_go_on_as_the_model_would():
    ids = written_by(seqx.Session(tiny.exported()), (0, 0), tokenizer_path(tiny.exported()), (8, 200), seed=0)
    texts = tiny.byte_level().decode_batch(ids.tolist(), skip_special_tokens=False)
    for row, (text, opening) in enumerate(zip(texts, OPENINGS, strict=False)):
        assert text.startswith(f"<s><|turn|>user\n{opening}" if row % 4 == 3 else opening)
    with torch.no_grad():
        scores = tiny.original()(torch.from_numpy(ids)).logits[:, 100:-1].log_softmax(-1)
    surprise = -scores.gather(-1, torch.from_numpy(ids[:, 101:, None])).mean()
    assert surprise.item() == pytest.approx(-(scores.exp() * scores).sum(-1).mean().item(), rel=0.1)


def test_with_no_usable_tokenizer_rows_begin_at_random(full, tmp_path):
    tiny.byte_level().save(str(tmp_path / "larger.json"))
    session = seqx.Session(full)
    absent, larger = (written_by(session, (0, 0), tmp_path / name, (3, 9), 0) for name in ("absent", "larger.json"))
    assert np.array_equal(absent, larger) and len(set(absent[:, 0])) > 1


def test_given_data_is_not_the_only_text_that_is_used_or_reported(full, mamba, tmp_path):
    (data := tmp_path / "narrow.txt").write_text("abab " * 100)
    report = seqx.quantize(full, tmp_path / "q.onnx", "int4", data=data, threads=1)
    samples = gather(seqx.Session(full), data, tokenizer_path(full), thorough=True)
    (given,), (own,), _ = samples.calibration
    (other,) = samples.other
    assert len(np.unique(given)) == 3 < len(np.unique(own)) and not {*map(bytes, own)} & {*map(bytes, other)}
    with torch.no_grad():
        p, q = mamba(torch.from_numpy(other)).log_softmax(-1), torch.from_numpy(seqx.Session(report.path).run(other))
    kl = (p.exp() * (p - q.log_softmax(-1))).sum(-1).mean().item()
    assert report.accuracy.other_text.kl == pytest.approx(kl, rel=0.01) and "Other text" in report.summary()
