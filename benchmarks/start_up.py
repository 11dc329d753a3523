"""The programs that a server compiles before it is ready, and their CPU time, for H100s that need not be there.

    python benchmarks/start_up.py [--model kimi-k2.5] [--config sharding/kimi-k2.5-dep16.yaml] [--num-layers 2]

Needs JAX's CUDA plugin. They are compiled in turn. Times include tracing and the assembler, but no autotuning, which
takes a real GPU. The small programs that fill the cache and the tables, and that fetch results, are left out.
"""

import argparse
import contextlib
import dataclasses
import gc
import resource
from collections.abc import Iterator
from pathlib import Path

import jax
from ruamel.yaml import YAML

from moe_jax.checkpoint.skeleton import place
from moe_jax.engine.runner.programs import Key, Programs
from moe_jax.engine.runner.step import buckets_of
from moe_jax.engine.stats import Clock
from moe_jax.sizing.compiled import skeleton_of
from moe_jax.sizing.gpus import GPUS, on_absent_gpus
from moe_jax.sizing.report import plan_deployment

KIMIS_RECIPE = Path(__file__).parents[1] / "sharding/kimi-k2.5-dep16.yaml"


@contextlib.contextmanager
def servers_programs(name: str, options: dict, **changes: object) -> Iterator[tuple[Programs, list[Key]]]:
    """A server's programs, which can be lowered in the block, for a model with `changes` to its config."""
    deployment = plan_deployment(name, options)
    layout = on_absent_gpus(deployment.runtime.layout, GPUS["h100"])
    deployment = deployment._replace(config=dataclasses.replace(deployment.config, **changes)).with_layout(layout)
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        model = place(skeleton_of(deployment))
        programs = Programs(model, deployment.engine, Clock())
        yield programs, programs.missing(buckets_of(model, deployment.engine), scores=True)


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(whose)[:2]) for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def main() -> None:
    parser = argparse.ArgumentParser(description="The programs that a server compiles before it is ready.")
    parser.add_argument("--model", default="kimi-k2.5")
    parser.add_argument("--config", type=Path, default=KIMIS_RECIPE)
    parser.add_argument("--num-layers", type=int, default=2)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # Leave any real GPU alone.
    gc.set_threshold(50_000, 20, 100)  # As the commands do.
    with servers_programs(args.model, YAML(typ="safe").load(args.config), num_layers=args.num_layers) as (
        programs,
        keys,
    ):
        first = cpu_seconds()
        for key in keys:
            start = cpu_seconds()
            programs.lower(key).compile()
            print(
                f"{key.kind:8} {key.bucket.name if key.bucket else key.size:<13} {cpu_seconds() - start:5.1f} s",
                flush=True,
            )
    print(f"{len(keys)} programs in {cpu_seconds() - first:.0f} s of CPU")


if __name__ == "__main__":
    main()
