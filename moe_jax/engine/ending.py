"""Stop conditions other than length: stop tokens, stop strings and the end of a grammar."""

import functools
from collections.abc import Callable

from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.text.detokenize import Detokenizer
from moe_jax.text.grammar import Matcher
from moe_jax.text.replies import ReplyForm
from moe_jax.text.tokenizer import Tokenizer


def detokenizer_for(prompt: Prompt, tokenizer: Tokenizer, kept: frozenset[int] = frozenset()) -> Detokenizer:
    """Make a prompt's detokenizer. The special tokens in `kept` stay in the text despite `skip_special_tokens`."""
    stops, reply = prompt.params.stop, prompt.reply
    named = tokenizer.special_tokens_in(stops) if prompt.params.skip_special_tokens else {}
    skipped = {id: name for id, name in named.items() if id not in kept}
    if not (stops and reply):
        return Detokenizer(_decoder(prompt, tokenizer, kept), prompt.ids, stops, skipped)
    answered, tags = (
        _answer_finder(prompt, reply, tokenizer),
        (*reply.tags, *tokenizer.special_tokens_in(stops).values()),
    )
    return Detokenizer(_decoder(prompt, tokenizer, kept), prompt.ids, stops, skipped, answered, tags)


def _decoder(prompt: Prompt, tokenizer: Tokenizer, kept: frozenset[int]) -> Callable[[list[int]], str]:
    skips, special = prompt.params.skip_special_tokens, tokenizer.special_tokens

    def decode(ids: list[int]) -> str:
        if kept and skips:
            return tokenizer.decode([id for id in ids if id in kept or id not in special], skip_special_tokens=False)
        return tokenizer.decode(ids, skip_special_tokens=skips)

    return decode


def _answer_finder(prompt: Prompt, reply: ReplyForm, tokenizer: Tokenizer) -> Callable[[int], int]:
    """Make the `answered` callback of a `Detokenizer`, with which stop strings count only in a reply's content."""
    markers, parser = reply.markers_among(tokenizer.special_tokens), reply.parser()
    text = Detokenizer(_decoder(prompt, tokenizer, markers), prompt.ids, ())

    def answered(token: int) -> int:
        parser.feed(text.push(token))
        return parser.answered

    return answered


class Ending:
    """Checks one sample's stop conditions, and holds its grammar's state.

    Attributes:
        stop_ids: Tokens that end the sample, and that are left out of its text.
        end_ids: Tokens that cannot be sampled within `min_tokens`.
        reason: The stop string, or the one of `stop_token_ids`, that ended the sample.
    """

    def __init__(self, prompt: Prompt, reader: PromptReader) -> None:
        params, tokenizer, structure = prompt.params, reader.tokenizer, prompt.params.structured_outputs
        self.end_ids = tokenizer.eos_ids.union(params.stop_token_ids)
        # Nothing but an end-of-sequence token can follow a grammar's end.
        self.stop_ids = frozenset(params.stop_token_ids) if params.ignore_eos and not structure else self.end_ids
        self._start = reader.grammars.matcher(structure) if structure else None
        self._text = detokenizer_for(prompt, tokenizer) if params.stop else None
        self._params = params
        self.reason: str | int | None = None

    @functools.cached_property
    def grammar(self) -> Matcher | None:
        """The sample's own grammar matcher. It may be large, so it is copied on first use, not while queued."""
        return self._start and self._start.deep_copy()

    def release(self) -> None:
        """Free the grammar matcher, once the sample has finished."""
        self.grammar = self._start = None

    @property
    def reads_every_token(self) -> bool:
        """Whether `stops_at` must see every token. Otherwise it need only be called for those in `stop_ids`."""
        return self.grammar is not None or self._text is not None

    def stops_at(self, token: int, generated: int) -> bool:
        """Whether the sample ends with `token`, which makes it `generated` tokens long."""
        if token in self.stop_ids:
            self.reason = token if token in self._params.stop_token_ids else None
            return True
        if self.grammar is not None:
            self.grammar.consume_token(token)
        if self._text is not None:
            self._text.push(token, may_stop=generated > self._params.min_tokens)
            self.reason = self._text.stopped
        return self.reason is not None

    def possible(self, drafts: list[int]) -> list[int]:
        """Return the draft tokens before the first that the grammar forbids."""
        return drafts if self.grammar is None else drafts[: self.grammar.validate_tokens(drafts)]
