"""What a file keeps of how its model holds a conversation."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ChatSettings:
    template: str  # in Jinja, as transformers reads it
    special_tokens: dict[str, str] = field(default_factory=dict)  # for the template: "bos_token" and the like
    sampling: dict[str, Any] = field(default_factory=dict)  # defaults, named as the arguments of `generate`
