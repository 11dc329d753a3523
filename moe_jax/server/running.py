"""Listening, and running the app under uvicorn until a signal or the engine's end."""

import asyncio
import resource
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from moe_jax.engine.frontend.async_llm import AsyncLLM
from moe_jax.server import guard
from moe_jax.sharding.hosts import cannot_listen

_SHUTDOWN_SECONDS = 600
_IDLE = 1.25  # The idle timeout, in `STALL_SECONDS`. It outlasts clients' keep-alive, so no request races the close.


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
