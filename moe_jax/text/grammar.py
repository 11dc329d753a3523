"""Structured output: JSON schemas, regular expressions, choices and grammars, compiled by llguidance."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence

import llguidance
import numpy as np
import pydantic
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import check_depth
from moe_jax.text.grammar_trial import GrammarError, Trials, lark_of, start_matcher
from moe_jax.text.schemas import JsonObject, for_grammar, unwrapped
from moe_jax.text.tokenizer import Tokenizer

type Matcher = llguidance.LLMatcher

MAX_CHARACTERS = 2**18
_KINDS = ("json", "regex", "choice", "grammar", "json_object")
_KEPT = 32  # The size of the LRU caches of checked and compiled grammars.
_EFFORT = 8  # How much more work a mask may take with the model's tokens than in the trial, which has only bytes.
# If any white space were allowed, a model could write it without end.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_workers = functools.cache(llguidance.LLExecutor)  # Its threads compute many matchers' masks at once.


def read_structure(given: object) -> JsonObject | None:
    """Return a checked copy of `structured_outputs`. A schema may be a mapping, JSON text or a pydantic model."""
    if given is None:
        return None
    # vLLM's clients also send its other options, as null or false.
    if not isinstance(given, Mapping) or len(named := [k for k in given if given[k] not in (None, False)]) != 1:
        raise ValueError(f"it must be a mapping with just one of {', '.join(_KINDS)}")
    check_choice("kind of structured_outputs", kind := named[0], _KINDS)
    match kind, given[kind]:
        case "json", type() as model if issubclass(model, pydantic.BaseModel):
            value: object = model.model_json_schema()
        case ("json", str() | Mapping()) | ("regex" | "grammar", str()) | ("json_object", True):
            value = given[kind]
        case "choice", [*choices] if choices and all(isinstance(choice, str) for choice in choices):
            value = choices
        case _:
            wanted = {"json": "a schema", "choice": "a list of strings", "json_object": "true"}.get(kind, "a string")
            raise ValueError(f"{kind} must be {wanted}")
    try:
        value = json.loads(value) if kind == "json" and type(value) is str else value
        check_depth("structured_outputs", value)
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()  # Half of a surrogate pair fails here.
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{kind} is not valid JSON data ({error})") from None
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{kind} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return {kind: unwrapped(json.loads(text))}


class Grammars:
    """Checks and compiles grammars for one model's vocabulary, and caches the most recent."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        # None of these refers to `self`, so the trials' processes end as soon as this object is dropped.
        tokens = functools.cache(functools.partial(_tokens_of, tokenizer, vocab_size))
        self._control_tokens = control_tokens = functools.cache(lambda: _control_tokens_of(tokenizer, tokens()))
        trials = functools.cache(lambda: Trials(vocab_size, tokens().eos_token, control_tokens()))
        self._tried = functools.lru_cache(_KEPT)(lambda grammar: trials().run(grammar))
        self._compiled = functools.lru_cache(_KEPT)(lambda text: _compile(tokens(), json.loads(text)))

    def checked(self, structure: JsonObject) -> JsonObject:
        """Return the structure, with any GBNF as Lark. Raises if it is invalid, too costly or has a dead end."""
        ((kind, value),) = structure.items()
        with _refusing(kind):
            lark = self._tried(_whole_grammar(structure))
        return {kind: lark if kind == "grammar" else value}

    def matcher(self, structure: JsonObject) -> Matcher:
        """Return the matcher of a `checked` structure. It is shared, so feed tokens only to a `deep_copy`."""
        return self._compiled(json.dumps(structure))

    @property
    def control_tokens(self) -> dict[str, int]:
        """The added tokens that match no text in a grammar, by their names."""
        return self._control_tokens()


def make_masks(vocab_size: int, rows: int, wanted: Sequence[tuple[Matcher, int, list[int]]]) -> np.ndarray:
    """Return the token bitmask, int32 `[rows, words]`, with a bit set for each allowed token.

    Each of `wanted` is a matcher, its row, and drafts. The mask that follows each draft is in the next row.
    """
    masks = np.zeros((rows, -(-vocab_size // 32)), np.int32)
    if plain := [(matcher, row) for matcher, row, drafts in wanted if not drafts]:
        fill_next_token_bitmask_par(_workers(), plain, masks)
    if drafted := [entry for entry in wanted if entry[2]]:
        fill_next_token_bitmask_par_with_draft_tokens(_workers(), drafted, masks)
    return masks


def allows_any(matcher: Matcher, tokens: Sequence[int]) -> bool:
    """Whether the grammar allows any of these tokens next."""
    mask = np.unpackbits(np.frombuffer(matcher.deep_copy().compute_bitmask(), np.uint8), bitorder="little")
    return bool(mask[list(tokens)].any())


def fault_in(error: str) -> str:
    """Return llguidance's error without its excerpt of the grammar, which the user may not have written."""
    message = re.split(r"\n +\d+ \| |<non-verbose/>", error)[0]
    return " ".join(message.split())[:300].removesuffix(".")


def schema_rule(schema: object) -> str:
    """Return the body of a Lark rule that matches the JSON that this schema allows."""
    if isinstance(schema, Mapping) and "x-guidance" not in schema:
        schema = {**schema, "x-guidance": _ONE_LINE}
    return f"%json {json.dumps(schema, ensure_ascii=False)}"


def as_lark(structure: JsonObject) -> str:
    """The body of a Lark rule that matches what `structured_outputs` allows. A grammar must be in Lark already."""
    ((kind, value),) = structure.items()
    if kind in ("json", "json_object"):
        return schema_rule(for_grammar(value) if kind == "json" else {"type": "object"})
    if kind == "regex":
        return f"/{llguidance.regex_to_lark(value, '')}/"
    if kind == "choice":  # As one terminal, since the parser has a limit on alternatives, and the lexer has none.
        value = "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    return f"%lark {{\n{value}\n}}"


def _control_tokens_of(tokenizer: Tokenizer, tokens: llguidance.LLTokenizer) -> dict[str, int]:
    added = tokenizer.require("A grammar").added
    return {name: token.id for name, token in added.items() if tokens.is_special_token(token.id)}


def _tokens_of(tokenizer: Tokenizer, vocab_size: int) -> llguidance.LLTokenizer:
    vocabulary = tokenizer.require("structured_outputs")
    if not (eos_ids := sorted(id for id in tokenizer.eos_ids if 0 <= id < vocab_size)):
        raise MoEJaxError("structured_outputs needs an end-of-sequence token, and this model's files name none.")
    try:
        return vocabulary.for_grammars(vocab_size, eos_ids)
    except ValueError as error:
        raise MoEJaxError(f"structured_outputs cannot use this model's tokenizer: {error}.") from None


def _whole_grammar(structure: JsonObject) -> str:
    return structure["grammar"] if "grammar" in structure else f"start: {as_lark(structure)}"


def _compile(tokens: llguidance.LLTokenizer, structure: JsonObject) -> Matcher:
    with _refusing(*structure):
        return start_matcher(tokens, lark_of(_whole_grammar(structure)), effort=_EFFORT)


@contextlib.contextmanager
def _refusing(kind: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        fault = fault_in(str(error))
        fault = fault if kind == "grammar" else re.sub(r"^at \d+\(\d+\): ", "", fault)
        raise MoEJaxError(f"Invalid structured_outputs {kind}: {fault}.", field="structured_outputs") from None
