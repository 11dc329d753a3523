"""One sample in progress: its random stream, its text, its routes, and when it ends."""

import functools
import json
import time
from collections.abc import Callable

import numpy as np

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.outputs import Completion, FinishReason, Logprob
from moe_jax.engine.prompts import Prompt
from moe_jax.engine.sampler import Samples
from moe_jax.engine.scheduler import Request
from moe_jax.text.detokenize import Detokenizer
from moe_jax.text.tokenizer import Tokenizer


def salt_of(prompt: Prompt, number: int, config: EngineConfig) -> bytes:
    """Only samples with one salt share pages. `number` is one that no other prompt has."""
    # With reuse off, a prompt's samples still share its pages. Only pages that kept their routes can give them.
    private = None if config.kv_cache.enable_block_reuse else number
    return json.dumps([prompt.params.cache_salt, prompt.params.routed_experts, private]).encode()


class Generation(Request):
    """`listener(generation)` is called after each token, and when it fails.

    Its `note` is the list of its tokens' routes, which cached pages pass on to whoever reuses them.
    """

    def __init__(
        self,
        prompt: Prompt,
        sample: int,
        seed: int,
        salt: bytes,
        tokenizer: Tokenizer,
        listener: Callable[["Generation"], None],
    ) -> None:
        params = self.params = prompt.params
        super().__init__(list(prompt.ids), salt, [] if params.routed_experts else None, prompt.max_length)
        self.prompt, self.sample, self._listener = prompt, sample, listener
        self.random_key = np.random.SeedSequence(seed, spawn_key=(sample,)).generate_state(2)
        self.row = 0  # On its rank, in the last step that ran it.
        self.created = time.perf_counter()
        self.finish_reason: FinishReason | None = None
        self.pieces: list[str] = []
        self.logprobs: list[dict[int, Logprob]] = []
        self._stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else tokenizer.eos_ids)
        decode = functools.partial(tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        skipped = tokenizer.special_tokens if params.skip_special_tokens else None
        self._text = Detokenizer(decode, prompt.ids, params.stop, skipped)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.ids)

    def start_again(self) -> None:
        """Keep only the tokens."""
        self.forget()
        self.unread, self.suspended_at, self.handoff = 0, 0, None
        self.note = [] if self.params.routed_experts else None

    def record_routes(self, start: int, routes: np.ndarray) -> None:
        if len(self.note) < start:  # What came before was found in the cache.
            self.note += self.inherited[len(self.note) : start]
        self.note[start : start + len(routes)] = routes.copy()

    def accept(self, samples: Samples, row: int) -> None:
        if (token := int(samples.tokens[row])) < 0:
            self.finish_reason = "error"
        else:
            self.tokens.append(token)
            text = "" if token in self._stop_ids else self._text.push(token)
            if token in self._stop_ids or self._text.stopped:
                self.finish_reason = "stop"
            elif len(self.tokens) == self.max_length:
                self.finish_reason = "length"
            self.pieces.append(text + self._text.flush() if self.finish_reason else text)
            if self.params.logprobs is not None:
                best = zip(samples.top_tokens[row, : self.params.logprobs], samples.top_logprobs[row], strict=False)
                chosen = {token: Logprob(float(samples.logprob[row]), int(samples.rank[row]))}
                self.logprobs.append(
                    chosen | {int(t): Logprob(float(value), i + 1) for i, (t, value) in enumerate(best)}
                )
        self._listener(self)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        routes = np.array(self.note[: len(self.tokens) - 1], np.int32) if self.note else None
        ids = self.tokens[len(self.prompt.ids) :]
        return Completion("".join(self.pieces), ids, self.finish_reason, self.logprobs or None, routes)
