"""Small models that between them have every kind of state and interface, exported and packaged once for all tests."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx
import torch

import seqx
from seqx.deploy.packaging import package
from seqx.models import GeometricLM, Mamba2LM, MambaLM, SelectiveLM
from seqx.models.characters import Corpus
from seqx.runtime.model_file import read_manifest

CORPUS = Corpus("".join(map(chr, range(32, 127))) + "\né€🙂ß")
PROMPT = "<b>é</b> 🙂"
# A name that would end a C string, a comment or a script, were it written out as it is.
AWKWARD = '"é\\ */ ??/\n</script><img src=x>'

_SCRATCH = tempfile.TemporaryDirectory(prefix="seqx-edge-")


class Signal(torch.nn.Module):
    """Time first, two inputs, a token shift, a state that does not start at zero, and three kinds of output."""

    def __init__(self):
        super().__init__()
        self.start = torch.nn.Parameter(torch.randn(6))
        self.mix = torch.nn.Linear(6, 6)

    def forward(self, x, gain):
        shifted = torch.cat([torch.zeros_like(x[:1]), x[:-1]])
        h, steps = self.start.expand(x.shape[1], 6), []
        for t in range(x.shape[0]):
            h = torch.tanh(0.9 * h + 0.3 * self.mix(x[t] - shifted[t]))
            steps.append(h * gain)
        return {AWKWARD: torch.stack(steps), "last": h, "rises": x > shifted}


class ShiftLM(torch.nn.Module):
    """All its state is in standard ops, which go wrong if past and present share a buffer."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(100, 16)
        self.start = torch.nn.Parameter(3 * torch.randn(16))
        self.mix, self.head = torch.nn.Linear(16, 16), torch.nn.Linear(16, 100)

    def embedded(self, ids):
        return self.embed(ids)

    def forward(self, ids):
        x = self.embedded(ids)
        x = x + 2 * torch.nn.functional.pad(x, (0, 0, 2, -2))
        h, steps = self.start.expand(x.shape[0], 16), []
        for t in range(x.shape[1]):
            h = 0.5 * h + torch.tanh(self.mix(h) / 2 + x[:, t])
            steps.append(h)
        return self.head(torch.stack(steps, 1))


class NetworksLM(torch.nn.Module):
    """PyTorch's recurrent layers, and a running sum, which is taken in float64."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(100, 20), torch.nn.Linear(20, 100)
        self.lstm, self.gru = torch.nn.LSTM(20, 20, batch_first=True), torch.nn.GRU(20, 20, batch_first=True)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + 4 * self.gru(4 * self.lstm(x)[0])[0] + torch.sin(x.cumsum(1) / 8))


class LimitedLM(ShiftLM):
    """It has 40 positions and takes 4 rows."""

    def __init__(self):
        super().__init__()
        self.places, self.rows = torch.nn.Parameter(torch.randn(40, 16)), torch.nn.Parameter(torch.randn(4, 1, 16))

    def embedded(self, ids):
        return self.embed(ids) + self.places[: ids.shape[1]] + self.rows[: ids.shape[0]] / 10


class WindowsLM(torch.nn.Module):
    """Softmax attention with shared keys: one layer for each window, of which None sees every earlier step."""

    def __init__(self, windows=(5, None)):
        super().__init__()
        self.embed, self.head, self.windows = torch.nn.Embedding(100, 16), torch.nn.Linear(16, 100), windows
        self.mixes = torch.nn.ModuleList(torch.nn.Linear(16, 32) for _ in windows)

    def forward(self, ids):
        x, places = self.embed(ids), torch.arange(ids.shape[1])
        age = places[:, None] - places
        for mix, window in zip(self.mixes, self.windows, strict=True):
            q, k, v = mix(x).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
            seen = (age >= 0) & (age < window) if window else age >= 0
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
            x = x + 3 * y.transpose(1, 2).flatten(2)
        return self.head(x)


class Centre(torch.nn.Module):
    """Looks ahead, so it does not stream."""

    def forward(self, x):
        return x - x.mean(1, keepdim=True)


class Codec(torch.nn.Module):
    """It has a hop, a lead, first calls, a cache, a ring, two rates of output and an input with no time axis."""

    def __init__(self):
        super().__init__()
        self.down = torch.nn.Conv1d(2, 4, 9, 4, 4, padding_mode="reflect")
        self.gru, self.up = torch.nn.GRU(4, 4, batch_first=True), torch.nn.ConvTranspose1d(4, 2, 8, 4)

    def forward(self, x, gain):
        codes = self.gru(self.down(x.mT).mT)[0]
        age = torch.arange(codes.shape[1])[:, None] - torch.arange(codes.shape[1])
        for seen in age >= 0, (age >= -1) & (age < 3):
            codes = codes + torch.nn.functional.scaled_dot_product_attention(*[codes[:, None]] * 3, seen)[:, 0]
        return self.up(codes.mT)[:, :, 3:] * gain[:, :, None], codes


def _attention():
    return GeometricLM(100, 32, 2, positions="rotary")


_IDS = (torch.zeros(2, 8, dtype=torch.int64),)
_SIGNAL = {"time_axis": {"x": ("time", "batch", 6), "gain": ("batch", 6)}, "synthetic": True}
_SOUND = (torch.linspace(-1, 1, 120).view(2, 30, 2), torch.tensor([[1.0, 2], [-1, 3]]))
_RECIPES = {
    "ssm": (lambda: SelectiveLM(100, 32, 2), _IDS, {}),
    "mamba": (lambda: MambaLM(100, 128, 1, d_state=4, tie_embeddings=False), _IDS, {}),
    "mamba2": (lambda: Mamba2LM(100, 32, 1, d_state=16, headdim=16, tie_embeddings=False), _IDS, {"last_only": True}),
    "attention": (_attention, _IDS, {}),
    "attention-step": (_attention, _IDS, {"step": True, "batch": 2, "max_length": 140}),
    "attention-inline": (_attention, _IDS, {"inline": True}),
    "softmax": (WindowsLM, _IDS, {}),
    "softmax-step": (WindowsLM, _IDS, {"step": True, "max_length": 140}),
    "ring": (lambda: WindowsLM((5, 9)), _IDS, {}),
    "ssm-step": (lambda: SelectiveLM(100, 32, 2), _IDS, {"step": True, "opset": 18}),
    "ssm-inline": (lambda: SelectiveLM(100, 32, 2), _IDS, {"inline": True}),
    "networks": (NetworksLM, _IDS, {}),
    "networks-inline": (NetworksLM, _IDS, {"inline": True}),
    "shift": (ShiftLM, _IDS, {}),
    "limited": (LimitedLM, _IDS, {}),
    "signal": (Signal, (torch.zeros(8, 2, 6), torch.zeros(2, 6)), _SIGNAL),
    "codec": (Codec, _SOUND, {"time_axis": {"x": 1, "gain": None}}),
    "codec-step": (Codec, _SOUND, {"time_axis": {"x": 1, "gain": None}, "step": True, "max_length": 140}),
    "centre": (Centre, (torch.zeros(2, 8, 3),), {"synthetic": True}),
}


@functools.cache
def original(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = _RECIPES[name][0]().eval()
        # Fresh weights are so small that the state would hardly touch the next token.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear) and name != "signal":
                torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    return model


@functools.cache
def exported(name):
    path = Path(_SCRATCH.name, f"{name}.onnx")
    if name not in _RECIPES:
        base, mode = name.split("-")
        seqx.quantize(exported(base), path, mode=mode)
        return path
    _, example, options = _RECIPES[name]
    seqx.export(original(name), example, path, **options)
    if name == "ssm":
        path.with_suffix(".tokenizer.json").write_text(CORPUS.tokenizer_json(), encoding="utf-8")
    return path


def repackaged(name, target, folder, edit=lambda graph: None, **changes):
    """A package of the model, with its manifest or graph changed."""
    model, manifest = onnx.load(exported(name)), read_manifest(exported(name))
    edit(model.graph)
    onnx.helper.set_model_props(model, {"seqx": replace(manifest, **changes).to_json()})
    onnx.save(model, folder / "changed.onnx")
    package(folder / "changed.onnx", target, folder / "changed")
    return folder / "changed"


def with_end_token(target, folder):
    """A package whose greedy tokens reach its second end token, and the tokens before that one."""
    tokens = greedy("shift")
    end = next(token for token in tokens[5:] if token not in (1, 2, 3, *tokens[:5]))
    unused = min(set(range(4, 100)) - set(tokens))
    return repackaged("shift", target, folder, end_tokens=(unused, end)), tokens[: tokens.index(end)]


def slightly_wrong(target, folder):
    """A package whose outputs are 0.3% off, which its file's tolerance allows."""

    def scale_head(graph):
        head = next(tensor for tensor in graph.initializer if tensor.name == "head.weight")
        head.raw_data = (1.003 * onnx.numpy_helper.to_array(head)).tobytes()

    return repackaged("shift", target, folder, scale_head, tolerance=0.01)


@functools.cache
def packaged(name, target):
    """Shared between tests, so copy it before writing to it."""
    folder = Path(_SCRATCH.name, f"{name}-{target}")
    package(exported(name), target, folder)
    return folder


@functools.cache
def greedy(name, prompt=(1, 2, 3), count=24):
    """What PyTorch makes of a prompt, without the prompt."""
    ids = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(original(name)(torch.tensor([ids]))[0, -1].argmax()))
    assert len(set(ids[len(prompt) :])) > count // 4, "so dull a sequence would hide a lost state"
    return ids[len(prompt) :]


def greedy_text(count=24):
    return CORPUS.decode(greedy("ssm", tuple(CORPUS.encode(PROMPT)), count))
