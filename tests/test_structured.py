"""Structured output. Python's `re` and the jsonschema library judge the text."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from moe_jax import LLM, MoEJaxError, SamplingParams
from moe_jax.engine import engine as engine_module
from moe_jax.text import grammar
from tests.helpers import FIXTURES, GRANITE, engine_of, greedy, keep_largest_steps


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "猫"]
    name: str = pydantic.Field(max_length=5)
    legs: list[pydantic.conint(ge=0, le=4)] = pydantic.Field(max_length=3)
    model_config = pydantic.ConfigDict(extra="forbid")


@pytest.fixture(scope="module")
def llm():
    return keep_largest_steps(LLM(GRANITE, dtype="float32", max_batch_size=8, max_num_tokens=16))


def texts(llm, structure, **values):
    params = SamplingParams(structured_outputs=structure, n=12, seed=0, temperature=3, max_tokens=200, **values)
    (output,) = llm.generate("Hi", params)
    assert {sample.finish_reason for sample in output.outputs} == {"stop"}
    return [sample.text for sample in output.outputs]


def test_a_schema_in_any_spelling_gives_the_same_valid_json(llm):
    schema = Pet.model_json_schema()
    found = texts(llm, {"json": schema})
    for text in found:
        jsonschema.validate(json.loads(text), schema)
    assert len(set(found)) > 6
    assert found == texts(llm, {"json": json.dumps(schema, indent=2)}) == texts(llm, {"json": Pet, "regex": None})


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[0-9]{2,4}/(é|x)"}, r"[0-9]{2,4}/(é|x)"),
        ({"choice": ["yes", "yes!", '"😀"', "a|b"]}, r'yes!?|"😀"|a\|b'),
        ({"grammar": 'start: "(" start? ")"'}, r"\(+\)+"),
        ({"grammar": 'root ::= "a" digit digit\ndigit ::= [0-9]'}, r"a[0-9]{2}"),
    ],
)
def test_text_matches_even_if_the_end_is_ignored(llm, structure, pattern):
    found = texts(llm, structure, ignore_eos=True, frequency_penalty=1)
    assert [text for text in found if not re.fullmatch(pattern, text)] == []
    assert len(set(found)) > 1


YES = {"enum": ["yes"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "a", "strict": True, "schema": YES},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": YES}},
        {"type": "function", "function": {"name": "a", "description": "b", "parameters": YES}},
        {"format": {"type": "json_schema", "name": "a", "schema": YES}},
        {"name": "a", "input_schema": YES},
        YES | {"schema": {"type": "null"}},
    ],
)
def test_a_schema_is_taken_out_of_its_wrapper(schema):
    assert SamplingParams(structured_outputs={"json": schema}).structured_outputs["json"]["enum"] == ["yes"]


@pytest.mark.parametrize(
    ("structure", "text"),
    [
        ({"json": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}, "1234567890123456789"),
        ({"json": {"type": "array", "items": {"type": "string", "nullable": True}}}, '["a", null]'),
        ({"choice": [f"x{i}" for i in range(5000)]}, "x4999"),
    ],
)
def test_a_right_value_is_allowed(llm, structure, text):
    ids, grammars = [*llm.tokenizer.encode(text, add_special_tokens=False), 2], llm.reader.grammars
    assert grammars.matcher(grammars.checked(structure)).validate_tokens(ids) == len(ids)


def test_allowed_tokens_that_leave_nothing_are_refused_but_need_not_include_a_grammars_end(llm):
    (a,) = llm.tokenizer.encode("a", add_special_tokens=False)
    assert set(texts(llm, {"regex": "[ab]{3}"}, allowed_token_ids=[a])) == {"aaa"}
    for values in ({"structured_outputs": {"regex": "b"}}, {"min_tokens": 1, "stop_token_ids": [a]}):
        with pytest.raises(MoEJaxError, match="allowed_token_ids"):
            llm.add_request("Hi", SamplingParams(allowed_token_ids=[a, 2], **values))


def test_min_tokens_holds_until_the_grammar_is_complete(llm):
    assert set(texts(llm, {"regex": "a{1,4}"}, min_tokens=9)) == {"aaaa"}


def test_masks_are_made_after_their_step_is_launched(llm, monkeypatch):
    order, engine = [], engine_of(llm)
    for owner, name in ((engine.runner, "forward"), (engine.runner, "read"), (engine_module, "make_masks")):
        run = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, run=run, **k: order.append(run.__name__) or run(*a, **k))
    llm.generate([5], greedy(3, structured_outputs={"regex": "a+"}, min_tokens=3))
    assert order[order.index("forward") :] == ["forward", "make_masks", *["forward", "read", "make_masks"] * 2, "read"]


def test_a_grammar_that_fails_midway_fails_only_its_request(llm, monkeypatch):
    monkeypatch.setattr(llm.reader.grammars, "checked", dict)  # As if the trial had not come that way.
    stream = llm.stream([5], greedy(40))
    tokens = [next(stream).token_id]
    with pytest.raises(MoEJaxError, match="The grammar for prompt 1 cannot go on") as raised:
        llm.generate([[5], [6]], [greedy(), greedy(structured_outputs={"grammar": 'start: "a" rest\nrest: rest'})])
    assert raised.value.field == "structured_outputs"
    assert tokens + [delta.token_id for delta in stream] == llm.generate([5], greedy(40))[0].token_ids


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": {"type": "dog"}}, r"json: failed to compile JSON schema: Invalid type: dog\.$"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": 5}, "must be a schema"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "\udcff"}, "not valid JSON"),
        ({"regex": "a" * grammar.MAX_CHARACTERS}, "the limit is 262,144"),
        ({"grammar": "start: start"}, "no text matches it"),
        ({"grammar": 'start: "a" rest\nrest: rest'}, "cannot be ended"),
        ({"json": {"enum": [2**60 + 1]}}, "would round an integer"),
        ({"json": {"properties": {"id": {"const": {"a": [-(2**53) - 1]}}}}}, "would round an integer"),
        ({"json": {"items": {"minimum": 2**60 + 1}}}, "would round an integer"),
        ({"json": {"ok": {"type": "boolean"}}}, "would allow any JSON"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"choice": []}, "a list of strings"),
        ({"choice": "yes"}, "a list of strings"),
        ({"regex": "a", "choice": ["a"]}, "just one of"),
        ({"regexp": "a"}, "Did you mean 'regex'"),
    ],
)
def test_a_bad_grammar_is_refused_when_it_is_added(llm, structure, message):
    with pytest.raises(MoEJaxError, match=message):
        llm.add_request("Hi", SamplingParams(structured_outputs=structure))
    assert not llm.has_unfinished_requests()


def test_a_model_with_no_tokenizer_is_refused():
    with pytest.raises(MoEJaxError, match="structured_outputs needs a tokenizer"):
        LLM(FIXTURES / "mixtral").generate([5], SamplingParams(structured_outputs={"json_object": True}))
