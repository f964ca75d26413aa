"""The genai target: the graph under the names that onnxruntime-genai looks for, and its configuration."""

import json
import shutil
from pathlib import Path
from typing import Any

import onnx_ir as ir

from seqx.deploy.folder import copy_templates, write_readme
from seqx.deploy.genai_graph import IDS, LOGITS, adapt
from seqx.deploy.model import MODEL_NAME, Model
from seqx.errors import InputError
from seqx.onnx_file import save_onnx
from seqx.runtime.engine import kernel_library
from seqx.runtime.manifest import BATCH, TIME, Output

_DEFAULT_LENGTH = 2048  # of a generator, and of a cache, which is copied whole at each step
_LONGEST = 1 << 20  # stands for no limit


def write(model: Model, folder: Path) -> list[str]:
    manifest, logits = model.manifest, _logits(model)
    cached = any(state.in_place for state in manifest.states)
    context = min(manifest.max_length or (_DEFAULT_LENGTH if cached else _LONGEST), _LONGEST)
    notes = ["onnxruntime-genai runs it one sequence at a time, with no beam search."]
    if cached and not manifest.max_length:
        notes.append(f"Its cache holds {context} tokens. For another size, export with --max-length.")
    library = kernel_library() if model.file.fused else None
    if library:
        shutil.copyfile(library, folder / library.name)
        notes.append(f"{library.name} is this machine's. The README says how to run on another kind.")
    if model.weight_files:  # refuses those that are missing
        notes.append("Keep the .data file beside the model.")
    graph = ir.load(model.file.path, format="protobuf")
    adapt(graph, manifest, logits, context)
    save_onnx(graph, folder / MODEL_NAME)
    config = _config(int(logits.shape[-1]), manifest.end_tokens, context, library)
    (folder / "genai_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    model.copy_tokenizer(folder / "tokenizer.json")
    copy_templates(folder, "genai/example.py")
    write_readme(folder, "genai")
    return notes


def _logits(model: Model) -> Output:
    manifest, path = model.manifest, model.file.path
    if model.logits is None:
        raise InputError(f"onnxruntime-genai runs language models that stream, and {path} is not one.")
    if manifest.step_batch:
        raise InputError(f"onnxruntime-genai feeds a prompt whole, and {path} takes one step. Export without --step.")
    logits = manifest.outputs[model.logits]
    if manifest.inputs[0].shape != (BATCH, TIME) or logits.shape[:-1] not in ((BATCH, TIME), (BATCH, 1)):
        raise InputError("onnxruntime-genai needs ids of shape [batch, time], and logits of [batch, time, vocabulary].")
    return logits


def _config(vocabulary: int, end_tokens: tuple[int, ...], context: int, library: Path | None) -> dict[str, Any]:
    options: dict[str, Any] = {"provider_options": []} | ({"custom_ops_library": library.name} if library else {})
    decoder = {
        "filename": MODEL_NAME,
        "session_options": options,
        "inputs": {
            "input_ids": IDS,
            "past_conv_names": "past_key_values.%d.conv_state",
            "past_recurrent_names": "past_key_values.%d.recurrent_state",
        },
        "outputs": {
            "logits": LOGITS,
            "present_conv_names": "present.%d.conv_state",
            "present_recurrent_names": "present.%d.recurrent_state",
        },
    }
    # The id after the model's own is the one that is never chosen.
    tokens = {"vocab_size": vocabulary + 1, "eos_token_id": end_tokens or vocabulary, "pad_token_id": vocabulary}
    return {
        "model": {"type": "decoder", "context_length": context, **tokens, "decoder": decoder},
        "search": {"max_length": min(context, _DEFAULT_LENGTH), "do_sample": False},
    }
