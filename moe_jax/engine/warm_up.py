"""Getting an engine's programs ready ahead of their use: all of them, or only those that known prompts can need."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax

from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.plan import CachePlan, plan_cache
from moe_jax.engine.compiling import compiling
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.engine import Engine
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.loop import Loop
from moe_jax.engine.request import Mailbox, RequestMaker, Status
from moe_jax.engine.runner.inputs import Packing
from moe_jax.engine.runner.programs import Key, Programs
from moe_jax.engine.runner.step import Bucket, buckets_of
from moe_jax.engine.scheduler import Scheduler
from moe_jax.engine.stats import Clock, Stats
from moe_jax.models.decoder import Model
from moe_jax.progress import track


class Reach(NamedTuple):
    """The programs that a job may need: an upper bound, since it is not known when each sample will end."""

    buckets: list[Bucket]
    evicts: bool  # Whether a rank can run out of pages.
    scores: bool = False  # Whether any prompt wants its log-probabilities.


def warm_up(loop: Loop, progress: bool, job: Reach | None = None) -> None:
    """Compile and run the programs that a `job` can reach, or by default every program that the engine can need.

    A program's first run sets up its collectives and its CUDA graphs, and shows any fault or lack of memory. The
    largest step runs again at the end, beside all that the others have left on the devices.
    """
    buckets, evicts, scores = job or Reach(loop.engine.runner.buckets, evicts=True, scores=loop.engine.decodes)
    _compile(loop, buckets, scores, progress)
    loop.call(lambda engine: engine.warm_up_moves(evicts=evicts))
    if job and jax.default_backend() == "cpu" and jax.process_count() == 1:
        return  # There is nothing to set up, and the job's own steps come next.
    order = sorted(set(buckets), reverse=True)
    for bucket in track(order + order[:1], "Warming up", progress):
        loop.call(operator.methodcaller("run_on_padding", bucket, scores=scores))


def _compile(loop: Loop, buckets: Sequence[Bucket], scores: bool, progress: bool) -> None:
    def present_programs(engine: Engine) -> tuple[Programs, dict[Key, jax.stages.Compiled]]:
        engine.notice_weights(thorough=True)
        # If the weights' shapes change meanwhile, the engine drops this dictionary, and so what is added to it.
        return engine.runner.programs, engine.runner.programs.compiled

    def lower(key: Key) -> jax.stages.Lowered:
        return loop.call(lambda engine: programs.lower(key))  # Between steps, which may move the model's weights.

    programs, compiled = loop.call(present_programs)
    with compiling(programs.missing(buckets, scores=scores), lower, loop.engine.clock, progress) as wait:
        compiled |= wait()


def reach_of(prompts: Sequence[Prompt], reader: PromptReader, model: Model, config: EngineConfig) -> Reach:
    """Predict the programs that a new engine needs for these prompts, in this order. The model may be abstract."""
    plan, ranks = plan_cache(model.config, config), model.runtime.partition.size("tokens")
    choices, samples = buckets_of(model, config), sum(prompt.params.n for prompt in prompts)
    if samples == 1 and len(prompts[0].ids) < (longest := min(prompts[0].max_length, plan.longest_sequence())):
        # A lone sample that outgrows the pool is not preempted. The pool grows, and its steps are other programs.
        prompts = [prompts[0]._replace(max_length=int(longest))]
    scores = any(prompt.params.prompt_logprobs is not None for prompt in prompts)
    pages = sum(plan.pages(prompt.max_length) * prompt.params.n for prompt in prompts) * len(plan.groups)
    drafted = samples * (1 + config.max_drafts) if config.speculative else 0
    if pages > plan.num_pages:  # A preempted sample is read again, with all that it has generated.
        tokens = sum(prompt.max_length * prompt.params.n for prompt in prompts)
        return Reach(buckets_up_to(choices, sequences=samples, tokens=tokens), evicts=True, scores=scores)
    if config.disaggregation or drafted or scores or samples > config.slots * ranks:  # Steps depend on results.
        tokens = sum(len(prompt.ids) * prompt.params.n for prompt in prompts) + drafted
        return Reach(buckets_up_to(choices, sequences=samples, tokens=tokens), evicts=False, scores=scores)
    rehearsed = _rehearse(prompts, RequestMaker(reader, config, entropy=0), plan, ranks, choices)
    return Reach(list(dict.fromkeys(rehearsed)), evicts=False)


def buckets_up_to(choices: Sequence[Bucket], *, sequences: int, tokens: int) -> list[Bucket]:
    """Return the decode buckets needed for up to `sequences` on a rank, and the mixed ones for up to `tokens`."""
    chosen = []
    for decode_only, most in ((True, sequences), (False, tokens)):
        smaller = 0
        for bucket in (bucket for bucket in choices if bucket.decode_only == decode_only):
            if most > smaller:
                chosen.append(bucket)
            smaller = bucket.tokens
    return chosen


def _rehearse(
    prompts: Sequence[Prompt], maker: RequestMaker, plan: CachePlan, ranks: int, choices: Sequence[Bucket]
) -> list[Bucket]:
    """List a job's buckets by running the scheduler without a device until the first token, and bound the rest."""
    config, known = maker.config, []
    scheduler = Scheduler(config, [CacheManager(plan) for _ in range(ranks)], Stats(), Clock())
    for number, prompt in enumerate(prompts):
        for request in maker.samples(prompt, number, Mailbox()):
            scheduler.add(request)
    batch = scheduler.batch
    while prompts and not batch.in_flight.any():
        scheduler.grow(may_preempt=False)
        scheduler.admit()
        step = batch.plan(config.max_num_tokens, {})
        known.append(Packing(step, batch, config, choices).bucket)
        scheduler.launched(step)
    waiting = [len(request.tokens) for request in scheduler.requests.values() if request.status is Status.WAITING]
    going_on = batch.pending > 0
    if not waiting and batch.in_flight[going_on].all():  # Only decoding is left, and each stays on its rank.
        return known + buckets_up_to(choices, sequences=batch.by_rank(going_on).sum(1).max(), tokens=0)
    sequences, tokens = int(going_on.sum()) + len(waiting), int(batch.pending.sum()) + sum(waiting)
    return known + buckets_up_to(choices, sequences=sequences, tokens=tokens)
