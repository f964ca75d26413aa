"""Random graphs give with programs what ONNX Runtime's own nodes give."""

import numpy as np
import onnx
import pytest
from guard_pages import guard_pages, run_guarded
from program_graphs import compiled, random_inputs, random_loop, random_rows, random_stretch, session

from seqx.runtime.programs import tiling
from seqx.runtime.programs.planning import Planner

SEEDS = 20


def op_types(model):
    return [node.op_type for node in onnx.load_from_string(model).graph.node]


@guard_pages
@pytest.mark.parametrize("generate", [random_loop, random_stretch])
def test_a_program_equals_its_nodes(generate, level, monkeypatch):
    whole = 0
    for seed in range(level * SEEDS, (level + 1) * SEEDS):
        monkeypatch.setattr(tiling, "_SLICE_FLOATS", (4, 32, 2048)[seed % 3])  # so that small tensors are sliced too
        model = generate(seed)
        inputs = random_inputs(model, np.random.default_rng(seed), batch=(1, 2, 5, 19)[seed % 4], time=3)
        expected, program = session(model).run(None, inputs), compiled(model).model
        whole += op_types(program) == ["Program"]
        for got, wanted in zip(run_guarded(session(program), inputs, expected, seed % 2), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, err_msg=f"seed {seed}")
    assert whole == SEEDS if generate is random_loop else whole > SEEDS * 0.8


@guard_pages
def test_nodes_over_any_batch_and_length(monkeypatch):
    monkeypatch.setattr(Planner, "_pays", lambda *_: True)
    programs = 0
    for seed in range(SEEDS):
        model = random_rows(seed)
        inputs = random_inputs(model, np.random.default_rng(seed), batch=(1, 3)[seed % 2], time=(1, 5, 47)[seed % 3])
        expected = session(model).run(None, inputs)
        if program := compiled(model):
            programs += 1
            for got, wanted in zip(run_guarded(session(program.model), inputs, expected, True), expected, strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, err_msg=f"seed {seed}")
    assert programs > SEEDS * 0.8


def test_a_loop_of_no_steps_gives_its_first_carries():
    model = random_loop(0)
    inputs = random_inputs(model, np.random.default_rng(0), batch=2, time=0)
    outputs = session(compiled(model).model).run(None, inputs)
    np.testing.assert_array_equal(outputs[0], next(iter(inputs.values())))
    assert len(outputs[-1]) == 0


def test_a_damaged_graph_is_compiled_or_left_alone():
    rng, model, outcomes = np.random.default_rng(0), random_loop(3), set()
    for _ in range(150):
        damaged = bytearray(model)
        damaged[rng.integers(min(len(model), 1500))] = rng.integers(256)
        outcomes.add(compiled(bytes(damaged)) is None)
    assert outcomes == {True, False}
