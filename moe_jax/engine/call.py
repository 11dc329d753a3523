"""Following one call's requests, and turning their updates into outputs and deltas on the caller's thread."""

import collections
from collections.abc import Sequence

import numpy as np

from moe_jax.engine.outputs import Completion, Delta, RequestOutput
from moe_jax.engine.request import Mailbox, Request, RequestId, Update
from moe_jax.engine.texts import SampleText
from moe_jax.errors import MoEJaxError
from moe_jax.text.tokenizer import Tokenizer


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
    )
