"""Middleware in front of every route: access control, limits on the body's size, and client disconnects."""

import asyncio
import contextlib
import ipaddress
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moe_jax.errors import printable
from moe_jax.server.errors import ApiError
from moe_jax.server.reading import SMALL_BODY

STALL_SECONDS = 60  # For a body to arrive, and for a client to take any more of an answer.
TENANT = "moe_jax.tenant"  # The key, in a request's ASGI scope, of its API key, or of None if the server has none.
_LARGEST_BODIES = 32  # The bodies that are arriving or being answered may total this many times `max_body_size`.


class Access(NamedTuple):
    """Who may use the server. Without keys it guards against cross-origin requests and DNS rebinding.

    Attributes:
        keys: API keys. With none, a request must have no `Origin`, and its `Host` must be localhost or an IP address.
        origins: Origins that are allowed despite that, or `*`.
        hosts: Host names that are allowed despite that, or `*`.
    """

    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()

    def check(self, headers: Headers) -> str | None:
        """Return the request's API key, or None if the server has none. Raises `ApiError` if it is refused."""
        if self.keys:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            given_bytes = [one.strip().encode("latin-1") for one in given]
            right = [key for one in given_bytes for key in self.keys if secrets.compare_digest(one, key.encode())]
            if not right:
                message = "Give this server's key, as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
                raise ApiError(401, message, code="invalid_api_key")
            return right[0]
        if (origin := headers.get("origin")) is not None and {origin, "*"}.isdisjoint(self.origins):
            raise _forbidden(f"the web page {origin}", "--allowed-origins")
        if not self._is_ours(host := headers.get("host", "localhost")):
            raise _forbidden(f"a request for {host}", "--allowed-hosts")
        return None

    def _is_ours(self, host: str) -> bool:
        name = (host[1:].partition("]") if host.startswith("[") else host.partition(":"))[0].lower().removesuffix(".")
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name == "localhost" or not {name, "*"}.isdisjoint(self.hosts)


def _forbidden(subject: str, flag: str) -> ApiError:
    return ApiError(403, f"This server has no key, so it does not answer {printable(subject[:200])}. See {flag}.")


class Guard:
    """ASGI middleware. When the client leaves, its route is cancelled, and so are that route's requests."""

    def __init__(self, app: ASGIApp, access: Access, max_body_size: int) -> None:
        self._app, self._access, self._max_body_size = app, access, max_body_size
        self._free_bytes = max_body_size * _LARGEST_BODIES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers, body = Headers(scope=scope), bytearray()
        try:
            scope[TENANT] = None if scope["path"] == "/health" else self._access.check(headers)
            if await self._read_body(body, receive, headers.get("content-length", "")):
                await self._run(scope, bytes(body), receive, send)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
        finally:
            self._free_bytes += len(body)

    async def _read_body(self, body: bytearray, receive: Receive, declared: str) -> bool:
        """Read the request's body into `body`. Returns False if the client disconnected."""
        too_large = ApiError(413, f"The request's body is above the limit of {self._max_body_size:,} bytes.")
        if declared.isdecimal() and int(declared) > self._max_body_size:
            raise too_large
        try:
            async with asyncio.timeout(STALL_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self._free_bytes -= len(message.get("body", b""))
                    if len(body) > self._max_body_size:
                        raise too_large
                    if self._free_bytes < 0 and len(body) > SMALL_BODY:
                        raise ApiError(429, "The server holds too many large requests. Try again soon.")
                    if not message.get("more_body"):
                        return True
        except TimeoutError:
            raise ApiError(408, f"The request's body did not arrive in {STALL_SECONDS} s.") from None
        return False

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        messages = asyncio.Queue[Message]()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, send))
        leaves = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, leaves], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaves.cancel()
            route.cancel()
            await asyncio.wait([route])
        if not route.cancelled():
            route.result()
