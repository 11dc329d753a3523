"""Small requests in the shapes that coding agents send on their second turn, with texts of our own."""

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
CACHED = {"cache_control": {"type": "ephemeral"}}


def _text(text, kind="text", **fields):
    return {"type": kind, "text": text, **fields}


CODEX = {
    "stream": True,
    "input": [
        {"type": "message", "id": "msg_1", "role": "developer", "content": [_text("Be brief.", "input_text")]},
        {"type": "message", "id": "msg_2", "role": "user", "content": [_text("Mend it.", "input_text")]},
        {"type": "reasoning", "summary": [], "content": [_text("Hm.", "reasoning_text")], "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": [_text("Looking.", "output_text")]},
        {"type": "function_call", "namespace": "files", "name": "read", "arguments": '{"path": "a"}', "call_id": "1"},
        {"type": "custom_tool_call", "status": "completed", "name": "patch", "input": "+b\n", "call_id": "2"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [_text("Patched.", "input_text")]},
        {"type": "function_call_output", "call_id": "1", "output": "Contents."},
    ],
    "tools": [
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {
            "type": "namespace",
            "name": "files",
            "description": "On disk.",
            "tools": [
                {"type": "function", "name": "read", "description": "Read.", "strict": False, "parameters": PATH}
            ],
        },
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "1",
    "client_metadata": {"session_id": "1"},
}

CLAUDE_CODE = {
    "stream": True,
    "max_tokens": 500,
    "system": [_text("x-anthropic-billing-header: cc_version=2; cch=1fdf3;"), _text("Be brief.", **CACHED)],
    "messages": [
        {"role": "user", "content": [_text("Mend it.")]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "a"},
                _text("Looking."),
                {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [_text("No file.")], "is_error": True},
                _text("Go on.", **CACHED),
            ],
        },
    ],
    "tools": [{"name": "read", "description": "Read.", "input_schema": PATH, "eager_input_streaming": True}],
    "metadata": {"user_id": "1"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "medium"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
