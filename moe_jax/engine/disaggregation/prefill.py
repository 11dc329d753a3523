"""A prefill instance: an engine that computes prompts and packs their pages."""

import threading
from collections.abc import Sequence

import numpy as np

from moe_jax.engine.core import Engine
from moe_jax.engine.disaggregation.handoff import Handoff, Order
from moe_jax.engine.generation import Generation
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.engine.reach import Reach, buckets_up_to
from moe_jax.engine.requests import Requests
from moe_jax.engine.scheduler import Work


class PrefillInstance:
    def __init__(self, engine: Engine, reader: PromptReader) -> None:
        self.engine, self._requests, self._reader = engine, Requests(engine, reader), reader
        self.lock = threading.Lock()
        # It never decodes, and a prompt's lone last token is too rare to compile the decode steps for.
        engine.runner.buckets = [bucket for bucket in engine.runner.buckets if not bucket.decode_only]

    def warm_up(self, progress: bool, prompts: Sequence[Prompt] | None = None) -> None:
        """Compile all that these prompts can need, or by default all that any can."""
        reach = None
        if prompts is not None:
            tokens = sum(len(prompt.ids) for prompt in prompts)
            reach = Reach(buckets_up_to(self.engine.config, sequences=0, tokens=tokens), evicts=True)
        with self.lock:
            self.engine.read_weights()
            self.engine.warm_up(progress, reach)
            self.engine.courier.warm_up()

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
