"""Reads the ids at which a model's generation ends from the files that come with it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from seqx.errors import InputError
from seqx.sources.arguments import read_json
from seqx.sources.folders import file_in


def end_tokens(model: nn.Module, folders: Sequence[Path], tokenizer: Path | None) -> tuple[int, ...]:
    """The model's own end tokens and its tokenizer's. Of several folders, the first that says so decides."""
    vocabulary = max((len(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)), default=0)
    if not vocabulary:
        return ()
    beside = [tokenizer.parent] if tokenizer else []
    # As in transformers, config.json counts only where generation_config.json is silent.
    own = next(_stated([*folders, *beside], "eos_token_id", "generation_config.json", "config.json"), None)
    if own is None and (ids := getattr(getattr(model, "generation_config", None), "eos_token_id", None)) is not None:
        own = Path(), ids
    texts = next(_stated([*beside, *folders], "eos_token", "tokenizer_config.json", "special_tokens_map.json"), None)
    found = [_as_id(own[0], token, tokenizer) for token in _listed(own[1])] if own else []
    found += [_id_of_text(texts[0], token, tokenizer) for token in _listed(texts[1])] if texts else []
    # A config keeps its class's default, such as 50256, even where the vocabulary is smaller.
    return tuple(dict.fromkeys(token for token in found if token is not None and 0 <= token < vocabulary))


def _stated(folders: Sequence[Path], key: str, *names: str) -> Iterator[tuple[Path, Any]]:
    for name in names:
        for path in filter(None, (file_in(folder, name) for folder in folders)):
            fields = read_json(path)
            for part in (fields, fields.get("text_config")):
                if isinstance(part, dict) and part.get(key) is not None:
                    yield path, part[key]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_id(path: Path, token: Any, tokenizer: Path | None) -> int | None:
    if type(token) is int or (isinstance(token, float) and token.is_integer()) or str(token).isdecimal():
        return int(token)
    return _id_of_text(path, token, tokenizer)


def _id_of_text(path: Path, token: Any, tokenizer: Path | None) -> int | None:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise InputError(f"{path} gives the end token {token!r}, which is neither an id nor a token's text.")
    return next((ids[text] for ids in _vocabularies(path.parent, tokenizer) if text in ids), None)


def _vocabularies(folder: Path, tokenizer: Path | None) -> Iterator[dict[str, int]]:
    if tokenizer is not None:
        fields = read_json(tokenizer)
        yield {token["content"]: token["id"] for token in fields.get("added_tokens") or ()}
        pieces = (fields.get("model") or {}).get("vocab") or {}
        # A Unigram model lists its pieces in order, each with its score.
        yield pieces if isinstance(pieces, dict) else {piece: index for index, (piece, _) in enumerate(pieces)}
        if tokenizer.parent != folder:
            return  # That folder's ids are another tokenizer's.
    if config := file_in(folder, "tokenizer_config.json"):
        added = read_json(config).get("added_tokens_decoder") or {}
        yield {token["content"]: int(index) for index, token in added.items()}
    yield from map(read_json, filter(None, (file_in(folder, name) for name in ("added_tokens.json", "vocab.json"))))
