"""`LLM`: the engine's public face."""

import collections
import contextlib
import inspect
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from moe_jax.checkpoint.load import load
from moe_jax.checkpoint.source import SourceName, open_source
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.generation import Generation
from moe_jax.engine.outputs import Completion, Delta, RequestOutput
from moe_jax.engine.prompts import Params, Prompt, PromptReader
from moe_jax.engine.runner import Runner
from moe_jax.engine.scheduler import Scheduler
from moe_jax.engine.tokenizer import Conversation
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.decoder import Model
from moe_jax.progress import progress_bar, track

type Prompts = str | Sequence[int] | Sequence[str | Sequence[int]]

LOAD_OPTIONS = tuple(inspect.signature(load).parameters)[1:]
OPTIONS = (*LOAD_OPTIONS, *EngineConfig.model_fields)


def check_option_names(options: Mapping[str, Any]) -> None:
    for name in options:
        check_choice("option", name, OPTIONS)


class LLM:
    """Generates text with continuous batching, chunked prefill and a paged KV cache. Use it from one thread.

    Args:
        source: A folder, a hub id or a preset, as for `load`; or a loaded model, whose weights are then shared.
        **options: Those of `load`, and:

            - `kv_cache`: a mapping with `max_tokens` on each rank (8,192) and `tokens_per_block` (32).
            - `max_batch_size`: sequences running at once on each rank (64).
            - `max_num_tokens`: tokens in one step on each rank (512).
            - `max_seq_len`: the longest prompt and completion together (what the model and the cache allow).

    Attributes:
        model: The model. Each call uses its weights as they are when the call starts.
        config: The engine's options.
    """

    def __init__(self, source: SourceName | Model, **options: Any) -> None:
        check_option_names(options)
        load_options = {name: options.pop(name) for name in LOAD_OPTIONS if name in options}
        self._progress = load_options.get("progress", False)
        self.config = EngineConfig(**options)
        if isinstance(source, Model):
            if fixed := sorted(load_options.keys() - {"progress"}):
                raise MoEJaxError(
                    f"{fixed[0]} cannot be changed for a model that is loaded. Pass it to load() instead."
                )
            self.model, self._reader = source, PromptReader.open(source.folder, source.config, self.config)
        else:
            opened = open_source(source, load_options.get("num_layers"))
            self._reader = PromptReader.open(opened.folder, opened.config, self.config)
            self.model = load(source, **load_options)
        self._runner = Runner(self.model, self.config)
        self._scheduler = Scheduler[Generation](self.config, self.model.runtime.partition.size("tokens"))

    def generate(self, prompts: Prompts, sampling_params: Params = None) -> list[RequestOutput]:
        """Continue each prompt, a string or a list of token ids, as it is. Results are in the prompts' order."""
        return self._complete(self._reader.completions(prompts, sampling_params))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer each conversation, a list of `{"role": ..., "content": ...}`, through the model's chat template."""
        return self._complete(self._reader.chats(conversations, sampling_params, chat_template_kwargs))

    def stream(self, prompts: Prompts, sampling_params: Params = None) -> Iterator[Delta]:
        """`generate`, a token at a time. Closing or dropping the iterator cancels what is left."""
        return self._stream(self._reader.completions(prompts, sampling_params))

    def stream_chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[Delta]:
        """`chat`, a token at a time."""
        return self._stream(self._reader.chats(conversations, sampling_params, chat_template_kwargs))

    def warm_up(self) -> None:
        """Compile the step for every batch size now, not each on first use. Generation then compiles nothing."""
        self._runner.read_weights()
        for bucket in track(self._runner.buckets, "Compiling", self._progress):
            self._runner.program(bucket)

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling steps so far."""
        return self._runner.compile_seconds

    def _complete(self, prompts: list[Prompt]) -> list[RequestOutput]:
        deltas: list[list[list[Delta]]] = [[[] for _ in range(prompt.params.n)] for prompt in prompts]
        with (
            progress_bar("Generating", sum(map(len, deltas)), self._progress) as advance,
            contextlib.closing(self._stream(prompts)) as stream,
        ):
            for delta in stream:
                deltas[delta.index][delta.sample].append(delta)
                if delta.finish_reason:
                    advance()
        return [
            RequestOutput(prompt.text, prompt.ids, [_joined(sample) for sample in samples])
            for prompt, samples in zip(prompts, deltas, strict=True)
        ]

    def _stream(self, prompts: list[Prompt]) -> Generator[Delta]:
        # Streams that are open together share steps, so each has an outbox of its own.
        outbox = collections.deque[Delta | Exception]()
        generations = [
            Generation(prompt, index, sample, self._reader, outbox)
            for index, prompt in enumerate(prompts)
            for sample in range(prompt.params.n)
        ]
        self._runner.read_weights()
        unfinished = len(generations)
        try:
            for generation in generations:
                self._scheduler.add(generation)
            while unfinished:
                while not outbox:
                    self._step()
                if isinstance(delta := outbox.popleft(), Exception):
                    raise delta
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for generation in generations:
                self._scheduler.remove(generation)

    def _step(self) -> None:
        try:
            samples, rows = self._runner.run(self._scheduler.schedule())
            for row, (generation, length) in rows:
                generation.cached += length
                if not generation.pending:
                    generation.accept(samples, row)
                if generation.finished:
                    self._scheduler.remove(generation)
        except BaseException:  # An interrupt too: the step may have consumed the cache that it was given.
            self._scheduler.forget_cache()
            self._runner.reset_cache()
            raise


def _joined(deltas: Sequence[Delta]) -> Completion:
    reason = deltas[-1].finish_reason
    assert reason is not None
    logprobs = [delta.logprobs for delta in deltas if delta.logprobs is not None]
    return Completion("".join(d.text for d in deltas), [d.token_id for d in deltas], reason, logprobs or None)
