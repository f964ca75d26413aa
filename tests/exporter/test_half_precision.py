"""Half-precision models export as float32, and stay as they were."""

import copy

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise
from torch import nn

import seqx
from seqx.models import MambaLM

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def memories(model):
    return [(t.dtype, t.data_ptr(), t._version) for t in (*model.parameters(), *model.buffers())], set(vars(model))


@pytest.mark.parametrize(("dtype", "options"), [(torch.bfloat16, {}), (torch.float16, {"format": "torchscript"})])
def test_a_language_model(dtype, options, tmp_path):
    torch.manual_seed(0)
    model, tokens = MambaLM(20, 8, 1).to(dtype), torch.randint(20, (2, 12))
    before = memories(model)
    result = seqx.export(model, (tokens,), tmp_path / "m", **options)
    assert f"converted from {dtype} to float32" in result.manifest.notes[0]
    assert seqx.check(tmp_path / "m", model, quick=True).passed
    assert memories(model) == before
    assert seqx.check(tmp_path / "m", model.float(), quick=True).passed


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(4, 4).half(), nn.Linear(4, 4)
        self.register_buffer("offset", torch.randn(4).bfloat16())
        self.scale = torch.rand(4).half()

    def forward(self, x):
        h = torch.zeros(x.shape[0], 4, dtype=torch.float16)
        y = self.narrow(self.wide(x.float()).half()).to(self.narrow.weight.dtype)
        ys = []
        for t in range(x.shape[1]):
            h = self.scale * h + y[:, t]
            ys.append(h)
        return torch.stack(ys, 1).to(torch.bfloat16) + self.offset


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script], ids=["plain", "scripted"])
def test_casts_and_inputs_become_float32_too(prepare, tmp_path):
    torch.manual_seed(0)
    plain, x = Casting(), noise(2, 30, 4)
    model = prepare(copy.deepcopy(plain))
    before, given = memories(model), model(x.half())
    manifest = seqx.export(model, (x[:, :9].half(),), tmp_path / "m.onnx").manifest
    assert [spec.dtype for spec in (*manifest.inputs, *manifest.outputs)] == ["float32"] * 2
    assert manifest.fused == ("model: LinearRecurrence",)
    assert seqx.check(tmp_path / "m.onnx", model, example_inputs=(x.bfloat16(),), quick=True).passed
    assert memories(model) == before
    assert torch.equal(model(x.half()), given)

    y = plain.narrow.float()(plain.wide(x))
    want = sum(plain.scale.float() ** lag * nn.functional.pad(y, (0, 0, lag, -lag)) for lag in range(30))
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x.numpy()), want + plain.offset.float(), 1e-5)


def test_a_refused_model_is_put_back(tmp_path):
    with torch.inference_mode():
        model = Lambda(lambda m, x: m.mix(x) * torch.rand_like(x), mix=nn.Linear(4, 4).half())
    places = [(weight.dtype, weight.data_ptr()) for weight in model.parameters()]
    with pytest.raises(seqx.ExportError, match="random"):
        seqx.export(model, (noise(2, 9, 4).half(),), tmp_path / "m.onnx")
    assert [(weight.dtype, weight.data_ptr()) for weight in model.parameters()] == places


def test_a_float32_model_keeps_its_own_rounding(tmp_path):
    model, x = Lambda(lambda m, x: x.half().float() * m.gain, gain=torch.ones(4)), noise(2, 30, 4)
    assert not export_and_compare(model, x, tmp_path / "m.onnx", tolerance=1e-7).notes


def test_float64_is_never_rounded_unasked(tmp_path):
    model = Lambda(lambda m, x: (x * m.rate * 1e6).sin().float(), rate=noise(4).double())
    with pytest.raises(seqx.InputError, match="would round its weights"):
        seqx.export(model, (noise(2, 9, 4),), tmp_path / "m.onnx")
    model.gain = nn.Parameter(torch.ones(1))
    export_and_compare(model, noise(2, 30, 4), tmp_path / "m.onnx", tolerance=1e-6)
