"""What the protocols for chats share: the one request that each is read into, and a reply as a list of blocks."""

import base64
import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from moe_jax.engine.frontend.outputs import Delta, RequestOutput
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.errors import MoEJaxError
from moe_jax.server.errors import ApiError
from moe_jax.text.events import Arguments, CallEnd, CallStart, Event, Reasoning
from moe_jax.text.schemas import JsonObject
from moe_jax.text.tool_choice import ToolUse

# The sampling values that every protocol takes under their own names. A reply of blocks has no place for the others'.
_SAMPLING = SamplingParams.model_fields.keys() - {"n", "logprobs", "prompt_logprobs", "routed_experts"}
_PACKED = "moe_jax:"


class ChatRequest(NamedTuple):
    """A chat, in whichever protocol it came. Messages and tools are in the form of Chat Completions.

    Attributes:
        arguments: The chat template's.
        sampling: Those of `SamplingParams`.
        names: What the request calls each field that it does not call as we do, for errors.
    """

    messages: list[JsonObject]
    arguments: JsonObject
    use: ToolUse
    sampling: JsonObject
    names: Mapping[str, str]


def take_sampling(body: JsonObject, names: Mapping[str, str]) -> JsonObject:
    """Pop the sampling values. Those that the protocol has `names` for are taken only under those."""
    return {ours: body.pop(theirs) for ours in _SAMPLING if (theirs := names.get(ours, ours)) in body}


def refuse_the_rest(
    fields: Mapping[Any, object], ignored: Collection[str] = (), neutral: JsonObject | None = None, within: str = ""
) -> None:
    """Refuse any field that is not null, `ignored`, or at its `neutral` value. `within` is the field that has them."""
    for name, value in fields.items():
        if value is None or name in ignored or value == (harmless := (neutral or {}).get(name)):
            continue
        path, but = (
            f"{within}.{name}" if within else name,
            "" if harmless is None else f", but as {json.dumps(harmless)}",
        )
        raise MoEJaxError(f"The field {path!r} is not supported{but}.", field=path)


def unreadable(what: str, given: object, field: str, supported: str) -> MoEJaxError:
    """Return the error for one of a request's typed objects, whose type is unknown or which lacks a member."""
    kind = given.get("type") if isinstance(given, dict) else type(given).__name__
    return MoEJaxError(f"{what} of type {kind!r} is incomplete or not supported. Give {supported}.", field=field)


def pack(reasoning: str) -> str:
    """Spell reasoning as the opaque string that clients send back even if they drop its text. It is not encrypted."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: object) -> str | None:
    """Return the reasoning in a string from `pack`, or None if it is another server's."""
    with contextlib.suppress(ValueError):
        if isinstance(packed, str) and packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    return None


@dataclasses.dataclass
class Block:
    """A run of a reply's reasoning or content, or one tool call, whose `text` is its arguments."""

    index: int
    kind: Literal["reasoning", "content", "call"]
    id: str = ""
    name: str = ""
    pieces: list[str] = dataclasses.field(default_factory=list)
    state: Literal["open", "whole", "cut"] = "open"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter:
    """Writes a reply as blocks that open, grow and close one after another, as Responses and Messages do.

    A reply that is not streamed is written in the same way, and only `whole` is sent, so the two cannot differ.
    """

    last_line = ""

    def __init__(self, prompt: Prompt, model_name: str) -> None:
        self.prompt, self._model_name, self._has_started = prompt, model_name, False
        self._blocks: list[Block] = []
        self._output: RequestOutput | None = None
        self._tokens = self._reasoning_tokens = 0

    def write(self, delta: Delta) -> list[JsonObject]:
        """Return the stream's events for one token."""
        events = [*self._start(), *(written for event in delta.events for written in self._take(event))]
        self._tokens += 1
        if delta.reasoning:
            self._reasoning_tokens = self._tokens
        if delta.output:
            events += self._close(is_whole=delta.finish_reason != "length")
            self._output = delta.output
            events += self._ended(delta.output)
        return self._numbered(events)

    def keep_alive(self) -> list[JsonObject]:
        return [] if self._output else self._numbered([*self._start(), self._still_working()])

    def failure(self, error: ApiError) -> list[JsonObject]:
        return self._numbered(list(self._failed(error)))

    def whole(self) -> JsonObject:
        """Return the reply so far."""
        raise NotImplementedError

    def _start(self) -> Iterator[JsonObject]:
        if not self._has_started:
            self._has_started = True
            yield from self._started()

    def _take(self, event: Event) -> Iterator[JsonObject]:
        if isinstance(event, CallEnd):
            yield from self._close(is_whole=event.is_whole)
        elif isinstance(event, CallStart):
            yield from self._open(Block(len(self._blocks), "call", event.id, event.name))
        else:
            block = Block(len(self._blocks), "reasoning" if isinstance(event, Reasoning) else "content")
            if not (isinstance(event, Arguments) or (self._blocks and self._blocks[-1].kind == block.kind)):
                yield from self._open(block)
            self._blocks[-1].pieces.append(event.text)
            yield from self._grown(self._blocks[-1], event.text)

    def _open(self, block: Block) -> Iterator[JsonObject]:
        yield from self._close(is_whole=True)
        self._blocks.append(block)
        yield from self._opened(block)

    def _close(self, *, is_whole: bool) -> Iterator[JsonObject]:
        if self._blocks and (block := self._blocks[-1]).state == "open":
            block.state = "whole" if is_whole else "cut"
            yield from self._closed(block)

    def _numbered(self, events: list[JsonObject]) -> list[JsonObject]:
        return events

    def _started(self) -> Iterator[JsonObject]:
        raise NotImplementedError

    def _opened(self, block: Block) -> Iterator[JsonObject]:
        raise NotImplementedError

    def _grown(self, block: Block, text: str) -> Iterator[JsonObject]:
        raise NotImplementedError

    def _closed(self, block: Block) -> Iterator[JsonObject]:
        raise NotImplementedError

    def _ended(self, output: RequestOutput) -> Iterator[JsonObject]:
        raise NotImplementedError

    def _still_working(self) -> JsonObject:
        raise NotImplementedError

    def _failed(self, error: ApiError) -> Iterator[JsonObject]:
        raise NotImplementedError
