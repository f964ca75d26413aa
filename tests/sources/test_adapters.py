"""The expected values come from running each adapter beside its layer, as PEFT does, and never from merging."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from seqx import InputError
from seqx.sources import SourceOptions, load_source
from seqx.sources.adapters import read_adapter
from seqx.sources.lora import merge

TOKENS = torch.arange(14).view(2, 7) % 11


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.square = nn.Embedding(11, 6), nn.Conv1d(6, 6, 3, padding=2), Conv1D(6, 6)
        self.depthwise, self.doubling, self.mix = nn.Conv1d(6, 6, 1, groups=6), Doubling(6, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.depthwise(self.conv(self.embed(ids).mT)).mT.contiguous()
        return self.head(self.mix(self.doubling(self.square(hidden))))


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


def write(folder, tensors, file="adapter_model.safetensors", **config):
    folder.mkdir(exist_ok=True)
    save = torch.save if file.lower().endswith(".bin") else save_file
    save({f"base_model.model.{name}": tensor.clone() for name, tensor in tensors.items()}, folder / file)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "loftq_config": {}, "bias": "none"} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def attach(model, name, scale=3.0, rank=2, bias=False):
    """Run random factors beside a layer, and return them under PEFT's names."""
    layer = model.get_submodule(name)
    shape = layer.weight.T.shape if isinstance(layer, nn.Embedding | Conv1D) else layer.weight.shape
    down, up = torch.randn(rank, *shape[1:]) / 4, torch.randn(shape[0], rank, *[1] * len(shape[2:])) / 4
    offset = torch.randn(shape[0]) if bias else None

    def term(x):
        if isinstance(layer, nn.Conv1d):
            return F.conv1d(F.conv1d(x, down, padding=layer.padding), up, offset)
        return F.linear(down.T[x] if isinstance(layer, nn.Embedding) else F.linear(x, down), up, offset)

    layer.register_forward_hook(lambda _, inputs, output: output + scale * term(inputs[0]))
    if isinstance(layer, nn.Embedding):
        return {f"{name}.lora_embedding_A": down, f"{name}.lora_embedding_B": up}
    factors = {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    return factors | ({f"{name}.lora_B.bias": offset} if bias else {})


def assert_merges_to(want, net, folder):
    merge(net, read_adapter(folder, trust_code=False))
    torch.testing.assert_close(net(TOKENS), want(TOKENS))


@pytest.mark.parametrize("name", ["embed", "conv", "square", "mix", "head"])
def test_each_kind_of_layer(name, net, tmp_path):
    want = deepcopy(net)
    assert_merges_to(want, net, write(tmp_path, attach(want, name, bias=name in ("conv", "head"))))
    assert (net.head.weight is net.embed.weight) == (name not in ("embed", "head"))


def test_patterns_and_rank_stabilised_scales(net, tmp_path):
    want = deepcopy(net)
    tensors = attach(want, "mix", 6 / 2, rank=4) | attach(want, "conv", 10 / 2**0.5)
    patterns = {"rank_pattern": {"ix": 9, "^mix": 4}, "alpha_pattern": {"c.*v": 10}}
    assert_merges_to(want, net, write(tmp_path, tensors, "ADAPTER_MODEL.BIN", use_rslora=True, **patterns))


@pytest.mark.parametrize("name", ["mix", "square"])
def test_dora_gives_each_output_its_magnitude(name, net, tmp_path):
    want, magnitude = deepcopy(net), torch.rand(6) + 0.5
    tensors, layer = attach(want, name) | {f"{name}.lora_magnitude_vector": magnitude}, want.get_submodule(name)
    norms = (layer(torch.eye(6)) - layer.bias).norm(dim=0)
    layer.register_forward_hook(lambda _, inputs, output: (output - layer.bias) * magnitude / norms + layer.bias)
    assert_merges_to(want, net, write(tmp_path, tensors, use_dora=True))


def test_a_trained_copy_leaves_its_tied_twin_and_trained_biases_are_taken(net, tmp_path):
    want = deepcopy(net)
    want.head.weight, want.mix.bias = nn.Parameter(torch.randn(11, 6)), nn.Parameter(torch.randn(6))
    tensors = attach(want, "mix") | {"head.weight": want.head.weight.data, "mix.base_layer.bias": want.mix.bias.data}
    assert_merges_to(want, net, write(tmp_path, tensors, modules_to_save=["head"], bias="lora_only"))


def test_an_embedding_with_added_tokens_is_taken_before_its_factors(net, tmp_path):
    want = deepcopy(net)
    want.head.weight = want.embed.weight = nn.Parameter(torch.randn(13, 6))
    assert_merges_to(
        want, net, write(tmp_path, attach(want, "embed") | {"embed.base_layer.weight": want.embed.weight.data})
    )
    assert (net.embed.num_embeddings, net.head.out_features) == (13, 13)


@pytest.mark.parametrize(
    ("layer", "tensors", "config", "message"),
    [
        ("mix", {}, {"peft_type": "IA3"}, "IA3"),
        ("mix", {}, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ("mix", {}, {"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ("mix", {}, {"use_dora": True}, "lora_magnitude_vector is missing"),
        ("mix", {}, {"lora_alpha": None}, "lora_alpha .* must be a number"),
        ("mix", {}, {"r": 3}, "the rank is 3"),
        ("mix", {"conv.lora_A.weight": torch.ones(2, 6, 3)}, {}, "conv .* lora_B is missing"),
        ("mix", {"score.weight": torch.ones(2, 6)}, {}, "no module score"),
        ("mix", {"mix.lora_E": torch.ones(2)}, {}, "mix.lora_E"),
        ("mix", {"mix.lora_A.weight": torch.ones(2, 6, dtype=torch.int8)}, {}, "quantised"),
        ("depthwise", {}, {}, "in groups"),
        ("doubling", {}, {}, "Doubling does more"),
    ],
)
def test_what_is_not_merged_is_refused_by_name(layer, tensors, config, message, net, tmp_path):
    write(tmp_path, attach(deepcopy(net), layer) | tensors, **config)
    with pytest.raises(InputError, match=message):
        merge(net, read_adapter(tmp_path, trust_code=False))


def logits(source, **options):
    model = load_source(str(source), SourceOptions(**options)).model
    return getattr(result := model(TOKENS), "logits", result)


@pytest.mark.parametrize("family", ["Mamba", "FalconMamba"])
def test_every_way_of_naming_an_adapter_merges_it_once(family, tmp_path):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(vocab_size=11, hidden_size=8, num_hidden_layers=1)
    model, base = getattr(transformers, f"{family}ForCausalLM")(config).eval(), tmp_path / "base"
    model.save_pretrained(base)
    before = model(TOKENS).logits
    tensors = attach(model, "backbone.embeddings") | attach(model, "backbone.layers.0.mixer.in_proj")
    tuned, want = write(tmp_path / "tuned", tensors, base_model_name_or_path="base"), model(TOKENS).logits
    torch.save({}, tuned / "optimizer.pt")

    for got in (logits(tuned), logits(tuned / "adapter_model.safetensors"), logits(base, adapter=str(tuned))):
        torch.testing.assert_close(got, want)
    shutil.copytree(tuned, base, dirs_exist_ok=True)
    for got in (logits(base), logits(base / "model.safetensors"), logits(base, adapter=str(tuned)), logits(tuned)):
        torch.testing.assert_close(got, want)
    torch.testing.assert_close(logits(base, ignore_adapter=True), before)

    torch.save(model.state_dict(), base / "other.pt")
    with pytest.raises(InputError, match="--ignore-adapter"):
        logits(base / "other.pt")
    torch.testing.assert_close(logits(base / "other.pt", adapter=str(base)), want)
    (base / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=r"no adapter_config\.json"):
        logits(base)


@pytest.mark.parametrize("base", [None, "tuned", "seqx.models:MambaLM"])
def test_an_adapter_without_its_base_asks_for_it(base, net, tmp_path):
    with pytest.raises(InputError, match="Name the base as the SOURCE"):
        logits(write(tmp_path / "tuned", attach(net, "mix"), base_model_name_or_path=base))
