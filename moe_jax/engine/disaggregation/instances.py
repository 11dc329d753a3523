"""Starting or reaching a decode instance's prefill instances."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import jax

from moe_jax.engine.disaggregation.dispatch import Dispatcher
from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.engine.disaggregation.remote import RemoteInstance
from moe_jax.engine.frontend.prompts import PromptReader
from moe_jax.engine.loop import Loop
from moe_jax.engine.setup import Job, Setup, prefill_options, prepare
from moe_jax.engine.stats import Clock
from moe_jax.errors import MoEJaxError
from moe_jax.sharding import hosts
from moe_jax.sharding.layout import as_layout, first_devices, on_devices

logger = logging.getLogger(__name__)


def devices_needed(setup: Setup, options: Mapping[str, Any]) -> int:
    """Count the devices of the decode instance and of the prefill instances that share its process."""
    split, own = setup.config.disaggregation, prefill_options(options, setup.config)
    local = [] if split and split.addresses else own
    return setup.runtime.layout.num_devices + sum(as_layout(one.get("layout")).num_devices for one in local)


def start_disaggregated(
    setup: Setup, options: Mapping[str, Any], clock: Clock, reader: PromptReader, job: Job | None
) -> tuple[Loop, list[PrefillInstance]]:
    """Start the decode instance and any prefill instances in this process, compiled for `job` if one is given."""
    split = setup.config.disaggregation
    assert split is not None
    setups = [] if split.addresses else _place(setup, options)
    remote = [RemoteInstance(address, setup.description(), split.timeout_seconds) for address in split.addresses]

    def greet() -> None:
        for instance in remote:
            instance.greet()

    hosts.on_first(greet)
    loop = setup.start(clock, job)
    for instance in remote:
        instance.expect(loop.engine.model, loop.engine.transfer)
    local = [PrefillInstance(one.start(clock), reader) for one in setups]
    if job is not None:
        for own in local:
            own.warm_up(options.get("progress", False), job.prompts)
    _wait_for(remote)
    dispatcher = Dispatcher([*local, *remote], split, loop.engine.stats)
    loop.call(lambda engine: setattr(engine, "dispatcher", dispatcher))
    return loop, local


def _wait_for(remote: list[RemoteInstance]) -> None:
    """Wait for the instances to start. Loading can outlast `timeout_seconds`, so wait as long as they answer."""
    for number, instance in enumerate(remote):
        if hosts.on_first(instance.is_starting):
            logger.info("Waiting for prefill instance %d to load and compile.", number)
            while hosts.on_first(instance.is_starting):
                time.sleep(0.5)


def _place(setup: Setup, options: Mapping[str, Any]) -> list[Setup]:
    if jax.process_count() > 1:
        raise MoEJaxError(
            "On several hosts, each prefill instance is a job of its own. Start them with python -m moe_jax.prefill, "
            "and give disaggregation.addresses (--prefill-address)."
        )
    mesh = setup.runtime.layout.mesh
    first_devices(devices_needed(setup, options), "This disaggregation")
    taken = {setup.runtime.partition.device} if mesh is None else set(mesh.devices.flat)
    left, setups = [device for device in jax.devices() if device not in taken], []
    for own in prefill_options(options, setup.config):
        layout = as_layout(own.get("layout"))
        setups.append(prepare(setup.name, own | {"layout": on_devices(layout, left[: layout.num_devices])}))
        left = left[layout.num_devices :]
    return setups
