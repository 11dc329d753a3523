"""From a conversation's tools and `tool_choice` to how its replies are read, and the grammar that they are held to."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import llguidance

from moe_jax.errors import MoEJaxError, suggest
from moe_jax.text.chat import Chat
from moe_jax.text.conversation import REASONING_FIELDS, function_of
from moe_jax.text.grammar import MAX_CHARACTERS, Grammars, as_lark, schema_rule
from moe_jax.text.replies import ReplyForm
from moe_jax.text.reply_formats import ReplyFormat, fill
from moe_jax.text.schemas import CONSTRAINTS, Branch, JsonObject, Parameters, as_text, for_grammar, member
from moe_jax.text.tokenizer import any_of, unescape

type ToolChoice = str | Mapping[str, object] | None

_WANTED = {
    "json": "JSON that fits this schema: {}",
    "json_object": "a JSON object.",
    "regex": "text that matches this pattern: {}",
    "choice": "one of these: {}",
    "grammar": "text in this grammar: {}",
}


class ToolUse(NamedTuple):
    """OpenAI's three request fields for tool calling."""

    tools: Sequence[object] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True

    @property
    def names_one(self) -> bool:
        return member(self.tool_choice, "type", str) == "function"


def with_both_options(conversation: object, use: ToolUse, structure: JsonObject | None) -> object:
    """If the model may either call a tool or answer in a structure, add a message that describes the structure.

    Otherwise the model starts an answer in prose, which the grammar forbids, and so it repeats its last call.
    """
    mode = member(use.tool_choice, "allowed_tools", dict).get("mode")
    may_answer = use.tool_choice in (None, "auto") or mode == "auto"
    if not (structure and use.tools and may_answer and isinstance(conversation, list | tuple) and conversation):
        return conversation
    ((kind, value),) = structure.items()
    note = f"Call a function if you need one. Otherwise answer with only {_WANTED[kind].format(as_text(value))}"
    # Small models heed only the last user message, but adding one makes templates drop the earlier reasoning.
    has_reasoning = any(member(message, field, str) for message in conversation for field in REASONING_FIELDS)
    if has_reasoning or member(conversation[-1], "role", str) == "assistant":
        return [{"role": "system", "content": note}, *conversation]
    return [*conversation, {"role": "user", "content": note}]


def plan_reply(
    chat: Chat, prompt: str, use: ToolUse, structure: JsonObject | None, grammars: Grammars
) -> tuple[ReplyForm | None, JsonObject | None]:
    """Return the reply's form, or None if it is all content, and its `structured_outputs`. `prompt` is rendered."""
    format, opening = chat.template.reply_format, unescape(chat.template.reply_format.opening(prompt))
    offered = [function_of(tool) for tool in chat.tools or ()]
    functions, is_required = _functions(offered, use.tool_choice)
    if not isinstance(use.parallel_tool_calls, bool):
        raise MoEJaxError("parallel_tool_calls must be true or false.", field="parallel_tool_calls")
    several = use.parallel_tool_calls and not use.names_one
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    form = ReplyForm(format.title, opening, schemas, None if several else 1)
    is_narrowed = 0 < len(functions) < len(offered)
    if not (structure or is_required or is_narrowed or any(function.get("strict") for function in functions)):
        if (theirs := chat.template.response_template) and format.marker not in chat.template.source:
            fields = {name: field for name, field in theirs["fields"].items() if functions or name != "tool_calls"}
            form = form._replace(response_template=theirs | {"fields": fields})
        return form, None

    if structure and not (functions or format.is_reasoning(opening) or format.has_channels):
        return None, dict(structure)
    builder = _ReplyGrammar(format, grammars.control_tokens)
    endings = [] if is_required else [builder.answer(structure)]
    if functions:
        endings.append(builder.calls(functions, several=several, after_text=not (is_required or structure)))
    form = form._replace(has_grammar=True, is_structured=bool(structure))
    return form, {"grammar": builder.finish(endings, opening=opening)}


def _functions(offered: list[Mapping[str, object]], choice: ToolChoice) -> tuple[list[Mapping[str, object]], bool]:
    """Return the functions that `tool_choice` allows, and whether it requires a call."""
    match choice:
        case None | "auto":
            return offered, False
        case "none":
            return [], False
        case "required" | {"type": "function" | "allowed_tools"} if not offered:
            raise MoEJaxError("tool_choice asks for a call, but there are no tools.", field="tool_choice")
        case "required":
            return offered, True
        case {"type": "function", "function": {"name": str()}}:
            return _named(offered, [choice]), True
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as own}}:
            return _named(offered, own), mode == "required"
    raise MoEJaxError(
        "tool_choice must be 'auto', 'none', 'required', {'type': 'function', 'function': {'name': ...}} or "
        f"OpenAI's allowed_tools, not {choice!r}.",
        field="tool_choice",
    )


def _named(offered: list[Mapping[str, object]], tools: Sequence[object]) -> list[Mapping[str, object]]:
    by_name = {str(function.get("name")): function for function in offered}
    names = dict.fromkeys(member(member(tool, "function", dict), "name", str) for tool in tools)
    for name in (name for name in names if name not in by_name):
        raise MoEJaxError(
            f"tool_choice names {name!r}, which is no tool. {suggest(name, by_name)}", field="tool_choice"
        )
    return [by_name[name] for name in names]


_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/\n{1,2}/?"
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


class _ReplyGrammar:
    """Builds the grammar of one reply, in llguidance's Lark.

    Args:
        control_tokens: The ids of the tokens that a grammar cannot spell as text, by their names.
    """

    def __init__(self, format: ReplyFormat, control_tokens: Mapping[str, int]) -> None:
        self._format, self._writing, self._tokens = format, format.writing, control_tokens
        self._splitter = re.compile(f"({any_of(control_tokens).pattern})")
        self._rules, self._size = list[str](), 0
        self._call_starts = () if format.has_channels else format.call_starts

    def finish(self, endings: Sequence[str], *, opening: str) -> str:
        """Return the grammar of a reply that continues `opening`: any reasoning, and then one of `endings`."""
        writing, before = self._writing, ""
        gap = "" if self._format.has_channels else _GAP
        if self._format.is_reasoning(opening):
            before = self._reasoning()
        elif writing.reasoning_begin not in opening and (not gap or writing.reasoning_begin in self._tokens):
            before = f"({gap} {self._literal(writing.reasoning_begin)} {self._reasoning()})?"
        return "\n".join([f"start: {before} {gap} ({' | '.join(endings)})", *self._rules])

    def answer(self, structure: JsonObject | None) -> str:
        """Return the rule of an answer in `structure`, or with None, of any text that does not start a call."""
        body = self._rule(self._free_text(self._call_starts), "TEXT") if structure is None else as_lark(structure)
        return f"{self._literal(self._writing.answer_begin)} {self._rule(body)}"

    def calls(self, functions: Sequence[Mapping[str, object]], *, several: bool, after_text: bool) -> str:
        _check_size(len(json.dumps([function.get("parameters") for function in functions], default=str)))
        writing, firsts = self._writing, []
        start, rest = writing.call.split("NAME")
        call = self._rule(" | ".join(self._call("NAME" + rest, function) for function in functions))
        for begin in (writing.begin, *writing.other_begins):
            whole = begin + start
            if after_text and (tag := any_of(self._call_starts).match(whole)):
                text = self._until(self._free_text(self._call_starts), tag[0])
                firsts.append(f"{text} {self._literal(whole[tag.end() :])}")
            else:
                firsts.append(self._literal(whole))
        grammar = f"({' | '.join(firsts)}) {call}"
        if several and writing.between is not None:
            between = self._literal(writing.between + start) if writing.between else f"{_GAP} {self._literal(start)}"
            grammar += f" ({between} {call})*"
        return f"{grammar} {self._literal(writing.end)}"

    def _free_text(self, tags: Sequence[str]) -> str:
        """Return a terminal for text without these tags. Control tokens match no text, so need no slow exclusion."""
        return _without([tag for tag in tags if tag not in self._tokens])

    def _reasoning(self) -> str:
        format, end = self._format, self._writing.reasoning_end
        ends = [tag for tag in format.tags(has_tools=False) if tag.startswith("<|")] if format.has_channels else [end]
        return self._until(self._free_text(ends), end)

    def _call(self, form: str, function: Mapping[str, object]) -> str:
        """Return the rule of a call to one function, from the function's name on."""
        name, schema = function.get("name"), function.get("parameters") or _NO_PARAMETERS
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise MoEJaxError(f"A tool's name must be letters, digits, '_', '.' and '-', not {name!r}.", field="tools")
        parameters = Parameters(schema)
        if not isinstance(schema, Mapping) or not (roots := [one for one in parameters.roots if "object" in one.types]):
            raise MoEJaxError(f"The parameters of the tool {name!r} must be an object's JSON schema.", field="tools")
        before, after = form.split("ARGUMENTS")
        head = " /[0-9]{1,3}/ ".join(self._literal(fill(part, {"NAME": name})) for part in before.split("INDEX"))
        if self._writing.parameter is None:
            is_object = all(root.types == {"object"} for root in parameters.roots)
            as_object = schema if is_object else {**schema, "type": "object", "nullable": False}
            arguments = schema_rule(for_grammar(as_object))
        else:
            arguments = " | ".join(self._parameters(parameters, root) or '""' for root in roots)
        return f"{head} {self._rule(arguments)} {self._literal(after)}"

    def _parameters(self, parameters: Parameters, root: Branch) -> str:
        """Return the rule of a call's tagged parameters, in the schema's order."""
        _refuse_unenforced(root)
        required = dict.fromkeys(str(key) for part in root.parts for key in member(part, "required", list))
        keys = dict.fromkeys(key for part in root.parts for key in member(part, "properties", dict)) | required
        rules = []
        for key in keys:
            if options := self._parameter(key, parameters, parameters.schema_of(key, root)):
                rules.append(self._rule(" | ".join(options)) + ("" if key in required else "?"))
            elif key in required:
                raise MoEJaxError(f"No value can be written for the parameter {key!r} of a tool.", field="tools")
        return " ".join(rules)

    def _parameter(self, key: str, parameters: Parameters, schema: JsonObject) -> list[str]:
        """List a parameter's alternatives. `Parameters.value` reads each as a value that the schema allows."""
        writing, branches = self._writing, parameters.branches(schema)
        before, after = str(writing.parameter).split("VALUE")
        if not (found := re.fullmatch(f"{self._format.key}\n?", fill(before, {"KEY": key}))) or found["key"] != key:
            raise MoEJaxError(f"This model's calls cannot have a parameter named {key!r}.", field="tools")
        choices = [one for branch in branches for one in branch.choices or ()]
        unlisted = [branch for branch in branches if branch.choices is None]
        strings = [branch for branch in unlisted if "string" in branch.types]
        types = {type for branch in unlisted for type in branch.types}
        choices += [None] * ("null" in types) + [True, False] * ("boolean" in types)
        as_json = types & _JSON_TEXT.keys()
        if not writing.string_parameter and any(branch.allows_every("string") for branch in strings):
            # Any text is then valid, whichever type it is read as.
            as_json -= {type for type in as_json for branch in unlisted if branch.allows_every(type)}

        texts = [self._string(branch, () if writing.string_parameter else as_json) for branch in strings]
        texts += [_quoted(one) for one in choices if isinstance(one, str)]
        words = [_quoted(as_text(one)) for one in choices if not isinstance(one, str)]
        groups = [(writing.string_parameter, texts), (before, words)] if writing.string_parameter else []
        options = []
        for form, values in groups or [(before, texts + words)]:
            if values:
                value = f"({' | '.join(values)}) & {_without(writing.parameter_tags)}"
                head = self._literal(fill(form.split("VALUE")[0], {"KEY": key}))
                options.append(f"{head} {self._until(value, after)}")
        if as_json:
            whole = parameters.self_contained({"allOf": [*schema["allOf"], {"type": sorted(as_json)}]})
            head = self._literal(fill(before, {"KEY": key}))
            options.append(f"{head} {self._rule(schema_rule(whole))} {self._literal(after)}")
        return options

    def _string(self, branch: Branch, other_types: Iterable[str]) -> str:
        """Return a terminal for the branch's strings, except those that would be read as one of `other_types`."""
        _refuse_unenforced(branch)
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

    def _until(self, text: str, marker: str) -> str:
        """Match terminal `text`, then `marker`. The lexer cannot backtrack, so the marker's text joins the terminal."""
        spelled, *rest = self._splitter.split(marker)
        terminal = self._rule(f"({text}) {_quoted(spelled)}" if spelled else text, "TEXT")
        return f"{terminal} {self._literal(''.join(rest))}"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._splitter.split(text))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else _quoted(piece) for piece in pieces)

    def _rule(self, body: str, kind: str = "rule") -> str:
        """Define a rule, and return its name. In Lark, a name in capitals makes it a terminal."""
        self._size += len(body)
        _check_size(self._size)
        self._rules.append(f"{(name := f'{kind}{len(self._rules)}')}: {body}")
        return name


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise MoEJaxError(f"The tools make a grammar of more than {MAX_CHARACTERS:,} characters.", field="tools")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without(tags: Sequence[str]) -> str:
    """Return a terminal for any text that contains none of these tags."""
    if not tags:
        return _ANY_TEXT
    return f"{_ANY_TEXT} & ~({_ANY_TEXT} ({' | '.join(map(_quoted, tags))}) {_ANY_TEXT})"


def _refuse_unenforced(branch: Branch) -> None:
    for keyword in filter(branch.values_of, _UNENFORCED):
        raise MoEJaxError(f"A grammar for this model's calls cannot enforce {keyword!r}.", field="tools")
