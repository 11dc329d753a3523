"""What `LLM` and `AsyncLLM` share: starting an engine, making its requests, and closing it."""

import contextlib
import copy
import hashlib
import itertools
import json
import secrets
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax

from moe_jax.checkpoint.source import SourceName
from moe_jax.engine.call import Call
from moe_jax.engine.core import Engine
from moe_jax.engine.disaggregation.instances import start_disaggregated
from moe_jax.engine.disaggregation.prefill import PrefillInstance
from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.engine.request import Mailbox, RequestMaker
from moe_jax.engine.setup import Job, adopt, prepare, warm_up
from moe_jax.engine.stats import Clock, Stats
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts

type OnePrompt = str | Sequence[int] | Mapping[str, Any]
type Prompts = OnePrompt | Sequence[OnePrompt]


class Client:
    """The base class of `LLM` and `AsyncLLM`. It owns the engine's thread, and turns prompts into requests."""

    def __init__(self, source: SourceName | Model | Job | None = None, **options: Any) -> None:
        if (source is None) == ("model" not in options):
            raise MoEJaxError("Name the model once: as the first argument, or as model=.")
        source = options.pop("model", source)
        self._progress, self._clock = options.get("progress", False), Clock()
        self._prefill: list[PrefillInstance] = []
        if isinstance(source, Model):
            self._loop = adopt(source, options, self._clock)
            reader = PromptReader.open(source.folder, source.config, self._engine.config)
        else:
            job = source if isinstance(source, Job) else None
            setup = prepare(source.name if isinstance(source, Job) else source, options)
            reader = job.reader if job else setup.reader()
            job = job if job and job.prompts is not None else None
            if setup.config.disaggregation:
                self._loop, self._prefill = start_disaggregated(setup, options, self._clock, reader, job)
            else:
                self._loop = setup.start(self._clock, job)
        self.config, self._stats = self._engine.config, self._engine.stats
        self._reader, self.tokenizer = reader.for_engine(self.config, self.model.config), reader.tokenizer
        entropy = secrets.randbits(64) if options.get("seed") is None else int(options["seed"])
        self._maker = RequestMaker(self._reader, self.config, entropy=hosts.gather(entropy)[0])
        self._numbers = itertools.count(1)

    @property
    def model(self) -> Model:
        return self._engine.model

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far."""
        return self._clock.compile_seconds

    def stats(self, *, reset: bool = False) -> Stats:
        """Throughput, time to first token, cache hits, rank imbalance and the counts behind them."""

        def take(engine: Engine) -> Stats:
            taken = copy.copy(engine.stats)
            vars(engine.stats).update(vars(Stats()))
            return taken

        stats = self._loop.call(take) if reset else copy.copy(self._stats)  # Only a reset waits for the step to end.
        with contextlib.suppress(MoEJaxError, AttributeError):  # A closed engine has no requests.
            scheduler = self._engine.scheduler
            stats.running_requests = scheduler.num_running
            stats.waiting_requests = max(0, len(scheduler.requests) - stats.running_requests)
            stats.cache_usage = statistics.fmean(len(one.users) / one.plan.num_pages for one in scheduler.managers)
        return stats

    @property
    def is_running(self) -> bool:
        """False once the engine has been closed, or has failed."""
        return self._loop.is_alive

    def warm_up(self) -> None:
        """Compile the step for every batch size now, not each on first use. Generation then compiles nothing."""
        warm_up(self._loop, self._progress)
        for instance in self._prefill:
            instance.warm_up(self._progress)

    def close(self) -> None:
        """Free the weights, the cache and the threads. Unfinished calls raise. A model that you gave is left to you."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        return self._loop.engine

    def _make_call(self, prompts: Sequence[Prompt], mailbox: Mailbox) -> Call:
        samples = [self._maker.samples(prompt, next(self._numbers), mailbox) for prompt in prompts]
        return Call(samples, mailbox, self.tokenizer)

    def _update_weights(self, other: Model) -> None:
        if self.config.disaggregation and not self._prefill:
            raise MoEJaxError("update_weights cannot reach prefill instances in other processes. Restart them all.")
        self._loop.call(lambda engine: engine.update_weights(other))


def require_same_prompts(prompts: Sequence[Prompt]) -> None:
    if jax.process_count() > 1:
        parts = {
            "the prompts' digest": [p.ids for p in prompts],
            "the images' digest": [[image.digest.hex() for _, image in p.images] for p in prompts],
            "the sampling values' digest": [repr(p.params) for p in prompts],
        }
        hosts.require_same(
            {name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:12] for name, part in parts.items()}
        )
