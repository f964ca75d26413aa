"""Small changes to an ONNX graph as it loads. The file stays as it is, and its weights are not copied."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from seqx.runtime import wire
from seqx.runtime.manifest import Head
from seqx.runtime.onnx_wire import (
    ENTRY_KEY,
    ENTRY_VALUE,
    GRAPH_INITIALIZER,
    GRAPH_NODE,
    GRAPH_OUTPUT,
    MODEL_GRAPH,
    NODE_INPUT,
    NODE_OUTPUT,
    NODE_TYPE,
    TENSOR_DIMS,
    TENSOR_EXTERNAL,
    TENSOR_LOCATION,
    TENSOR_NAME,
    TENSOR_RAW,
    TENSOR_TYPE,
    VALUE_NAME,
    mapped,
    nodes,
)
from seqx.runtime.wire import Data, Field, delimited, integer

_INT64, _EXTERNAL = 7, 1

_LARGE_TENSOR = 1 << 16
_HEAD_INPUT = b"seqx.last_step"

ORT_VERSION = tuple(map(int, re.findall(r"\d+", ort.__version__)[:3]))
# From this version, a graph given as bytes can name the folder that holds its weights.
CAN_REFER_TO_FILES = ORT_VERSION >= (1, 21)


def with_outputs(path: Path, values: Sequence[str]) -> bytes:
    """The model, with more of its values as outputs."""
    outputs = b"".join(delimited(GRAPH_OUTPUT, delimited(VALUE_NAME, value.encode())) for value in values)
    with mapped(path) as data:
        return _rewrite(data, path, {}, outputs)


def with_last_step_head(path: Path, head: Head, time_axis: int) -> bytes | None:
    """A streamable model whose head sees only the last step of a chunk. None if the graph no longer has that head.

    `time_axis` counts from the end. ONNX Runtime runs every node whatever is fetched, so the graph must change.
    """
    hidden, first = head.input.encode(), head.first.encode()
    with mapped(path) as data:
        node = next((node for node in nodes(data) if first in node.outputs and hidden in node.inputs), None)
        if node is None:
            return None
        rewired = b"".join(
            delimited(NODE_INPUT, _HEAD_INPUT)
            if field.number == NODE_INPUT and data[field.start : field.end] == hidden
            else data[field.first : field.end]
            for field in wire.fields(data, node.field)
        )
        bounds = {b"seqx.from": -1, b"seqx.to": 2**63 - 1, b"seqx.axis": time_axis}
        cut = b"".join(delimited(NODE_INPUT, name) for name in (hidden, *bounds))
        cut += delimited(NODE_OUTPUT, _HEAD_INPUT) + delimited(NODE_TYPE, b"Slice")
        constants = b"".join(_constant(name, value) for name, value in bounds.items())
        return _rewrite(
            data, path, {node.field: delimited(GRAPH_NODE, cut) + delimited(GRAPH_NODE, rewired)}, constants
        )


def _rewrite(data: Data, path: Path, replaced: dict[Field, bytes], added: bytes) -> bytes:
    def edited(field: Field) -> bytes:
        if CAN_REFER_TO_FILES and field.number == GRAPH_INITIALIZER and field.end - field.start > _LARGE_TENSOR:
            return delimited(GRAPH_INITIALIZER, _by_reference(data, field, path))
        return replaced.get(field) or data[field.first : field.end]

    return b"".join(
        delimited(MODEL_GRAPH, b"".join(map(edited, wire.fields(data, field))) + added)
        if field.number == MODEL_GRAPH
        else data[field.first : field.end]
        for field in wire.fields(data)
    )


def _by_reference(data: Data, tensor: Field, path: Path) -> bytes:
    """The same tensor, with its bytes given as external data that lies inside the model's own file."""
    kept, reference = b"", b""
    for field in wire.fields(data, tensor):
        if field.number == TENSOR_RAW:
            place = {"location": path.resolve().name, "offset": field.start, "length": field.end - field.start}
            for key, value in place.items():
                entry = delimited(ENTRY_KEY, key.encode()) + delimited(ENTRY_VALUE, str(value).encode())
                reference += delimited(TENSOR_EXTERNAL, entry)
            reference += integer(TENSOR_LOCATION, _EXTERNAL)
        else:
            kept += data[field.first : field.end]
    return kept + reference


def _constant(name: bytes, value: int) -> bytes:
    tensor = integer(TENSOR_DIMS, 1) + integer(TENSOR_TYPE, _INT64) + delimited(TENSOR_NAME, name)
    return delimited(GRAPH_INITIALIZER, tensor + delimited(TENSOR_RAW, struct.pack("<q", value)))
