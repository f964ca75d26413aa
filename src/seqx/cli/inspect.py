"""seqx inspect"""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from seqx.cli.options import AsJson, ModelPath
from seqx.cli.terminal import in_bytes, say, say_table

if TYPE_CHECKING:
    from seqx.runtime.manifest import Input, Manifest, Output, State
    from seqx.runtime.model_file import ModelFile


def inspect(model: ModelPath, as_json: AsJson = False) -> None:
    """Show a file's inputs, states, limits and fused ops."""
    from seqx.runtime.device import CPU
    from seqx.runtime.engine import kernel_library
    from seqx.runtime.model_file import read_model_file
    from seqx.runtime.stock.rewriting import has_stock_form

    file = read_model_file(model)
    manifest = file.manifest
    if as_json:
        say(manifest.to_json())
        return
    say(_heading(file))
    _section("Inputs", [(*_typed(spec), _ids(spec)) for spec in manifest.inputs])
    _section("Outputs", [(*_typed(spec), "logits" if spec.logits else "") for spec in manifest.outputs])
    _section("Rate and delay", _timing(manifest))
    _section("States (past.NAME in, present.NAME out)", [(*_typed(spec), _start(spec)) for spec in manifest.states])
    _section("End tokens", [[_end_tokens(manifest)]] if manifest.end_tokens else [])
    _section("Chat", [["has a template for seqx chat"]] if manifest.chat else [])
    _section("Limits", [[line] for line in _limits(manifest)])
    _section("Fused" if file.fused else "Recognised, and written as standard ops", [[line] for line in manifest.fused])
    _section("Not fused", [[line] for line in manifest.unfused])
    _section("Programs", [[line] for line in _programs(file)])
    _section("Quantisation", [[key, str(value)] for key, value in (manifest.quantization or {}).items()])
    _section("Notes", [[line] for line in manifest.notes])
    if not file.fused:
        say("\nThe file holds standard ops only.")
    elif library := kernel_library():
        say(f"\nFused ops run on the kernels in {library}")
    elif has_stock_form(file, CPU):
        say("\nThis installation has no kernel library, so quantised products run on ONNX Runtime's integer ops.")
    else:
        say("\nThis installation has no kernel library, so fused ops run on their portable definitions.")


def say_overview(path: Path) -> None:
    """The few lines of `inspect` that matter most."""
    from seqx.runtime.model_file import read_model_file

    file = read_model_file(path)
    manifest = file.manifest
    say(_heading(file))
    fused = Counter(line.rpartition(": ")[2] for line in manifest.fused)
    rows = [("input", " ".join(_typed(spec))) for spec in manifest.inputs]
    rows += [("output", " ".join(_typed(spec))) for spec in manifest.outputs]
    rows += _timing(manifest)
    rows += [("fused", ", ".join(f"{count} {op}" for op, count in fused.items()))] if file.fused else []
    rows += [("not fused", line) for line in manifest.unfused[:3]]
    rows += [("", f"and {len(manifest.unfused) - 3} more: see seqx inspect")] if manifest.unfused[3:] else []
    rows += [("programs", line) for line in _programs(file)[:3]]
    rows += [("end tokens", _end_tokens(manifest))] if manifest.end_tokens else []
    rows += [("chat", "has a template for seqx chat")] if manifest.chat else []
    rows += [("limit", line) for line in _limits(manifest)]
    say_table([*rows, *(("note", line) for line in manifest.notes)], indent="  ")


def _programs(file: "ModelFile") -> list[str]:
    from seqx.runtime.engine import kernel_library
    from seqx.runtime.programs.report import loops_of

    loops = loops_of(file.path) if file.manifest.unfused and not file.torchscript and kernel_library() else []
    native = sum(obstacle is None for _, obstacle in loops)
    lines = [f"{native} of {len(loops)} unfused loops run natively on the CPU"] if loops else []
    return lines + [f"{module}: its loop does not, because {obstacle}" for module, obstacle in loops if obstacle]


def _heading(file: "ModelFile") -> str:
    path, manifest, size = file.path, file.manifest, file.size
    states = f"{len(manifest.states)} state{'' if len(manifest.states) == 1 else 's'}"
    if not manifest.streamable:
        return f"{path} ({in_bytes(size)}): whole sequences only"
    way = f"one {'hop' if manifest.hop else 'step'} a call" if manifest.step_batch else "streams"
    return f"{path} ({in_bytes(size)}): {way}, with {states}"


def _timing(manifest: "Manifest") -> list[tuple[str, str]]:
    def steps(count: float, of_inputs: float) -> str:
        lasts = f" ({1000 * of_inputs / manifest.sample_rate:.4g} ms)" if manifest.sample_rate and count else ""
        return f"{count} step{'' if count == 1 else 's'}{lasts}"

    if not (hop := manifest.hop):
        return []
    rows = [("hop", steps(hop, hop))]
    rows += [("lead", f"{steps(manifest.lead, manifest.lead)} before the first")] if manifest.lead else []
    rows += [("first calls", f"{', '.join(map(str, manifest.first_calls))} hops")] if manifest.first_calls else []
    for spec in manifest.outputs:
        (more, fewer), name = spec.rate, f" of {spec.name}" if manifest.outputs[1:] else ""
        rows.append((f"rate{name}", f"{more} out for every {fewer} in, or {manifest.per_hop(spec)} a hop"))
        rows.append((f"delay{name}", steps(spec.delay, spec.delay * fewer / more)))
    return rows


def _limits(manifest: "Manifest") -> list[str]:
    from seqx.runtime.manifest import BATCH, TIME

    timed, batched = manifest.has_axis(TIME), manifest.has_axis(BATCH)
    steps, rows = manifest.fixed_length, manifest.step_batch or manifest.fixed_batch
    limits = [
        (manifest.no_stream_reason, f"does not stream: {manifest.no_stream_reason}"),
        (timed and steps, f"exactly {steps} steps"),
        (not steps and manifest.min_length > 1, f"at least {manifest.min_length} steps"),
        (not steps and manifest.max_length, f"at most {manifest.max_length} steps"),
        (manifest.remainder_rule, f"a length that is {manifest.remainder_rule}"),
        (batched and rows, f"a batch of exactly {rows}"),
        (not rows and manifest.min_batch > 1, f"a batch of at least {manifest.min_batch}"),
        (not rows and manifest.max_batch, f"a batch of at most {manifest.max_batch}"),
    ]
    return [line for applies, line in limits if applies]


def _end_tokens(manifest: "Manifest") -> str:
    return ", ".join(map(str, manifest.end_tokens))


def _typed(spec: "Input | Output | State") -> tuple[str, str]:
    return spec.name, f"{spec.dtype}[{','.join(map(str, spec.shape))}]"


def _ids(spec: "Input") -> str:
    return f"ids 0 to {spec.vocabulary - 1}" if spec.vocabulary else ""


def _start(state: "State") -> str:
    return "starts at values in the manifest" if isinstance(state.initial, tuple) else f"starts at {state.initial:g}"


def _section(title: str, rows: Iterable[Sequence[str]]) -> None:
    if rows := list(rows):
        say(f"\n{title}")
        say_table(rows, indent="  ")
