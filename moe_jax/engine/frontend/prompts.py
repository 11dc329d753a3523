"""Checking and encoding prompts. A call's prompts are all checked before any of them runs."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.engine.cache.plan import seq_len_limit
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.frontend.params import FROM_MODEL, SamplingParams
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.inputs import TEXT_ONLY
from moe_jax.text.chat import ChatReader
from moe_jax.text.conversation import plain_role
from moe_jax.text.grammar import Grammars, allows_any
from moe_jax.text.images import MAX_IMAGES, Image, ImageReader
from moe_jax.text.replies import ReplyForm
from moe_jax.text.tokenizer import Tokenizer, unescape
from moe_jax.text.tool_choice import ToolUse, plan_reply, with_both_options

type Params = SamplingParams | Sequence[SamplingParams] | None
type TemplateKwargs = Mapping[str, Any] | None

NO_TOOLS = ToolUse()


class Prompt(NamedTuple):
    """A tokenised and checked prompt, with its sampling values."""

    text: str | None
    ids: list[int]
    params: SamplingParams
    max_length: int  # Of the prompt and its completion.
    reply: ReplyForm | None = None  # How to parse reasoning and tool calls. With None, a reply is all content.
    images: tuple[tuple[int, Image], ...] = ()  # Each with the position of its first token.


@dataclasses.dataclass(frozen=True)
class PromptReader:
    """Turns texts, token ids and conversations into `Prompt`s for one model."""

    chat: ChatReader
    grammars: Grammars
    model: ModelConfig
    max_seq_len: int
    limited_by: str

    @property
    def tokenizer(self) -> Tokenizer:
        return self.chat.tokenizer

    @classmethod
    def open(
        cls, folder: Path | None, model: ModelConfig, engine: EngineConfig, template_kwargs: TemplateKwargs = None
    ) -> "PromptReader":
        """Load the tokenizer. A pool that is sized from free memory limits no prompt until `for_engine` is called."""
        limit = seq_len_limit(model, engine, is_sized="max_tokens" in engine.kv_cache.model_fields_set)
        tokenizer = Tokenizer(folder)
        return cls(ChatReader(tokenizer, template_kwargs), Grammars(tokenizer, model.vocab_size), model, *limit)

    def for_engine(self, engine: EngineConfig, loaded: ModelConfig | None = None) -> "PromptReader":
        """Return a reader with this engine's length limit. `loaded` is the model as loaded, perhaps text-only."""
        return PromptReader(self.chat, self.grammars, loaded or self.model, *seq_len_limit(self.model, engine))

    def single(self, prompt: Any, params: SamplingParams | None) -> Prompt:
        """Read one prompt: a string, token ids or a conversation."""
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        return (self.chats([prompt], params) if is_chat else self.completions([prompt], params))[0]

    def turns(
        self,
        texts: Sequence[str],
        params: Params,
        system: str | None,
        template_kwargs: TemplateKwargs = None,
        tools: ToolUse = NO_TOOLS,
    ) -> list[Prompt]:
        """Read each text as a chat with one user message."""
        for index, text in enumerate(texts):
            if not text.strip():
                raise MoEJaxError(f"Prompt {index} is empty. Give it some text.")
        conversations = [with_system([{"role": "user", "content": text}], system) for text in texts]
        chats = self.chats(conversations, params, template_kwargs, tools)
        return [chat._replace(text=text) for chat, text in zip(chats, texts, strict=True)]

    def completions(self, prompts: Any, params: Params) -> list[Prompt]:
        """One prompt or several, each a string, token ids, or vLLM's mapping of one of those and its images."""
        several = [prompts] if isinstance(prompts, str | Mapping | Prompt) else _as_list(prompts, "prompts")
        several = [several] if several and isinstance(several[0], Integral) else several
        each = self._settled(params, len(several))
        for own in {id(own): own for own in each}.values():
            self._check_first_token(own)
        pairs = enumerate(zip(several, each, strict=True))
        return [self._completion(f"Prompt {index}", *pair) for index, pair in pairs]

    def chats(
        self, conversations: Any, params: Params, template_kwargs: TemplateKwargs = None, tools: ToolUse = NO_TOOLS
    ) -> list[Prompt]:
        """One conversation or several, each a list of messages."""
        several = _as_list(conversations, "conversations")
        several = [several] if several and isinstance(several[0], Mapping) else several
        prompts = []
        for index, (conversation, own) in enumerate(zip(several, self._settled(params, len(several)), strict=True)):
            conversation = with_both_options(conversation, tools, own.structured_outputs)
            chat = self.chat.read(f"Conversation {index}", conversation, tools.tools, template_kwargs)
            name, text = f"Prompt {index}", chat.prompt()
            ids = self._within_limit(name, chat.encode(text))
            reply, structure = plan_reply(chat, text, tools, own.structured_outputs, self.grammars)
            if structure != own.structured_outputs:
                own = self._with_grammar(own.model_copy(update={"structured_outputs": structure}))
            self._check_first_token(own)
            prompts.append(self._checked(name, unescape(text), ids, own, chat.images)._replace(reply=reply))
        return prompts

    @functools.cached_property
    def model_defaults(self) -> SamplingParams:
        """What the publisher's `generation_config.json` says about sampling."""
        stored = self.tokenizer.generation_config
        try:
            return SamplingParams(**{name: stored[name] for name in FROM_MODEL if stored.get(name) is not None})
        except MoEJaxError as error:
            raise MoEJaxError(f"{self.tokenizer.folder}/generation_config.json: {error}") from None

    def _settled(self, params: Params, count: int) -> list[SamplingParams]:
        """Return each prompt's checked params, with the model's defaults. A shared object is processed only once."""
        each, settled = _each(params, count), {}
        for own in {id(own): own for own in each}.values():
            for what in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
                self._check_ids(what, getattr(own, what) or (), field=what)
            if own.stop:
                self.tokenizer.require("A stop string")
            whole = own.over(self.model_defaults) if self.model_defaults.model_fields_set else own
            settled[id(own)] = self._with_grammar(whole)
        return [settled[id(own)] for own in each]

    def _with_grammar(self, params: SamplingParams) -> SamplingParams:
        if (given := params.structured_outputs) is None:
            return params
        self.grammars.matcher(checked := self.grammars.checked(given))
        return params if checked == given else params.model_copy(update={"structured_outputs": checked})

    def _check_first_token(self, params: SamplingParams) -> None:
        if (allowed := params.allowed_token_ids) is None:
            return
        if params.structured_outputs:
            if not allows_any(self.grammars.matcher(params.structured_outputs), allowed):
                raise MoEJaxError("The grammar cannot start with any of allowed_token_ids.", field="allowed_token_ids")
        elif params.min_tokens and self.tokenizer.eos_ids.union(params.stop_token_ids).issuperset(allowed):
            message = "Each of allowed_token_ids would end the sample, which min_tokens forbids."
            raise MoEJaxError(message, field="allowed_token_ids")

    def _check_ids(self, name: str, tokens: Iterable[Any], field: str | None = None) -> None:
        vocab = self.model.vocab_size
        for token in tokens:
            is_whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
            if not is_whole or not 0 <= token < vocab:
                raise MoEJaxError(f"{name} holds {token!r}, but token ids are from 0 to {vocab - 1}.", field=field)

    def _completion(self, name: str, prompt: Any, params: SamplingParams) -> Prompt:
        if isinstance(prompt, Prompt):  # It was read earlier, perhaps before the model was loaded and the pool sized.
            self._within_limit(name, [prompt.ids])
            if prompt.images and self.model.vision is None:
                raise MoEJaxError(f"{name} has an image. {TEXT_ONLY}")
            return prompt._replace(max_length=min(prompt.max_length, self.max_seq_len))
        prompt, images = _without_images(name, prompt) if isinstance(prompt, Mapping) else (prompt, [])
        if not isinstance(prompt, str) or not prompt:
            return self._checked(name, None, self._within_limit(name, [_as_list(prompt, name)]), params, images)
        name += f" ({prompt[:30]!r}{'...' * (len(prompt) > 30)})"
        ids = self._within_limit(name, self.tokenizer.encode_lazily(prompt))
        return self._checked(name, prompt, ids, params, images)

    def _within_limit(self, name: str, pieces: Iterable[list[int]]) -> list[int]:
        """Join the pieces of token ids. Raises as soon as they are too long, so the rest is never tokenised."""
        ids: list[int] = []
        for piece in pieces:
            ids += piece
            if len(ids) >= self.max_seq_len:
                raise MoEJaxError(
                    f"{name} is too long: it has {len(ids)} tokens or more, and at most {self.max_seq_len - 1} leave "
                    f"room for an answer. The limit comes from {self.limited_by}."
                )
        return ids

    def _checked(
        self, name: str, text: str | None, ids: list[int], params: SamplingParams, sources: Sequence[Any]
    ) -> Prompt:
        if sources and self.model.vision is None:
            raise MoEJaxError(f"{name} has an image. {TEXT_ONLY}")
        if not ids:
            raise MoEJaxError(f"{name} is empty. Give it at least one token.")
        self._check_ids(name, ids)
        ids, images = self._with_images(name, [int(token) for token in ids], sources)
        longest = min(len(ids) + (params.max_tokens or self.max_seq_len), self.max_seq_len)
        return Prompt(text, ids, params, longest, images=tuple(images))

    def _with_images(
        self, name: str, ids: list[int], sources: Sequence[Any]
    ) -> tuple[list[int], list[tuple[int, Image]]]:
        """Read the images, and expand each one's placeholder token to its length. Returns the ids and the images."""
        if (vision := self.model.vision) is None:
            if not self.tokenizer.media_ids.isdisjoint(ids):
                raise MoEJaxError(f"{name} holds the placeholder token of an image. {TEXT_ONLY}")
            return ids, []
        if len(sources) > MAX_IMAGES:
            raise MoEJaxError(f"{name} has {len(sources):,} images, and the limit is {MAX_IMAGES}.")
        if (count := ids.count(vision.image_token_id)) != len(sources):
            raise MoEJaxError(
                f"{name} has {len(sources)} image(s), but holds the placeholder token {vision.image_token_id} {count} "
                "time(s). Each image needs one, which in a chat the template must write."
            )
        images, end = [], 0
        for index, source in enumerate(sources):
            image = ImageReader(vision, self.tokenizer.folder).read(f"{name}'s image {index}", source)
            start = ids.index(vision.image_token_id, end)
            ids = self._within_limit(name, [ids[:start], [vision.image_token_id] * image.tokens, ids[start + 1 :]])
            images.append((start, image))
            end = start + image.tokens
        return ids, images


def _without_images(name: str, prompt: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The text or ids of a prompt in vLLM's form, and its images."""
    media, keys = prompt.get("multi_modal_data") or {}, prompt.keys() - {"multi_modal_data"}
    if keys not in ({"prompt"}, {"prompt_token_ids"}) or not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise MoEJaxError(
            f"{name} must be a string or a list, or a mapping with prompt or prompt_token_ids, and with "
            "multi_modal_data={'image': images} if it has any."
        )
    images = media.get("image", [])
    return prompt[keys.pop()], list(images) if isinstance(images, list | tuple) else [images]


def with_system(messages: list[Any], system: str | None) -> list[Any]:
    """Prepend `system` as a system message, unless the conversation already starts with one."""
    role = messages[0].get("role") if messages and isinstance(messages[0], Mapping) else None
    has_own = isinstance(role, str) and plain_role(role) in ("system", "developer")
    return messages if system is None or has_own else [{"role": "system", "content": system}, *messages]


def _as_list(values: Any, name: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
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
