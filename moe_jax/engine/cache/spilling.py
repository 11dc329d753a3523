"""KV cache offloading: carrying out the page moves that the managers queue, between the devices and the tiers."""

from collections.abc import Callable, Sequence
from pathlib import Path

from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.pages import DeviceCache
from moe_jax.engine.cache.tiers import Tiers
from moe_jax.engine.config import KVCacheConfig
from moe_jax.engine.stats import Stats
from moe_jax.errors import MoEJaxError
from moe_jax.files import cache_folder
from moe_jax.sharding import hosts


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


def move_pages(
    managers: Sequence[CacheManager], cache: DeviceCache, stats: Stats
) -> tuple[list[list[int]], Callable[[], None]]:
    """Move the queued pages. Returns each rank's pages that were lost, and a function that stores the evicted ones.

    Call that function after launching the step, so that the host waits for the copies while the device is busy.
    """
    outgoing, incoming = [manager.outgoing for manager in managers], [manager.incoming for manager in managers]
    if not any(outgoing) and not any(incoming):
        return [[] for _ in managers], lambda: None
    for manager in managers:
        manager.outgoing, manager.incoming = {}, {}
    wait = cache.read([[page for page, _ in own.values()] for own in outgoing])

    arrived: list[dict[int, bytes]] = []
    lost: list[list[int]] = []
    for rank, (manager, leaving, coming) in enumerate(zip(managers, outgoing, incoming, strict=True)):
        assert manager.tiers is not None
        evicted = dict(zip(leaving, wait()[rank], strict=True)) if leaving.keys() & coming.keys() else {}
        from_disk = sum(manager.tiers.on_disk(entry) for entry in coming.keys() - evicted.keys())
        stats.pages_from_disk += from_disk
        stats.pages_from_host += len(coming) - from_disk
        found = {
            page: evicted[entry] if entry in evicted else manager.tiers.take(entry) for entry, page in coming.items()
        }
        arrived.append({page: data for page, data in found.items() if data is not None})
        lost.append([page for page, data in found.items() if data is None])
    if any(incoming):
        cache.write(arrived)
        lost = [sorted(set().union(*by_host)) for by_host in zip(*hosts.gather(lost), strict=True)]
        stats.pages_lost += sum(map(len, lost))

    def store() -> None:
        for manager, leaving, coming, contents in zip(managers, outgoing, incoming, wait(), strict=True):
            assert manager.tiers is not None
            for (entry, (_, routes)), data in zip(leaving.items(), contents, strict=True):
                if entry not in coming:
                    manager.tiers.put(entry, data, routes)

    return lost, store
