"""Puts a checkpoint's tensors into a model. Every weight must be there, in the right shape, with none left over."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from seqx.errors import InputError
from seqx.sources.checkpoints import Checkpoint
from seqx.sources.options import SourceOptions
from seqx.sources.stored_types import refuse_quantised, refuse_scales
from seqx.sources.user_code import blaming

# torch.compile, FSDP and activation checkpointing add these at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LORA = re.compile(r"\blora_")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def in_original_layout(name: str) -> str:
    """transformers renames one module of Mamba."""
    return re.sub(r"^backbone\.embeddings\b", "backbone.embedding", name)


def is_optional(name: str) -> bool:
    """BatchNorm's count serves only training, and older checkpoints lack it."""
    return name.rpartition(".")[2] == "num_batches_tracked"


def listing(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def select(checkpoint: Checkpoint, wanted: Collection[str], key: str | None) -> dict[str, Tensor]:
    """The tensors under the prefix that holds the most wanted names, with that prefix removed.

    Nested dicts, `module.` and Lightning's `state_dict.model.` are all just prefixes. Empty if no name is found.
    """
    tensors = {unwrapped(name): tensor for name, tensor in checkpoint.tensors.items()}
    votes: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        votes.update(name[:start] for start in starts if name[start:] in wanted)
    if not votes:
        return {}
    labels = {prefix: prefix.rstrip(".") or "." for prefix in votes}
    # A set with a missing weight still competes: its complete neighbour may be the average that was not meant.
    prefixes = [prefix for prefix, count in votes.items() if count > 0.8 * max(votes.values())]
    choices = listing(labels[prefix] for prefix in prefixes)
    if key is not None:
        exact = [prefix for prefix in votes if labels[prefix] == key]
        prefixes = exact or [prefix for prefix in prefixes if f".{key}." in f".{prefix}"]
        if not prefixes:
            raise InputError(f"{checkpoint.path} has no weights under {key!r}. It has them under: {choices}.")
    elif len(prefixes) > 1 and votes[""] == len(tensors):
        prefixes = [""]
    if len(prefixes) > 1:
        raise InputError(f"{checkpoint.path} holds several sets of weights. Choose with --weights-key: {choices}.")
    chosen = {name.removeprefix(prefixes[0]): t for name, t in tensors.items() if name.startswith(prefixes[0])}
    if key is None and not any(map(_LORA.search, chosen)):
        _refuse_factors(tensors, str(checkpoint.path))  # an adapter that is stored apart from its base
    return chosen


def load_weights(model: nn.Module, checkpoint: Checkpoint, options: SourceOptions) -> None:
    names = [unwrapped(name) for name in model.state_dict() if not is_optional(name)]
    # The model may be the wrapper, and the checkpoint that of the network inside it.
    outer = next((prefix for prefix in ("model.", "module.") if all(name.startswith(prefix) for name in names)), "")
    found = select(checkpoint, {name.removeprefix(outer) for name in names}, options.weights_key)
    if not found:
        raise InputError(
            f"{checkpoint.path} has none of the weights of {type(model).__name__}.\n"
            f"The model has: {listing(names)}.\nThe checkpoint has: {listing(checkpoint.tensors)}."
        )
    assign(model, {outer + name: tensor for name, tensor in found.items()}, str(checkpoint.path), options)


def assign(model: nn.Module, tensors: Mapping[str, Tensor], origin: str, options: SourceOptions) -> None:
    """A model on the meta device takes the tensors themselves; any other gets copies."""
    slots = {name: slot for name, slot in model.state_dict(keep_vars=True).items() if isinstance(slot, Tensor)}
    ties: dict[int, list[str]] = defaultdict(list)
    for name, slot in slots.items():
        ties[id(slot)].append(name)

    refuse_quantised(tensors, {unwrapped(name): slot for name, slot in slots.items()}, origin)
    state, missing, misshapen = {}, [], []
    for names in ties.values():
        stored = [unwrapped(name) for name in names if unwrapped(name) in tensors]
        if not stored and is_optional(names[0]):
            state.update(dict.fromkeys(names, slots[names[0]]))
            continue
        if not stored:
            missing.append(names[0])
            continue
        slot, tensor = slots[names[0]], tensors[stored[0]]
        if not nn.parameter.is_lazy(slot) and tensor.shape != slot.shape:
            misshapen.append((stored[0], tensor.shape, slot.shape))
            continue
        if not all(same_values(tensor, tensors[name]) for name in stored[1:]):
            raise InputError(f"The model ties {' to '.join(stored)}, but they differ in {origin}.")
        if slot.is_meta:
            tensor = nn.Parameter(tensor.to(slot.dtype).contiguous())
        state.update(dict.fromkeys(names, tensor))

    known = {unwrapped(name) for name in slots} | {unwrapped(name) for name, _ in model.named_buffers()}
    extra = unexpected([name for name in tensors if name not in known], origin, options)
    refuse_mismatch(origin, missing, misshapen, extra)
    with blaming(f"load {origin}"):
        model.load_state_dict(state, assign=all(slot.is_meta for slot in slots.values()))


def unexpected(left_over: list[str], origin: str, options: SourceOptions) -> list[str]:
    """Those of the tensors with no place in the model that are an error. Some change what the others mean."""
    refuse_scales(left_over, origin)
    _refuse_factors(left_over, origin)
    return [] if options.ignore_extra_weights else left_over


def _refuse_factors(names: Iterable[str], origin: str) -> None:
    if factors := list(filter(_LORA.search, names)):
        raise InputError(
            f"{origin} holds LoRA factors for which the model has no place: {listing(factors)}.\n"
            "Save the adapter with PEFT's save_pretrained() and give it with --adapter, or merge it first."
        )


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.is_set_to(second) or torch.equal(first, second.to(first.dtype))


def refuse_mismatch(
    origin: str,
    missing: Collection[str],
    misshapen: Collection[tuple[str, Iterable[int], Iterable[int]]],
    extra: Collection[str],
) -> None:
    lines = [f"Missing: {listing(missing)}."] if missing else []
    lines += [
        f"{name} is {list(has)} there, but {list(needs)} in the model." for name, has, needs in list(misshapen)[:3]
    ]
    if len(misshapen) > 3:
        lines.append(f"{len(misshapen) - 3} more weights differ in shape.")
    if extra:
        lines.append(f"Not in the model: {listing(extra)}.")
    if lines:
        fix = "" if missing or misshapen else ", or pass --ignore-extra-weights if the model does not need them"
        raise InputError("\n".join([f"{origin} does not fit the model.", *lines, f"Check the model's sizes{fix}."]))
