"""Scans that work in chunks give their outputs step by step. Edited copies are never replaced by something else."""

import functools
import math
import types

import numpy as np
import pytest
import torch
from exporting import assert_close, in_chunks, noise
from torch import nn
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel

import seqx
from seqx import calling
from seqx.calling.namespaces import namespaces_used
from seqx.exporter.capture.chunks.search import installed, stepwise_forms
from seqx.exporter.example import Example
from seqx.parity.original import Original

CONFIG = types.SimpleNamespace(window=100, far=10**6)
CHUNK = 4


def unchanged(x, *_):
    return x


def decayed(q, k, v, g, size=CHUNK, before=unchanged, between=unchanged):
    """Linear attention with a decay for each head, on [batch, heads, time, ...]. It needs whole chunks."""
    assert q.shape[2] % size == 0
    q, k, v, g = (x.unflatten(2, (-1, size)) for x in (q, k, v, before(g)))
    g = g.cumsum(-1).unsqueeze(-1)
    weights = (g - g.mT).masked_fill(torch.ones(size, size, dtype=torch.bool).triu(1), -math.inf).exp()
    state, outputs = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for i in range(q.shape[2]):
        (q_i, k_i, v_i, g_i), last = (x[:, :, i] for x in (q, k, v, g)), g[:, :, i, -1:]
        outputs.append((q_i @ k_i.mT * weights[:, :, i]) @ v_i + (q_i * g_i.exp()) @ state)
        state = between(last.exp() * state + (k_i * (last - g_i).exp()).mT @ v_i, i)
    return torch.cat(outputs, 2), state


class Mixer(nn.Module):
    def __init__(self, scan):
        super().__init__()
        torch.manual_seed(0)
        self.scan, self.mix, self.A = scan, nn.Linear(6, 2 * 10), nn.Parameter(-torch.rand(2, 1))

    def forward(self, x):
        q, k, v, dt = self.mix(x).unflatten(-1, (2, 10)).transpose(1, 2).split([3, 3, 3, 1], -1)
        dt = F.softplus(dt)
        return self.scan(q, k, v * dt, self.A * dt[..., 0])[0].transpose(1, 2).flatten(2)


class Padded(Mixer):
    """It pads before it calls the scan."""

    def __init__(self):
        super().__init__(decayed)
        self.options = types.SimpleNamespace(size=CHUNK)

    def forward(self, x):
        length, size = x.shape[1], self.options.size
        q, k, v, g = self.mix(F.pad(x, (0, 0, 0, -length % size))).unflatten(-1, (2, 10)).transpose(1, 2).split(3, -1)
        return decayed(q, k, v, F.logsigmoid(g[..., 0]), size)[0][:, :, :length].transpose(1, 2).flatten(2)


class Blocks(nn.Module):
    """No plain recurrence is like it, and its loop is part of `forward`."""

    def __init__(self):
        super().__init__()
        self.block, self.mix = 16, nn.Linear(6, 6)

    def forward(self, x):
        x, total, outputs = self.mix(x), x.new_zeros(len(x), 1, 6), []
        for start in range(0, x.shape[1], self.block):
            sums = total + x[:, start : min(x.shape[1], start + self.block)].sin().cumsum(1)
            total = sums[:, -1:]
            outputs.append(sums.tanh())
        return torch.cat(outputs, 1)


def streams_rightly(model, path, **options):
    """The original runs on whole chunks, and the file on a length that is not."""
    x = noise(3, 48, 6)
    manifest = seqx.export(model, (x[:2, :8],), path, **options).manifest
    assert manifest.streamable and (manifest.min_length, manifest.max_length) == (1, None)
    with torch.no_grad():
        assert_close(in_chunks(seqx.Session(path), x[:, :45], [1, 1, 3, 18]), model(x)[:, :45])
    return manifest


def forms_for(model, x=None):
    example = Example.of(model, (noise(1, 8, 6) if x is None else x,), 1, None)
    with calling.evaluating(model):
        namespaces = namespaces_used(lambda: model(*example.values))
        return stepwise_forms(model, example, namespaces)


def notes_for(model):
    return [form.note for form in forms_for(model)]


def test_a_scan_is_known_by_what_it_does_and_is_fused(tmp_path):
    model = Mixer(decayed)
    manifest = streams_rightly(model, tmp_path / "m.onnx")
    assert manifest.fused == ("model: MultiHeadScan",)
    assert "`decayed` is exported as the plain recurrence" in manifest.notes[0]
    assert model.scan is decayed and decayed.__defaults__[0] == CHUNK
    x = noise(2, 12, 6)
    assert_close(Original(model, manifest)(x[:, :9].numpy())[0], model(x)[:, :9])


def test_padding_outside_the_scan_goes_too(tmp_path):
    model = Padded()
    manifest = streams_rightly(model, tmp_path / "m.onnx")
    assert len(manifest.notes) == 2 and model.options.size == CHUNK


@pytest.mark.parametrize("options", [{}, {"step": True, "batch": 3}, {"format": "torchscript"}], ids=str)
def test_any_other_scan_runs_with_chunks_of_one_step(options, tmp_path):
    model, path, x = Blocks(), tmp_path / ("m.pt" if "format" in options else "m.onnx"), noise(3, 37, 6)
    manifest = seqx.export(model, (x[:2, :8],), path, **options).manifest
    assert manifest.streamable and "with chunks of one step" in manifest.notes[0]
    assert model.block == 16 and "forward" not in vars(model)
    if "format" not in options:
        stream = seqx.Session(path).stream(batch=3)
        assert_close(np.concatenate([stream.feed(step) for step in x.split(1, 1)], 1), model(x))


def in_a_closure(scan):
    return lambda q, k, v, g: scan(q, k, v, g)


def reordered(g, values, keys, queries, scale=0.3):
    y, state = decayed(queries.transpose(1, 2) * scale, keys, values, g)
    return y, (None, state.mT)


def while_steps_remain(q, k, v, g, size=16):
    state, outputs, start = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), torch.empty_like(v), 0
    while start < q.shape[2]:
        a, b, c = (x[..., start : start + size, :] for x in (q, k, v))
        outputs[:, :, start : start + size] = a @ state + (a @ b.mT).tril() @ c
        state, start = state + b.mT @ c, start + size
    return (outputs,)


KEPT = {
    "with a while loop": while_steps_remain,
    "in a partial": functools.partial(decayed, size=8),
    "in a closure": in_a_closure(decayed),
    "with other arguments and results": lambda q, k, v, g: reordered(g, v, k, q.transpose(1, 2)),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_scan_is_found_however_it_is_called(name):
    (note,) = notes_for(Mixer(KEPT[name]))
    assert "plain recurrence" in note


def remembering(states):
    def between(state, i):
        states[i:] = [state]
        return state - 1e-3 * (torch.stack(states).sum(0) - torch.stack(states[-CONFIG.window :]).sum(0))

    return between


EDITS = {
    "a clamp on the state": {"between": lambda s, i: s.clamp(-1e3, 1e3)},
    "a clamp at the end of the range": {"between": lambda s, i: s.clamp(-1e38, 1e38)},
    "a soft cap": {"between": lambda s, i: 1e12 * torch.tanh(s / 1e12)},
    "a periodic reset": {"between": lambda s, i: s * 0 if i % 150 == 149 else s},
    "a late reset": {"between": lambda s, i: s * 0 if i == CONFIG.far else s},
    "a reset in a tensor": {"between": lambda s, i: s * (torch.tensor(float(i)) < 1e6)},
    "a window in a list": {"between": remembering([])},
    "a state in half precision": {"between": lambda s, i: s.bfloat16().to(s)},
    "cleared NaNs": {"between": lambda s, i: s.nan_to_num()},
    "a test of values": {"between": lambda s, i: s if s.abs().max() < 1e30 else s * 0},
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_chunks_leaves_nothing_to_replace_it(name):
    assert not notes_for(Mixer(functools.partial(decayed, **EDITS[name])))


def test_an_edit_to_each_step_is_kept(tmp_path):
    """A floor this low shows only after a very large value."""
    model = Mixer(functools.partial(decayed, before=lambda g: g.clamp(min=-20)))
    assert "with chunks of one step" in streams_rightly(model, tmp_path / "m.onnx").notes[0]


def test_what_depends_on_the_chunks_is_left_alone():
    def within_chunks(q, k, v, g, size=CHUNK):
        return (v.unflatten(2, (-1, size)).cumsum(3).flatten(2, 3),)

    assert not notes_for(Mixer(within_chunks))


@functools.cache
def triangle(size):
    return torch.ones(size, size).tril()


def test_probes_leave_nothing_in_a_cache(tmp_path):
    def summed(q, k, v, g, size=CHUNK):
        sums = triangle(size) @ v.unflatten(2, (-1, size))
        totals = sums[:, :, :, -1:]
        return ((sums + totals.cumsum(2) - totals).flatten(2, 3),)

    assert notes_for(Mixer(summed))
    assert {triangle(size).dtype for size in (1, 2, CHUNK)} == {torch.float32}


SMALL = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "use_cache": False, "initializer_range": 0.3}
LINEAR = SMALL | {"layer_types": ["linear_attention"], "intermediate_size": 16, "num_attention_heads": 2}
LINEAR |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PUBLISHED = {
    "mamba2": SMALL | {"num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 2, "time_step_limit": (0.01, 9.0)},
    "qwen3_5_text": LINEAR | {"linear_key_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "kimi_linear": LINEAR | {"linear_head_dim": 4, "linear_num_heads": 2},
    "xlstm": SMALL | {"hidden_size": 128, "num_heads": 2, "chunk_size": 16},
    "minimax": LINEAR | {"block_size": 16, "head_dim": 8, "num_local_experts": 2},
}


@pytest.mark.parametrize("kind", PUBLISHED)
def test_a_published_scan_and_its_form_agree_at_any_size(kind):
    torch.manual_seed(0)
    model, used = AutoModel.from_config(AutoConfig.for_model(kind, **PUBLISHED[kind])).eval(), []
    (form,) = forms_for(model, torch.arange(8)[None])
    assert form.is_own_code == (kind == "minimax")

    def run(form, args, kwargs):
        used.append(form)
        return form.plain(args, kwargs)

    for rows, length in zip(torch.randint(1, 4, (3,)), torch.randint(1, 300, (3,)), strict=True):
        tokens = torch.randint(20, (rows, length))
        with torch.no_grad(), installed([form], run):
            got = model(tokens)[0].numpy()
        assert_close(got, model(tokens)[0])
    assert len(used) == 3


def test_chunks_of_one_step_that_cannot_be_traced_are_traced_as_written(tmp_path):
    def by_table(q, k, v, g, size=16):
        parts = {i: v[:, :, i * size : (i + 1) * size].sin() for i in range(-(-v.shape[2] // size))}
        return (torch.cat(list(parts.values()), 2),)

    model, x = Mixer(by_table), noise(2, 8, 6)
    assert "with chunks of one step" in notes_for(model)[0]
    result = seqx.export(model, (x,), tmp_path / "m.onnx")
    assert result.manifest.max_length <= 16 and not any("chunks of one" in note for note in result.manifest.notes)
    assert_close(seqx.Session(result.path).run(x.numpy()), model(x))
