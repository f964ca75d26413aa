"""Export unmodified PyTorch sequence models to fast, stateful, verified ONNX."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqx.errors import CheckError, ExportError, InputError, SeqxError

if TYPE_CHECKING:
    from seqx.exporter.pipeline import export
    from seqx.parity.checker import check
    from seqx.quantization.pipeline import quantize
    from seqx.runtime.chat import Chat
    from seqx.runtime.session import Session

__all__ = ["Chat", "CheckError", "ExportError", "InputError", "SeqxError", "Session", "check", "export", "quantize"]

# ONNX Runtime's official builds report their use to Microsoft, unless this is set before they start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Loaded on first use, so that a device with no torch can import the runtime.
_HOMES = {
    "Chat": "seqx.runtime.chat",
    "Session": "seqx.runtime.session",
    "check": "seqx.parity.checker",
    "export": "seqx.exporter.pipeline",
    "quantize": "seqx.quantization.pipeline",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("seqx.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'seqx' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
