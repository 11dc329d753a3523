"""The templates of the families that publish an encoder instead. The fixture says which encoders wrote its prompts."""

import json
from pathlib import Path

import pytest

from moe_jax import MoEJaxError
from moe_jax.checkpoint.reading.hub import SMALL_FILES
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer, unescape
from moe_jax.train.turns import encode_turns
from tests.chats import chat, tool, with_tokens
from tests.test_conversations import check_conversations

EXPECTED = json.loads((Path(__file__).parent / "fixtures/encoder_prompts.json").read_text())
TOKENS = {
    "<|open|>": False,
    "<|close|>": False,
    "<|sep|>": False,
    "<|end_of_msg|>": True,
    "<｜end▁of▁sentence｜>": True,
}
ENCODER = r"""
raise SystemExit("The checkpoint ran its code.")
TOOLS_TEMPLATE = "Use {dsml_token} after {thinking_end_token}:\n{tool_schemas}\n"
REASONING_EFFORT_MAX = ("Think " "most.\n\n")
"""
LATER_ENCODER = 'REASONING_EFFORT_PROMPTS: Dict[str, str] = {"low": "", "high": "More. ", "max": "Most. "}'


def reader_for(folder, family, encoder=ENCODER, template=None, **defaults):
    (folder / "encoding").mkdir()
    (folder / "encoding/encoding_dsv4.py").write_text(encoder)
    return ChatReader(Tokenizer(with_tokens(folder, template, TOKENS, family)), defaults)


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    return {family: reader_for(tmp_path_factory.mktemp(family), family) for family in EXPECTED["source"]}


@pytest.mark.parametrize("case", EXPECTED["prompts"], ids=lambda case: f"{case['family']}-{case['conversation']}")
def test_the_prompt_is_the_encoders(readers, case):
    given = EXPECTED["conversations"][case["conversation"]]
    conversation = readers[case["family"]].read("It", given["messages"], given["tools"], case["arguments"])
    assert unescape(conversation.prompt()) == case["prompt"]
    assert conversation.template.reply_format.title == case["family"]


@pytest.mark.parametrize("family", EXPECTED["source"])
def test_nothing_is_left_out(readers, family):
    check_conversations(readers[family], range(8))
    with pytest.raises(MoEJaxError, match="not in a message"):
        readers[family].read("It", [{"role": "system", "content": "S", "tools": [tool()]}, *chat("q")])


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("deepseek_v4", "r</think>a<｜end▁of▁sentence｜>"),
        (
            "kimi_k3",
            "r<|close|>think<|sep|><|open|>response<|sep|>a<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>",
        ),
    ],
)
def test_an_answer_is_trained_from_the_end_of_its_prompt_to_its_stop_token(readers, family, target):
    reader, arguments = readers[family], {"thinking": True}
    conversation = reader.read("It", chat("q", "<think>r</think>a"), None, arguments, untrained=())
    ids, targets, _ = encode_turns(conversation, reader.tokenizer)
    halves = ids[: targets.index(True)], [id for id, is_target in zip(ids, targets, strict=True) if is_target]
    texts = [reader.tokenizer.decode(half, skip_special_tokens=False) for half in halves]
    assert texts == [reader.read("It", chat("q"), None, arguments).prompt(), target]


@pytest.mark.parametrize(
    ("encoder", "arguments", "start", "end"),
    [
        (LATER_ENCODER, {}, "More. ", "<think>"),
        (LATER_ENCODER, {"reasoning_effort": "minimal"}, "", "<think>"),
        (LATER_ENCODER, {"enable_thinking": False}, "", "</think>"),
        (LATER_ENCODER, {"reasoning_effort": "max", "thinking": False}, "", "</think>"),
        ("", {"reasoning_effort": "max"}, "", "<think>"),
    ],
)
def test_deepseek_v4s_levels_of_effort_are_its_checkpoints(tmp_path, encoder, arguments, start, end):
    reader = reader_for(tmp_path, "deepseek_v4", encoder, reasoning_effort="high")
    prompt = reader.read("It", chat("q"), None, arguments).prompt()
    assert prompt == f"<｜begin▁of▁sentence｜>{start}<｜User｜>q<｜Assistant｜>{end}"


@pytest.mark.parametrize(("encoder", "message"), [("", "Tools need .*encoding_dsv4.py"), ("a = (", "is damaged")])
def test_deepseek_v4_takes_no_tools_without_its_instructions(tmp_path, encoder, message):
    with pytest.raises(MoEJaxError, match=message):
        reader_for(tmp_path, "deepseek_v4", encoder).read("It", chat("q"), [tool()])


def test_the_encoder_is_downloaded_and_exported(readers):
    folder = readers["deepseek_v4"].tokenizer.folder
    assert folder / "encoding/encoding_dsv4.py" in [path for pattern in SMALL_FILES for path in folder.glob(pattern)]


def test_a_checkpoints_own_template_comes_first(tmp_path):
    assert reader_for(tmp_path, "kimi_k3", template="{{ messages[0].content }}").read("It", chat("q")).prompt() == "q"
