"""One of two hosts of a user's own program: `python -m tests.host_folders PORT PROCESS FOLDER`.

It prints, for each arrangement of JAX's compilation cache, whether a new program then goes through the cache.
It fails unless checkpoints are refused in folders that are not one.
"""

import json
import sys
from pathlib import Path

import jax
import pytest
from flax import nnx

import moe_jax
from moe_jax.sharding import hosts


def uses_cache():
    events = []

    def listen(event, **details):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    jax.jit(lambda x: x + 1)(1)
    jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/compile_requests_use_cache" in events


def set_cache(folder):
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", folder and str(folder))


def main(port, process, folder):
    hosts.join(f"127.0.0.1:{port}", 2, process, "127.0.0.1", slurm=False)
    set_cache(folder / "shared")
    assert uses_cache()
    moe_jax.MoE(moe_jax.MoEConfig(4, 8, 8, 2), layout="dep2", rngs=nnx.Rngs(0))
    kept = {"on CPUs": uses_cache()}
    if process:
        (folder / "link").symlink_to(folder / "shared")
    arrangements = {
        "shared": [folder / "shared", folder / "link"],
        "each its own": [folder / "first", folder / "second"],
        "only the first has one": [folder / "first", None],
    }
    for name, folders in arrangements.items():
        set_cache(folders[process])
        hosts._choose_compilation_cache.__wrapped__("gpu")
        kept[name] = uses_cache()
    with (
        moe_jax.train.Checkpoints(folder / f"run{process}") as checkpoints,
        pytest.raises(moe_jax.MoEJaxError, match="run0 on process 0 and .*run1 on process 1 are not one folder"),
    ):
        checkpoints.start_writing()
    print(json.dumps(kept), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
