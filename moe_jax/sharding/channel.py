"""A stream of messages from the first host to the others. It uses no device, so it never waits behind a step."""

import itertools
import json
from typing import Any

import jax

_channels = itertools.count()
_KEPT = 64  # Messages kept in the store. The steps between them are collectives, so no host lags further.
_WAIT_MILLISECONDS = 5000  # Between chances for Ctrl-C.


class Channel:
    """A broadcast of JSON messages through JAX's coordinator. Every host must make its channels in the same order."""

    def __init__(self) -> None:
        from jax._src import distributed  # JAX has no public name for its key-value store.

        self._store: Any = distributed.global_state.client
        self._prefix, self._count = f"moe_jax/channel{next(_channels)}/", 0

    def send(self, message: Any) -> None:
        self._store.key_value_set(f"{self._prefix}{self._count}", json.dumps(message))
        if self._count >= _KEPT:
            self._store.key_value_delete(f"{self._prefix}{self._count - _KEPT}")
        self._count += 1

    def receive(self) -> Any:
        """The next message. There is no timeout."""
        while True:
            try:
                text = self._store.blocking_key_value_get(f"{self._prefix}{self._count}", _WAIT_MILLISECONDS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            else:
                self._count += 1
                return json.loads(text)
