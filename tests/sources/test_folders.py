import importlib
import inspect
import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from seqx import InputError
from seqx.exporter.example import Example
from seqx.models import Mamba2LM, MambaLM
from seqx.sources import SourceOptions, load_source, make_example
from seqx.sources.mamba_configs import mamba_settings

TOKENS = torch.arange(26).view(2, 13) % 11
SIZES = {"vocab_size": 11, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4, "layer_norm_epsilon": 0.01}
MAMBA2 = {"num_heads": 4, "head_dim": 8, "chunk_size": 4}


def saved(folder, family, shard_size="1GB", **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES, **settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model(TOKENS, use_cache=False).logits


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mamba", {}),
        ("Mamba", {"tie_word_embeddings": False, "use_bias": True, "use_conv_bias": False, "expand": 3}),
        ("Mamba", {"intermediate_size": 23}),
        ("Mamba2", {**MAMBA2, "n_groups": 1}),
        ("Mamba2", {**MAMBA2, "n_groups": 2, "time_step_limit": (0.01, 0.05), "tie_word_embeddings": True}),
    ],
)
def test_mamba_folders_load_without_transformers(family, settings, tmp_path, monkeypatch):
    want = saved(tmp_path, family, **settings)
    (tmp_path / "tokenizer.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    source = load_source(str(tmp_path))
    torch.testing.assert_close(source.model(TOKENS), want)
    assert source.tokenizer == tmp_path / "tokenizer.json"


@pytest.mark.parametrize(("family", "settings"), [("FalconMamba", {}), ("Mamba", {"hidden_act": "gelu"})])
def test_variants_with_mambas_weight_names_go_through_transformers(family, settings, tmp_path):
    want = saved(tmp_path, family, **settings)
    model = load_source(str(tmp_path / "model.safetensors")).model
    example = make_example(model)
    assert (list(example.inputs), example.outputs) == (["input_ids"], ("logits",))
    torch.testing.assert_close(model(**example.inputs | {"input_ids": TOKENS}, use_cache=False).logits, want)


@pytest.mark.parametrize("family", ["Mamba", "FalconMamba"])
@pytest.mark.parametrize("value", [None, torch.ones(3)])
def test_a_wrong_weight_never_becomes_a_random_one(family, value, tmp_path):
    saved(tmp_path, family)
    name, weights = "backbone.layers.1.mixer.D", load_file(tmp_path / "model.safetensors")
    weights = {key: tensor.clone() for key, tensor in (weights | {name: value}).items() if tensor is not None}
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(InputError, match=name):
        load_source(str(tmp_path))


@pytest.mark.parametrize(
    ("fields", "missing"),
    [({"num_hidden_layers": 3}, r"backbone\.layers\.2"), ({"tie_word_embeddings": False}, r"lm_head\.weight")],
)
def test_the_config_says_what_must_be_there(fields, missing, tmp_path):
    saved(tmp_path, "Mamba")
    edit_config(tmp_path, **fields)
    with pytest.raises(InputError, match=f"Missing: {missing}"):
        load_source(str(tmp_path))


def test_code_in_a_folder_needs_trust(tmp_path):
    saved(tmp_path, "Mamba")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(InputError, match="--trust-code"):
        load_source(str(tmp_path))


@pytest.mark.parametrize("family", ["Mamba", "FalconMamba"])
def test_a_config_alone_gives_an_untrained_model(family, tmp_path):
    saved(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    first, second = (load_source(str(tmp_path), SourceOptions(untrained=True)).model for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("kind", "mixer"), [(MambaLM, {"d_state": 5}), (Mamba2LM, {"d_state": 5, "headdim": 4, "norm_before_gate": True})]
)
def test_original_layout_with_a_padded_vocabulary(kind, mixer, tmp_path):
    model = kind(16, 8, 2, **mixer)
    ssm_cfg = mixer | ({"layer": "Mamba2", "chunk_size": 64} if kind is Mamba2LM else {})
    config = {"d_model": 8, "n_layer": 2, "vocab_size": 11, "ssm_cfg": ssm_cfg, "pad_vocab_size_multiple": 8}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(load_source(str(tmp_path)).model(TOKENS), model(TOKENS))


def test_only_what_looks_like_an_id_is_downloaded(tmp_path, monkeypatch):
    want, asked = saved(tmp_path / "hub", "Mamba"), []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or tmp_path / "hub")
    torch.testing.assert_close(load_source("owner/mamba-1.4b").model(TOKENS), want)
    for mistyped in ("hub/latest", "runs/last.pt", "latest", "a/b/c"):
        with pytest.raises(InputError, match="does not exist"):
            load_source(mistyped)
    assert asked == ["owner/mamba-1.4b"]


def logits(source, **options):
    model = load_source(str(source), SourceOptions(**options)).model
    return model(TOKENS) if isinstance(model, MambaLM) else model(TOKENS, use_cache=False).logits


@pytest.mark.parametrize(("family", "settings"), [("FalconMamba", {}), ("Mamba2", {**MAMBA2, "n_groups": 2})])
def test_any_file_of_a_folder_is_read_with_its_config(family, settings, tmp_path):
    want = saved(tmp_path, family, "6KB", **settings)
    shards = sorted(tmp_path.glob("model-*"))
    weights = {name: tensor for shard in shards for name, tensor in load_file(shard).items()}
    torch.save({"state_dict": weights}, tmp_path / "last.ckpt")
    for file in (shards[-1], tmp_path / "model.safetensors.index.json", tmp_path / "last.ckpt"):
        torch.testing.assert_close(logits(file), want)
    for file in list(tmp_path.iterdir()):
        file.rename(file.with_name(file.name.upper()))
    for path in (tmp_path, shards[0].with_name(shards[0].name.upper())):
        torch.testing.assert_close(logits(path), want)


@pytest.mark.parametrize(("family", "kind"), [("Mamba", "mamba"), ("FalconMamba", "falcon_mamba")])
def test_without_a_config_the_kind_of_mamba_is_asked_for(family, kind, tmp_path):
    want = saved(tmp_path, family, intermediate_size=23)
    config = (tmp_path / "config.json").rename(tmp_path / "elsewhere.json")
    with pytest.raises(InputError, match="--arg model_type=falcon_mamba"):
        logits(tmp_path)
    torch.testing.assert_close(logits(tmp_path, config=config), want)
    torch.testing.assert_close(logits(tmp_path, arguments={"model_type": kind, "layer_norm_epsilon": 0.01}), want)


def test_weights_from_a_folder_of_another_model_are_not_taken_on_trust(tmp_path):
    saved(tmp_path / "plain", "Mamba")
    want = saved(tmp_path / "falcon", "FalconMamba")
    with pytest.raises(InputError, match=r"differ in .*model_type"):
        logits(tmp_path / "plain", weights=tmp_path / "falcon")
    got = logits(tmp_path / "plain", weights=tmp_path / "falcon", config=tmp_path / "falcon/config.json")
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
def test_every_setting_that_transformers_reads_is_accounted_for(family):
    code = inspect.getsource(importlib.import_module(f"transformers.models.{family}.modeling_{family}"))
    first_values = {"rescale_prenorm_residual", "time_step_floor", "time_step_init_scheme", "time_step_scale"}
    first_values |= {"time_step_min", "time_step_max"}
    ways_of_running = {"use_cache", "use_mambapy", "use_associative_scan", "chunk_size", "residual_in_fp32"}
    ways_of_running |= {"output_hidden_states", "return_dict", "layer_types"}
    follow_from_the_rest = {"num_heads", "time_step_rank"} if family == "mamba2" else set()
    base = SIZES | {"model_type": family}
    for key in set(re.findall(r"config\.(\w+)", code)) - first_values - ways_of_running - follow_from_the_rest:
        assert mamba_settings(base | {key: 7}, {}) != mamba_settings(base, {}), key


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_transformers_gets_no_quantised_weights(dtype, tmp_path):
    saved(tmp_path, "FalconMamba")
    name, weights = "backbone.layers.1.mixer.D", load_file(tmp_path / "model.safetensors")
    save_file({key: t.to(dtype if key == name else t.dtype).clone() for key, t in weights.items()}, tmp_path / "q")
    (tmp_path / "q").replace(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"quantised weights: {name}"):
        load_source(str(tmp_path))


WORDS = {"added_tokens": [{"id": 9, "content": "<end>"}], "model": {"vocab": {"a": 0, "stop": 4}}}


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({"config": {"eos_token_id": 3}}, (3,)),
        ({"config": {"text_config": {"eos_token_id": [3, 50256, -1]}}}, (3,)),
        ({"config": {"eos_token_id": 3}, "generation_config": {"eos_token_id": [5, 0]}}, (5, 0)),
        ({"config": {"eos_token_id": 0}, "generation_config": {"eos_token_id": None}}, (0,)),
        ({"config": {"eos_token_id": 3}, "tokenizer": WORDS, "tokenizer_config": {"eos_token": "<end>"}}, (3, 9)),
        ({"tokenizer": WORDS, "special_tokens_map": {"eos_token": {"content": "stop"}}}, (4,)),
        ({"tokenizer": {"model": {"vocab": [["a", 0], ["z", -1]]}}, "tokenizer_config": {"eos_token": "z"}}, (1,)),
        ({"tokenizer_config": {"eos_token": "z", "added_tokens_decoder": {"7": {"content": "z"}}}}, (7,)),
        ({"tokenizer": WORDS}, ()),
    ],
)
def test_end_tokens(files, want, tmp_path):
    for name, fields in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(fields))
    torch.save(MambaLM(11, 8, 1).state_dict(), tmp_path / "w.pt")
    assert load_source(str(tmp_path / "w.pt")).end_tokens == want
    if "tokenizer" in files:
        options = SourceOptions({"vocab_size": 11, "d_model": 8, "n_layer": 1}, untrained=True, tokenizer=str(tmp_path))
        assert load_source("seqx.models:MambaLM", options).end_tokens == want


def test_granites_cache_is_turned_off():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "shared_intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.GraniteMoeHybridConfig(vocab_size=11, num_hidden_layers=1, mamba_n_heads=2, **sizes)
    model = transformers.GraniteMoeHybridForCausalLM(config)
    assert Example.of(model, (TOKENS,), 1, None).named["use_cache"] is False
