"""Starting or reaching a decode instance's prefill instances."""

import dataclasses
import logging
import time

import jax

from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.engine.disaggregation.remote import RemoteInstance
from moe_jax.engine.frontend.prompts import PromptReader
from moe_jax.engine.setup import Setup
from moe_jax.engine.stats import Clock
from moe_jax.errors import MoEJaxError
from moe_jax.sharding import hosts
from moe_jax.sharding.layout import first_devices, on_devices

logger = logging.getLogger(__name__)


def start_local(setup: Setup, clock: Clock, reader: PromptReader) -> list[PrefillInstance]:
    """Start the prefill instances that share this process, on the devices that the decode instance leaves."""
    if not setup.prefill:
        return []
    if jax.process_count() > 1:
        raise MoEJaxError(
            "On several hosts, each prefill instance is a job of its own. Start them with moe-jax prefill, "
            "and give disaggregation.addresses (--prefill-address)."
        )
    first_devices(setup.num_devices, "This disaggregation")
    left, instances = [device for device in jax.devices() if device not in setup.runtime.partition.local_devices], []
    for own in setup.prefill:
        count = own.runtime.layout.num_devices
        runtime = dataclasses.replace(own.runtime, layout=on_devices(own.runtime.layout, left[:count]))
        instances.append(PrefillInstance(own._replace(runtime=runtime), clock, reader))
        left = left[count:]
    return instances


def reach_remote(setup: Setup) -> list[RemoteInstance]:
    """Find the prefill instances in other processes. Raises if one does not answer, or has another model."""
    if (split := setup.config.disaggregation) is None:
        return []
    instances = [RemoteInstance(address, setup, split.timeout_seconds) for address in split.addresses]
    for instance in instances:
        hosts.on_first(instance.greet)
    return instances


def wait_for(remote: list[RemoteInstance]) -> None:
    """Wait for the instances to start. Loading can outlast `timeout_seconds`, so wait as long as they answer."""
    for number, instance in enumerate(remote):
        if hosts.on_first(instance.is_starting):
            logger.info("Waiting for prefill instance %d to load and compile.", number)
            while hosts.on_first(instance.is_starting):
                time.sleep(0.5)
