"""A checkpoint's tokenizer, chat template and end-of-sequence tokens."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moe_jax.checkpoint.source import read_json
from moe_jax.errors import MoEJaxError

type Conversation = Sequence[Mapping[str, Any]]

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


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
        found = [self._backend.eos_token_id] if self._backend is not None else []
        for name in ("config.json", "generation_config.json"):
            if self._folder and (path := self._folder / name).exists():
                value = read_json(path).get("eos_token_id")
                ids = value if isinstance(value, list) else [value]
                if not all(token is None or type(token) is int for token in ids):
                    raise MoEJaxError(f"{path}: eos_token_id must be an id or a list of ids, not {value!r}.")
                found += ids
        return frozenset(token for token in found if token is not None)


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    try:
        # An empty config keeps transformers from reading config.json, which it may not know, or may want to run.
        return AutoTokenizer.from_pretrained(folder, config=PreTrainedConfig(), trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise MoEJaxError(f"Cannot read the tokenizer in {folder}: {' '.join(str(error).split())[:300]}") from None
