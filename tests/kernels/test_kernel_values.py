"""Every kernel against the float64 references, on each instruction set."""

import numpy as np
import pytest
from op_cases import SIZES, each_setting
from op_graphs import op_inputs, op_model, open_session, run_in_place
from op_references import assert_matches, reference

from seqx.ops import SIGNATURES

STATEFUL = [name for name in SIZES if SIGNATURES[name].inputs[-1].name == "past"]
# Either side of each vector width, block and strip.
LENGTHS = (0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130)


def check(kernel, name, inputs, attributes, tolerance=1e-5):
    assert_matches(kernel(name, **attributes).run(None, inputs), reference(name, inputs, **attributes), tolerance)


def allowed(sizes):
    return (
        sizes.get("taps", 1) > 0 and sizes.get("groups", 1) > 0 and sizes.get("heads", 0) % sizes.get("groups", 1) == 0
    )


@pytest.mark.parametrize("name", SIZES)
def test_nothing_but_the_kernel_can_run_these_models(name):
    with pytest.raises(Exception, match="not a registered function"):
        open_session(op_model(name, **each_setting(name)[0]), kernels=False)


@pytest.mark.parametrize("name", SIZES)
def test_every_setting(kernel, name):
    for attributes in each_setting(name):
        check(kernel, name, op_inputs(name, **SIZES[name], **attributes), attributes)


@pytest.mark.parametrize("name", SIZES)
def test_each_axis_at_every_awkward_length(kernel, name):
    attributes = each_setting(name)[-1]
    for axis in SIZES[name]:
        for length in LENGTHS[:5] if axis == "batch" else LENGTHS:
            if allowed(sizes := SIZES[name] | {axis: length}):
                check(kernel, name, op_inputs(name, **sizes, **attributes), attributes)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("SelectiveScan", {"batch": 1, "time": 40, "channels": 1537, "states": 16}),
        ("SelectiveScan", {"batch": 3, "time": 1, "channels": 5121, "states": 16}),
        ("SelectiveScan", {"batch": 1, "time": 9, "channels": 200, "states": 700}),
        ("MultiHeadScan", {"batch": 1, "time": 40, "heads": 8, "width": 64, "groups": 1, "states": 128}),
        ("MultiHeadScan", {"batch": 1, "time": 9, "heads": 2, "width": 200, "groups": 2, "states": 1500}),
        ("LinearRecurrence", {"batch": 1, "time": 50, "channels": 2500}),
        ("CausalConv", {"batch": 2, "time": 100, "channels": 1537, "taps": 4}),
        ("CausalConv", {"batch": 1, "time": 30, "channels": 9000, "taps": 7}),
        ("GeometricAttention", {"batch": 1, "queries": 1, "keys": 90, "heads": 37, "depth": 70, "width": 130}),
        ("GeometricAttention", {"batch": 1, "queries": 40, "keys": 40, "heads": 1, "depth": 900, "width": 700}),
        ("RMSNorm", {"rows": 200, "channels": 769}),
    ],
)
def test_work_that_spans_threads_or_outgrows_the_stack(kernel, name, sizes):
    attributes = each_setting(name)[-1]
    inputs = op_inputs(name, **sizes, **attributes)
    if "offset" in inputs:
        inputs["offset"][:] = sizes["keys"] - sizes["queries"]
    check(kernel, name, inputs, attributes)


@pytest.mark.parametrize("shape", [(9,), (2, 3, 9), (2, 1, 2, 3, 9)])
def test_the_norm_takes_any_rank(kernel, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    check(kernel, "RMSNorm", {"x": x, "weight": np.arange(9, dtype=np.float32)}, {"epsilon": 1e-5})


@pytest.mark.parametrize("time", [0, 1, 2, 3, 5, 70])
@pytest.mark.parametrize("name", STATEFUL)
def test_past_and_present_may_be_one_buffer(kernel, name, time):
    attributes = each_setting(name)[-1]
    inputs = op_inputs(name, **SIZES[name] | {"time": time, "channels": 1100, "width": 70}, **attributes)
    expected = reference(name, {key: value.copy() for key, value in inputs.items()}, **attributes)
    assert_matches(run_in_place(kernel(name, **attributes), inputs), expected)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", [*STATEFUL, "RMSNorm"])
def test_nan_and_infinity_spread_as_arithmetic_says(kernel, name, special):
    attributes = each_setting(name)[-1]
    for tensor in SIGNATURES[name].inputs:
        inputs = op_inputs(name, **SIZES[name], **attributes)
        inputs[tensor.name].flat[inputs[tensor.name].size // 3] = special
        check(kernel, name, inputs, attributes)


@pytest.mark.parametrize("name", ["SelectiveScan", "MultiHeadScan"])
def test_the_decay_may_grow(kernel, name):
    attributes = {"softplus": 1, "gated": 0}
    inputs = op_inputs(name, **SIZES[name], **attributes)
    inputs["A"] = np.abs(inputs["A"]).clip(max=0.5)
    check(kernel, name, inputs, attributes)
