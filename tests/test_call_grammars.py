"""The grammar that forces a call and the parser that reads it agree. The jsonschema library judges the arguments."""

import json
import random

import jsonschema
import numpy as np
import pytest

from moe_jax import MoEJaxError
from moe_jax.text.chat import ChatReader
from moe_jax.text.grammar import Grammars
from moe_jax.text.reply_formats import formats
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.text.tool_choice import ToolUse, plan_reply
from tests.chats import SCHEMA, SPELLINGS, TEXT, UNITS, WHOLE, chat, tool, with_tokens

EOS, VOCAB = 2, 320
# jsonschema does not know OpenAPI's nullable.
JUDGE = jsonschema.Draft202012Validator(SCHEMA | {"properties": SCHEMA["properties"] | {"p6": SPELLINGS[4][0]}})
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
SPECIAL = [
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "｜DSML｜",
    "<minimax:tool_call>",
    "<|tool_call_begin|>",
    "<｜tool▁call▁begin｜>",
]
SPECIAL += ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|tool_calls_section_begin|>"]
SPECIAL += ["<|open|>", "<|close|>", "<|sep|>", "]<]minimax[>[", "<mm:think>", "</mm:think>"]
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']


class Model:
    def __init__(self, folder, tokens):
        self.tokenizer = Tokenizer(with_tokens(folder, "a", tokens))
        self.reader, self.grammars = ChatReader(self.tokenizer), Grammars(self.tokenizer, VOCAB)

    def plan(self, name, tools, choice="required", structure=None, prompt=""):
        template = "{# " + formats()[name].marker + " #}{{ tools | tojson }}{{ messages[0].content }}"
        conversation = self.reader.read("It", chat("Hi"), tools, {"chat_template": template})
        self.form, structure = plan_reply(conversation, prompt, ToolUse(tools, choice), structure, self.grammars)
        self.start = self.grammars.matcher(structure)
        return structure

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def allows(self, text):
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(self.ids(text)) and matcher.is_accepting()

    def read(self, text):
        parts = self.form.parser().feed(text, ends=True)
        return parts.content, [json.loads(call["function"]["arguments"]) for call in parts.tool_calls]

    def babble(self, rng, pieces):
        """A whole reply that the grammar allows, made of these pieces wherever one fits, or None if it is too long."""
        matcher, ids = self.start.deep_copy(), []
        while len(ids) < 1500:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            assert not matcher.is_error(), (self.tokenizer.decode(ids), matcher.get_error())
            if EOS in allowed and (len(allowed) == 1 or rng.random() < 0.7):
                return self.tokenizer.decode(ids, skip_special_tokens=False)
            tried = rng.sample(pieces, len(pieces) if len(allowed) > 100 else 0)
            new = next((one for one in tried if matcher.validate_tokens(one) == len(one)), None)
            ids += (new := new or [rng.choice([id for id in allowed if id != EOS])])
            matcher.consume_tokens(new)
        return None


@pytest.fixture(scope="module", params=["tags are text", "tags are tokens"])
def model(request, tmp_path_factory):
    tokens = dict.fromkeys(TAGS, False) | dict.fromkeys(SPECIAL, True) if request.param == "tags are tokens" else {}
    return Model(tmp_path_factory.mktemp("tokenizer"), tokens)


@pytest.mark.parametrize("name", formats())
def test_every_right_value_is_allowed_and_is_read_as_it_was_written(model, name):
    model.grammars.checked(model.plan(name, [tool()]))
    for index, (_, values) in enumerate(SPELLINGS):
        for value in values:
            text = formats()[name].write_calls([{"name": "f", "arguments": {f"p{index}": value}}])
            assert model.allows(text), text
            assert json.dumps(model.read(text)) == json.dumps(("", [{f"p{index}": value}]))


@pytest.mark.parametrize("name", formats())
def test_whatever_is_allowed_is_read_as_a_call_that_fits_its_schema(model, name):
    model.plan(name, [tool()], {"type": "function", "function": {"name": "f"}})
    format, rng = formats()[name], random.Random(0)
    words = ['"', '"', "7", "null", "true", " ", "\n", "[1]", "{}", "ab", "\\", *format.tags(has_tools=True)]
    value_end = format.writing.parameter or format.writing.quote or format.writing.namespace or '"'
    words += [value_end.rpartition("VALUE")[2]] * 6 + [format.writing.reasoning_end] * 3
    pieces = [model.ids(word) for word in words]
    replies = list(filter(None, (model.babble(rng, pieces) for _ in range(12))))
    assert len(replies) > 8
    for text in replies:
        content, calls = model.read(text)
        assert (content.strip(), len(calls)) == ("", 1), text
        JUDGE.validate(calls[0])


def closed(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


SHORT = TEXT | {"minLength": 1, "maxLength": 2}
NESTED = closed(
    ["pair", "shapes"],
    pair={"type": "array", "prefixItems": [SHORT, WHOLE | {"maximum": 5}], "items": False, "minItems": 2},
    shapes={"type": "array", "items": {"$ref": "#/$defs/Shape"}, "minItems": 1, "maxItems": 3},
    counts={"type": "object", "additionalProperties": WHOLE},
    either={"anyOf": [SHORT, {"type": "array", "items": SHORT, "maxItems": 1}]},
)
SHAPES = [closed(["kind", "size"], kind={"const": k}, size=size) for k, size in (("a", SHORT), ("b", WHOLE))]
NESTED["$defs"] = {"Shape": {"anyOf": [*SHAPES, closed(["inner"], inner={"$ref": "#/$defs/Shape"})]}}


@pytest.mark.parametrize("name", ["gemma4", "minimax_m3"])
def test_nested_values_are_held_to_their_schemas(model, name):
    model.grammars.checked(model.plan(name, [tool(NESTED)], {"type": "function", "function": {"name": "f"}}))
    format, judge, rng = formats()[name], jsonschema.Draft202012Validator(NESTED), random.Random(0)
    shapes = [{"kind": "a", "size": "7"}, {"inner": {"kind": "b", "size": 7}}]
    changes = [{}, {"counts": {"x": 1, "y": 2}}, {"counts": {}}, {"either": []}, {"either": "7"}, {"either": ["7"]}]
    changes += [{"pair": ["7"]}, {"pair": ["7", 6]}, {"pair": ["7", 1, 1]}, {"shapes": []}, {"shapes": shapes * 2}]
    changes += [{"shapes": [{"kind": "b", "size": "x"}]}, {"shapes": [{"kind": "b"}]}, {"counts": {"x": "y"}}]
    for change in changes:
        arguments = {"pair": ["7", 5], "shapes": shapes} | change
        text = format.write_calls([{"name": "f", "arguments": arguments}])
        assert model.allows(text) == judge.is_valid(arguments), text
        assert not judge.is_valid(arguments) or model.read(text) == ("", [arguments])
    words = ["7", "a", ":", ">", format.writing.quote or format.writing.namespace, format.writing.reasoning_end]
    replies = list(filter(None, (model.babble(rng, list(map(model.ids, words))) for _ in range(6))))
    assert len(replies) > 3
    for text in replies:
        judge.validate(*model.read(text)[1])


@pytest.mark.parametrize(
    ("name", "schema", "message"),
    [
        ("gemma4", closed(**{"a:b": TEXT}), "cannot have a parameter named 'a:b'"),
        ("minimax_m3", closed(tool_call=TEXT), "cannot have a parameter named 'tool_call'"),
        ("gemma4", closed(a={"type": "array", "uniqueItems": True}), "cannot enforce 'uniqueItems'"),
        ("gemma4", closed(a={"type": "array", "minItems": 2, "maxItems": 1}), "No list can have"),
        ("minimax_m3", closed(a=closed(["b"], b=False)), "No value can be written for the parameter 'b'"),
    ],
)
def test_what_a_nested_call_cannot_be_held_to_is_refused(model, name, schema, message):
    with pytest.raises(MoEJaxError, match=message):
        model.plan(name, [tool(schema)])


K3 = '<|open|>message role="assistant"<|sep|>'
K3_START, K3_END, K3_LAST = "<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"
K3_CALL = '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'


@pytest.mark.parametrize(
    ("name", "prompt", "text", "parts"),
    [
        ("kimi_k3", K3 + "<|open|>think<|sep|>", f"Hm<|close|>think<|sep|>{K3_START}7{K3_END}{K3_LAST}", ("7", [])),
        ("kimi_k3", K3 + K3_START, K3_END + K3_CALL + K3_LAST, ("", [{}])),
        ("minimax_m3", "]~b]ai\n", "</mm:think>7", ("7", [])),
        ("gemma4", "<|turn>model\n<|channel>thought\n", "Hm\n<channel|><|tool_call>call:f{}<tool_call|>", ("", [{}])),
        ("deepseek_v4", "<｜Assistant｜></think>", "<think>Hm</think>7", None),
    ],
)
def test_a_grammar_allows_the_tags_that_follow_its_prompt(model, name, prompt, text, parts):
    model.plan(name, [tool(None)], "auto", {"json": WHOLE}, prompt)
    assert (model.read(text) if model.allows(text) else None) == parts


ROOT = {"type": "object", "properties": {"a": TEXT}, "required": ["a"]}


@pytest.mark.parametrize("name", ["hermes", "glm", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/definitions/root", "definitions": {"root": ROOT}},
        {"allOf": [{"properties": ROOT["properties"]}, {"required": ["a"]}]},
        {"anyOf": [ROOT, {"properties": {"b": WHOLE}, "required": ["b"]}]},
        {"type": "object", "required": ["a"], "additionalProperties": TEXT},
    ],
)
def test_the_parameters_themselves_may_be_spelled_in_any_way(model, name, schema):
    model.plan(name, [tool(schema)])
    right, wrong = (formats()[name].write_calls([{"name": "f", "arguments": one}]) for one in ({"a": "7"}, {}))
    assert (model.allows(right), model.read(right), model.allows(wrong)) == (True, ("", [{"a": "7"}]), False)


@pytest.mark.parametrize("name", formats())
@pytest.mark.parametrize("structure", [None, {"json": TEXT}])
def test_a_tool_can_be_called_in_each_way_that_is_read_and_none_escapes_its_schema(model, name, structure):
    model.plan(name, [tool(ROOT | {"properties": {"a": UNITS}}, strict=True)], "auto", structure)
    format = formats()[name]
    before = "" if format.has_channels else "\n" if structure else "So: "
    for begin in (format.writing.begin, *format.writing.other_begins):
        spelled = format._replace(writing=format.writing._replace(begin=begin))
        right, wrong = (before + spelled.write_calls([{"name": "f", "arguments": {"a": a}}]) for a in "78")
        assert (model.allows(right), model.read(right)[1], model.allows(wrong)) == (True, [{"a": "7"}], False)
    answer = json.dumps("<function=f></function>" if structure else "1 < 2")
    assert model.allows(format.writing.answer_begin + answer)
    assert model.read(format.writing.answer_begin + answer) == (answer, [])


@pytest.mark.parametrize("name", ["glm", "qwen_xml"])
def test_an_unquoted_string_is_held_to_its_format(model, name):
    examples = {  # Right and wrong values, by RFC 3339, 4291, 1123 and 3986.
        "duration": ("P1Y2M3DT4H5M6S PT36H P2W", "P PT 1D P1H"),
        "ipv6": (
            ":: ::1 fe80:: 2001:db8::8a2e:370 1:2:3:4:5:6:7:8 1:2:3:4:5:6:7::",
            "1:2 1::2::3 g:: 1:2:3:4::5:6:7:8",
        ),
        "hostname": ("a a-1.example", "-a a_b a..b"),
        "uri": ("https://u@a.example:80/b%20c?d=/e#f urn:a:b file:///a http://[::1]/", "a.example /a a:%z a:é a://b:c"),
    }
    model.grammars.checked(model.plan(name, [tool({"properties": {key: TEXT | {"format": key} for key in examples}})]))
    for key, (right, wrong) in examples.items():
        values = f"{right} {wrong}".split()
        calls = {one: formats()[name].write_calls([{"name": "f", "arguments": {key: one}}]) for one in values}
        assert [value for value, text in calls.items() if model.allows(text)] == right.split()


def test_allowed_tools_narrows_the_choice(model):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool(None, "g")]}}
    model.plan("hermes", [tool(None), tool(None, "g")], choice)
    calls = [formats()["hermes"].write_calls([{"name": name}]) for name in "fg"]
    assert [model.allows(text) for text in (*calls, "No.")] == [False, True, True]


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"a": {"$ref": "#/$defs/none"}}, "which is not in it"),
        ({"a": TEXT | {"not": {"const": "x"}}}, "cannot enforce 'not'"),
        ({"a": {"allOf": [{"$ref": "#/properties/b"}] * 999}, "b": {"enum": list(range(999))}}, "is too large"),
        ({"a": TEXT | {"format": "regex"}}, "cannot enforce the format 'regex'"),
        ({"a<": TEXT}, "cannot have a parameter named"),
        ({"a": {"allOf": [{"anyOf": [TEXT, TEXT | {"title": "a"}]}] * 9}}, "more than 256 alternatives"),
    ],
)
def test_what_a_bare_call_cannot_be_held_to_is_refused(model, properties, message):
    with pytest.raises(MoEJaxError, match=message):
        model.plan("glm", [tool({"properties": properties})])
