"""Saves an ONNX model one weight at a time. Protobuf's own way holds two more copies of all of them."""

from pathlib import Path

import onnx
import onnx_ir as ir

from seqx.runtime.files import weights_beside
from seqx.runtime.wire import header

_LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, less room for the parser
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_SMALL = 1024  # bytes; shape inference needs such tensors in the file itself


def save_onnx(model: ir.Model, path: Path) -> None:
    """Above 2 GB, the weights go to `NAME.data` beside the file."""
    weights = [v for v in model.graph.initializers.values() if v.const_value and v.const_value.nbytes > _SMALL]
    tensors = {value.name: value.const_value for value in weights if value.const_value}
    for name in tensors:
        model.graph.initializers.pop(name)  # type: ignore[arg-type]
    try:
        proto = ir.to_proto(model)
    finally:
        for value in weights:
            model.graph.register_initializer(value)
    stubs = {n: onnx.TensorProto(name=n, dims=t.shape.numpy(), data_type=t.dtype.value) for n, t in tensors.items()}
    if proto.ByteSize() + sum(tensors[n].nbytes + stub.ByteSize() + 16 for n, stub in stubs.items()) > _LARGEST_FILE:
        with weights_beside(path).open("wb") as file:
            for name, stub in stubs.items():
                file.seek(-file.tell() % 2**16, 1)  # aligned for memory mapping on every system
                place = {"location": weights_beside(path).name, "offset": file.tell(), "length": tensors[name].nbytes}
                stub.external_data.extend(onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items())
                stub.data_location = onnx.TensorProto.EXTERNAL
                file.write(tensors[name].tobytes())
        proto.graph.initializer.extend(stubs.values())
        path.write_bytes(proto.SerializeToString())
        return
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    prefixes = {}
    for name, stub in stubs.items():
        fields = stub.SerializeToString() + header(_RAW_DATA, tensors[name].nbytes)
        prefixes[name] = header(_INITIALIZER, len(fields) + tensors[name].nbytes) + fields
    size = len(graph) + sum(len(prefix) + tensors[name].nbytes for name, prefix in prefixes.items())
    with path.open("wb") as file:
        file.write(proto.SerializeToString() + header(_GRAPH, size) + graph)
        for name, prefix in prefixes.items():
            file.write(prefix)
            file.write(tensors[name].tobytes())
