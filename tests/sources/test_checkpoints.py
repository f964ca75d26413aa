import argparse
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from seqx import InputError
from seqx.models import GeometricLM, HybridLM, Mamba2LM, MambaLM, SelectiveLM
from seqx.sources import SourceOptions, load_source
from seqx.sources.weights import assign

SIZES = {"vocab_size": 11, "d_model": 8, "n_layer": 2}
TOKENS = torch.arange(14).view(2, 7) % 11


class AttributeDict(dict):
    """As Lightning keeps hyperparameters."""


def touch(path):
    path.touch()


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (self.path,)


@pytest.fixture
def model():
    torch.manual_seed(1)
    return MambaLM(**SIZES)


def as_class(path, sizes=SIZES, **options):
    return load_source("seqx.models:MambaLM", SourceOptions(sizes, weights=path, **options)).model


def as_builtin(path, **options):
    return load_source(str(path), SourceOptions(**options)).model


either_way = pytest.mark.parametrize("load", [as_class, as_builtin])


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def without(name, weights):
    return {key: tensor for key, tensor in weights.items() if key != name}


def save_shards(weights, path, index):
    names = list(without("lm_head.weight", weights))
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(names)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in names if files[name] == file}, path.with_name(file))
    if index:
        path.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return path.parent if index else path.with_name(files[names[1]])


def save_from_gpu(weights, path):
    torch.save(weights, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"))
    assert b"cuda:1" in path.read_bytes()


def lightning(weights):
    return {
        "state_dict": prefixed("model.", weights) | {"loss.weight": torch.ones(11)},
        "hyper_parameters": AttributeDict(rate=0.1, folder=Path("runs")),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
    }


def training_script(weights):
    extras = {"args": argparse.Namespace(rate=0.1), "best": np.float64(0.5), "rng": np.random.get_state()}
    return {"model_state_dict": prefixed("module._orig_mod.", weights), **extras}


SAVERS = {
    "plain.pt": torch.save,
    "légacy file.pth": lambda w, path: torch.save(w, path, _use_new_zipfile_serialization=False),
    "script.pth.tar": lambda w, path: torch.save(training_script(w), path),
    "lightning.ckpt": lambda w, path: torch.save(lightning(w), path),
    "list.bin": lambda w, path: torch.save([w, 3], path),
    "compiled_layers.pt": lambda w, path: torch.save({n.replace(".mixer", "._orig_mod.mixer"): w[n] for n in w}, path),
    "tied.safetensors": lambda w, path: save_file(without("lm_head.weight", w), path),
    "head_only.safetensors": lambda w, path: save_file(without("backbone.embedding.weight", w), path),
    "indexed": lambda w, path: save_shards(w, path, index=True),
    "one_shard": lambda w, path: save_shards(w, path, index=False),
    "gpu.pt": save_from_gpu,
    "arrays.npz": lambda w, path: np.savez(path, note="text", **{n: t.numpy().astype(">f4") for n, t in w.items()}),
    "ONLY.PT": lambda w, path: torch.save(w, path) or path.parent,
}


@either_way
@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_model(load, name, model, tmp_path):
    loaded = load(SAVERS[name](model.state_dict(), tmp_path / name) or tmp_path / name)
    torch.testing.assert_close(loaded(TOKENS), model(TOKENS))
    assert loaded.lm_head.weight is loaded.backbone.embedding.weight
    assert not loaded.training


@either_way
def test_bfloat16_weights_become_float32(load, model, tmp_path):
    torch.save(model.bfloat16().state_dict(), tmp_path / "w.pt")
    torch.testing.assert_close(load(tmp_path / "w.pt")(TOKENS), model.float()(TOKENS))


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (lambda: SelectiveLM(11, 6, 3, state_dim=5, expand=3, conv_width=2), {}),
        (lambda: MambaLM(11, 10, 1, tie_embeddings=False, rms_norm=False, expand=1.5, dt_rank=3, bias=True), {}),
        (lambda: Mamba2LM(11, 8, 2, d_state=6, headdim=4, D_has_hdim=True, conv_bias=False), {"d_state": 6}),
        (lambda: Mamba2LM(11, 8, 2, d_state=6, headdim=4, ngroups=2), {"ngroups": "2"}),
        (lambda: Mamba2LM(11, 8, 2, d_state=5, headdim=4), {}),
        (lambda: GeometricLM(11, 8, 2, 2, positions="learned", directional=True), {"n_heads": 2, "order": "outward"}),
        (lambda: HybridLM(11, 8, 4, attention_every=3, d_state=3, order="prefix"), {"n_heads": 4, "order": "prefix"}),
    ],
)
def test_sizes_are_read_from_shapes(build, arguments, tmp_path):
    model = build()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    torch.testing.assert_close(as_builtin(tmp_path / "w.pt", arguments=arguments)(TOKENS), model(TOKENS))


def test_what_shapes_cannot_show_is_asked_for_or_stated(tmp_path):
    torch.save(GeometricLM(11, 8, 1).state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match="--arg n_heads=VALUE --arg order=VALUE --arg positions=VALUE"):
        as_builtin(tmp_path / "w.pt")
    torch.save(Mamba2LM(11, 8, 1, headdim=4).state_dict(), tmp_path / "w2.pt")
    with pytest.raises(InputError, match=r"groups: 1, 2, 4\.\n.*--arg ngroups=N"):
        as_builtin(tmp_path / "w2.pt")
    assert "norm_before_gate=False" in load_source(str(tmp_path / "w2.pt"), SourceOptions({"ngroups": 1})).notes[0]


@pytest.mark.parametrize(
    ("build", "config"),
    [
        (lambda: SelectiveLM(11, 6, 1), {"model_type": "ssm", "d_model": 6, "n_layer": 1, "rate": 0.1}),
        (
            lambda: GeometricLM(11, 8, 1, 2, causal=False),
            {"n_heads": 2, "order": "outward", "positions": "none", "causal": False},
        ),
        (
            lambda: Mamba2LM(11, 8, 1, d_state=4, headdim=4, ngroups=2, norm_epsilon=0.1),
            {"d_model": 8, "n_layer": 1, "ngroups": 2.0, "norm_epsilon": "0.1"},
        ),
    ],
)
def test_a_training_runs_config_gives_what_shapes_cannot_show(build, config, tmp_path):
    model = build()
    torch.save(model.state_dict(), tmp_path / "last.pt")
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(as_builtin(tmp_path / "last.pt")(TOKENS), model(TOKENS))


@either_way
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("backbone.layers.0.mixer.A_log", None),
        ("backbone.layers.1.mixer.conv1d.bias", None),
        ("backbone.layers.1.mixer.D", torch.ones(3)),
        ("backbone.layers.1.mixer.D", torch.full((16,), torch.nan)),
        ("backbone.layers.1.mixer.extra", torch.ones(3)),
    ],
)
def test_a_wrong_weight_is_named(load, name, value, model, tmp_path):
    torch.save(without(name, model.state_dict()) | ({} if value is None else {name: value}), tmp_path / "w.pt")
    with pytest.raises(InputError, match=name):
        load(tmp_path / "w.pt")


def test_too_few_layers_is_an_error_unless_allowed(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"Not in the model: backbone\.layers\.1"):
        as_class(tmp_path / "w.pt", SIZES | {"n_layer": 1})
    assert len(as_class(tmp_path / "w.pt", SIZES | {"n_layer": 1}, ignore_extra_weights=True).backbone.layers) == 1


def test_tied_weights_that_differ_are_refused(tmp_path):
    torch.save(MambaLM(**SIZES, tie_embeddings=False).state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"ties backbone\.embedding\.weight to lm_head\.weight"):
        as_class(tmp_path / "w.pt")


@either_way
def test_two_sets_of_weights_need_a_choice(load, model, tmp_path):
    torch.save({"model": MambaLM(**SIZES).state_dict(), "ema": prefixed("module.", model.state_dict())}, tmp_path / "w")
    with pytest.raises(InputError, match=r"--weights-key: model, ema\.module"):
        load(tmp_path / "w")
    torch.testing.assert_close(load(tmp_path / "w", weights_key="ema")(TOKENS), model(TOKENS))


def test_pickled_code_runs_only_when_trusted(model, tmp_path):
    torch.save({"model": model.state_dict(), "hook": Touch(tmp_path / "ran")}, tmp_path / "w.pt")
    as_builtin(tmp_path / "w.pt")
    torch.save(Touch(tmp_path / "ran"), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="--trust-code"):
        as_builtin(tmp_path / "old.pt")
    assert not (tmp_path / "ran").exists()
    as_builtin(tmp_path / "w.pt", trust_code=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_newer_pickle_protocol_needs_trust(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "w.pt", pickle_protocol=4)
    with pytest.raises(InputError, match="--trust-code"):
        as_builtin(tmp_path / "w.pt")
    torch.testing.assert_close(as_builtin(tmp_path / "w.pt", trust_code=True)(TOKENS), model(TOKENS))


@either_way
def test_a_pickled_model_needs_trust(load, model, tmp_path):
    torch.save(model, tmp_path / "w.pt")
    with pytest.raises(InputError, match="--trust-code"):
        load(tmp_path / "w.pt")
    torch.testing.assert_close(load(tmp_path / "w.pt", trust_code=True)(TOKENS), model(TOKENS))


@pytest.mark.parametrize("name", ["plain.pt", "légacy file.pth", "tied.safetensors"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: b"", "empty"),
        (lambda content: b"<html>Not found</html>", "neither"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_files_are_explained(name, damage, message, model, tmp_path):
    SAVERS[name](model.state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        as_class(tmp_path / name)


def test_a_missing_shard_is_named(model, tmp_path):
    save_shards(model.state_dict(), tmp_path / "model", index=True)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(InputError, match=r"00002-of-00002\.safetensors does not exist"):
        as_builtin(tmp_path)


def test_an_unknown_architecture_asks_for_its_class(tmp_path):
    torch.save(torch.nn.GRU(2, 2).state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"FILE\.py:CLASS"):
        as_builtin(tmp_path / "w.pt")
    with pytest.raises(InputError, match="none of the weights"):
        as_class(tmp_path / "w.pt")


@pytest.mark.parametrize("config", [{"norm_before_gate": "no"}, {"norm_epsilon": None}, {"layer_norm_epsilon": 0.1}])
def test_a_setting_that_would_be_misread_is_named(config, tmp_path):
    torch.save(Mamba2LM(11, 8, 1, d_state=3, headdim=4).state_dict(), tmp_path / "w.pt")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=min(config)):
        as_builtin(tmp_path / "w.pt")


def test_another_zip_archive_is_explained(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.zip", "w") as archive:
        archive.writestr("notes.txt", "none")
    with pytest.raises(InputError, match="neither a PyTorch checkpoint nor"):
        as_class(tmp_path / "w.zip")


@either_way
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn])
@pytest.mark.parametrize("name", ["backbone.layers.1.mixer.in_proj.weight", "backbone.layers.0.mixer.D"])
def test_quantised_weights_are_refused(load, dtype, name, model, tmp_path):
    weights = model.state_dict()
    torch.save(weights | {name: (weights[name] * 100).to(dtype)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=f"quantised weights: {name}"):
        load(tmp_path / "w.pt", ignore_extra_weights=True)


@pytest.mark.parametrize("name", ["lm_head.weight_scale", "lm_head.lora_A"])
def test_tensors_that_change_a_weight_are_never_ignored(name, model, tmp_path):
    torch.save(model.state_dict() | {name: torch.ones(1)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=name):
        as_class(tmp_path / "w.pt", ignore_extra_weights=True)


def test_an_adapter_stored_beside_the_weights_is_not_dropped(model, tmp_path):
    torch.save({"model": model.state_dict(), "adapter": {"lm_head.lora_A": torch.ones(1, 8)}}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"adapter\.lm_head\.lora_A"):
        as_class(tmp_path / "w.pt")


def test_integer_buffers_load_and_batch_norms_count_may_be_absent(tmp_path):
    model = torch.nn.BatchNorm1d(3)
    model.register_buffer("order", torch.zeros(3, dtype=torch.int32))
    model.register_buffer("mask", torch.zeros(3))
    stored = {"order": torch.tensor([2, 0, 1]), "mask": torch.tensor([1, 0, 1], dtype=torch.uint8)}
    weights = without("num_batches_tracked", model.state_dict()) | stored
    assign(model, weights, "w.pt", SourceOptions())
    assert (model.order.tolist(), model.mask.tolist()) == ([2, 0, 1], [1, 0, 1])
    with pytest.raises(InputError, match=r"order .* cannot hold"):
        assign(model, weights | {"order": torch.tensor([0.5, 1, 2])}, "w.pt", SourceOptions())
