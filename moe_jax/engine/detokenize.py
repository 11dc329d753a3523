"""Turning tokens into text as they arrive, without ever sending text that a later token would take back."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT = 4  # Tokens of the prompt that are kept: a token's leading space can depend on those before it.


class Detokenizer:
    """Holds back a character until its last byte, and text for as long as it could be the start of a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        context = list(prompt[-_CONTEXT:])
        self._window = [] if decode(context).endswith(_INCOMPLETE) else context
        self._settled = len(self._window)  # Tokens at the window's start that are there only as context.
        self._read = len(decode(self._window))  # Characters of its text already taken.
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that this token makes certain."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        self._held += whole[self._read :]
        grew = len(whole) > self._read
        self._read = max(self._read, len(whole))
        if grew and whole == text:  # At a character's end, so older tokens can go, and each step stays short.
            self._window = self._window[self._settled :]
            self._settled, self._read = len(self._window), len(self._decode(self._window))
        return self._release()

    def flush(self) -> str:
        """What is still held when the sample ends, with U+FFFD for a character that was cut short."""
        return "" if self.stopped else self._held + self._decode(self._window)[self._read :]

    def _release(self) -> str:
        held = self._held
        # The stop string that is completed first wins, however the text was cut into tokens.
        if found := [(start + len(stop), start) for stop in self._stops if (start := held.find(stop)) >= 0]:
            self.stopped = True
            return held[: min(found)[1]]
        safe = next((i for i in range(len(held)) if any(s.startswith(held[i:]) for s in self._stops)), len(held))
        self._held = held[safe:]
        return held[:safe]
