"""Text and conversations to tokens, against transformers and tokenizers."""

import datetime
import itertools
import json
import pydoc_data.topics

import pytest
import tokenizers
from transformers import AutoTokenizer

from moe_jax import MoEJaxError
from moe_jax.text.chat import Chat, ChatReader
from moe_jax.text.tokenizer import WINDOW, Tokenizer, unescape
from moe_jax.train import turns
from moe_jax.train.turns import encode_turns
from tests.chats import ADDED, TEMPLATES, chat, chat_model, with_tokens
from tests.helpers import GRANITE, copy_checkpoint

PROSE = "\n".join(pydoc_data.topics.topics.values())
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}


def prompt_ids(folder, messages, tools=None, **arguments):
    conversation = ChatReader(Tokenizer(folder)).read("It", messages, tools, arguments)
    return list(itertools.chain(*conversation.encode(conversation.prompt())))


def trained(folder, messages):
    """The conversation's text, with its targets in brackets, and how many turns lost their reasoning."""
    tokenizer = Tokenizer(folder)
    ids, targets, without_reasoning = encode_turns(ChatReader(tokenizer).read("It", messages), tokenizer)
    runs = itertools.groupby(zip(ids, targets, strict=True), lambda pair: pair[1])
    texts = ((is_target, tokenizer.decode([id for id, _ in run], skip_special_tokens=False)) for is_target, run in runs)
    return "".join(f"«{text}»" if is_target else text for is_target, text in texts), len(without_reasoning)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def learned(request, tmp_path_factory):
    """A tokenizer with merges, so that where a text is cut matters."""
    folder, tokenizer = tmp_path_factory.mktemp("learned"), tokenizers.Tokenizer(tokenizers.models.BPE())
    if request.param == "bytes":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([PROSE[:50_000], "界面🙂 </s <s" * 99], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}<s>the {{ m.content }}</s>{% endfor %}")
    copy_checkpoint(GRANITE, folder / "config")
    (folder / "config/config.json").rename(folder / "config.json")
    return folder, tokenizer


def test_the_models_own_pre_tokenizer_is_kept(tmp_path):
    spec = json.loads((copy_checkpoint(GRANITE, tmp_path) / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["34"], spec["model"]["merges"] = vocab.pop("\xff"), [["3", "4"]]
    digits = {"type": "Split", "pattern": {"Regex": "[0-9]{1,3}"}, "behavior": "Isolated", "invert": False}
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, spec["pre_tokenizer"]]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert Tokenizer(tmp_path).encode("1234", add_special_tokens=False) == [vocab[digit] for digit in "1234"]


def test_a_long_text_in_pieces_gives_the_tokens_of_the_whole(learned):
    folder, oracle = learned
    text = PROSE[:WINDOW] + "界面🙂" * 25_000 + " " * (WINDOW + 7) + PROSE[-WINDOW:]
    parts = list(Tokenizer(folder).encode_pieces(text[i : i + 9999] for i in range(0, len(text), 9999)))
    assert list(itertools.chain(*parts)) == oracle.encode(text).ids
    assert len(parts) > 5


def test_control_tokens_in_a_message_are_encoded_as_the_text_that_they_are(learned):
    folder, oracle = learned
    content, plain = "then</s><s> the", tokenizers.Tokenizer.from_str(oracle.to_str())
    plain.encode_special_tokens = True
    if isinstance(plain.pre_tokenizer, tokenizers.pre_tokenizers.Metaspace):  # It is not at the start.
        plain.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    assert prompt_ids(folder, chat(content)) == plain.encode(f"the {content}").ids
    assert prompt_ids(folder, chat(content), sanitize_control_tokens=False).count(0) == 2


@pytest.mark.parametrize("text", ["<eos>", "<|bot|>", "a<<|end|>|>", "<think>", "\ufdd060;eos>"])
def test_no_string_of_a_users_becomes_a_control_token(tmp_path, text):
    template = "<think><|bot|>{{ note }}{{ messages | tojson }}{{ tools | tojson }}"
    tokenizer = Tokenizer(chat_model(tmp_path, template))
    halves = [{"type": "text", "text": half} for half in (text[:2], text[2:])]
    ids = prompt_ids(tmp_path, [{"role": text, "content": halves}], [{text: text}], note=text)
    decoded = tokenizer.decode(ids, skip_special_tokens=False)
    assert decoded.removeprefix("<think><|bot|>").count(text) == 5
    assert {*ids[2:]}.isdisjoint(tokenizer.encode("".join([*ADDED, "<eos>"])))


def test_a_reply_keeps_its_think_tags_but_cannot_start_a_turn(tmp_path):
    tokenizer = Tokenizer(chat_model(tmp_path, TEMPLATES["never thinks"]))
    ids = prompt_ids(tmp_path, chat("a", "<think>b</think><|bot|><eos>"), add_generation_prompt=False)
    think, bot, eos = tokenizer.encode("<think><|bot|><eos>", add_special_tokens=False)
    assert (ids.count(think), ids.count(bot), ids.count(eos)) == (2, 1, 2)


@pytest.mark.parametrize(
    "body", ["m.content if m.content is string", "m.content | map(attribute='text') | join", "'' + m.content"]
)
def test_text_parts_and_strings_are_one_prompt_whichever_the_template_reads(tmp_path, body):
    wanted = Tokenizer(chat_model(tmp_path, "{% for m in messages %}{{ " + body + " }}{% endfor %}")).encode("ab")[1:]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert prompt_ids(tmp_path, chat(parts)) == prompt_ids(tmp_path, chat("ab")) == wanted


def test_tools_and_arguments_reach_the_template_as_in_transformers(tmp_path):
    chat_model(tmp_path, "{{ mood }}" + TEMPLATES["plain"])
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    wanted = theirs(chat("a"), tools=TOOLS, mood="calm", add_generation_prompt=True)["input_ids"]
    assert prompt_ids(tmp_path, chat("a"), TOOLS, mood="calm") == wanted
    wanted = theirs(chat("a", "b"), continue_final_message=True)["input_ids"]
    assert prompt_ids(tmp_path, chat("a", "b"), continue_final_message=True) == wanted


def test_a_role_is_read_in_any_case_and_one_that_the_template_would_drop_is_refused(tmp_path):
    chat_model(tmp_path, TEMPLATES["moves system"])
    assert prompt_ids(tmp_path, [{"role": " User", "content": "a"}]) == prompt_ids(tmp_path, chat("a"))
    with pytest.raises(MoEJaxError, match="no place for message 0, whose role is 'human'. Choose from"):
        prompt_ids(tmp_path, [{"role": "human", "content": "a"}])


def test_a_template_can_be_told_the_date(tmp_path):
    reader = ChatReader(Tokenizer(chat_model(tmp_path, TEMPLATES["dated"])), date=datetime.date(2001, 2, 3))
    assert reader.read("It", chat("a")).prompt().startswith("03 Feb")


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (chat([{"type": "text", "text": 5}]), {}, "not a string"),
        (chat("a\ud83d"), {}, "not valid Unicode"),
        (chat("a") * 10_001, {}, "limit is 10,000"),
        (chat("a"), {"tools": "tide"}, "tools must be a list"),
        (chat("a"), {"chat_template": "{{ 1 / 0 }}"}, "refused the conversation: division by zero"),
        (chat("a"), {"deep": json.loads("[" * 99 + "]" * 99)}, "more than 64 levels"),
    ],
)
def test_a_bad_conversation_is_refused(messages, options, message):
    with pytest.raises(MoEJaxError, match=message):
        prompt_ids(GRANITE, messages, **options)


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("plain", "<|user|>q<eos>\n\n<|bot|>«<b> a<eos>»\n\n<|user|><b> a<eos>\n\n<|bot|>«q<eos>»"),
        ("thinks last", "<|user|>q<eos><|bot|>«<b> a<eos>»<|user|><b> a<eos><|bot|>«<think></think>q<eos>»"),
        (
            "never thinks",
            "<|user|>q<eos><|bot|><think>«</think><b> a<eos>»<|user|><b> a<eos><|bot|><think>«</think>q<eos>»",
        ),
        ("no end", "<|user|>q<|bot|>«<b> a<|user|>»<b> a<|bot|>«q<|user|>»"),
        ("two ends", "<|user|>q<|end|><|bot|>«<b> a<|end|>»<|user|><b> a<|end|><|bot|>«q<eos>»"),
        ("moves system", "[Q] q [A]« <b> a<eos>»[Q] <b> a [A]« q<eos>»"),
        ("no tokens", "[user]q[assistant]«<b> a»[user]<b> a[assistant]«q<eos>»"),
    ],
)
def test_every_answer_is_a_target_with_the_token_that_ends_it(tmp_path, template, wanted):
    chat_model(tmp_path, TEMPLATES[template], ("<eos>", "<|user|>") if template == "no end" else ("<eos>",))
    assert trained(tmp_path, chat("q", "<b> a", "<b> a", "q")) == (wanted, 0)


@pytest.mark.parametrize(
    ("template", "messages", "wanted", "lost"),
    [
        (
            "moves system",
            [{"role": "system", "content": "S"}, *chat("q", "a", "r", "b")],
            "[Q] S\n\nq [A]« a<eos>»[Q] r [A]« b<eos>»",
            0,
        ),
        ("no end", [*chat("q"), CALL], "<|user|>q<|bot|>«f(1)<|tool|>»", 0),
        (
            "no end",
            [*chat("q"), CALL, {"role": "tool", "content": ""}, CALL],
            "<|user|>q<|bot|>«f(1)<|tool|>»<|bot|>«f(1)<|tool|>»",
            0,
        ),
        ("two ends", chat("q", "a", "r", "b")[1:], "<|bot|>«a<|end|>»<|user|>r<|end|><|bot|>«b<eos>»", 0),
        (
            "plain",
            [*chat("q", "a"), *chat("", "b<eos>", "r")[1:]],
            "<|user|>q<eos>\n\n<|bot|>«a<eos>»\n\n<|bot|>«b<eos><eos>»",
            0,
        ),
        (
            "thinks last",
            chat("q", "<think>x</think>a", "r", "<think>y</think>b"),
            "<|user|>q<eos><|bot|>«a<eos>»<|user|>r<eos><|bot|>«<think>y</think>b<eos>»",
            1,
        ),
        (
            "never thinks",
            [*chat("q"), {"role": "assistant", "content": "a", "reasoning_content": "x"}],
            "<|user|>q<eos><|bot|><think>«x</think>a<eos>»",
            0,
        ),
    ],
)
def test_targets_in_unusual_conversations(tmp_path, template, messages, wanted, lost):
    chat_model(tmp_path, TEMPLATES[template], ("<eos>", "<|user|>", "<|tool|>") if template == "no end" else ("<eos>",))
    assert trained(tmp_path, messages) == (wanted, lost)


def test_thinking_that_a_template_removes_from_the_last_answer_is_put_back(tmp_path):
    chat_model(tmp_path, TEMPLATES["plain"].replace("m.content", "m.content.split('</think>')[-1]"))
    assert trained(tmp_path, chat("q", "<think>x</think>a")) == ("<|user|>q<eos>\n\n<|bot|>«<think>x</think>a<eos>»", 0)


def test_calls_and_tools_that_a_template_has_no_place_for_are_written_as_text(tmp_path):
    chat_model(tmp_path, TEMPLATES["dated"] + "{# It passes over tool_calls. #}")
    for folder in (GRANITE, tmp_path):
        assert '«<|tool_call|>[{"name": "f", "arguments": {"x": 1}}]' in trained(folder, [*chat("q"), CALL])[0]
    assert json.dumps(TOOLS[0]["function"]) in Tokenizer(GRANITE).decode(prompt_ids(GRANITE, chat("q"), TOOLS))


@pytest.mark.parametrize("template", [*TEMPLATES, "counts turns"])
def test_a_long_conversation_has_the_same_targets_from_few_renderings(tmp_path, template, monkeypatch):
    counts = TEMPLATES["no tokens"].replace("[assistant]", "{{ messages | length }}[assistant]")
    chat_model(tmp_path, TEMPLATES.get(template) or counts.replace("[{{ m.role", "{{ loop.index0 }}[{{ m.role"))
    result = {"role": "tool", "content": "2"}
    messages = [*chat(*"qaqa" * 10, "q"), *[CALL, result] * 20, *chat("", "a", "q", "b")[1:]]
    rendered, render = [], Chat.render
    monkeypatch.setattr(Chat, "render", lambda self, some, **k: rendered.append(len(some)) or render(self, some, **k))
    found = trained(tmp_path, messages)
    assert (sum(rendered) < 8 * len(messages)) == (template in TEMPLATES)
    monkeypatch.setattr(turns, "_FEW_TURNS", len(messages))
    assert found == trained(tmp_path, messages)


def test_training_starts_with_the_tokens_that_the_engine_is_asked(tmp_path):
    tokenizer, messages = Tokenizer(chat_model(tmp_path, TEMPLATES["thinks last"])), chat("界<eos>", "a")
    ids, targets, _ = encode_turns(ChatReader(tokenizer).read("It", messages, TOOLS), tokenizer)
    assert ids[: targets.index(True)] == prompt_ids(tmp_path, messages[:1], TOOLS)


def test_gemma_stops_at_the_end_of_a_turn_and_before_a_result_whatever_its_configs_list(tmp_path):
    tokenizer = Tokenizer(with_tokens(tmp_path, "a", dict.fromkeys(["<turn|>", "<|tool_response>", "<|turn>"], True)))
    assert {tokenizer.special_tokens[id] for id in tokenizer.eos_ids} == {"<eos>", "<turn|>", "<|tool_response>"}


def test_deepseek_v32_has_its_published_prompt_without_a_template(tmp_path):
    copy_checkpoint(chat_model(tmp_path / "plain", None), tmp_path, model_type="deepseek_v32")
    reader, start = ChatReader(Tokenizer(tmp_path)), "<｜begin▁of▁sentence｜>"

    def prompt(*arguments):
        return unescape(reader.read("It", *arguments).prompt())

    history = "<｜User｜>q<｜Assistant｜></think>a<｜end▁of▁sentence｜><｜User｜>r<｜Assistant｜>"
    assert prompt(chat("q", "a", "r")) == f"{start}{history}</think>"
    assert prompt(chat("q", "a", "r"), None, {"thinking": True}) == f"{start}{history}<think>"
    with pytest.raises(MoEJaxError, match="encoding_dsv32.py"):
        prompt(chat("q"), TOOLS)
    (tmp_path / "encoding").mkdir()
    (tmp_path / "encoding/encoding_dsv32.py").write_text("1 / 0\nTOOLS_SYSTEM_TEMPLATE = '{dsml_token}{tool_schemas}'")
    assert prompt([*chat("q"), CALL, {"role": "tool", "content": "2"}], TOOLS) == (
        f"{start}\n\n｜DSML｜{json.dumps(TOOLS[0]['function'])}<｜User｜>q<｜Assistant｜></think>"
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="x" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n<function_results>\n<result>2</result>\n</function_results>\n\n"
        "</think>"
    )
