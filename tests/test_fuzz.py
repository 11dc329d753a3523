"""Seeded rubbish for the server's reader and the grammars. It is accepted or refused, in little time and memory."""

import contextlib
import json
import random
import signal
import tracemalloc

import pytest

from moe_jax import MoEJaxError, SamplingParams
from moe_jax.engine.setup import prepare
from moe_jax.server.errors import ApiError
from moe_jax.server.reading import RequestReader, may_be_slow
from moe_jax.text import grammar_trial
from moe_jax.text.reply_formats import formats
from moe_jax.text.tool_choice import ToolUse
from tests.agent_requests import CLAUDE_CODE, CODEX
from tests.chats import SCHEMA, SPELLINGS, chat, tool
from tests.helpers import GRANITE, copy_checkpoint

SMALL = {"properties": {"a": {"anyOf": [{"enum": ["x"]}, {"$ref": "#/$defs/b"}]}}, "$defs": {"b": {"type": "integer"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [*chat([{"type": "text", "text": "Hi"}]), {"role": "assistant", "reasoning": "a", "tool_calls": [CALL]}]
SAMPLING = {"n": 2, "stop": ["a"], "logit_bias": {"5": 1}, "allowed_token_ids": [5, 6], "seed": 1, "cache_salt": "a"}
BODIES = [
    ("chat", {"messages": [*MESSAGES, {"role": "tool", "tool_call_id": "1", "content": "2"}]}),
    ("chat", {"messages": chat("Hi"), "tools": [tool(SMALL)], "tool_choice": {"type": "function", **CALL}}),
    ("chat", {"messages": chat("Hi"), "response_format": {"type": "json_schema", "json_schema": {"schema": SMALL}}}),
    ("chat", {"messages": chat("Hi"), "reasoning_effort": "low", "chat_template_kwargs": {"a": 1}, "logprobs": True}),
    ("completion", {"prompt": ["a", [5]], "echo": True, "logprobs": 1, "max_tokens": 0, **SAMPLING}),
    (
        "completion",
        {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}, "add_special_tokens": False},
    ),
    ("response", CODEX),
    ("message", CLAUDE_CODE),
    ("count_tokens", {name: CLAUDE_CODE[name] for name in ("system", "messages", "tools")}),
    ("tokenize", {"messages": MESSAGES, "tools": [tool(SMALL)], "return_token_strs": True}),
    ("detokenize", {"tokens": [5, 6]}),
]
ODD = [
    None,
    True,
    False,
    -1,
    0,
    2**70,
    1e308,
    0.5,
    float("nan"),
    "",
    " ",
    "\ud800",
    "\0",
    "#",
    "<eos>",
    "object",
    [],
    {},
]
ODD += [[[]], [None], [{}], {"": {}}, {"$ref": "#"}, {"type": []}, "a" * 5000, [0] * 2000]
KEYS = ["type", "function", "content", "role", "name", "$ref", "enum", "const", "allOf", "required", "pattern", "items"]
KEYS += ["minLength", "maximum", "nullable", "tool_calls", "reasoning_effort", "x-guidance", "index", "refusal"]


def mutated(value, rng):
    """With one part, at any depth, replaced, repeated, removed or added."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (luck := rng.random()) < 0.8:
        copy[key] = mutated(value[key], rng)
    elif luck < 0.85:
        del copy[key]
    else:
        copy = copy * 3 if isinstance(copy, list) else copy | {rng.choice(KEYS): rng.choice(ODD)}
    return copy


@contextlib.contextmanager
def capped(case):
    """What goes over the cap has hung or bloated. A sound case takes a hundredth of it."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"Too slow: {str(case)[:500]}"))
    signal.setitimer(signal.ITIMER_VIRTUAL, 20)
    tracemalloc.start()
    try:
        with contextlib.suppress(MoEJaxError, ApiError):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**27, str(case)[:500]
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = copy_checkpoint(GRANITE, tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    prompts = prepare(folder, {}).reader()
    prompts.chats(chat("Hi"), SamplingParams(structured_outputs={"regex": "a"}))  # Its imports are not under the cap.
    return prompts


@pytest.mark.parametrize(("seed", "count"), [(0, 400), pytest.param(1, 8000, marks=pytest.mark.slow)])
def test_the_request_reader_accepts_or_refuses_any_body(prompts, seed, count):
    rng, reader, accepted = random.Random(seed), RequestReader(prompts, "a", "key"), 0
    for _ in range(count):
        route, body = rng.choice(BODIES)
        for _ in range(rng.randint(1, 2)):
            body = mutated(body, rng)
        with capped(body):
            may_be_slow(data := json.dumps(body).encode())
            getattr(reader, route)(data)
            accepted += 1
    assert count / 10 < accepted < count * 0.9


@pytest.mark.parametrize(("seed", "count"), [(0, 60), pytest.param(1, 2000, marks=pytest.mark.slow)])
def test_any_tools_schema_is_refused_or_its_calls_can_be_read(prompts, seed, count):
    rng, read = random.Random(seed), 0
    for _ in range(count):
        format, properties = rng.choice(list(formats().values())), {"p0": rng.choice(SPELLINGS)[0]}
        tools = [tool(mutated(SCHEMA | {"properties": properties}, rng))]
        template = {"chat_template": "{# " + format.marker + " #}{{ tools[0].function.name }}{{ messages[0].content }}"}
        for choice in ("auto", "required"):
            with capped(tools):
                (prompt,) = prompts.chats(chat("Hi"), None, template, ToolUse(tools, choice))
                text = format.write_calls([{"name": "f", "arguments": {"p0": "7"}}])
                read += len(prompt.reply.parser().feed(text, ends=True).tool_calls)
    assert read > count


def random_lark(rng):
    atoms = ['"a"', '"ab"', '""', "/[ab]+/", "/(a|b)*c/", "/a{2,9}/", "start", "x", "y", "T", '%json {"type": "null"}']

    def body():
        parts = [rng.choice(atoms) + rng.choice(["", "", "?", "*", "+", "{3}"]) for _ in range(rng.randint(1, 4))]
        return "".join(part + rng.choice([" ", " ", " | "]) for part in parts) + rng.choice(atoms)

    return f"start: {body()}\nx: {body()}\ny: {body()}\nT: /a+/ & /.{{{rng.randrange(3)}}}/"


@pytest.mark.slow
def test_a_random_grammar_is_refused_or_can_be_followed(prompts):
    rng, followed = random.Random(0), 0
    for lark in (random_lark(rng) for _ in range(40)):
        with capped(lark):
            matcher = prompts.grammars.matcher(prompts.grammars.checked({"grammar": lark})).deep_copy()
            for _ in range(50):
                if allowed := [id for id, bias in enumerate(matcher.compute_logit_bias()) if bias and id != 2]:
                    matcher.consume_token(rng.choice(allowed))
            assert not matcher.is_error(), lark
            followed += 1
    assert followed > 5


CHAIN = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(5000)} | {"d5000": {"type": "integer"}}
GBNF = "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(10_000)) + 'r10000 ::= "a"'


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": {"$defs": CHAIN, "$ref": "#/$defs/d0"}}, "chained too deeply"),
        (
            {"grammar": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(12_000)) + 'r12000: "a"'},
            "too deeply",
        ),
        ({"grammar": "start: A\nA: " + '"a"? ' * 30_000}, "more than 128 MiB"),
        ({"grammar": GBNF}, f"more than {grammar_trial.MAX_SECONDS} s"),
    ],
    ids=["references", "rules", "memory", "time"],
)
def test_a_grammar_that_would_kill_or_stall_the_process_is_refused_and_the_next_is_served(prompts, structure, message):
    with pytest.raises(MoEJaxError, match=message):
        prompts.completions("Hi", SamplingParams(structured_outputs=structure))
    assert prompts.completions("Hi", SamplingParams(structured_outputs={"regex": message}))
