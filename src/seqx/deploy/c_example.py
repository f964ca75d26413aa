"""The C example: a fixed driver, and `model.h`, which holds the manifest as tables."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from seqx.deploy.folder import copy_templates
from seqx.deploy.model import Model
from seqx.runtime.manifest import BATCH, CAPACITY, LENGTH, TIME, Input, Output, State

_AXES = {BATCH: "SEQX_BATCH", TIME: "SEQX_TIME", CAPACITY: "SEQX_CAPACITY"}
_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}


def write_c_example(model: Model, folder: Path, file: str, kernels: str | None) -> list[str]:
    """Returns the sections of the README that describe it."""
    copy_templates(folder, "c/stream.h", "c/stream.c", "c/hops.h", "c/check.c", "c/Makefile")
    (folder / "model.h").write_bytes(_header(model, file, kernels).encode("ascii"))
    sections = ["c", f"c-{model.usage}"]
    if model.logits is None:
        return sections
    copy_templates(folder, "c/generate.c")
    return [*sections, "c-generate"]


def _header(model: Model, file: str, kernels: str | None) -> str:
    manifest = model.manifest
    fields = {
        "input_count": len(manifest.inputs),
        "output_count": len(manifest.outputs),
        "state_count": len(manifest.states),
        "streamable": int(manifest.streamable),
        "step_batch": manifest.step_batch or 0,
        "max_batch": manifest.max_batch or 0,
        "min_length": manifest.min_length,
        "max_length": manifest.max_length or 0,
        "min_batch": manifest.min_batch,
        "length_period": manifest.length_period,
        "takes_remainder": _array(
            "unsigned char", map(int, map(manifest.has_remainder, range(manifest.length_period)))
        ),
        "hop": manifest.hop or 0,
        "lead": manifest.lead,
        "hop_slots": manifest.hop_slots,
        "first_call_count": len(manifest.first_calls),
        "first_calls": _array("int64_t", manifest.first_calls),
        "length_state": [state.name for state in manifest.states].index(LENGTH) if manifest.hop else 0,
        "end_token_count": len(manifest.end_tokens),
        "end_tokens": _array("int64_t", manifest.end_tokens),
        "inputs": _table(map(_input, manifest.inputs)),
        "outputs": _table(_output(spec, manifest.per_hop(spec)) for spec in manifest.outputs),
        "states": _table(map(_state, manifest.states)),
    }
    lines = [
        "/* The model's manifest, as `seqx package` wrote it. */",
        "#pragma once",
        '#include "stream.h"',
        "",
        f"#define MODEL_FILE {_string(file)}",
        f"#define MODEL_KERNELS {_string(f'./{kernels}') if kernels else 'NULL'}",
        *([f"#define MODEL_LOGITS {model.logits}"] if model.logits is not None else []),
        "",
        "static const SeqxManifest model_manifest = {",
        *(f"    .{name} = {value}," for name, value in fields.items()),
        "};",
    ]
    return "\n".join(lines) + "\n"


def _input(spec: Input) -> str:
    least, greatest = map(float, spec.bounds or (0, 0))
    return _tensor(spec, spec.name, vocabulary=spec.vocabulary or 0, least_id=least, greatest_id=greatest)


def _output(spec: Output, per_hop: int) -> str:
    return _tensor(spec, spec.name, per_hop=per_hop, delay=spec.delay, lengths=_array("int64_t", spec.lengths))


def _state(state: State) -> str:
    initial = np.array(state.initial, state.dtype).tobytes()
    return _tensor(
        state,
        state.past,
        present=_string(state.present),
        initial=_array("unsigned char", initial),
        initial_bytes=len(initial),
        in_place=int(state.in_place),
        cache_axis=state.cache_axis,
        window=state.window or 0,
    )


def _tensor(spec: Input | Output | State, name: str, **more: object) -> str:
    sizes = (_AXES.get(size, "SEQX_OTHER") if isinstance(size, str) else size for size in spec.shape)
    fields = {
        "name": _string(name),
        "type": f"SEQX_TYPE({_TYPES.get(spec.dtype, spec.dtype.upper())})",
        "item_bytes": np.dtype(spec.dtype).itemsize,
        "rank": len(spec.shape),
        "shape": _array("int64_t", sizes),
    }
    return "{" + ", ".join(f".{key} = {value}" for key, value in (fields | more).items()) + "}"


def _table(rows: Iterable[str]) -> str:
    body = "".join(f"        {row},\n" for row in rows)
    return f"(const SeqxTensor[]){{\n{body}    }}" if body else "NULL"


def _array(kind: str, values: Iterable[object]) -> str:
    body = ", ".join(map(str, values))
    return f"(const {kind}[]){{{body}}}" if body else "NULL"


def _string(text: str) -> str:
    """A literal that stays one whatever the text holds: all but the plainest characters are octal escapes."""
    plain = (chr(byte) if bytes([byte]).isalnum() or byte in b"._/-" else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'
