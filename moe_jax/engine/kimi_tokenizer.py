"""Kimi's tokenizer, from its `tiktoken.model` and `tokenizer_config.json`. The checkpoint's code is never run."""

import base64
from pathlib import Path
from typing import Any

import tiktoken
import tokenizers
from transformers import PreTrainedTokenizerFast

from moe_jax.files import read_json, read_text

_RESERVED = 256  # Ids that follow the ranks.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = [
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]


class KimiTokenizer:
    """The part of a transformers tokenizer that the engine uses. It adds no start token."""

    def __init__(self, folder: Path) -> None:
        lines = (line.split() for line in read_text(folder / "tiktoken.model").splitlines() if line.strip())
        ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([b]) not in ranks for b in range(256)):
            raise ValueError("tiktoken.model is incomplete")
        settings = read_json(folder / "tokenizer_config.json")
        added = {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
        reserved = range(len(ranks), len(ranks) + _RESERVED)
        names = {added[id]["content"] if id in added else f"<|reserved_token_{id}|>": id for id in reserved}
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str="|".join(_PIECES), mergeable_ranks=ranks, special_tokens=names
        )
        self._ordinary = len(ranks)
        self._visible = {id for id, token in added.items() if not token.get("special", True)}  # Such as <think>.

        roles = {role: _content(token) for role in ("bos_token", "eos_token") if (token := settings.get(role))}
        # A turn ends with <|im_end|>, which the configs do not always list.
        self.eos_token_id = [names[name] for name in (roles.get("eos_token"), "<|im_end|>") if name in names]
        template = folder / "chat_template.jinja"
        self.chat_template = read_text(template) if template.exists() else settings.get("chat_template")
        # It has no vocabulary, and is there only to render the template as transformers would.
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        renderer = PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=self.chat_template, **roles)
        self.apply_chat_template = renderer.apply_chat_template

    def encode(self, text: str, **_: Any) -> list[int]:
        return self._encoding.encode(text, allowed_special="all")

    def decode(self, ids: list[int], **_: Any) -> str:
        return self._encoding.decode([id for id in ids if id < self._ordinary or id in self._visible])


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
