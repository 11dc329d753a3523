"""The patterns by which a quantisation config names modules: shell wildcards, and regular expressions."""

import fnmatch
import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import regex

from moe_jax.errors import MoEJaxError
from moe_jax.models.families.family import Fields

_SECONDS_FOR_ONE_MATCH, _SECONDS_IN_ALL = 0.5, 10
_MOST_REPEATS = 10_000  # Compiling unrolls counted repeats, and has no time limit.


def names_in(section: Fields, *fields: str) -> list[str]:
    """The names or patterns in all of these lists."""
    found = []
    for field in fields:
        names = [] if section.get(field) is None else section[field]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise MoEJaxError(f"{field} must be a list of modules' names, such as ['lm_head'].")
        found += names
    return found


def runs_in(name: str) -> Iterator[str]:
    """Each run of whole parts of a dotted name, with the longest first."""
    parts = name.split(".")
    spans = sorted(itertools.combinations(range(len(parts) + 1), 2), key=lambda span: span[0] - span[1])
    return (".".join(parts[start:end]) for start, end in spans)


def wildcard_matcher(patterns: Sequence[str]) -> Callable[[Iterable[str]], bool]:
    """A test of whether any pattern, with shell wildcards, matches a run of whole parts of any of some dotted names.

    So a module's name covers all that is inside it, with or without a prefix, but `mlp.gate` is not `mlp.gate_proj`.
    """
    exact = {pattern for pattern in patterns if not set(pattern) & set("*?[")}
    wild = re.compile("|".join(map(fnmatch.translate, set(patterns) - exact)))
    return lambda names: any(run in exact or wild.fullmatch(run) for name in names for run in runs_in(name))


class Expressions[T]:
    """Regular expressions in order, each with a value. They come from a stranger's file, so their time is limited."""

    def __init__(self, values: Iterable[tuple[str, T]]) -> None:
        self._values = [(_compiled(pattern), value) for pattern, value in values]
        self._seconds = 0.0

    def first(self, names: Sequence[str]) -> T | None:
        """The value of the first expression that matches the start of one of the names."""
        for (pattern, value), name in itertools.product(self._values, names):
            start = time.thread_time()
            try:
                is_match = pattern.match(name, timeout=_SECONDS_FOR_ONE_MATCH, concurrent=False)
                self._seconds += time.thread_time() - start
            except TimeoutError:
                self._seconds = math.inf
            if self._seconds > _SECONDS_IN_ALL:
                raise MoEJaxError(
                    f"The regular expression {pattern.pattern[:200]!r} takes too long to match. Make it simpler, or "
                    "list the modules by name."
                )
            if is_match:
                return value
        return None


def _compiled(pattern: str) -> regex.Pattern:
    repeats = 1
    for count in re.findall(r"\{\s*(\d{1,9})", pattern):
        if (repeats := repeats * max(1, int(count))) > _MOST_REPEATS:
            raise MoEJaxError(f"The regular expression {pattern[:200]!r} has more than {_MOST_REPEATS:,} repeats.")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise MoEJaxError(f"{pattern[:200]!r} is not a regular expression: {error}.") from None
