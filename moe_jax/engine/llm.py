"""`LLM`: the engine's public face."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from moe_jax.checkpoint.copying import copy_weights
from moe_jax.checkpoint.source import SourceName
from moe_jax.engine.balancing import Recorder
from moe_jax.engine.disaggregation.instances import start_disaggregated
from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.engine.generation import Generation
from moe_jax.engine.outputs import Delta, RequestOutput
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import Params, Prompt, PromptReader
from moe_jax.engine.requests import NOT_FINITE, Requests, output_of, require_same_prompts
from moe_jax.engine.setup import Job, adopt, prepare
from moe_jax.engine.stats import Stats
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, as_path
from moe_jax.models.decoder import Model
from moe_jax.moe.interrupts import uninterrupted
from moe_jax.progress import progress_bar
from moe_jax.text.conversation import Conversation, Tools

type Prompts = str | Sequence[int] | Sequence[str | Sequence[int]]


class LLM:
    """Generates text with continuous batching, chunked prefill and a paged KV cache.

    Use it from one thread. On several hosts, every process makes the same calls and gets the same results.

    Args:
        source: A folder, a hub id or a preset, as for `load`; or a loaded model, which is then shared, not copied.
        **options: Those of `load`, and:

            - `kv_cache`: a mapping with `manager`, `dtype`, `max_tokens` on each rank (8,192) and more. To size
              it from free memory, as the commands do on a GPU, give `free_gpu_memory_fraction`.
            - `max_batch_size`: sequences running at once on each rank (64).
            - `max_num_tokens`: tokens in one step on each rank (512).
            - `max_seq_len`: the longest prompt and completion together (what the model and the cache allow).
            - `autotune`: tune the kernels at the start (False). Choices tuned earlier are used either way.
            - `load_balancer`: a mapping with `num_slots` and `layer_updates_per_iter`, or a file's name.
            - `disaggregation`: a mapping with a list of `prefill` instances' options.

    Attributes:
        model: The model. A call that adds prompts uses its weights as they are then.
        tokenizer: It has `encode(text)` and `decode(ids)`.
        config: The engine's options, with the model's defaults filled in.
    """

    def __init__(self, source: SourceName | Model | Job, **options: Any) -> None:
        self._progress = options.get("progress", False)
        self._prefill: list[PrefillInstance] = []
        if isinstance(source, Model):
            engine = adopt(source, options)
            reader = PromptReader.open(source.folder, source.config, engine.config)
        else:
            setup = prepare(source.name if isinstance(source, Job) else source, options)
            reader, prompts = (source.reader, source.prompts) if isinstance(source, Job) else (setup.reader(), None)
            if setup.config.disaggregation:
                engine, self._prefill = start_disaggregated(setup, options, prompts)
            else:
                engine = setup.start(prompts)
        self._engine, self.model, self.config = engine, engine.model, engine.config
        self._reader = reader.for_engine(self.config)
        self.tokenizer = reader.tokenizer
        self._requests = Requests(engine, self._reader)
        self._open: dict[str | int, list[Generation]] = {}
        self._finished: dict[str | int, None] = {}
        self._ids = itertools.count()

    def generate(self, prompts: Prompts, sampling_params: Params = None) -> list[RequestOutput]:
        """Continue each prompt, a string or a list of token ids, as it is. Results are in the prompts' order."""
        return self._complete(self._reader.completions(prompts, sampling_params))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
    ) -> list[RequestOutput]:
        """Answer each conversation, a list of `{"role": ..., "content": ...}`, through the model's chat template.

        Args:
            chat_template_kwargs: The template's own arguments; also `chat_template`, to replace it, and
                `sanitize_control_tokens=False`, to let control tokens in the messages be read as such.
            tools: JSON schemas in OpenAI's form, or Python functions.
        """
        return self._complete(self._reader.chats(conversations, sampling_params, chat_template_kwargs, tools))

    def stream(self, prompts: Prompts, sampling_params: Params = None) -> Iterator[Delta]:
        """`generate`, a token at a time. Closing or dropping the iterator cancels what is left."""
        return self._stream(self._reader.completions(prompts, sampling_params))

    def stream_chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
    ) -> Iterator[Delta]:
        """`chat`, a token at a time."""
        return self._stream(self._reader.chats(conversations, sampling_params, chat_template_kwargs, tools))

    def add_request(
        self,
        prompt: str | Sequence[int] | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str | int | None = None,
    ) -> str | int:
        """Queue a string, token ids or a conversation for `step`. Returns its id, which by default is a new number."""
        checked = self._reader.single(prompt, sampling_params)
        if request_id is None:
            request_id = next(number for number in self._ids if number not in self._open)
        if not isinstance(request_id, str | int) or request_id in self._open:
            raise MoEJaxError(f"request_id must be a string or a number that no open request has, not {request_id!r}.")

        def note_end(generation: Generation) -> None:
            if generation.finish_reason and all(sample.finish_reason for sample in self._open[request_id]):
                self._finished[request_id] = None

        require_same_prompts([checked])
        self._engine.read_weights()
        self._open[request_id] = self._requests.start(checked, note_end)
        return request_id

    def step(self) -> list[RequestOutput]:
        """Run one step, and return the added requests that have finished. One that failed has an `error`."""
        if self._engine.unfinished:
            self._engine.step()
        outputs = [output_of(self._open[request_id], request_id) for request_id in self._finished]
        for request_id in list(self._finished):
            self.abort(request_id)
        return outputs

    def abort(self, request_id: str | int) -> bool:
        """Cancel an added request, so that `step` never returns it. False if it is not open."""
        samples = self._open.pop(request_id, [])
        self._finished.pop(request_id, None)
        for generation in samples:
            self._engine.remove(generation)
        return bool(samples)

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has still to return any added request."""
        return bool(self._open)

    def update_weights(self, other: Model) -> None:
        """Copy the weights of a model of the same shapes, on any layout. Cached prefixes are dropped.

        Unfinished requests keep their tokens and go on under the new weights. No step is compiled again.
        """
        if self.config.disaggregation and not self._prefill:
            raise MoEJaxError("update_weights cannot reach prefill instances in other processes. Restart them all.")
        models = [self.model, *(instance.engine.model for instance in self._prefill)]
        with contextlib.ExitStack() as locks:
            for instance in self._prefill:
                locks.enter_context(instance.lock)
            with uninterrupted():
                copy_weights(other, *(model for model in models if model is not other))
                self._engine.runner.read_weights()
                self._engine.restart()

    def release_cache(self) -> None:
        """Free the cache's memory, on the devices and in its tiers. Unfinished requests will be recomputed."""
        self._engine.restart()
        for instance in self._prefill:
            with instance.lock:
                instance.engine.restart()

    def restore_cache(self) -> None:
        """Take the cache's device memory back now. The next step would do it too."""
        _ = self._engine.runner.cache.buffers

    def stats(self, *, reset: bool = False) -> Stats:
        """Throughput, time to first token, cache hits, rank imbalance and the counts behind them."""
        stats = copy.copy(self._engine.stats)
        if reset:
            vars(self._engine.stats).update(vars(Stats()))
        return stats

    @contextlib.contextmanager
    def record_statistics(self, folder: PathName, steps: range = range(1000)) -> Iterator[None]:
        """Count the experts' tokens in these steps of the block, and write them for `python -m moe_jax.balance`."""
        if self._engine.recorder:
            raise MoEJaxError("Statistics are being recorded already. End that block first.")
        if self.config.disaggregation:
            raise MoEJaxError("Statistics would leave out the prefill instances' steps. Record without disaggregation.")
        recorder = self._engine.recorder = Recorder(self.model, as_path(folder), steps)
        try:
            yield
        finally:
            self._engine.recorder = None
            recorder.write()

    def warm_up(self) -> None:
        """Compile the step for every batch size now, not each on first use. Generation then compiles nothing."""
        self._engine.read_weights()
        self._engine.warm_up(self._progress)
        for instance in self._prefill:
            instance.warm_up(self._progress)

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling steps so far."""
        return self._engine.runner.compile_seconds

    def _complete(self, prompts: list[Prompt]) -> list[RequestOutput]:
        ended = collections.deque[tuple[int, Generation]]()
        total = sum(prompt.params.n for prompt in prompts)
        require_same_prompts(prompts)
        with (
            progress_bar("Generating", total, self._progress) as advance,
            self._requests.running(
                prompts, lambda *pair: ended.append(pair) if pair[1].finish_reason else None
            ) as started,
        ):
            for _ in range(total):
                while not ended:
                    self._engine.step()
                index, generation = ended.popleft()
                _check_finite(index, generation.finish_reason)
                advance()
        return [output_of(samples) for samples in started]

    def _stream(self, prompts: list[Prompt]) -> Generator[Delta]:
        outbox = collections.deque[Delta]()  # Streams that are open together share steps, so each has its own.

        def post(index: int, new: Generation) -> None:
            text, logprobs = "".join(new.pieces[-1:]), new.logprobs[-1] if new.logprobs else None
            outbox.append(Delta(index, new.sample, text, new.tokens[-1], logprobs, new.finish_reason))

        unfinished = sum(prompt.params.n for prompt in prompts)
        require_same_prompts(prompts)
        with self._requests.running(prompts, post):
            while unfinished:
                while not outbox:
                    self._engine.step()
                _check_finite((delta := outbox.popleft()).index, delta.finish_reason)
                unfinished -= delta.finish_reason is not None
                yield delta


def _check_finite(index: int, finish_reason: str | None) -> None:
    if finish_reason == "error":
        raise MoEJaxError(f"The logits for prompt {index} {NOT_FINITE}")
