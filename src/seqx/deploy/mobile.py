"""The mobile target: the model in ONNX Runtime's own format, the operators that it needs, and a C example."""

import logging
from pathlib import Path

import onnxruntime as ort

from seqx.deploy.c_example import write_c_example
from seqx.deploy.folder import write_readme
from seqx.deploy.model import TOKENIZER_NAME, Model
from seqx.errors import InputError
from seqx.runtime.engine import reason

_ORT_NAME, _OPERATORS_NAME = "model.ort", "required_operators.config"
_FATAL_ONLY = 4


def write(model: Model, folder: Path) -> list[str]:
    model.require_one_file("mobile")
    _convert(model.file.path, folder / _ORT_NAME)
    _list_operators(folder / _ORT_NAME, folder / _OPERATORS_NAME)
    model.copy_tokenizer(folder / TOKENIZER_NAME)
    write_readme(folder, "mobile", f"mobile-{model.usage}", *write_c_example(model, folder, _ORT_NAME, None))
    notes = [f"ONNX Runtime {ort.__version__} wrote {_ORT_NAME}. Build the app with that release or a later one."]
    if model.manifest.quantization:
        notes.append(f"{_ORT_NAME} holds the quantised weights unpacked, so it is larger than the file it came from.")
    return notes


def _convert(source: Path, path: Path) -> None:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The next level would fix layouts that suit only this machine's CPU.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    try:
        ort.InferenceSession(str(source), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise InputError(f"ONNX Runtime cannot convert {source}: {reason(error)}") from error


def _list_operators(model: Path, path: Path) -> None:
    from onnxruntime.tools.ort_format_model import create_config_from_models

    logging.getLogger("ort_format_model.utils").disabled = True  # it would announce the draft's path
    create_config_from_models([model], path, enable_type_reduction=True)
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
    path.write_text("".join(line for line in lines if not line.startswith("#")), encoding="utf-8")
