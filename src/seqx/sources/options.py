"""What the user may say about a SOURCE."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from seqx.sources.arguments import read_json


@dataclass(frozen=True)
class SourceOptions:
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for the constructor, or for its config object
    config_class: str | None = None  # a name in the source's module, or FILE.py:Name or module:Name
    config: Path | None = None  # more arguments, or a config.json in place of the one beside the weights
    weights: Path | None = None
    weights_key: str | None = None  # which of several sets of weights in one checkpoint
    ignore_extra_weights: bool = False
    adapter: str | None = None  # a LoRA adapter's folder or Hugging Face id
    ignore_adapter: bool = False  # the one beside the weights
    untrained: bool = False
    trust_code: bool = False  # run pickled and remote code
    tokenizer: str | None = None  # a tokenizer.json, its folder or a Hugging Face id

    def with_config_as_arguments(self) -> "SourceOptions":
        fields = read_json(self.config) if self.config else {}
        return replace(self, arguments={**fields, **self.arguments}, config=None)
