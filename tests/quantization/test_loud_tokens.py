"""A few enormous tokens must not decide how a language model is rounded, and its last layers get spare bits."""

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

import seqx
from seqx.quantization.candidates import Candidates
from seqx.quantization.layers import find_layers
from seqx.quantization.modes import MODES
from seqx.quantization.precision import first_plan
from seqx.runtime.model_file import read_manifest


def test_an_enormous_token_costs_the_others_little(exported, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 100))
    model[0].weight.data[0, 5] = 1e5
    ids = np.random.default_rng(0).integers(1, 100, (8, 128))
    path = exported(model, torch.from_numpy(ids[:2, :8]))

    def error(first_token):
        candidates = Candidates(path, read_manifest(path), tmp_path / "watched.onnx", 1, lambda stage: None)
        candidates.calibrate(([np.where(np.arange(128) == 0, first_token, ids)],), full=True)
        candidates.write({"0.weight": 32, "1.weight": 4, "3.weight": 32}, None, False, tmp_path / "q.onnx")
        return np.linalg.norm(
            seqx.Session(tmp_path / "q.onnx").run(ids) - model(torch.from_numpy(ids)).detach().numpy()
        )

    assert error(first_token=0) < 1.2 * error(first_token=1)


def test_spare_bits_go_to_both_ends(exported):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(24)))
    layers = find_layers(ir.load(exported(model, torch.randn(2, 8, 16), max_length=16)))
    assert list(first_plan(layers, MODES["int4"], set()).values()) == [6] * 10 + [4] * 12 + [6] * 2
