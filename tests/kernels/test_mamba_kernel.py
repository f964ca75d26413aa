"""QuantizedMamba against float64, and bit for bit against the kernels that its definition names."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_inputs, op_model, op_session, open_session, run_in_place
from op_references import assert_matches, reference
from quantized_cases import BITS, LINEAR, Linear, on_kernel

from seqx.ops import SIGNATURES, attach_definitions

MAMBA = "QuantizedMamba"


class Layer:
    def __init__(self, batch=2, time=5, depth=24, channels=37, rank=7, states=5, taps=4, bits=(4, 6, 8, 4), block=16):
        forms = {
            "in": (depth, (channels, channels, 0), (1, 0, 0)),
            "x": (channels, (rank, states, states), (0, 0, 0)),
            "dt": (rank, (channels, 0, 0), (0, 0, 0)),
            "out": (channels, (depth, 0, 0), (0, 0, 1)),
        }
        sizes = {"batch": batch, "time": time, "channels": channels, "states": states, "taps": taps, "softplus": 1}
        self.conv, self.scan = op_inputs("CausalConv", **sizes), op_inputs("SelectiveScan", 1, **sizes)
        self.attributes = {"depth": depth, "channels": channels, "rank": rank, "states": states, "epsilon": 0.5}
        self.inputs = {"x": np.random.default_rng(2).standard_normal((batch, time, depth), np.float32)}
        self.inputs |= {f"conv_{key}": self.conv[key] for key in ("weight", "bias", "past")}
        self.inputs |= {key: self.scan[key] for key in ("A", "dt_bias", "skip")} | {"scan_past": self.scan["past"]}
        self.products = {}
        for (name, (deep, widths, flags)), size in zip(forms.items(), bits, strict=True):
            product = self.products[name] = Linear(size, (), deep, block, widths, flags)
            product.inputs["scales"] /= np.float32(deep * block) ** 0.5
            self.inputs |= {f"{name}_{key}": product.inputs[key] for key in ("gain", "codes", "scales")}
            self.attributes |= {f"{name}_bits": size, f"{name}_block": block}

    def _compose(self, multiply, run):
        def project(name, x, residual=None):
            product = self.products[name]
            product.inputs |= {"x": x, "residual": x if residual is None else residual}
            return multiply(product)

        inner, gate, _ = project("in", self.inputs["x"])
        mixed, conv_present = run("CausalConv", self.conv | {"x": inner}, silu=1)
        low, B, C = project("x", mixed)
        varying = {"x": mixed, "dt": project("dt", low)[0], "B": B, "C": C, "gate": gate}
        scanned, scan_present = run("SelectiveScan", self.scan | varying, softplus=1, gated=1)
        return project("out", scanned, self.inputs["x"])[0], conv_present, scan_present

    def in_float64(self):
        return self._compose(lambda product: product.expected(rounded=False), reference)

    def by_parts(self):
        return self._compose(
            lambda product: on_kernel(LINEAR, product.attributes).run(None, product.inputs),
            lambda name, inputs, **flags: on_kernel(name, flags).run(None, inputs),
        )


@pytest.mark.parametrize("time", [1, 9])
def test_the_kernel_differs_from_float64_only_by_its_rounding_to_8_bits(level, time):
    layer = Layer(time=time)
    results = on_kernel(MAMBA, layer.attributes).run(None, layer.inputs)
    assert_matches(results, layer.in_float64(), tolerance=4 / 127)


@guard_pages
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    rows=st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 1, 2, 19])),
    sizes=st.tuples(*[st.integers(1, most) for most in (70, 70, 40, 20, 5)]),
    bits=st.tuples(*[st.sampled_from(BITS)] * 4),
    block=st.sampled_from([16, 32, 128]),
    at_end=st.booleans(),
)
def test_generated_shapes_between_guard_pages(level, rows, sizes, bits, block, at_end):
    layer = Layer(*rows, *sizes, bits, block)
    expected = list(layer.by_parts())
    np.testing.assert_equal(run_guarded(on_kernel(MAMBA, layer.attributes), layer.inputs, expected, at_end), expected)


@pytest.mark.parametrize("rows", [(1, 1), (3, 1), (2, 70)])
def test_many_tiles_on_many_threads(level, rows):
    layer = Layer(*rows, depth=400, channels=1100, rank=30, states=16, block=32)
    session, expected = on_kernel(MAMBA, layer.attributes, threads=3), list(layer.by_parts())
    with ThreadPoolExecutor(8) as callers:
        for results in callers.map(lambda _: session.run(None, layer.inputs), range(16)):
            np.testing.assert_equal(results, expected)


@pytest.mark.parametrize("time", [1, 9])
def test_past_and_present_may_be_one_buffer(time):
    layer = Layer(time=time)
    expected = list(layer.by_parts())
    np.testing.assert_equal(run_in_place(on_kernel(MAMBA, layer.attributes), layer.inputs), expected)


@pytest.mark.parametrize("form", ["function", "inline"])
def test_the_definition(form):
    layer = Layer()
    assert_matches(op_session(MAMBA, form, **layer.attributes).run(None, layer.inputs), layer.in_float64())


@pytest.mark.parametrize("opset", [17, 21, 23])
def test_a_library_without_this_op_still_uses_the_kernels_of_its_parts(opset):
    layer = Layer()
    model = op_model(MAMBA, opset, **layer.attributes)
    attach_definitions(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    model.graph[0].op_type = model.functions["seqx", MAMBA, ""].name = "Unknown"
    np.testing.assert_equal(open_session(model, kernels=True).run(None, layer.inputs), list(layer.by_parts()))


def test_every_short_input_and_wrong_attribute_is_refused():
    layer, refusal = Layer(), r"seqx\.QuantizedMamba: .*(has the shape|requires)"
    session = on_kernel(MAMBA, layer.attributes)
    for key, value in layer.inputs.items():
        with pytest.raises(Exception, match=refusal):
            session.run(None, layer.inputs | {key: value[1:]})
    for key in SIGNATURES[MAMBA].integers:
        for wrong in (0, -1, layer.attributes[key] + 17, 2**63 - 1):
            with pytest.raises(Exception, match=refusal):
                on_kernel(MAMBA, layer.attributes | {key: wrong}).run(None, layer.inputs)
