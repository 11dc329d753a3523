"""Chat Completions, Responses and Messages over a scripted model, through the SDKs and held to their types."""

import contextlib
import copy
import json
import random
import re

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from moe_jax import MoEJaxError
from moe_jax.engine.setup import prepare
from moe_jax.server import streams
from moe_jax.text.chat import ChatReader
from moe_jax.text.reply_formats import formats
from moe_jax.text.tokenizer import Tokenizer
from tests.agent_requests import CLAUDE_CODE, CODEX, PATH
from tests.chats import chat, tool
from tests.helpers import GRANITE, copy_checkpoint
from tests.scripted import SCHEMAS, ScriptedLLM, cut_up, seeded_calls, written
from tests.test_server import KEY, NAME, Served

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": chat("Hi"), "tools": [tool(schema, name) for name, schema in SCHEMAS.items()]},
    RESPONSES: {"input": "Hi", "tools": [{"type": "function", "name": n, "parameters": s} for n, s in SCHEMAS.items()]},
    MESSAGES: {"messages": chat("Hi"), "tools": [{"name": n, "input_schema": s} for n, s in SCHEMAS.items()]},
}
BODIES[MESSAGES]["max_tokens"] = 500
WHOLE_TYPES = {CHAT: ChatCompletion, RESPONSES: Response, MESSAGES: Message}
EVENT_TYPES = {CHAT: ChatCompletionChunk, RESPONSES: ResponseStreamEvent, MESSAGES: RawMessageStreamEvent}
EVENT_TYPES = {path: pydantic.TypeAdapter(kind) for path, kind in EVENT_TYPES.items()}
# It writes all that it is given, so a prompt shows how a request was read.
TEMPLATE = (
    "{{ reasoning_effort }}{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]"
    "{{ m.reasoning_content }}|{{ m.content }}{% for c in m.tool_calls %}({{ c.id }} {{ c.function.name }} "
    "{{ c.function.arguments | tojson }}){% endfor %}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = copy_checkpoint(GRANITE, tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    llm = ScriptedLLM(prepare(folder, {}).reader({"chat_template": TEMPLATE}))
    with contextlib.closing(Served(llm=llm, max_body_size=2**16, max_requests=1)) as served:
        url = "http://{}:{}".format(*served.address)
        with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as served.anthropic:
            yield served


def whole(served, path, body):
    status, data = served.http(path, body | {"stream": False})
    assert status == 200, data
    WHOLE_TYPES[path].model_validate_json(data, strict=True)
    return json.loads(data)


def streamed(served, path, body):
    status, data = served.http(path, body | {"stream": True})
    assert status == 200, data
    events = []
    for name, text in re.findall(r"^(?:event: (.*)\n)?data: (\{.*)\n\n", data.decode(), re.MULTILINE):
        events.append(json.loads(text))
        assert name == events[-1].get("type", "")
        if name != "ping" and "error" not in events[-1]:
            EVENT_TYPES[path].validate_json(text, strict=True)
    return events


def chat_reply(served, body, *, stream):
    """The reasoning, the content, each call's id, name and arguments, and why it ended."""
    if stream:
        with served.client.chat.completions.stream(model=NAME, **body) as events:
            choice = [event.snapshot for event in events if event.type == "chunk"][-1].choices[0].to_dict()
    else:
        (choice,) = whole(served, CHAT, body)["choices"]
    message = choice["message"]
    calls = [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    return message.get("reasoning") or "", message["content"] or "", calls, choice["finish_reason"]


def items_of(events):
    """Put a response's items together from its events, which must come in order and agree with each other."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    items, text = [], None
    for event in events:
        kind = event["type"].removeprefix("response.")
        assert event.get("output_index", len(items)) == len(items)
        if kind == "output_item.added":
            assert text is None
            text = ""
        elif kind.endswith(".delta"):
            text += event["delta"]
        elif kind.endswith(".done"):
            held = event.get("item") or event.get("part") or event
            held = held["content"][0] if "content" in held else held
            assert [held[name] for name in ("text", "arguments", "input") if name in held] == [text]
            if "item" in event:
                items, text = [*items, event["item"]], None
    assert items == events[-1]["response"]["output"]
    return items


def without_ids(response):
    return response | {"id": 0, "created_at": 0, "output": [item | {"id": 0} for item in response["output"]]}


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", formats())
def test_streamed_and_whole_replies_are_equal_in_every_protocol(served, name, count):
    rng = random.Random(name)
    for is_cut in [False, True] * (count // 2):
        meant = seeded_calls(rng)
        text = written(name, "Hm.", "So:", meant)
        text = text[: rng.randrange(len(text))] if is_cut else text

        def play(text=text, is_cut=is_cut):
            served.llm.play(cut_up(text, rng), name, "length" if is_cut else "stop")

        play()
        reasoning, content, calls, reason = reply = chat_reply(served, BODIES[CHAT], stream=False)
        assert chat_reply(served, BODIES[CHAT], stream=True) == reply
        assert streamed(served, CHAT, BODIES[CHAT])
        if not is_cut:
            assert (reasoning, content, reason) == ("Hm.", "So:", "tool_calls")
            assert [(tool, json.loads(arguments)) for _, tool, arguments in calls] == meant

        play()
        events = streamed(served, RESPONSES, BODIES[RESPONSES])
        items, response = items_of(events), whole(served, RESPONSES, BODIES[RESPONSES])
        assert without_ids(events[-1]["response"]) == without_ids(response)
        assert events[-1]["type"] == ("response.incomplete" if is_cut else "response.completed")
        assert [(item["call_id"], item["name"], item["arguments"]) for item in items if "call_id" in item] == calls
        for kind, wanted in (("reasoning", reasoning), ("message", content)):
            assert "".join(item["content"][0]["text"] for item in items if item["type"] == kind) == wanted

        play()
        message = whole(served, MESSAGES, BODIES[MESSAGES])
        with served.anthropic.messages.stream(model=NAME, **BODIES[MESSAGES]) as stream:
            final = stream.get_final_message().model_dump(exclude_none=True, include=message.keys() - {"id"})
        assert final == Message(**message).model_dump(exclude_none=True, exclude={"id"})
        assert message["stop_reason"] == ("max_tokens" if is_cut else "tool_use")
        pieces = [
            e["delta"].get("partial_json", "") for e in streamed(served, MESSAGES, BODIES[MESSAGES]) if "delta" in e
        ]
        assert "".join(pieces) == "".join(arguments for _, _, arguments in calls)
        for kind, wanted in (("thinking", reasoning), ("text", content)):
            assert "".join(block.get(kind, "") for block in message["content"]) == wanted


@pytest.mark.parametrize("path", PATHS)
def test_arguments_and_keep_alives_leave_before_the_call_ends_and_a_fault_is_the_last_event(served, path, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.02)
    start, fault = '<tool_call>{"name": "write", "arguments": {"text": "Dear', MoEJaxError("It broke.")
    served.llm.play([0.1, start, 0.1, fault])
    sign = {CHAT: ": keep-alive\n\n", RESPONSES: "event: response.in_progress", MESSAGES: "event: ping"}[path]
    before, _, after = served.http(path, BODIES[path] | {"stream": True})[1].decode().partition("Dear")
    assert before.count(sign) >= 1 + (path == RESPONSES)
    assert sign in after
    last = streamed(served, path, BODIES[path])[-1]
    assert last.get("response", last)["error"]["message"] == "It broke."
    served.llm.play([fault])
    monkeypatch.undo()
    assert served.http(path, BODIES[path] | {"stream": True})[0] == 500


def test_the_sdks_helpers_pass_over_keep_alives_and_a_reply_can_be_sent_back(served, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    script = [
        0.03,
        "<think>",
        "Hm.",
        "</think>",
        "So",
        0.03,
        ":" + written("hermes", "", "", [("write", {"count": 1})]),
    ]
    served.llm.play(script)
    with served.client.responses.stream(model=NAME, include=["reasoning.encrypted_content"], **BODIES[RESPONSES]) as s:
        response = s.get_final_response()
    id, items = response.output[2].call_id, [item.model_dump() for item in response.output]
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (5, 2)
    wanted = f'[user]|Hi[assistant]Hm.|So:({id} write {{"count": 1}})[tool{id}]|Done[assistant]'
    for reasoning in (items[0], items[0] | {"content": None}):
        result = {"type": "function_call_output", "call_id": id, "output": "Done"}
        whole(served, RESPONSES, {"input": [*chat("Hi"), reasoning, *items[1:], result]})
        assert served.llm.prompts[-1].text == wanted

    for display, shown in (("summarized", "Hm."), ("omitted", "")):
        thinking = {"type": "adaptive", "display": display}
        with served.anthropic.messages.stream(model=NAME, thinking=thinking, **BODIES[MESSAGES]) as stream:
            blocks = stream.get_final_message().content
        assert blocks[0].thinking == shown
        result = {"type": "tool_result", "tool_use_id": blocks[2].id, "content": "Done"}
        served.anthropic.messages.create(model=NAME, max_tokens=9, messages=chat("Hi", blocks, [result]))
        assert served.llm.prompts[-1].text == wanted.replace(id, blocks[2].id)


def test_codexs_request(served):
    calls = [("files__read", {"path": "b"}), ("patch", {"input": '+"é"\\\n'}), ("patch", {"text": "+c"})]
    served.llm.play(list(written("hermes", "", "", calls)))
    events = streamed(served, RESPONSES, CODEX)
    assert [
        (item["type"], item.get("namespace"), item["name"], item.get("input") or item["arguments"])
        for item in items_of(events)
    ] == [
        ("function_call", "files", "read", '{"path": "b"}'),
        ("custom_tool_call", None, "patch", '+"é"\\\n'),
        ("custom_tool_call", None, "patch", "+c"),
    ]
    assert [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"] == [*'+"é"\\\n', "+c"]
    tools, _, rest = served.llm.prompts[-1].text.partition("[developer]")
    patch, read = (one["function"] for one in json.loads(tools))
    assert read == {"name": "files__read", "description": "On disk.\n\nRead.", "parameters": PATH}
    assert (patch["description"].endswith("start: /.+/"), patch["parameters"]["required"]) == (True, ["input"])
    assert rest == (
        '|Be brief.[user]|Mend it.[assistant]Hm.|Looking.(1 files__read {"path": "a"})(2 patch {"input": "+b\\n"})'
        "[tool1]|Contents.[tool2]|Patched.[assistant]"
    )


def test_claude_codes_request_has_the_same_tokens_whatever_its_header_says(served):
    served.llm.play(["Done."])
    other = copy.deepcopy(CLAUDE_CODE) | {"system": "x-anthropic-billing-header: cch=77777;\n\nBe brief."}
    for body in (CLAUDE_CODE, other):
        assert streamed(served, MESSAGES, body)[-2]["delta"]["stop_reason"] == "end_turn"
        read = {"type": "function", "function": {"name": "read", "description": "Read.", "parameters": PATH}}
        assert served.llm.prompts[-1].text == (
            f"medium{json.dumps([read])}[system]|Be brief.[user]|Mend it.[assistant]Hm.|Looking."
            '(1 read {"path": "a"})[tool1]|Error: No file.[user]|Go on.[assistant]'
        )
    fields = {name: CLAUDE_CODE[name] for name in ("system", "messages", "tools", "thinking", "output_config")}
    count = served.anthropic.beta.messages.count_tokens(model=NAME, **fields)
    assert count.input_tokens == len(served.llm.prompts[-1].ids)
    assert served.anthropic.messages.count_tokens(model=NAME, messages=chat("a" * 5000)).input_tokens > 5000


DOCUMENT = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "b"}}


@pytest.mark.parametrize(
    ("path", "body", "prompt"),
    [
        (MESSAGES, {"messages": chat("Hi", "Well,")}, "[user]|Hi[assistant]|Well,"),
        (MESSAGES, {"messages": chat([DOCUMENT, {"type": "text", "text": "c"}])}, "[user]|A\n\nb\n\nc[assistant]"),
        (MESSAGES, {"messages": chat("Hi"), "thinking": {"type": "disabled"}}, "none[user]|Hi[assistant]"),
        (
            MESSAGES,
            {"messages": chat("a"), "thinking": {"type": "enabled", "budget_tokens": 1024}},
            "low[user]|a[assistant]",
        ),
        (
            RESPONSES,
            {"instructions": "Be", "input": "Hi", "reasoning": {"effort": "high"}},
            "high[system]|Be[user]|Hi[assistant]",
        ),
    ],
)
def test_a_request_reaches_the_prompt(served, path, body, prompt):
    served.llm.play(["a"])
    whole(served, path, body)
    assert served.llm.prompts[-1].text == prompt


def test_a_custom_tools_pattern_is_enforced(served):
    served.llm.play(["a"])
    custom = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "a+|b"}}
    whole(served, RESPONSES, {"input": "Hi", "tools": [custom], "tool_choice": {"type": "custom", "name": "f"}})
    reader, structure = served.llm.reader, served.llm.prompts[-1].params.structured_outputs
    for text, is_allowed in (("aa", True), ("ab", False)):
        ids = reader.tokenizer.encode(written("granite", "", "", [("f", {"input": text})]), add_special_tokens=False)
        assert (reader.grammars.matcher(structure).validate_tokens(ids) == len(ids)) == is_allowed


def test_a_broken_call_is_not_offered_to_be_run_and_can_be_sent_back(served):
    served.llm.play(['<tool_call>{"name": "write", "arguments": {"text": "a", "force": fals}}</tool_call>'])
    assert whole(served, MESSAGES, BODIES[MESSAGES])["stop_reason"] == "end_turn"
    assert whole(served, RESPONSES, BODIES[RESPONSES])["output"][0]["status"] == "incomplete"
    (choice,) = whole(served, CHAT, BODIES[CHAT])["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("stop", served.llm.script[0])
    template = TEMPLATE.replace("arguments | tojson", "arguments | items | list")
    conversation = [*chat("Hi"), choice["message"] | {"content": ""}]
    prompt = ChatReader(Tokenizer(GRANITE), {"chat_template": template}).read("It", conversation).prompt()
    assert '{"text": "a", "force": ' in prompt


def user_sends(block):
    return {"messages": chat([block])}


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input", "stores nothing"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input", "'web_search_call'"),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "input", "another server's"),
        (RESPONSES, {"input": chat([{"type": "input_file"}])}, "input", "'input_file'"),
        (RESPONSES, {"input": chat([{"type": "input_image", "image_url": "file:///a"}])}, "input", "has an image"),
        (RESPONSES, {"input": []}, "input", "is empty"),
        (RESPONSES, {"input": "a" * 5000}, "input", "too long"),
        (RESPONSES, {"max_output_tokens": 4000}, "input", "max_output_tokens make"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens", "Invalid"),
        (RESPONSES, {"background": True}, "background", "but as false"),
        (RESPONSES, {"n": 2}, "n", "not supported"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
        (RESPONSES, {"tools": [*CODEX["tools"], {"type": "function", "name": "files__read"}]}, "tools", "would both"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "writ"}}, "tool_choice", "'write'"),
        (RESPONSES, {"reasoning": {"effort": "lots"}}, "reasoning.effort", "'lots'"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity", "medium"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": "dog"}}}}, "text.format", "dog"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences", "the limit is 64"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools", "'web_search_20250305'"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "context_management", "not supported"),
        (MESSAGES, {"thinking": {"type": "enabled"}}, "thinking", "budget_tokens"),
        (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "messages", "'user' or 'assistant'"),
        (MESSAGES, user_sends({"type": "document", "source": {"type": "base64"}}), "messages", "'document'"),
        (
            MESSAGES,
            user_sends({"type": "image", "source": {"type": "url", "url": "file:///a"}}),
            "messages",
            "an image",
        ),
        (MESSAGES, {"messages": chat("a" * 5000)}, "prompt is too long", "at most 4095"),
        (MESSAGES, {"max_tokens": 4000}, "input length and `max_tokens` exceed context limit", " + 4000 > 4096"),
        *[
            (path, fields, param, words)
            for path in (RESPONSES, MESSAGES)
            for fields, param, words in [
                ({"temperature": -1}, "temperature", "Invalid"),
                ({"chat_template": "a"}, "chat_template", "not supported"),
                ({"chat_template_kwargs": {"eos_token": "a"}}, "chat_template_kwargs", "cannot give"),
            ]
        ],
    ],
)
def test_a_refusal_names_its_field_in_the_protocols_shape(served, path, fields, param, words):
    status, data = served.http(path, BODIES[path] | fields | {"stream": True})
    error = json.loads(data)["error"]
    assert (status, error["type"], words in error["message"]) == (400, "invalid_request_error", True), error
    if path == MESSAGES:
        assert ErrorResponse.model_validate_json(data).error.message.startswith(param)
    else:
        assert error["param"] == param


def test_the_key_the_model_and_the_limits_hold_on_every_route(served):
    def refusals(path):
        body = BODIES.get(path, BODIES[MESSAGES])
        cases = [(body, "", {}), (body, "", {"x-api-key": "secre"}), (body | {"model": "a"}, "", {"x-api-key": KEY})]
        cases += [(b"{", KEY, {}), (b" " * (2**16 + 1), KEY, {})]
        return [served.http(path, data, key, **headers) for data, key, headers in cases]

    for path in (RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens"):
        statuses, bodies = zip(*refusals(path), strict=True)
        assert statuses == (401, 401, 404, 400, 413)
        if path != RESPONSES:
            kinds = [ErrorResponse.model_validate_json(body).error.type for body in bodies]
            assert kinds == [*["authentication_error"] * 2, "not_found_error", *["invalid_request_error"] * 2]

    served.llm.play(["a", 60, "b"])
    with served.client.responses.create(model=NAME, input="Hi", stream=True):
        with pytest.raises(anthropic.RateLimitError):
            served.anthropic.messages.create(model=NAME, **BODIES[MESSAGES])
        with pytest.raises(openai.RateLimitError):
            served.client.responses.create(model=NAME, input="Hi")
    served.llm.play(["a"])
    assert any(served.http(MESSAGES, BODIES[MESSAGES])[0] == 200 for _ in range(1000))  # Leaving frees its place.
