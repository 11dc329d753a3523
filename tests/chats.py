"""Tokenizers with chosen control tokens, small templates that each have one family's habits, and tools' schemas."""

import datetime
import json
import shutil

from tests.helpers import GRANITE

# Each takes the place of a byte that UTF-8 never uses. As in DeepSeek's tokenizer, some are not marked as special.
ADDED = {"<|user|>": True, "<|bot|>": False, "<|tool|>": True, "<|end|>": True, "<think>": False, "</think>": False}

_SPEAKER = "{{ {'user': '<|user|>', 'system': '<|user|>', 'assistant': '<|bot|>', 'tool': '<|tool|>'}[m.role] }}"
_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}"
_TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"


def _template(body, prompt="<|bot|>", start=""):
    loop = "{% for m in messages %}" + body + "{% endfor %}"
    return start + _TOOLS + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


TEMPLATES = {
    "plain": _template(_SPEAKER + "{{ m.content }}" + _CALLS + "<eos>\n\n"),
    "dated": _template(_SPEAKER + "{{ m.content }}<eos>", start="{{ strftime_now('%d %b') }}"),
    # Qwen3: only the last turn has a think block.
    "thinks last": _template(
        _SPEAKER + "{% if m.role == 'assistant' and loop.last %}<think>"
        "{{ m.reasoning_content or m.content.rpartition('</think>')[0].removeprefix('<think>') }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}" + _CALLS + "<eos>"
    ),
    # Kimi-K2.5: the prompt opens a think block, and every finished turn has an empty one.
    "never thinks": _template(
        _SPEAKER + "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}" + _CALLS + "<eos>",
        "<|bot|><think>",
    ),
    # GLM: a turn is ended by the next speaker's token.
    "no end": _template(_SPEAKER + "{{ m.content | trim }}" + _CALLS, "<|bot|><think>"),
    # gpt-oss: the last turn has another end token.
    "two ends": _template(
        _SPEAKER + "{{ m.content }}" + _CALLS + "{{ '<eos>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    ),
    # Mixtral: no generation prompt, and the system message moves to the last question.
    "moves system": "{% for m in messages %}{% if m.role == 'user' %}[Q] "
    "{{ messages[0].content if messages[0].role == 'system' and loop.last }}{{ m.content }} [A]"
    "{% elif m.role == 'assistant' %} {{ m.content }}<eos>{% endif %}{% endfor %}",
    "no tokens": _template("[{{ m.role }}]{{ m.content }}", "[assistant]"),
}

UNITS, TEXT, WHOLE = {"type": "string", "enum": ["m", "7"]}, {"type": "string"}, {"type": "integer"}
DEFS = {"Units": UNITS, "Alias": {"$ref": "#/$defs/Units"}, "a/b": WHOLE}
DEFS["Tree"] = {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 2}
# Each way to spell a type, and values that it allows.
SPELLINGS = [
    (TEXT, ["", "7", '"a"', " a\n\nb ", "null", "1 < 2", "</function> </invoke> <|call|>"]),
    (UNITS, ["m", "7"]),
    ({"const": "true"}, ["true"]),
    ({"enum": ["a", 1, None, [2]]}, ["a", 1, None, [2]]),
    ({"type": ["string", "null"]}, ["a", "7", None]),
    ({"type": ["string", "null"], "enum": ["m", None]}, ["m", None]),
    ({"type": "string", "nullable": True}, ["a", None]),
    ({"anyOf": [UNITS, {"type": "null"}]}, ["7", None]),
    ({"oneOf": [TEXT, WHOLE]}, ["12ab", 12]),
    ({"allOf": [{"$ref": "#/$defs/Units"}], "description": "a"}, ["m"]),
    ({"$ref": "#/$defs/Alias"}, ["7"]),
    ({"$ref": "#/$defs/a~1b"}, [-3, 2**62 + 1]),
    ({"$ref": "#/properties/p0"}, ["7"]),
    ({"$ref": "#/$defs/Tree"}, [[[], [[]]]]),
    ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, ["a", ["a", "1"]]),
    ({"anyOf": [TEXT | {"maxLength": 2}, WHOLE | {"minimum": 10}]}, ["ab", 10]),
    ({"anyOf": [TEXT | {"pattern": "^[0-9]-[a-z]$"}, WHOLE]}, ["1-a", 15]),
    (TEXT | {"minLength": 2, "maxLength": 3}, ["é7"]),
    (TEXT | {"pattern": "ab"}, ["cabs"]),
    (TEXT | {"format": "date"}, ["2024-12-31"]),
    ({"type": "number"}, [1.5, 2**62 + 1]),
    ({"type": "boolean"}, [True, False]),
    (
        {"type": "object", "properties": {"a": TEXT}, "additionalProperties": False},
        [{"a": "7"}, {"a": "</parameter></invoke></function>"}],
    ),
    ({}, ["a", 7, {"a": None}]),
    (True, ["a", [1]]),
]
SCHEMA = {"type": "object", "properties": {f"p{i}": one for i, (one, _) in enumerate(SPELLINGS)}, "$defs": DEFS}
SCHEMA["additionalProperties"] = False
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"enum": ["Å <b>", "7"], "type": "string"}, "days": {"$ref": "#/$defs/days"}},
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 3}},
}


def tool(schema=SCHEMA, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": schema, **fields}}


def chat_model(folder, template, eos=("<eos>",), weights=False):
    """The Granite fixture's byte tokenizer, with `ADDED`."""
    shutil.copytree(GRANITE, folder, dirs_exist_ok=True, ignore=None if weights else shutil.ignore_patterns("*.safe*"))
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    for (name, special), spare in zip(ADDED.items(), "\xff\xfe\xfd\xfc\xfb\xfa", strict=True):
        vocab[name] = vocab.pop(spare)
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": vocab[name], "content": name, "special": special})
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "<eos>", "chat_template": template}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [vocab[name] for name in eos]}))
    return folder


def with_tokens(folder, template, tokens, model_type="granitemoe"):
    """The Granite fixture's byte tokenizer and more tokens, each of which is special or not."""
    spec, config = (json.loads((GRANITE / name).read_text()) for name in ("tokenizer.json", "config.json"))
    for name, special in tokens.items():
        id = spec["model"]["vocab"][name] = len(spec["model"]["vocab"])
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": id, "content": name, "special": special})
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "<eos>", "chat_template": template}
    files = {"tokenizer": spec, "tokenizer_config": settings, "config": config | {"model_type": model_type}}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


class Tomorrow(datetime.date):
    @classmethod
    def today(cls):
        return super().today() + datetime.timedelta(1)
