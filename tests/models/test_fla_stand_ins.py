"""The stand-ins for flash-linear-attention, against products of each step's transition matrix."""

import importlib.util
import sys

import pytest
import torch
from exporting import Lambda, export_and_compare, noise
from torch import nn
from torch.nn import functional as F

from seqx import ExportError
from seqx.models import stand_ins

with stand_ins.installed():
    from fla import ops
    from fla.modules import FusedRMSNormGated, GroupNorm, RMSNorm, RotaryEmbedding, ShortConvolution
    from fla.modules.token_shift import token_shift
    from fla.ops.gla import chunk_gla
    from fla.ops.rwkv7.fused_recurrent import fused_mul_recurrent_rwkv7

HEADS, KEYS, VALUES = 2, 4, 3


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def unrolled(q, moves, writes, first, late=False):
    """S = moves S + writes, expanded into a sum over the steps so far. With `late`, q reads S before its step."""

    def state(steps):
        total, carried = 0, torch.eye(KEYS, dtype=q.dtype)
        for t in reversed(range(steps)):
            total, carried = total + carried @ writes[:, t], carried @ moves[:, t]
        return total + carried @ first

    ys = [torch.einsum("bhk,bhkv->bhv", q[:, t], state(t + 1 - late)) for t in range(q.shape[1])]
    return torch.stack(ys, 1), state(q.shape[1])


def case(name, seed):
    """The arguments, and the outputs and last state at a scale of 1."""
    q, k, g, a, b = noise(5, 2, 6, HEADS, KEYS, seed=seed).double()
    v, first = noise(2, 6, HEADS, VALUES, seed=seed).double(), noise(2, HEADS, KEYS, VALUES, seed=seed).double()
    g, beta, eye, u = F.logsigmoid(g), a[..., 0].sigmoid(), torch.eye(KEYS).double(), b[0, 0]
    by_key, by_head, kv = g.exp().diag_embed(), g[..., :1, None].exp() * eye, outer(k, v)
    erase, delta = eye - outer(beta[..., None] * k, k), beta[..., None, None] * kv
    fixed = torch.tensor([31 / 32, 63 / 64]).double()[:, None, None] * eye
    arguments, moves, writes = {
        "gla": ((q, k, v, g), by_key, kv),
        "simple_gla": ((q, k, v, g[..., 0]), by_head, kv),
        "retention": ((q, k, v), fixed.expand_as(by_key), kv),
        "linear_attn": ((q, k, v), eye.expand_as(by_key), kv),
        "delta_rule": ((q, k, v, beta), erase, delta),
        "gated_delta_rule": ((q, k, v, g[..., 0]), erase @ by_head, delta),
        "kda": ((q, k, v, g, beta), erase @ by_key, delta),
        "rwkv6": ((q, k, v, g, u), by_key, kv),
        "rwkv7": ((q, g, k, v, a, b), by_key + outer(b, a), kv),
    }[name]
    y, last = unrolled(q, moves, writes, first, late=name == "rwkv6")
    y = y + torch.einsum("bthk,hk,bthkv->bthv", q, u, kv) if name == "rwkv6" else y
    options = {"gated_delta_rule": {"beta": beta}, "linear_attn": {"normalize": False}}.get(name, {})
    return arguments, options | {"initial_state": first, "output_final_state": True}, y, last


NAMES = ["gla", "simple_gla", "retention", "linear_attn", "delta_rule", "gated_delta_rule", "kda", "rwkv6", "rwkv7"]


@pytest.mark.parametrize(("seed", "form"), list(enumerate(["chunk", "fused_chunk", "fused_recurrent"])))
@pytest.mark.parametrize("name", NAMES)
def test_each_form_equals_its_unrolled_sum(name, seed, form):
    function, (arguments, options, y, last) = getattr(ops, f"{form}_{name}"), case(name, seed)
    torch.testing.assert_close(function(*arguments, scale=0.3, **options), (0.3 * y, last))
    usual = 1 if name == "rwkv7" and form != "fused_recurrent" else KEYS**-0.5
    torch.testing.assert_close(function(*arguments, **options | {"output_final_state": False}), (usual * y, None))


def test_layouts_and_directions():
    arguments, options, y, last = case("gla", 0)
    options["scale"] = 1
    got = chunk_gla(*(x.transpose(1, 2) for x in arguments), head_first=True, **options)
    torch.testing.assert_close(got, (y.transpose(1, 2), last))
    got = ops.fused_recurrent_gla(*(x.flip(1) for x in arguments), reverse=True, **options)
    torch.testing.assert_close(got, (y.flip(1), last))
    options["initial_state"] = options["initial_state"].mT
    torch.testing.assert_close(chunk_gla(*arguments, state_v_first=True, **options), (y, last.mT))


def test_work_that_a_kernel_takes_over():
    (q, k, v, g, beta), (A_log, bias) = case("kda", 1)[0], (noise(HEADS).double(), noise(HEADS * KEYS).double())
    unit_q, unit_k = ((x / (x.square().sum(-1, True) + 1e-6).sqrt()).expand_as(g) for x in (q[:, :, :1], k[:, :, :1]))
    rate, shifted = A_log.exp()[:, None], g + bias.view(HEADS, KEYS)
    flags = dict.fromkeys([f"use_{work}_in_kernel" for work in ("qk_l2norm", "gate", "beta_sigmoid")], True)
    for bound, decay in ((None, -rate * F.softplus(shifted)), (-5, -5 * (rate * shifted).sigmoid())):
        gate = {"A_log": A_log, "dt_bias": bias, "lower_bound": bound, "allow_neg_eigval": True}
        got = ops.chunk_kda(q[:, :, :1], k[:, :, :1], v, g, beta, **flags, **gate)
        torch.testing.assert_close(got, ops.chunk_kda(unit_q, unit_k, v, decay, 2 * beta.sigmoid()))
    got = fused_mul_recurrent_rwkv7(q, g, k, v, unit_k, q.sigmoid())
    torch.testing.assert_close(got, ops.chunk_rwkv7(q, g, k, v, -unit_k, unit_k * q.sigmoid()))


def test_normalised_linear_attention_is_a_weighted_mean():
    q, k, v = noise(3, 2, 7, HEADS, KEYS).exp()
    weights = torch.einsum("bthk,bshk->bhts", q, k).tril()
    want = torch.einsum("bhts,bshv->bthv", weights / weights.sum(-1, True), v)
    head, state = ops.chunk_linear_attn(q[:, :3], k[:, :3], v[:, :3], output_final_state=True)
    rest, _ = ops.chunk_linear_attn(q[:, 3:], k[:, 3:], v[:, 3:], initial_state=state)
    torch.testing.assert_close(torch.cat([head, rest], 1), want)


def test_rotary_positions_multiply_by_a_phase():
    x = noise(2, 7, HEADS, 6)
    phases = torch.exp(1j * torch.arange(3, 10)[:, None, None] * torch.tensor([1, 0.1]))
    want = torch.view_as_real(torch.complex(x[..., 0:4:2], x[..., 1:4:2]) * phases).flatten(-2)
    q, k = RotaryEmbedding(4, base=100, interleaved=True)(x, -x, 3)
    torch.testing.assert_close((q, -k), [torch.cat([want, x[..., 4:]], -1)] * 2)


def test_the_small_modules():
    x, gate = noise(2, 2, 7, 6)
    unit = x / (x.square().mean(-1, True) + 1e-5).sqrt()
    torch.testing.assert_close(RMSNorm(6)(x - gate, gate, prenorm=True), (unit, x))
    torch.testing.assert_close(FusedRMSNormGated(6, activation="sigmoid")(x, gate), unit * gate.sigmoid())
    torch.testing.assert_close(GroupNorm(2, 6)(x), F.group_norm(x.flatten(0, 1), 2).view_as(x))
    torch.testing.assert_close(token_shift(x, cache=gate[:, 0]), -x.diff(dim=1, prepend=gate[:, :1]))

    conv = ShortConvolution(6, 4)
    want = F.silu((F.pad(x, (0, 0, 3, 0)).unfold(1, 4, 1) * conv.weight[:, 0]).sum(-1))
    head, cache = conv(x[:, :2], output_final_state=True)
    rest, cache = conv(x[:, 2:], cache=cache, output_final_state=True)
    torch.testing.assert_close((torch.cat([head, rest], 1), cache), (want, x[:, -4:].mT))


@pytest.mark.parametrize(
    "mix",
    [
        lambda q, k, v, g: ops.chunk_gated_delta_rule(
            q, k, v, g[..., 0], g[..., 1].exp(), use_qk_l2norm_in_kernel=True
        ),
        lambda q, k, v, g: ops.chunk_retention(*RotaryEmbedding(KEYS)(q, k), v),
        lambda q, k, v, g: ops.chunk_linear_attn(q.sigmoid(), k.sigmoid(), v),
        lambda q, k, v, g: fused_mul_recurrent_rwkv7(q, g, k, v, F.normalize(k, dim=-1), q.sigmoid()),
    ],
)
def test_a_layer_streams_and_says_what_was_substituted(mix, tmp_path):
    def forward(m, x):
        q, k, v, g = m.conv(m.wide(x))[0].unflatten(-1, (4, HEADS, KEYS)).unbind(2)
        return m.norm(mix(q, k, v, F.logsigmoid(g))[0], q).flatten(2)

    torch.manual_seed(0)
    model = Lambda(forward, wide=nn.Linear(4, 32), conv=ShortConvolution(32, 4), norm=FusedRMSNormGated(KEYS, eps=0.1))
    assert "fla.ops." in export_and_compare(model, noise(2, 40, 4), tmp_path / "m.onnx").notes[0]


@pytest.mark.parametrize("option", ["cu_seqlens", "gv", "return_intermediate_states", "an_option_of_a_later_release"])
def test_what_is_not_modelled_is_refused(option):
    with pytest.raises(ExportError, match=option):
        ops.fused_recurrent_gla(*case("gla", 0)[0], **{option: torch.ones(1)})


INSTALLED = {
    "fla_core-0.6.2.dist-info/METADATA": "",
    "fla/__init__.py": "import a_triton_that_is_missing",
    "fla/ops/__init__.py": "import a_triton_that_is_missing",
    "fla/ops/gla/__init__.py": "from .chunk import chunk_gla\nfrom fla.ops.gla.naive import naive_gla as plain",
    "fla/ops/gla/chunk.py": "import a_triton_that_is_missing",
    "fla/ops/gla/naive.py": "def naive_gla(): return 'its own'",
    "fla/modules/__init__.py": "",
    "fla/modules/mlp.py": "class Other: pass",
    "fla/layers/__init__.py": "from .gpu_only import Other\nfrom .gla import Layer",
    "fla/layers/gla.py": "from ..ops.gla import chunk_gla\nfrom fla.ops import chunk_kda\nLayer = chunk_gla, chunk_kda",
}


def test_an_installed_package_keeps_its_plain_files(tmp_path, monkeypatch):
    for name, text in INSTALLED.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "fla", raising=False)
    with stand_ins.installed():
        from fla.layers import Layer
        from fla.modules.mlp import Other
        from fla.ops.gla import naive, plain

        assert importlib.util.find_spec("fla").origin == str(tmp_path / "fla/__init__.py")
        with pytest.raises(ModuleNotFoundError, match="a_triton_that_is_missing"):
            importlib.import_module("fla.ops.gla")
    assert Layer == (chunk_gla, ops.chunk_kda)
    assert plain() == naive.naive_gla() == "its own"
    assert isinstance(Other, type)
