"""One sample in progress: its random stream, its text, and when it ends."""

import collections

import numpy as np

from moe_jax.engine.detokenize import Detokenizer
from moe_jax.engine.outputs import Delta, FinishReason, Logprob
from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.engine.sampler import Samples
from moe_jax.engine.scheduler import Request
from moe_jax.errors import MoEJaxError


class Generation(Request):
    """Sample `sample` of prompt `index`. Each token that it accepts becomes a `Delta` in `outbox`."""

    def __init__(
        self,
        prompt: Prompt,
        index: int,
        sample: int,
        reader: PromptReader,
        outbox: collections.deque[Delta | Exception],
    ) -> None:
        super().__init__(list(prompt.ids))
        params = self.params = prompt.params
        self.key = np.random.SeedSequence(params.seed, spawn_key=(sample,)).generate_state(2)
        self.generated = 0
        self.finished = False
        self._index, self._sample, self._outbox = index, sample, outbox
        self._limit = min(params.max_tokens or reader.max_seq_len, reader.max_seq_len - len(prompt.ids))
        self._stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else reader.tokenizer.eos_ids)
        self._text = Detokenizer(reader.tokenizer.decode, prompt.ids, params.stop)

    def accept(self, samples: Samples, row: int) -> None:
        token = int(samples.tokens[row])
        if token < 0:
            self.finished = True
            message = f"The logits for prompt {self._index} are not finite. Check the weights, or use a wider dtype."
            self._outbox.append(MoEJaxError(message))
            return
        self.tokens.append(token)
        self.generated += 1
        text = "" if token in self._stop_ids else self._text.push(token)
        reason: FinishReason | None = None
        if token in self._stop_ids or self._text.stopped:
            reason = "stop"
        elif self.generated == self._limit:
            reason = "length"
        if reason:
            self.finished = True
            text += self._text.flush()
        self._outbox.append(Delta(self._index, self._sample, text, token, self._logprobs(samples, row), reason))

    def _logprobs(self, samples: Samples, row: int) -> dict[int, Logprob] | None:
        if self.params.logprobs is None:
            return None
        best = zip(samples.top_tokens[row, : self.params.logprobs], samples.top_logprobs[row], strict=False)
        chosen = {self.tokens[-1]: Logprob(float(samples.logprob[row]), int(samples.rank[row]))}
        return chosen | {int(token): Logprob(float(value), i + 1) for i, (token, value) in enumerate(best)}
