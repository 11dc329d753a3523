"""Anthropic's Messages API: reading its request as a chat, and writing a reply as its message and its events."""

import itertools
import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

import pydantic_core

from moe_jax.engine.frontend.openai import take, take_effort
from moe_jax.engine.frontend.outputs import RequestOutput
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.errors import MoEJaxError
from moe_jax.server.chats import (
    Block,
    BlockWriter,
    ChatRequest,
    pack,
    refuse_the_rest,
    take_sampling,
    unpack,
    unreadable,
)
from moe_jax.server.errors import ApiError
from moe_jax.text.conversation import without_nulls
from moe_jax.text.schemas import JsonObject, as_text, member
from moe_jax.text.tool_choice import ToolUse

_IGNORED = (
    *("metadata", "service_tier", "speed", "inference_geo", "cache_control", "diagnostics"),
    *("user_profile_id", "workspace_id"),
)
_IGNORED_IN_TOOLS = ("cache_control", "defer_loading", "eager_input_streaming")
# Claude Code starts its system prompt with this line, which changes with each request and would end all cache reuse.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_BUDGETS = {4096: "low", 16384: "medium"}  # The effort for a budget of thinking tokens below each. Above, it is "high".


def read_request(body: JsonObject) -> ChatRequest:
    """Read all of a body but for its `model` and `stream`."""
    messages = [
        *_system(body.pop("system", "")),
        *(one for turn in take(body, "messages", list) for one in _turn(turn)),
    ]
    config = without_nulls(take(body, "output_config", dict, {}))
    names = {"stop": "stop_sequences", "reasoning_effort": "thinking" if "thinking" in body else "output_config.effort"}
    arguments = take(body, "chat_template_kwargs", dict, {})
    arguments |= _effort(take(body, "thinking", dict, {}), take_effort(config, "effort", "output_config.effort"))
    if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
        arguments["continue_final_message"] = True
    sampling = take_sampling(body, names)
    match config.pop("format", None) or body.pop("output_format", None):  # The second is its name as a beta.
        case None:
            pass
        case {"type": "json_schema", "schema": dict(schema)} if "structured_outputs" not in sampling:
            sampling["structured_outputs"], names["structured_outputs"] = {"json": schema}, "output_config.format"
        case other:
            raise unreadable("A format", other, "output_config.format", "one structure: 'json_schema' with a schema")
    use = _tool_use([_tool(tool) for tool in take(body, "tools", list, [])], take(body, "tool_choice", dict, {}))
    edits = member(body.get("context_management"), "edits", list)
    keeps_all = all(isinstance(edit, dict) and edit.get("keep") in ("all", {"type": "all"}) for edit in edits)
    refuse_the_rest(config, within="output_config")
    refuse_the_rest(body, (*_IGNORED, *["context_management"] * keeps_all), {"mcp_servers": []})
    return ChatRequest(messages, arguments, use, sampling, names)


def _system(given: object) -> list[JsonObject]:
    texts = []
    for block in _blocks(given):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(_BILLING_HEADER.sub("", text))
            case _:
                raise unreadable("A system block", block, "system", "text")
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}] if any(texts) else []


def _blocks(content: object) -> list[object]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]


def _turn(turn: object) -> list[JsonObject]:
    """Return a turn's messages. Each result of a tool is a message of its own."""
    match turn:
        case {"role": "system", "content": content}:
            return _system(content)
        case {"role": "assistant", "content": content}:
            return [_answer(_blocks(content))]
        case {"role": "user", "content": content}:
            messages: list[JsonObject] = []
            for is_result, run in itertools.groupby(_blocks(content), _is_result):
                blocks = list(run)
                messages += map(_result, blocks) if is_result else [{"role": "user", "content": _parts(blocks)}]
            return messages
    raise MoEJaxError("Each of messages must have content, and the role 'user' or 'assistant'.", field="messages")


def _answer(blocks: list[object]) -> JsonObject:
    texts, reasoning, calls = [], "", []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                reasoning += text or unpack(member(block, "signature", str)) or ""
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case _:
                raise unreadable("An assistant's block", block, "messages", "text, thinking or tool_use")
    return {"role": "assistant", "content": texts, "reasoning": reasoning or None, "tool_calls": calls}


def _is_result(block: object) -> bool:
    return member(block, "type", str) == "tool_result"


def _result(block: object) -> JsonObject:
    match block:
        case {"tool_use_id": str(id), **rest}:
            label = ["Error: "] if rest.get("is_error") else []  # No template has a place for the flag.
            return {"role": "tool", "tool_call_id": id, "content": label + _parts(_blocks(rest.get("content") or ""))}
    raise unreadable("A block", block, "messages", "it a tool_use_id")


def _parts(blocks: list[object]) -> list[object]:
    parts: list[object] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(text)
            case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
                parts.append({"type": "image_url", "image_url": f"data:{kind};base64,{data}"})
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                parts.append({"type": "image_url", "image_url": url})
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                refuse_the_rest(member(block, "citations", dict), neutral={"enabled": False}, within="citations")
                labels = (member(block, name, str) for name in ("title", "context"))
                parts += [f"{one}\n\n" for one in (*labels, text) if one]
            case _:
                raise unreadable("A block", block, "messages", "text, an image, a document of text or a tool_result")
    return parts


def _tool(tool: Any) -> JsonObject:
    match tool:
        case {"name": str(name), "input_schema": dict(schema), **rest} if rest.pop("type", None) in (None, "custom"):
            examples = [f"An example of its input: {as_text(one)}" for one in member(rest, "input_examples", list)]
            description = "\n\n".join(filter(None, [member(rest, "description", str), *examples]))
            read = ("description", "input_examples", "strict")
            refuse_the_rest(rest, (*read, *_IGNORED_IN_TOOLS), {"allowed_callers": ["direct"]}, "tools")
            function = {"name": name, "description": description or None, "parameters": schema}
            return {"type": "function", "function": without_nulls(function | {"strict": rest.get("strict") or None})}
    raise unreadable("A tool", tool, "tools", "tools that the client runs, each with a name and an input_schema")


def _tool_use(tools: list[JsonObject], given: JsonObject) -> ToolUse:
    choice: str | JsonObject
    match given or {"type": "auto"}:
        case {"type": "auto" | "none" | "any" as kind}:
            choice = "required" if kind == "any" else kind
        case {"type": "tool", "name": str(name)}:
            choice = {"type": "function", "function": {"name": name}}
        case _:
            raise unreadable("A tool_choice", given, "tool_choice", "'auto', 'any', 'none', or 'tool' with a name")
    return ToolUse(tools or None, choice, not given.get("disable_parallel_tool_use"))


def _effort(thinking: JsonObject, effort: str | None) -> JsonObject:
    """Return the template's argument for `thinking` and the effort. With neither, the template does as it would."""
    match thinking:
        case {"type": "disabled"}:
            effort = "none"
        case {"type": "adaptive"}:
            effort = effort or "high"
        case {"type": "enabled", "budget_tokens": int(budget)}:
            effort = effort or next((level for limit, level in _BUDGETS.items() if budget < limit), "high")
        case _ if thinking:
            raise unreadable("thinking", thinking, "thinking", "'disabled', 'adaptive' or 'enabled' with budget_tokens")
    return {"reasoning_effort": effort} if effort else {}


class MessageWriter(BlockWriter):
    """The writer for `/v1/messages`. Without `shows_thinking`, reasoning is only in its block's signature."""

    def __init__(self, prompt: Prompt, model_name: str, *, shows_thinking: bool) -> None:
        super().__init__(prompt, model_name)
        self._id, self._shows_thinking = f"msg_{uuid.uuid4().hex}", shows_thinking

    def whole(self) -> JsonObject:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model_name}
        return head | {"content": list(map(self._content, self._blocks)), "usage": self._usage()} | self._stop()

    def _content(self, block: Block) -> JsonObject:
        if block.kind == "call":
            if block.state == "whole":
                arguments = json.loads(block.text)
            else:  # This is what Anthropic's SDK makes of the pieces.
                arguments = pydantic_core.from_json(block.text or "{}", allow_partial=True)
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        signature = pack(block.text) if block.pieces else ""
        return {"type": "thinking", "thinking": block.text if self._shows_thinking else "", "signature": signature}

    def _usage(self) -> JsonObject:
        """Here `input_tokens` leaves out the cached ones. Those are known only at the end."""
        cached = self._output.num_cached_tokens if self._output else 0
        counts = {"input_tokens": len(self.prompt.ids) - cached, "output_tokens": self._tokens if self._output else 0}
        return counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _stop(self) -> JsonObject:
        if self._output is None:
            return {"stop_reason": None, "stop_sequence": None}
        (sample,), calls = self._output.outputs, {block.state for block in self._blocks if block.kind == "call"}
        if sample.finish_reason == "length":
            reason = "max_tokens" if self.prompt.params.max_tokens else "model_context_window_exceeded"
        elif calls == {"whole"}:  # The input of one that was cut looks like any other, so it must not be run.
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(sample.stop_reason, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sample.stop_reason if reason == "stop_sequence" else None}

    def _started(self) -> Iterator[JsonObject]:
        yield {"type": "message_start", "message": self.whole()}

    def _opened(self, block: Block) -> Iterator[JsonObject]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _grown(self, block: Block, text: str) -> Iterator[JsonObject]:
        if block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=text)
        elif block.kind == "content":
            yield _delta(block, type="text_delta", text=text)
        elif self._shows_thinking:
            yield _delta(block, type="thinking_delta", thinking=text)

    def _closed(self, block: Block) -> Iterator[JsonObject]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=pack(block.text))
        yield {"type": "content_block_stop", "index": block.index}

    def _ended(self, output: RequestOutput) -> Iterator[JsonObject]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _still_working(self) -> JsonObject:
        return {"type": "ping"}

    def _failed(self, error: ApiError) -> Iterator[JsonObject]:
        yield error.anthropic_body()


def _delta(block: Block, **delta: str) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
