import importlib
import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from exporting import export_and_compare, noise
from torch.nn import functional as F
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

from seqx import ExportError, InputError
from seqx.models import MambaLM, stand_ins

with stand_ins.installed():
    import mamba_ssm.ops.triton.layer_norm
    from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
    from causal_conv1d.causal_conv1d_interface import causal_conv1d_ref
    from mamba_ssm import Mamba, Mamba2, Mamba3, MambaLMHeadModel, mamba_inner_fn
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MixerModel
    from mamba_ssm.modules.block import Block
    from mamba_ssm.modules.mamba2_simple import Mamba2Simple
    from mamba_ssm.modules.mlp import GatedMLP
    from mamba_ssm.modules.ssd_minimal import segsum, ssd_minimal_discrete
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
    from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo
    from mamba_ssm.ops.triton.layernorm_gated import LayerNorm
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shapes", [[(2, 3, 7)] * 2, [(2, 1, 3, 7)] * 2, [(2, 2, 3, 7)] * 2, [(4, 3), (2, 2, 3, 7)]])
def test_selective_scan_equals_its_closed_form(shapes):
    u, delta, z = torch.randn(3, 2, 4, 7, dtype=torch.float64)
    A, (D, bias) = -torch.rand(4, 3).double(), torch.randn(2, 4).double()
    B, C = (torch.randn(shape).double() for shape in shapes)

    def each_channel(part):
        if part.dim() == 2:
            return part[None, :, :, None]
        return part[:, None] if part.dim() == 3 else part.repeat_interleave(4 // part.shape[1], 1)

    dt = F.softplus(delta + bias[:, None])[:, :, None]
    decay = (dt * A[..., None]).cumsum(-1).exp()
    states = decay * (dt * u[:, :, None] * each_channel(B) / decay).cumsum(-1)
    want = ((states * each_channel(C)).sum(2) + D[:, None] * u) * F.silu(z)
    got = selective_scan_fn(u, delta, A, B, C, D, z, bias, delta_softplus=True, return_last_state=True)
    torch.testing.assert_close(got, (want, states[..., -1]))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("options", [{"dt_softplus": True}, {"dt_softplus": True, "dt_limit": (0.3, 0.9)}, {}])
def test_chunk_scan_equals_the_chunked_algorithm_of_transformers(groups, options):
    B, C = torch.randn(2, 2, 11, groups, 5)
    arguments = (torch.randn(2, 11, 4, 3), torch.randn(2, 11, 4), -torch.rand(4), B, C, 4)
    more = {"D": torch.randn(4), "dt_bias": torch.randn(4), "initial_states": torch.randn(2, 4, 3, 5)}
    more |= {"return_final_states": True, **options}
    got = mamba_chunk_scan_combined(*arguments, **more, state_dtype=torch.float32)
    torch.testing.assert_close(got, mamba2_chunk_scan(*arguments, **more))


def test_the_minimal_scan_is_masked_attention():
    X, A, (B, C), first = noise(2, 8, 4, 3), -torch.rand(2, 8, 4), noise(2, 2, 8, 4, 5), noise(2, 1, 4, 3, 5)
    want = torch.einsum("bthn,bshn,bhts,bshp->bthp", C, B, segsum(A.mT).exp(), X)
    want += torch.einsum("bthn,bhpn,bth->bthp", C, first[:, 0], A.cumsum(1).exp())
    head, state = ssd_minimal_discrete(X[:, :4], A[:, :4], B[:, :4], C[:, :4], 4, first)
    rest, _ = ssd_minimal_discrete(X[:, 4:], A[:, 4:], B[:, 4:], C[:, 4:], 4, state[:, None])
    torch.testing.assert_close(torch.cat([head, rest], 1), want)


@pytest.mark.parametrize("rank", [1, 3])
def test_mamba3_is_attention_with_complex_keys(rank):
    (Q, K), (V, Z), speeds = noise(2, 2, 9, rank, 1, 8), noise(2, 2, 9, 2, 3), noise(2, 9, 2, 2)
    (rate, dt, trap), (Q_bias, K_bias), D = torch.rand(3, 2, 2, 9), noise(2, 2, rank, 8), noise(2)
    up, gate, down = noise(3, 2, rank, 3) if rank > 1 else torch.ones(3, 2, 1, 3)
    turns = F.pad((math.pi * speeds.tanh() * dt.mT[..., None]).cumsum(1), (0, 2))[:, :, None]

    def turned(x):
        pair = x.chunk(2, -1) if rank > 1 else (x[..., ::2], x[..., 1::2])
        return torch.complex(*pair) * torch.exp(1j * turns)

    q, k = turned(Q + Q_bias.transpose(0, 1)), turned(K + K_bias.transpose(0, 1))
    from_next = F.pad((dt * (-trap).sigmoid())[..., 1:], (0, 1))[:, :, None] * torch.ones(9, 9).tril(-1)
    weights = segsum(-rate * dt).exp() * ((dt * trap.sigmoid())[:, :, None] + from_next)
    scores, values = torch.einsum("btrhn,bsuhn->bhtsru", q, k.conj()).real, V[:, :, :, None] * up
    y = torch.einsum("bhtsru,bhts,bshup->bthrp", scores, weights, values) + D[:, None, None] * values
    want, steps = (y * F.silu(Z[:, :, :, None] * gate) * down).sum(3), (V, -rate * dt, dt, trap)
    if rank > 1:
        got = mamba3_mimo(Q, K, *steps, Q_bias, K_bias, up, gate, down, speeds, D, Z, 16, 4, V.dtype)
    else:
        got = mamba3_siso_combined(Q[:, :, 0], K[:, :, 0], *steps, Q_bias[:, 0], K_bias[:, 0], speeds, D, Z)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"is_mimo": True, "is_outproj_norm": True, "ngroups": 2}])
def test_mamba3_streams(options, tmp_path):
    export_and_compare(Mamba3(8, d_state=8, headdim=4, **options), noise(2, 60, 8), tmp_path / "m.onnx")


def test_the_simple_mamba2_starts_from_its_learned_state(tmp_path):
    simple, x = Mamba2Simple(8, 5, headdim=4, ngroups=2, learnable_init_states=True), noise(2, 30, 8)
    full = Mamba2(8, 5, headdim=4, ngroups=2)
    full.load_state_dict(simple.state_dict(), strict=False)
    torch.testing.assert_close(simple(x), full(x))
    torch.nn.init.normal_(simple.init_states)
    assert not torch.allclose(simple(x), full(x), atol=1e-2)
    assert "model: MultiHeadScan" in export_and_compare(simple, x, tmp_path / "m.onnx").fused


def test_convolution_is_causal_and_carries_its_state():
    x, weight, bias = torch.randn(2, 3, 9), torch.randn(3, 4), torch.randn(3)
    want = F.silu((F.pad(x, (3, 0)).unfold(2, 4, 1) * weight[:, None]).sum(-1) + bias[:, None])
    torch.testing.assert_close(causal_conv1d_fn(x, weight, bias, activation="swish"), want)
    torch.testing.assert_close(causal_conv1d_fn(x, weight, bias, "silu"), want)
    head, state = causal_conv1d_fn(x[..., :2], weight, bias, return_final_states=True, activation="silu")
    rest = causal_conv1d_fn(x[..., 2:], weight, bias, initial_states=state, activation="silu")
    torch.testing.assert_close(torch.cat([head, rest], 2), want)
    torch.testing.assert_close(causal_conv1d_ref(x[..., 2:], weight, bias, state, False, None, "silu"), rest)


def test_whole_mixer_functions_equal_the_modules():
    x, m = torch.randn(2, 9, 8), Mamba(8, bias=True, layer_idx=0, device="cuda")
    weights = m.conv1d.weight, m.conv1d.bias, m.x_proj.weight, m.dt_proj.weight, m.out_proj.weight, m.out_proj.bias
    got = mamba_inner_fn(m.in_proj(x).transpose(1, 2), *weights, -m.A_log.exp(), D=m.D, delta_bias=m.dt_proj.bias)
    torch.testing.assert_close(got, m(x))

    m = Mamba2(8, d_state=5, headdim=4, ngroups=2)
    weights = m.conv1d.weight[:, 0], m.conv1d.bias, m.dt_bias, -m.A_log.exp(), m.D
    norm = {"rmsnorm_weight": m.norm.weight, "rmsnorm_eps": m.norm.eps, "norm_before_gate": False}
    got = mamba_split_conv1d_scan_combined(
        m.in_proj(x), *weights, 64, outproj_weight=m.out_proj.weight, headdim=4, ngroups=2, **norm
    )
    torch.testing.assert_close(got, m(x))


def test_fused_norms_add_the_residual_first():
    norms = mamba_ssm.ops.triton.layer_norm
    (x, residual), (weight, bias) = torch.randn(2, 3, 6), torch.randn(2, 6)
    total = x + residual
    want = total / (total.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight
    torch.testing.assert_close(norms.rms_norm_fn(x, weight, None, residual, eps=0.1, prenorm=True), (want, total))
    want = (total - total.mean(-1, keepdim=True)) / (total.var(-1, correction=0, keepdim=True) + 0.1).sqrt()
    torch.testing.assert_close(norms.layer_norm_fn(x, weight, bias, residual, eps=0.1), want * weight + bias)


def test_the_gated_layer_norm_works_in_groups():
    norm, (x, z) = LayerNorm(6, group_size=3, norm_before_gate=False), noise(2, 5, 6)
    weight, bias = (torch.nn.init.normal_(value) for value in (norm.weight, norm.bias))
    torch.testing.assert_close(norm(x, z), F.group_norm(x * F.silu(z), 2, weight, bias))


@pytest.mark.parametrize("sizes", [(8, 2, 0, 13, {"d_state": 3}), (8, 2, 13, {"d_state": 3})], ids=["2.x", "1.x"])
def test_the_backbone_takes_its_arguments_by_position(sizes):
    model = MixerModel(*sizes, fused_add_norm=True)
    assert (model.embedding.num_embeddings, model.fused_add_norm) == (13, True)
    assert [(block.layer_idx, block.mixer.d_state, block.mlp) for block in model.layers] == [(0, 3, None), (1, 3, None)]


def test_a_saved_language_model_loads(tmp_path):
    config, tokens = {"d_model": 8, "n_layer": 1, "vocab_size": 13}, torch.randint(13, (2, 7))
    model = MambaLMHeadModel(MambaConfig(**config))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"pytorch_model\.bin does not exist"):
        MambaLMHeadModel.from_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = MambaLMHeadModel.from_pretrained(str(tmp_path), device="cuda", dtype=torch.float16)
    torch.testing.assert_close(loaded(tokens), model(tokens))


def test_block_with_an_mlp_is_two_residual_branches():
    block, x = Block(8, Mamba, GatedMLP), torch.randn(2, 5, 8)
    middle = x + block.mixer(block.norm(x))
    torch.testing.assert_close(sum(block(x)), middle + block.mlp(block.norm2(middle)))


def test_language_model_equals_the_built_in_one_and_is_reported():
    model, ours = MambaLMHeadModel(MambaConfig(d_model=8, n_layer=2, vocab_size=13)), MambaLM(16, 8, 2)
    ours.load_state_dict(model.state_dict())
    tokens = torch.randint(13, (2, 7))
    with stand_ins.recording() as usage:
        want = ours(tokens)
        assert usage.notes == ()
        torch.testing.assert_close(model(tokens).logits, want)
    assert "mamba_ssm.Mamba," in usage.notes[0]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: Mamba2(8, headdim=4)(torch.zeros(1, 2, 8), seq_idx=torch.zeros(1, 2)), "seq_idx"),
        (lambda: Mamba(8)(torch.zeros(1, 2, 8), inference_params=object()), "inference_params"),
        (lambda: Mamba2(8, headdim=4, d_ssm=8), "d_ssm"),
        (lambda: causal_conv1d_update(), "causal_conv1d_update"),
    ],
)
def test_what_is_not_modelled_is_refused(call, named):
    with pytest.raises(ExportError, match=named):
        call()


def test_probing_libraries_do_not_see_the_stand_ins():
    with stand_ins.installed():
        assert importlib.util.find_spec("mamba_ssm") is None
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("causal_conv1d")
        with pytest.raises(ModuleNotFoundError):
            exec("import mamba_ssm", {"__name__": "transformers.models.mamba"})
        with pytest.raises(ModuleNotFoundError, match="no stand-in"):
            exec("import mamba_ssm.modules.mamba9", {})
    with pytest.raises(ModuleNotFoundError):
        exec("import mamba_ssm", {})


def test_a_module_made_by_hand_or_a_plain_folder_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm", SimpleNamespace(Mamba="by hand"))
    (tmp_path / "causal_conv1d").mkdir()
    (tmp_path / "causal_conv1d/mine.py").write_text("value = 'in a folder'")
    monkeypatch.syspath_prepend(tmp_path)
    with stand_ins.installed():
        from causal_conv1d.mine import value
        from mamba_ssm import Mamba
    del sys.modules["causal_conv1d"], sys.modules["causal_conv1d.mine"]
    assert (Mamba, value) == ("by hand", "in a folder")


def test_the_users_own_copy_is_never_replaced(tmp_path, monkeypatch):
    (tmp_path / "causal_conv1d.py").write_text("causal_conv1d_fn = 'edited'")
    monkeypatch.syspath_prepend(tmp_path)
    with stand_ins.installed():
        from causal_conv1d import causal_conv1d_fn
    del sys.modules["causal_conv1d"]
    assert causal_conv1d_fn == "edited"
