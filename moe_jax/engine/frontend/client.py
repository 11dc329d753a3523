"""What `LLM` and `AsyncLLM` share: starting and closing an engine, making its requests, and reading their results."""

import collections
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
import numpy as np

from moe_jax.checkpoint.load import LoadOptions
from moe_jax.checkpoint.reading.source import SourceName
from moe_jax.engine.disaggregation.prefill import PrefillInstance, start_local
from moe_jax.engine.disaggregation.remote import reach_remote, wait_for
from moe_jax.engine.engine import Engine
from moe_jax.engine.frontend.outputs import Completion, Delta, RequestOutput
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.loop import Loop
from moe_jax.engine.request import Mailbox, Request, RequestId, RequestMaker, Update, detokenizer_for
from moe_jax.engine.setup import Setup, adopt, prepare
from moe_jax.engine.sizes import first_pool
from moe_jax.engine.stats import Clock, Stats
from moe_jax.engine.warm_up import warm_up
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts
from moe_jax.text.events import Content
from moe_jax.text.replies import Parts
from moe_jax.text.tokenizer import Tokenizer

type OnePrompt = str | Sequence[int] | Mapping[str, Any] | Prompt
type Prompts = OnePrompt | Sequence[OnePrompt]


class Call:
    """The requests of one call such as `generate` or `stream`, and the mailbox that receives their updates.

    Attributes:
        samples: For each prompt, its `n` requests.
        unfinished: How many requests' final updates have not yet been taken.
    """

    def __init__(self, samples: list[list[Request]], mailbox: Mailbox, tokenizer: Tokenizer) -> None:
        self.samples, self.mailbox, self._tokenizer = samples, mailbox, tokenizer
        self.requests = [request for own in samples for request in own]
        self.unfinished = len(self.requests)
        self._index = {own[0].number: index for index, own in enumerate(samples)}
        self._finished = collections.Counter[int]()
        self._texts: dict[Request, SampleText] = {}

    @property
    def ids(self) -> list[RequestId]:
        return [request.id for request in self.requests]

    def take(self) -> Update:
        """Pop the next update, which must already be in the mailbox. Raises if its request has failed."""
        update = self.mailbox.updates.popleft()
        request = update.request
        if update.finish_reason and request.fault:
            raise MoEJaxError(request.fault.message(self._index[request.number]), field=request.fault.field)
        if update.finish_reason:
            self.unfinished -= 1
            self._finished[request.number] += 1
        return update

    def take_delta(self) -> Delta:
        request, generated, finish_reason = self.take()
        if request not in self._texts:
            self._texts[request] = SampleText(request, self._tokenizer)
        text, parts = self._texts[request].read(generated, ends=finish_reason is not None)
        index, logprobs = self._index[request.number], request.transcript.logprobs
        is_last = self._finished[request.number] == request.params.n
        return Delta(
            index,
            request.sample,
            text,
            request.tokens[len(request.prompt.ids) + generated - 1],
            logprobs[generated - 1] if logprobs else None,
            finish_reason,
            output_of(self.samples[index], self._tokenizer) if is_last else None,
            **vars(parts),
            stop_reason=request.ending.reason if finish_reason else None,
        )

    def outputs(self) -> list[RequestOutput]:
        return [output_of(own, self._tokenizer) for own in self.samples]


class Client:
    """The base class of `LLM` and `AsyncLLM`. It owns the engine's thread, and turns prompts into requests."""

    def __init__(self, source: SourceName | Model | None = None, **options: Any) -> None:
        if (source is None) == ("model" not in options):
            raise MoEJaxError("Name the model once: as the first argument, or as model=.")
        source = options.pop("model", source)
        if isinstance(source, Model):
            loading, clock = LoadOptions.among(options), Clock()
            loop = adopt(source, options, clock)
            self._attach(loop, PromptReader.open(source.folder, source.config, loop.engine.config), loading, [])
        else:
            given = prepare(source, options)
            setup = given.with_gpu_sizes()
            self._load(setup, setup.reader(), first_pool(given.config))

    @classmethod
    def from_setup(
        cls, setup: Setup, reader: PromptReader, prompts: Sequence[Prompt] = (), *, serves: bool = False
    ) -> Self:
        """Start an engine for a caller that has checked its options, and any prompts, before the weights are read.

        It is warmed up for those `prompts`, or for everything if it `serves`. A pool that the setup has sized is
        allocated whole.
        """
        client = cls.__new__(cls)
        client._load(setup, reader, first_pool(setup.config), prompts, serves)
        return client

    def _load(
        self,
        setup: Setup,
        reader: PromptReader,
        first_tokens: int | None,
        prompts: Sequence[Prompt] = (),
        serves: bool = False,
    ) -> None:
        clock, remote = Clock(), reach_remote(setup)
        local = start_local(setup, clock, reader, serves=serves)
        loop = setup.start(clock, first_tokens, reader, prompts, serves=serves, instances=[*local, *remote])
        if prompts:
            for instance in local:
                instance.warm_up(prompts)
        wait_for(remote)
        self._attach(loop, reader, setup.loading, local)

    def _attach(self, loop: Loop, reader: PromptReader, loading: LoadOptions, prefill: list[PrefillInstance]) -> None:
        """Take over an engine that has started."""
        self._loop, self._prefill, self._progress = loop, prefill, loading.progress
        self.config, self._stats, self._clock = loop.engine.config, loop.engine.stats, loop.engine.clock
        self.reader, self.tokenizer = reader.for_engine(self.config, self.model.config), reader.tokenizer
        entropy = secrets.randbits(64) if loading.seed is None else loading.seed
        self._maker = RequestMaker(self.reader, self.config, entropy=hosts.gather(entropy)[0])
        self._numbers = itertools.count(1)
        self._set_up()

    def _set_up(self) -> None:
        """Make a subclass's own state, once the engine has started."""

    @property
    def model(self) -> Model:
        return self._loop.engine.model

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
            scheduler = self._loop.engine.scheduler
            stats.running_requests = scheduler.num_running
            stats.waiting_requests = max(0, len(scheduler.requests) - stats.running_requests)
            stats.cache_usage = statistics.fmean(len(one.users) / one.plan.num_pages for one in scheduler.managers)
        return stats

    @property
    def is_running(self) -> bool:
        """False once the engine has been closed, or has failed."""
        return self._loop.is_alive

    def warm_up(self) -> None:
        """Compile the step for every batch size now, and run each on padding. Generation then compiles nothing."""
        warm_up(self._loop, self._progress)
        for instance in self._prefill:
            instance.warm_up()

    def close(self) -> None:
        """Free the weights, the cache and the threads. Unfinished calls raise. A model that you gave is left to you."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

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
        digests = {name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:12] for name, part in parts.items()}
        hosts.require_same(digests)


def output_of(samples: Sequence[Request], tokenizer: Tokenizer, request_id: str | int | None = None) -> RequestOutput:
    first, faults = samples[0], [sample.fault for sample in samples if sample.fault]
    return RequestOutput(
        prompt=first.prompt.text,
        prompt_token_ids=first.prompt.ids,
        outputs=[_completion(sample, tokenizer) for sample in samples],
        num_cached_tokens=first.num_cached_tokens or 0,
        request_id=request_id,
        error=faults[0].message() if faults else None,
        prompt_logprobs=first.transcript.prompt_logprobs,
        seconds_to_first_token=max(0.0, first.first_token_at - first.added_at),
        seconds_in_queue=max(0.0, first.started_at - first.added_at),
        seconds=max(sample.finished_at for sample in samples) - first.added_at,
    )


def _completion(request: Request, tokenizer: Tokenizer) -> Completion:
    assert request.finish_reason is not None
    transcript, ids = request.transcript, request.tokens[len(request.prompt.ids) :]
    text, parts = SampleText(request, tokenizer).read(len(ids), ends=True)
    return Completion(
        text,
        ids,
        request.finish_reason,
        logprobs=transcript.logprobs or None,
        routed_experts=np.array(transcript.routes[: len(request.tokens) - 1], np.int32) if transcript.routes else None,
        weight_versions=transcript.weight_versions(len(ids)),
        reasoning=parts.reasoning or None,
        content=parts.content,
        tool_calls=parts.tool_calls,
        stop_reason=request.ending.reason,
        events=parts.events,
    )


class SampleText:
    """Detokenises one sample, and parses its reasoning and tool calls."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request, prompt, self._read = request, request.prompt, 0
        self._detokenizers, self._parser = [detokenizer_for(prompt, tokenizer)], None
        if prompt.reply is not None:
            name = hashlib.sha256(repr((prompt.ids, request.sample)).encode()).hexdigest()
            self._parser = prompt.reply.parser(name)
            markers = prompt.reply.markers_among(tokenizer.special_tokens)
            if markers and prompt.params.skip_special_tokens:  # The parser needs a text with the markers in it.
                self._detokenizers.append(detokenizer_for(prompt, tokenizer, markers))

    def read(self, generated: int, *, ends: bool) -> tuple[str, Parts]:
        """Return the new text and reply parts, from where the last call stopped up to `generated` tokens."""
        request, first = self._request, len(self._request.prompt.ids)
        tokens = request.tokens[first + self._read : first + generated]
        if has_stop_token := bool(tokens) and tokens[-1] in request.ending.stop_ids:
            tokens.pop()
        texts = []
        for detokenizer in self._detokenizers:
            text = detokenizer.at_once(tokens) if ends and not self._read else None
            if text is None:
                may_stop_from = request.params.min_tokens - self._read
                text = "".join(detokenizer.push(token, may_stop=i >= may_stop_from) for i, token in enumerate(tokens))
                text += detokenizer.flush() if ends else ""
            texts.append(text)
        self._read = generated
        if self._parser is None:
            return texts[0], Parts(content=texts[0], events=[Content(texts[0])] if texts[0] else [])
        return texts[0], self._parser.feed(texts[-1], ends=ends, is_cut=not has_stop_token)
