"""Every operation against PyTorch, element by element, in every type and on the values where runtimes go astray.

The files are written without the export's check, whose probes would make PyTorch itself raise on many of these calls.
"""

import functools
import warnings
from contextlib import nullcontext

import pytest
import torch
from exporting import Lambda, noise
from op_extremes import DTYPES, MIXING, POINTWISE, every_pair, function_of, sprinkled
from op_graphs import open_session

import seqx
from seqx.exporter.capture.decompositions import DECOMPOSITIONS
from seqx.exporter.capture.lowerings import LOWERINGS
from seqx.exporter.capture.lowerings.fourier import TRANSFORMS
from seqx.exporter.capture.recorder import Recorder, Way
from seqx.exporter.emit.onnx_model import OnnxOptions, to_onnx
from seqx.exporter.emit.torchscript import save_torchscript
from seqx.exporter.example import Example
from seqx.exporter.ir import ops
from seqx.exporter.ir.node import workspace
from seqx.exporter.optimize import optimize
from seqx.runtime.manifest import Manifest, Output

GROUPS = {"pointwise": (POINTWISE, every_pair), "mixing": (MIXING, sprinkled)}
BOUNDS = {torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}
REFUSED = dict.fromkeys(DTYPES, ("F.conv",)) | {torch.float32: (), torch.float16: ()}
ELSEWHERE = {"gru", "lstm", "rnn_tanh", "rnn_relu", "bfloat16"}  # in test_spreading.py and test_plain_python.py
ELSEWHERE |= {"_grouped_mm", "grouped_mm_fallback"}  # in test_experts.py
# In test_complex.py. A decomposition may also call one of these on real values.
COMPLEX = TRANSFORMS | {f"fft_{name}" for name in ("fftfreq", "rfftfreq", "fftshift", "ifftshift")}
COMPLEX |= {"complex", "real", "imag", "conj", "_conj", "conj_physical", "_conj_physical"}
COMPLEX |= {"view_as_real", "view_as_complex"}


class Calls(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x, y):
        return [function(x, y) for function in self.functions]


def runnable(calls, inputs):
    """Each call that PyTorch takes, with its function and result."""
    dtype, found = inputs[0].dtype, {}
    for call in calls:
        if any(name in call for name in REFUSED[dtype]):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                found[call] = (function := function_of(call, dtype)), function(*inputs)
        except (RuntimeError, NotImplementedError, TypeError, OverflowError):
            continue
    return found


@functools.cache
def results(group, dtype, folder):
    """What PyTorch gives for each call, what each runtime gives, and the ATen names that were translated."""
    calls, values = GROUPS[group]
    inputs, used = values(dtype), set()
    cases = runnable(calls, inputs)
    model, names = Calls([function for function, _ in cases.values()]), [f"out{i}" for i in range(len(cases))]

    def noting(name, function):
        return lambda *args, **options: (used.add(name), function(*args, **options))[1]

    with pytest.MonkeyPatch.context() as patch, workspace(), warnings.catch_warnings(action="ignore"):
        for table in (LOWERINGS, DECOMPOSITIONS):
            for name, function in table.items():
                patch.setitem(table, name, noting(name, function))
        example = Example.of(model, tuple(x[:2, :9] for x in inputs), 1, None)
        graph = Recorder(model, example, None, nullcontext()).trace(Way()).graph
        assert not [node.op.expression for node in graph.nodes() if node.is_(ops.Opaque)]
        manifest = Manifest(example.inputs, tuple(Output(name, "", (), ()) for name in names))
        file, _ = to_onnx(optimize(graph, kernels=True), manifest, {}, OnnxOptions(17, False, {}))
        feeds = {"x": inputs[0].numpy(), "y": inputs[1].numpy()}
        got = {
            f"ONNX, kernels={kernels}": map(torch.from_numpy, open_session(file, kernels, threads=1).run(names, feeds))
            for kernels in {False, bool(file.functions)}
        }
        save_torchscript(optimize(graph, kernels=False), manifest, folder / "m.pt")
        with torch.jit.optimized_execution(False):
            got["TorchScript"] = torch.jit.load(folder / "m.pt")(*inputs)
    return inputs, {call: want for call, (_, want) in cases.items()}, {k: list(v) for k, v in got.items()}, used


def misses(got, want, dtype, group):
    """Denormals may count as zero. Where terms are added, the bound is a share of their size, which is about 1."""
    if not want.is_floating_point():
        return got != want
    narrowest = max({want.dtype, dtype} & BOUNDS.keys(), key=BOUNDS.get)
    floor = BOUNDS[narrowest] if group == "mixing" else torch.finfo(narrowest).tiny
    return ~torch.isclose(got.double(), want.double(), BOUNDS[narrowest], floor, equal_nan=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("extremes")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("group", GROUPS)
def test_each_call_gives_what_pytorch_does(group, dtype, folder):
    (x, y), expected, runtimes, _ = results(group, dtype, folder)
    faults = []
    for runtime, outputs in runtimes.items():
        for (call, want), got in zip(expected.items(), outputs, strict=True):
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                faults.append(f"{call} in {runtime}: {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
            elif (wrong := misses(got, want, dtype, group)).any():
                at = f" at {x[wrong][:3].tolist()}, {y[wrong][:3].tolist()}" if wrong.shape == x.shape else ""
                faults.append(f"{call} in {runtime}{at}: {got[wrong][:3].tolist()}, not {want[wrong][:3].tolist()}")
    assert not faults, "\n".join(faults)


def test_a_type_that_onnx_runtime_lacks_is_refused(tmp_path):
    def function(m, x):
        return torch.conv1d(x.mT.long(), m.ones.long())

    with pytest.raises(seqx.ExportError, match=r"test_extreme_values.py:\d+ computes .* Call `.float"):
        seqx.export(Lambda(function, ones=torch.ones(2, 6, 1)), (noise(1, 9, 6),), tmp_path / "m.onnx")


def test_every_call_runs_and_every_translation_has_one(folder):
    runs = [results(group, dtype, folder) for group in GROUPS for dtype in DTYPES]
    assert {call for run in runs for call in run[1]} == {*POINTWISE, *MIXING}
    assert {*LOWERINGS, *DECOMPOSITIONS} - set().union(COMPLEX, *(run[3] for run in runs)) == ELSEWHERE
