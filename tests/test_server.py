"""The server on loopback, through the real openai client. Answers are held to the engine's and the client's types."""

import asyncio
import contextlib
import gc
import json
import re
import socket
import threading
import time
import tracemalloc
import urllib.error
import urllib.request

import jax
import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from moe_jax import LLM, AsyncLLM, MoEJaxError, SamplingParams
from moe_jax.commands import serve
from moe_jax.server import app, guard
from tests.chats import PARAMETERS, chat
from tests.helpers import GRANITE, assert_close, assert_no_page_is_held, engine_of, expected, keep_largest_steps

KEY, NAME = "secret", "org/tiny"
OPTIONS = {"dtype": "float32", "max_batch_size": 16, "max_num_tokens": 64, "kv_cache": {"tokens_per_block": 4}}
PROMPTS = expected("granite")["input_ids"].tolist()
PROGRAMS = {}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PORT = {"properties": {"port": {"enum": ["Å", "7"]}}, "required": ["port"], "additionalProperties": False}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PORT}}


class Served:
    def __init__(self, folder=GRANITE, access=guard.Access([KEY, "other"]), llm=None, **settings):  # noqa: B008
        self.llm = llm or keep_largest_steps(AsyncLLM(folder, **OPTIONS))
        if llm is None:
            engine_of(self.llm).runner.programs.compiled = PROGRAMS.setdefault(folder, {})
        self.server = app.Server(app.make_app(self.llm, app.ServerSettings(NAME, access, **settings)), self.llm)
        listener = app.reserve("127.0.0.1", 0)
        listener.listen(1024)
        self.address = listener.getsockname()
        self.thread = threading.Thread(target=self.server.run, args=([listener],))
        self.thread.start()
        self.client = openai.OpenAI(base_url="http://{}:{}/v1".format(*self.address), api_key=KEY, max_retries=0)

    def close(self):
        self.client.close()
        self.server.should_exit = True
        self.thread.join()
        self.llm.close()

    def http(self, path, body=None, key=KEY, **headers):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(
            "http://{}:{}{}".format(*self.address, path), data, {"Authorization": f"Bearer {key}", **headers}
        )
        try:
            with OPENER.open(request) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def chat(self, text="Hi", **fields):
        return self.client.chat.completions.create(**{"model": NAME, "messages": chat(text), "max_tokens": 20} | fields)

    def wait_until_idle(self):
        while (stats := self.llm.stats()).running_requests + stats.waiting_requests:
            time.sleep(0.01)


def raw_request(body, length=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data


@pytest.fixture(scope="module")
def served():
    with contextlib.closing(Served()) as served:
        yield served


@pytest.fixture(scope="module")
def llm(served):
    llm = keep_largest_steps(LLM(served.llm.model, **{name: OPTIONS[name] for name in list(OPTIONS)[1:]}))
    engine_of(llm).runner.programs.compiled = PROGRAMS.setdefault(GRANITE, {})
    return llm


def checked(kind, reply):
    """The client does not check what it receives."""
    return kind.model_validate(reply.to_dict(), strict=True)


def test_a_chat_is_the_engines_streamed_or_not(served, llm):
    values = {"seed": 3, "n": 2, "temperature": 2, "presence_penalty": 1, "logit_bias": {"70": 2}}
    (wanted,) = llm.chat(chat("Hi"), SamplingParams(max_tokens=30, logprobs=2, **values))
    parts = [{"role": "user", "content": [{"type": "text", "text": letter} for letter in "Hi"]}]
    fields = values | {"messages": parts, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    fields |= {"user": "me", "metadata": {"a": "b"}}
    whole = checked(ChatCompletion, served.chat(**fields))
    *chunks, last = (
        checked(ChatCompletionChunk, chunk)
        for chunk in served.chat(**fields, stream=True, stream_options={"include_usage": True})
    )
    for choice, sample in zip(whole.choices, wanted.outputs, strict=True):
        own = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert choice.message.content == sample.text == "".join(one.delta.content or "" for one in own)
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        entries = choice.logprobs.content
        assert [entry.bytes for entry in entries] == [one.logprobs.content[0].bytes for one in own[1:]]
        assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == sample.text
        assert_close(
            [e.logprob for e in entries],
            [s[t].logprob for t, s in zip(sample.token_ids, sample.logprobs, strict=True)],
            1e-4,
        )
        assert {len(entry.top_logprobs) for entry in entries} == {2}
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (20, 60)
    assert (last.choices, last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == ([], 80, 16)


def test_a_stream_adds_up_wherever_a_stop_string_or_a_character_is_cut(served):
    fields = {"extra_body": {"structured_outputs": {"regex": "a界🙂b界c"}}}
    for stop in [None, "界", "🙂b", "界c", "b界d"]:
        wanted = "a界🙂b界c".partition(stop or "none")[0]
        assert served.chat(stop=stop, **fields).choices[0].message.content == wanted
        assert (
            "".join(chunk.choices[0].delta.content or "" for chunk in served.chat(stop=stop, stream=True, **fields))
            == wanted
        )


def test_a_schema_and_a_tool_call_and_its_follow_up(served):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
    assert json.loads(served.chat(response_format=form, max_tokens=99).choices[0].message.content)["port"] in (
        "Å <b>",
        "7",
    )

    fields = {"tools": [TIDE], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 99, "seed": -5}
    (choice,) = checked(ChatCompletion, served.chat(**fields)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "tide")
    with served.client.chat.completions.stream(model=NAME, messages=chat("Hi"), **fields) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.arguments) == (call.id, call.function.arguments)

    messages = [*chat("Hi"), choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Noon"}]
    assert served.chat(messages=messages, tools=[TIDE]).choices[0].finish_reason == "length"
    tokens = json.loads(served.http("/tokenize", {"messages": messages})[1])["tokens"]
    prompt = json.loads(served.http("/detokenize", {"tokens": tokens})[1])["prompt"]
    assert prompt.endswith(f"{call.function.arguments}}}][tool]Noon[assistant]")
    named = fields | {"tool_choice": {"type": "function", "function": {"name": "tide"}}}
    assert served.chat(**named).choices[0].finish_reason == "stop"


def test_a_chat_has_the_same_tokens_and_the_same_cache_in_every_protocol(served):
    text, values = "One chat, three ways", {"seed": 4, "temperature": 2, "cache_salt": "protocols"}
    tool = TIDE["function"]
    body = values | {"messages": chat(text), "tools": [TIDE], "tool_choice": "required", "parallel_tool_calls": False}
    wanted = json.loads(served.http("/v1/chat/completions", body)[1])
    (call,), usage = wanted["choices"][0]["message"]["tool_calls"], wanted["usage"]
    cached = (usage["prompt_tokens"] - 1) // 4 * 4

    body = values | {"input": text, "tools": [{"type": "function", **tool}], "tool_choice": "required"}
    response = json.loads(served.http("/v1/responses", body | {"parallel_tool_calls": False})[1])
    assert [(item["call_id"], item["arguments"]) for item in response["output"]] == [
        (call["id"], call["function"]["arguments"])
    ]
    assert response["usage"]["total_tokens"] == usage["total_tokens"]
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == cached

    body = values | {"messages": chat(text), "tools": [{"name": "tide", "input_schema": PORT}]}
    body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    for key, hits in ((KEY, cached), ("other", 0)):
        message = json.loads(served.http("/v1/messages", body, key)[1])
        assert [block["input"] for block in message["content"]] == [json.loads(call["function"]["arguments"])]
        counts = [message["usage"][name] for name in ("input_tokens", "cache_read_input_tokens", "output_tokens")]
        assert counts == [usage["prompt_tokens"] - hits, hits, usage["completion_tokens"]]
    assert json.loads(served.http("/v1/messages/count_tokens", body)[1]) == {"input_tokens": usage["prompt_tokens"]}


def test_a_message_ends_at_its_stop_sequence_and_both_protocols_take_a_schema(served):
    body = {"messages": chat("Hi"), "stop_sequences": ["界c"], "structured_outputs": {"regex": "a界b界cd"}}
    message = json.loads(served.http("/v1/messages", body)[1])
    assert (message["content"][0]["text"], message["stop_reason"], message["stop_sequence"]) == (
        "a界b",
        "stop_sequence",
        "界c",
    )
    format = {"type": "json_schema", "schema": {"const": {"a": 1}}}
    message = json.loads(served.http("/v1/messages", {"messages": chat("Hi"), "output_config": {"format": format}})[1])
    response = served.client.responses.create(model=NAME, input="Hi", text={"format": format | {"name": "a"}})
    assert json.loads(message["content"][0]["text"]) == json.loads(response.output_text) == {"a": 1}


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (3, False), (3, True)])
def test_echo_gives_the_prompts_logprobs(served, max_tokens, stream):
    fields = {"prompt": PROMPTS, "echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens}
    reply = served.client.completions.create(model=NAME, stream=stream, **fields)
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    wanted = np.take_along_axis(
        jax.nn.log_softmax(expected("granite")["logits"])[:, :-1], np.array(PROMPTS)[:, 1:, None], 2
    )
    for choice, prompt, theirs in zip(choices, PROMPTS, wanted, strict=True):
        values = choice.logprobs.token_logprobs
        assert (values[0], len(values), len(choice.logprobs.text_offset)) == (None, 24 + max_tokens, 24 + max_tokens)
        assert_close(values[1:24], theirs[:, 0], 1e-4)
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[24:]] == values[24:]
        assert choice.text.startswith(served.llm.tokenizer.decode(prompt)[:-1])


def test_a_completion_has_openais_default_of_16_tokens(served):
    reply = served.client.completions.create(model=NAME, prompt="a", extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_completions_of_several_prompts_and_their_offsets(served, llm):
    fields = {"model": NAME, "prompt": ["é", "b"], "n": 2, "seed": 1, "max_tokens": 9, "logprobs": 0}
    fields["extra_body"] = {"allowed_token_ids": list(range(70, 90))}
    whole = checked(Completion, served.client.completions.create(**fields))
    wanted = llm.generate(["é", "b"], SamplingParams(n=2, seed=1, max_tokens=9, **fields["extra_body"]))
    assert [choice.text for choice in whole.choices] == [sample.text for one in wanted for sample in one.outputs]
    pieces = [chunk.choices[0] for chunk in served.client.completions.create(stream=True, **fields)]
    assert [piece.logprobs.text_offset[0] for piece in pieces if piece.index == 3] == list(range(9))
    echoed = served.client.completions.create(**fields | {"echo": True}).choices[0]
    assert (echoed.text, echoed.logprobs.text_offset[:5]) == ("é" + whole.choices[0].text, [0, 0, 0, 1, 2])
    assert echoed.logprobs.tokens[:3] == ["<bos>", "bytes:\\xc3", "bytes:\\xa9"]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///none"}}]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *[
            ({name: value}, name)
            for name, value in [
                ("temperature", -1),
                ("n", 129),
                ("stop", ["a"] * 65),
                ("top_p", "a"),
                ("stream", "yes"),
            ]
        ],
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"max_tokens": 500}, "messages"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        *[({"messages": value}, "messages") for value in ([], None, "Hi", [{"content": "a"}], chat("a" * 600), IMAGE)],
        ({"messages": chat("\ud800")}, "messages"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"tools": [TIDE] * 1025}, "tools"),
        ({"stop_token_ids": [5] * 1025}, "stop_token_ids"),
        ({"allowed_token_ids": [5] * 40_000, "n": 128}, "allowed_token_ids"),
        ({"cache_salt": "a" * 4097}, "cache_salt"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids"),
        ({"allowed_token_ids": [67], "structured_outputs": {"regex": "ab"}, "max_tokens": 3}, "allowed_token_ids"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "dog"}}}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 2**18}}}},
            "response_format",
        ),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        *[
            ({name: value}, name)
            for name, value in [("best_of", 2), ("audio", {}), ("reasoning_effort", "lots"), ("echo", True)]
        ],
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        *[({"chat_template_kwargs": {name: "a"}}, "chat_template_kwargs") for name in ("chat_template", "eos_token")],
    ],
)
def test_a_bad_field_is_named_in_openais_shape(served, fields, param):
    status, body = served.http("/v1/chat/completions", {"messages": chat("Hi"), "max_tokens": 1} | fields)
    error = json.loads(body)["error"]
    assert (status, error["param"], error["type"], error.keys()) == (
        400,
        param,
        "invalid_request_error",
        {"message", "type", "param", "code"},
    )


def events(served, path, body):
    lines = served.http(path, body | {"stream": True})[1].decode().split("\n\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


def test_vllms_fields_are_where_vllm_has_them(served):
    body = {"messages": chat("Hi"), "max_tokens": 3, "temperature": 0, "return_token_ids": True, "prompt_logprobs": 0}
    body |= {"prompt_cache_options": {"ttl": "30m"}, "include_reasoning": True, "add_special_tokens": False}
    whole = json.loads(served.http("/v1/chat/completions", body)[1])
    options = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    chunks = events(served, "/v1/chat/completions", body | options)
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [whole["prompt_token_ids"], *[None] * 4]
    assert (len(whole["prompt_logprobs"]), len(chunks[-2]["prompt_logprobs"])) == (20, 20)
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [20, 21, 22, 23, 23]

    token = whole["choices"][0]["token_ids"][0]
    body = {"prompt": whole["prompt_token_ids"], "temperature": 0, "return_token_ids": True, "stop_token_ids": [token]}
    (chunk,) = events(served, "/v1/completions", body)
    assert (chunk["choices"][0]["prompt_token_ids"], chunk["choices"][0]["stop_reason"]) == (body["prompt"], token)


def test_a_seed_of_minus_one_is_none(served):
    texts = [{served.chat(seed=seed, temperature=5).choices[0].message.content for _ in range(2)} for seed in (-1, -2)]
    assert list(map(len, texts)) == [2, 1]


def test_each_key_has_its_own_cached_prefixes(served):
    replies, hits = [], []
    for key in (KEY, "other", "other"):
        replies.append(served.http("/v1/completions", {"prompt": "z" * 9}, key)[1])
        served.wait_until_idle()
        hits.append(float(re.search(rb"prefix_cache_hits_total\S+ (\S+)", served.http("/metrics", key=key)[1])[1]))
    assert [count - hits[0] for count in hits] == [0, 0, 8]
    assert [json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 8]


def test_a_reply_that_would_be_huge_is_refused(served):
    body = {"prompt": ["a" * 400] * 4, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    assert b"the limit is 4,194,304" in served.http("/v1/completions", body)[1]
    assert b"opening brackets" in served.http("/v1/completions", {"prompt": "a", "metadata": [[]] * 2**19})[1]


def test_slow_grammars_hold_up_no_plain_request_and_no_other_key_and_are_dropped_with_their_clients(
    served, monkeypatch
):
    go_on, begun, checked = threading.Event(), [], served.llm.reader.grammars.checked

    def slowly(structure):
        if structure == {"regex": "slow"}:
            begun.append(go_on.wait())
        return checked(structure)

    monkeypatch.setattr(served.llm.reader.grammars, "checked", slowly)
    with contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        with contextlib.ExitStack() as clients:
            for _ in range(40):
                client = clients.enter_context(socket.create_connection(served.address))
                client.sendall(raw_request({"prompt": "a", "structured_outputs": {"regex": "slow"}}))
            assert served.chat().choices
            assert (
                served.http("/v1/completions", {"prompt": "a", "structured_outputs": {"regex": "a"}}, "other")[0] == 200
            )
        while served.server.server_state.tasks:
            time.sleep(0.01)
    assert served.chat(extra_body={"structured_outputs": {"regex": "a"}}).choices
    assert 0 < len(begun) <= app._SLOW_READERS


def test_with_no_key_only_addresses_and_what_was_allowed_are_answered():
    page = "http://localhost:3000"
    with contextlib.closing(Served(access=guard.Access(origins=[page], hosts=["box"]))) as served:
        hosts = ["127.0.0.1:80", "[::1]:80", "LocalHost", "box:80", "pages.example", "127.0.0.1.pages.example"]
        assert [served.http("/v1/models", Host=host)[0] for host in hosts] == [200] * 4 + [403] * 2
        origins = [page, "http://localhost:3001", "https://pages.example", "null"]
        assert [served.http("/v1/models", Origin=origin)[0] for origin in origins] == [200, 403, 403, 403]
        with socket.create_connection(served.address) as browser:
            asks = f"Host: localhost\r\nOrigin: {page}\r\nAccess-Control-Request-Method: POST"
            browser.sendall(f"OPTIONS /v1/completions HTTP/1.1\r\n{asks}\r\n\r\n".encode())
            assert f"access-control-allow-origin: {page}".encode() in browser.recv(1000)


@pytest.mark.parametrize(
    ("address", "flags", "count"),
    [("127.0.0.1", "", 0), ("0.0.0.0", "", 1), ("0.0.0.0", "--no-api-key", 0), ("::", "--api-key a b --api-key c", 3)],
)
def test_off_loopback_a_key_is_made_and_printed_unless_none_is_wanted(address, flags, count, capsys):
    keys, _, _ = serve._access(serve._parser().parse_args(["--model", "a", *flags.split()]), address)
    assert len(keys) == count
    assert re.findall("MOE_JAX_API_KEY=(.{32})\n", capsys.readouterr().err) == (keys if count == 1 else [])


def test_a_client_that_stalls_is_dropped(served, monkeypatch):
    monkeypatch.setattr(guard, "STALL_SECONDS", 0.2)
    large = raw_request({"prompt": "a" * 400, "echo": True, "logprobs": 20, "max_tokens": 1, "n": 24})
    for data in (b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /", large):
        before = set(served.server.server_state.connections)
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(served.address)
            client.sendall(data)
            while not (new := served.server.server_state.connections - before):
                time.sleep(0.001)
            deadline = time.monotonic() + 60
            while new <= served.server.server_state.connections:
                assert time.monotonic() < deadline
                time.sleep(0.01)


def test_the_client_raises_the_usual_errors(served):
    with pytest.raises(openai.BadRequestError, match="Invalid temperature"):
        served.chat(temperature=-1, stream=True)
    with pytest.raises(openai.NotFoundError, match="is not served here"):
        served.chat(model="other")
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="secre").models.list()
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve(NAME).id] == [NAME]


def test_only_health_needs_no_key(served):
    paths = ["/health", "/metrics", "/v1/models", "/tokenize", "/docs"]
    assert [served.http(path, key="")[0] for path in paths] == [200, 401, 401, 401, 401]
    assert [served.http(path)[0] for path in paths] == [200, 200, 200, 405, 404]
    for rubbish in (b"", b"[]", b"{", b"\xff", b'{"prompt": "a", "prompt": "b"}', b"[" * 10**5):
        assert served.http("/v1/completions", rubbish)[0] == 400


def test_metrics_count_what_was_served(served):
    def read():
        families = text_string_to_metric_families(served.http("/metrics")[1].decode())
        return {(s.name, *sorted(s.labels.values())[:-1]): s.value for family in families for s in family.samples}

    served.wait_until_idle()
    before = read()
    list(served.chat(stream=True, max_tokens=5, temperature=0))
    change = {key: value - before.get(key, 0) for key, value in read().items()}
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    assert [change["vllm:" + name,] for name in [*names, "inter_token_latency_seconds_count"]] == [20, 5, 1, 4]
    stages = [change[f"vllm:request_{stage}_time_seconds_sum",] for stage in ("queue", "prefill", "decode")]
    assert min(stages) > 0
    assert sum(stages) == pytest.approx(change["vllm:e2e_request_latency_seconds_sum",])
    assert change["vllm:request_success_total", "length"] == 1
    assert change["moe_jax:rank_load_total", "0"] == (24 - change["vllm:prefix_cache_hits_total",]) * 2 * 3


def test_limits_and_stalls_and_an_engine_that_dies(monkeypatch):
    with contextlib.closing(Served(max_body_size=1000, max_requests=3)) as served:
        assert served.http("/v1/completions", {"prompt": "a" * 1000})[0] == 413
        assert served.http("/v1/completions", {"prompt": "a", "n": 4})[0] == 400
        monkeypatch.setattr(guard, "STALL_SECONDS", 0.2)
        with socket.create_connection(served.address) as slow:
            slow.sendall(raw_request(b"{", length=9))
            assert served.chat().choices
            assert slow.recv(100).startswith(b"HTTP/1.1 408")

        runner, go_on = engine_of(served.llm).runner, threading.Event()
        stream = served.chat(stream=True, n=2, max_tokens=480, extra_body={"ignore_eos": True})
        runner.sample = lambda *args: go_on.wait() / 0
        with pytest.raises(openai.RateLimitError):
            served.chat(n=2)
        assert b'time_to_first_token_seconds_count{model_name="org/tiny"} 3' in served.http("/metrics")[1]
        with socket.create_connection(served.address) as waiting:
            waiting.sendall(raw_request({"prompt": "a"}))
            while served.http("/tokenize", {"prompt": "a"})[0] != 429:
                pass
            go_on.set()
            assert waiting.recv(100).startswith(b"HTTP/1.1 500")
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(stream)
        served.thread.join(30)
        assert not served.thread.is_alive()


@pytest.mark.slow
def test_200_clients_of_whom_some_leave_or_send_rubbish(served, llm):
    bodies = [
        {"prompt": [*PROMPTS[i % 2][: i % 24], 3 + i], "seed": i, "max_tokens": 12, "ignore_eos": True}
        for i in range(200)
    ]
    wanted = [
        llm.generate(body["prompt"], SamplingParams(**{k: v for k, v in body.items() if k != "prompt"}))[0].token_ids
        for body in bodies
    ]

    async def client(i):
        reader, writer = await asyncio.open_connection(*served.address)
        with contextlib.closing(writer):
            if i % 3 == 0:  # It leaves: at once, as its body is on the way, or after its first token.
                endless = raw_request(bodies[i] | {"max_tokens": 480, "stream": i % 9 == 0})
                writer.write(endless[: None if i % 9 < 6 else -5])
                await (reader.readuntil(b"data:") if i % 9 == 0 else asyncio.sleep(0.05))
            elif i % 10 == 1:
                writer.write(raw_request(b"{rubbish") if i % 20 == 1 else b"\0 rubbish\r\n\r\n")
                assert (await reader.read()).startswith(b"HTTP/1.1 400")
            else:
                writer.write(raw_request(bodies[i] | {"return_token_ids": True}))
                assert (
                    json.loads((await reader.read()).partition(b"\r\n\r\n")[2])["choices"][0]["token_ids"] == wanted[i]
                )

    async def crowd():
        await asyncio.gather(*map(client, range(200)))

    sizes, before = [], served.llm.stats().generated_tokens
    for _ in range(3):
        asyncio.run(crowd())
        while served.server.server_state.tasks:
            time.sleep(0.01)
        assert_no_page_is_held(served.llm)
        gc.collect()
        sizes.append((len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]))
        tracemalloc.start()
    tracemalloc.stop()
    assert served.llm.stats().generated_tokens - before < 3 * 45 * 480 / 2  # Those who left were not served to the end.
    assert sizes[2][0] <= sizes[0][0] + 16
    assert sizes[2][1] - sizes[1][1] < 300_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--port {}", "is taken"),
        ("--max-body-size lots", "such as 16MiB"),
        ("--max-requests 0", "at least 1"),
        ("--api-key=", "is empty"),
        ("--allowed-origins localhost", "takes addresses"),
    ],
)
def test_bad_flags_are_refused_before_the_weights_are_read(served, flags, message, monkeypatch):
    monkeypatch.setattr(serve, "AsyncLLM", None)
    with pytest.raises(MoEJaxError, match=message):
        serve.main(["--model", str(GRANITE), *flags.format(served.address[1]).split()])
