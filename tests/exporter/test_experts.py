"""Mixtures of experts stream however they are written, and only the chosen experts are computed."""

import json
from pathlib import Path

import expert_models as forms
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from expert_models import Mixture
from exporting import Lambda, assert_close, export_and_compare, in_chunks, noise, op_types

import seqx

X = noise(3, 30, 8)


def stacks(path):
    return [tuple(weight.dims) for weight in onnx.load(path).graph.initializer if len(weight.dims) == 3]


@pytest.mark.parametrize("form", forms.FORMS, ids=lambda form: form.__name__)
def test_each_form_streams_and_multiplies_by_the_chosen_experts_alone(form, tmp_path):
    export_and_compare(Mixture(form), X, path := tmp_path / "m.onnx")
    assert {(4, 8, 12), (4, 12, 8)} <= set(stacks(path))
    assert op_types(path).count("Loop") == (4 if form is forms.slot_by_slot else 2)
    assert op_types(path).count("MatMul") == 1 + (form is forms.gathered_weights)  # the router's, and an einsum


@pytest.mark.parametrize("form", [forms.masks, forms.dense_sum], ids=lambda form: form.__name__)
def test_the_work_follows_the_routing_and_not_the_number_of_experts(form, tmp_path):
    model, sizes = Mixture(form, count=24).eval(), []
    for each in (Mixture(form), model):
        seqx.export(each, (X[:, :9],), path := tmp_path / "m.onnx", stateless=True)
        sizes.append(len(op_types(path)))
    assert sizes[1] <= sizes[0] + 8
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for x in (X[:1, :1], X):
        session.run(None, {"x": x.numpy()})
    profile = json.loads(Path(session.end_profiling()).read_bytes())
    events = [event["args"] for event in profile if event["name"].endswith("kernel_time")]
    shapes = [[part["float"] for part in event["input_type_shape"]] for event in events if event["op_name"] == "MatMul"]
    rows = [x[0] for x, *matrix in shapes if matrix == [[8, 12]]]  # a constant matrix is not listed
    counts = model.route(X + 0.1 * X.cumsum(1).tanh())[1].flatten().bincount()
    assert rows == [1, 1, *counts[counts > 0].tolist()]


@pytest.mark.parametrize("form", [forms.where_and_plus, forms.over_a_threshold], ids=lambda form: form.__name__)
def test_a_step_graph_looks_up_the_chosen_weights(form, tmp_path):
    model, path = Mixture(form).eval(), tmp_path / "m.onnx"
    seqx.export(model, (X[:, :9],), path, step=True, batch=3)
    assert not {"Loop", "If", "Scan", "NonZero"} & set(op_types(path))
    assert op_types(path).count("MatMul") == 1 + 2 * 3 * (2 if form is forms.where_and_plus else 4)
    assert_close(in_chunks(seqx.Session(path), X, [1] * 29), model(X))


def test_torchscript_the_last_step_and_uneven_rows(tmp_path):
    model = Mixture(forms.sorted_and_split).eval()
    seqx.export(model, (X[:, :9],), tmp_path / "m.pt", format="torchscript", stateless=True)
    assert_close(torch.jit.load(tmp_path / "m.pt")(X).numpy(), model(X))
    seqx.export(model, (X[:, :9],), tmp_path / "last.onnx", last_only=True)
    assert_close(seqx.Session(tmp_path / "last.onnx").run(X.numpy()), model(X)[:, -1:])
    seqx.export(model, (X[:, :9],), tmp_path / "m.onnx")
    stream, lengths = seqx.Session(tmp_path / "m.onnx").stream(batch=3), [7, 2, 5]
    stream.feed(X[:, :7].numpy(), lengths=lengths)
    following = stream.feed(X[range(3), lengths][:, None].numpy())
    assert_close(following[:, 0], model(X)[range(3), lengths])


CHOICES = {
    "one_at_a_time": lambda scores: torch.stack([scores.argmax(-1), scores.argmin(-1)], -1),
    "renumbered": lambda scores: torch.where((ids := scores.topk(2).indices) == 3, 0, ids),
}


@pytest.mark.parametrize("name", CHOICES)
def test_tokens_may_be_sorted_by_ids_that_are_joined_or_renumbered(name, tmp_path):
    model = Mixture(forms.sorted_and_split)
    model.route = lambda x: (model.router(x)[..., :2].softmax(-1), CHOICES[name](model.router(x)))
    export_and_compare(model, X, tmp_path / "m.onnx")


def by_place_in_the_list(m, x):
    x = x.flatten(0, 1)
    out, ids = torch.zeros_like(x), m.route(x)[1]
    for e, expert in enumerate(m.experts):
        rows = (ids == e).any(-1).nonzero()[:, 0]
        out[rows] += expert(x[rows]).cumsum(0)
    return out


def split_by_other_counts(m, x):
    x = x.flatten(0, 1)
    ids = m.route(x)[1][:, 0]
    order, counts = ids.argsort(), x[:, : m.count].argmin(-1).bincount(minlength=m.count)
    ends = counts.cumsum(0).tolist()
    out = torch.zeros_like(x)
    for expert, start, end in zip(m.experts, [0, *ends], ends, strict=False):
        out.index_add_(0, order[start:end], expert(x[order[start:end]]))
    return out


def counting_the_hit(m, x):
    out = torch.zeros_like(x)
    for e in m.route(x)[1].unique():
        out = out + m.experts[e](x)
    return out


@pytest.mark.parametrize(
    "form",
    [forms.with_a_capacity, by_place_in_the_list, split_by_other_counts, counting_the_hit],
    ids=lambda form: form.__name__,
)
def test_routing_that_mixes_tokens_is_right_and_has_no_state(form, tmp_path):
    model, path = Mixture(form).eval(), tmp_path / "m.onnx"
    assert not seqx.export(model, (X[:, :9],), path).manifest.streamable
    for x in (X[:1, :1], X[:2, :4]):  # short, so that PyTorch's sort keeps the order of equal keys
        assert_close(seqx.Session(path).run(x.numpy()), model(x))


def test_an_id_that_is_given_may_be_negative_but_not_too_large(tmp_path):
    def forward(m, x):
        return (x[..., None, :] @ m.matrices[x[..., 0].clamp(-3, 3).long()])[..., 0, :]

    model, x = Lambda(forward, matrices=noise(4, 8, 5)), X * 2
    export_and_compare(model, x, tmp_path / "m.onnx")
    assert "Loop" in op_types(tmp_path / "m.onnx") and x[..., 0].min() < -1


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_the_implementations_of_transformers(implementation, tmp_path):
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    config = GptOssConfig(hidden_size=8, intermediate_size=12, num_local_experts=5, num_experts_per_tok=2)
    config._experts_implementation = implementation
    model = Lambda(lambda m, x: m.mlp(x)[0], mlp=GptOssMLP(config))
    for seed, weight in enumerate(model.parameters()):
        weight.data = noise(*weight.shape, seed=seed)
    export_and_compare(model, X, path := tmp_path / "m.onnx")
    assert op_types(path).count("Loop") == 2 and (5, 8, 24) in stacks(path)


def test_the_check_allows_a_near_tie_to_go_either_way_and_no_other_expert(tmp_path):
    def nearly_tied(gap):
        def route(x):
            scores = model.router(x)
            level = scores[..., :1].abs() + 1
            is_tied = x[..., :1] > 2
            scores = torch.where(is_tied, torch.cat([level, level * (1 + gap), -level, -level], -1), scores)
            return scores.softmax(-1).amax(-1, keepdim=True), scores.topk(1).indices

        (model := Mixture(forms.where_and_index_add, top=1).eval()).route = route
        return model

    seqx.export(nearly_tied(1e-6), (X[:, :9],), path := tmp_path / "m.onnx")
    report = seqx.check(path, nearly_tied(-1e-6), quick=True)
    assert report.passed and any("tie but for rounding" in note for note in report.notes)
    assert not seqx.check(path, nearly_tied(-1e-4), quick=True).passed
    swapped = nearly_tied(1e-6)
    swapped.experts[2], swapped.experts[3] = swapped.experts[3], swapped.experts[2]
    assert not seqx.check(path, swapped, quick=True).passed
    assert np.isfinite(seqx.Session(path).run(X.numpy())).all()
