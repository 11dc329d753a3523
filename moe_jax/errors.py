"""The package's exception, the checks that several folders share, and holding off Ctrl-C."""

import contextlib
import difflib
import math
import re
import signal
import threading
from collections.abc import Collection, Iterator
from numbers import Integral, Real

_MAX_MESSAGE = 1500


class MoEJaxError(Exception):
    """An error that the caller can put right. The message is one line, and names the value and a valid one.

    Attributes:
        field: The option that is at fault, where that is known.
    """

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*(_one_line(arg) if isinstance(arg, str) else arg for arg in args))
        self.field = field


def _one_line(message: str) -> str:
    """A printable message, cut in the middle if it is long. The cause is at its start, and the remedy at its end."""
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 3]} [...] {message[-_MAX_MESSAGE // 3 :]}"
    return printable(message)


def printable(text: object) -> str:
    """`text`, with line ends, terminal codes and lone surrogates written as escapes."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], str(text))


def suggest(value: object, valid: Collection[str]) -> str:
    """The closing sentence of a message about an unknown name."""
    close = difflib.get_close_matches(str(value)[:100], valid, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(valid)}."


def check_choice(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise MoEJaxError(f"Unknown {name} {value!r}. {suggest(value, valid)}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise MoEJaxError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise MoEJaxError(f"{name} must be a positive number such as 1.0, not {value!r}.")


def check_at_most(name: str, value: int, limit: int, minimum: int = 1) -> None:
    check_count(name, value, minimum)
    if value > limit:
        raise MoEJaxError(f"{name} must be at most {limit:,}, not {value}.")


def divisors(number: int) -> str:
    return ", ".join(str(d) for d in range(1, number + 1) if number % d == 0)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer a Ctrl-C to the end of the block. Other threads than the main one get no Ctrl-C, and need nothing."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *args: held.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
