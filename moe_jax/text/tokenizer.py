"""A checkpoint's tokenizer, transformers' or Kimi's, and keeping users' text from becoming its control tokens.

transformers and tiktoken are imported when a tokenizer is loaded. A checkpoint's own code is never run.
"""

import base64
import bisect
import copy
import functools
import itertools
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import llguidance

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json, read_text
from moe_jax.text.schemas import JsonObject, member
from moe_jax.text.templates import own_template

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase


_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
# Tokenizers take hundreds of bytes a character, so a long text goes through a window of this many characters.
WINDOW = 2**16
_MARGIN = 1024  # How many characters back new text is assumed to be able to change the tokens.
_SURROGATE = re.compile("[\ud800-\udfff]")
ESCAPE = "\ufdd0"  # Unicode keeps this character for programs' internal use.
_ESCAPED = re.compile(f"{ESCAPE}([0-9]+);")
_TAG = re.compile(r"</?\w+>")
# The tokens with which Gemma 4 and Kimi-K3 end a turn or wait for results. Their configs do not always list them.
_TURN_ENDS = ("<turn|>", "<|tool_response>", "<|end_of_msg|>")


class AddedToken(NamedTuple):
    """A token that is found in the text whole, before the rest is split. Decoding can skip a special one."""

    id: int
    special: bool


class Located(NamedTuple):
    """Token ids, with their offsets in the text."""

    ids: list[int]
    ends: list[int]  # For each token, the index of the character after it.


# Both have the same attributes and methods, which the first describes.
type Vocabulary = TransformersVocabulary | KimiVocabulary


class TransformersVocabulary:
    """The tokenizer that transformers' `AutoTokenizer` gives for a folder. `renderer` holds the chat template."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.renderer = self._auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.added = {t.content: AddedToken(id, t.special) for id, t in self._auto.added_tokens_decoder.items()}
        self.eos_ids = [] if self._auto.eos_token_id is None else [self._auto.eos_token_id]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._auto.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return self._auto.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def locate(self, text: str) -> Located:
        """Encode without adding special tokens, and give each token's end offset too."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return Located(encoding.ids, [end for _, end in encoding.offsets])

    def respelled(self, spellings: Mapping[str, str]) -> Callable[[str], Located]:
        """Return a `locate` in which these added tokens have new spellings, and their old ones are plain text."""
        import tokenizers

        spec = json.loads(self._backend.to_str())
        for token in spec["added_tokens"]:
            token["content"] = spellings.get(token["content"], token["content"])
        twin = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # The twin numbers its added tokens afresh.
        original = {twin.token_to_id(token["content"]): token["id"] for token in spec["added_tokens"]}

        def locate(text: str) -> Located:
            encoding = twin.encode(text, add_special_tokens=False)
            return Located([original.get(id, id) for id in encoding.ids], [end for _, end in encoding.offsets])

        return locate

    def for_grammars(self, size: int | None, eos_ids: list[int]) -> llguidance.LLTokenizer:
        """Return llguidance's tokenizer, padded to `size` tokens. Raises `ValueError` if there are more."""
        return llguidance.LLTokenizer(self._backend.to_str(), n_vocab=size, eos_token=eos_ids)

    @functools.cached_property
    def _backend(self) -> "tokenizers.Tokenizer":
        if (backend := getattr(self._auto, "backend_tokenizer", None)) is None:
            raise MoEJaxError(f"This needs a tokenizer.json, and {type(self._auto).__name__} does not use one.")
        backend.no_truncation()
        backend.no_padding()
        return backend


# Kimi's published tokenizer cuts a text at these lengths, since tiktoken's stack would overflow.
_MAX_CHARACTERS, _MAX_RUN = 400_000, 25_000
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_RESERVED = 256  # Ids for special tokens, after tiktoken's BPE ranks.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = [  # The alternatives of its pre-tokenizer's pattern.
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]
KIMI_PATTERN = "|".join(_PIECES)
_ATTRIBUTE = re.compile('(=")([^"]*)(")')


class KimiVocabulary:
    """Kimi's tiktoken tokenizer as a `Vocabulary`. It adds no BOS token."""

    def __init__(self, folder: Path) -> None:
        lines = (line.split() for line in read_text(folder / "tiktoken.model").splitlines() if line.strip())
        ranks = self._ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([b]) not in ranks for b in range(256)):
            raise ValueError("tiktoken.model is incomplete")
        settings = read_json(folder / "tokenizer_config.json")
        listed = settings.get("added_tokens_decoder", {})
        self.added: dict[str, AddedToken] = {}
        for id in range(len(ranks), len(ranks) + _RESERVED):
            token = listed.get(str(id), {"content": f"<|reserved_token_{id}|>"})
            self.added[token["content"]] = AddedToken(id, token.get("special", True))
        self._special = {token.id for token in self.added.values() if token.special}
        self._spell({})

        given = {role: token for role in ("bos_token", "eos_token") if (token := settings.get(role))}
        roles = {role: token if isinstance(token, str) else token["content"] for role, token in given.items()}
        # A turn ends with <|im_end|>, which the configs do not always list.
        self.eos_ids = [self.added[name].id for name in (roles.get("eos_token"), "<|im_end|>") if name in self.added]
        path = folder / "chat_template.jinja"
        template = read_text(path) if path.exists() else settings.get("chat_template")
        self.renderer = blank_tokenizer(chat_template=template, **roles)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return [id for piece in _cut(text) for id in self._encoding.encode(piece, allowed_special="all")]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        skipped, size = self._special if skip_special_tokens else (), len(self._ranks) + _RESERVED
        return self._encoding.decode([id for id in ids if id < size and id not in skipped])

    def locate(self, text: str) -> Located:
        ids = [id for piece in self._at_attributes(text) for id in self.encode(piece, add_special_tokens=False)]
        # In UTF-8, every byte but those from 0x80 to 0xBF starts a character.
        started = (len(piece.translate(None, _CONTINUATIONS)) for piece in self._encoding.decode_tokens_bytes(ids))
        return Located(ids, list(itertools.accumulate(started)))

    def respelled(self, spellings: Mapping[str, str]) -> Callable[[str], Located]:
        twin = copy.copy(self)
        twin._spell(spellings)
        return twin.locate

    def for_grammars(self, size: int | None, eos_ids: list[int]) -> llguidance.LLTokenizer:
        from llguidance.tiktoken import lltokenizer_from_encoding

        return lltokenizer_from_encoding(self._encoding, n_vocab=size, eos_token=eos_ids)

    def _at_attributes(self, text: str) -> Iterator[str]:
        """Split a text where Kimi-K3's chat encoder does: around the quotes of each attribute of a start tag."""
        for index, piece in enumerate(self._start_tag.split(text) if "<|open|>" in self.added else [text]):
            yield from _ATTRIBUTE.split(piece) if index % 2 else [piece]

    def _spell(self, spellings: Mapping[str, str]) -> None:
        """Make the encoder, with these new spellings of added tokens."""
        import tiktoken

        added = {spellings.get(name, name): token.id for name, token in self.added.items()}
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str=KIMI_PATTERN, mergeable_ranks=self._ranks, special_tokens=added
        )
        start, end = (re.escape(spellings.get(name, name)) for name in ("<|open|>", "<|sep|>"))
        self._start_tag = re.compile(f"({start}(?:(?!{start}).)*?{end})")


def blank_tokenizer(**settings: object) -> "PreTrainedTokenizerBase":
    """Return a transformers tokenizer with no tokens. It can still render chat templates and parse responses."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), **settings)


def _cut(text: str) -> Iterator[str]:
    """Split a text as the published tokenizer does: into blocks, and inside long runs of spaces or non-spaces."""
    for start in range(0, len(text), _MAX_CHARACTERS):
        block = text[start : start + _MAX_CHARACTERS]
        runs = re.finditer(r"\s+|\S+", block) if len(block) > _MAX_RUN else ()
        cuts = [cut for run in runs for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN)]
        yield from (block[left:right] for left, right in itertools.pairwise([0, *cuts, len(block)]))


class Tokenizer:
    """transformers' tokenizer for a folder. A checkpoint may have none; it then takes ids, and its text is empty."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._vocabulary = folder, None
        if folder and any((folder / name).exists() for name in _FILES):
            self._vocabulary = _load(folder)
            renderer = self._vocabulary.renderer
            renderer.chat_template = renderer.chat_template or own_template(self.model_type, self._vocabulary.added)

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
        own = self._vocabulary.eos_ids if self._vocabulary else ()
        turn_ends = (id for id, name in self._added_tokens.items() if name in _TURN_ENDS)
        return self._configured("eos_token_id").union(own, turn_ends)

    @property
    def document_end(self) -> list[int]:
        """The token that ends a text in training, if there is one."""
        return self.require("Text").eos_ids[:1]

    @functools.cached_property
    def media_ids(self) -> frozenset[int]:
        """The tokens that a multimodal model would replace with an image."""
        return self._configured("media_placeholder_token_id", "image_token_id", "image_token_index")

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
