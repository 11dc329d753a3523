"""Turning checked prompts into the engine's samples, and finished samples into results."""

import contextlib
import functools
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Sequence

import jax

from moe_jax.engine.core import Engine
from moe_jax.engine.generation import Generation, salt_of
from moe_jax.engine.outputs import RequestOutput
from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.sharding import hosts

NOT_FINITE = "are not finite. Check the weights, or use a wider dtype."


class Requests:
    def __init__(self, engine: Engine, reader: PromptReader) -> None:
        self._engine, self._tokenizer = engine, reader.tokenizer
        self._entropy = hosts.gather(secrets.randbits(64))[0]  # Unseeded samples must be the same on every host.
        self._count = 0

    def start(self, prompt: Prompt, listener: Callable[[Generation], None]) -> list[Generation]:
        params, self._count = prompt.params, self._count + 1
        seed = (self._entropy << 64) + self._count if params.seed is None else params.seed
        salt = salt_of(prompt, self._count, self._engine.config)
        samples = [Generation(prompt, sample, seed, salt, self._tokenizer, listener) for sample in range(params.n)]
        self._engine.add(samples)
        return samples

    @contextlib.contextmanager
    def running(
        self, prompts: Sequence[Prompt], listener: Callable[[int, Generation], None]
    ) -> Iterator[list[list[Generation]]]:
        """Each prompt's samples. Whatever is unfinished at the end is cancelled."""
        self._engine.read_weights()
        started: list[list[Generation]] = []
        try:
            for index, prompt in enumerate(prompts):
                started.append(self.start(prompt, functools.partial(listener, index)))
            yield started
        finally:
            for samples in started:
                for generation in samples:
                    self._engine.remove(generation)


def require_same_prompts(prompts: Sequence[Prompt]) -> None:
    if jax.process_count() > 1:
        parts = {
            "the prompts' digest": [p.ids for p in prompts],
            "the sampling values' digest": [repr(p.params) for p in prompts],
        }
        hosts.require_same(
            {name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:12] for name, part in parts.items()}
        )


def output_of(samples: Sequence[Generation], request_id: str | int | None = None) -> RequestOutput:
    first, completions = samples[0], [sample.completion() for sample in samples]
    error = f"The logits {NOT_FINITE}" if any(one.finish_reason == "error" for one in completions) else None
    return RequestOutput(
        first.prompt.text, first.prompt.ids, completions, first.num_cached_tokens or 0, request_id, error
    )
