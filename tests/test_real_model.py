"""The published Granite and SmolLM2 against transformers, and Granite under grammars and behind the server."""

import asyncio
import json
import subprocess
import sys

import anthropic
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


@pytest.fixture(scope="module")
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


# Each conversation has two rounds of a call and its result. No model could guess what the tool returns.
CELSIUS = {"Paris": "17", "Oslo": "-23"}
QUESTION = "What is the weather in {}?"
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
CITY = object_of(city={"type": "string"})


def weather_in(city):
    return f"It is {CELSIUS[city]} degrees Celsius in {city}."


def test_two_rounds_of_calls_by_chat_completions(client):
    messages, tools = [], [{"type": "function", "function": WEATHER | {"parameters": CITY}}]

    def reply():
        with client.chat.completions.stream(model=NAME, messages=messages, tools=tools, temperature=0) as stream:
            messages.append(stream.get_final_completion().choices[0].message)
        return messages[-1]

    for city, degrees in CELSIUS.items():
        messages.append({"role": "user", "content": QUESTION.format(city)})
        (call,) = reply().tool_calls
        messages.append(
            {"role": "tool", "tool_call_id": call.id, "content": weather_in(**json.loads(call.function.arguments))}
        )
        assert degrees in reply().content


def test_two_rounds_of_calls_by_responses(client):
    items, tools = [], [{"type": "function", **WEATHER, "parameters": CITY}]

    def reply():
        with client.responses.stream(model=NAME, input=items, tools=tools, temperature=0) as stream:
            response = stream.get_final_response()
        items.extend(response.output)
        return response

    for city, degrees in CELSIUS.items():
        items.append({"role": "user", "content": QUESTION.format(city)})
        (call,) = reply().output
        items.append(
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": weather_in(**json.loads(call.arguments)),
            }
        )
        assert degrees in (response := reply()).output_text
    assert response.usage.input_tokens_details.cached_tokens > 0


def test_two_rounds_of_calls_by_messages(client):
    messages, fields = [], {"tools": [WEATHER | {"input_schema": CITY}], "extra_body": {"temperature": 0}}

    def reply():
        with theirs.messages.stream(model=NAME, max_tokens=200, messages=messages, **fields) as stream:
            messages.append({"role": "assistant", "content": stream.get_final_message().content})
        return messages[-1]["content"]

    with anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="none") as theirs:
        for city, degrees in CELSIUS.items():
            messages.append({"role": "user", "content": QUESTION.format(city)})
            (call,) = reply()
            result = {"type": "tool_result", "tool_use_id": call.id, "content": weather_in(**call.input)}
            messages.append({"role": "user", "content": [result]})
            assert degrees in reply()[0].text


def test_two_rounds_of_calls_by_the_agents_sdk(client, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return weather_in(city)

    async def converse():
        # The SDK takes what is before the first slash of a name for its provider.
        settings, items = agents.ModelSettings(temperature=0), []
        agent = agents.Agent(name="Forecaster", model=f"openai/{NAME}", tools=[get_weather], model_settings=settings)
        for city, degrees in CELSIUS.items():
            result = agents.Runner.run_streamed(agent, [*items, {"role": "user", "content": QUESTION.format(city)}])
            async for _ in result.stream_events():
                pass
            assert degrees in result.final_output
            items = result.to_input_list()

    asyncio.run(converse())
    assert asked == list(CELSIUS)
