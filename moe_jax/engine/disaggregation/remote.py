"""Prefill instances in other processes. Orders go as JSON over HTTP, and arrays by `jax.experimental.transfer`.

Nothing that is received is unpickled. Neither link is authenticated.
"""

import datetime
import functools
import http.client
import json
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from moe_jax.engine.disaggregation.handoff import CHUNK, Chunk, Handoff, KVTransfer, Order, States
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding.joining import split_address

MAX_BODY = 2**26


@functools.cache
def transfer_server(host: str) -> Any:
    from jax.experimental import transfer

    return transfer.start_transfer_server(jax.local_devices()[0].client, f"{host}:0", [f"{host}:0"])


def deadline_in(seconds: float) -> datetime.datetime:
    return datetime.datetime.now() + datetime.timedelta(seconds=seconds)


class RemoteInstance:
    """A client for a `PrefillInstance` in another process. Every call checks that the peer has the same model."""

    def __init__(self, address: str, description: Mapping[str, Any], timeout: float) -> None:
        self._address, self._description, self._timeout = address, description, timeout
        self._host, self._port = split_address(address)
        self._links: dict[str, Any] = {}

    def expect(self, model: Model, transfer: KVTransfer) -> None:
        """Set the shapes and the device of the arrays to receive. Call this before the first order."""
        self._chunk_shapes, self._state_shapes = transfer.shapes, transfer.state_shapes
        self._device = model.runtime.partition.device
        self._routes_shape = len(model.moe_layer_ids), model.config.moe.top_k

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

    def __call__(self, orders: list[Order]) -> list[Handoff | None]:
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

    def _shapes(self, order: Order) -> tuple[list[Chunk], Any, States]:
        """Return the shapes of an order's chunks, routes and states."""
        routes = jax.ShapeDtypeStruct((len(order.tokens), *self._routes_shape), np.int32)
        has_routes = order.routed_experts and routes.size
        return [self._chunk_shapes] * -(-len(order.tokens) // CHUNK), routes if has_routes else None, self._state_shapes

    def _post(self, orders: list[Order]) -> tuple[dict[str, Any], str]:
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
