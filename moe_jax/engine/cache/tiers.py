"""Where evicted pages go: host memory, then disk, then nowhere. A page is bytes, whatever kind of layer made it."""

import collections
import logging
import os
import tempfile
import weakref
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_jax.engine.config import KVCacheConfig
from moe_jax.errors import MoEJaxError
from moe_jax.files import cache_folder, make_folder

logger = logging.getLogger(__name__)

# The experts that each token of a sequence took, `[moe_layers, k]` each. None unless its request asked for them.
type TokenRoutes = list[np.ndarray] | None


class _OnDisk(NamedTuple):
    """Where a page is in the disk tier's file."""

    offset: int  # In the file, in pages.
    size: int
    checksum: int | None  # None if the write failed.


class Tiers:
    """One rank's offloaded pages, in host memory and on disk. The oldest are evicted first.

    Every host keeps the same index, but only its own devices' bytes. So a page whose write failed stays in the index,
    and `take` reports the loss. The disk tier is one unnamed file, so a killed process leaves nothing behind.
    """

    def __init__(self, page_bytes: int, host_bytes: int, disk_bytes: int = 0, folder: Path | None = None) -> None:
        self._page_bytes = page_bytes
        self._host_pages, self._disk_pages = host_bytes // page_bytes, disk_bytes // page_bytes
        self._host = collections.OrderedDict[bytes, bytes]()
        self._disk = collections.OrderedDict[bytes, _OnDisk]()
        self._vacant: list[int] = []
        self.routes: dict[bytes, TokenRoutes] = {}  # For every page that is held.
        self._warned = False
        if self._disk_pages:
            assert folder is not None
            make_folder(folder)
            try:
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            except OSError as error:
                raise MoEJaxError(f"Cannot write in kv_cache.disk_cache_path {folder}: {error.strerror}.") from None
            weakref.finalize(self, self._file.close)

    def on_disk(self, key: bytes) -> bool:
        return key in self._disk

    def put(self, key: bytes, data: bytes, routes: TokenRoutes) -> None:
        self.drop(key)
        self._host[key], self.routes[key] = data, routes
        if len(self._host) > self._host_pages:
            self._demote(*self._host.popitem(last=False))

    def take(self, key: bytes) -> bytes | None:
        """Remove a page and return it, or None if it cannot be read back intact."""
        data = self._read(self._disk[key]) if key in self._disk else self._host[key]
        self.drop(key)
        return data

    def drop(self, key: bytes) -> None:
        self.routes.pop(key, None)
        self._host.pop(key, None)
        if key in self._disk:
            self._vacant.append(self._disk.pop(key).offset)

    def _demote(self, key: bytes, data: bytes) -> None:
        if not self._disk_pages:
            self.drop(key)
            return
        if len(self._disk) == self._disk_pages:
            self.drop(next(iter(self._disk)))
        offset = self._vacant.pop() if self._vacant else len(self._disk)
        try:
            if os.pwrite(self._file.fileno(), data, offset * self._page_bytes) < len(data):
                raise OSError("a write was cut short")
            self._disk[key] = _OnDisk(offset, len(data), zlib.crc32(data))
        except OSError as error:
            self._disk[key] = _OnDisk(offset, len(data), None)
            self._warn(error)

    def _read(self, page: _OnDisk) -> bytes | None:
        try:
            data = os.pread(self._file.fileno(), page.size, page.offset * self._page_bytes)
        except OSError as error:
            self._warn(error)
            return None
        if zlib.crc32(data) == page.checksum:
            return data
        self._warn("a page is damaged")
        return None

    def _warn(self, cause: object) -> None:
        if not self._warned:
            logger.warning("The KV cache's disk tier is losing pages (%s). They will be recomputed.", cause)
        self._warned = True


def check_tiers(config: KVCacheConfig, page_bytes: int) -> None:
    """Refuse a tier too small for one page. Its size was probably meant in gigabytes, as other engines take it."""
    for name in ("host_cache_size", "disk_cache_size"):
        if 0 < (size := getattr(config, name)) < page_bytes and name in config.model_fields_set:
            raise MoEJaxError(
                f"kv_cache.{name} = {size} bytes holds no page of {page_bytes:,} bytes. "
                "Give a size such as '64GiB', or 0."
            )


def make_tiers(config: KVCacheConfig, page_bytes: int) -> Tiers | None:
    if config.manager == "v1" or max(config.host_cache_size, config.disk_cache_size) < page_bytes:
        return None
    folder = Path(config.disk_cache_path) if config.disk_cache_path else cache_folder()
    return Tiers(page_bytes, config.host_cache_size, config.disk_cache_size, folder)
