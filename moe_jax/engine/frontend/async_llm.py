"""`AsyncLLM`: the engine for asyncio programs."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

import jax

from moe_jax.engine.frontend.client import Call, Client, Prompts
from moe_jax.engine.frontend.outputs import Delta, RequestOutput
from moe_jax.engine.frontend.prompts import Params, Prompt
from moe_jax.engine.loop import Relay
from moe_jax.engine.request import Mailbox, Update
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.text.conversation import Conversation, Tools
from moe_jax.text.tool_choice import ToolChoice, ToolUse


class AsyncLLM(Client):
    """The asyncio form of `LLM`, with the same options. Steps run whether or not anyone is reading their results.

    Cancelling a task, or closing a stream, cancels its requests. If a step fails, every call raises from then on.
    On several hosts, the first takes the requests, and the others call `follow`.
    """

    def _set_up(self) -> None:
        self._waker, self._relay = _Waker(), Relay() if jax.process_count() > 1 else None
        if jax.process_index() == 0:
            self._loop.run_freely(self._waker.wake, self._relay)

    async def generate(self, prompts: Prompts, sampling_params: Params = None) -> list[RequestOutput]:
        return await self._complete(lambda: self.reader.completions(prompts, sampling_params))

    async def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
    ) -> list[RequestOutput]:
        arguments = conversations, sampling_params, chat_template_kwargs, ToolUse(tools, tool_choice)
        return await self._complete(lambda: self.reader.chats(*arguments))

    def stream(self, prompts: Prompts, sampling_params: Params = None) -> AsyncGenerator[Delta]:
        return self._stream(lambda: self.reader.completions(prompts, sampling_params))

    def stream_chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
    ) -> AsyncGenerator[Delta]:
        arguments = conversations, sampling_params, chat_template_kwargs, ToolUse(tools, tool_choice)
        return self._stream(lambda: self.reader.chats(*arguments))

    async def update_weights(self, other: Model) -> None:
        """See `LLM.update_weights`. Requests keep running meanwhile, so train a separate model, not the engine's."""
        if self._relay:
            raise MoEJaxError("On several hosts, every host must call update_weights. Use LLM.")
        await asyncio.to_thread(self._update_weights, other)

    def watch_first_tokens(self, observe: Callable[[float], None]) -> None:
        """Call `observe`, on the engine's thread, with each sample's time to first token in seconds."""
        self._loop.call(lambda engine: engine.scheduler.first_token_watchers.append(observe))

    def follow(self) -> None:
        """Run the same steps as the first host, until that host closes. Every other host must call this."""
        if self._relay is None or jax.process_index() == 0:
            raise MoEJaxError("follow is for the hosts after the first, which takes the requests.")
        for event in self._relay.follow(self._maker):
            if event is None:
                self._loop.run_until(None)
            else:
                self._loop.add(event[0])
                self._loop.abort(event[1])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await asyncio.to_thread(self.close)

    async def _complete(self, read: Callable[[], list[Prompt]]) -> list[RequestOutput]:
        async with self._running(read, streams=False) as (call, mailbox):
            while call.unfinished:
                await mailbox.wait()
                call.take()
        return await asyncio.to_thread(call.outputs)

    async def _stream(self, read: Callable[[], list[Prompt]]) -> AsyncGenerator[Delta]:
        async with self._running(read, streams=True) as (call, mailbox):
            while call.unfinished:
                await mailbox.wait()
                yield call.take_delta()

    @contextlib.asynccontextmanager
    async def _running(
        self, read: Callable[[], list[Prompt]], *, streams: bool
    ) -> AsyncGenerator[tuple[Call, "_WakingMailbox"]]:
        """Run a call's requests during the block. Prompts are read on another thread, since that can be slow."""
        if jax.process_index():
            raise MoEJaxError("Only the first host takes requests. The others call follow().")
        mailbox = _WakingMailbox(self._waker, streams=streams)
        call = await asyncio.to_thread(lambda: self._make_call(read(), mailbox))
        try:
            self._loop.add(call.requests)
            yield call, mailbox
        finally:
            self._loop.abort(call.ids)


class _WakingMailbox(Mailbox):
    """A mailbox that a coroutine can wait on."""

    def __init__(self, waker: "_Waker", *, streams: bool) -> None:
        super().__init__(streams=streams)
        self._event_loop, self._has_news, self._waker = asyncio.get_running_loop(), asyncio.Event(), waker

    def post(self, update: Update) -> None:
        super().post(update)
        self._waker.due.setdefault(self._event_loop, set()).add(self._has_news)

    async def wait(self) -> None:
        while not self.updates:
            self._has_news.clear()
            await self._has_news.wait()


class _Waker:
    """Wakes each waiting event loop once per step, not once per token. Only the engine's thread uses it."""

    def __init__(self) -> None:
        self.due: dict[asyncio.AbstractEventLoop, set[asyncio.Event]] = {}

    def wake(self) -> None:
        due, self.due = self.due, {}
        for event_loop, events in due.items():
            with contextlib.suppress(RuntimeError):  # That event loop has closed.
                event_loop.call_soon_threadsafe(_set_all, events)


def _set_all(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
