"""What a quantised product takes in, whatever the architecture."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqx

WIDTH, HEADS = 64, 4


class Block(nn.Module):
    """Four projections of one norm, a gated norm for each head, a SwiGLU and scaled residuals."""

    def __init__(self):
        super().__init__()
        self.norm, self.head_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH // HEADS)
        self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.out, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.layer_scale = nn.Parameter(torch.linspace(-2, 3, WIDTH))
        for norm in (self.norm, self.head_norm):
            nn.init.uniform_(norm.weight, 0.5, 2)

    def forward(self, x):
        value, gate, up, switch = (part(self.norm(x)) for part in self.parts)
        heads = self.head_norm(value.reshape(-1, WIDTH // HEADS)) * gate.reshape(-1, WIDTH // HEADS).sigmoid()
        x = x + self.out(heads.reshape(x.shape)) * self.layer_scale
        return x + self.down(F.silu(switch) * up) / 0.25


@pytest.mark.parametrize("kernels", [True, False])
def test_a_block_is_its_products_alone(block, kernels):
    model, path = block
    nodes = Counter(node.op_type for node in ir.load(path).graph)
    assert nodes == {"QuantizedLinear": 2, "QuantizedGatedLinear": 2}
    x = torch.randn(3, 20, WIDTH)
    got, expected = seqx.Session(path, kernels=kernels).run(x.numpy()), model(x).detach().numpy()
    assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected - x.numpy())


@pytest.fixture(scope="module")
def block(exported):
    torch.manual_seed(0)
    model = Block().eval()
    full = exported(model, torch.randn(2, 8, WIDTH))
    return model, seqx.quantize(full, full.with_name("int8.onnx"), threads=1).path
