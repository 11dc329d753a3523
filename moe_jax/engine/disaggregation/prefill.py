"""A prefill instance: an engine that computes prompts and packs their pages."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from moe_jax.engine.disaggregation.handoff import Handoff, PrefillOrder
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.request import Mailbox, Request, RequestMaker
from moe_jax.engine.setup import Setup
from moe_jax.engine.stats import Clock
from moe_jax.engine.warm_up import Reach, buckets_up_to, warm_up
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding.layout import first_devices, on_devices


class PrefillInstance:
    """Runs an engine for prefill only, and packs each prompt's KV cache as a `Handoff`."""

    def __init__(self, setup: Setup, clock: Clock, reader: PromptReader, *, serves: bool = False) -> None:
        self.loop = setup.start(clock, first_tokens=None, reader=reader, serves=serves, decodes=False)
        config, self._progress = self.loop.engine.config, setup.loading.progress
        self._reader = reader.for_engine(config)
        self._maker, self._numbers = RequestMaker(self._reader, config, entropy=0), itertools.count()

    def __call__(self, orders: list[PrefillOrder]) -> list[Handoff | None]:
        """Prefill the orders. Returns a handoff for each, or None if it is too long or its logits are not finite."""
        mailbox = Mailbox()
        requests = [self._request(order, mailbox) for order in orders]
        taken = [request for request in requests if request is not None]
        self.loop.add(taken)
        try:
            self.loop.run_until(lambda: len(mailbox.updates) == len(taken))
        finally:
            self.loop.abort([request.id for request in taken])
            mailbox.updates.clear()
        packed, mailbox.packed = mailbox.packed, {}
        for request, handoff in packed.items():
            handoff.routes = np.array(request.transcript.routes, np.int32) if request.transcript.routes else None
        return [packed[request] if request and not request.fault else None for request in requests]

    def warm_up(self, prompts: Sequence[Prompt] | None = None) -> None:
        """Warm up every program that these prompts can need, or by default that any prompts can."""
        job = None
        if prompts is not None:
            tokens = sum(len(prompt.ids) for prompt in prompts)
            job = Reach(buckets_up_to(self.loop.engine.runner.buckets, sequences=0, tokens=tokens), evicts=True)
        warm_up(self.loop, self._progress, job)

    def take_weights(self, model: Model) -> None:
        self.loop.call(lambda engine: engine.update_weights(model))

    def close(self) -> None:
        self.loop.close()

    def _request(self, order: PrefillOrder, mailbox: Mailbox) -> Request | None:
        if len(order.tokens) >= self._reader.max_seq_len:
            return None
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            cache_salt=order.cache_salt,
            routed_experts=order.routed_experts,
            allowed_token_ids=(order.last_token,) if self._maker.config.uses_draft_layer else None,
        )
        (prompt,) = self._reader.completions([order.tokens], params)
        return self._maker.samples(prompt, next(self._numbers), mailbox)[0]


def start_local(setup: Setup, clock: Clock, reader: PromptReader, *, serves: bool) -> list[PrefillInstance]:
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
        instances.append(PrefillInstance(own._replace(runtime=runtime), clock, reader, serves=serves))
        left = left[count:]
    return instances
