"""Writing a grammar in llguidance's Lark: its rules, text among control tokens, and strings that have no escapes."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence

import llguidance

from moe_jax.errors import MoEJaxError
from moe_jax.text.grammar import MAX_CHARACTERS
from moe_jax.text.schemas import CONSTRAINTS, Branch
from moe_jax.text.tokenizer import any_of

_ANY_TEXT = "/(?s:.*)/"
_NUMBER = ("[-0-9]", "[-+.0-9eE]*")
# How JSON of each type starts, and what can follow that.
_JSON_TEXT = {"integer": _NUMBER, "number": _NUMBER, "array": (r"\[", r"(?s:.*)\]"), "object": (r"\{", r"(?s:.*)\}")}
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]{1,4}"
_IPV6 = "|".join(  # All eight groups, or `::` with at most seven around it.
    [f"{_HEX}(:{_HEX}){{7}}", f"::({_HEX}(:{_HEX}){{0,6}})?", f"({_HEX}:){{7}}:"]
    + [f"({_HEX}:){{{count}}}:({_HEX}(:{_HEX}){{0,{6 - count}}})?" for count in range(1, 7)]
)
_LABEL = "[a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_IN_URI = "([-a-zA-Z0-9._~!$&'()*+,;=]|%[0-9a-fA-F]{2})"
_AUTHORITY = rf"(({_IN_URI}|:)*@)?({_IN_URI}*|\[({_IPV6})\])(:[0-9]*)?"
_PATH, _QUERY = rf"({_IN_URI}|[:@\/])*", rf"({_IN_URI}|[:@\/?])*"
_AFTER_SCHEME = rf"\/\/{_AUTHORITY}(\/{_PATH})?|\/?(({_IN_URI}|[:@]){_PATH})?"
# The formats that llguidance enforces in JSON. It refuses any other, and so does a grammar for unquoted values.
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": _IPV6,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "uri": rf"[a-zA-Z][-+.a-zA-Z0-9]*:({_AFTER_SCHEME})(\?{_QUERY})?(#{_QUERY})?",
    "email": r"[-+_a-zA-Z0-9]+(\.[-+_a-zA-Z0-9]+)*@[-a-zA-Z0-9]+(\.[-a-zA-Z0-9]+)+",
}
_UNENFORCED = ("not", "if", "dependentRequired", "dependentSchemas", "propertyNames", "minProperties", "maxProperties")


class Rules:
    """The rules of one grammar, as they are added.

    Args:
        control_tokens: The ids of the tokens that a grammar cannot spell as text, by their names.
        marks: Texts that are always terminals of their own. The lexer takes the longest terminal and cannot backtrack,
            so a longer one that starts with a mark would hide the mark.
    """

    def __init__(self, control_tokens: Mapping[str, int], marks: Iterable[str] = ()) -> None:
        self.lines, self._size, self._numbers = list[str](), 0, itertools.count()
        self._tokens, self._at_tokens = control_tokens, re.compile(f"({any_of(control_tokens).pattern})")
        self._at_marks = re.compile(f"({any_of({*control_tokens, *marks}).pattern})")

    def new_name(self, kind: str = "rule") -> str:
        """In Lark, a name in capitals makes a rule a terminal."""
        return f"{kind}{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        check_size(self._size)
        self.lines.append(f"{name}: {body}")

    def add(self, body: str, kind: str = "rule") -> str:
        """Define a rule, and return its name."""
        self.define(name := self.new_name(kind), body)
        return name

    def literal(self, text: str) -> str:
        pieces = filter(None, self._at_marks.split(text))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else quoted(piece) for piece in pieces)

    def optional(self, text: str) -> str:
        return f"({self.literal(text)})?" if text else ""

    def until(self, text: str, marker: str) -> str:
        """Match terminal `text`, then `marker`. The lexer cannot backtrack, so the marker's text joins the terminal."""
        spelled, *rest = self._at_tokens.split(marker)
        terminal = self.add(f"({text}) {quoted(spelled)}" if spelled else text, "TEXT")
        return f"{terminal} {self.literal(''.join(rest))}"

    def starts_with_token(self, tag: str) -> bool:
        return bool(self._at_tokens.match(tag))

    def free_text(self, tags: Sequence[str]) -> str:
        """Return a terminal for text without these tags. Control tokens match no text, so need no slow exclusion."""
        return without([tag for tag in tags if not self.starts_with_token(tag)])


def json_types(unlisted: Sequence[Branch], *, strings_are_marked: bool) -> set[str]:
    """Return the types for which a value with no quotes needs JSON's grammar, of branches that list no values."""
    types = {type for branch in unlisted for type in branch.types} & _JSON_TEXT.keys()
    if strings_are_marked or not any(branch.allows_every("string") for branch in unlisted):
        return types
    # Any text is then valid, whichever type it is read as.
    return types - {type for type in types for branch in unlisted if branch.allows_every(type)}


def string_terminal(branch: Branch, other_types: Iterable[str]) -> str:
    """Return a terminal for the branch's strings, except those that would be read as one of `other_types`."""
    refuse_unenforced(branch)
    shortest, longest, patterns, formats = map(branch.values_of, CONSTRAINTS["string"])
    if not all(type(length) is int and length >= 0 for length in shortest + longest):
        raise MoEJaxError("A tool's minLength and maxLength must be whole numbers.", field="tools")
    terms = [f"/(?s:.{{{max(shortest, default=0)},{min(longest, default='')}}})/"]
    for pattern in map(str, patterns):  # A schema's pattern may match anywhere.
        whole = f"{'(?s:.*)' * (not pattern.startswith('^'))}(?:{pattern}){'(?s:.*)' * (not pattern.endswith('$'))}"
        terms.append(f"/{llguidance.regex_to_lark(whole, 'dw')}/")
    for name in map(str, formats):
        if name not in _STRING_FORMATS:
            known = ", ".join(_STRING_FORMATS)
            message = f"A grammar cannot enforce the format {name!r}. Give a 'pattern', or one of {known}."
            raise MoEJaxError(message, field="tools")
        terms.append(f"/{_STRING_FORMATS[name]}/")
    has_shape = len(terms) > 1
    for start, rest in sorted({_JSON_TEXT[type] for type in other_types}):
        # The lexer never backtracks, so free text must differ from JSON at its first character.
        terms.append(rf"~/\s*{start}{rest}\s*/" if has_shape else rf"~/\s*{start}(?s:.*)/")
    return f"({' & '.join(terms)})"


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise MoEJaxError(f"The tools make a grammar of more than {MAX_CHARACTERS:,} characters.", field="tools")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(tags: Sequence[str]) -> str:
    """Return a terminal for any text that contains none of these tags."""
    if not tags:
        return _ANY_TEXT
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} ({' | '.join(map(quoted, tags))}) {_ANY_TEXT})"


def refuse_unenforced(branch: Branch, *others: str) -> None:
    """Raise if the branch has a keyword that no grammar here enforces, or sets one of `others`."""
    for keyword in (*filter(branch.values_of, _UNENFORCED), *(one for one in others if any(branch.values_of(one)))):
        raise MoEJaxError(f"A grammar for this model's calls cannot enforce {keyword!r}.", field="tools")
