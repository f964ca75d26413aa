"""Loops over a matrix state become MatrixScan however they are spelt, and their near misses do not."""

import numpy as np
import onnx
import torch
from exporting import assert_close, export_and_compare, in_chunks, noise, op_types
from matrix_models import (
    FITS,
    HEADS,
    KEYS,
    NEAR_MISSES,
    VALUES,
    Mixer,
    gated_delta,
    generated,
    mlstm,
    two_layers,
    zeros,
)

import seqx

X = noise(2, 30, 6)


class SideBySide(torch.nn.ModuleDict):
    def forward(self, x):
        return torch.stack([mixer(x).flatten(2) for mixer in self.values()], 2)


def flags_of_ops(mixers, path):
    """Exports the mixers as one file, which takes less time, and compares each. Gives the flags of each one's ops."""
    model = SideBySide(mixers)
    manifest = seqx.export(model, (X[:, :9],), path).manifest
    session, found = seqx.Session(path), {name: [] for name in mixers}
    for got in (session.run(X.numpy()), in_chunks(session, X, [1, 1, 2, 17])):
        for part, want in zip(np.moveaxis(got, 2, 0), model(X).unbind(2), strict=True):
            assert_close(part, want)
    for node in onnx.load(path).graph.node:
        if node.op_type == "MatrixScan":
            flags = {attribute.name: attribute.i for attribute in node.attribute}
            name = node.output[1].split(".")[1]
            found[name].append(tuple(flags[key] for key in ("feedback", "per_key", "per_value", "reads_past")))
    return found, manifest


def test_each_spelling_becomes_the_op(tmp_path):
    found, manifest = flags_of_ops({name: Mixer(step) for name, (step, _) in FITS.items()}, tmp_path / "m.onnx")
    assert found == {name: [flags] for name, (_, flags) in FITS.items()}
    assert not manifest.unfused and len(manifest.states) == len(FITS)


def test_generated_spellings_become_the_op(tmp_path):
    found, manifest = flags_of_ops({str(seed): generated(seed) for seed in range(6)}, tmp_path / "m.onnx")
    assert all(len(ops) == 1 for ops in found.values()) and not manifest.unfused


def test_near_misses_are_left_as_they_are(tmp_path):
    found, _ = flags_of_ops({name: Mixer(step) for name, step in NEAR_MISSES.items()}, tmp_path / "m.onnx")
    assert not any(found.values())


def test_other_carries_run_before_or_after_the_op(tmp_path):
    first = noise(HEADS, KEYS, VALUES)
    mixers = {
        "mlstm": Mixer(mlstm, zeros((KEYS, VALUES), (KEYS,), (1,))),
        "layers": Mixer(two_layers, zeros(*[(KEYS, VALUES)] * 2)),
        "started": Mixer(gated_delta, lambda batch: first.expand(batch, -1, -1, -1)),
    }
    found, manifest = flags_of_ops(mixers, tmp_path / "m.onnx")
    assert [len(ops) for ops in found.values()] == [1, 2, 1]
    assert "mlstm: LinearRecurrence" in manifest.fused and all(line.startswith("mlstm") for line in manifest.unfused)


def test_a_step_file_has_no_loop(tmp_path):
    export_and_compare(Mixer(gated_delta), X, tmp_path / "m.onnx", step=True, batch=2)
    assert not {"Scan", "If", "MatrixScan"} & set(op_types(tmp_path / "m.onnx"))
