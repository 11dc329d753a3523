"""The table of tuned choices: a small file for each, so that writers never meet, and one bad file loses one entry."""

import functools
import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any

import jax

from moe_jax.errors import MoEJaxError
from moe_jax.files import cache_folder, read_json, write_atomically
from moe_jax.kernels.trust import source_digest
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

type TunedEntry = Mapping[str, Any]


def _name(key: TunedEntry) -> str:
    """A choice holds only for the kernels and the compiler that were timed."""
    return hashlib.sha256(json.dumps([key, jax.__version__, source_digest()], sort_keys=True).encode()).hexdigest()[:24]


def _checksum(name: str, choice: Any) -> str:
    return hashlib.sha256(json.dumps([name, choice]).encode()).hexdigest()[:12]


def _read_all() -> dict[str, TunedEntry]:
    table = {}
    for path in sorted((cache_folder() / "tuned").glob("*.json")):
        try:
            if (entry := read_json(path)).get("checksum") != _checksum(path.stem, entry.get("choice")):
                raise MoEJaxError(f"{path} is damaged.")
            table[path.stem] = entry["choice"]
        except MoEJaxError as error:
            logger.warning("A tuned choice is ignored until it is tuned again: %s", error)
    return table


@functools.cache
def _table(spans_hosts: bool) -> dict[str, TunedEntry]:
    """Hosts that run one program all use the first one's table, whatever their own disks hold."""
    return hosts.in_a_new_thread(lambda: hosts.gather(_read_all())[0]) if spans_hosts else _read_all()


def forget() -> None:
    """Read the files again when they are next needed."""
    _table.cache_clear()


def find(key: TunedEntry, spans_hosts: bool) -> TunedEntry | None:
    table = _table(spans_hosts)
    return table.get(_name(key)) if table else None


def store(key: TunedEntry, choice: TunedEntry, spans_hosts: bool) -> None:
    _table(spans_hosts)[name := _name(key)] = choice
    entry = {"key": key, "choice": choice, "checksum": _checksum(name, choice)}
    try:
        write_atomically(cache_folder() / "tuned" / f"{name}.json", json.dumps(entry, indent=1).encode())
    except MoEJaxError as error:
        logger.warning("A tuned choice will last only for this process: %s", error)
