"""Making the hosts of one program compile alike, so that none waits for ever for another.

On GPUs, each host autotunes a share of a program and waits for the others' shares. One that finds the program in JAX's
compilation cache never sends its own. Only the first host writes that cache, so it is safe only in a shared folder.

On CPUs, collectives hang unless the hosts' programs are alike to the byte. One that comes from the cache is not, and
nor is one that records other source lines, as a prefill instance's first host would.
"""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from moe_jax.errors import MoEJaxError
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)


def compile_alike(mesh: Mesh | None = None) -> None:
    """Make the hosts compile alike. Every host must call this first. It does nothing if `mesh` leaves a host out."""
    if jax.process_count() == 1:
        return
    if mesh is None or len({device.process_index for device in mesh.devices.flat}) == jax.process_count():
        _settle(jax.default_backend())


@functools.cache
def _settle(platform: str) -> None:
    folder = jax.config.jax_compilation_cache_dir if jax.config.jax_enable_compilation_cache else None
    _use_cache(False)  # Asking the other hosts takes a program too.
    if platform == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)
        return
    with ThreadPoolExecutor(1) as worker:  # The caller may be tracing, and a new thread is not.
        _use_cache(worker.submit(_is_shared, folder).result())


def _is_shared(folder: str | None) -> bool:
    folders = hosts.gather(folder)
    if not any(folders):
        return False
    try:
        if all(name and "://" not in name for name in folders):
            hosts.require_one_folder(Path(str(folder)))
        else:  # A bucket is the same wherever its URL is.
            hosts.require_same({"their compilation cache": folder})
    except MoEJaxError as error:
        if jax.process_index() == 0:
            logger.warning(
                "Compiled programs are not kept, since every host would have to find them. %s The commands keep them "
                "in JAX_COMPILATION_CACHE_DIR, or else in MOE_JAX_CACHE.",
                error,
            )
        return False
    return True


def _use_cache(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX otherwise reads that option only at its first compilation.
