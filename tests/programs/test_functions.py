"""Each element-wise op in a program, against float64, from the smallest values to the special ones."""

import numpy as np
import pytest
import torch
from onnx import helper
from program_graphs import compiled, serialized, session, typed

UNARY = {
    **{name: getattr(torch, name.lower()) for name in ("Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Erf", "Relu")},
    **{name: getattr(torch, name.lower()) for name in ("Floor", "Ceil", "Round", "Sin", "Cos", "Tan", "Reciprocal")},
    **{name: getattr(torch, name.lower()) for name in ("Atan", "Asin", "Acos", "Sinh", "Cosh")},
    "Softplus": torch.nn.functional.softplus,
}
BINARY = {"Pow": torch.pow, "Max": torch.maximum, "Min": torch.minimum, "Div": torch.div, "Mod": torch.fmod}
SPECIAL = [0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1.5, 2.5, np.inf, -np.inf, np.nan]
ROUGH = ("Sigmoid", "Softplus", "Pow")  # their exponent is rounded, which shows in proportion to its size


def in_a_program(ops, *arrays):
    names = [f"x{place}" for place in range(len(arrays))]
    nodes = [helper.make_node(op, names, [op], **({"fmod": 1} if op == "Mod" else {})) for op in ops]
    inputs, outputs = ([typed(name, arrays[0].shape) for name in part] for part in (names, ops))
    program = compiled(serialized(helper.make_graph(nodes, "main", inputs, outputs)))
    assert program.spared == len(ops) - 1
    return session(program.model).run(None, dict(zip(names, arrays, strict=True)))


def assert_all_close(functions, *arrays):
    for name, got in zip(functions, in_a_program(list(functions), *arrays), strict=True):
        expected = functions[name](*(torch.from_numpy(x).double() for x in arrays)).float().numpy()
        np.testing.assert_allclose(got, expected, rtol=1e-5 if name in ROUGH else 5e-7, atol=3e-38, err_msg=name)


@pytest.mark.parametrize("size", [1000, 1003])
def test_functions_of_one_number(level, size):
    rng = np.random.default_rng(size)
    sizes = np.concatenate([10 ** rng.uniform(-30, 37, 300), rng.uniform(0, 4, 500), rng.uniform(0, 100, 300)])
    assert_all_close(UNARY, np.array([*SPECIAL, 88.7, *(sizes * rng.choice([-1, 1], len(sizes)))][:size], np.float32))


def test_functions_of_two(level):
    values = np.array([*SPECIAL, 1e-3, 7.3, -7.3], np.float32)
    assert_all_close(BINARY, *(x.ravel() for x in np.meshgrid(values, values)))


def test_a_remainder_is_exact(level):
    x, y = (10 ** np.random.default_rng(0).uniform(-20, 38, (2, 500))).astype(np.float32)
    np.testing.assert_array_equal(in_a_program(["Mod", "Max", "Min"], -x, y)[0], np.fmod(-x, y))


def test_tanh_is_nearly_always_rounded_rightly_near_one(level):
    x = np.linspace(3, 9, 500, dtype=np.float32)
    got = in_a_program(["Tanh", "Abs", "Neg"], x)[0]
    assert np.mean(got == np.tanh(x.astype(np.float64)).astype(np.float32)) > 0.98


def test_a_nan_anywhere_reaches_the_largest(level):
    x = np.where(np.eye(19), np.nan, 1).astype(np.float32)[:-1]
    nodes = [
        helper.make_node(op, ["x"], [f"y{axis}"], axes=[axis]) for axis, op in enumerate(["ReduceMax", "ReduceMin"])
    ]
    nodes.append(helper.make_node("Abs", ["x"], ["y2"]))
    model = serialized(
        helper.make_graph(nodes, "main", [typed("x", x.shape)], [typed(f"y{i}", None) for i in range(3)])
    )
    columns, rows, _ = session(compiled(model).model).run(None, {"x": x})
    assert np.isnan(rows).all() and np.isnan(columns).tolist() == [[True] * 18 + [False]]
