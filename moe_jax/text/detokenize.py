"""Turning tokens into text as they arrive, without ever sending text that a later token would take back."""

from collections.abc import Callable, Mapping, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT = 4  # Earlier tokens kept for decoding, since they can affect a token's leading space or first character.
_MAX_WINDOW = 16


class Detokenizer:
    """Incremental detokenisation. It holds back partial characters, and text that may begin a stop string.

    Args:
        skipped: The text of tokens that `decode` leaves out. A stop string that contains one still matches it.
        answered: For a chat: takes each token, and returns how many of the text's last characters are now the reply's
            content. A stop string counts only there, not in reasoning or in a tool call.
        tags: A stop string that contains one of these counts anywhere.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        skipped: Mapping[int, str] | None = None,
        answered: Callable[[int], int] | None = None,
        tags: Sequence[str] = (),
    ) -> None:
        self._decode, self._answered = decode, answered
        self._stops = {stop: stop for stop in stops}  # From its spelling in the held text to each stop string.
        # In the held text, a lone surrogate stands for each `skipped` token, since no decoded text has one.
        named = {id: name for stop in stops for id, name in (skipped or {}).items() if name in stop}
        self._stand_ins = {id: chr(0xD800 + index) for index, id in enumerate(named)}
        self._without_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        for stop in stops if named else ():
            spelling = stop
            for id, name in named.items():
                spelling = spelling.replace(name, self._stand_ins[id])
            self._stops[spelling] = stop
        self._anywhere = {one for one, stop in self._stops.items() if any(tag in stop for tag in tags)}
        context = list(prompt[-_CONTEXT:])
        self._window = [] if decode(context).endswith(_INCOMPLETE) else context
        self._settled = len(self._window)  # Tokens at the window's start that are there only as context.
        self._read = len(decode(self._window))  # Characters of the window's text already taken.
        self._held = ""
        self.stopped: str | None = None  # The stop string that has ended the text.

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """Add a token, and return the text that is now final. Stop strings count only with `may_stop`."""
        before = len(self._held)
        self._held += self._stand_ins.get(token) or self._new_text(token)
        answer_start = len(self._held) - self._answered(token) if self._answered else 0
        text = self._up_to_stop(before, answer_start) if may_stop else None
        return (self._release() if text is None else text).translate(self._without_stand_ins)

    def at_once(self, tokens: list[int]) -> str | None:
        """Decode a whole sample in one call. Returns None if the result could differ from what `push` gives."""
        if self._stops or _INCOMPLETE in (text := self._decode(self._window + tokens)):
            return None
        return text[self._read :]

    def flush(self) -> str:
        """Return the text still held when the sample ends, with U+FFFD for a character that was cut short."""
        rest = "" if self.stopped else self._held + self._decode(self._window)[self._read :]
        return rest.translate(self._without_stand_ins)

    def _new_text(self, token: int) -> str:
        """Return the complete characters that a token adds. A short window keeps the time per token constant."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        new, self._read = whole[self._read :], max(self._read, len(whole))
        if new and whole == text:  # At a character's end, so older tokens can go.
            self._window = self._window[self._settled :]
            self._settled, self._read = len(self._window), len(self._decode(self._window))
        elif not new and not self._decode([token, token]):  # No text. Twice, as a lone space may be stripped.
            self._window.pop()
        elif len(self._window) > _MAX_WINDOW:  # In a run of invalid bytes, only the last can still be a character.
            new += text[self._read : -1]
            pending = int(len(text) > self._read)
            self._window = self._window[-_CONTEXT:]
            self._settled, self._read = 0, len(self._decode(self._window)) - pending
        return new

    def _up_to_stop(self, before: int, answer_start: int) -> str | None:
        """Return the held text before a stop string that ends after its first `before` characters, or None."""
        found = []
        for stop in self._stops:
            earliest = max(0, before + 1 - len(stop), 0 if stop in self._anywhere else answer_start)
            if (start := self._held.find(stop, earliest)) >= 0:
                found.append((start + len(stop), start, stop))
        if not found:
            return None
        _, start, stop = min(found)  # The one that is completed first wins, however the text was cut into tokens.
        self.stopped = self._stops[stop]
        return self._held[:start]

    def _release(self) -> str:
        held = self._held
        safe = next((i for i in range(len(held)) if any(s.startswith(held[i:]) for s in self._stops)), len(held))
        self._held = held[safe:]
        return held[:safe]
