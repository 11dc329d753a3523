"""Server-sent events, with keep-alives while a reply has nothing to say."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moe_jax.server.errors import ApiError
from moe_jax.text.schemas import JsonObject

KEEP_ALIVE_SECONDS = 10.0
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold events back.
]


class Framing(Protocol):
    """What a protocol streams besides a reply's own events."""

    last_line: str

    def keep_alive(self) -> list[JsonObject]:
        """Return the events that show that the server is still at work. With none, a comment is sent."""

    def failure(self, error: ApiError) -> list[JsonObject]:
        """Return the events that end a stream with an error."""


class CompletionFraming:
    """The framing of Chat Completions and of Completions."""

    last_line = "data: [DONE]\n\n"

    def keep_alive(self) -> list[JsonObject]:
        return []

    def failure(self, error: ApiError) -> list[JsonObject]:
        return [error.openai_body()]


class EventStream(Response):
    """Streams batches of events. The status waits for the first of them or the first keep-alive, so that a fault before
    then gets a status of its own.

    Unlike Starlette's `StreamingResponse`, it closes `batches` when it is cancelled, which ends their requests at once.
    """

    def __init__(self, batches: AsyncGenerator[list[JsonObject]], framing: Framing) -> None:
        super().__init__()
        self._batches, self._framing = batches, framing
        self._turn = asyncio.Lock()  # It is fair, so events leave in the order in which they were made.
        self._has_started, self._sent_at = False, time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeping_alive, failure = asyncio.create_task(self._keep_alive(send)), []
        try:
            async with contextlib.aclosing(self._batches) as batches:
                async for events in batches:
                    if events:
                        await self._send(send, _framed(events))
        except ApiError as error:
            if not self._has_started:
                raise
            failure = self._framing.failure(error)
        finally:
            keeping_alive.cancel()
        await self._send(send, _framed(failure) + self._framing.last_line, is_last=True)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() - self._sent_at >= KEEP_ALIVE_SECONDS:
                await self._send(send, _framed(self._framing.keep_alive()) or ": keep-alive\n\n")

    async def _send(self, send: Send, text: str, *, is_last: bool = False) -> None:
        async with self._turn:
            self._sent_at = time.monotonic()
            if not self._has_started:
                self._has_started = True
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


def _framed(events: Sequence[JsonObject]) -> str:
    """An event that has a `type` is also named by it."""
    return "".join(
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n" for event in events
    )
