"""What the package needs of a tokenizer, and its two kinds: the one that transformers reads, and Kimi's.

transformers and tiktoken are imported when a tokenizer is loaded. A checkpoint's own code is never run.
"""

import base64
import copy
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import llguidance

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json, read_text

if TYPE_CHECKING:
    import tiktoken
    import tokenizers
    from transformers import PreTrainedTokenizerBase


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
        self._encoding = self._make_encoding({})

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
        ids = self.encode(text, add_special_tokens=False)
        # In UTF-8, every byte but those from 0x80 to 0xBF starts a character.
        started = (len(piece.translate(None, _CONTINUATIONS)) for piece in self._encoding.decode_tokens_bytes(ids))
        return Located(ids, list(itertools.accumulate(started)))

    def respelled(self, spellings: Mapping[str, str]) -> Callable[[str], Located]:
        twin = copy.copy(self)
        twin._encoding = self._make_encoding(spellings)
        return twin.locate

    def for_grammars(self, size: int | None, eos_ids: list[int]) -> llguidance.LLTokenizer:
        from llguidance.tiktoken import lltokenizer_from_encoding

        return lltokenizer_from_encoding(self._encoding, n_vocab=size, eos_token=eos_ids)

    def _make_encoding(self, spellings: Mapping[str, str]) -> "tiktoken.Encoding":
        import tiktoken

        added = {spellings.get(name, name): token.id for name, token in self.added.items()}
        return tiktoken.Encoding("kimi", pat_str="|".join(_PIECES), mergeable_ranks=self._ranks, special_tokens=added)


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
