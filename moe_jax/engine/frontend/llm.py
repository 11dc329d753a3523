"""`LLM`: the engine's synchronous API."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import jax

from moe_jax.engine.engine import Engine
from moe_jax.engine.frontend.client import Call, Client, Prompts, output_of, require_same_prompts
from moe_jax.engine.frontend.outputs import Delta, RequestOutput
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Params, Prompt
from moe_jax.engine.request import Mailbox, RequestId
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, as_path
from moe_jax.models.decoder import Model
from moe_jax.progress import progress_bar
from moe_jax.sharding import hosts
from moe_jax.text.conversation import Conversation, Tools
from moe_jax.text.tool_choice import ToolChoice, ToolUse


class LLM(Client):
    """Generates text with continuous batching, chunked prefill and a paged KV cache.

    Any thread may call it, and calls that overlap share their steps. On several hosts, one thread of every process
    makes the same calls, and gets the same results. `close`, `with` or dropping it frees all that it holds.

    Args:
        source: A folder, a hub id or a preset, as for `load`; or a loaded model, which is then shared, not copied.
            It may be given as `model=`, as to vLLM.
        **options: Those of `load`, and the engine's, which `moe-jax generate --help` and the manual list: `kv_cache`,
            `expert_cache`, `max_batch_size`, `max_num_tokens`, `max_seq_len`, `autotune`, `load_balancer`,
            `disaggregation` and `speculative`. `seed` also seeds the samples of prompts that have no seed of their own.

    Attributes:
        model: The model. A call that adds prompts uses its weights as they are then.
        tokenizer: The model's tokenizer, with `encode(text)` and `decode(ids)`.
        config: The engine's options, with the model's defaults filled in.
    """

    def _set_up(self) -> None:
        self._dropped = collections.deque[RequestId]()  # Dropped streams, which all hosts abort at the next call.
        # What `add_request` has added and `step` has not returned, by its id and by its prompt's number.
        self._open: dict[str | int, Call] = {}
        self._open_ids: dict[int, str | int] = {}
        self._ended, self._ids, self._lock = Mailbox(), itertools.count(), threading.Lock()

    def generate(self, prompts: Prompts, sampling_params: Params = None) -> list[RequestOutput]:
        """Continue each prompt, a string or a list of token ids, as it is. Results are in the prompts' order."""
        return self._complete(self.reader.completions(prompts, sampling_params))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
    ) -> list[RequestOutput]:
        """Answer each conversation, a list of `{"role": ..., "content": ...}`, through the model's chat template.

        Args:
            chat_template_kwargs: The template's own arguments; also `chat_template`, to replace it, and
                `sanitize_control_tokens=False`, to let control tokens in the messages be read as such.
            tools: JSON schemas in OpenAI's form, or Python functions.
            tool_choice: `auto`, `none`, `required`, or `{"type": "function", "function": {"name": ...}}`.
        """
        use = ToolUse(tools, tool_choice)
        return self._complete(self.reader.chats(conversations, sampling_params, chat_template_kwargs, use))

    def stream(self, prompts: Prompts, sampling_params: Params = None) -> Iterator[Delta]:
        """`generate`, a token at a time. Closing or dropping the iterator cancels what is left."""
        return self._stream(self.reader.completions(prompts, sampling_params))

    def stream_chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
    ) -> Iterator[Delta]:
        """`chat`, a token at a time."""
        use = ToolUse(tools, tool_choice)
        return self._stream(self.reader.chats(conversations, sampling_params, chat_template_kwargs, use))

    def add_request(
        self,
        prompt: str | Sequence[int] | Conversation | Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str | int | None = None,
    ) -> str | int:
        """Queue a string, token ids or a conversation for `step`. Returns its id, which by default is a new number."""
        call = self._make_call([self.reader.single(prompt, sampling_params)], self._ended)
        with self._lock:
            if request_id is None:
                request_id = next(number for number in self._ids if number not in self._open)
            if not isinstance(request_id, str | int) or request_id in self._open:
                raise MoEJaxError(
                    f"request_id must be a string or a number that no open request has, not {request_id!r}."
                )
            self._start(call)
            self._open[request_id], self._open_ids[call.requests[0].number] = call, request_id
        return request_id

    def step(self) -> list[RequestOutput]:
        """Run one step, and return the added requests that have finished. One that failed has an `error`."""
        self._loop.run_until(None)
        with self._lock:
            updates, outputs = self._ended.updates.copy(), []
            for number in dict.fromkeys(update.request.number for update in updates):
                request_id = self._open_ids.get(number)
                if request_id is not None and all(one.finish_reason for one in self._open[request_id].requests):
                    outputs.append(output_of(self._open[request_id].requests, self.tokenizer, request_id))
            # Nothing is forgotten until now, so Ctrl-C above loses no result.
            for output in outputs:
                self._forget(output.request_id)
            for _ in updates:
                self._ended.updates.popleft()
        return outputs

    def abort(self, request_id: str | int) -> bool:
        """Cancel an added request, so that `step` never returns it. False if it is not open."""
        with self._lock:
            if is_open := request_id in self._open:
                self._loop.abort(self._forget(request_id).ids)
        return is_open

    def has_unfinished_requests(self) -> bool:
        """Whether `step` has still to return any added request."""
        return bool(self._open)

    def update_weights(self, other: Model) -> None:
        """Copy the weights of a model of the same shapes, on any layout, between two steps. Nothing is compiled again.

        Cached prefixes are dropped. Unfinished requests keep their tokens and go on under the new weights, and each
        sample's `weight_versions` shows where.
        """
        self._update_weights(other)

    def release_cache(self) -> None:
        """Free the cache's memory, on the devices and in its tiers. Unfinished requests will be recomputed."""
        self._loop.call(Engine.restart)
        for instance in self._prefill:
            instance.loop.call(Engine.restart)

    def restore_cache(self) -> None:
        """Allocate the KV cache again now, after `release_cache`. Otherwise the next step does so."""
        self._loop.call(Engine.allocate)

    @contextlib.contextmanager
    def record_statistics(self, folder: PathName, steps: range = range(1000)) -> Iterator[None]:
        """Record expert loads in these steps, counted from entering the block, for `moe-jax balance`."""
        if self.config.disaggregation:
            raise MoEJaxError("Statistics would leave out the prefill instances' steps. Record without disaggregation.")
        recorder = self._loop.call(lambda engine: engine.start_recording(as_path(folder), steps))
        try:
            yield
        finally:
            if self._loop.is_alive:
                self._loop.call(Engine.stop_recording)
            recorder.write()

    def _forget(self, request_id: Any) -> Call:
        call = self._open.pop(request_id)
        del self._open_ids[call.requests[0].number]
        return call

    def _start(self, call: Call) -> None:
        if jax.process_count() > 1:
            require_same_prompts([samples[0].prompt for samples in call.samples])
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self._loop.abort([(number, sample) for ids in hosts.gather(dropped) for number, sample in ids])
        self._loop.add(call.requests)

    def _wait(self, call: Call) -> None:
        while not (updates := call.mailbox.updates):
            self._loop.run_until(updates.__len__)

    def _complete(self, prompts: list[Prompt]) -> list[RequestOutput]:
        call = self._make_call(prompts, Mailbox())
        with progress_bar("Generating", call.unfinished, self._progress) as advance:
            try:
                self._start(call)
                while call.unfinished:
                    self._wait(call)
                    call.take()
                    advance()
            finally:
                self._loop.abort(call.ids)
        return call.outputs()

    def _stream(self, prompts: list[Prompt]) -> Generator[Delta]:
        call = self._make_call(prompts, Mailbox(streams=True))
        try:
            self._start(call)
            while call.unfinished:
                self._wait(call)
                yield call.take_delta()
        finally:
            if jax.process_count() > 1:  # Each host may garbage-collect a dropped stream at a different step.
                self._dropped.extend(call.ids)
            else:
                self._loop.abort(call.ids)
