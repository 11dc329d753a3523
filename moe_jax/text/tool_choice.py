"""From a conversation's tools and `tool_choice` to how its replies are read, and the grammar that they are held to."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moe_jax.errors import MoEJaxError, suggest
from moe_jax.text.chat import Chat
from moe_jax.text.control import unescape
from moe_jax.text.conversation import REASONING_FIELDS, function_of
from moe_jax.text.grammar import Grammars
from moe_jax.text.replies import ReplyForm
from moe_jax.text.reply_grammar import ReplyGrammar
from moe_jax.text.schemas import as_text, member

type Choice = str | Mapping[str, Any] | None

_WANTED = {
    "json": "JSON that fits this schema: {}",
    "json_object": "a JSON object.",
    "regex": "text that matches this pattern: {}",
    "choice": "one of these: {}",
    "grammar": "text in this grammar: {}",
}


class ToolUse(NamedTuple):
    """OpenAI's three request fields for tool calling."""

    tools: Sequence[Any] | None = None
    tool_choice: Choice = None
    parallel_tool_calls: bool = True

    @property
    def names_one(self) -> bool:
        return member(self.tool_choice, "type", str) == "function"


def with_both_options(conversation: Any, use: ToolUse, structure: Mapping[str, Any] | None) -> Any:
    """If the model may either call a tool or answer in a structure, add a message that describes the structure.

    Otherwise the model starts an answer in prose, which the grammar forbids, and so it repeats its last call.
    """
    may_answer = (
        use.tool_choice in (None, "auto") or member(use.tool_choice, "allowed_tools", dict).get("mode") == "auto"
    )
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
    chat: Chat, prompt: str, use: ToolUse, structure: Mapping[str, Any] | None, grammars: Grammars
) -> tuple[ReplyForm | None, dict[str, Any] | None]:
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
    builder = ReplyGrammar(format, grammars.control_tokens)
    endings = [] if is_required else [builder.answer(structure)]
    if functions:
        endings.append(builder.calls(functions, several=several, after_text=not (is_required or structure)))
    form = form._replace(has_grammar=True, is_structured=bool(structure))
    return form, {"grammar": builder.finish(endings, opening=opening)}


def _functions(offered: list[Mapping[str, Any]], choice: Choice) -> tuple[list[Mapping[str, Any]], bool]:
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
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools},
        }:
            return _named(offered, tools), mode == "required"
    raise MoEJaxError(
        "tool_choice must be 'auto', 'none', 'required', {'type': 'function', 'function': {'name': ...}} or "
        f"OpenAI's allowed_tools, not {choice!r}.",
        field="tool_choice",
    )


def _named(offered: list[Mapping[str, Any]], tools: Sequence[Any]) -> list[Mapping[str, Any]]:
    by_name = {str(function.get("name")): function for function in offered}
    names = dict.fromkeys(member(member(tool, "function", dict), "name", str) for tool in tools)
    for name in (name for name in names if name not in by_name):
        raise MoEJaxError(
            f"tool_choice names {name!r}, which is no tool. {suggest(name, by_name)}", field="tool_choice"
        )
    return [by_name[name] for name in names]
