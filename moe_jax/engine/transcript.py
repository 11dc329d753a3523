"""What is recorded about a sample besides its tokens: log-probabilities, routes, and which weights drew it."""

import itertools
from typing import Any

import numpy as np

from moe_jax.engine.outputs import Logprob
from moe_jax.engine.prompts import Prompt
from moe_jax.engine.sampling.logprobs import Logprobs


class Transcript:
    """One sample's logprobs, routed experts and weight versions. Its cached pages share the `routes` list."""

    def __init__(self, prompt: Prompt, *, scores_prompt: bool) -> None:
        params, self._prompt = prompt.params, prompt
        self.logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        self.prompt_logprobs: list[Any] | None = (
            [None] if scores_prompt and params.prompt_logprobs is not None else None
        )
        self.routes: list[np.ndarray] | None = [] if params.routed_experts else None
        self._versions: dict[int, int] = {}  # By the index of the first generated token that each version sampled.

    @property
    def scored(self) -> int:
        """How many leading prompt positions have had their logits used for `prompt_logprobs`."""
        return len(self.prompt_logprobs or [None]) - 1

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self._prompt.ids)

    def add_scores(self, scores: Logprobs, first_row: int, start: int, length: int) -> None:
        """Add prompt logprobs from a step that ran `length` tokens from `start`. Each row scores the next token."""
        ids, count = self._prompt.ids, self._prompt.params.prompt_logprobs or 0
        assert self.prompt_logprobs is not None
        for position in range(self.scored, min(start + length, len(ids) - 1)):
            self.prompt_logprobs.append(scores.entry(first_row + position - start, ids[position + 1], count))

    def add_routes(self, start: int, routes: np.ndarray, cached_routes: list[np.ndarray] | None) -> None:
        """Record the routed experts from position `start`. `cached_routes` supplies those of a prefix cache hit."""
        assert self.routes is not None
        if len(self.routes) < start:
            assert cached_routes is not None
            self.routes += cached_routes[len(self.routes) : start]
        self.routes[start : start + len(routes)] = routes.copy()

    def start_version(self, version: int, generated: int) -> None:
        """Note that tokens after the first `generated` use this weight version. If 0, drop the prompt logprobs."""
        self._versions[generated] = version
        if self.prompt_logprobs and not generated:
            del self.prompt_logprobs[1:]

    def weight_versions(self, generated: int) -> list[int]:
        spans = itertools.pairwise([*self._versions, generated])
        return [self._versions[first] for first, end in spans for _ in range(first, end)]
