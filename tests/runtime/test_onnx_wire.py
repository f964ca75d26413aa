"""The runtime's own copies of what the onnx package and the signatures define."""

import onnx

from seqx.ops import DOMAIN
from seqx.runtime import onnx_wire

MESSAGES = {
    "MODEL": onnx.ModelProto,
    "GRAPH": onnx.GraphProto,
    "NODE": onnx.NodeProto,
    "TENSOR": onnx.TensorProto,
    "VALUE": onnx.ValueInfoProto,
    "ENTRY": onnx.StringStringEntryProto,
}
FULL_NAMES = {
    "MODEL_OPSET": "opset_import",
    "MODEL_METADATA": "metadata_props",
    "NODE_TYPE": "op_type",
    "TENSOR_TYPE": "data_type",
    "TENSOR_RAW": "raw_data",
    "TENSOR_EXTERNAL": "external_data",
    "TENSOR_LOCATION": "data_location",
}


def test_the_field_numbers_are_those_of_onnx():
    numbers = {name: value for name, value in vars(onnx_wire).items() if type(value) is int}
    assert numbers.keys() > FULL_NAMES.keys()
    for name, number in numbers.items():
        message, _, field = name.partition("_")
        assert MESSAGES[message].DESCRIPTOR.fields_by_name[FULL_NAMES.get(name, field.lower())].number == number


def test_the_domain_is_that_of_the_fused_ops():
    assert onnx_wire.FUSED_DOMAIN.decode() == DOMAIN
