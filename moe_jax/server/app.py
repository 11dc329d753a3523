"""The server's HTTP routes, and running them under uvicorn until a signal or the engine's end."""

import asyncio
import collections
import contextlib
import resource
import socket
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from moe_jax.engine.frontend.async_llm import AsyncLLM
from moe_jax.engine.frontend.openai import ParsedRequest, ResponseWriter
from moe_jax.engine.frontend.outputs import Delta, RequestOutput
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.errors import MoEJaxError, printable
from moe_jax.server import guard
from moe_jax.server.chats import BlockWriter
from moe_jax.server.errors import ApiError, json_response
from moe_jax.server.guard import TENANT, Access, Guard
from moe_jax.server.metrics import Metrics
from moe_jax.server.reading import RequestReader, may_be_slow
from moe_jax.server.streams import CompletionFraming, EventStream
from moe_jax.sharding.hosts import cannot_listen
from moe_jax.text.schemas import JsonObject

_SLOW_READERS = 4  # Threads for each API key, to read requests that may be slow.
_SHUTDOWN_SECONDS = 600
_IDLE = 1.25  # The idle timeout, in `STALL_SECONDS`. It outlasts clients' keep-alive, so no request races the close.


class ServerSettings(NamedTuple):
    """The server's options. `max_requests` counts running and waiting samples, and one per request being read."""

    model_name: str
    access: Access = Access()
    max_body_size: int = 2**24
    max_requests: int = 1024


def make_app(llm: AsyncLLM, settings: ServerSettings) -> ASGIApp:
    service = _Service(llm, settings)
    routes = [
        Route("/v1/chat/completions", partial(service.complete, RequestReader.chat), methods=["POST"]),
        Route("/v1/completions", partial(service.complete, RequestReader.completion), methods=["POST"]),
        Route("/v1/responses", partial(service.converse, RequestReader.response), methods=["POST"]),
        Route("/v1/messages", partial(service.converse, RequestReader.message), methods=["POST"]),
        Route("/v1/messages/count_tokens", partial(service.convert, RequestReader.count_tokens), methods=["POST"]),
        Route("/tokenize", partial(service.convert, RequestReader.tokenize), methods=["POST"]),
        Route("/detokenize", partial(service.convert, RequestReader.detokenize), methods=["POST"]),
        Route("/v1/models", service.models),
        Route("/v1/models/{name:path}", service.model),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    faults = dict.fromkeys([ApiError, MoEJaxError, HTTPException, Exception], _answer_fault)
    app = Starlette(routes=routes, exception_handlers=faults)
    app.router.redirect_slashes = False
    guarded = Guard(app, settings.access, settings.max_body_size)
    if not settings.access.origins:
        return guarded
    return CORSMiddleware(guarded, settings.access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])


async def _answer_fault(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            refusal = error
        case MoEJaxError():
            refusal = ApiError(400, str(error), param=error.field)
        case HTTPException():
            route = printable(f"{request.method} {request.url.path}"[:200])
            refusal = ApiError(error.status_code, f"{error.detail}: {route}.")
        case _:
            refusal = ApiError(500, "The server has a fault of its own. Its log has the cause.")
    return refusal.response(request.scope["path"])


class _Service:
    """The routes' handlers. They keep the number of open requests within the limit."""

    def __init__(self, llm: AsyncLLM, settings: ServerSettings) -> None:
        self._llm, self._settings, self._open = llm, settings, 0
        self._reader = RequestReader(llm.reader, settings.model_name)
        self._slow = collections.defaultdict[str | None, ThreadPoolExecutor](lambda: ThreadPoolExecutor(_SLOW_READERS))
        self._card = {"id": settings.model_name, "object": "model", "created": int(time.time()), "owned_by": "moe_jax"}
        self._card["max_model_len"] = llm.reader.max_seq_len
        self._metrics = Metrics(llm.stats, settings.model_name)
        llm.watch_first_tokens(self._metrics.first_token.observe)

    async def complete(self, read: Callable[[RequestReader, bytes], ParsedRequest], request: Request) -> Response:
        parsed = await self._read(read, request)
        writer = parsed.writer(self._llm.tokenizer, self._settings.model_name)
        if parsed.stream:
            return EventStream(self._chunks(parsed, writer), CompletionFraming())
        outputs = await self._generate(parsed)
        return await asyncio.to_thread(lambda: json_response(writer.whole(outputs)))

    async def converse(
        self, read: Callable[[RequestReader, bytes], tuple[BlockWriter, bool]], request: Request
    ) -> Response:
        writer, stream = await self._read(read, request)
        batches = self._stream([writer.prompt], writer.write)
        if stream:
            return EventStream(batches, writer)
        async with contextlib.aclosing(batches):
            async for _ in batches:
                pass
        return json_response(writer.whole())

    async def convert(self, read: Callable[[RequestReader, bytes], JsonObject], request: Request) -> Response:
        return json_response(await self._read(read, request))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._reader.check_model(request.path_params["name"])
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        if not self._llm.is_running:
            raise ApiError(503, "The engine has stopped.")
        return Response()

    async def metrics(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def _read[T](self, read: Callable[[RequestReader, bytes], T], request: Request) -> T:
        """Parse a request on a thread. Slow ones use their API key's own pool, so they cannot stall other keys."""
        body, tenant = await request.body(), request.scope[TENANT]
        threads = self._slow[tenant] if may_be_slow(body) else None
        with self._room_for(1):
            reader = self._reader._replace(tenant=tenant)
            return await asyncio.get_running_loop().run_in_executor(threads, read, reader, body)

    async def _generate(self, parsed: ParsedRequest) -> list[RequestOutput]:
        with self._room_for(parsed.samples), _as_api_error():
            outputs = await self._llm.generate(parsed.prompts)
        for output in outputs:
            self._metrics.finished(output, parsed.prompts[0].params)
        return outputs

    async def _chunks(self, parsed: ParsedRequest, writer: ResponseWriter) -> AsyncGenerator[list[JsonObject]]:
        outputs: list[RequestOutput] = []

        def write(delta: Delta) -> list[JsonObject]:
            outputs.extend([delta.output] if delta.output else [])
            return list(writer.chunks(delta))

        if not parsed.is_chat and (parsed.only_echoes or parsed.prompts[0].params.prompt_logprobs is not None):
            # A prompt's scores come with its finished output, so each choice is one chunk.
            outputs += await self._generate(parsed)
            for choice in (await asyncio.to_thread(writer.whole, outputs))["choices"]:
                yield [writer.chunk([choice])]
        else:
            async with contextlib.aclosing(self._stream(parsed.prompts, write)) as batches:
                async for chunks in batches:
                    yield chunks
        if parsed.include_usage:
            yield [writer.usage_chunk(outputs)]

    async def _stream(
        self, prompts: list[Prompt], write: Callable[[Delta], list[JsonObject]]
    ) -> AsyncGenerator[list[JsonObject]]:
        """Yield what a protocol writes for each new token."""
        last_seen: dict[tuple[int, int], float] = {}
        with self._room_for(sum(prompt.params.n for prompt in prompts)), _as_api_error():
            async with contextlib.aclosing(self._llm.stream(prompts)) as deltas:
                async for delta in deltas:
                    now, sample = time.monotonic(), (delta.index, delta.sample)
                    if sample in last_seen:
                        self._metrics.between_tokens.observe(now - last_seen[sample])
                    last_seen[sample] = now
                    if delta.output:
                        self._metrics.finished(delta.output, prompts[0].params)
                    yield write(delta)

    @contextlib.contextmanager
    def _room_for(self, samples: int) -> Iterator[None]:
        limit = self._settings.max_requests
        if samples > limit:
            raise ApiError(
                400, f"This asks for {samples:,} samples, and the server takes {limit:,} at once.", param="n"
            )
        if self._open + samples > limit:
            message = f"The server has {self._open:,} samples to make, and its limit is {limit:,}. Try again soon."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._open += samples
        try:
            yield
        finally:
            self._open -= samples


@contextlib.contextmanager
def _as_api_error() -> Iterator[None]:
    """Report an engine error as 400 if it names a request's field, and otherwise as 500."""
    try:
        yield
    except MoEJaxError as error:
        raise ApiError(400 if error.field else 500, str(error), param=error.field) from None


def reserve(host: str, port: int) -> socket.socket:
    """Bind a socket without listening yet, so that a port in use is reported before the weights are read."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        raise cannot_listen(host, port, error, "--port", "--host") from None
    return listener


class _Connection(H11Protocol):
    """An HTTP connection that is aborted if its client stalls in sending headers or reading. uvicorn would wait.

    uvicorn has no public way to tell whether a request is being answered, so this reads its protocol's `cycle`.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(None, time.monotonic())

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self, before: object, since: float) -> None:
        unsent, now = self.transport.get_write_buffer_size(), time.monotonic()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        if (state := (self.cycle, unsent)) != before or (is_answering and not unsent):
            since = now
        if now - since > guard.STALL_SECONDS * (1 if unsent else _IDLE):
            self.transport.abort()
        self._timer = asyncio.get_running_loop().call_later(guard.STALL_SECONDS / 20, self._watch, state, since)


class Server(uvicorn.Server):
    """A uvicorn server that ends with the engine. On SIGTERM or Ctrl-C it first finishes the running requests."""

    def __init__(self, app: ASGIApp, llm: AsyncLLM) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            http=_Connection,
            ws="none",
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=round(guard.STALL_SECONDS * _IDLE),
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            callback_notify=self._end_with_engine,
            timeout_notify=0,  # uvicorn then calls it once a second.
        )
        super().__init__(config)
        self._llm = llm
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each connection is a file, and the usual limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def _end_with_engine(self) -> None:
        if not self._llm.is_running:
            self.should_exit = True
