"""Which steps a job can reach, worked out from its prompts, so that they can all be compiled before it starts."""

from collections.abc import Sequence
from typing import NamedTuple

from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.plan import CachePlan
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.generation import salt_of
from moe_jax.engine.prompts import Prompt
from moe_jax.engine.scheduler import Request, Scheduler, lengths_of
from moe_jax.engine.stats import Stats
from moe_jax.engine.step import Bucket, buckets, smallest_bucket


class Reach(NamedTuple):
    """It may name more than the job will need, since no one knows when a sample will end, but never less."""

    buckets: list[Bucket]
    evicts: bool  # Whether a rank can run out of pages.


def reach_of(prompts: Sequence[Prompt], config: EngineConfig, plan: CachePlan, ranks: int) -> Reach:
    """For a new engine that is given these prompts, in this order, and no others."""
    samples = sum(prompt.params.n for prompt in prompts)
    pages = sum(plan.pages(prompt.max_length) * prompt.params.n for prompt in prompts) * len(plan.groups)
    if pages > plan.num_pages:  # A preempted sample is read again, with all that it has generated.
        tokens = sum(prompt.max_length * prompt.params.n for prompt in prompts)
        return Reach(buckets_up_to(config, sequences=samples, tokens=tokens), evicts=True)
    if config.disaggregation or samples > config.max_batch_size * ranks:  # They do not all start together.
        tokens = sum(len(prompt.ids) * prompt.params.n for prompt in prompts)
        return Reach(buckets_up_to(config, sequences=samples, tokens=tokens), evicts=False)
    return Reach(list(dict.fromkeys(_rehearse(prompts, config, plan, ranks))), evicts=False)


def buckets_up_to(config: EngineConfig, *, sequences: int, tokens: int) -> list[Bucket]:
    """For a rank's decode steps of up to so many sequences, and its other steps of up to so many tokens."""
    chosen = []
    for decode_only, most in ((True, sequences), (False, tokens)):
        smaller = 0
        for bucket in (bucket for bucket in buckets(config) if bucket.decode_only == decode_only):
            if most > smaller:
                chosen.append(bucket)
            smaller = bucket.tokens
    return chosen


def _rehearse(prompts: Sequence[Prompt], config: EngineConfig, plan: CachePlan, ranks: int) -> list[Bucket]:
    """Until a token is drawn, the steps depend on the prompts alone, so a scheduler with no device can list them."""
    scheduler = Scheduler[Request](config, [CacheManager(plan) for _ in range(ranks)], Stats())
    requests = [
        Request(prompt.ids, salt_of(prompt, number, config), max_length=prompt.max_length)
        for number, prompt in enumerate(prompts)
        for _ in range(prompt.params.n)
    ]
    for request in requests:
        scheduler.add(request)
    known = []
    while requests and not any(request.unread for request in requests):
        scheduler.grow(may_preempt=False)
        scheduler.admit()
        step = scheduler.plan()
        known.append(smallest_bucket(buckets(config), lengths_of(step)))
        scheduler.launched(step)
    going_on = [request for request in requests if request.pending]
    if all(request.unread for request in going_on):  # Only decoding is left, and each stays on its rank.
        busiest = max(sum(request.rank == rank for request in going_on) for rank in range(ranks))
        return known + buckets_up_to(config, sequences=busiest, tokens=0)
    return known + buckets_up_to(config, sequences=len(going_on), tokens=sum(one.pending for one in going_on))
