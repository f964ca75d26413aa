"""Loops over a matrix state become MatrixScan however they are spelt, and their near misses do not."""

import onnx
import pytest
from exporting import export_and_compare, noise, op_types
from matrix_models import FITS, HEADS, KEYS, NEAR_MISSES, VALUES, Mixer, gated_delta, mlstm, two_layers, zeros

X = noise(2, 30, 6)


def scans_in(path):
    nodes = (node for node in onnx.load(path).graph.node if node.op_type == "MatrixScan")
    return [{attribute.name: attribute.i for attribute in node.attribute} for node in nodes]


@pytest.mark.parametrize("name", FITS)
def test_each_spelling_becomes_the_op(name, tmp_path):
    step, flags = FITS[name]
    manifest = export_and_compare(Mixer(step), X, tmp_path / "m.onnx")
    (found,) = scans_in(tmp_path / "m.onnx")
    assert tuple(found[key] for key in ("feedback", "per_key", "per_value", "reads_past")) == flags
    assert not manifest.unfused and len(manifest.states) == 1


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_as_it_is(name, tmp_path):
    export_and_compare(Mixer(NEAR_MISSES[name]), X, tmp_path / "m.onnx")
    assert not scans_in(tmp_path / "m.onnx")


def test_the_stabiliser_of_an_mlstm_runs_before_the_op(tmp_path):
    model = Mixer(mlstm, zeros((KEYS, VALUES), (KEYS,), (1,)))
    manifest = export_and_compare(model, X, tmp_path / "m.onnx")
    assert {"model: MatrixScan", "model: LinearRecurrence"} <= set(manifest.fused)


def test_two_layers_in_one_loop_give_two_ops(tmp_path):
    manifest = export_and_compare(Mixer(two_layers, zeros(*[(KEYS, VALUES)] * 2)), X, tmp_path / "m.onnx")
    assert len(scans_in(tmp_path / "m.onnx")) == 2 and not manifest.unfused


def test_a_state_that_starts_from_a_parameter(tmp_path):
    first = noise(HEADS, KEYS, VALUES)
    export_and_compare(Mixer(gated_delta, lambda batch: first.expand(batch, -1, -1, -1)), X, tmp_path / "m.onnx")
    assert scans_in(tmp_path / "m.onnx")


def test_a_step_file_has_no_loop(tmp_path):
    export_and_compare(Mixer(gated_delta), X, tmp_path / "m.onnx", step=True, batch=2)
    assert not {"Scan", "If", "MatrixScan"} & set(op_types(tmp_path / "m.onnx"))
