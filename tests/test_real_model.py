"""The published Granite and SmolLM2 against transformers, and Granite under grammars and behind the server."""

import json
import subprocess
import sys

import jsonschema
import openai
import pytest

import moe_jax
from tests.helpers import FIXTURES, greedy

pytestmark = pytest.mark.hub

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize(
    ("name", "folder", "layout"),
    [(NAME, "granite-1b", layout) for layout in ("single", "dep4", "tep4", "dtp2ep2")]
    + [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2", "single")],
)
def test_float32_greedy_output_is_exactly_that_of_transformers(name, folder, layout):
    rows = [json.loads(line) for line in (FIXTURES / folder / "greedy.jsonl").read_text("utf-8").splitlines()]
    llm = moe_jax.LLM(name, layout=layout, dtype="float32", kv_cache={"max_tokens": 512})
    outputs = llm.generate([row["prompt"] for row in rows], greedy(16, ignore_eos=False))
    assert [{"prompt": o.prompt, "token_ids": o.token_ids, "text": o.text} for o in outputs] == rows


def object_of(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def test_sampled_replies_are_valid_against_their_schemas():
    text, count = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 120}
    node = object_of(name=text, children={"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2})
    schemas = {
        "Invent a person.": object_of(name=text, age=count, email={"type": "string", "format": "email"}),
        "List three cities in 中国, in Chinese.": {"type": "array", "items": text, "minItems": 3, "maxItems": 3},
        "Rate the film Alien.": object_of(verdict={"enum": ["good", "bad"]}, score={"type": "number", "maximum": 10}),
        "Invent a part.": object_of(
            code=text | {"pattern": "^[A-Z]{2}-[0-9]{4}$"}, stock={"anyOf": [count, {"type": "null"}]}
        ),
        "Give a very small family tree.": {"$defs": {"node": node}, "$ref": "#/$defs/node"},
    }
    chats = [[{"role": "user", "content": f"{task} Answer in JSON."}] for task in schemas]
    params = [
        moe_jax.SamplingParams(n=12, seed=0, max_tokens=200, structured_outputs={"json": s}) for s in schemas.values()
    ]
    outputs, finished = moe_jax.LLM(NAME).chat(chats, params), 0
    for schema, output in zip(schemas.values(), outputs, strict=True):
        for sample in (sample for sample in output.outputs if sample.finish_reason == "stop"):
            jsonschema.validate(json.loads(sample.text), schema)
            finished += 1
    print(finished, "of 60 finished")
    assert finished >= 50


def test_with_a_tool_and_a_schema_it_calls_and_then_answers():
    tools = [
        {"type": "function", "function": {"name": "get_weather", "parameters": object_of(city={"type": "string"})}}
    ]
    params = greedy(40, ignore_eos=False, structured_outputs={"json": object_of(celsius={"type": "number"})})
    llm, messages = moe_jax.LLM(NAME), [{"role": "user", "content": "What is the weather in Oban?"}]
    (call,) = llm.chat(messages, params, tools=tools)[0].outputs[0].tool_calls
    assert json.loads(call["function"]["arguments"]) == {"city": "Oban"}
    messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "11 C"}]
    assert json.loads(llm.chat(messages, params, tools=tools)[0].outputs[0].content) == {"celsius": 11}


@pytest.fixture
def client():
    command = [
        sys.executable,
        "-m",
        "moe_jax.serve",
        "--model",
        NAME,
        "--port=0",
        "--max-batch-size=1",
        "--max-num-tokens=64",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with openai.OpenAI(base_url=server.stdout.readline().strip(), api_key="none") as client:
                yield client
        finally:
            server.terminate()


def test_the_openai_client(client):
    def ask(*messages, **fields):
        chat = [{"role": "user", "content": one} if isinstance(one, str) else one for one in messages]
        return client.chat.completions.create(**{"model": NAME, "messages": chat, "temperature": 0} | fields)

    answer = ask("What is the capital of France?").choices[0].message.content
    assert "Paris" in answer
    assert (
        "".join(c.choices[0].delta.content or "" for c in ask("What is the capital of France?", stream=True)) == answer
    )

    schema = object_of(capital={"type": "string"})
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    assert json.loads(ask("What is France's capital?", response_format=form).choices[0].message.content) == {
        "capital": "Paris"
    }

    weather = {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": object_of(city={"type": "string"}),
    }
    question, tools = "What is the weather in Oslo?", [{"type": "function", "function": weather}]
    for choice in ("auto", "required"):
        message = ask(question, tools=tools, tool_choice=choice).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    assert "17" in ask(question, message, result, tools=tools).choices[0].message.content

    echoed = client.completions.create(model=NAME, prompt="One, two, three, four", echo=True, logprobs=1, max_tokens=0)
    logprobs = echoed.choices[0].logprobs
    assert ("".join(logprobs.tokens), logprobs.token_logprobs[0]) == ("One, two, three, four", None)
    assert logprobs.token_logprobs[-1] > -1
    for bad in ({"temperature": -1}, {"max_tokens": 10**6}, {"n": 0}):
        with pytest.raises(openai.BadRequestError):
            ask("Hi", **bad)
