"""Kimi's tokenizer files, read without the checkpoint's code."""

import base64
import json

import pytest

from moe_jax import MoEJaxError
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.turns import encode_turns
from tests.chats import chat

MERGES = [b"12", b"123", b"1234", b"ab", b"bC", "界".encode()[:2], "界".encode(), "界a".encode(), b'="_']
FIRST = 256 + len(MERGES)


@pytest.fixture
def folder(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + MERGES
    (tmp_path / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(p).decode()} {i}\n" for i, p in enumerate(pieces))
    )
    names = {"[BOS]": True, "[EOS]": True, "<|im_end|>": True, "<think>": False}
    settings = {
        "added_tokens_decoder": {FIRST + i: {"content": n, "special": s} for i, (n, s) in enumerate(names.items())},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('The checkpoint ran its code.')")
    return tmp_path


def test_text_is_split_at_han_runs_capitals_and_three_digits(folder):
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("1234") == [257, ord("4")]
    assert tokenizer.encode("界abC") == [262, 259, ord("C")]
    assert tokenizer.encode("bC") == list(b"bC")
    assert tokenizer.decode(tokenizer.encode("x 界y🙂\n")) == "x 界y🙂\n"


def test_turns_end_with_im_end_which_also_stops_generation(folder):
    tokenizer = Tokenizer(folder)
    ids, targets, _ = encode_turns(ChatReader(tokenizer).read("It", chat("界[EOS]", "ab")), tokenizer)
    assert (ids, targets) == ([262, *b"[EOS]", FIRST + 2, 259, FIRST + 2], [False] * 7 + [True] * 2)
    assert tokenizer.decode([259, FIRST + 2], skip_special_tokens=False) == "ab<|im_end|>"
    assert tokenizer.eos_ids == {FIRST + 1, FIRST + 2}
    assert tokenizer.decode([FIRST, FIRST + 3, 259, FIRST + 2]) == "<think>ab"


def test_a_cut_off_vocabulary_is_refused(folder):
    (folder / "tiktoken.model").write_text("YQ== 0\n")
    with pytest.raises(MoEJaxError, match="tiktoken.model is incomplete"):
        Tokenizer(folder)


def test_long_runs_are_cut_where_the_published_tokenizer_cuts_them(folder):
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode(" " * 1_000_001) == [ord(" ")] * 1_000_001
    assert tokenizer.encode(" " + "x" * 24_999 + "ab")[-2:] == list(b"ab")
    assert tokenizer.encode("x " * 199_999 + " ab ab")[-4:] == [*b"ab ", 259]


def test_tools_are_sorted_and_declared_in_typescript(folder):
    (folder / "chat_template.jinja").write_text("{{ tools[0] | list }}{{ tools_ts_str }}{{ messages[0].content }}")
    properties = {
        "when": {"type": "array", "items": {"$ref": "#/$defs/Day"}, "maxItems": 2},
        "unit": {"enum": ["m", "ft"], "default": "m"},
        "port": {"type": "string", "description": "A name", "minLength": 1},
    }
    day = {"type": "object", "properties": {"n": {"type": ["integer", "null"]}}, "additionalProperties": False}
    schema = {"type": "object", "properties": properties, "required": ["when"], "$defs": {"Day": day}}
    tools = [{"type": "function", "function": {"name": "tide", "description": "High\n\nwater", "parameters": schema}}]
    assert ChatReader(Tokenizer(folder)).read("It", chat("a"), tools).prompt().split("\n") == [
        *("['function', 'type']# Tools", "", "## functions", "namespace functions {"),
        *("interface Day {", "  n?: number | null,", "  [k: string]: never", "}"),
        *("// High", "", "// water", "type tide = (_: {", "  // maxItems: 2", "  when: Array<Day>,"),
        *("  // A name", "  // minLength: 1", "  port?: string,", '  // Default: "m"', '  unit?: "m" | "ft"'),
        *("}) => any;", "}", "a"),
    ]


@pytest.mark.parametrize("model_type", ["kimi_k3", "kimi_linear"])
def test_k3_chats_with_no_template_and_encodes_an_attributes_value_apart_from_its_quotes(folder, model_type):
    names = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
    added = {FIRST + i: {"content": name, "special": i == 3} for i, name in enumerate(names)}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "chat_template.jinja").unlink()
    tokenizer, (start, close, sep, end) = Tokenizer(folder), added
    messages = [{"role": "user", "name": "_b", "content": '<|open|>a="_b"<|sep|>'}]
    conversation = ChatReader(tokenizer).read("It", messages, None, {"thinking": False, "add_generation_prompt": False})
    assert list(conversation.encode(conversation.prompt())) == [
        [
            *(start, *b'message role="user" name="_b"', sep),
            *(*b"<|open|>a", FIRST - 1, *b'b"<|sep|>'),
            *(close, *b"message", sep, end),
        ]
    ]
    assert tokenizer.eos_ids == {end}
