"""Merges a LoRA adapter into a model's weights. Each of its tensors is used once, or the adapter is refused."""

import re
from collections import defaultdict
from typing import NoReturn

import torch
from torch import Tensor, nn

from seqx.errors import InputError
from seqx.sources.adapters import Adapter
from seqx.sources.stored_types import refuse_quantised
from seqx.sources.user_code import blaming
from seqx.sources.weights import in_original_layout, same_values

_FACTOR = re.compile(r"(?:(.+)\.)?lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")
_PEFT_WRAPPERS = re.compile(r"\.(?:base_layer|original_module|modules_to_save(?:\.default)?)(?![^.])")
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
Slot = tuple[nn.Module, str]  # a module, and the name of one of its tensors


def merge(model: nn.Module, adapter: Adapter) -> None:
    """The result computes what PEFT's model does unmerged: a change to one of two tied weights unties them."""
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    whole = {}
    for name, tensor in adapter.tensors.items():
        if factor := _FACTOR.fullmatch(name):
            parts, part = factors[factor[1] or ""], factor[2] + (factor[3] or "")
            if parts.setdefault(part, tensor) is not tensor:
                raise InputError(f"The adapter in {adapter.folder} holds {name} twice.")
            refuse_quantised({name: tensor}, {name: nn.Parameter()}, str(adapter.folder))
        else:
            whole[name] = tensor
    with torch.no_grad(), blaming(f"merge the adapter in {adapter.folder}"):
        merger = _Merger(model, adapter)
        # The base's own tensors go first, since the trained copies and the factors come on top of them.
        for name in sorted(whole, key=merger.is_own_copy):
            merger.replace(name, whole[name])
        for name, parts in factors.items():
            merger.add(name, parts)
        merger.finish()


class _Merger:
    def __init__(self, model: nn.Module, adapter: Adapter) -> None:
        self.adapter = adapter
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.vocabularies = {len(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        self.resized: set[tuple[int, int]] = set()
        self.added: dict[nn.Module, dict[str, Tensor]] = {}
        self.ties: dict[int, list[Slot]] = defaultdict(list)
        for module in model.modules():
            for name, tensor in _own_tensors(module).items():
                self.ties[id(tensor)].append((module, name))

    def is_own_copy(self, name: str) -> bool:
        if ".original_module." in name:
            return False
        return ".modules_to_save." in name or self.adapter.has_own_copy(name.rpartition(".")[0])

    def replace(self, name: str, tensor: Tensor) -> None:
        """A whole tensor: of `modules_to_save`, a trained bias, or an embedding that was saved along."""
        path, _, key = name.rpartition(".")
        module = self._module(path, name)
        old = _own_tensors(module).get(key)
        if old is None:
            self._refuse(name, "the model has no such weight")
        refuse_quantised({name: tensor}, {name: old}, str(self.adapter.folder))
        if tensor.shape != old.shape:
            has_a_row_a_token = isinstance(module, nn.Embedding | nn.Linear) and len(old) in self.vocabularies
            if not has_a_row_a_token or tensor.shape[1:] != old.shape[1:]:
                self._refuse(name, f"it is {list(tensor.shape)}, but {list(old.shape)} in the model")
            self.resized.add((len(old), len(tensor)))
        tied = next(slots for slots in self.ties.values() if (module, key) in slots)
        for slot in [(module, key)] if self.is_own_copy(name) else tied:
            _put(*slot, tensor.to(old.dtype))

    def add(self, name: str, parts: dict[str, Tensor]) -> None:
        module = self._module(name, name)
        if module in self.added:  # A block that is used twice is saved twice.
            if not all(same_values(tensor, parts.get(part, tensor)) for part, tensor in self.added[module].items()):
                self._refuse(name, "the layer is shared, and has another adapter under its other name")
            return
        self.added[module] = parts
        key = "in_proj_weight" if isinstance(module, nn.MultiheadAttention) else "weight"
        self._require_mergeable(name, module, key)
        needed = {"A", "B", *(["magnitude_vector"] if self.adapter.config.get("use_dora") else [])}
        if odd := needed ^ (parts.keys() - {"B.bias"}):
            self._refuse(name, f"lora_{min(odd)} is {'missing' if min(odd) in needed else 'not part of this kind'}")
        # An attention layer's output projection takes the rank and the scale of that layer.
        target = name.partition(".base_layer")[0]
        down, up, rank = parts["A"].float(), parts["B"].float(), self.adapter.rank(target)
        inputs_first = isinstance(module, nn.Embedding) or _is_transposed_linear(module)
        weight = getattr(module, key).T if inputs_first else getattr(module, key)
        if down.shape != (rank, *weight.shape[1:]) or up.flatten(1).shape != (len(weight), rank):
            found = f"its factors are {list(up.shape)} and {list(down.shape)}"
            self._refuse(name, f"{found}, but the rank is {rank} and the weight {list(weight.shape)}")
        scale = self.adapter.scale(target)
        merged = weight.flatten(1) + scale * (up.flatten(1) @ down.flatten(1))
        if "magnitude_vector" in parts:
            merged *= parts["magnitude_vector"].float().view(len(merged), 1) / merged.norm(dim=1, keepdim=True)
        _put(module, key, merged.T if inputs_first else merged.view(weight.shape))
        if "B.bias" in parts:
            if not hasattr(module, "bias") or "magnitude_vector" in parts:
                self._refuse(name, "lora_B has a bias that this layer cannot take")
            bias = scale * parts["B.bias"].float().view(len(weight))
            module.bias = nn.Parameter(bias + _own_tensors(module).get("bias", 0))
        if not _is_plain(module):
            self._refuse(name, f"{type(module).__name__} does more than apply its weight")

    def finish(self) -> None:
        for (first, first_key), *others in self.ties.values():
            for module, key in others:  # Weights that are still equal are stored once.
                if same_values(getattr(first, first_key), getattr(module, key)):
                    setattr(module, key, getattr(first, first_key))
        for before, after in self.resized:
            for name, module in self.modules.items():
                for size in ("num_embeddings", "out_features"):
                    if getattr(module, size, None) == before and len(module.weight) == after:  # type: ignore[arg-type]
                        setattr(module, size, after)
                if len({len(tensor) for tensor in _own_tensors(module).values() if tensor.dim()} & {before, after}) > 1:
                    self._refuse(name, f"only some of its tensors have the new vocabulary of {after}")

    def _module(self, path: str, name: str) -> nn.Module:
        path = _PEFT_WRAPPERS.sub("", path)
        for candidate in (path, in_original_layout(path)):
            if candidate in self.modules:
                return self.modules[candidate]
        self._refuse(name, f"the model has no module {path}")

    def _require_mergeable(self, name: str, module: nn.Module, key: str) -> None:
        if not (isinstance(module, _LAYERS) or _is_transposed_linear(module)) or key not in _own_tensors(module):
            self._refuse(name, f"a {type(module).__name__} has no plain weight to add it to")
        if getattr(module, "groups", 1) != 1:
            self._refuse(name, "it mixes channels, which a convolution in groups keeps apart")
        if getattr(module, "max_norm", None) is not None:
            self._refuse(name, "max_norm would apply to the sum")
        parents = set(self.modules.values())
        if sum(child is module for parent in parents for child in parent._modules.values()) > 1:
            self._refuse(name, "the layer has several names, and PEFT adapts each on its own")

    def _refuse(self, name: str, reason: str) -> NoReturn:
        raise InputError(f"Cannot merge {name} of the adapter in {self.adapter.folder}: {reason}.")


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = {"recurse": False, "remove_duplicate": False}
    return dict(module.named_parameters(**own)) | dict(module.named_buffers(**own))  # type: ignore[arg-type]


def _put(module: nn.Module, key: str, tensor: Tensor) -> None:
    """A new tensor takes the place of the old, which may be tied to another or mapped from a file."""
    tensor = tensor.contiguous()
    is_parameter = isinstance(getattr(module, key), nn.Parameter)
    setattr(module, key, nn.Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor)


def _is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's layer. PEFT sets `fan_in_fan_out` by this too, whatever the config says."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _is_plain(module: nn.Module) -> bool:
    """PEFT adds its term outside the layer. That equals a changed weight only if a subclass adds nothing of its own."""
    kind = next((kind for kind in _LAYERS if isinstance(module, kind)), type(module))
    if type(module).forward is kind.forward:
        return True
    if isinstance(module, nn.MultiheadAttention):
        return True  # Here PEFT changes the weight too.
    weight, noise = module.get_parameter("weight"), torch.Generator().manual_seed(0)
    if kind is nn.Embedding:
        probe = torch.randint(len(weight), (2, 8), generator=noise)
    else:
        channels = (2, weight.shape[1], *(8 * size for size in weight.shape[2:]))
        probe = 100 * torch.randn(channels, generator=noise)
    got, want = module(probe), kind.forward(module, probe) * getattr(module, "embed_scale", 1)  # type: ignore[arg-type]
    return got.shape == want.shape and bool((got - want).abs().max() <= 1e-5 * want.abs().max())
