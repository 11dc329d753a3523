"""A checkpoint's tokenizer, chat template and end-of-sequence tokens."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.files import read_json

type Conversation = Sequence[Mapping[str, Any]]

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")


class Tokenizer:
    """A checkpoint may have no tokenizer. It then takes token ids, and its text is empty."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._backend = _load(folder) if folder and any((folder / name).exists() for name in _FILES) else None

    @property
    def exists(self) -> bool:
        return self._backend is not None

    def require(self, purpose: str) -> Any:
        if self._backend is None:
            raise MoEJaxError(f"{purpose} needs a tokenizer, and this model has no {_FILES[0]}. Use token ids.")
        return self._backend

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self.require("A text prompt").encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: list[int]) -> str:
        if self._backend is None:
            return ""
        return self._backend.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def render_chat(self, conversation: Conversation, template_kwargs: Mapping[str, Any]) -> str:
        import jinja2

        backend, options = self.require("Chat"), {"add_generation_prompt": True, **template_kwargs, "tokenize": False}
        if not backend.chat_template and "chat_template" not in options:
            raise MoEJaxError("This model has no chat template. Use generate(), or --raw on the command line.")
        try:
            return backend.apply_chat_template([dict(message) for message in conversation], **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise MoEJaxError(f"The model's chat template refused the conversation: {error}") from None

    @functools.cached_property
    def eos_ids(self) -> frozenset[int]:
        """Checkpoints name them in three places, which often differ. All of them count."""
        own = None if self._backend is None else self._backend.eos_token_id
        return self._configured("eos_token_id") | _as_ids(own, "The tokenizer's eos_token_id")

    @property
    def document_end(self) -> list[int]:
        """The token that ends a text in training, if there is one."""
        own = self.require("Text").eos_token_id
        return (own if isinstance(own, list) else [own] * (own is not None))[:1]

    @functools.cached_property
    def media_ids(self) -> frozenset[int]:
        """The tokens that a multimodal model would replace with an image."""
        return self._configured("media_placeholder_token_id")

    def _configured(self, field: str) -> frozenset[int]:
        found = frozenset[int]()
        for name in ("config.json", "generation_config.json"):
            if self._folder and (path := self._folder / name).exists():
                fields = read_json(path)
                for section in (fields, fields.get("text_config") or {}):
                    found |= _as_ids(section.get(field), f"{path}: {field}")
        return found


def _as_ids(value: Any, name: str) -> frozenset[int]:
    ids = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
    if not all(type(token) is int for token in ids):
        raise MoEJaxError(f"{name} must be an id or a list of ids, not {value!r}.")
    return frozenset(ids)


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    try:
        if (folder / "tiktoken.model").exists() and not (folder / "tokenizer.json").exists():
            from moe_jax.engine.kimi_tokenizer import KimiTokenizer

            return KimiTokenizer(folder)
        # An empty config keeps transformers from reading config.json, which it may not know, or may want to run.
        return AutoTokenizer.from_pretrained(folder, config=PreTrainedConfig(), trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise MoEJaxError(f"Cannot read the tokenizer in {folder}: {' '.join(str(error).split())[:300]}") from None
