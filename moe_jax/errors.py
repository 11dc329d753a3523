"""The package's exception, and the checks that several folders share."""

import difflib
from collections.abc import Collection
from numbers import Integral


class MoEJaxError(Exception):
    """Something that the caller can put right. The message names the value and a valid one."""


def suggest(value: object, valid: Collection[str]) -> str:
    """The closing sentence of a message about an unknown name."""
    close = difflib.get_close_matches(str(value), valid, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(valid)}."


def check_choice(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise MoEJaxError(f"Unknown {name} {value!r}. {suggest(value, valid)}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise MoEJaxError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def divisors(number: int) -> str:
    return ", ".join(str(d) for d in range(1, number + 1) if number % d == 0)
