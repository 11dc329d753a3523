"""Checking and encoding prompts. A call's prompts are all checked before any of them runs."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.engine.cache.plan import seq_len_limit
from moe_jax.engine.config import EngineConfig, KVCacheConfig
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.tokenizer import Tokenizer
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig

type Params = SamplingParams | Sequence[SamplingParams] | None

_TEXT_ONLY = "Only text is supported: the vision part of a model such as Kimi-K2.5 is not loaded."


class Prompt(NamedTuple):
    text: str | None
    ids: list[int]
    params: SamplingParams
    max_length: int  # Of the prompt and its completion.


@dataclasses.dataclass(frozen=True)
class PromptReader:
    tokenizer: Tokenizer
    model: ModelConfig
    max_seq_len: int
    limited_by: str

    @classmethod
    def open(cls, folder: Path | None, model: ModelConfig, engine: EngineConfig) -> "PromptReader":
        """A pool that is sized from free memory sets no limit until `for_engine` is told its size."""
        if engine.kv_cache.free_gpu_memory_fraction and "max_tokens" not in engine.kv_cache.model_fields_set:
            engine = EngineConfig(kv_cache=KVCacheConfig(max_tokens=model.max_positions)).over(engine)
        return cls(Tokenizer(folder), model, *seq_len_limit(model, engine))

    def for_engine(self, engine: EngineConfig) -> "PromptReader":
        return PromptReader(self.tokenizer, self.model, *seq_len_limit(self.model, engine))

    def single(self, prompt: Any, params: SamplingParams | None) -> Prompt:
        """A string, token ids or a conversation."""
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        return (self.chats([prompt], params, None) if is_chat else self.completions([prompt], params))[0]

    def turns(self, texts: Sequence[str], params: Params, system: str | None) -> list[Prompt]:
        """Each text as a user's turn in a chat."""
        for index, text in enumerate(texts):
            if not text.strip():
                raise MoEJaxError(f"Prompt {index} is empty. Give it some text.")
        before = [] if system is None else [{"role": "system", "content": system}]
        chats = self.chats([[*before, {"role": "user", "content": text}] for text in texts], params, None)
        return [chat._replace(text=text) for chat, text in zip(chats, texts, strict=True)]

    def completions(self, prompts: Any, params: Params) -> list[Prompt]:
        """One prompt or several, each a string or token ids."""
        several = _as_list(prompts, "prompts")
        if isinstance(prompts, str) or (several and isinstance(several[0], Integral)):
            several = [prompts if isinstance(prompts, str) else several]
        return [self._prompt(i, *pair) for i, pair in enumerate(zip(several, _each(params, len(several)), strict=True))]

    def chats(self, conversations: Any, params: Params, template_kwargs: Mapping[str, Any] | None) -> list[Prompt]:
        """One conversation or several, each a list of messages."""
        several = _as_list(conversations, "conversations")
        several = [several] if several and isinstance(several[0], Mapping) else several
        for i, conversation in enumerate(several):
            check_conversation(f"Conversation {i}", conversation)
        texts = [self.tokenizer.render_chat(conversation, template_kwargs or {}) for conversation in several]
        pairs = zip(texts, _each(params, len(texts)), strict=True)
        return [self._prompt(i, *pair, templated=True) for i, pair in enumerate(pairs)]

    def _prompt(self, index: int, prompt: Any, params: SamplingParams, *, templated: bool = False) -> Prompt:
        text = prompt if isinstance(prompt, str) else None
        name = f"Prompt {index}" + (f" ({text[:30]!r}{'...' * (len(text) > 30)})" if text and not templated else "")
        if text and any("\ud800" <= character <= "\udfff" for character in text):
            raise MoEJaxError(f"{name} is not valid Unicode text.")
        # A template writes its own special tokens.
        ids = self.tokenizer.encode(text, add_special_tokens=not templated) if text else _as_list(prompt, name)
        if not ids:
            raise MoEJaxError(f"{name} is empty. Give it at least one token.")
        if len(ids) >= self.max_seq_len:
            raise MoEJaxError(
                f"{name} is too long: it has {len(ids)} tokens, and at most {self.max_seq_len - 1} leave room for an "
                f"answer. The limit comes from {self.limited_by}."
            )
        vocab = self.model.vocab_size
        for what, tokens in ((name, ids), ("stop_token_ids", params.stop_token_ids)):
            for token in tokens:
                if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < vocab:
                    raise MoEJaxError(f"{what} holds {token!r}, but token ids are from 0 to {vocab - 1}.")
        if not self.tokenizer.media_ids.isdisjoint(ids):
            raise MoEJaxError(f"{name} holds the placeholder token of an image. {_TEXT_ONLY}")
        if params.stop:
            self.tokenizer.require("A stop string")
        longest = min(len(ids) + (params.max_tokens or self.max_seq_len), self.max_seq_len)
        return Prompt(text, [int(token) for token in ids], params, longest)


def _as_list(values: Any, name: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, Mapping) and "multi_modal_data" in values:
        raise MoEJaxError(f"{name} has multi_modal_data, such as an image. {_TEXT_ONLY}")
    if not isinstance(values, Iterable) or isinstance(values, Mapping | bytes):
        raise MoEJaxError(f"{name} must be a string or a list, not a {type(values).__name__}.")
    return list(values)


def _each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(one, SamplingParams) for one in params):
        raise MoEJaxError(f"Sampling values must be a moe_jax.SamplingParams or a list of them, not {params!r}.")
    if len(params) != count:
        raise MoEJaxError(f"There are {len(params)} SamplingParams for {count} prompts. Give one for all, or one each.")
    return params


def check_conversation(name: str, conversation: Any) -> None:
    if not (
        isinstance(conversation, list | tuple)
        and all(isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in conversation)
    ):
        raise MoEJaxError(f"{name} must be a list of messages such as {{'role': 'user', 'content': 'Hi'}}.")
    for content in (message.get("content") for message in conversation):
        for part in content if isinstance(content, list | tuple) else [content]:
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            if kind not in ("text", "str", "NoneType"):
                raise MoEJaxError(f"{name} has content of type {kind!r}. {_TEXT_ONLY}")
    if not any(message.get("content") for message in conversation):
        raise MoEJaxError(f"{name} is empty. Give it a message with some content.")
