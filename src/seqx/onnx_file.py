"""Saves and loads an ONNX model one weight at a time. Protobuf's own way holds two more copies of all of them."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from seqx.runtime.files import weights_beside
from seqx.runtime.graph_edits import with_outputs
from seqx.runtime.heads import find_heads
from seqx.runtime.manifest import METADATA_KEY, Manifest
from seqx.runtime.onnx_wire import GRAPH_INITIALIZER, MODEL_GRAPH, TENSOR_RAW
from seqx.runtime.wire import header

_LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the parser
_SMALL = 1024  # bytes; shape inference needs such tensors in the file itself

_Weights = list[tuple[onnx.TensorProto, ir.TensorProtocol]]  # each tensor without its values, and with them


class _Mapped(ir.ExternalTensor):
    """Its pages are in memory only while one of its arrays lives."""

    def numpy(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype.numpy(), "r", self.offset or 0, self.shape.numpy()))

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()


def load_onnx(path: Path) -> ir.Model:
    """Its large weights stay in the file, and are referred to. ONNX Runtime must have accepted that file."""
    model, folder = ir.from_proto(onnx.ModelProto.FromString(with_outputs(path, ()))), path.resolve().parent
    for value in model.graph.initializers.values():
        if isinstance(stub := value.const_value, ir.ExternalTensor):
            place = stub.location, stub.offset, stub.length
            value.const_value = _Mapped(*place, stub.dtype, shape=stub.shape, name=str(stub.name), base_dir=folder)
    return model


def save_onnx(model: ir.Model, path: Path) -> None:
    """Above 2 GB, the weights go to `NAME.data` beside the file.

    A manifest goes last, with what holds for just this graph: its heads, and a hash of it and its weights.
    """
    proto, weights = _without_weights(model)
    large = proto.ByteSize() + sum(tensor.nbytes + stub.ByteSize() + 16 for stub, tensor in weights) > _LARGEST_FILE
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    proto.ClearField("metadata_props")
    digest = hashlib.sha256(proto.SerializeToString())

    def hashed(tensor: ir.TensorProtocol) -> bytes:
        digest.update(data := tensor.tobytes())
        return data

    with path.open("wb") as file:
        if large:
            with weights_beside(path).open("wb") as beside:
                for stub, tensor in weights:
                    beside.seek(-beside.tell() % 2**16, 1)  # aligned for memory mapping on every system
                    place = {"location": weights_beside(path).name, "offset": beside.tell(), "length": tensor.nbytes}
                    stub.external_data.extend(_entries(place))
                    stub.data_location = onnx.TensorProto.EXTERNAL
                    beside.write(hashed(tensor))
                    proto.graph.initializer.append(stub)
            file.write(proto.SerializeToString())
        else:
            graph = proto.graph.SerializeToString()
            proto.ClearField("graph")
            framed = [(_prefix(stub, tensor.nbytes), tensor) for stub, tensor in weights]
            size = len(graph) + sum(len(prefix) + tensor.nbytes for prefix, tensor in framed)
            file.write(proto.SerializeToString() + header(MODEL_GRAPH, size) + graph)
            for prefix, tensor in framed:
                file.write(prefix)
                file.write(hashed(tensor))
    if METADATA_KEY in metadata:
        manifest = Manifest.from_json(metadata[METADATA_KEY])
        manifest = replace(manifest, heads=find_heads(path, manifest), weights_hash=digest.hexdigest())
        metadata[METADATA_KEY] = manifest.to_json()
    with path.open("ab") as file:
        file.write(onnx.ModelProto(metadata_props=_entries(metadata)).SerializeToString())


def _without_weights(model: ir.Model) -> tuple[onnx.ModelProto, _Weights]:
    values = [v for v in model.graph.initializers.values() if v.const_value and v.const_value.nbytes > _SMALL]
    tensors = {value.name: value.const_value for value in values if value.const_value}
    for name in tensors:
        model.graph.initializers.pop(name)  # type: ignore[arg-type]
    try:
        proto = ir.to_proto(model)
    finally:
        for value in values:
            model.graph.register_initializer(value)
    return proto, [
        (onnx.TensorProto(name=n, dims=t.shape.numpy(), data_type=t.dtype.value), t) for n, t in tensors.items()
    ]


def _prefix(stub: onnx.TensorProto, size: int) -> bytes:
    """All of an initializer that comes before its `size` bytes of values."""
    fields = stub.SerializeToString() + header(TENSOR_RAW, size)
    return header(GRAPH_INITIALIZER, len(fields) + size) + fields


def _entries(values: Mapping[str, object]) -> list[onnx.StringStringEntryProto]:
    return [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in values.items()]
