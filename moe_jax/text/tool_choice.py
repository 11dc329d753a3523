"""From a conversation's tools and `tool_choice` to how its replies are read, and the grammar that they are held to."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moe_jax.errors import MoEJaxError, suggest
from moe_jax.text.calls.nested_grammar import BraceGrammar, ElementGrammar
from moe_jax.text.calls.rules import Rules, check_size, json_types, quoted, refuse_unenforced, string_terminal, without
from moe_jax.text.chat import Chat
from moe_jax.text.conversation import REASONING_FIELDS, function_of
from moe_jax.text.grammar import Grammars, as_lark, schema_rule
from moe_jax.text.replies import ReplyForm
from moe_jax.text.reply_formats import ReplyFormat, fill
from moe_jax.text.schemas import Branch, JsonObject, Parameters, as_text, for_grammar, member, type_of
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
        if (theirs := chat.template.response_template) and not format.is_shown_by(chat.template.source):
            fields = {name: field for name, field in theirs["fields"].items() if functions or name != "tool_calls"}
            form = form._replace(response_template=theirs | {"fields": fields})
        return form, None

    if structure and not (functions or format.is_reasoning(opening) or format.frames_answers):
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
_GAP = r"/\n{1,2}/?"


class _ReplyGrammar:
    """Builds the grammar of one reply, in llguidance's Lark.

    Args:
        control_tokens: The ids of the tokens that a grammar cannot spell as text, by their names.
    """

    def __init__(self, format: ReplyFormat, control_tokens: Mapping[str, int]) -> None:
        self._format, self._writing = format, format.writing
        self._rules = Rules(control_tokens, filter(None, (format.writing.quote, format.writing.namespace)))
        self._call_starts = () if format.has_channels else format.call_starts

    def finish(self, endings: Sequence[str], *, opening: str) -> str:
        """Return the grammar of a reply that continues `opening`: any reasoning, and then one of `endings`."""
        rules, writing, before = self._rules, self._writing, ""
        gap = "" if self._format.has_channels else _GAP
        has_content = bool(writing.content_begin) and writing.content_begin in opening
        if self._format.is_reasoning(opening):
            before = self._reasoning()
        elif not (has_content or writing.reasoning_end in opening):
            before = rules.optional(writing.no_reasoning)
            if not gap or rules.starts_with_token(writing.reasoning_begin):
                block = f"({gap} {rules.literal(writing.reasoning_begin)} {self._reasoning()})"
                before = f"({block} | {before})" if before else f"{block}?"
        before += "" if has_content else f" {rules.optional(writing.content_begin)}"
        start = f"start: {before} {gap} ({' | '.join(endings)}) {rules.optional(writing.message_end)}"
        return "\n".join([start, *rules.lines])

    def answer(self, structure: JsonObject | None) -> str:
        """Return the rule of an answer in `structure`, or with None, of any text that does not start a call."""
        rules, writing = self._rules, self._writing
        body = rules.add(self._free_text(), "TEXT") if structure is None else as_lark(structure)
        return f"{rules.literal(writing.answer_begin)} {rules.add(body)} {rules.optional(writing.content_end)}"

    def calls(self, functions: Sequence[Mapping[str, object]], *, several: bool, after_text: bool) -> str:
        check_size(len(json.dumps([function.get("parameters") for function in functions], default=str)))
        rules, writing, firsts = self._rules, self._writing, []
        start, rest = writing.call.split("NAME")
        call = rules.add(" | ".join(self._call("NAME" + rest, function) for function in functions))
        for begin in dict.fromkeys((writing.content_end + writing.begin, writing.begin, *writing.other_begins)):
            whole = begin + start
            if after_text and (tag := any_of(self._call_starts).search(whole)):
                text = rules.until(self._free_text(), whole[: tag.end()])
                firsts.append(f"{text} {rules.literal(whole[tag.end() :])}")
            else:
                firsts.append(rules.literal(whole))
        if after_text and (untagged := self._format.untagged):
            firsts.append(rules.literal(untagged[: untagged.index(start[0])] + start))
        grammar = f"({' | '.join(firsts)}) {call}"
        if several and writing.between is not None:
            between = rules.literal(writing.between + start) if writing.between else f"{_GAP} {rules.literal(start)}"
            grammar += f" ({between} {call})*"
        return f"{grammar} {rules.literal(writing.end)}"

    def _free_text(self) -> str:
        """Return a terminal for text in which the parser finds no call."""
        text = self._rules.free_text(self._call_starts)
        if untagged := self._format.untagged:
            return rf"({text}) & ~(/[\s\x1c-\x1f]*/ {quoted(untagged)} /(?s:.*)/)"
        return text

    def _reasoning(self) -> str:
        format, end = self._format, self._writing.reasoning_end
        ends = [tag for tag in format.tags(has_tools=False) if tag.startswith("<|")] if format.has_channels else [end]
        return self._rules.until(self._rules.free_text(ends), end)

    def _call(self, form: str, function: Mapping[str, object]) -> str:
        """Return the rule of a call to one function, from the function's name on."""
        rules, writing = self._rules, self._writing
        name, schema = function.get("name"), function.get("parameters") or _NO_PARAMETERS
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise MoEJaxError(f"A tool's name must be letters, digits, '_', '.' and '-', not {name!r}.", field="tools")
        parameters = Parameters(schema)
        if not isinstance(schema, Mapping) or not (roots := [one for one in parameters.roots if "object" in one.types]):
            raise MoEJaxError(f"The parameters of the tool {name!r} must be an object's JSON schema.", field="tools")
        before, after = form.split("ARGUMENTS")
        if writing.quote:
            arguments = BraceGrammar(rules, parameters, writing.quote).arguments(roots)
        elif writing.namespace:
            arguments = ElementGrammar(rules, parameters, writing.namespace).arguments(roots)
        elif writing.parameter:
            arguments = " | ".join(self._parameters(parameters, root) or '""' for root in roots)
        else:
            is_object = all(root.types == {"object"} for root in parameters.roots)
            as_object = schema if is_object else {**schema, "type": "object", "nullable": False}
            arguments = schema_rule(for_grammar(as_object))
        head = " /[0-9]{1,3}/ ".join(rules.literal(fill(part, {"NAME": name})) for part in before.split("INDEX"))
        return f"{head} {rules.add(arguments)} {rules.literal(after)}"

    def _parameters(self, parameters: Parameters, root: Branch) -> str:
        """Return the rule of a call's tagged parameters, in the order in which the model has read them."""
        refuse_unenforced(root)
        rules, required = [], set(root.required)
        for key in sorted(root.keys) if self._format.sorts_schemas else root.keys:
            if options := self._parameter(key, parameters, parameters.schema_of(key, root)):
                rules.append(self._rules.add(" | ".join(options)) + ("" if key in required else "?"))
            elif key in required:
                raise MoEJaxError(f"No value can be written for the parameter {key!r} of a tool.", field="tools")
        return " ".join(rules)

    def _parameter(self, key: str, parameters: Parameters, schema: JsonObject) -> list[str]:
        """List a parameter's alternatives. `Parameters.value` reads each as a value that the schema allows."""
        rules, writing, branches = self._rules, self._writing, parameters.branches(schema)
        head, after = functools.partial(writing.parameter_head, key), str(writing.parameter).split("VALUE")[1]
        if not (found := re.fullmatch(f"{self._format.key}\n?", head("null"))) or writing.read_key(found["key"]) != key:
            raise MoEJaxError(f"This model's calls cannot have a parameter named {key!r}.", field="tools")
        choices = [one for branch in branches for one in branch.choices or ()]
        unlisted = [branch for branch in branches if branch.choices is None]
        types = {type for branch in unlisted for type in branch.types}
        choices += [None] * ("null" in types) + [True, False] * ("boolean" in types)
        as_json = json_types(unlisted, strings_are_marked=bool(writing.string_parameter))

        # Values share a rule if the same text comes before them, which in some formats names their type.
        terminals, json_values = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for branch in (branch for branch in unlisted if "string" in branch.types):
            terminals[head("string")].append(string_terminal(branch, () if writing.string_parameter else as_json))
        for one in choices:
            terminals[head(type_of(one))].append(quoted(as_text(one)))
        for type in sorted(as_json):
            json_values[head(type)].append(type)

        options = []
        for before, values in terminals.items():
            value = f"({' | '.join(values)}) & {without(writing.parameter_tags)}"
            options.append(f"{rules.literal(before)} {rules.until(value, after)}")
        for before, own_types in json_values.items():
            whole = parameters.self_contained({"allOf": [*schema["allOf"], {"type": own_types}]})
            options.append(f"{rules.literal(before)} {rules.add(schema_rule(whole))} {rules.literal(after)}")
        return options
