"""`seqx.export`: capture, optimise, make stateful, write, check, and only then put the file in place."""

import gc
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from seqx.calling.precision import widened
from seqx.calling.preserving import preserved
from seqx.errors import CheckError, ExportError, InputError, SeqxError
from seqx.exporter import describe
from seqx.exporter.calls.capturing import capture_calls
from seqx.exporter.calls.carrying import Carry
from seqx.exporter.calls.plan import plan_calls
from seqx.exporter.capture.capture import Captured, capture
from seqx.exporter.capture.fixed_sizes import capture_widest
from seqx.exporter.capture.obstacles import listing_obstacles
from seqx.exporter.capture.remainders import as_assumed
from seqx.exporter.emit.onnx_model import OPSETS, OnnxOptions, to_onnx
from seqx.exporter.emit.torchscript import save_torchscript
from seqx.exporter.example import Example, TimeAxis
from seqx.exporter.faults import explaining_faults
from seqx.exporter.ir.dims import BATCH, TIME
from seqx.exporter.ir.flow import NotStreamable
from seqx.exporter.ir.node import workspace
from seqx.exporter.ir.rewrite import Graph
from seqx.exporter.optimize import optimize
from seqx.exporter.passes.keep_last_step import keep_last_step
from seqx.exporter.passes.reject_negative_ids import reject_negative_ids
from seqx.exporter.passes.softmax.fuse_softmax import fuse_softmax
from seqx.exporter.short_sequences import length_with_another_answer
from seqx.exporter.stages import run
from seqx.exporter.streaming.with_state import with_state
from seqx.idioms import stand_ins
from seqx.onnx_file import save_onnx
from seqx.parity import cases
from seqx.parity.checker import check
from seqx.parity.original import Original
from seqx.parity.report import Report
from seqx.quantization.modes import choose_mode
from seqx.quantization.pipeline import quantize_draft
from seqx.quantization.report import QuantizationReport
from seqx.runtime.chat_settings import ChatSettings
from seqx.runtime.files import PathLike, replacing
from seqx.runtime.inputs import require_batch
from seqx.runtime.manifest import METADATA_KEY, Manifest
from seqx.runtime.model_file import read_manifest
from seqx.runtime.size_limits import SizeLimits

_SHORT = "it treats a sequence of length {} otherwise than the start of a longer one"


@dataclass(frozen=True)
class ExportResult:
    path: Path
    manifest: Manifest
    report: Report  # of the float32 file
    quantization: QuantizationReport | None = None


def export(
    model: torch.nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    step: bool = False,
    stateless: bool = False,
    last_only: bool = False,
    format: str = "onnx",
    opset: int = OPSETS[0],
    time_axis: TimeAxis = 1,
    max_length: int | None = None,
    batch: int = 1,
    outputs: Sequence[str] | None = None,
    carry: Carry = None,
    call_length: int | None = None,
    sample_rate: int | None = None,
    inline: bool = False,
    tolerance: float | None = None,
    notes: Sequence[str] = (),
    synthetic: bool = False,
    end_tokens: Sequence[int] = (),
    chat: ChatSettings | None = None,
    quantize: str | None = None,
    data: PathLike | None = None,
    budget: float | None = None,
    tokenizer: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
) -> ExportResult:
    """Export a model to one file that takes any batch, length and chunking, and check it against the model.

    `example_inputs` is a tuple of positional arguments or a dict of keyword arguments. `time_axis` is one axis for all
    inputs, or None if only the batch varies, or maps input names to an axis, to None, or to a shape such as
    `("batch", "time", 64)`. A size that cannot vary is fixed at the example's, and the manifest's notes say why.
    `step` makes a graph for one step of exactly `batch` rows. `inline` leaves only standard ops. `outputs` names those
    to keep. `synthetic` says that the example's values are random, and `notes` are added to the manifest.
    A model that keeps state between calls is exported as the stream that it is, from the state that it holds now.
    `carry` names the arguments that take what the last call returned, and `call_length` sets the steps in each call.
    `sample_rate` is that of a waveform input, in hertz.
    `end_tokens` are the ids at which generation stops, and `chat` is what `seqx chat` needs.
    `quantize` is a mode of `seqx.quantize`, which then also gets `data`, `budget` and `tokenizer`.
    If the check fails, this raises `CheckError` and leaves `path` as it was. A `tolerance` for it is kept in the file.
    """
    if quantize is not None:
        unquantized: dict[str, Any] = dict(locals()) | dict.fromkeys(("quantize", "data", "budget", "tokenizer"))
        del unquantized["path"]
        settings = {"data": data, "budget": budget, "inline": inline, "progress": progress}
        return export_quantized(
            lambda draft: (export(path=draft, **unquantized), tokenizer), path, quantize, format, **settings
        )
    _validate(model, step, stateless, format, opset, max_length, batch)
    if (data, budget, tokenizer) != (None, None, None):
        raise InputError("The data, the budget and the tokenizer are for quantisation. Choose a mode to quantize to.")
    if tolerance is not None and not 0 < tolerance < 1:
        raise InputError(f"The tolerance is a share of the largest output, between 0 and 1, not {tolerance}.")
    if sample_rate is not None and (type(sample_rate) is not int or sample_rate < 1):
        raise InputError(f"The sample rate is a whole number of hertz, not {sample_rate!r}.")
    if not isinstance(chat, ChatSettings | None):
        raise InputError(f"chat must be a seqx.runtime.chat.ChatSettings, not a {type(chat).__name__}.")
    end_tokens = _token_ids(end_tokens)
    onnx_opset = opset if format == "onnx" else None
    announce = progress or (lambda stage: None)
    with explaining_faults(), widened(model) as converted, preserved(model) as guard, replacing(path) as draft:
        plan = plan_calls(model, example_inputs, time_axis, max_length, carry, call_length)
        if not plan.example.varies(TIME.name) and (step or last_only or max_length):
            raise InputError("No input has a time axis, so there is no step, last step or maximum length to ask for.")

        def captured_from(
            called: torch.nn.Module, example: Example, longest: int | None, why_vary: str
        ) -> tuple[Example, Captured]:
            with listing_obstacles(called, example, outputs, guard, onnx_opset):
                return capture_widest(
                    called,
                    example,
                    lambda sized: capture(called, sized, outputs, guard, synthetic, longest, step, onnx_opset),
                    guard,
                    why_vary or _why_length_must_vary(example, step, last_only, synthetic, max_length),
                )

        def streams(example: Example, captured: Captured) -> bool:
            with as_assumed(captured) as found:
                graph, why_not = optimize(found.graph, kernels=False), _why_whole_only(example, found, False)
                manifest = _manifest(graph, found, example, synthetic, False, max_length)
                return _with_state(graph, manifest, why_not, False, found.limits.assumed is not None)[1].streamable

        def checked(manifest: Manifest) -> Report:
            return check(draft, Original(model, manifest, example.named), quick=True, progress=progress)

        with workspace(), ExitStack() as stack:
            announce("Capturing the model")
            with stand_ins.recording() as usage:
                example, captured = capture_calls(model, plan, max_length, captured_from, streams)
            announce("Fusing and finding the state")
            captured = stack.enter_context(as_assumed(captured))
            graph = optimize(captured.graph, kernels=format == "onnx")
            manifest = _manifest(graph, captured, example, synthetic, last_only, max_length)
            manifest = replace(
                manifest, notes=tuple(dict.fromkeys((*notes, *converted, *usage.notes, *manifest.notes)))
            )
            manifest = replace(
                manifest, step_batch=batch if step else None, tolerance=tolerance, sample_rate=sample_rate
            )
            require_batch(replace(manifest, step_batch=None), manifest.fitted_batch(1))
            manifest = _with_end_tokens(replace(manifest, chat=chat), end_tokens)
            graph = run(keep_last_step, graph) if last_only else graph
            kernels = format == "onnx" and not (step or inline)
            whole, whole_only = manifest, _why_whole_only(example, captured, stateless)
            stateful, manifest = _with_state(graph, whole, whole_only, kernels, captured.limits.assumed is not None)
            announce("Recording parity cases")
            original = Original(model, manifest, example.named)
            manifest = replace(manifest, cases=cases.record(original, manifest))
            announce("Writing the file")
            sizes = {BATCH: batch, TIME: 1, **describe.step_capacities(stateful, manifest)} if step else {}
            options = OnnxOptions(captured.opset, inline, sizes) if captured.opset else None
            manifest = _write(model, stateful, manifest, options, draft)
            if length := length_with_another_answer(draft, original):
                manifest = _write(model, graph, _without_state(manifest, _SHORT.format(length)), options, draft)
            report = checked(manifest) if manifest.hop else None
            if report is not None and not report.passed and not step:
                whole = _without_state(replace(whole, cases=manifest.cases), "its stream failed the check")
                manifest, report = _write(model, graph, whole, options, draft), None
        report = checked(manifest) if report is None else report
        if not report.passed:
            summary = report.summary().replace(str(draft), str(path))
            raise CheckError(f"The export disagrees with the model, so {path} was not written.\n{summary}")
    return ExportResult(Path(path), manifest, replace(report, file=str(path)))


def export_quantized(
    write: Callable[[Path], tuple[ExportResult, PathLike | None]],
    path: PathLike,
    mode: str,
    format: str,
    **settings: Any,
) -> ExportResult:
    """`write` exports in float32 to the path that it gets, and names the tokenizer. What it loaded is then freed."""
    if choose_mode(mode, settings["budget"]) and format != "onnx":
        raise InputError("Only ONNX files can be quantised.")
    with explaining_faults(), replacing(path) as draft:
        try:
            result, tokenizer = write(draft)
        except SeqxError as error:
            error.args = (str(error).replace(str(draft), str(path)),)
            raise
        gc.collect()
        quantization = quantize_draft(draft, Path(path), mode, tokenizer=tokenizer, **settings)
        manifest = read_manifest(draft)
    return ExportResult(Path(path), manifest, replace(result.report, file=str(path)), quantization)


def _validate(
    model: Any, step: bool, stateless: bool, format: str, opset: int, max_length: int | None, batch: int
) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"seqx exports a torch.nn.Module, not a {type(model).__name__}.")
    if format not in ("onnx", "torchscript"):
        raise InputError(f"The format is onnx or torchscript, not {format!r}.")
    if opset not in OPSETS:
        raise InputError(f"The opset is {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    if step and stateless:
        raise InputError("A step graph needs its state. Choose either step or stateless.")
    if batch < 1 or (max_length is not None and max_length < 1):
        raise InputError("The batch and the maximum length are at least 1.")
    if {weight.dtype for weight in model.parameters() if weight.is_floating_point()} == {torch.float64}:
        raise InputError(
            "The model is float64. A file's layers compute in float32, which would round its weights and its results. "
            "If that is precise enough, export `model.float()`."
        )
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise InputError(f"{name} has no values: it is on the meta device. Load the weights first.")


def _why_length_must_vary(
    example: Example, step: bool, last_only: bool, synthetic: bool, max_length: int | None
) -> str:
    if synthetic:
        return "To fix the length instead, write it in place of `time` in --input, or give an --example of that length."
    if step or last_only or max_length not in (None, example.size(TIME.name)):
        option = "step" if step else "last_only" if last_only else "max_length"
        return f"Without the option {option}, the length would be fixed at the example's."
    return ""


def _why_whole_only(example: Example, captured: Captured, stateless: bool) -> str:
    """A known reason why it must not stream, if there is one."""
    if stateless:
        return "it was exported as stateless"
    if not example.varies(TIME.name):
        return (
            "its length is fixed" if any(TIME.name in spec.shape for spec in example.inputs) else "it has no time axis"
        )
    return _SHORT.format(1) if captured.one_step_differs else ""


def _token_ids(given: Any) -> tuple[int, ...]:
    try:
        ids = list(given) if isinstance(given, Iterable) else [given]
        if not isinstance(given, str | bytes) and not any(isinstance(token, bool) or token < 0 for token in ids):
            return tuple(dict.fromkeys(map(operator.index, ids)))
    except (TypeError, ValueError):
        pass
    raise InputError(f"end_tokens must be token ids, which are whole numbers of at least 0, not {given!r}.")


def _with_end_tokens(manifest: Manifest, ids: Sequence[int]) -> Manifest:
    """A configuration often keeps its class's default end token, which a smaller vocabulary lacks."""
    widths = [spec.shape[-1] for spec in manifest.outputs if spec.logits]
    width = max((size for size in widths if isinstance(size, int)), default=math.inf)
    notes = (f"The end token {token} is left out: the model scores only {width}." for token in ids if token >= width)
    return replace(manifest, end_tokens=tuple(token for token in ids if token < width), notes=(*manifest.notes, *notes))


def _manifest(
    graph: Graph, captured: Captured, example: Example, synthetic: bool, last_only: bool, max_length: int | None
) -> Manifest:
    limits = captured.limits
    if max_length and not limits.fitted_length(1) <= max_length <= (limits.max_length or max_length):
        raise ExportError("\n".join([f"The model cannot take {max_length} steps.", *limits.notes]))
    limits = replace(limits, max_length=max_length or limits.max_length)
    inputs = describe.inputs_of(graph, example, synthetic)
    fused, unfused = describe.fusions_of(graph)
    return Manifest(
        inputs,
        describe.outputs_of(graph, captured.routes, inputs, last_only),
        **{field.name: getattr(limits, field.name) for field in fields(SizeLimits)},
        context=describe.context_of(graph),
        fused=fused,
        unfused=unfused,
        notes=(*captured.notes, *limits.notes, *describe.unrolled_loops(captured.graph)),
        adjustments=captured.adjustments,
        fixed_arguments=example.fixed_arguments,
        calls=captured.calls,
    )


def _with_state(
    graph: Graph, manifest: Manifest, whole_only: str, kernels: bool, assumes_remainder: bool
) -> tuple[Graph, Manifest]:
    if whole_only:
        return graph, _without_state(manifest, whole_only)
    try:
        graph, manifest = with_state(graph, manifest, kernels, assumes_remainder)
    except NotStreamable as reason:
        return graph, _without_state(manifest, str(reason))
    states = describe.states_of(graph, describe.step_capacities(graph, manifest) if manifest.step_batch else {})
    version = 2 if manifest.hop or any(state.cache_axis != 1 or state.window for state in states) else 1
    return graph, replace(manifest, states=states, format_version=version)


def _without_state(manifest: Manifest, reason: str) -> Manifest:
    if manifest.step_batch:
        raise ExportError(f"This model has no one-step form: {reason}. Export it without --step.") from None
    return replace(manifest, streamable=False, no_stream_reason=reason, states=())


def _write(
    model: torch.nn.Module, graph: Graph, manifest: Manifest, options: OnnxOptions | None, path: Path
) -> Manifest:
    """With no options, the file is TorchScript. Returns the manifest as it was written."""
    graph = run(reject_negative_ids, graph)
    if options is None:
        save_torchscript(graph, manifest, path)
    else:
        if not (options.inline or options.step_sizes):
            graph = run(fuse_softmax, graph)
            manifest = replace(manifest, fused=describe.with_softmax(manifest.fused, graph))
        names = {weight.data_ptr(): name for name, weight in (*model.named_buffers(), *model.named_parameters())}
        onnx_model, taps = to_onnx(graph, manifest, names, options)
        onnx_model.metadata_props[METADATA_KEY] = replace(manifest, taps=taps).to_json()
        save_onnx(onnx_model, path)
    return read_manifest(path)
