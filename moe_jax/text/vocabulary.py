"""What the rest of the package needs of a tokenizer, and the kind that transformers reads."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import llguidance

from moe_jax.errors import MoEJaxError


class AddedToken(NamedTuple):
    """A token that is found in the text whole, before the rest is split. Decoding can skip a special one."""

    id: int
    special: bool


class Located(NamedTuple):
    """Token ids, with their offsets in the text."""

    ids: list[int]
    ends: list[int]  # For each token, the index of the character after it.


class Vocabulary(Protocol):
    """The interface of a tokenizer. `renderer` is a transformers tokenizer that holds the chat template."""

    added: dict[str, AddedToken]
    eos_ids: list[int]
    renderer: Any

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str: ...

    def locate(self, text: str) -> Located:
        """Encode without adding special tokens, and give each token's end offset too."""
        ...

    def respelled(self, spellings: Mapping[str, str]) -> Callable[[str], Located]:
        """Return a `locate` in which these added tokens have new spellings, and their old ones are plain text."""
        ...

    def for_grammars(self, size: int | None, eos_ids: list[int]) -> llguidance.LLTokenizer:
        """Return llguidance's tokenizer, padded to `size` tokens. Raises `ValueError` if there are more."""
        ...


class TransformersVocabulary:
    def __init__(self, folder: Path, **options: Any) -> None:
        from transformers import AutoTokenizer

        self.renderer = self._auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        self.added = {t.content: AddedToken(id, t.special) for id, t in self._auto.added_tokens_decoder.items()}
        self.eos_ids = [] if self._auto.eos_token_id is None else [self._auto.eos_token_id]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._auto.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return self._auto.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def locate(self, text: str) -> Located:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return Located(encoding.ids, [end for _, end in encoding.offsets])

    def respelled(self, spellings: Mapping[str, str]) -> Callable[[str], Located]:
        import tokenizers

        spec = json.loads(self._backend.to_str())
        for token in spec["added_tokens"]:
            token["content"] = spellings.get(token["content"], token["content"])
        copy = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # The copy numbers its added tokens afresh.
        original = {copy.token_to_id(token["content"]): token["id"] for token in spec["added_tokens"]}

        def locate(text: str) -> Located:
            encoding = copy.encode(text, add_special_tokens=False)
            return Located([original.get(id, id) for id in encoding.ids], [end for _, end in encoding.offsets])

        return locate

    def for_grammars(self, size: int | None, eos_ids: list[int]) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(self._backend.to_str(), n_vocab=size, eos_token=eos_ids)

    @functools.cached_property
    def _backend(self) -> Any:
        if (backend := getattr(self._auto, "backend_tokenizer", None)) is None:
            raise MoEJaxError(f"This needs a tokenizer.json, and {type(self._auto).__name__} does not use one.")
        backend.no_truncation()
        backend.no_padding()
        return backend
