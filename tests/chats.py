"""Tokenizers with chosen control tokens, and small templates that each have one family's habits."""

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
