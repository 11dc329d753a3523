"""The fields of OpenAI's requests, in this package's terms. Batch jobs and the server both read them here."""

import json
from collections.abc import Mapping
from typing import Any

from moe_jax.engine.params import SamplingParams
from moe_jax.errors import MoEJaxError, suggest
from moe_jax.text.chat import EFFORTS
from moe_jax.text.tool_choice import ToolUse

# Fields that do not change the answer, and are ignored.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "session_id", "stream_interval"),
    *("truncation_side", "mm_payload"),
)
# Unsupported fields, each accepted only with the value at which it has no effect.
_NEUTRAL = {
    **dict.fromkeys(["stream", "echo", "use_beam_search", "include_stop_str_in_output", "routed_experts"], False),
    **dict.fromkeys(["early_stopping", "watermarking", "return_tokens_as_token_ids", "return_token_offsets"], False),
    **dict.fromkeys(["return_prompt_text", "return_weight_versions", "return_mm_kwargs", "add_special_tokens"], False),
    **{name: [] for name in ("bad_words", "documents", "functions", "logprob_token_ids")},
    **{name: {} for name in ("mm_processor_kwargs", "media_io_kwargs", "vllm_xargs")},
    **{"best_of": 1, "length_penalty": 1, "priority": 0, "routed_experts_prompt_start": 0, "suffix": ""},
    **{"modalities": ["text"], "verbosity": "medium", "function_call": "none", "spaces_between_special_tokens": True},
}
_TEMPLATE_FIELDS = {"add_generation_prompt": bool, "continue_final_message": bool, "reasoning_effort": str}
_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
_RENAMED = ("max_completion_tokens", "top_logprobs", "response_format")


def take(body: dict[str, Any], name: str, kind: type, default: Any = ...) -> Any:
    """Pop a field, checking its type, from a body that has no nulls. Without a `default`, the field is required."""
    if name not in body and default is ...:
        raise MoEJaxError(f"The field {name!r} is missing.", field=name)
    if name in body and not isinstance(body[name], kind):
        raise MoEJaxError(f"{name} must be {_KINDS[kind]}, not {body[name]!r}.", field=name)
    return body.pop(name, default)


def take_chat_fields(body: dict[str, Any]) -> tuple[dict[str, Any], ToolUse]:
    """Pop a chat request's template arguments and tool settings from its body, and return them."""
    arguments = take(body, "chat_template_kwargs", dict, {})
    if (effort := body.get("reasoning_effort", "none")) not in EFFORTS:
        raise MoEJaxError(f"Unknown reasoning_effort {effort!r}. {suggest(effort, EFFORTS)}", field="reasoning_effort")
    arguments = arguments | {name: take(body, name, kind) for name, kind in _TEMPLATE_FIELDS.items() if name in body}
    tools = []
    for tool in take(body, "tools", list, []):
        match tool:
            case {"function": {"name": str()}} if tool.get("type", "function") == "function":
                tools.append({"type": "function"} | tool if "type" not in tool else tool)
            case _:
                message = "Each of tools must have the type 'function', and a function with a name."
                raise MoEJaxError(message, field="tools")
    use = ToolUse(tools or None, body.pop("tool_choice", None), take(body, "parallel_tool_calls", bool, True))
    return arguments, use


def sampling_fields(body: Mapping[str, Any], *, is_chat: bool) -> dict[str, Any]:
    """Return the arguments of `SamplingParams`, from a body whose prompt fields have been removed."""
    fields = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _IGNORED and value != _NEUTRAL.get(name)
    }
    for name in fields:
        if name in _NEUTRAL:
            raise MoEJaxError(f"The field {name!r} is not supported, but as {json.dumps(_NEUTRAL[name])}.", field=name)
        if name not in (known := [*SamplingParams.model_fields, *_RENAMED]):
            raise MoEJaxError(f"The field {name!r} is not supported. {suggest(name, known)}", field=name)
    if type(seed := fields.get("seed")) is int and seed != -1:  # OpenAI's may be negative. In vLLM, -1 is none.
        fields["seed"] %= 2**64
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    top = fields.pop("top_logprobs", None)
    if is_chat and not isinstance(wanted := fields.pop("logprobs", False), bool):
        raise MoEJaxError(
            f"In a chat, logprobs must be true or false, not {wanted!r}. Give a count as top_logprobs.",
            field="logprobs",
        )
    if is_chat and wanted:
        fields["logprobs"] = top or 0
    elif top:
        raise MoEJaxError("top_logprobs is for a chat whose logprobs is true.", field="top_logprobs")
    if structure := _structure_of(fields.pop("response_format", {"type": "text"})):
        if "structured_outputs" in fields:
            raise MoEJaxError("Give either response_format or structured_outputs, not both.", field="response_format")
        fields["structured_outputs"] = structure
    return fields


def _structure_of(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json": schema}
    raise MoEJaxError(
        "response_format must have the type 'text' or 'json_object', or 'json_schema' with a json_schema.schema.",
        field="response_format",
    )
