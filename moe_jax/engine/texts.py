"""A sample's text and its reply's parts, from its tokens: all at once, or as they come."""

import hashlib

from moe_jax.engine.ending import detokenizer_for
from moe_jax.engine.request import Request
from moe_jax.text.replies import Parts
from moe_jax.text.tokenizer import Tokenizer


class SampleText:
    """Detokenises one sample, and parses its reasoning and tool calls."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._request, prompt, self._read = request, request.prompt, 0
        self._detokenizers, self._parser = [detokenizer_for(prompt, tokenizer)], None
        if prompt.reply is not None:
            name = hashlib.sha256(repr((prompt.ids, request.sample)).encode()).hexdigest()
            self._parser = prompt.reply.parser(name)
            markers = prompt.reply.markers_among(tokenizer.special_tokens)
            if markers and prompt.params.skip_special_tokens:  # The parser needs a text with the markers in it.
                self._detokenizers.append(detokenizer_for(prompt, tokenizer, markers))

    def read(self, generated: int, *, ends: bool) -> tuple[str, Parts]:
        """Return the new text and reply parts, from where the last call stopped up to `generated` tokens."""
        request, first = self._request, len(self._request.prompt.ids)
        tokens = request.tokens[first + self._read : first + generated]
        if has_stop_token := bool(tokens) and tokens[-1] in request.ending.stop_ids:
            tokens.pop()
        texts = []
        for detokenizer in self._detokenizers:
            text = detokenizer.at_once(tokens) if ends and not self._read else None
            if text is None:
                may_stop_from = request.params.min_tokens - self._read
                text = "".join(detokenizer.push(token, may_stop=i >= may_stop_from) for i, token in enumerate(tokens))
                text += detokenizer.flush() if ends else ""
            texts.append(text)
        self._read = generated
        if self._parser is None:
            return texts[0], Parts(content=texts[0])
        return texts[0], self._parser.feed(texts[-1], ends=ends, is_cut=not has_stop_token)
