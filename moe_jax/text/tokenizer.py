"""A checkpoint's tokenizer and end-of-sequence tokens, and keeping users' text from becoming its control tokens."""

import bisect
import functools
import itertools
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import llguidance

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json, read_text
from moe_jax.text.schemas import JsonObject, member
from moe_jax.text.vocabulary import KimiVocabulary, Located, TransformersVocabulary, Vocabulary

_DEEPSEEK_V32_TEMPLATE = Path(__file__).with_name("deepseek_v32.jinja")  # That model ships none.
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
# Tokenizers take hundreds of bytes a character, so a long text goes through a window of this many characters.
WINDOW = 2**16
_MARGIN = 1024  # How many characters back new text is assumed to be able to change the tokens.
_SURROGATE = re.compile("[\ud800-\udfff]")
ESCAPE = "\ufdd0"  # Unicode keeps this character for programs' internal use.
_ESCAPED = re.compile(f"{ESCAPE}([0-9]+);")
_TAG = re.compile(r"</?\w+>")


class Tokenizer:
    """transformers' tokenizer for a folder. A checkpoint may have none; it then takes ids, and its text is empty."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._vocabulary = folder, None
        if folder and any((folder / name).exists() for name in _FILES):
            self._vocabulary = _load(folder)
            renderer = self._vocabulary.renderer
            if not renderer.chat_template and self.model_type == "deepseek_v32":
                renderer.chat_template = read_text(_DEEPSEEK_V32_TEMPLATE)

    @property
    def exists(self) -> bool:
        return self._vocabulary is not None

    @property
    def model_type(self) -> str | None:
        return self._config("config.json").get("model_type")

    def require(self, purpose: str) -> Vocabulary:
        if self._vocabulary is None:
            raise MoEJaxError(f"{purpose} needs a tokenizer, and this model has no {_FILES[0]}. Use token ids.")
        return self._vocabulary

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _check_unicode(text)
        return self.require("A text prompt").encode(text, add_special_tokens=add_special_tokens)

    def encode_lazily(self, text: str) -> Iterable[list[int]]:
        """Return `encode`'s tokens in pieces: one for a short text, and for a long one a lazy series."""
        return self.encode_pieces([text]) if len(text) > WINDOW else [self.encode(text)]

    def encode_pieces(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens that `encode` gives for the pieces joined, some at a time, in memory that does not grow."""
        plain, framed = self.encode("a", add_special_tokens=False), self.encode("a")
        before = next(i for i in range(len(framed) + 1) if framed[i : i + len(plain)] == plain)
        yield framed[:before]
        yield from encode_windows(self.require("Text").locate, pieces)
        yield framed[before + len(plain) :]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._vocabulary.decode(ids, skip_special_tokens=skip_special_tokens) if self._vocabulary else ""

    def token_bytes(self, id: int) -> bytes:
        """Return a token's bytes, which may be part of a character, or b"" for an id that the tokenizer lacks."""
        added = self._added_tokens.get(id)
        if added is not None or not self.exists:
            return (added or "").encode()
        return self._byte_table.decode_bytes([id]) if id < self._byte_table.vocab_size else b""

    @functools.cached_property
    def _byte_table(self) -> llguidance.LLTokenizer:
        return self.require("Text").for_grammars(None, [0])

    @functools.cached_property
    def _added_tokens(self) -> dict[int, str]:
        return {token.id: name for name, token in self._vocabulary.added.items()} if self._vocabulary else {}

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self._vocabulary.added if self._vocabulary else {}
        return {token.id: name for name, token in added.items() if token.special}

    @functools.cached_property
    def special_tokens_in(self) -> Callable[[tuple[str, ...]], dict[int, str]]:
        """A function from stop strings to the special tokens in them. It is cached, since every sample calls it."""
        special = self.special_tokens
        return functools.lru_cache(16)(
            lambda stops: {id: name for id, name in special.items() if any(name in stop for stop in stops)}
        )

    @functools.cached_property
    def generation_config(self) -> JsonObject:
        return self._config("generation_config.json")

    @functools.cached_property
    def eos_ids(self) -> frozenset[int]:
        """The end-of-sequence ids of `config.json`, `generation_config.json` and the tokenizer, which often differ."""
        return self._configured("eos_token_id").union(self._vocabulary.eos_ids if self._vocabulary else ())

    @property
    def document_end(self) -> list[int]:
        """The token that ends a text in training, if there is one."""
        return self.require("Text").eos_ids[:1]

    @functools.cached_property
    def media_ids(self) -> frozenset[int]:
        """The tokens that a multimodal model would replace with an image."""
        return self._configured("media_placeholder_token_id", "image_token_id")

    def _config(self, name: str) -> JsonObject:
        return read_json(self.folder / name) if self.folder and (self.folder / name).exists() else {}

    def _configured(self, *fields: str) -> frozenset[int]:
        """Return all the token ids that the model's two configs give under these names."""
        found = set()
        for name, field in itertools.product(("config.json", "generation_config.json"), fields):
            config = self._config(name)
            for value in (config.get(field), member(config, "text_config", dict).get(field)):
                ids = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
                if not all(type(token) is int for token in ids):
                    raise MoEJaxError(f"{self.folder}/{name}: {field} must be an id or a list of ids, not {value!r}.")
                found.update(ids)
        return frozenset(found)


class ControlTokens:
    """Escapes a template's control tokens: special tokens, and added tokens that it writes, such as turn markers.

    Before a template sees a string, the first character of each control token in it is replaced by an escape. So the
    only control tokens in the rendered text are the template's own, and the rest is encoded as ordinary text.
    """

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary, added = vocabulary, vocabulary.added
        self._names = {name for name, token in added.items() if token.special or (name.strip() and name in template)}
        self.pattern = any_of(self._names)
        # The model writes tags such as <think> and <tool_call> in its replies, which come back as its messages.
        tags = {name for name in self._names if _TAG.fullmatch(name) and not added[name].special}
        self._not_in_replies = any_of({ESCAPE, *self._names} - tags - {"<think>", "</think>"})
        self._not_in_text = any_of({ESCAPE, *self._names})
        self._prefix = f"{ESCAPE}{uuid.uuid4().hex}"

    def escape(self, value: object, *, is_reply: bool = False, trusted: bool = False) -> Any:
        """Escape every string in some JSON data, keys included. With `trusted`, control tokens are kept."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(v, is_reply=is_reply, trusted=trusted) for key, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, is_reply=is_reply, trusted=trusted) for item in value]
        if not isinstance(value, str):
            return value
        _check_unicode(value)
        pattern = re.compile(ESCAPE) if trusted else self._not_in_replies if is_reply else self._not_in_text
        pieces, start = [], 0
        while found := pattern.search(value, start):
            pieces += [value[start : found.start()], f"{ESCAPE}{ord(found[0][0])};"]
            start = found.start() + 1
        return "".join([*pieces, value[start:]])

    def encodable(self, pieces: list[str]) -> tuple[list[str], Callable[[str], Located]]:
        """Return the pieces without their escapes, and an encoder that keeps escaped control tokens as text."""
        if not any(ESCAPE in piece for piece in pieces):
            return pieces, self._vocabulary.locate
        marked = (self.pattern.sub(lambda found: self._prefix + found[0], piece) for piece in pieces)
        return [unescape(piece) for piece in marked], self._locate_marked

    @functools.cached_property
    def _locate_marked(self) -> Callable[[str], Located]:
        return self._vocabulary.respelled({name: self._prefix + name for name in self._names})


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these strings, the longest first, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1])), text)


def encode_windows(locate: Callable[[str], Located], pieces: Iterable[str]) -> Iterator[list[int]]:
    """Encode a long text in overlapping windows, cutting only where both windows give the same tokens."""
    window, sent, size = "", 0, WINDOW  # `sent` of the window's tokens came out with the window before.
    for piece in pieces:
        _check_unicode(piece)
        for start in range(0, len(piece), WINDOW):
            window += piece[start : start + WINDOW]
            if len(window) < size:
                continue
            ids, ends = locate(window)
            first, settled = (bisect.bisect(ends, len(window) - margin) for margin in (2 * _MARGIN, _MARGIN))
            rest = window[ends[first - 1] :] if first else window
            again, unsettled = locate(rest).ids, ids[settled:]
            if first and unsettled and settled >= sent and again[-len(unsettled) :] == unsettled:
                yield ids[sent:settled]
                window, sent, size = rest, len(again) - len(unsettled), WINDOW
            else:
                size = len(window) * 5 // 4
    yield locate(window).ids[sent:]


def _check_unicode(text: str) -> None:
    if found := _SURROGATE.search(text):
        raise MoEJaxError(f"The text is not valid Unicode: it has half of a surrogate pair, {found[0]}.")


def is_kimi(folder: Path) -> bool:
    return (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists()


def _load(folder: Path) -> Vocabulary:
    try:
        return KimiVocabulary(folder) if is_kimi(folder) else TransformersVocabulary(folder)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise MoEJaxError(f"Cannot read the tokenizer in {folder}: {' '.join(str(error).split())[:300]}") from None
