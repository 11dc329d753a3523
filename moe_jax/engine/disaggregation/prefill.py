"""A prefill instance: an engine that computes prompts and packs their pages."""

import threading

import numpy as np

from moe_jax.engine.core import Engine
from moe_jax.engine.disaggregation.handoff import Handoff, Order
from moe_jax.engine.generation import Generation
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import PromptReader
from moe_jax.engine.requests import Requests
from moe_jax.engine.scheduler import Work


class PrefillInstance:
    def __init__(self, engine: Engine, reader: PromptReader) -> None:
        self.engine, self._requests, self._reader = engine, Requests(engine, reader), reader
        self.lock = threading.Lock()

    def __call__(self, orders: list[Order]) -> list[Handoff]:
        params = [
            SamplingParams(max_tokens=1, temperature=0, cache_salt=salt, routed_experts=routes)
            for _, salt, routes in orders
        ]
        prompts = self._reader.completions([order.tokens for order in orders], params)
        packed: dict[Generation, Handoff] = {}

        def pack(work: Work[Generation]) -> None:
            if work.draws:
                packed[work.request] = self.engine.courier.pack(work.request)

        with self.lock, self._requests.running(prompts, lambda index, generation: None) as started:
            self.engine.on_launch = pack
            while self.engine.unfinished:
                self.engine.step()
        for generation, handoff in packed.items():
            handoff.routes = np.array(generation.note, np.int32) if generation.note else None
        return [packed[generation] for (generation,) in started]
