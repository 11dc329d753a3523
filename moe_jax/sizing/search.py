"""Ranking the layouts that a model fits on."""

import contextlib
from collections.abc import Iterator

from moe_jax.errors import MoEJaxError
from moe_jax.sharding import Layout
from moe_jax.sizing.deployment import Deployment
from moe_jax.sizing.estimate import Estimate, estimate_on
from moe_jax.sizing.gpus import MAX_GPUS, Gpu
from moe_jax.sizing.serving import as_served
from moe_jax.sizing.traffic import step_traffic

_GPUS_AT_A_TIME = 8


def rank_layouts(deployment: Deployment, gpu: Gpu, length: int, num_gpus: int | None) -> list[Estimate]:
    """The layouts that fit, most requests first. By default, on the fewest of 1, 2, 4, 8, 16, 24, ... 256 GPUs."""
    weights = sum(estimate_whole(deployment, gpu).weight_bytes.values())
    for count in [num_gpus] if num_gpus else [1, 2, 4, *range(_GPUS_AT_A_TIME, MAX_GPUS // 4 + 1, _GPUS_AT_A_TIME)]:
        if count * gpu.budget < weights:
            continue
        fitting = [one for one in _estimates(deployment, gpu, count) if one.fits(gpu, length)]
        if fitting:
            return _ranked(fitting, gpu, length)
    return []


def estimate_whole(deployment: Deployment, gpu: Gpu) -> Estimate:
    """The estimate with no replicas. For a deployment on one device, that is the size of the whole model."""
    return estimate_on(deployment._replace(num_slots=None), gpu)


def _ranked(fitting: list[Estimate], gpu: Gpu, length: int) -> list[Estimate]:
    """The estimates, most requests first. Within a tenth of the best, the least traffic wins: network, then NVLink."""
    close = 0.9 * max(one.concurrent_requests(gpu, length) for one in fitting)

    def key(one: Estimate) -> tuple[float, ...]:
        return -min(one.concurrent_requests(gpu, length), close), *step_traffic(one, 1, 1).total

    return sorted(fitting, key=key)


def _estimates(deployment: Deployment, gpu: Gpu, count: int) -> Iterator[Estimate]:
    for layout in _layouts(count, gpu.per_machine):
        with contextlib.suppress(MoEJaxError):  # A layout that this model cannot be cut into.
            yield as_served(deployment.with_layout(layout), gpu)


def _layouts(count: int, per_machine: int) -> Iterator[Layout]:
    """The layouts of `count` GPUs to try. TP communicates in every layer, so it stays within a machine."""
    for tp in range(1, min(per_machine, _GPUS_AT_A_TIME) + 1):
        for ep in range(1, count // tp + 1):
            if count % (ep * tp) == 0:
                for attention_dp in (True, False) if ep * tp > 1 else (True,):
                    yield Layout(dp=count // (ep * tp), ep=ep, tp=tp, attention_dp=attention_dp)
