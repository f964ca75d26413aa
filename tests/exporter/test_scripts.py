"""Scripted, traced and loaded modules export as their Python would, and are compared with TorchScript's own results."""

import io
import random
from typing import NamedTuple

import pytest
import torch
from exporting import Lambda, assert_close, export_and_compare, noise
from torch import Tensor, nn
from torch.nn import functional as F

import seqx
from seqx.calling.scripts import as_python

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


def reloaded(module):
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))


def smooth(x: Tensor, keep: Tensor, start: float = 0.5) -> Tensor:
    y, h = torch.empty_like(x), torch.full_like(x[:, 0], start)
    for t in range(x.size(1)):
        h = keep[:, t] * h + x[:, t]
        y[:, t] = h
    return y


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.drop = nn.Linear(8, 8), nn.LayerNorm(4), nn.Dropout(0.5)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        gate, new = self.mix(torch.cat([x, state[0]], -1)).chunk(2, 1)
        c = gate.sigmoid() * state[1] + new.tanh()
        h = self.drop(self.norm(c))
        return h, (h, c)


class Unrolling(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = Cell()

    def forward(self, x: Tensor, first: Tensor | None = None) -> Tensor:
        zeros = x.new_zeros(x.size(0), 4) if first is None else first
        steps, state, outputs = x.unbind(1), (zeros, zeros), torch.jit.annotate(list[Tensor], [])
        for t in range(len(steps)):
            y, state = self.cell(steps[t], state)
            outputs += [y]
        return torch.stack([2 * y for y in outputs], 1)


@pytest.mark.parametrize("form", ["whole", "loaded", "frozen", "child", "cell"])
def test_a_scripted_loop_streams(form, tmp_path):
    torch.manual_seed(0)
    model = Unrolling().eval()
    if form == "cell":
        model.cell = torch.jit.script(model.cell)
    else:
        wrap = {"loaded": reloaded, "frozen": torch.jit.freeze, "child": nn.Sequential}.get(form, lambda same: same)
        model = wrap(torch.jit.script(model))
    manifest = export_and_compare(model, noise(2, 40, 4), tmp_path / "m.onnx")
    assert len(manifest.states) == 2
    assert manifest.max_length is None


def test_script_methods_fuse_under_their_modules_name(tmp_path):
    class Layer(torch.jit.ScriptModule):
        def __init__(self):
            super().__init__()
            self.gate, self.shift = nn.Linear(4, 4), nn.ZeroPad2d((0, 0, 1, -1))

        @torch.jit.script_method
        def keep(self, x):
            return self.gate(self.shift(x)).sigmoid()

        @torch.jit.script_method
        def forward(self, x):
            return smooth(x, self.keep(x))

    model = torch.jit.script(nn.Sequential(nn.Identity(), Layer()))
    assert export_and_compare(model, noise(2, 40, 4), tmp_path / "m.onnx").fused == ("1: LinearRecurrence",)


@pytest.mark.parametrize("options", [{"step": True}, {"format": "torchscript"}])
def test_a_scripted_function_in_plain_code(options, tmp_path):
    scripted = torch.jit.script(smooth)
    model = Lambda(lambda m, x: scripted(x, start=2, keep=x.sigmoid()))
    assert seqx.export(model, (noise(1, 9, 4),), tmp_path / "m", **options).manifest.streamable
    assert seqx.check(tmp_path / "m", Lambda(lambda m, x: smooth(x, x.sigmoid(), 2.0)), quick=True).passed


def test_scripted_mamba_keeps_its_fused_ops(tmp_path):
    def scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        h, ys = x.new_zeros(x.shape[0], x.shape[2], A.shape[1]), []
        for t in range(x.shape[1]):
            h = torch.exp(dt[:, t, :, None] * A) * h + (dt * x)[:, t, :, None] * B[:, t, None]
            ys.append(torch.einsum("bdn,bn->bd", h, C[:, t]))
        return torch.stack(ys, dim=1)

    scripted = torch.jit.script(scan)
    model = Lambda(lambda m, x: scripted(x, F.softplus(x), m.A, x[..., :3], x[..., 1:]), A=-noise(4, 3).exp())
    assert export_and_compare(model, noise(2, 40, 4), tmp_path / "m.onnx").fused == ("model: SelectiveScan",)


class ForTracing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(4, 6, 3, padding=2), nn.GRU(6, 6, batch_first=True)

    def forward(self, x):
        batch, length, width = x.shape
        y = self.conv(x.mT)
        y = self.gru(y[..., : y.shape[2] - 2].mT)[0]
        return y.reshape(batch * length, 2, (width + 2) // 2).softmax(-1).view(batch, length, -1)


def test_a_trace_takes_other_sizes(tmp_path):
    traced = reloaded(torch.jit.trace(ForTracing().eval(), noise(3, 5, 4)))
    assert export_and_compare(traced, noise(2, 40, 4), tmp_path / "m.onnx").max_length is None


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_pytorchs_own_layers(layer, tmp_path):
    model = Lambda(lambda m, x: m.norm(m.rnn(x)[0].mT).mT, rnn=layer(4, 4, batch_first=True), norm=nn.BatchNorm1d(4))
    model.norm = torch.jit.script(model.norm)

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = model.rnn

        def forward(self, x):
            return self.rnn(x)

    model.rnn = torch.jit.script(Parent())
    assert export_and_compare(model, noise(2, 40, 4), tmp_path / "m.onnx").fused


def shifted(x: Tensor) -> Tensor:
    y = x.clone()
    for t in range(1, x.size(1)):
        y[:, t] = y[:, t - 1] / 2 + x[:, t]
    return y


def zipped(x: Tensor) -> Tensor:
    h, states = x[:, 0], []
    for t, (value, keep) in enumerate(zip(x.unbind(1), x.sigmoid().unbind(1))):  # noqa: B905
        h = value if t == 0 else keep * h + value
        states.append(h)
    gates = [state.tanh() for state in states]
    return torch.stack([state * gate for state, gate in zip(states, gates)], 1)  # noqa: B905


@pytest.mark.parametrize("function", [shifted, zipped])
def test_other_forms_of_loop(function, tmp_path):
    scripted = torch.jit.script(function)
    assert export_and_compare(Lambda(lambda m, x: scripted(x)), noise(2, 40, 4), tmp_path / "m.onnx").fused


@pytest.mark.parametrize(
    "compiled", [torch.jit.script, lambda layer: torch.jit.trace(layer, noise(3, 5, 4), check_trace=False)]
)
def test_a_transformer_layer(compiled, tmp_path):
    layer = compiled(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval())
    export_and_compare(layer, noise(2, 40, 4), tmp_path / "m.onnx", streams=False)


def test_a_script_with_no_forward(tmp_path):
    with pytest.raises(seqx.InputError, match="no `forward`"):
        seqx.export(torch.jit.script(nn.GRU(4, 4)), (noise(2, 9, 4),), tmp_path / "m.onnx")


class Pair(NamedTuple):
    total: Tensor
    extras: dict[str, Tensor]


class Named(nn.Module):
    def forward(self, x: Tensor, scale: float = 2.0) -> Pair:
        assert x.size(1) <= 300, f"{x.size(1)} is too long"
        back, h = [], x[:, 0]
        for t in range(x.size(1) - 1, -1, -1):
            h = (h + x[:, t]).tanh() + t / 100
            back.append(h)
        return Pair(x.cumsum(1) * scale, {"it's\n{}": torch.stack(back[::-1], 1)})


def test_names_limits_and_backward_loops(tmp_path):
    model, x = reloaded(torch.jit.script(Named())), noise(2, 30, 4)
    manifest = seqx.export(model, {"x": x[:, :9], "scale": 3}, tmp_path / "m.onnx").manifest
    assert [spec.name for spec in manifest.outputs] == ["total", "extras.it's\n{}"]
    assert manifest.max_length == 300
    assert "test_scripts.py" in manifest.notes[0]
    assert_close(seqx.Session(tmp_path / "m.onnx").run(x.numpy())[1], *model(x, 3.0).extras.values())


class Resetting(nn.Module):
    def forward(self, x):
        h, ys, count = x[:, 0], [], 0
        for x_t in x.unbind(1):
            count += 1  # noqa: SIM113
            h = x_t if count % 200 == 0 else h + x_t
            ys.append(h)
        return torch.stack(ys, 1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("kind", [Resetting, Counting])
def test_a_counter_is_refused_at_its_line(kind, tmp_path):
    model = torch.jit.script(kind())
    with pytest.raises(seqx.ExportError, match=r"test_scripts\.py:\d+|`calls` never settles"):
        seqx.export(model, (noise(2, 9, 4),), tmp_path / "m.onnx", max_length=300)
    assert getattr(model, "calls", 0) == 0


def test_a_script_is_left_as_it_was(tmp_path):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.zeros(1)

        def forward(self, x):
            self.last = x.exp()
            return self.last + 1

    model, call = torch.jit.script(Remembering()), vars(torch.ScriptMethod)["__call__"]
    seqx.export(model, (noise(2, 9, 4),), tmp_path / "m.onnx")
    assert model.training
    assert torch.equal(model.last, torch.zeros(1))
    assert vars(torch.ScriptMethod)["__call__"] is call


STATEMENTS = """
    n = (n * 7 - 30) // 4
    n = n % -5 + len(items)
    r = n / 3 + float(n) ** 2
    n = int(r) + min(n, 3) - max([n, 2]) + abs(n)
    items.append(x[n % 3] * r)
    items = items[::-1] + [x[-1]]
    items[0] = items[-1].flip(0)
    x = x[:, 1:].sum(1, keepdim=True) + torch.tensor([n, 1, 2]).to(x.dtype) / 9
    x[1, ::2] = items.pop() [0] if len(items) > 1 else x[0, 0]
    for i in range(n % 4, 9, 2):|    if i == 5:|        continue|    r += i|    if r > 20:|        break
    while n > 3 and not x.size(0) == 1:|    n -= 2
    for i, (a, b) in enumerate(zip(items, x)):|    x = x + i * (a - b).tanh()
    table = {"a": n}|table["b"] = 2|n = table["a"] + (table["b"] if "b" in table else 0)
    with torch.no_grad():|    x = torch.nn.functional.softmax(x, dim=-1, dtype=torch.float32)
    x = torch.jit.wait(torch.jit.fork(torch.neg, x))
    if isinstance(x, torch.Tensor) and x.dtype == torch.float32 and x.sum().item() > 0:|    r = -r
""".strip().splitlines()


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_compute_what_torchscript_does(seed):
    chosen = random.Random(seed).sample(STATEMENTS, 8)
    lines = ["x = x.clone()", "items, r = [x[0]], 0.5", *"|".join(map(str.strip, chosen)).split("|")]
    source = "def f(x, n: int):\n" + "".join(f"    {line}\n" for line in (*lines, "return x, n, r, items"))
    function, x = torch.jit.CompilationUnit(source).f, noise(3, 3)
    with as_python():
        got = function(x, seed)
    torch.testing.assert_close(got, function(x, seed))
