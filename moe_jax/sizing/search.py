"""Ranking the layouts that a model fits on."""

import contextlib
import dataclasses
from collections.abc import Iterator

from moe_jax.errors import MoEJaxError
from moe_jax.sharding import Layout
from moe_jax.sizing.deployment import Deployment
from moe_jax.sizing.estimate import Estimate, estimate
from moe_jax.sizing.gpus import MAX_GPUS, PER_MACHINE, Gpu
from moe_jax.sizing.traffic import bytes_sent


def rank_layouts(deployment: Deployment, gpu: Gpu, length: int, num_gpus: int | None) -> list[Estimate]:
    """Those that fit, most requests first. With no `num_gpus`: on the fewest of 1, 2, 4, 8, or whole machines."""
    weights = sum(estimate_whole(deployment).weight_bytes.values())
    for count in [num_gpus] if num_gpus else [1, 2, 4, *range(PER_MACHINE, MAX_GPUS // 4 + 1, PER_MACHINE)]:
        if count * gpu.budget < weights:
            continue
        fitting = [one for one in _estimates(deployment, count) if one.fits(gpu, length)]
        if fitting:
            return _ranked(fitting, gpu, length)
    return []


def estimate_whole(deployment: Deployment) -> Estimate:
    """One copy of every expert, on one device."""
    return estimate(deployment._replace(num_slots=None))


def _ranked(fitting: list[Estimate], gpu: Gpu, length: int) -> list[Estimate]:
    """The estimate cannot tell apart those within a tenth of the best, so among them the least traffic wins."""
    close = 0.9 * max(one.concurrent_requests(gpu, length) for one in fitting)

    def key(one: Estimate) -> tuple[float, int]:
        return -min(one.concurrent_requests(gpu, length), close), sum(bytes_sent(one, 1, 1).values())

    return sorted(fitting, key=key)


def _estimates(deployment: Deployment, count: int) -> Iterator[Estimate]:
    for layout in _layouts(count):
        with contextlib.suppress(MoEJaxError):  # A layout that this model cannot be cut into.
            yield estimate(deployment._replace(runtime=dataclasses.replace(deployment.runtime, layout=layout)))


def _layouts(count: int) -> Iterator[Layout]:
    """Tensor parallelism talks in every layer, so the experts' width is cut only within a machine."""
    for tp in range(1, PER_MACHINE + 1):
        for ep in range(1, count // tp + 1):
            if count % (ep * tp) == 0:
                for attention_dp in (True, False) if ep * tp > 1 else (True,):
                    yield Layout(dp=count // (ep * tp), ep=ep, tp=tp, attention_dp=attention_dp)
