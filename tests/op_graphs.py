"""One-node models of the fused ops, and random inputs for them."""

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import seqx.ops
from seqx.ops import DOMAIN, SIGNATURES, VERSION

LIBRARY = next((Path(seqx.ops.__file__).parents[1] / "runtime" / "lib").glob("*seqx_kernels.*"), None)


def op_model(name, opset=17, **attributes):
    """A model that holds the op and no definition, so that only a kernel can run it."""
    signature = SIGNATURES[name]

    def describe(value, tensor):
        value.name, value.type = tensor.name, ir.TensorType(ir.DataType.from_numpy(np.dtype(tensor.dtype)))
        if not tensor.shape.startswith("*"):
            value.shape = ir.Shape([None] * len(tensor.axes))
        return value

    inputs = [describe(ir.Value(), tensor) for tensor in signature.inputs]
    node = ir.node(name, inputs, attributes, domain=DOMAIN, num_outputs=len(signature.outputs))
    outputs = [describe(value, tensor) for value, tensor in zip(node.outputs, signature.outputs, strict=True)]
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={"": opset, DOMAIN: VERSION}, name=name)
    return ir.Model(graph, ir_version=8)


def open_session(model, kernels, threads=2, spin=False):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    if kernels:
        options.register_custom_ops_library(str(LIBRARY))
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"])


def aligned(array):
    """A copy that starts on a cache line, as ONNX Runtime's own tensors do."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def bound_call(session, inputs):
    """A call that reuses its buffers, so that a timing holds little but the op."""
    inputs = {key: aligned(value) for key, value in inputs.items()}
    outputs = [aligned(value) for value in session.run(None, inputs)]
    binding = session.io_binding()
    for key, value in inputs.items():
        binding.bind_cpu_input(key, value)
    for spec, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(spec.name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)

    def call(_kept_alive=inputs):
        session.run_with_iobinding(binding)
        return outputs

    return call


def run_in_place(session, inputs):
    """Each `present` is written over its `past` in `inputs`. Gives every output."""
    binding, first, *presents = session.io_binding(), *(spec.name for spec in session.get_outputs())
    for key, value in inputs.items():
        binding.bind_input(key, "cpu", 0, value.dtype, value.shape, value.ctypes.data)
    binding.bind_output(first)
    states = [inputs[name.replace("present", "past")] for name in presents]
    for name, state in zip(presents, states, strict=True):
        binding.bind_output(name, "cpu", 0, state.dtype, state.shape, state.ctypes.data)
    session.run_with_iobinding(binding)
    return [binding.copy_outputs_to_cpu()[0], *states]


@functools.lru_cache(maxsize=64)
def op_session(name, form, **attributes):
    """`form` is "kernel", "function" or "inline"."""
    model = op_model(name, **attributes)
    if form == "function":
        seqx.ops.attach_definitions(model)
    elif form == "inline":
        seqx.ops.inline_definitions(model)
    return open_session(model, kernels=form == "kernel")


def op_shapes(name, **sizes):
    """Each input's shape, given the op's sizes and integer attributes."""

    def length(axis):
        condition, _, choices = axis.removeprefix("*").partition("?")
        value = eval(condition, {}, sizes)
        return length(choices.split(":")[not value].strip()) if choices else value

    return {tensor.name: tuple(map(length, tensor.axes)) for tensor in SIGNATURES[name].inputs}


def op_inputs(name, seed=0, **sizes):
    """Standard normal inputs, but for those that set a decay or a position."""
    rng = np.random.default_rng(seed)
    inputs = {key: rng.standard_normal(shape, np.float32) for key, shape in op_shapes(name, **sizes).items()}
    if "A" in inputs:
        inputs["A"] = -np.exp(inputs["A"] - 1)
        if not sizes["softplus"]:
            inputs["dt"], inputs["dt_bias"] = np.abs(inputs["dt"]), np.abs(inputs["dt_bias"])
    if "a" in inputs:
        inputs["a"] = np.tanh(inputs["a"])
    if "decay" in inputs:
        inputs["decay"] = np.tanh(inputs["decay"])
        inputs["a"] /= 2 * max(sizes["depth"], 1)
    for key in inputs.keys() & {"a_real", "a_imag", "rate_real", "rate_imag"}:
        inputs[key] = 0.7 * np.tanh(inputs[key]) - (key == "rate_real")
    if "start" in inputs:
        inputs["start"], inputs["offset"] = np.zeros((2, sizes["batch"]), np.int64)
    return inputs
