"""Keeping users' text from becoming control tokens, which mark out a conversation's turns.

Before a template sees a string, the first character of each control token in it is replaced by an escape. So the only
control tokens in the rendered text are the template's own, and the rest is encoded as the ordinary text that it is.
"""

import functools
import re
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from moe_jax.text.tokenizer import check_unicode
from moe_jax.text.vocabulary import Located, Vocabulary

ESCAPE = "\ufdd0"  # Unicode keeps this character for programs' internal use.
_ESCAPED = re.compile(f"{ESCAPE}([0-9]+);")
_TAG = re.compile(r"</?\w+>")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these strings, the longest first, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1])), text)


class ControlTokens:
    """Escapes a template's control tokens: special tokens, and added tokens that it writes, such as turn markers."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary, added = vocabulary, vocabulary.added
        self._names = {name for name, token in added.items() if token.special or (name.strip() and name in template)}
        self.pattern = any_of(self._names)
        # The model writes tags such as <think> and <tool_call> in its replies, which come back as its messages.
        tags = {name for name in self._names if _TAG.fullmatch(name) and not added[name].special}
        self._not_in_replies = any_of({ESCAPE, *self._names} - tags - {"<think>", "</think>"})
        self._not_in_text = any_of({ESCAPE, *self._names})
        self._prefix = f"{ESCAPE}{uuid.uuid4().hex}"

    def escape(self, value: Any, *, is_reply: bool = False, trusted: bool = False) -> Any:
        """Escape every string in some JSON data, keys included. With `trusted`, control tokens are kept."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(v, is_reply=is_reply, trusted=trusted) for key, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, is_reply=is_reply, trusted=trusted) for item in value]
        if not isinstance(value, str):
            return value
        check_unicode(value)
        pattern = re.compile(ESCAPE) if trusted else self._not_in_replies if is_reply else self._not_in_text
        pieces, start = [], 0
        while found := pattern.search(value, start):
            pieces += [value[start : found.start()], f"{ESCAPE}{ord(found[0][0])};"]
            start = found.start() + 1
        return "".join([*pieces, value[start:]])

    def encodable(self, pieces: list[str]) -> tuple[list[str], Callable[[str], Located]]:
        """Return the pieces without their escapes, and an encoder that keeps escaped control tokens as text."""
        if not any(ESCAPE in piece for piece in pieces):
            return pieces, self._vocabulary.locate
        marked = (self.pattern.sub(lambda found: self._prefix + found[0], piece) for piece in pieces)
        return [unescape(piece) for piece in marked], self._locate_marked

    @functools.cached_property
    def _locate_marked(self) -> Callable[[str], Located]:
        return self._vocabulary.respelled({name: self._prefix + name for name in self._names})
