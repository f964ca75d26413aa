"""Text to token ids, and ids back to text as they arrive."""

import copy
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from seqx.errors import InputError
from seqx.runtime.files import PathLike

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a decoder gives for the first bytes of a character
_CONTEXT = 8  # tokens decoded again before the new ones, since spacing depends on them and a character has 4 bytes
_LONGEST_WAIT = 64  # tokens, so that a run of invalid bytes does not hold back all text


def tokenizer_path(model: PathLike) -> Path:
    """Where a model's tokenizer is kept."""
    return Path(model).with_suffix(".tokenizer.json")


def read_text(path: PathLike, most_characters: int = -1, complaint: str = "") -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(most_characters)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(complaint or f"{path} is not UTF-8 text, or holds a NUL character. Save it as UTF-8.")
    return text


class Tokenizer:
    def __init__(self, path: PathLike) -> None:
        if not Path(path).is_file():
            raise InputError(f"Text needs a tokenizer, and there is none at {path}. Put it there, or give token ids.")
        try:
            import tokenizers
        except ImportError as error:
            raise InputError("Text needs the tokenizers package. Run `pip install 'tokenizers<1'`.") from error
        try:
            self._tokenizer: Any = tokenizers.Tokenizer.from_str(Path(path).read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is not a tokenizer.json file: {error}.") from error
        # A tokenizer saved during training may cut or pad, which would change the prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def size_within(self, limit: int) -> int:
        """One more than the largest id below `limit` that stands for a token."""
        return next((size for size in range(limit, 0, -1) if self._tokenizer.id_to_token(size - 1) is not None), limit)

    def added_tokens(self, special: bool) -> dict[str, int]:
        """Those that are found in a text by their names. The special ones never appear in decoded text."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special == special}

    def renamed(self, names: Mapping[str, str]) -> "Tokenizer":
        """A copy in which some added tokens have new names, so that their old ones are ordinary text."""
        fields = json.loads(self._tokenizer.to_str())
        for token in fields["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = fields["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
        twin = copy.copy(self)
        twin._tokenizer = self._tokenizer.from_str(json.dumps(fields))
        return twin

    def start_ids(self) -> list[int]:
        """Those that the tokenizer puts before any text."""
        encoding = self._tokenizer.encode(self._tokenizer.id_to_token(0) or "a")
        pairs = takewhile(lambda pair: pair[1] is None, zip(encoding.ids, encoding.sequence_ids, strict=True))
        return [token for token, _ in pairs]

    def single_id(self, text: str) -> int:
        ids = self.encode(text, special=False)
        if len(ids) != 1:
            raise InputError(f"The stop {text!r} is {len(ids)} tokens. Among ids, a stop must be one token.")
        return ids[0]

    def encode(self, text: str, special: bool = True) -> list[int]:
        try:
            ids = list(self._tokenizer.encode(text, add_special_tokens=special).ids)
        except Exception as error:
            raise InputError(f"The tokenizer cannot encode this text: {error}.") from error
        # With no token for the unknown, the library drops such characters in silence.
        for character in sorted(set(text) - set(self._tokenizer.decode(ids, skip_special_tokens=False))):
            visible = character.isprintable() and not character.isspace() and not unicodedata.combining(character)
            if visible and not self._tokenizer.encode(character, add_special_tokens=False).ids:
                raise InputError(f"The tokenizer cannot encode {character!r}.")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def pieces(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that each id adds after the earlier ones. It is empty until a character is whole."""
        context, new = self._context(list(after[-2 * _CONTEXT :])), []
        known = len(self.decode(context))
        for token in ids:
            new.append(token)
            text = self.decode(context + new)
            if text.endswith(_UNFINISHED) and len(new) < _LONGEST_WAIT:
                yield ""
                continue
            yield text[known:]
            context, new = self._context(context + new), []
            known = len(self.decode(context))
        if new:
            yield self.decode(context + new)[known:].rstrip(_UNFINISHED)

    def _context(self, ids: list[int]) -> list[int]:
        """The last few ids, from the start of a character: byte fallback spoils a whole run that starts inside one."""
        for start in range(max(0, len(ids) - _CONTEXT), len(ids)):
            if _UNFINISHED not in self.decode(ids[start:]):
                return ids[start:]
        return []


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The same text up to the first stop, holding back any end that could be the start of one."""
    held, longest = "", max(map(len, stops), default=0)
    for piece in pieces:
        held += piece
        found = [index for stop in stops if (index := held.find(stop)) >= 0]
        if found:
            yield held[: min(found)]
            return
        starts = range(max(0, len(held) - longest + 1), len(held))
        safe = next((start for start in starts if any(stop.startswith(held[start:]) for stop in stops)), len(held))
        yield held[:safe]
        held = held[safe:]
    yield held
