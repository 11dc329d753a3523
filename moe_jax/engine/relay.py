"""One host takes the requests, and the others run the same steps on what it tells them."""

from collections.abc import Iterator, Sequence
from typing import Any

from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import Prompt
from moe_jax.engine.request import Mailbox, Request, RequestId, RequestMaker
from moe_jax.sharding.channel import Channel
from moe_jax.text.images import Image
from moe_jax.text.replies import ReplyForm


class Relay:
    """Sends the first host's added and aborted requests to the others before each step. Every host must make one."""

    def __init__(self) -> None:
        self._channel, self._events = Channel(), list[Any]()

    def add(self, requests: Sequence[Request]) -> None:
        prompts = {request.number: request.prompt for request in requests}
        for number, prompt in prompts.items():
            params = prompt.params.model_dump(mode="json", exclude_unset=True)
            images = [(start, image.as_json()) for start, image in prompt.images]
            reply = prompt.reply if prompt.params.stop else None  # Needed only to tell where stop strings count.
            self._events.append(["add", number, prompt.ids, params, prompt.max_length, images, reply and list(reply)])

    def abort(self, ids: Sequence[RequestId]) -> None:
        self._events.append(["abort", ids])

    def step(self) -> None:
        events, self._events = self._events, []
        self._channel.send(events)

    def stop(self) -> None:
        self._channel.send(None)

    def follow(self, maker: RequestMaker) -> Iterator[tuple[list[Request], list[RequestId]] | None]:
        """On the other hosts, yield (requests to add, ids to abort) in order, and None when a step is due."""
        while (events := self._channel.receive()) is not None:
            for event in events:
                match event:
                    case ["add", number, ids, params, max_length, images, reply]:
                        placed = tuple((start, Image.from_json(image)) for start, image in images)
                        prompt = Prompt(
                            None, ids, SamplingParams(**params), max_length, reply and ReplyForm(*reply), placed
                        )
                        yield maker.samples(prompt, number, _Unread()), []
                    case ["abort", ids]:
                        yield [], [(number, sample) for number, sample in ids]
            yield None


class _Unread(Mailbox):
    def post(self, update: Any) -> None:
        """Only the first host reports results."""
