"""The interface of a drafting method. Its decisions must depend on counts, never on time, so that hosts agree."""

from typing import Protocol

import numpy as np

from moe_jax.engine.batch import Batch, Step
from moe_jax.engine.request import Request

type Drafts = dict[int, list[int]]  # By slot.

_REQUESTS_PER_DRAFT = 4


class Drafter(Protocol):
    """Proposes draft tokens. Each request should have pages for `extra_tokens` more tokens than it has."""

    extra_tokens: int

    def start(self, request: Request) -> None:
        """Begin drafting for a request that has just taken a slot."""

    def expects_drafts(self, batch: Batch) -> bool:
        """Whether drafts are likely, so that the engine must read the running step before it plans the next."""

    def propose(self, batch: Batch) -> Drafts:
        """Return the drafts for the next step. The host has read every sampled token by now."""

    def learn(self, batch: Batch, step: Step, accepted: np.ndarray, drafts: np.ndarray | None) -> None:
        """Take in how many of each request's drafts a step `accepted`, and any new `drafts` of an MTP layer."""


def pay_for_the_batch(drafts: int, requests: int) -> bool:
    """Whether there are enough drafts to verify. Drafts enlarge the step, and make every request wait for the host."""
    return drafts > 0 and drafts * _REQUESTS_PER_DRAFT >= requests


def paid(drafted: np.ndarray, accepted: np.ndarray) -> np.ndarray:
    """Whether drafting paid off: half must be accepted, since a rejected draft still costs its experts' reads."""
    return 2 * accepted >= drafted
