"""Splitting replies. The texts are written out here as each family's published chat template writes them."""

import json
import re
from types import SimpleNamespace

import jsonschema
import pytest

from moe_jax import LLM, MoEJaxError, SamplingParams
from moe_jax.engine import loop
from moe_jax.text import replies
from moe_jax.text.chat import ChatReader
from moe_jax.text.events import joined
from moe_jax.text.replies import Parts, ReplyForm
from moe_jax.text.reply_formats import format_of, formats
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.text.tool_choice import ToolUse
from tests.chats import PARAMETERS, TEMPLATES, chat, chat_model, tool
from tests.helpers import GRANITE, greedy, keep_largest_steps

TIDE = {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}
TOOLS = [TIDE, {"type": "function", "function": {"name": "tide_now"}}]
A, B = '{"port": "Å <b>", "days": 2}', '{"port": "7"}'
THINK = "<think>\nHm. 1 < 2\n</think>\n\nSo:"
DSML = (
    '<｜DSML｜invoke name="tide">\n<｜DSML｜parameter name="port" string="true">{}</｜DSML｜parameter>\n'
    "{}</｜DSML｜invoke>\n"
)
NS, QUOTE = "]<]minimax[>[", '<|"|>'
XTML = '<|open|>call tool="tide" index="{}"<|sep|>{}<|close|>call<|sep|>'
ARGUMENT = '<|open|>argument key="{}" type="{}"<|sep|>{}<|close|>argument<|sep|>'
REPLIES = {
    "kimi_k3": "<|open|>think<|sep|>Hm. 1 < 2<|close|>think<|sep|><|open|>response<|sep|>So:<|close|>response<|sep|>"
    "<|open|>tools<|sep|>"
    + XTML.format(1, ARGUMENT.format("port", "string", "Å <b>") + ARGUMENT.format("days", "number", 2))
    + XTML.format(2, ARGUMENT.format("port", "string", 7))
    + "<|close|>tools<|sep|><|close|>message<|sep|>",
    "minimax_m3": f"<mm:think>Hm. 1 < 2</mm:think>So:{NS}<tool_call>\n"
    f'{NS}<invoke name="tide">{NS}<port>Å <b>{NS}</port>{NS}<days>2{NS}</days>{NS}</invoke>\n'
    f'{NS}<invoke name="tide">{NS}<port>7{NS}</port>{NS}</invoke>\n{NS}</tool_call>',
    "gemma4": f"<|channel>thought\nHm. 1 < 2\n<channel|>So:<|tool_call>call:tide{{days:2,port:{QUOTE}Å <b>{QUOTE}}}"
    f"<tool_call|><|tool_call>call:tide{{port:{QUOTE}7{QUOTE}}}<tool_call|>",
    "hermes": f'{THINK}\n<tool_call>\n{{"name": "tide", "arguments": {A}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "tide", "arguments": {B}}}\n</tool_call>',
    "qwen_xml": f"{THINK}\n\n<tool_call>\n<function=tide>\n<parameter=port>\nÅ <b>\n</parameter>\n<parameter=days>\n2\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=tide>\n<parameter=port>\n7\n</parameter>\n"
    "</function>\n</tool_call>",
    "granite": f'{THINK}<|tool_call|>[{{"name": "tide", "arguments": {A}}}, {{"arguments": {B}, "name": "tide"}}]',
    "mistral": f'{THINK}[TOOL_CALLS] [{{"name": "tide", "arguments": {A}}}, {{"name": "tide", "arguments": {B}}}]',
    "kimi": f"{THINK}<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{A}"
    f"<|tool_call_end|><|tool_call_begin|>functions.tide:1<|tool_call_argument_begin|>{B}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "deepseek_v3": f"{THINK}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n{A}\n```"
    f"<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n{B}\n```<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseek_v31": f"{THINK}<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{A}<｜tool▁call▁end｜>"
    f"<｜tool▁call▁begin｜>tide<｜tool▁sep｜>{B}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": f"{THINK}\n\n<｜DSML｜function_calls>\n"
    + DSML.format("Å <b>", '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n')
    + DSML.format("7", "")
    + "</｜DSML｜function_calls>",
    "glm": f"{THINK}<tool_call>tide<arg_key>port</arg_key><arg_value>Å <b></arg_value><arg_key>days</arg_key>"
    "<arg_value>2</arg_value></tool_call>\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>7</arg_value>"
    "\n</tool_call>",
    "minimax": f'{THINK}\n<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Å <b></parameter>\n'
    '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="tide">\n<parameter name="port">7</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    "harmony": "<|channel|>analysis<|message|>Hm. 1 < 2<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>So:<|end|>"
    f"<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{A}<|call|>"
    f"<|start|>assistant to=functions.tide<|channel|>commentary json<|message|>{B}",
}
REPLIES["deepseek_v4"] = REPLIES["deepseek_v32"].replace("function_calls", "tool_calls")
K3_TURN, K3_END = '<|open|>message role="assistant"<|sep|>', "<|close|>response<|sep|><|close|>message<|sep|>"


def parse(name, pieces, opening="", tools=TOOLS, is_cut=False, **options):
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}
    parser, whole = ReplyForm(name, opening, schemas, **options).parser("a"), Parts()
    for i, piece in enumerate(pieces, 1):
        parts = parser.feed(piece, ends=i == len(pieces), is_cut=is_cut)
        whole = Parts(*(ours + new for ours, new in zip(vars(whole).values(), vars(parts).values(), strict=True)))
    return whole


def arguments_of(parts):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in parts.tool_calls]


@pytest.mark.parametrize("name", formats())
def test_a_reply_has_the_same_parts_however_it_is_cut(name):
    text = REPLIES[name]
    whole = parse(name, [text])
    assert (whole.reasoning, whole.content) == ("Hm. 1 < 2", "So:")
    assert arguments_of(whole) == [("tide", json.loads(A)), ("tide", json.loads(B))]
    assert len({call["id"] for call in whole.tool_calls}) == 2
    assert parse(name, text) == whole
    for cut in range(len(text)):
        assert parse(name, [text[:cut], text[cut:]]) == whole
        short = parse(name, [text[:cut]], is_cut=True)
        assert parse(name, [*text[:cut], ""], is_cut=True) == short
        assert short.tool_calls == whole.tool_calls[: len(short.tool_calls)]


@pytest.mark.parametrize(
    ("name", "prompt", "text", "reasoning", "content"),
    [
        ("glm", "<|user|>a<|assistant|><think>", "Hm</think>4", "Hm", "4"),
        ("glm", "<|assistant|><think><|user|>a<|assistant|></think>", " 4 <think>\n", "", " 4 <think>\n"),
        ("hermes", "<|im_start|>assistant\n<think>\n\n</think>\n\n", "4", "", "4"),
        ("hermes", "Another template's <think>\n", "Hm\n</think>\n4", "Hm", "4"),
        ("hermes", "A user's <think>. Go", "4", "", "4"),
        ("hermes", "", "<tool_call>{oops}</tool_call>", "", "<tool_call>{oops}</tool_call>"),
        ("kimi_k3", f"{K3_TURN}<|open|>response<|sep|>", f"4{K3_END}", "", "4"),
        ("kimi_k3", f"{K3_TURN}<|open|>think<|sep|>", f"Hm<|open|>response<|sep|>4{K3_END}", "Hm", "4"),
        ("minimax_m3", "]~b]ai\n", "</mm:think>4 </mm:think>", "", "4 </mm:think>"),
        ("minimax_m3", "]~b]ai\n<mm:think>", "Hm</mm:think>4", "Hm", "4"),
        ("gemma4", "<|turn>model\n<|channel>thought\n<channel|>", "4", "", "4"),
        ("gemma4", "<|turn>model\na<tool_response|><|channel>thought\n", "Hm\n<channel|>4", "Hm", "4"),
        ("gemma4", "<|turn>model\na<tool_response|>", "<|channel>thought\nHm<channel|>4", "Hm", "4"),
        ("harmony", "<|start|>assistant", "<|channel|>final<|message|>4", "", "4"),
        ("harmony", "<|start|>assistant", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|chan", "Hm", ""),
    ],
)
def test_the_prompt_says_where_a_reply_starts_and_no_text_is_lost(name, prompt, text, reasoning, content):
    for pieces in ([text], text):
        assert parse(name, pieces, formats()[name].opening(prompt)) == Parts(reasoning, content)


OBAN, NOW = ("tide", {"port": "Oban"}), ("tide_now", {})
XML = "<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>\n"
JSON = '{"name": "tide", "arguments": {"port": "Oban"}}'
GLM = "<tool_call>tide<arg_key>port</arg_key><arg_value>Oban</arg_value>"
TAGS = '<parameter name="a">1</parameter></invoke>'


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "calls"),
    [
        ("qwen_xml", f"So:\n\n{XML}</tool_call>", "", "So:", [OBAN]),
        ("qwen_xml", f"<tool_call>\n{XML}<function=tide_now>\n</function>\n</tool_call>", "", "", [OBAN, NOW]),
        ("qwen_xml", "<tool_call>" + XML.replace("</function>", "</tool_call>"), "", "", [OBAN]),
        ("qwen_xml", f"<think>Hm.\n<tool_call>\n{XML}</tool_call>", "Hm.", "", [OBAN]),
        ("qwen_xml", f"<think>Hm.\n<tool_call>\n{XML}</tool_call>\n</think>\n\n", "Hm.", "", [OBAN]),
        ("glm", f"<think>{GLM}</tool_call></think><tool_call>tide_now</tool_call>", f"{GLM}</tool_call>", "", [NOW]),
        ("qwen_xml", f"<think>Or {XML}</think>No.", f"Or {XML}".strip(), "No.", []),
        ("qwen_xml", f"<think>Or {XML}? No.", f"Or {XML}? No.", "", []),
        ("hermes", f"<think>Use <tool_call> tags.\n<tool_call>{JSON}</tool_call>", "Use <tool_call> tags.", "", [OBAN]),
        ("hermes", f'<tool_call>\n{JSON}\n{{"name": "tide_now"}}\n</tool_call>', "", "", [OBAN, NOW]),
        ("hermes", f"<tool_call>{JSON}<tool_call>{JSON}", "", "", [OBAN, OBAN]),
        (
            "hermes",
            f"<tool_call>{JSON.replace('Oban', '</tool_call>')}</tool_call>",
            "",
            "",
            [("tide", {"port": "</tool_call>"})],
        ),
        ("glm", f"{GLM}<tool_call>tide_now</tool_call>", "", "", [OBAN, NOW]),
        ("minimax", f'<invoke name="tide"><parameter name="port">{TAGS}</parameter></invoke>', "", None, []),
        ("kimi", "<think>Hm<|tool_call_begin|>functions.tide_now:0<|tool_call_argument_begin|>{}", "Hm", "", [NOW]),
        ("harmony", " to=functions.tide_now<|channel|>analysis json<|message|>{}", "", "", [NOW]),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm<|start|>assistant<|channel|>final<|message|>a to=functions.b",
            "Hm",
            "a to=functions.b",
            [],
        ),
        ("gemma4", '<|channel>thought\nHm<|tool_call>call:tide{ "port": "Oban", }', "Hm", "", [OBAN]),
        ("kimi_k3", XTML.format(1, ARGUMENT.format("a&amp;b", "string", K3_END)), "", "", [("tide", {"a&b": K3_END})]),
        ("minimax_m3", f'{NS}<invoke name="tide">\n{NS}<port>Oban{NS}</port>\n{NS}</tool_call>', "", "", [OBAN]),
        ("granite", f"[{JSON}, {JSON}]", "", "", [OBAN, OBAN]),
        # These stay as they were written.
        ("granite", f"Write [{JSON}]", "", None, []),
        ("granite", '[{"name": "Oban"}]', "", None, []),
        ("gemma4", "<|tool_call>call:tide{port:Oban}<tool_call|>", "", None, []),
        ("gemma4", "<|tool_call>call:tide{days:1,days:2}<tool_call|>", "", None, []),
        ("minimax_m3", f'{NS}<invoke name="tide">{NS}<a>1{NS}<b>2{NS}</b>{NS}</a>{NS}</invoke>', "", None, []),
        ("qwen_xml", "Write <function=other>\n</function> there.", "", None, []),
        ("qwen_xml", "<tool_call>\n" + XML.replace("</parameter>", "<parameter=days>\n2\n</parameter>"), "", None, []),
        ("qwen_xml", "<tool_call>\n" + XML.replace("<parameter=port>", "") + "</tool_call>", "", None, []),
        ("glm", f"{GLM}tide_now<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>", "", None, []),
        ("glm", f"{GLM}<arg_key>port</arg_key><arg_value>Ayr</arg_value></tool_call>", "", None, []),
        ("glm", "I would write <tool_call>tide", "", None, []),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {}, "name": "tide_now"}</tool_call>', "", None, []),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"port": "Oban"}, "days": 2}</tool_call>', "", None, []),
        ("hermes", '<tool_call>{"name": "tide", "arguments": {"days": NaN}}</tool_call>', "", None, []),
    ],
)
def test_a_slip_gives_the_call_that_was_meant_or_stays_as_text(name, text, reasoning, content, calls):
    for pieces in ([text], text):
        parts = parse(name, pieces)
        assert (parts.reasoning, parts.content) == (reasoning, text if content is None else content)
        assert arguments_of(parts) == calls


@pytest.mark.parametrize("name", formats())
def test_no_missing_tag_gives_a_call_that_was_not_meant(name):
    text, meant = REPLIES[name], [("tide", json.loads(A)), ("tide", json.loads(B))]
    for tag in re.finditer(r"<(?!b>)[^<>]+>|\[TOOL_CALLS\]", text):
        slip = text[: tag.start()] + text[tag.end() :]
        assert [call for call in arguments_of(parse(name, [slip])) if call not in meant] == [], slip


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", "<|tool_call>call:f{a:[{b:'1',c:[]},{d:[1.5,true]}],e f:{},g:'<tool_call|>'}<tool_call|>"),
        (
            "minimax_m3",
            '~<invoke name="f">~<a>~<item>~<b>1~</b>~<c>~</c>~</item>~<item>~<d>~<item>1.5~</item>~<item>true~</item>'
            "~</d>~</item>~</a>~<e f>~</e f>~<g><tool_call|>~</g>~</invoke>",
        ),
    ],
)
def test_nested_arguments_are_read_and_written_as_the_published_template_writes_them(name, text):
    arguments = {"a": [{"b": "1", "c": []}, {"d": [1.5, True]}], "e f": {}, "g": "<tool_call|>"}
    item = {"properties": {"b": {"type": "string"}, "c": {"type": "array"}}}
    schema = {"properties": {"a": {"items": item}, "e f": {"type": "object"}}}
    text = text.replace("'", QUOTE).replace("~", NS)
    assert arguments_of(parse(name, text, tools=[tool(schema)])) == [("f", arguments)]
    assert text in formats()[name].write_calls([{"name": "f", "arguments": arguments}])


@pytest.mark.parametrize("name", ["qwen_xml", "hermes", "harmony"])
@pytest.mark.parametrize("filler", [" ", "\n<", "<parameter=a>", "<tool_call>"])
def test_reading_a_reply_handles_each_character_only_a_few_times(name, filler, monkeypatch):
    scanned, (whole, partial) = [], replies._tag_patterns(formats()[name].tags(has_tools=True))
    counting = SimpleNamespace(split=lambda text: scanned.append(len(text)) or whole.split(text))
    monkeypatch.setattr(replies, "_tag_patterns", lambda tags: (counting, partial))
    parse(name, ["<think>", *[filler] * 1000, "</think>", *[filler] * 1000])
    assert sum(scanned) < 3 * 2000 * len(filler)


def test_without_tools_a_call_is_only_text():
    assert parse("hermes", ["a <tool_call>{}</tool_call>"], tools=None) == Parts("", "a <tool_call>{}</tool_call>")


def test_a_checkpoints_own_template_may_fail_without_losing_the_rest():
    template = {
        "start_anchor": "a",
        "fields": {"content": {}, "tool_calls": {"open": "[", "close": "]", "content": "json"}},
    }
    for pieces in (["Hi [oops] there"], "Hi [oops] there"):
        assert parse("hermes", pieces, response_template=template).content == "Hi oops there"


@pytest.mark.parametrize(
    ("model_type", "template", "name"),
    [
        ("qwen3_moe", "", "hermes"),
        ("qwen3_moe", "<tool_call>\n<function=", "qwen_xml"),
        ("deepseek_v3", "<｜tool▁sep｜> ```json", "deepseek_v3"),
        ("deepseek_v3", "<｜tool▁sep｜>", "deepseek_v31"),
        ("deepseek_v3", "<|tool_calls_section_begin|>", "kimi"),  # An exported Kimi-K2.
        ("gpt_oss", "", "harmony"),
        ("deepseek_v4", "{{ '｜DSML｜' + 'tool_calls' }} <tool_result>", "deepseek_v4"),
        ("mine", "<tool_result>", "hermes"),
        ("mine", "", "hermes"),
    ],
)
def test_the_chat_template_or_else_the_family_gives_the_format(model_type, template, name):
    assert format_of(model_type, template) is formats()[name]


def test_what_a_template_would_pass_over_is_written_for_it(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": B}}
    messages = [
        {"role": "developer", "content": "Be"},
        *chat("Hi"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    prompt = ChatReader(Tokenizer(GRANITE)).read("It", messages).prompt()
    assert prompt.endswith(
        f'[developer]Be[user]Hi[assistant]<|tool_call|>[{{"name": "tide", "arguments": {B}}}][assistant]'
    )
    template = TEMPLATES["plain"].replace("{% for m in messages %}", "{% for m in messages if m.role != 'developer' %}")
    prompt = ChatReader(Tokenizer(chat_model(tmp_path, template))).read("It", messages).prompt()
    assert prompt.startswith("<|user|>Be<eos>")
    assert f'<|bot|><|tool_call|>[{{"name": "tide", "arguments": {B}}}]' in prompt


# Each takes the place of a byte that UTF-8 never uses, after those in `chats.ADDED`.
SPECIAL = ["<|channel|>", "<|message|>", "<|start|>", "<|tool_call_begin|>", "<|tool_call_end|>"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("model"), TEMPLATES["plain"], weights=True)
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    for name, spare in zip(SPECIAL, "\xf9\xf8\xf7\xf6\xf5", strict=True):
        vocab[name] = vocab.pop(spare)
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": vocab[name], "content": name})
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return keep_largest_steps(LLM(folder, dtype="float32", num_layers=1, max_batch_size=8, max_num_tokens=64))


def showing(name):
    tools = "{{ tools | map(attribute='function.name') | join if tools }}"
    return "{# " + formats()[name].marker + " #}" + tools + "{{ messages | map(attribute='content') | join }}"


def sampled(llm, name, *, opening="", structure=None, **options):
    """Random replies, from a template that shows this format."""
    template = showing(name) + opening
    ends = [llm.tokenizer.encode(end, add_special_tokens=False)[0] for end in ("</think>", "<|end|>", "<eos>", "]")]
    values = {"n": 8, "seed": 0, "temperature": 50, "max_tokens": 470, "logit_bias": dict.fromkeys(ends, 100)}
    params = SamplingParams(structured_outputs=structure, **values)
    deltas = list(llm.stream_chat(chat("Hi"), params, chat_template_kwargs={"chat_template": template}, **options))
    samples = deltas[-1].output.outputs
    for i, sample in enumerate(samples):
        own = [delta for delta in deltas if delta.sample == i]
        assert "".join(delta.reasoning for delta in own) == (sample.reasoning or "")
        assert "".join(delta.content for delta in own) == sample.content
        assert [call for delta in own for call in delta.tool_calls] == sample.tool_calls
        assert joined(event for delta in own for event in delta.events) == sample.events
    finished = [sample for sample in samples if sample.finish_reason == "stop"]
    assert len(finished) > 2
    return finished


@pytest.mark.parametrize("name", ["qwen_xml", "kimi", "harmony"])
def test_a_required_call_is_one_that_the_parser_reads_and_that_fits_its_schema(llm, name):
    names = set()
    for sample in sampled(llm, name, tools=TOOLS, tool_choice="required"):
        assert (sample.content, bool(sample.tool_calls)) == ("", True)
        for function, arguments in arguments_of(sample):
            jsonschema.validate(arguments, PARAMETERS if function == "tide" else {"const": {}})
            names.add(function)
    assert names == {"tide", "tide_now"}


@pytest.mark.parametrize(
    ("name", "opening", "text", "stop", "wanted"),
    [
        ("hermes", "<think>", "a: b</think>\n\nc: d", ":", ("a: b", "c", 0)),
        ("hermes", "<think>", "a\n</think>\n\nc\nd", "\n", ("a", "c", 0)),
        ("hermes", "<think>", "a</think>c", "</think>", ("a", "", 0)),
        ("hermes", "", f"<tool_call>\n{JSON}\n</tool_call>So: 1", ":", (None, "So", 1)),
        (
            "harmony",
            "",
            "<|channel|>analysis<|message|>final<|end|><|channel|>final<|message|>A final",
            "final",
            ("final", "A ", 0),
        ),
    ],
)
def test_a_stop_string_counts_only_in_the_content_unless_it_is_a_tag(llm, name, opening, text, stop, wanted):
    (prompt,) = llm.reader.chats(chat("Hi"), greedy(), {"chat_template": showing(name) + opening}, ToolUse(TOOLS))
    script = " ".join(f"<[{id}]>" for id in llm.tokenizer.encode(text, add_special_tokens=False))
    params = greedy(200, stop=stop, structured_outputs={"grammar": f"start: {script}"})
    deltas = list(llm.stream([prompt._replace(params=params, max_length=400)]))
    (sample,) = deltas[-1].output.outputs
    assert (sample.reasoning, sample.content, len(sample.tool_calls), sample.stop_reason) == (*wanted, stop)
    assert ("".join(delta.content for delta in deltas), "".join(delta.text for delta in deltas)) == (
        sample.content,
        sample.text,
    )


@pytest.mark.parametrize(("name", "opening"), [("glm", "<think>"), ("harmony", "")])
def test_a_named_call_and_a_structured_answer_come_after_the_reasoning(llm, name, opening):
    choice = {"type": "function", "function": {"name": "tide_now"}}
    samples = sampled(llm, name, opening=opening, tools=TOOLS, tool_choice=choice)
    assert [arguments_of(sample) for sample in samples] == [[("tide_now", {})]] * len(samples)
    for structure in ({"regex": "[ab]/"}, {"choice": ["a/", "b/"]}, {"grammar": 'start: /[ab]/ "/"'}):
        samples = sampled(llm, name, opening=opening, structure=structure)
        assert {sample.content for sample in samples} <= {"a/", "b/"}
    assert any(sample.reasoning for sample in samples)


def test_a_model_that_may_call_or_answer_in_a_structure_is_told_both(llm):
    def text(messages, choice):
        params, use = greedy(structured_outputs={"json": {"type": "null"}}), ToolUse(TOOLS[1:], choice)
        return llm.reader.chats(messages, params, None, use)[0].text

    reasoned = [*chat("Hi"), {"role": "assistant", "content": "a", "reasoning": "Hm"}, *chat("So?")]
    assert text(chat("Hi"), "auto").endswith('this schema: {"type": "null"}<eos>\n\n<|bot|>')
    assert text(reasoned, "auto").index('{"type": "null"}') < text(reasoned, "auto").index("Hi")
    assert "null" not in text(chat("Hi"), "required")


def test_a_follower_gets_what_says_where_a_stop_string_counts(llm, monkeypatch):
    sent = []
    channel = SimpleNamespace(
        send=lambda events: sent.append(json.dumps(events)), receive=lambda: json.loads(sent.pop(0))
    )
    monkeypatch.setattr(loop, "Channel", lambda: channel)
    (prompt,) = llm.reader.chats(
        chat("Hi"), greedy(stop="a"), {"chat_template": showing("glm") + "<think>"}, ToolUse(TOOLS)
    )
    (hosts := loop.Relay()).add(llm._maker.samples(prompt, 1, None))
    hosts.step()
    (request,), _ = next(hosts.follow(llm._maker))
    ids = llm.tokenizer.encode("a</think>a", add_special_tokens=False)
    assert [request.ending.stops_at(id, count) for count, id in enumerate(ids, 1)] == [False, False, True]


@pytest.mark.parametrize("name", ["hermes", "kimi", "harmony"])
def test_a_strict_tool_need_not_be_called_but_a_call_must_fit(llm, name):
    strict = {"type": "function", "function": TIDE["function"] | {"strict": True}}
    arguments = {"chat_template": showing(name)}
    (prompt,) = llm.reader.chats(chat("Hi"), greedy(), arguments, ToolUse([strict]))
    writing = formats()[name].writing

    def is_allowed(text):
        ids = [*llm.tokenizer.encode(text, add_special_tokens=False), 2]
        return llm.reader.grammars.matcher(prompt.params.structured_outputs).validate_tokens(ids) == len(ids)

    calls = (formats()[name].write_calls([{"name": "tide", "arguments": {"port": port}}]) for port in ("7", "8"))
    before = "" if writing.answer_begin else "So: "
    assert [is_allowed(text) for text in (writing.answer_begin + "1 < 2", *(before + c for c in calls))] == [
        True,
        True,
        False,
    ]


def test_a_strict_call_must_fit_even_without_its_tag(llm):
    strict = {"type": "function", "function": TIDE["function"] | {"strict": True}}
    (prompt,) = llm.reader.chats(chat("Hi"), greedy(), {"chat_template": showing("granite")}, ToolUse([strict]))
    fits = f'[{{"name": "tide", "arguments": {B}}}]'
    for text, is_allowed in [
        (fits, True),
        (f"[{JSON}]", False),
        (f" [{JSON}]", False),
        (f"So [{JSON}]", True),
        ("[1]", True),
    ]:
        ids = [*llm.tokenizer.encode(text, add_special_tokens=False), 2]
        matcher = llm.reader.grammars.matcher(prompt.params.structured_outputs)
        assert (matcher.validate_tokens(ids) == len(ids)) == is_allowed, text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "tid"}}}, "Did you mean 'tide'"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [5]}}},
            "no tool",
        ),
        ({"tools": [{"function": {"name": 'a"'}}], "tool_choice": "required"}, "A tool's name"),
    ],
)
def test_a_bad_choice_is_refused(llm, options, message):
    with pytest.raises(MoEJaxError, match=message):
        llm.chat(chat("Hi"), **options)
