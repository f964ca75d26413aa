"""Reads a model's chat template, special tokens and sampling defaults from the files that come with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqx.errors import InputError
from seqx.runtime.chat_settings import ChatSettings
from seqx.sources.arguments import as_number, read_json
from seqx.sources.folders import file_in

TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/default.jinja")

# Each has the value that transformers gives it when the folder asks for sampling and says no more.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": None, "min_p": None}


def chat_settings(folders: Sequence[Path], tokenizer: Path | None) -> ChatSettings | None:
    """The template belongs to the tokenizer, so that folder comes first. For sampling, the model's own do."""
    beside = [tokenizer.parent] if tokenizer else []
    for folder in [*beside, *folders]:
        if template := _template(folder):
            return ChatSettings(template, _special_tokens(folder), _sampling([*folders, *beside]))
    return None


def _fields(folder: Path, name: str) -> dict[str, Any]:
    path = file_in(folder, name)
    return read_json(path) if path else {}


def _template(folder: Path) -> str | None:
    """As in transformers, a file of its own overrules the tokenizer's configuration."""
    if path := file_in(folder, *TEMPLATE_FILES):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text.") from error
    given = _fields(folder, "tokenizer_config.json").get("chat_template")
    if isinstance(given, list):
        given = {entry.get("name"): entry.get("template") for entry in given if isinstance(entry, dict)}
    template = given.get("default") if isinstance(given, dict) else given
    if given is not None and not isinstance(template, str):
        raise InputError(f"The chat_template of {folder / 'tokenizer_config.json'} has no text that is named default.")
    return template


def _special_tokens(folder: Path) -> dict[str, str]:
    fields = _fields(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in fields:  # only then does transformers read the older file
        fields |= _fields(folder, "special_tokens_map.json")
    named = {name: token for name, token in fields.items() if name.endswith("_token")}
    if isinstance(extra := fields.get("extra_special_tokens"), dict):
        named |= extra
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _sampling(folders: Sequence[Path]) -> dict[str, Any]:
    """The values are judged only when a chat begins, where a user can overrule a bad one."""
    files = (file_in(folder, name) for name in ("generation_config.json", "config.json") for folder in folders)
    path = next(filter(None, files), None)
    stated = {name: as_number(value) for name, value in read_json(path).items() if value is not None} if path else {}
    sampling = {"repetition_penalty": stated.get("repetition_penalty")}
    if str(stated.get("do_sample")).lower() in ("true", "1"):
        sampling |= {name: stated.get(name, default) for name, default in _SAMPLING.items()}
    if sampling.get("top_k") in (0, -1):  # the two ways to say "all"
        del sampling["top_k"]
    return {name: value for name, value in sampling.items() if value is not None}
