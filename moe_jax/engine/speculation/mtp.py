"""Multi-token prediction (MTP) on the host: how many draft tokens each request gets, and when it gets none."""

import numpy as np

from moe_jax.engine.batch import Batch, Step
from moe_jax.engine.config import SpeculativeConfig
from moe_jax.engine.request import Request
from moe_jax.engine.speculation.drafter import Drafts, paid, pay_for_the_batch

_LONGEST_PAUSE = 64  # Tokens.


class MtpDrafter:
    """A `Drafter` for the model's MTP layer, which adapts each request's number of draft tokens.

    A request gets one more after a step that accepted all, and one fewer after a step that accepted under half. If its
    single draft keeps failing, its drafting pauses for twice as long each time.
    """

    def __init__(self, config: SpeculativeConfig, slots: int) -> None:
        self._most = config.num_speculative_tokens
        self.extra_tokens = 2 * self._most  # For a step's drafts, and for the draft layer's passes after them.
        self._count, self._pause, self._resumes_at = np.zeros((3, slots), np.int64)
        self._drafts: Drafts = {}
        self._is_drafting = False

    def start(self, request: Request) -> None:
        self._count[request.slot], self._pause[request.slot], self._resumes_at[request.slot] = self._most, 0, 0
        self._drafts.pop(request.slot, None)

    def room_to_draft(self, batch: Batch, step: Step) -> np.ndarray:
        """Return, for each request of a step just launched, the tokens that its pages hold, or 0 for no drafts."""
        slots = step.slots
        wants = step.draws & batch.is_current(step) & self._is_due(batch)[slots]
        self._is_drafting = pay_for_the_batch(int(self._count[slots[wants]].sum()), int(step.draws.sum()))
        return np.where(wants & self._is_drafting, batch.room[slots], 0)

    def expects_drafts(self, batch: Batch) -> bool:
        return self._is_drafting

    def propose(self, batch: Batch) -> Drafts:
        drafts, self._drafts = self._drafts, {}
        return drafts

    def learn(self, batch: Batch, step: Step, accepted: np.ndarray, drafts: np.ndarray | None) -> None:
        current = batch.is_current(step)
        checked = current & (step.drafts > 0)
        slots, drafted, right = step.slots[checked], step.drafts[checked], accepted[checked]
        failed = ~paid(drafted, right)
        pauses = failed & (self._count[slots] == 1)
        self._resumes_at[slots] = np.where(pauses, batch.length[slots] + self._pause[slots], 0)
        self._pause[slots] = np.where(pauses, (2 * self._pause[slots]).clip(1, _LONGEST_PAUSE), 0)
        self._count[slots] = (self._count[slots] + (right == drafted) - failed).clip(1, self._most)
        self._drafts = {}
        if drafts is not None:
            new = current & (drafts[:, 0] >= 0) & self._is_due(batch)[step.slots]
            for slot, tokens in zip(step.slots[new].tolist(), drafts[new].tolist(), strict=True):
                self._drafts[slot] = [token for token in tokens[: self._count[slot]] if token >= 0]

    def _is_due(self, batch: Batch) -> np.ndarray:
        """Which slots want drafts: those that are not paused, and that can take more than one further token."""
        return (batch.length >= self._resumes_at) & (batch.length + 1 < batch.max_length)
