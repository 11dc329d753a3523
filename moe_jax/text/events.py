"""A reply as a series of events, in the order in which the model wrote it. Every protocol is written from these."""

import dataclasses
import itertools
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Reasoning:
    """More of the reasoning."""

    text: str


@dataclasses.dataclass(frozen=True)
class Content:
    """More of the answer."""

    text: str


@dataclasses.dataclass(frozen=True)
class CallStart:
    """A tool call begins. Only its `Arguments` come between this and its `CallEnd`."""

    id: str
    name: str


@dataclasses.dataclass(frozen=True)
class Arguments:
    """More of a call's arguments, as JSON. No piece ends inside an escape."""

    text: str


@dataclasses.dataclass(frozen=True)
class CallEnd:
    """A tool call ends. If it was cut short or could not be read, its arguments lack their end, so are not JSON."""

    is_whole: bool


type Event = Reasoning | Content | CallStart | Arguments | CallEnd


def joined(events: Iterable[Event]) -> list[Event]:
    """Join the neighbouring texts of one kind, and drop the empty ones."""
    result: list[Event] = []
    for kind, run in itertools.groupby((event for event in events if getattr(event, "text", True)), type):
        if issubclass(kind, Reasoning | Content | Arguments):
            result.append(kind("".join(getattr(event, "text", "") for event in run)))
        else:
            result += run
    return result
