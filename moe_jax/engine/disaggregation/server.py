"""The server that a `RemoteInstance` calls: it takes orders over HTTP, and offers their arrays for transfer."""

import contextlib
import http.server
import json
import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from moe_jax.engine.disaggregation.handoff import Order
from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.engine.disaggregation.remote import MAX_BODY, deadline_in, transfer_server
from moe_jax.errors import MoEJaxError
from moe_jax.sharding import hosts
from moe_jax.sharding.joining import cannot_listen, split_address

logger = logging.getLogger(__name__)

_PULL_SECONDS = 600  # Arrays that nobody has pulled by then are freed.


def serve(
    start: Callable[[], PrefillInstance],
    description: Mapping[str, Any],
    host: str,
    port: int,
    ready: Callable[[int], None],
) -> None:
    """Answer orders until interrupted. The first host listens, and passes each batch on to the others.

    The port is opened before `start` runs, so a port in use fails at once, and decode instances know to wait.
    """
    with hosts.refusing_together():
        listener = _Listener(host, port, description) if jax.process_index() == 0 else None
    if listener is None:
        _follow(start())
        return
    with listener:
        with listener.in_background():
            instance = start()
        listener.instance = instance
        ready(listener.server_port)
        while True:
            listener.handle_request()
            hosts.gather(None)  # The other hosts wait in a collective, which must not time out.


def _follow(instance: PrefillInstance) -> None:
    while True:
        if orders := hosts.gather(None)[0]:
            try:
                instance([Order(*order) for order in orders])
            except MoEJaxError as error:  # The first host meets it too, and reports it.
                logger.debug("Refused: %s", error)


class _Listener(http.server.HTTPServer):
    timeout = 1

    def __init__(self, host: str, port: int, description: Mapping[str, Any]) -> None:
        self._host, self._description = host, description
        self.instance: PrefillInstance | None = None
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise cannot_listen(host, port, error, "--port") from None

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()

    def answer(self, request: Any) -> dict[str, Any]:
        if difference := hosts.first_difference(self._description, request["model"]):
            raise MoEJaxError("its {} is {}, and the decode instance's is {}.".format(*difference))
        if not (orders := [Order(*order) for order in request["orders"]]):
            return {"starting": self.instance is None}
        if self.instance is None:
            raise MoEJaxError("it is still loading or compiling.")
        hosts.gather(orders)
        handoffs, uuid, server = self.instance(orders), secrets.randbits(62), transfer_server(self._host)
        arrays = jax.device_put(
            [one and (one.chunks, one.routes, one.states) for one in handoffs], jax.local_devices()[0]
        )
        if any(handoffs):
            server.await_pull(uuid, arrays, deadline_in(_PULL_SECONDS))
        return {
            "uuid": uuid,
            "port": split_address(server.address())[1],
            "windows_from": [one and one.windows_from for one in handoffs],
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Listener
    timeout = 10  # A silent client must not hold up the others.

    def do_POST(self) -> None:
        try:
            if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MAX_BODY:
                raise MoEJaxError(f"a request must have from 1 to {MAX_BODY} bytes, not {size}.")
            status, reply = 200, self.server.answer(json.loads(self.rfile.read(size)))
        except MoEJaxError as error:
            status, reply = 400, {"error": str(error)}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            status, reply = 400, {"error": f"the request is malformed ({error!r})."}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug(format, *args)
