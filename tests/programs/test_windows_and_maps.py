"""Convolutions, pooling and element-wise stretches as programs, against ONNX Runtime's own nodes."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from program_graphs import compiled, random_inputs, serialized, session, typed

from seqx.runtime.programs.splicing import with_programs

generated = settings(max_examples=30, derandomize=True, deadline=None, database=None)
axis = st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), *[st.integers(0, 4)] * 2)


def graph_of(nodes, inputs, outputs, constants):
    stored = [numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in constants.items()]
    inputs = [typed(name, shape) for name, shape in inputs.items()]
    return serialized(helper.make_graph(nodes, "main", inputs, [typed(name, None) for name in outputs], stored))


def assert_same(model, program, inputs):
    for got, want in zip(session(program.model).run(None, inputs), session(model).run(None, inputs), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def op_types(program):
    return [node.op_type for node in onnx.load_from_string(program.model).graph.node]


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "AveragePool", "MaxPool"])
@generated
@given(
    axes=st.lists(axis, min_size=1, max_size=2),
    channels=st.tuples(*[st.sampled_from([1, 1, 3, 17])] * 2),
    data=st.data(),
)
def test_any_window(op, axes, channels, data):
    rng, groups, (depth, columns) = np.random.default_rng(0), data.draw(st.integers(1, 2)), channels
    sizes, widths, strides, dilations, *pads = map(np.array, zip(*axes, strict=True))
    dilations = dilations if "Conv" in op else np.ones_like(dilations)
    reaches = (widths - 1) * dilations
    pads = pads if op == "Conv" else [np.minimum(side, reaches // 2) for side in pads]
    sizes = sizes if op == "ConvTranspose" else np.maximum(sizes, reaches + 1 - sum(pads))
    options, constants = {"strides": strides, "pads": np.concatenate(pads), "kernel_shape": widths}, {}
    if "Conv" in op:
        options |= {"dilations": dilations, "group": groups} | (
            {} if op == "Conv" else {"output_padding": sizes % strides}
        )
        shape = (groups * columns, depth) if op == "Conv" else (groups * depth, columns)
        constants = {"w": rng.standard_normal((*shape, *widths)) / 8, "b": rng.standard_normal(groups * columns)}
    options |= {"count_include_pad": 1} if op == "AveragePool" else {}
    order = data.draw(st.permutations(range(2 + len(axes))))  # the layout that its input has in memory
    shape = np.array([2, groups * depth, *sizes])[np.argsort(order)].tolist()
    nodes = [
        helper.make_node("Transpose", ["x"], ["turned"], perm=order),
        helper.make_node(
            op, ["turned", *constants], ["y"], **{key: np.array(v).tolist() for key, v in options.items()}
        ),
        *(helper.make_node("Neg", [name], [f"{name}'"]) for name in ("y", "y'", "y''")),
    ]
    model = graph_of(nodes, {"x": shape}, ["y'''"], constants)
    program = compiled(model)
    assume(program and op_types(program) == ["Program"])  # a large one is not, nor one that reads only padding
    assert_same(model, program, random_inputs(model, rng))


def activation(shape, slopes):
    """A leaky ReLU of x, times y. A sum on the way is an output, and a Transpose reads it too."""
    links = [
        ("Add", ["x", "y"], "sum"),
        ("Less", ["sum", "zero"], "low"),
        ("Mul", ["sum", "slopes"], "leak"),
        ("Where", ["low", "leak", "sum"], "relu"),
        ("Transpose", ["sum"], "turned"),
        ("Mul", ["relu", "x"], "out"),
    ]
    nodes = [helper.make_node(op, inputs, [output]) for op, inputs, output in links]
    return graph_of(nodes, {"x": shape, "y": shape}, ["out", "sum", "turned"], {"zero": 0, "slopes": slopes})


@generated
@given(batch=st.integers(0, 3), time=st.integers(0, 400), width=st.integers(1, 70), varying=st.integers(0, 3))
def test_a_stretch_of_any_size_goes_a_piece_at_a_time(batch, time, width, varying):
    rng = np.random.default_rng(0)
    model = activation(
        ["batch", "time", 3, width], rng.standard_normal([(), (width,), (3, 1), (1, 1, 3, width)][varying])
    )
    program = with_programs(model, None, {}, stretches=False, maps=True)
    assert op_types(program) == ["Program", "Transpose", "Mul"]
    assert_same(model, program, random_inputs(model, rng, batch=batch, time=time))


def test_what_varies_before_a_free_axis_is_left_alone_and_unlike_shapes_are_refused():
    program = with_programs(activation(["batch", 3, "time"], np.ones((3, 1))), None, {}, stretches=False, maps=True)
    assert program is None or "Mul" in op_types(program)[:2]
    program = with_programs(activation(["batch", "time"], 0.1), None, {}, stretches=False, maps=True)
    with pytest.raises(Exception, match="does not have the shape that the program needs"):
        session(program.model).run(None, {"x": np.ones((2, 3), np.float32), "y": np.ones((3, 2), np.float32)})
