"""Prefill instances in other processes. Orders go as JSON over HTTP, and arrays by `jax.experimental.transfer`.

Nothing that is received is unpickled. Neither link is authenticated.
"""

import contextlib
import datetime
import functools
import http.client
import http.server
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.disaggregation.handoff import CHUNK, Chunk, Handoff, PrefillOrder, States, chunk_shapes
from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.engine.setup import Setup
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

MAX_BODY = 2**26
_PULL_SECONDS = 600  # Arrays that nobody has pulled by then are freed.


@functools.cache
def transfer_server(host: str) -> Any:
    from jax.experimental import transfer

    return transfer.start_transfer_server(jax.local_devices()[0].client, f"{host}:0", [f"{host}:0"])


def deadline_in(seconds: float) -> datetime.datetime:
    return datetime.datetime.now() + datetime.timedelta(seconds=seconds)


class RemoteInstance:
    """A client for a `PrefillInstance` in another process. Every call checks that the peer has the same model."""

    def __init__(self, address: str, decode: Setup, timeout: float) -> None:
        self._address, self._description, self._timeout = address, decode.description(), timeout
        self._host, self._port = hosts.split_address(address)
        self._links: dict[str, Any] = {}
        model, plan = decode.source.config, plan_cache(decode.source.config, decode.config)
        self._chunk_shapes = chunk_shapes(decode.runtime, plan)
        self._state_shapes: States = [state.arrays for _, state in plan.sequence_states]
        self._routes_shape = len(model.moe_layer_ids), model.moe.top_k
        self._device = decode.runtime.partition.device

    def take_weights(self, model: Model) -> None:
        raise MoEJaxError(f"The one at {self._address} is another process.")

    def close(self) -> None:
        self._links = {}

    def greet(self) -> None:
        """Wait for the remote instance to answer. Raises if it has a different model, or on a timeout."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self._post([])
                return
            except (OSError, http.client.HTTPException, ValueError) as error:
                if time.monotonic() > deadline:
                    raise MoEJaxError(
                        f"No prefill instance answered at {self._address} in {self._timeout:g} s: {error}."
                    ) from None
                time.sleep(0.5)

    def is_starting(self) -> bool:
        """Whether the remote instance is still loading or compiling. False on an error, which an order will meet."""
        try:
            return bool(self._post([])[0].get("starting"))
        except (OSError, http.client.HTTPException, ValueError, MoEJaxError):
            return False

    def __call__(self, orders: list[PrefillOrder]) -> list[Handoff | None]:
        reply, own_host = self._post(orders)
        starts, sharding = reply["windows_from"], jax.sharding.make_single_device_sharding(self._device)
        if all(start is None for start in starts):
            return [None] * len(orders)
        wanted = [None if start is None else self._shapes(order) for order, start in zip(orders, starts, strict=True)]
        source = f"{self._host}:{int(reply['port'])}"  # Only ever the host that the user named.
        link = self._links.pop(source, None) or transfer_server(own_host).connect(source)
        shapes = jax.tree.map(lambda like: like.update(sharding=sharding), wanted)
        arrays = jax.block_until_ready(link.pull(int(reply["uuid"]), shapes, deadline_in(self._timeout)))
        self._links = {source: link}  # Cache the connection only after a pull has succeeded.
        return [
            own and Handoff(len(order.tokens), int(start), own[0], jax.device_get(own[1]), own[2])
            for order, start, own in zip(orders, starts, arrays, strict=True)
        ]

    def _shapes(self, order: PrefillOrder) -> tuple[list[Chunk], Any, States]:
        """Return the shapes of an order's chunks, routes and states."""
        routes = jax.ShapeDtypeStruct((len(order.tokens), *self._routes_shape), np.int32)
        has_routes = order.routed_experts and routes.size
        return [self._chunk_shapes] * -(-len(order.tokens) // CHUNK), routes if has_routes else None, self._state_shapes

    def _post(self, orders: list[PrefillOrder]) -> tuple[dict[str, Any], str]:
        """Send the orders. Returns the reply, and this host's address as the peer reaches it."""
        connection = http.client.HTTPConnection(self._host, self._port, timeout=self._timeout)
        try:
            connection.request("POST", "/prefill", json.dumps({"model": self._description, "orders": orders}))
            own_host = connection.sock.getsockname()[0]
            reply = json.loads(connection.getresponse().read(MAX_BODY))
        finally:
            connection.close()
        if "error" in reply:
            raise MoEJaxError(f"The prefill instance at {self._address} refused: {reply['error']}")
        return reply, own_host


def reach_remote(setup: Setup) -> list[RemoteInstance]:
    """Find the prefill instances in other processes. Raises if one does not answer, or has another model."""
    if (split := setup.config.disaggregation) is None:
        return []
    instances = [RemoteInstance(address, setup, split.timeout_seconds) for address in split.addresses]
    for instance in instances:
        hosts.on_first(instance.greet)
    return instances


def wait_for(remote: list[RemoteInstance]) -> None:
    """Wait for the instances to start. Loading can outlast `timeout_seconds`, so wait as long as they answer."""
    for number, instance in enumerate(remote):
        if hosts.on_first(instance.is_starting):
            logger.info("Waiting for prefill instance %d to load and compile.", number)
            while hosts.on_first(instance.is_starting):
                time.sleep(0.5)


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
                instance([PrefillOrder(*order) for order in orders])
            except MoEJaxError as error:  # The first host meets it too, and reports it.
                logger.debug("Refused: %s", error)


class _Listener(http.server.HTTPServer):
    """A prefill instance's HTTP server. Until it has an `instance`, it answers that it is starting."""

    timeout = 1

    def __init__(self, host: str, port: int, description: Mapping[str, Any]) -> None:
        self._host, self._description = host, description
        self.instance: PrefillInstance | None = None
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise hosts.cannot_listen(host, port, error, "--port") from None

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
        if not (orders := [PrefillOrder(*order) for order in request["orders"]]):
            return {"starting": self.instance is None}
        if self.instance is None:
            raise MoEJaxError("it is still loading or compiling.")
        hosts.gather(orders)
        handoffs, uuid, server = self.instance(orders), secrets.randbits(62), transfer_server(self._host)
        parts = [one and (one.chunks, one.routes, one.states) for one in handoffs]
        if any(handoffs):
            server.await_pull(uuid, jax.device_put(parts, jax.local_devices()[0]), deadline_in(_PULL_SECONDS))
        starts = [one and one.windows_from for one in handoffs]
        return {"uuid": uuid, "port": hosts.split_address(server.address())[1], "windows_from": starts}


class _Handler(http.server.BaseHTTPRequestHandler):
    """Reads one request, and writes the listener's answer or the fault."""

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

    def log_message(self, format: str, *args: object) -> None:
        logger.debug(format, *args)
