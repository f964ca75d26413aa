import json
import subprocess
import sys

import onnx
import pytest
import torch
import toy_pair as toy

import seqx
from seqx.runtime.manifest import Input, Manifest, Output, State


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("toy") / "model.onnx", toy.Model(), context=9)


def test_right_file_passes_with_full_coverage(path):
    report = seqx.check(path, toy.Model())
    assert report.passed, report.summary()
    sizes = {(row.batch, row.length) for row in report.rows}
    assert {(batch, length) for batch in (1, 3) for length in (1, 2, 3, 4)} | {(1, 8), (1, 9), (1, 10)} <= sizes
    assert max(length for _, length in sizes) >= 2048
    assert {(row.runner, row.mode) for row in report.rows} == {
        (runner, mode) for runner in ("kernels", "portable") for mode in ("one pass", "chunks")
    }
    assert [layer.module for layer in report.layers] == ["embed", "layers.0", "layers.1"] * 2
    assert all(row.top1 > 0.99 and row.kl < 1e-9 for row in report.rows)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["passed"] is True
    headers, lines = report.table()
    assert (len(lines), {len(line) for line in lines}) == (len(sizes), {len(headers)})


def test_quick_check_covers_short_lengths_rows_and_chunks(path):
    rows = seqx.check(path, toy.Model(), quick=True).rows
    assert {1, 2, 3, 4, 301} <= {row.length for row in rows if row.mode == "chunks" and row.passed}
    assert {row.batch for row in rows} == {1, 3}


def test_broken_scan_behind_a_residual_is_named(path):
    model = toy.Model()
    model.layers[1].edit = lambda step, state: state * 0
    report = seqx.check(path, model, quick=True)
    assert not report
    assert "first module that diverges is layers.1, from step 0" in report.summary()


def test_fault_too_small_to_show_in_the_outputs_is_caught_at_its_module(path):
    model = toy.Model()
    model.layers[1].decay.data[0] += 0.002
    report = seqx.check(path, model)
    assert all(row.passed for row in report.rows)
    assert not report.passed
    assert (report.divergence.module, report.divergence.first_step) == ("layers.1", 1)


def test_late_fault_is_placed_in_time(path):
    model = toy.Model()
    model.layers[0].edit = lambda step, state: state * (step != 1500)
    report = seqx.check(path, model)
    assert {(row.length, row.first_step) for row in report.rows if not row.passed} == {(2051, 1500)}
    assert (report.divergence.module, report.divergence.first_step) == ("layers.0", 1500)


def test_state_fed_to_the_wrong_layer_fails_only_in_chunks(tmp_path):
    model = toy.Model()
    model.layers[1].decay.data.fill_(0.99)
    path = toy.write(tmp_path / "m.onnx", model, edit=('x1, "past.1")', 'x1, "past.0")'))
    for report in (seqx.check(path, model, quick=True), seqx.check(path)):
        assert {row.mode for row in report.rows if not row.passed} == {"chunks"}
        assert "state that is carried" in report.summary()


def test_rows_that_mix_fail_only_at_batch_3(tmp_path):
    edit = ("x0 = Gather(table, tokens)", "own = Gather(table, tokens) first = Gather(own, rows) x0 = Max(own, first)")
    report = seqx.check(toy.write(tmp_path / "m.onnx", toy.Model(), edit=edit), toy.Model(), quick=True)
    assert {row.batch for row in report.rows if not row.passed} == {3}
    assert report.divergence.module == "embed"


def test_graph_that_fails_to_run_is_a_failed_check(tmp_path):
    path = toy.write(tmp_path / "m.onnx", toy.Model(), edit=("Expand(decay1, size)", "Reshape(decay1, size)"))
    report = seqx.check(path, toy.Model(), quick=True)
    assert not report.passed
    assert "failed on this input" in report.summary()


@pytest.mark.parametrize("sides", ["file", "original", "both"])
def test_nan_on_one_side_or_throughout_never_passes(tmp_path, sides):
    broken = toy.Model()
    broken.head.weight.data[slice(None) if sides == "both" else 3, 0] = torch.nan
    exported, original = (broken if sides in (side, "both") else toy.Model() for side in ("file", "original"))
    path = toy.write(tmp_path / "m.onnx", exported, original=original)
    for report in (seqx.check(path, original, quick=True, tolerance=1e30), seqx.check(path, tolerance=1e30)):
        assert not any(row.passed for row in report.rows)
        assert "NaN" in report.summary()
        json.loads(report.to_json(), parse_constant=pytest.fail)


def test_nan_in_the_same_places_is_agreement(tmp_path):
    model, elsewhere = toy.Model(), toy.Model()
    model.head.weight.data[3, 0] = elsewhere.head.weight.data[4, 0] = torch.nan
    path = toy.write(tmp_path / "m.onnx", model)
    assert seqx.check(path, model, quick=True).passed and seqx.check(path).passed
    assert not seqx.check(path, elsewhere, quick=True).passed
    assert not seqx.check(toy.write(tmp_path / "other.onnx", elsewhere, original=model)).passed


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "wrap",
    [lambda x: torch.nested.nested_tensor(list(x)), torch.Tensor.to_sparse, torch.Tensor.bfloat16],
    ids=["nested", "sparse", "bfloat16"],
)
def test_module_whose_output_cannot_be_compared_is_skipped(path, wrap):
    model = toy.Model()
    plain = model.layers[0].forward
    model.layers[0].forward = lambda x: (wrap(x), plain(x))

    def forward(tokens):
        x = model.embed(tokens)
        x = x + 0.005 * model.layers[0](x)[1]
        return model.head(x + 0.005 * model.layers[1](x))

    model.forward = forward
    report = seqx.check(path, model)
    assert report.passed, report.summary()
    assert {layer.module for layer in report.layers} == {"embed", "layers.1"}


def test_probes_keep_within_the_limits(tmp_path):
    path = toy.write(tmp_path / "m.onnx", toy.Model(), min_length=3, max_length=100, max_batch=2)
    report = seqx.check(path, toy.Model())
    assert report.passed
    lengths = [row.length for row in report.rows]
    assert (min(lengths), max(lengths), {row.batch for row in report.rows}) == (3, 100, {1, 2})


def test_cases_replay_with_neither_torch_nor_onnx(path):
    program = (
        "import sys; sys.modules.update(torch=None, onnx=None, onnx_ir=None, numba=None); import seqx;"
        "report = seqx.check(sys.argv[1]); print(report.passed, max(row.length for row in report.rows))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "True 131\n"


def test_cases_catch_a_changed_weight(tmp_path):
    changed = toy.Model()
    changed.layers[0].decay.data *= 0.9
    assert not seqx.check(toy.write(tmp_path / "m.onnx", changed, original=toy.Model())).passed


@pytest.mark.parametrize(("cases", "message"), [((), "no recorded cases"), (({"seed": 0},), "damaged")])
def test_file_without_usable_cases_does_not_pass(tmp_path, cases, message):
    with pytest.raises(seqx.InputError, match=message):
        seqx.check(toy.write(tmp_path / "m.onnx", toy.Model(), cases=cases))


@pytest.mark.parametrize("tolerance", [-1, float("nan"), float("inf")])
def test_bad_tolerance(path, tolerance):
    with pytest.raises(seqx.InputError, match="tolerance"):
        seqx.check(path, tolerance=tolerance)


def test_model_that_cannot_take_the_inputs(path):
    model = toy.Model()
    model.head = torch.nn.Linear(3, 3)
    with pytest.raises(seqx.InputError, match="cannot run on this file's inputs"):
        seqx.check(path, model, quick=True)


@pytest.mark.parametrize(("metric", "budget"), [("kl", 0.001), ("relative", 0.05)])
@pytest.mark.parametrize(("noise", "passes"), [(0.005, True), (0.04, False)])
def test_quantised_file_is_judged_by_its_budget(tmp_path, metric, budget, noise, passes):
    noisy = toy.Model()
    noisy.head.weight.data += noise * torch.randn_like(noisy.head.weight)
    quantization = {"mode": "int8", "metric": metric, "budget": budget}
    path = toy.write(tmp_path / "m.onnx", noisy, original=toy.Model(), quantization=quantization)
    for report in (seqx.check(path, toy.Model(), quick=True), seqx.check(path)):
        assert report.passed == passes, report.summary()
        assert "int8 budget" in report.summary()
    assert not seqx.check(path, tolerance=1e-4).passed


def test_rounding_of_the_original_is_not_blamed_on_the_file(path):
    model = toy.Model()
    model.layers[0].edit = lambda step, state: (state + 1e6) - 1e6
    report = seqx.check(path, model, quick=True)
    assert report.passed
    assert "float64" in report.summary()
    assert (model.head.weight.dtype, torch.get_default_dtype()) == (torch.float32, torch.float32)


class RunningSum(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(1)


class Stateful(torch.nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.kept = kept

    def forward(self, x, past):
        sums = x.cumsum(1) + past.unsqueeze(1)
        return sums, self.kept * sums[:, -1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("kept", "passes"), [(1.0, True), (0.99, False)])
def test_torchscript_file(tmp_path, kept, passes):
    shape = ("batch", "time", 4)
    manifest = Manifest(
        (Input("x", "float32", shape, ("x",)),),
        (Output("y", "float32", shape, ()),),
        (State("s", "float32", ("batch", 4)),),
    )
    torch.jit.script(Stateful(kept)).save(tmp_path / "m.pt", _extra_files={"seqx": manifest.to_json()})
    report = seqx.check(tmp_path / "m.pt", RunningSum(), quick=True)
    assert (report.passed, {row.runner for row in report.rows}) == (passes, {"torchscript"})
    with pytest.raises(seqx.InputError, match="TorchScript"):
        seqx.Session(tmp_path / "m.pt")


def test_modules_are_compared_when_the_weights_are_in_a_second_file(path, tmp_path):
    onnx.save(onnx.load(path), tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    model = toy.Model()
    model.layers[0].decay.data *= 0.5
    assert seqx.check(tmp_path / "m.onnx", model, quick=True).divergence.module == "layers.0"
