"""What a file refuses by itself, with no seqx to drive it."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from exporting import Lambda, assert_close, in_chunks, noise, op_types
from torch import nn
from torch.nn import functional as F

import seqx
from seqx.runtime.engine import kernel_library
from seqx.runtime.model_file import read_manifest
from seqx.runtime.state import initial_values

IDS = torch.arange(16).reshape(2, 8)


class Bare:
    """Carries the state from call to call, and checks nothing."""

    def __init__(self, path, batch=2, kernels=False):
        self.manifest = read_manifest(path)
        self.state = initial_values(self.manifest, batch, 64)
        if path.suffix == ".pt":
            with warnings.catch_warnings(action="ignore"):
                self.run = self._script(torch.jit.load(path))
            return
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        if kernels:
            options.register_custom_ops_library(str(kernel_library()))
        stock = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [value.name for value in stock.get_inputs()]
        self.run = lambda *arrays: stock.run(None, dict(zip(names, arrays, strict=True)))

    @staticmethod
    def _script(module):
        def run(*arrays):
            results = module(*map(torch.tensor, arrays))
            return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]

        return run

    def __call__(self, x):
        output, *self.state = self.run(np.asarray(x), *self.state)
        return output


def exported(model, x, folder, **options):
    path = folder / ("m.pt" if options.get("format") else "m.onnx")
    seqx.export(model, (x,), path, **options)
    return path


def tied():
    """It has 12 positions, and 3 rows of its own."""

    def forward(m, ids):
        x = m.embed(ids) + m.places[: ids.shape[1]] + m.rows[: ids.shape[0]]
        return F.linear(x, m.embed.weight)

    torch.manual_seed(0)
    return Lambda(forward, embed=nn.Embedding(64, 32), places=noise(12, 32), rows=noise(3, 1, 32))


FORMS = {
    "stateful": {},
    "stateless": {"stateless": True},
    "step": {"step": True, "batch": 2},
    "last only": {"last_only": True},
    "inline int8": {"inline": True, "quantize": "int8"},
    "int8": {"quantize": "int8"},
    "int8 step": {"quantize": "int8", "step": True, "batch": 2},
    "torchscript": {"format": "torchscript"},
    "stateless torchscript": {"format": "torchscript", "stateless": True},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_enforces_its_limits_and_ids(form, tmp_path):
    model, options = tied(), FORMS[form]
    path, ids = exported(model, IDS, tmp_path, **options), np.arange(26).reshape(2, 13)
    sizes = [12] if "stateless" in form else [1] * 12 if "step" in form else [5, 1, 6]
    for kernels in {False, "quantize" in options}:
        bare = Bare(path, kernels=kernels)
        for token in (-1, -64, 64):
            with pytest.raises(Exception, match=r"out of (data )?bounds"):
                bare(np.array([[3], [token]]))
        *chunks, rest = np.split(ids, np.cumsum(sizes), axis=1)
        last = [bare(chunk) for chunk in chunks][-1][:, -1]
        assert_close(last, model(torch.tensor(ids[:, :12]))[:, -1], 0.05 if "quantize" in options else 1e-4)
        with pytest.raises(Exception, match="max_length: this model takes at most 12 steps"):
            bare(ids if "stateless" in form else rest)
        if "step" not in form:
            assert len(Bare(path, 3, kernels)(np.zeros((3, 2), np.int64))) == 3
            with pytest.raises(Exception, match="max_batch: this model takes a batch of at most 3"):
                Bare(path, 4, kernels)(np.zeros((4, 2), np.int64))
    if form == "int8":
        assert {"QuantizedEmbedding", "QuantizedLinear"} <= set(op_types(path))
        assert not any(list(tensor.dims) == [64, 32] for tensor in onnx.load(path).graph.initializer)


def test_a_model_with_no_memory_counts_each_rows_steps(tmp_path):
    path = exported(nn.Linear(3, 3), noise(2, 4, 3), tmp_path, max_length=6)
    bare = Bare(path)
    bare.state = [np.array([0, 4])]
    bare(noise(2, 2, 3))
    with pytest.raises(Exception, match="at most 6 steps"):
        bare(noise(2, 1, 3))


def test_a_file_with_no_limit_pays_for_none(tmp_path):
    assert op_types(exported(nn.Linear(3, 3, bias=False), noise(2, 4, 3), tmp_path)) == ["MatMul"]


def test_a_step_file_is_refused_a_batch_past_the_limit(tmp_path):
    with pytest.raises(seqx.InputError, match="at most 3"):
        exported(tied(), IDS, tmp_path, step=True, batch=4)


@pytest.mark.parametrize("options", [{}, {"format": "torchscript"}], ids=["onnx", "torchscript"])
def test_a_model_with_another_answer_for_short_sequences_does_not_stream(options, tmp_path):
    model, x = Lambda(lambda m, x: x if x.shape[1] < 4 else x.clamp(-50, 50)), noise(2, 8, 3)
    path = exported(model, x, tmp_path, **options)
    assert "length 1 otherwise" in read_manifest(path).no_stream_reason
    assert_close(Bare(path)(100 * x[:, :4]), model(100 * x[:, :4]))
    with pytest.raises(Exception, match="min_length: this model needs at least 4 steps"):
        Bare(path)(x[:, :3])
    with pytest.raises(seqx.ExportError, match="no one-step form"):
        exported(model, x, tmp_path, step=True, **options)


def test_a_model_that_only_fails_on_short_sequences_streams_from_one_step(tmp_path):
    model = Lambda(lambda m, x: x + torch.cat([x.new_zeros(x.shape[0], 3, 2), x[:, :-3]], 1))
    x = noise(2, 9, 2)
    session = seqx.Session(exported(model, x, tmp_path))
    assert session.manifest.min_length > 2
    assert_close(in_chunks(session, x, [1, 1, 1]), model(x))


def in_a_loop(m, ids):
    token, steps = torch.zeros_like(ids[:, 0]), []
    for t in range(ids.shape[1]):
        steps.append(F.embedding(ids[:, t] + token, m.table))
        token = (steps[-1].sum(-1) > 100).long()
    return torch.stack(steps, 1)


LOOKUPS = {
    "brackets": lambda m, ids: m.table[ids],
    "both": lambda m, ids: m.table[ids] + F.embedding(ids, m.table[:18]),
    "int32": lambda m, ids: F.embedding(ids.int(), m.table),
    "shifted": lambda m, ids: F.embedding(ids + 1, m.table),
    "index_select": lambda m, ids: m.table.index_select(0, ids.flatten()).view(*ids.shape, 4),
    "gather": lambda m, ids: m.table[:, 0].expand(ids.shape[0], 20).gather(1, ids),
    "not the last step": lambda m, ids: F.embedding(ids[:, :-1], m.table).sum(1),
    "in a loop": in_a_loop,
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_valid_ids_are_pytorchs(name, tmp_path):
    model = Lambda(LOOKUPS[name], table=noise(20, 4))
    path = exported(model, IDS, tmp_path)
    session = seqx.Session(path, threads=1)
    for token in (-21, -20, -2, -1, 0, 17, 18, 19, 20):
        for ids in (torch.tensor([[1, token, 2]] * 2), torch.tensor([[1, 2, token]] * 2)):
            try:
                want = model(ids)
            except (IndexError, RuntimeError):
                with pytest.raises(seqx.InputError, match=r"\bids?\b"):
                    session.run(ids)
                with pytest.raises(Exception, match=r"out of data bounds|Out of range"):
                    Bare(path)(ids)
            else:
                assert_close(session.run(ids), want)
                assert_close(Bare(path)(ids), want)


def test_each_column_of_ids_has_its_own_table(tmp_path):
    def forward(m, ids):
        return m.small(ids[..., 0]) + m.large(ids[..., 1])

    model, ids = Lambda(forward, small=nn.Embedding(5, 4), large=nn.Embedding(900, 4)), torch.tensor([[[4, 899]]])
    stream = seqx.Session(exported(model, torch.zeros(2, 8, 2, dtype=torch.int64), tmp_path)).stream()
    with pytest.raises(seqx.InputError, match="outside its table"):
        stream.feed(ids.flip(2).numpy())
    assert_close(stream.feed(ids.numpy()), model(ids))


def test_a_row_chosen_by_the_length_is_not_taken_for_a_constant(tmp_path):
    late = F.pad(noise(1, 3), (0, 0, 5000, 0))
    model, x = Lambda(lambda m, x: x + m.places[: x.shape[1]][-1], places=late), noise(1, 5001, 3)
    session = seqx.Session(exported(model, x[:, :8], tmp_path))
    assert not session.streamable
    assert_close(session.run(x), model(x))
