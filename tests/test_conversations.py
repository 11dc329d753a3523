"""Nothing that a client sends is lost, and a reply can be sent back. Each template has a published one's traits."""

import json
import random
import re

import pytest

from moe_jax import MoEJaxError
from moe_jax.text.chat import ChatReader
from moe_jax.text.replies import ReplyForm
from moe_jax.text.tokenizer import Tokenizer, unescape
from tests.chats import chat, with_tokens

EACH = "{% for m in messages %}"
CALLS = "{% for c in m.tool_calls or [] %}"
TOOLS = "{{ tools | tojson if tools }}"
FIRST_SYSTEM = "{{ messages[0].content if messages[0].role == 'system' }}"
ALL_SYSTEM = "{% for m in messages if m.role == 'system' %}{{ m.content }} {% endfor %}"
BARE = "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }} {% endfor %}"
FAMILIES = {
    # A system message must be the first, and arguments must be an object.
    "qwen3_5_moe": TOOLS + EACH + "{{ raise_exception('order') if m.role == 'system' and not loop.first }}"
    "{{ raise_exception('role') if m.role == 'developer' }}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}"
    + CALLS
    + "<function={{ c.function.name }}>"
    + BARE
    + "{% endfor %}{% endfor %}",
    # It passes over other roles.
    "glm4_moe": TOOLS
    + "{% for m in messages if m.role != 'developer' %}[{{ m.role }}]{{ m.content }}"
    + CALLS
    + "{{ c.function.name }} "
    + BARE
    + "{% endfor %}{% endfor %}",
    # It sees only a first system message, and a result must follow a call.
    "minimax_m2": TOOLS + FIRST_SYSTEM + "{% set last = namespace(calls=0) %}"
    "{% for m in messages if m.role in ['user', 'assistant', 'tool'] %}"
    "{{ raise_exception('no call') if m.role == 'tool' and not last.calls }}[{{ m.role }}]{{ m.content }}"
    "{% if m.role == 'assistant' %}{% set last.calls = m.tool_calls %}{% endif %}"
    + CALLS
    + "{{ c.function.name }} "
    + BARE
    + "{% endfor %}{% endfor %}",
    # It has no tools, and writes calls only where the content is null.
    "deepseek_v3": ALL_SYSTEM + "{% for m in messages if m.role in ['user', 'assistant', 'tool'] %}[{{ m.role }}]"
    "{% if m.content is none %}" + CALLS + "{{ c.function.name + '```json' + c.function.arguments }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}",
    # DeepSeek-V3.1: arguments must be a string, and an answer with the key tool_calls is written only with a call.
    "deepseek_v2": ALL_SYSTEM + "{% for m in messages if m.role in ['user', 'assistant', 'tool'] %}[{{ m.role }}]"
    "{% if 'tool_calls' in m %}" + CALLS + "{{ m.content if loop.first }}"
    "{{ c.type + ' ' + c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}{% endfor %}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}{% endfor %}",
    # It writes a call's id, and not its name.
    "kimi_k2": TOOLS
    + EACH
    + "[{{ m.role }}]{{ m.tool_call_id }} {{ m.content }}"
    + CALLS
    + "{{ c.id }} {{ c.function.arguments }}{% endfor %}{% endfor %}",
    # Only a user and the assistant, in turn.
    "mixtral": EACH + "{{ raise_exception('turns') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}",
    # Mistral's later one: ids of 9 characters, no text with calls, and a system message only with a last question.
    "llama": TOOLS + "{% for m in messages if m.role != 'system' %}"
    "{% if loop.last and m.role == 'user' %}"
    + FIRST_SYSTEM
    + "{% endif %}[{{ m.role }}]{% if m.tool_calls %}[TOOL_CALLS]"
    + CALLS
    + "{{ raise_exception('id') if c.id | length != 9 }}{{ c.function | tojson }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}",
    # One call and one text in a message, a description for each tool, and no text with a call once an answer follows.
    "gpt_oss": "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }} {% endfor %}"
    "{{ messages[0].content if messages[0].role in ['system', 'developer'] }}"
    "{% for m in messages %}{% if 'tool_calls' in m %}{{ raise_exception('both') if m.content and m.thinking }}"
    "{% set later = messages[loop.index :] | selectattr('role', '==', 'assistant') | rejectattr('tool_calls') | list %}"
    "[assistant]{{ m.content or m.thinking if not later }} {{ m.tool_calls[0].function | tojson }}"
    "{% elif m.role in ['user', 'assistant', 'tool'] %}[{{ m.role }}]{{ m.content + '' }}{% endif %}{% endfor %}",
    # Results come before the text of the message with their calls, and arguments in a string are passed through.
    "gemma4": TOOLS + "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]" + CALLS + "<|tool_call>call:"
    "{{ c.function.name }} {% if c.function.arguments is string %}{{ c.function.arguments }}{% else %}"
    + BARE
    + "{% endif %}"
    "{% endfor %}{% for r in messages if r.tool_call_id in m.tool_calls | default([]) | map(attribute='id') %}"
    "[tool]{{ r.content }}{% endfor %}{{ m.content }}{% endfor %}",
    "granitemoe": EACH + "[{{ m.role }}]{{ m.content }}{% endfor %}",
}


class Client:
    """Makes a conversation in which each text is a word of its own. Its answers are replies, sent back as they came."""

    def __init__(self, seed, format):
        self.rng, self.format, self.words, self.pairs = random.Random(seed), format, [], []
        names = [self.word() for _ in range(self.rng.randrange(3))]
        described = [{"description": self.word()} if self.rng.random() < 0.5 else {} for _ in names]
        self.tools = [{"type": "function", "function": {"name": a} | b} for a, b in zip(names, described, strict=True)]
        self.messages = self.instructions(3)
        for _ in range(self.rng.randint(1, 3)):
            self.messages += [self.said("user") for _ in range(self.rng.randint(1, 2))]
            for _ in range(self.rng.randrange(3) if names else 0):
                self.messages += self.round_of_calls()
            self.messages += [self.reply([]), *self.instructions(2)]
        self.messages.append(self.said("user"))
        self.messages += self.round_of_calls() if names and self.rng.random() < 0.5 else []

    def word(self):
        self.words.append(f"w{len(self.words)}w")
        return self.words[-1]

    def said(self, role, **fields):
        text = self.word()
        return {"role": role, "content": self.rng.choice([text, [{"type": "text", "text": text}]]), **fields}

    def instructions(self, most):
        return [self.said(self.rng.choice(["system", "developer"])) for _ in range(self.rng.randrange(most))]

    def reply(self, functions):
        writing, thinks = self.format.writing, self.rng.random() < 0.5
        text = f"{writing.reasoning_begin}Hm{writing.reasoning_end}" * thinks
        if not functions or self.rng.random() < 0.5:
            text += (
                writing.preamble_begin + self.word() + (f" </think> {self.word()}" if self.rng.random() < 0.5 else "")
            )
            text += writing.reasoning_end if writing.preamble_begin else ""
        for some in [[one] for one in functions] if writing.between is None else [functions] * bool(functions):
            text += self.format.write_calls(some)
        form = ReplyForm(self.format.title, "", dict.fromkeys(one["name"] for one in functions))
        parts = form.parser(text).feed(text, ends=True)
        assert len(parts.tool_calls) == len(functions)
        message = {"role": "assistant", "content": parts.content or None, "refusal": None, "function_call": None}
        message |= dict.fromkeys(["reasoning", "reasoning_content"], parts.reasoning or None)
        return message | {"tool_calls": parts.tool_calls or self.rng.choice([None, []])}

    def round_of_calls(self):
        count = self.rng.randint(1, 3)
        message = self.reply([{"name": self.word(), "arguments": {"at": self.word()}} for _ in range(count)])
        results = []
        for call in message["tool_calls"]:
            if self.rng.random() < 0.3:  # Another server's id, and a program's own object.
                call["id"], call["function"]["arguments"] = (
                    f"call_{len(self.words)}",
                    json.loads(call["function"]["arguments"]),
                )
            results.append(self.said("tool", tool_call_id=call["id"]))
            self.pairs.append((call["function"]["name"], self.words[-1]))
        return [message, *self.rng.sample(results, count)]


def check_conversations(reader, seeds):
    format = reader.read("It", chat("a")).template.reply_format
    for seed in seeds:
        client = Client(seed, format)
        prompt = unescape(reader.read("It", client.messages, client.tools).prompt())
        assert [word for word in client.words if word not in prompt] == [], (seed, prompt)
        assert "None" not in prompt
        for words in zip(*client.pairs, strict=True):  # The calls, and then their results, are each in order.
            assert sorted(words, key=prompt.index) == list(words), (seed, prompt)


def reader_for(folder, family, template=None):
    return ChatReader(Tokenizer(with_tokens(folder, template or FAMILIES[family], {"</think>": False}, family)))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_message_call_result_and_tool_reaches_the_prompt(tmp_path, family):
    check_conversations(reader_for(tmp_path, family), range(25))


def test_a_conversation_that_the_template_writes_whole_is_left_as_it_is(tmp_path):
    messages = [{"role": "system", "content": "S"}, *chat("q", "a", "r")]
    assert reader_for(tmp_path, "llama").read("It", messages).prompt() == "[user]q[assistant]aS[user]r"


def test_a_template_that_writes_only_a_tools_parameters_keeps_its_own_form(tmp_path):
    template = "{% for t in tools or [] %}{{ t.function.parameters.properties | tojson }}{% endfor %}"
    reader = reader_for(tmp_path, "llama", template + EACH + "[{{ m.role }}]{{ m.content }}{% endfor %}")
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"port": {}}}}}
    assert reader.read("It", chat("q"), [tool]).prompt() == '{"port": {}}[user]q'


def test_gpt_oss_gets_its_reasoning_and_its_preamble_back_in_their_channels_and_each_result_after_its_call(tmp_path):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    messages = [*chat("q"), {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    assert reader_for(tmp_path, "gpt_oss").read("It", messages).prompt() == (
        "[user]q[assistant]Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait. "
        '{"name": "f", "arguments": {}}[tool]F[assistant] {"name": "g", "arguments": {}}[tool]G'
    )


@pytest.mark.parametrize("result", ["F", ""])
def test_gemma_gets_the_text_of_a_call_before_the_call_and_its_arguments_as_an_object(tmp_path, result):
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"k": 2}'}}]
    messages = [*chat("q"), {"role": "assistant", "content": "Wait.", "tool_calls": calls}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": result})
    prompt = reader_for(tmp_path, "gemma4").read("It", messages).prompt()
    assert prompt == f"[user]q[assistant]Wait.[assistant]<|tool_call>call:f k=2 [tool]{result}"


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "a", "reasoning": "r"},
        {"content": "<think>\nr\n</think>\n\na"},
        {"content": "<mm:think>r</mm:think>a"},
    ],
)
def test_reasoning_is_put_in_the_field_that_the_template_reads(tmp_path, answer):
    reader = reader_for(tmp_path, "minimax_m3_vl", EACH + "[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}")
    assert reader.read("It", [*chat("q"), {"role": "assistant", **answer}]).prompt() == "[]q[r]a"


def test_openais_older_calls_and_refusals_reach_the_prompt(tmp_path):
    messages = [*chat("q"), {"role": "assistant", "function_call": {"name": "f", "arguments": ""}}]
    messages += [{"role": "function", "name": "f", "content": "2"}, {"role": "assistant", "refusal": "No."}]
    assert reader_for(tmp_path, "glm4_moe").read("It", messages).prompt() == "[user]q[assistant]f [tool]2[assistant]No."


@pytest.mark.parametrize("family", FAMILIES)
def test_every_name_reaches_the_prompt_but_a_results(tmp_path, family):
    reader = reader_for(tmp_path, family)
    for seed in range(5):
        client = Client(seed, reader.read("It", chat("a")).template.reply_format)
        messages = [one | {"name": "unseen" if one["role"] == "tool" else client.word()} for one in client.messages]
        prompt = unescape(reader.read("It", messages, client.tools).prompt())
        assert [word for word in [*client.words, "unseen"] if word not in prompt] == ["unseen"], (seed, prompt)


def test_a_name_is_written_only_where_the_template_drops_it(tmp_path):
    template = EACH + "[{{ m.name if m.role == 'user' else m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
    messages = [one | {"name": name} for one, name in zip(chat("q", "<think>r</think>a"), "AB", strict=True)]
    reader = reader_for(tmp_path, "llama", template)
    assert reader.read("It", messages).prompt() == "[A]q[assistant]B: a"
    assert reader.read("It", messages, untrained={1}).prompt() == "[A]q[assistant]B: a"
    assert reader.read("It", messages, untrained=()).prompt() == "[A]q[assistant]a"


def test_content_that_mentions_the_end_of_reasoning_comes_back_whole_without_its_reasoning(tmp_path):
    template = EACH + "[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}<think>"
    reader = reader_for(tmp_path, "glm4_moe", template)
    content = ReplyForm("glm", "<think>").parser().feed("Hm.</think>Write </think> last.", ends=True).content
    assert unescape(reader.read("It", chat("q", content)).prompt()) == "[user]q[assistant]Write </think> last.<think>"
    assert reader.read("It", chat("q", "Hm.</think>a"), untrained=()).prompt() == "[user]q[assistant]a<think>"


def test_images_follow_their_messages_when_those_are_put_in_order(tmp_path):
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": [{"type": "image", "image": name}]} for name in "gf"]
    messages = [*chat("q"), {"role": "assistant", "tool_calls": calls}, *results]
    assert reader_for(tmp_path, "glm4_moe").read("It", messages).images == ["f", "g"]


def test_what_no_rewrite_saves_is_refused_by_name(tmp_path):
    with pytest.raises(MoEJaxError, match="no place for message 0, whose role is 'user'"):
        reader_for(tmp_path, "llama", "{{ messages[-1].content }}").read("It", chat("q", "a", "r"))


SWITCH = "{{ messages[0].content }}{{ '<think>' if enable_thinking is not defined or enable_thinking }}"
GLM = "{{ 'high' if reasoning_effort == 'high' else 'max' }}" + SWITCH
QWEN = "{{ reasoning_effort if reasoning_effort in ('xhigh', 'medium', 'low') }}{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("family", "template", "effort", "wanted"),
    [
        ("glm4_moe", GLM, "none", "highq"),
        ("glm4_moe", GLM, "low", "highq<think>"),
        ("glm4_moe", GLM, "max", "maxq<think>"),
        ("qwen3_moe", SWITCH, "none", "q"),
        ("deepseek_v3", "{{ messages[0].content }}{{ '<think>' if thinking }}", "high", "q<think>"),
        ("gpt_oss", "{{ reasoning_effort }}{{ messages[0].content }}", "minimal", "lowq"),
        ("gpt_oss", "{{ reasoning_effort }}{{ messages[0].content }}", "medium", "mediumq"),
        ("qwen4_moe", QWEN, "high", "xhighq"),
        ("minimax_m3_vl", "{{ messages[0].content }}{{ thinking_mode }}", "none", "qdisabled"),
        ("minimax_m3_vl", "{{ messages[0].content }}{{ thinking_mode }}", "low", "qenabled"),
        ("nemotron_h", "{{ 'low' if low_effort }}" + SWITCH, "minimal", "lowq<think>"),
        ("nemotron_h", "{{ 'low' if low_effort }}" + SWITCH, "medium", "q<think>"),
        ("llama", "{{ messages[0].content }}", "high", "q"),
        ("deepseek_v3", "{{ messages[0].content }}<think>", "none", None),
    ],
)
def test_reasoning_effort_is_put_in_the_templates_terms(tmp_path, family, template, effort, wanted):
    reader, arguments = reader_for(tmp_path, family, template), {"reasoning_effort": effort}
    if wanted is None:
        with pytest.raises(MoEJaxError, match=re.escape("cannot be 'none'")):
            reader.read("It", chat("q"), None, arguments)
    else:
        assert reader.read("It", chat("q"), None, arguments).prompt() == wanted
