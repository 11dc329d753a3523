"""Prefill instances in other processes. Orders go as JSON over HTTP, and arrays by `jax.experimental.transfer`.

Nothing that is received is unpickled. Neither link is authenticated.
"""

import datetime
import functools
import http.client
import http.server
import json
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from moe_jax.engine.disaggregation.handoff import CHUNK, Handoff, Order, chunk_shapes
from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts
from moe_jax.sharding.joining import split_address

logger = logging.getLogger(__name__)

_MAX_BODY = 2**26
_PULL_SECONDS = 600  # Arrays that nobody has pulled by then are freed.


@functools.cache
def _transfer_server(host: str) -> Any:
    from jax.experimental import transfer

    return transfer.start_transfer_server(jax.local_devices()[0].client, f"{host}:0", [f"{host}:0"])


def _deadline(seconds: float) -> datetime.datetime:
    return datetime.datetime.now() + datetime.timedelta(seconds=seconds)


class RemoteInstance:
    """Called as a `PrefillInstance` is. Every call describes the model, so a restarted peer is checked too."""

    def __init__(self, address: str, description: Mapping[str, Any], timeout: float) -> None:
        self._address, self._description, self._timeout = address, description, timeout
        self._host, self._port = split_address(address)
        self._links: dict[str, Any] = {}
        self.model: Model | None = None

    def greet(self) -> None:
        """Wait for it to start, and refuse one with another model."""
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

    def __call__(self, orders: list[Order]) -> list[Handoff]:
        assert self.model is not None
        reply, own_host = self._post(orders)
        config, sharding = (
            self.model.config,
            jax.sharding.make_single_device_sharding(self.model.runtime.partition.device),
        )
        wanted = [
            (
                [chunk_shapes(self.model)] * -(-len(order.tokens) // CHUNK),
                jax.ShapeDtypeStruct((len(order.tokens), len(config.moe_layer_ids), config.moe.top_k), np.int32)
                if order.routed_experts and config.moe_layer_ids
                else None,
            )
            for order in orders
        ]
        source = f"{self._host}:{int(reply['port'])}"  # Only ever the host that the user named.
        link = self._links.pop(source, None) or _transfer_server(own_host).connect(source)
        shapes = jax.tree.map(lambda like: like.update(sharding=sharding), wanted)
        arrays = jax.block_until_ready(link.pull(int(reply["uuid"]), shapes, _deadline(self._timeout)))
        self._links = {source: link}  # It is kept only while it works.
        return [
            Handoff(len(order.tokens), int(start), chunks, None if routes is None else np.asarray(routes))
            for order, start, (chunks, routes) in zip(orders, reply["windows_from"], arrays, strict=True)
        ]

    def _post(self, orders: list[Order]) -> tuple[dict[str, Any], str]:
        """The reply, and this host's address as the peer reaches it."""
        connection = http.client.HTTPConnection(self._host, self._port, timeout=self._timeout)
        try:
            connection.request("POST", "/prefill", json.dumps({"model": self._description, "orders": orders}))
            own_host = connection.sock.getsockname()[0]
            reply = json.loads(connection.getresponse().read(_MAX_BODY))
        finally:
            connection.close()
        if "error" in reply:
            raise MoEJaxError(f"The prefill instance at {self._address} refused: {reply['error']}")
        return reply, own_host


def serve(
    instance: PrefillInstance, description: Mapping[str, Any], host: str, port: int, ready: Callable[[int], None]
) -> None:
    """Answer orders until interrupted. The first host listens, and passes each batch on to the others."""
    while jax.process_index():
        if orders := hosts.gather(None)[0]:
            try:
                instance([Order(*order) for order in orders])
            except MoEJaxError as error:  # The first host meets it too, and reports it.
                logger.debug("Refused: %s", error)

    def answer(request: Any) -> dict[str, Any]:
        if difference := hosts.first_difference(description, request["model"]):
            raise MoEJaxError("its {} is {}, and the decode instance's is {}.".format(*difference))
        if not (orders := [Order(*order) for order in request["orders"]]):
            return {}
        hosts.gather(orders)
        handoffs, uuid, server = instance(orders), secrets.randbits(62), _transfer_server(host)
        arrays = jax.device_put([(handoff.chunks, handoff.routes) for handoff in handoffs], jax.local_devices()[0])
        server.await_pull(uuid, arrays, _deadline(_PULL_SECONDS))
        return {
            "uuid": uuid,
            "port": split_address(server.address())[1],
            "windows_from": [h.windows_from for h in handoffs],
        }

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10  # A silent client must not hold up the others.

        def do_POST(self) -> None:
            try:
                if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= _MAX_BODY:
                    raise MoEJaxError(f"a request must have from 1 to {_MAX_BODY} bytes, not {size}.")
                status, reply = 200, answer(json.loads(self.rfile.read(size)))
            except MoEJaxError as error:
                status, reply = 400, {"error": str(error)}
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                status, reply = 400, {"error": f"the request is malformed ({error!r})."}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, format: str, *args: Any) -> None:
            logger.debug(format, *args)

    try:
        listener = http.server.HTTPServer((host, port), Handler)
    except (OSError, OverflowError) as error:
        raise MoEJaxError(f"Cannot listen on {host}:{port}: {error}.") from None
    with listener:
        listener.timeout = 1
        ready(listener.server_port)
        while True:
            listener.handle_request()
            hosts.gather(None)  # The other hosts wait in a collective, which must not time out.
