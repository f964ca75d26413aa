"""SoftmaxAttention's kernel and definition, against a float64 reference."""

import platform

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from guard_pages import guard_pages, run_guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from op_graphs import op_model, op_session, open_session
from op_references import assert_matches
from softmax_cases import PLAIN, op_name, softmax_inputs, softmax_reference

from seqx.ops import attach_definitions

NAME = "SoftmaxAttention"
CACHED = PLAIN | {"causal": 1, "cached": 1}
HALF = CACHED | {"cache_type": 10}


@st.composite
def cases(draw):
    def number(most, least=1):
        return draw(st.integers(least, most))

    groups, depth, causal = number(2), draw(st.sampled_from([1, 6, 16, 37, 64])), number(1, 0)
    chosen = {"groups": groups, "heads": groups * number(3), "depth": depth, "causal": causal}
    chosen |= {"width": draw(st.sampled_from([1, 7, 32, 83])), "biased": number(2, 0), "cached": number(causal, 0)}
    chosen |= {flag: number(1, 0) for flag in ("normalize", "interleaved", "capped", "sunk", "guarded")}
    chosen |= {"turned": draw(st.sampled_from([0, depth // 4, depth // 2])) * 2}
    chosen |= {"window": draw(st.sampled_from([0, 1, 9, 150])) * causal}
    batch, queries = number(2), draw(st.sampled_from([1, 2, 5, 23, 90]))
    keys = queries if causal or chosen["turned"] else number(300)
    starts = [number(400, 0) for _ in range(batch)]
    capacity = min(max(starts), chosen["window"] - 1 if chosen["window"] else 400) + queries + number(9, 0)
    bias_axes = [number(1, 0) for _ in range(3)]
    return PLAIN | chosen, softmax_inputs(PLAIN | chosen, batch, queries, keys, starts, capacity, bias_axes)


@guard_pages
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(case=cases(), at_end=st.booleans())
def test_the_kernel_between_guard_pages(kernel, case, at_end):
    attributes, inputs = case
    expected = softmax_reference(inputs, attributes)
    assert_matches(run_guarded(kernel(NAME, **attributes), inputs, expected, at_end), expected)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(case=cases())
def test_the_definition(case):
    attributes, inputs = case
    assert_matches(op_session(NAME, "function", **attributes).run(None, inputs), softmax_reference(inputs, attributes))


@pytest.mark.parametrize(("opset", "plain"), [(17, CACHED), (18, HALF), (23, CACHED)])
def test_the_definition_is_valid_and_inlines(opset, plain):
    name = op_name(plain)
    attributes = plain | {"window": 5, "turned": 8 * (plain is CACHED), "guarded": 1}
    inputs, model = softmax_inputs(attributes, 2, 3, starts=[0, 30], capacity=8), op_model(name, opset, **attributes)
    attach_definitions(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    for session in (open_session(model, kernels=False), op_session(name, "inline", **attributes)):
        assert_matches(session.run(None, inputs), softmax_reference(inputs, attributes))


@guard_pages
@pytest.mark.parametrize(
    "changes", [{"depth": 37}, {"window": 200}, {"causal": 0, "cached": 0, "biased": 1, "capped": 1}], ids=str
)
def test_rounded_products_keep_three_digits(level, changes):
    attributes = CACHED | {"heads": 3, "groups": 1, "rounded": 1} | changes
    capacity = 290 if attributes["window"] else 400
    inputs = softmax_inputs(attributes, 2, 71, 71 if attributes["causal"] else 333, [3, 329], capacity)
    for name in ("k", "past_keys"):
        inputs[name][..., 0] += 20  # trained keys have such channels
    expected = softmax_reference(inputs, attributes)
    results = run_guarded(open_session(op_model(NAME, **attributes), kernels=True), inputs, expected, True)
    assert_matches(results, expected, 1e-3)
    assert_matches(results[2:], expected[2:])
    exact = op_session(NAME, "kernel", **attributes | {"rounded": 0}).run(None, inputs)
    assert (np.abs(results[0] - exact[0]).max() > 3e-5) == (platform.machine() in ("x86_64", "AMD64"))


@pytest.mark.parametrize(
    ("queries", "depth", "width", "rounded"), [(1, 37, 7, 0), (2, 32, 80, 0), (70, 37, 7, 0), (70, 37, 7, 1)]
)
def test_half_caches(kernel, queries, depth, width, rounded):
    attributes = HALF | {"depth": depth, "width": width, "window": 250, "rounded": rounded}
    inputs = softmax_inputs(attributes, 2, queries, starts=[3, 500], capacity=321)
    expected = softmax_reference(inputs, attributes)
    assert_matches(kernel(op_name(HALF), **attributes).run(None, inputs), expected, 1e-3 if rounded else 1e-5)


def test_every_half_is_kept_and_others_round_to_the_nearest(kernel):
    exact = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        values = np.concatenate([exact, (exact + np.roll(exact, 1)) / 2, exact * 1.0003, exact * 9])
        halves = values.astype(np.float16)
    attributes = HALF | {"heads": 1, "groups": 1, "width": len(values)}
    inputs = softmax_inputs(attributes, 1, 1) | {"v": values[None, None]}
    out, *_, stored = kernel(op_name(HALF), **attributes).run(None, inputs)
    np.testing.assert_array_equal([out.ravel(), stored.ravel()], [halves, halves])


@pytest.mark.parametrize("queries", [1, 40])
def test_in_place_it_reads_and_writes_no_other_slot(kernel, queries):
    inputs = softmax_inputs(CACHED, 2, queries, starts=[70, 3], capacity=200)
    for name in ("past_keys", "past_values"):
        inputs[name][0, :, 70:] = inputs[name][1, :, 3:] = np.nan
    expected, session = softmax_reference(inputs, CACHED), kernel(NAME, **CACHED)
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("out")
    for name in ("keys", "values"):
        cache = inputs[f"past_{name}"]
        binding.bind_output(f"present_{name}", "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
    session.run_with_iobinding(binding)
    out = binding.copy_outputs_to_cpu()[0]
    assert np.isfinite(out).all()
    assert_matches([out, inputs["past_keys"], inputs["past_values"]], [expected[0], *expected[2:]])


@pytest.mark.parametrize("form", ["kernel", "function"])
@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("guarded", [0, 1])
def test_queries_with_no_key_and_with_nan(form, queries, guarded):
    attributes = PLAIN | {"biased": 2, "fill": -np.inf, "guarded": guarded}
    inputs = softmax_inputs(attributes, 2, queries, 100)
    inputs["bias"][0, :, 0], inputs["q"][0, 1, 0], inputs["k"][1, 7, 3] = -np.inf, np.nan, np.nan
    out = op_session(NAME, form, **attributes).run(None, inputs)[0]
    assert_matches([out], softmax_reference(inputs, attributes)[:1])
    assert (out[0, 0] == 0).all() if guarded else np.isnan(out[0, 0]).all()


@pytest.mark.parametrize(("window", "positions"), [(0, [7, 8]), (0, [-1, 0]), (0, [2, 4]), (8, [50, 51])])
def test_positions_that_do_not_fit_are_refused(window, positions):
    attributes = CACHED | {"window": window}
    inputs = softmax_inputs(attributes, 1, 2, capacity=8) | {"positions": np.array([positions])}
    with pytest.raises(Exception, match="positions"):
        op_session(NAME, "kernel", **attributes).run(None, inputs)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 30, 0)])
def test_empty_inputs(batch, queries, keys):
    attributes = PLAIN | {"guarded": 1}
    inputs = softmax_inputs(attributes, batch, queries, keys)
    assert_matches(op_session(NAME, "kernel", **attributes).run(None, inputs), softmax_reference(inputs, attributes))


@pytest.mark.parametrize("queries", [1, 99])
def test_threads_change_no_bit(queries):
    inputs = softmax_inputs(CACHED, 1, queries, starts=900, capacity=1000)
    one, three = (open_session(op_model(NAME, **CACHED), True, threads).run(None, inputs) for threads in (1, 3))
    np.testing.assert_equal(one, three)
