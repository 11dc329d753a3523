"""The formats of a data set's rows (messages, Alpaca, ShareGPT and others), read as text, tokens or conversations."""

import collections
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from moe_jax.errors import MoEJaxError, suggest
from moe_jax.files import parse_json
from moe_jax.text.conversation import Message, plain_role

type DataRow = dict[str, Any]

TEMPLATE_KEYS = ("system", "tools", "chat_template_kwargs")
_CHAT_KEYS = (*TEMPLATE_KEYS, "label", "kto_tag")
# The keys by which OpenAI, axolotl, ms-swift, slime and torchtune mark a message, and the value that has it trained.
MARKS = dict.fromkeys(["weight", "train", "training", "loss", "loss_mask", "step_loss_mask"], True) | {"masked": False}
_TOKEN_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")
_NO_LABEL = -100
_FALSE, _TRUE = ("0", "0.0", "false"), ("1", "1.0", "true")
_SPEAKERS = {
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "assistant", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "tool"], "tool"),
    "system": "system",
}


class RowConversation(NamedTuple):
    """A data row read as chat messages, with its tools and its arguments for the chat template.

    Attributes:
        name: The keys of the row that it came from, for error messages.
        untrained: The indices of the messages that are context only, even if they are answers.
    """

    name: str
    messages: list[Message]
    tools: Any
    template_arguments: Any
    untrained: frozenset[int]


class RowTokens(NamedTuple):
    """A data row of token ids. `targets` marks those to predict; with None, all are predicted."""

    ids: list[int]
    targets: list[bool] | None


class RowLayout(NamedTuple):
    """One format of data rows, and its reader. A row has this format if it has all of `keys`."""

    name: str
    keys: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[DataRow], str | RowTokens | RowConversation]


def layout_of(row: DataRow, *, raw: bool = False) -> RowLayout:
    """A row's format. `messages` and `token_ids` win, since data sets usually derive them from their other keys.

    `text` does not show which part is the answer, so it counts only if nothing else does, or `raw` rules out chat.
    """
    for layouts in (_PLAIN, _OTHERS, (TEXT,)):
        found = [layout for layout in layouts if all(row.get(key) is not None for key in layout.keys)]
        if len(found) > 1:
            raise MoEJaxError(f"The row has {_keys(found[0])}, and also {_keys(found[1])}. Keep one of them.")
        if found:
            needs_template = found[0] not in (PROMPT_AND_COMPLETION, _TOKEN_IDS)
            return TEXT if raw and needs_template and row.get("text") is not None else found[0]
    keys = ", ".join(f"{key!r}{' (null)' if value is None else ''}" for key, value in row.items())
    hint = " To train on preference pairs, give finetune --objective dpo." if "chosen" in row else ""
    raise MoEJaxError(
        f"The row's layout is not recognised. Its keys are: {keys or 'none'}. "
        f"A row needs one of: {'; '.join(map(_keys, (TEXT, *_PLAIN, *_OTHERS)))}.{hint}"
    )


def is_marked_bad(row: DataRow, layout: RowLayout) -> bool:
    """Whether the row is marked as not to be trained: by a `weight` of 0, or in a chat by KTO's false `label`."""
    for key in ("label", "kto_tag") if "label" in layout.optional else ():
        if (word := str(row.get(key)).strip().lower()) == "false":
            return True
        if word in _FALSE:
            raise MoEJaxError(
                f"{key!r} is 0, which may mark a bad answer or name a class. Write false to leave such rows out, or "
                "rename the key to train on them."
            )
    return is_weightless(row)


def is_weightless(row: DataRow) -> bool:
    return str(row.get("weight")).strip().lower() in _FALSE


def _as_flag(name: str, value: object) -> bool:
    if (word := str(value).strip().lower()) not in _FALSE + _TRUE:
        raise MoEJaxError(f"{name} must be 0 or 1, or false or true, not {value!r}.")
    return word in _TRUE


def _structured(row: DataRow, key: str) -> Any:
    """The row's list or object under `key`, parsed if a table holds it as a string of JSON."""
    if isinstance(value := row.get(key), str):
        return parse_json(value, repr(key)) if value.strip() else None
    return value


def _objects(row: DataRow, key: str) -> Any:
    """The row's list under `key`, as `_structured` gives it, with any items that are JSON strings parsed too."""
    if not isinstance(items := _structured(row, key), list):
        return items
    return [parse_json(item, f"An item of {key!r}") if isinstance(item, str) else item for item in items]


def _keys(layout: RowLayout) -> str:
    return " and ".join(map(repr, layout.keys))


def _string(row: DataRow, key: str) -> str:
    """The row's string under `key`, or an empty one."""
    if not isinstance(value := row.get(key), str | None):
        raise MoEJaxError(f"{key!r} must be a string, not {value!r}.")
    return value or ""


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def conversation_of(name: str, messages: list[Message], row: DataRow, context: int = 0) -> RowConversation:
    """A `RowConversation` in which the first `context` messages, and those marked so, are not trained."""
    system = _system(row, messages)
    untrained = frozenset(
        index
        for index, message in enumerate(messages, len(system))
        if index < len(system) + context or not _is_trained(message, index)
    )
    tools, arguments = _objects(row, "tools"), _structured(row, "chat_template_kwargs")
    return RowConversation(name, system + messages, tools, arguments, untrained)


def _is_trained(message: Message, index: int) -> bool:
    given = [key for key in MARKS if message.get(key) is not None]
    return all(_as_flag(f"Message {index}'s {key!r}", message[key]) == MARKS[key] for key in given)


def is_messages(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in value)


def _system(row: DataRow, messages: list[Message]) -> list[Message]:
    """The message that the row's `system` puts before these, if any."""
    if not (system := _string(row, "system")):
        return []
    if not messages or plain_role(messages[0]["role"]) != "system":
        return [_message("system", system)]
    if messages[0].get("content") != system:
        raise MoEJaxError("The row has a 'system', and starts with another system message. Keep one of them.")
    return []


def _read_text(row: DataRow) -> str:
    if not isinstance(text := row["text"], str) or not text or text.isspace():
        raise MoEJaxError("'text' must hold some text.")
    return text


def _read_ids(row: DataRow) -> RowTokens:
    if not isinstance(ids := _structured(row, "token_ids"), list) or not ids or not all(type(id) is int for id in ids):
        raise MoEJaxError("'token_ids' must be a list of some whole numbers.")
    masks = []
    for key in (*_TOKEN_MASKS, "labels"):
        if (values := _structured(row, key)) is None:
            continue
        allowed = [(_NO_LABEL, id) if key == "labels" else (0, 1) for id in ids]  # To leave a token out, or train it.
        if not isinstance(values, list) or len(values) != len(ids) or not all(map(operator.contains, allowed, values)):
            each = f"the token itself or {_NO_LABEL}" if key == "labels" else "0 or 1"
            raise MoEJaxError(f"{key!r} must have {each} for each of the {len(ids)} 'token_ids'.")
        masks.append([value == trained for value, (_, trained) in zip(values, allowed, strict=True)])
    return RowTokens(ids, [all(flags) for flags in zip(*masks, strict=True)] if masks else None)


def _read_messages(row: DataRow) -> RowConversation:
    if not is_messages(messages := _objects(row, "messages")):
        raise MoEJaxError("'messages' must be a list of messages such as {'role': 'user', 'content': 'Hi'}.")
    return conversation_of("'messages'", messages, row)


def _read_completion(row: DataRow) -> RowConversation:
    """A prompt and a completion, each a string or a list of messages. Answers inside the prompt are not trained."""

    def messages(key: str, role: str) -> list[Message]:
        if isinstance(value := row[key], str):
            return [_message(role, value)]
        if not is_messages(value):
            raise MoEJaxError(f"{key!r} must be a string, or a list of messages with 'role' and 'content'.")
        return value

    prompt, completion = messages("prompt", "user"), messages("completion", "assistant")
    if not any(plain_role(message["role"]) == "assistant" for message in completion):
        raise MoEJaxError("'completion' has no assistant's answer to learn from.")
    return conversation_of("'prompt' with 'completion'", prompt + completion, row, len(prompt))


def _read_alpaca(row: DataRow) -> RowConversation:
    """An Alpaca row. The input follows the instruction on a new line, and the history's answers are trained too."""
    messages: list[Message] = []
    history = _structured(row, "history") or []
    for pair in history if isinstance(history, list) else [None]:
        match pair:
            case [str(question), str(answer)]:
                messages += [_message("user", question), _message("assistant", answer)]
            case _:
                raise MoEJaxError("'history' must be a list of pairs of strings: [[question, answer], ...].")
    question = "\n".join(filter(None, [_string(row, "instruction"), _string(row, "input")]))
    messages += [_message("user", question), _message("assistant", _string(row, "output"))]
    return conversation_of("'instruction' with 'output'", messages, row)


def _read_sharegpt(row: DataRow) -> RowConversation:
    """A ShareGPT row. Its tool calls have no ids, which some templates need, so they get ids in Kimi's style."""
    if not isinstance(turns := _objects(row, "conversations"), list):
        raise MoEJaxError("'conversations' must be a list of turns such as {'from': 'human', 'value': 'Hi'}.")
    messages: list[Message] = []
    num_calls, unanswered = 0, collections.deque[str]()
    for number, turn in enumerate(turns, 1):
        match turn:
            case {"from": str(speaker), "value": str(text), **others}:
                if (speaker := plain_role(speaker)) not in _SPEAKERS:
                    raise MoEJaxError(f"Turn {number} is from {turn['from']!r}. {suggest(speaker, _SPEAKERS)}")
            case {"role": str()}:
                messages.append(turn)
                continue
            case _:
                raise MoEJaxError(f"Turn {number} of 'conversations' needs the strings 'from' and 'value': {turn!r}.")
        message = {str(key): value for key, value in others.items()} | _message(_SPEAKERS[speaker], text)
        if speaker == "function_call":
            calls = _calls(f"Turn {number}'s function_call", text, num_calls)
            message |= {"content": "", "tool_calls": calls}
            num_calls, unanswered = num_calls + len(calls), collections.deque(call["id"] for call in calls)
        elif message["role"] == "tool" and unanswered:
            message["tool_call_id"] = unanswered.popleft()
        messages.append(message)
    conversation = conversation_of("'conversations'", messages, row)
    if isinstance(tools := conversation.tools, list):
        tools = [tool if _is_wrapped(tool) else {"type": "function", "function": tool} for tool in tools]
    return conversation._replace(tools=tools)


def _is_wrapped(tool: object) -> bool:
    """Whether a tool needs no wrapping. ShareGPT lists bare functions, and templates take OpenAI's wrapper."""
    return not isinstance(tool, dict) or "function" in tool


def _calls(name: str, text: str, first_index: int) -> list[dict[str, Any]]:
    given, calls = parse_json(text, name), []
    for index, call in enumerate(given if isinstance(given, list) and given else [given], first_index):
        match call:
            case {"name": str(function), "arguments": dict() | str() as arguments}:
                named = {"name": function, "arguments": arguments}
                calls.append({"id": f"functions.{function}:{index}", "type": "function", "function": named})
            case _:
                raise MoEJaxError(f"{name} must have a 'name' and 'arguments', or be a list of such calls: {text!r}.")
    return calls


TEXT = RowLayout("text", ("text",), (), _read_text)
PROMPT_AND_COMPLETION = RowLayout("prompt and completion", ("prompt", "completion"), _CHAT_KEYS, _read_completion)
_TOKEN_IDS = RowLayout("token ids", ("token_ids",), (*_TOKEN_MASKS, "labels"), _read_ids)
_PLAIN = (RowLayout("messages", ("messages",), _CHAT_KEYS, _read_messages), _TOKEN_IDS)
_OTHERS = (
    PROMPT_AND_COMPLETION,
    RowLayout("Alpaca", ("instruction", "output"), ("input", "history", *_CHAT_KEYS), _read_alpaca),
    RowLayout("ShareGPT", ("conversations",), _CHAT_KEYS, _read_sharegpt),
)
