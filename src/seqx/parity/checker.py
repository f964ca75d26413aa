"""Checks a file against its PyTorch original, or against the cases recorded in it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from seqx.errors import InputError, SeqxError
from seqx.parity.cases import Case, recorded
from seqx.parity.comparison import Difference, compare
from seqx.parity.criteria import Tolerance, criterion_for
from seqx.parity.judge import Judge
from seqx.parity.lean_session import LeanSession, PortableSession
from seqx.parity.report import ONE_PASS, Curve, GpuRun, Layer, Report, Row, cause_of
from seqx.parity.runs import modes, run_in, run_simply
from seqx.parity.schedule import CHECK_SEED, FULL, QUICK, Probe, Schedule
from seqx.parity.tf32 import torch_tf32
from seqx.parity.torchscript import ScriptSession
from seqx.runtime.device import CPU, Device
from seqx.runtime.engine import OnnxEngine
from seqx.runtime.files import PathLike
from seqx.runtime.graph_edits import with_outputs
from seqx.runtime.hops import whole_calls, with_room
from seqx.runtime.model_file import read_model_file
from seqx.runtime.placement import Placement, read_placement
from seqx.runtime.session import Session
from seqx.runtime.state import initial_values
from seqx.runtime.stock.rewriting import has_stock_form
from seqx.runtime.stream import RejectedValues

if TYPE_CHECKING:
    from seqx.parity.original import Original

_CURVE_POINTS = 512
_FLOAT64_NOTE = (
    "The original's own float32 rounding exceeds the tolerance on some probes, "
    "so those were compared with the original in float64."
)
_NOTHING_FINITE = "the original gives NaN or infinity throughout, which confirms nothing (use trained weights)"
_UNREPEATABLE_NOTE = (
    "The original gives another result when it is called again, so it keeps state between calls outside its "
    "attributes, or draws random numbers. Keep the state in an attribute, or pass it in and return it."
)
_MOVED_ON_NOTE = "The original keeps state. If it has been called since it was exported, reset it first."


def check(
    path: PathLike,
    model: Any = None,
    *,
    example_inputs: Any = None,
    quick: bool = False,
    device: str = "cpu",
    tolerance: float | None = None,
    threads: int | None = None,
    tf32: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Compare a file with a `torch.nn.Module` on fresh inputs, or with no model, replay its recorded cases.

    `example_inputs`, in the form that `export` takes, are compared too.
    `tolerance` is a share of the largest output: by default 1e-4, or for a quantised file its own budget.
    A `quick` check goes to a few hundred steps, and looks inside the graph only after a failure.
    On a GPU it also says where each node ran, and compares PyTorch and the file on both devices.
    """
    if example_inputs is not None and model is None:
        raise InputError("An example can be compared only with the PyTorch model. Give that too.")
    checking = _Check(path, model, device, tf32, tolerance, threads, progress or (lambda stage: None))
    with torch_tf32(tf32) if checking.runs_pytorch_on_a_gpu else nullcontext(), checking.in_float32():
        return checking.run(quick, example_inputs)


def replay(path: PathLike, portable: bool, threads: int | None, progress: Callable[[str], None]) -> Report:
    """`check` on the recorded cases. With `portable`, the fused ops' definitions are always run too."""
    return _Check(path, None, "cpu", False, None, threads, progress).run(False, None, portable)


@dataclass(frozen=True)
class _Result:
    probe: Probe | Case
    runner: str
    mode: str
    output: str
    difference: Difference


class _Check:
    def __init__(
        self,
        path: PathLike,
        model: Any,
        device: str,
        tf32: bool,
        tolerance: float | None,
        threads: int | None,
        progress: Callable[[str], None],
    ) -> None:
        self.file = read_model_file(path)
        self.manifest = self.file.manifest
        self.device, self.threads, self.progress = Device.named(device, tf32), threads, progress
        self.criterion = criterion_for(self.manifest, tolerance)
        self.limit = self.criterion.limit if isinstance(self.criterion, Tolerance) else None
        self.original = None if model is None else self._wrap(model)
        against = "its recorded cases" if model is None else "the PyTorch model"
        self.report = Report(str(path), device, against, str(self.criterion), self.limit, tf32=tf32)
        self.probes: list[Probe] = []  # the ordinary ones
        self.judge: Judge | None = None

    @property
    def runs_pytorch_on_a_gpu(self) -> bool:
        if self.original is None:
            return False
        return self.device.is_gpu or any(tensor.is_cuda for tensor in self.original.model.parameters())

    def in_float32(self) -> AbstractContextManager[Any]:
        return self.original.in_float32() if self.original else nullcontext()

    def run(self, quick: bool, example: Any, portable: bool = True) -> Report:
        # Opened first, so that a missing GPU is reported before the original's slow runs.
        session = self._open(self.device)
        probes = self._probes(quick, example)
        results = self._compare_all(session, probes)
        first = self._runner(session)
        del session  # one copy of the weights at a time
        if first == "kernels" and has_stock_form(self.file, self.device):
            results += self._compare_all(self._open(self.device, kernels=False), probes)
        if first in ("kernels", "stock") and portable:
            results += self._compare_all(self._open(self.device, kernels=False, stock=False), probes)
        self.report.rows = self._rows(results)
        self.report.curves = [
            _curve(result, named=len(self.manifest.outputs) > 1)
            for result in results
            if result.probe in self.probes[-1:] and result.difference.by_step is not None
        ]
        if self.original and self.manifest.taps and not (quick and self.report.passed):
            self._compare_layers(self.original, results)
        if self.device.is_gpu:
            self.report.gpu_runs = [replace(run, placement=self._place(run, probes[0])) for run in self.report.gpu_runs]
            if self.original:
                self._compare_devices(self.original, self.probes[-1])
        if self.judge:
            self._explain_rounding(self.judge)
        if self.original and not self.report.passed and not _repeats(self.original, self.probes[0]):
            self.report.notes.append(_UNREPEATABLE_NOTE)
        if self.original and not self.report.passed and self.manifest.calls and not self.original.is_as_exported:
            self.report.notes.append(_MOVED_ON_NOTE)
        if self.original and not quick:  # they say what was substituted, and so what the check was against
            self.report.notes += self.manifest.notes
        return self.report

    def _explain_rounding(self, judge: Judge) -> None:
        notes = self.report.notes
        if judge.used_float64:
            notes.append(_FLOAT64_NOTE)
        if judge.reversed_ties:
            notes.append("Some scores tie but for rounding. The file agrees with the original that ranks them its way.")
        if judge.unsettled:
            notes.append(
                f"On {', '.join(judge.unsettled)}, the original overflows or its own rounding moves some outputs. "
                "The file was allowed as much at those."
            )
        if not self.report.passed and self.limit and self.limit / 2 < judge.own_rounding < 1:
            notes.append(
                f"The original differs from itself in float64 by {judge.own_rounding:.1e}, so it amplifies rounding, "
                "as deep untrained models do. If that is expected, set --tolerance to several times that figure."
            )

    def _open(self, device: Device, kernels: bool = True, stock: bool = True) -> Session:
        opener = ScriptSession if self.file.torchscript else LeanSession if stock else PortableSession
        return opener(self.file.path, str(device), self.threads, kernels, device.tf32)

    def _runner(self, session: Session) -> str:
        if isinstance(session.engine, OnnxEngine) and session.engine.stock:
            return "stock"
        return "torchscript" if self.file.torchscript else "kernels" if session.kernels else "portable"

    def _place(self, run: GpuRun, probe: Probe | Case) -> Placement | None:
        """From a session of its own, since profiling slows every run and cannot see into a CUDA graph."""
        if self.file.torchscript or not any(
            row.runner == run.runner and row.error < math.inf for row in self.report.rows
        ):
            return None
        manifest = self.manifest
        hops, inputs = next(whole_calls(manifest, probe.inputs, probe.length, probe.length))
        state = initial_values(manifest, probe.batch, probe.length)
        with TemporaryDirectory() as folder:
            engine = OnnxEngine(self.file, self.device, self.threads, run.runner == "kernels", profile=Path(folder))
            engine.run(inputs, with_room(manifest, state, hops.stop) if manifest.hop else state)
            return read_placement(Path(engine.inference.end_profiling()))

    def _compare_devices(self, original: "Original", probe: Probe) -> None:
        from seqx.parity.across_devices import compare_pairs, moved

        def in_pytorch(device: Device) -> Sequence[np.ndarray]:
            return moved(original, device)(*probe.inputs)

        def from_file(device: Device) -> Sequence[np.ndarray]:
            return run_simply(self._open(device), *probe.inputs)

        self.progress(f"Comparing devices at batch {probe.batch}, length {probe.length}")
        ways = {"PyTorch": in_pytorch, "TorchScript" if self.file.torchscript else "ONNX Runtime": from_file}
        runs = {f"{name} on {at}": partial(way, at) for name, way in ways.items() for at in (CPU, self.device)}
        # Where float32's own rounding exceeds the tolerance, no two float32 runs need agree within it.
        assert self.judge
        limit = None if self.judge.used_float64 else self.limit
        self.report.pairs, notes = compare_pairs(runs, self.judge.against, limit)
        self.report.notes += notes

    def _wrap(self, model: Any) -> "Original":
        import torch

        from seqx.parity.original import Original

        if not isinstance(model, Original | torch.nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        return model if isinstance(model, Original) else Original(model, self.manifest)

    def _probes(self, quick: bool, example: Any) -> Sequence[Probe | Case]:
        if self.original is None:
            if not self.manifest.cases:
                raise InputError(f"{self.file.path} holds no recorded cases. Give the PyTorch model to compare with.")
            return recorded(self.manifest)
        effort, example = QUICK if quick else FULL, self.original.example_inputs(example)
        schedule = Schedule(self.original, self.manifest, CHECK_SEED, self.progress).run(effort)
        self.probes = list(schedule.probes)
        if example is not None:
            schedule.add_example(effort, example)
        if self.limit is not None:  # a budget is for inputs like those on which it was met
            schedule.add_unusual(effort)
        self.report.notes += schedule.notes
        if any(np.isnan(array).any() for probe in self.probes for array in probe.expected):
            self.report.notes.append("The original gives NaN on some fresh inputs, and there the file must too.")
        self.judge = Judge(self.original, self.manifest, self.probes, self.limit)
        return schedule.probes

    def _compare_all(self, session: Session, probes: Sequence[Probe | Case]) -> list[_Result]:
        runner = self._runner(session)
        if session.device.is_gpu:
            self.report.gpu_runs.append(GpuRun(runner, None, session.no_replay_reason))
        results = []
        for probe in probes:
            self.progress(f"Checking batch {probe.batch}, length {probe.length} ({runner})")
            for mode in modes(session):
                try:
                    outputs = run_in(mode, session, probe.inputs, probe.batch, probe.length)
                except SeqxError as error:
                    if isinstance(error, RejectedValues) and isinstance(probe, Probe) and probe.rescaled:
                        self.report.notes.append(f"Not compared on {probe.kind}. {error}")
                        break
                    differences = [Difference.failure(str(error).rstrip("."))] * len(self.manifest.outputs)
                else:
                    differences = [self._compare(got, probe, index) for index, got in enumerate(outputs)]
                    del outputs  # logits can rival the weights in size
                for spec, difference in zip(self.manifest.outputs, differences, strict=True):
                    results.append(_Result(probe, runner, mode, spec.name, difference))
        return results

    def _compare(self, got: np.ndarray, probe: Probe | Case, index: int) -> Difference:
        if isinstance(probe, Case):
            return probe.expected[index].compare(got, self.manifest.outputs[index])
        assert self.judge
        return self.judge(got, probe, index)

    def _rows(self, results: Sequence[_Result]) -> list[Row]:
        ways: dict[tuple[str, str, str], list[_Result]] = {}
        for result in results:
            ways.setdefault((result.runner, result.mode, result.output), []).append(result)
        all_empty = all(0 in spec.shape for spec in self.manifest.outputs)  # so that their shapes say everything
        anything_finite = all_empty or any(result.difference.finite for result in results)
        failures: dict[_Result, str] = {}
        for peers in ways.values():
            differences = [peer.difference for peer in peers]
            reasons = self.criterion.failures(differences)
            # One output may rightly be a mask that is all infinite, but not all NaN.
            vacuous = not anything_finite or any(difference.nans for difference in differences)
            if vacuous and not any(reasons) and not any(difference.finite for difference in differences):
                reasons = [_NOTHING_FINITE] * len(peers)
            failures.update(zip(peers, reasons, strict=True))
        return [self._row(result, failures[result]) for result in results]

    def _row(self, result: _Result, failure: str) -> Row:
        difference = result.difference
        return Row(
            result.probe.batch,
            result.probe.length,
            result.runner,
            result.mode,
            result.output,
            difference.error,
            difference.relative,
            difference.top1,
            difference.kl,
            first_step=None if self.limit is None else difference.first_step_over(self.limit),
            failure=failure,
            inputs=result.probe.kind if isinstance(result.probe, Probe) else "",
        )

    def _compare_layers(self, original: "Original", results: Sequence[_Result]) -> None:
        """An error that is small at the outputs, behind a residual, is large at the module that makes it."""
        from seqx.parity import layers

        judge = self.judge
        assert judge
        for runner in dict.fromkeys(result.runner for result in results):
            failed = [
                result.probe
                for result, row in zip(results, self.report.rows, strict=True)
                if row.runner == runner and not row.passed and (row.mode == ONE_PASS or self.manifest.step_batch)
                if isinstance(result.probe, Probe)
            ]
            probe = layers.largest_affordable(
                self.manifest, [p for p in self.probes if p in failed] or failed[:1] or self.probes
            )
            self.progress(f"Comparing modules at batch {probe.batch}, length {probe.length} ({runner})")
            taps = layers.affordable_taps(self.manifest, probe)
            outputs = {spec.name for spec in self.manifest.outputs} | {spec.present for spec in self.manifest.states}
            try:
                graph = with_outputs(self.file.path, sorted({tap.value for tap in taps} - outputs))
                engine = OnnxEngine(
                    self.file, self.device, self.threads, runner == "kernels", graph, stock=runner == "stock"
                )
                values = layers.tapped_values(engine, taps, probe)
            except Exception as error:  # if the graph itself does not run, the rows say so
                self.report.notes.append(f"No module was compared ({runner}). {cause_of(error)}")
                continue
            differences = layers.compare_modules(original, values, probe)
            if any(map(judge.may_be_rounding, differences.values())) and judge.precise:
                for tap, double in layers.compare_modules(judge.precise, values, probe).items():
                    if tap in differences and judge.may_be_rounding(differences[tap]):
                        differences[tap] = judge.better(differences[tap], double)
            for tap, difference in differences.items():
                step = None if self.limit is None else difference.first_step_over(self.limit)
                passed = self.limit is None or difference.within(self.limit)
                self.report.layers.append(Layer(tap.module, runner, difference.relative, step, passed))
            if not differences:
                self.report.notes.append(f"No module was compared ({runner}): none gives a tensor like the file's.")
            del engine, values


def _repeats(original: "Original", probe: Probe) -> bool:
    pairs = zip(original(*probe.inputs), probe.expected, strict=True)
    differences = [compare(again, first) for again, first in pairs]
    return all(difference.problem or difference.within(1e-5) for difference in differences)


def _curve(result: _Result, named: bool) -> Curve:
    errors = np.asarray(result.difference.by_step) / result.difference.scale
    stride = -(-len(errors) // _CURVE_POINTS)
    largest = np.maximum.reduceat(errors, np.arange(0, len(errors), stride))
    label = f"{result.runner}, {result.mode}"
    return Curve(f"{result.output}: {label}" if named else label, stride, tuple(float(f"{e:.3g}") for e in largest))
