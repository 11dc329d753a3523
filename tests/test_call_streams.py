"""A tool call's arguments are streamed as they are written, and add up to those that were meant."""

import json
import random

import pytest

from moe_jax.text.events import Arguments, CallEnd, CallStart, Content, joined
from moe_jax.text.replies import ReplyForm
from moe_jax.text.reply_formats import formats
from tests.scripted import SCHEMAS, cut_up, seeded_calls, written

COUNTS = [12, pytest.param(60, marks=pytest.mark.slow)]
RESPONSE_TEMPLATE = {
    "start_anchor": "a",
    "fields": {"content": {}, "tool_calls": {"open": "<c>", "close": "</c>", "content": "json"}},
}


def events_of(name, pieces, *, ends=True, is_cut=False, **options):
    parser = ReplyForm(name, **{"schemas": SCHEMAS} | options).parser()
    fed = [parser.feed(piece) for piece in pieces] + [parser.feed("", ends=ends, is_cut=is_cut)]
    events = joined(event for parts in fed for event in parts.events)
    whole = [(c["function"]["name"], c["function"]["arguments"], True) for parts in fed for c in parts.tool_calls]
    assert [call for call in calls_in(events) if call[2]] == whole
    return events


def calls_in(events):
    """Each call's name, its arguments, and whether it is whole, or None if it has not ended."""
    calls = []
    for event in events:
        is_open = bool(calls) and calls[-1][2] is None
        assert is_open == isinstance(event, Arguments | CallEnd)
        match event:
            case CallStart(_, name):
                calls.append((name, "", None))
            case Arguments(text):
                calls[-1] = (calls[-1][0], calls[-1][1] + text, None)
            case CallEnd(is_whole):
                calls[-1] = (*calls[-1][:2], is_whole)
    return calls


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", formats())
def test_the_pieces_are_the_arguments_however_they_are_spelt_and_cut(name, count):
    rng = random.Random(name)
    for _ in range(count):
        calls, style = seeded_calls(rng), rng.choice([{}, {"ensure_ascii": False}, {"indent": 1}])
        events = events_of(name, cut_up(text := written(name, "Hm", "So:", calls, **style), rng))
        assert [(tool, json.loads(own), is_whole) for tool, own, is_whole in calls_in(events)] == [
            (*call, True) for call in calls
        ], text
        assert events == events_of(name, [text])


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", formats())
def test_a_damaged_reply_has_the_same_events_however_it_is_cut_and_no_broken_call_is_json(name, count):
    rng, broken = random.Random(name), 0
    for _ in range(count):
        text = written(name, "", "", seeded_calls(rng))
        place, is_cut = rng.randrange(len(text)), rng.random() < 0.5
        text = text[:place] + ("" if is_cut else text[max(0, place + rng.randint(-9, 9)) :])
        events = events_of(name, cut_up(text, rng), is_cut=is_cut)
        assert events == events_of(name, [text], is_cut=is_cut), text
        for _, arguments, is_whole in calls_in(events):
            assert is_whole is not None
            if not is_whole:
                broken += 1
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)
    assert broken


@pytest.mark.parametrize("name", formats())
@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ({"text": "7 <b>\nX"}, r'{"text": "7 <b>\nX'),
        ({"note": "null or X"}, '{"note": "null or X'),
        ({"count": 1, "edits": [{"old": "a"}, {"old": "X"}]}, '{"count": 1, "edits": [{"old": "a"}, {"old": "X'),
    ],
)
def test_a_string_is_sent_up_to_the_last_character_that_was_written(name, arguments, start):
    text = written(name, "", "", [("write", {"text": "a"}), ("write", arguments)])
    events = events_of(name, text[: text.index("X") + 1], ends=False)
    assert calls_in(events) == [("write", '{"text": "a"}', True), ("write", start, None)]


def test_a_checkpoints_own_template_streams_calls_that_are_json():
    text, options = '<c>{"name": "write", "arguments": {"text": "abc', {"response_template": RESPONSE_TEMPLATE}
    assert calls_in(events_of("hermes", text, ends=False, **options)) == [("write", '{"text": "abc', None)]
    assert calls_in(events_of("hermes", text + '"}}</c>', **options)) == [("write", '{"text": "abc"}', True)]


CALL = '{"name": "write", "arguments": {"text": "a"}}'
XML = "<tool_call>\n<function=write>\n<parameter={}>\n{}\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>{CALL[:-3]}", None, [('{"text": "a', False)]),
        ("granite", f"<|tool_call|>[{CALL}, {CALL[:-3]}", CALL[:-3], [('{"text": "a"}', True), ('{"text": "a', False)]),
        ("hermes", '<tool_call>{"arguments": {"text": "a"}, "name": "write"}', "", [('{"text": "a"}', True)]),
        ("hermes", f'<tool_call>{CALL[:-2]}, "text": "b"}}}}', "", [('{"text": "a", "text": "b"}', True)]),
        ("hermes", f'<tool_call>{CALL[:-4]}\\ud83d\\u0041"}}}}', "", [('{"text": "?A"}', True)]),
        ("hermes", f"<think><tool_call>{CALL}</tool_call></think>No", "No", []),
        ("glm", "Write <tool_call>write there", None, []),
        (
            "qwen_xml",
            XML.format("text", "<parameter=a>b</parameter>c"),
            "",
            [('{"text": "<parameter=a>b</parameter>c"}', True)],
        ),
        ("qwen_xml", XML.format("text", '["</parameter>"]'), "", [(r'{"text": "[\"</parameter>\"]"}', True)]),
        ("qwen_xml", XML.format("edits", "[a]"), "", [('{"edits": [', False), ('{"edits": "[a]"}', True)]),
    ],
)
def test_an_unusual_call(name, text, content, calls):
    events = events_of(name, text)
    assert "".join(event.text for event in events if isinstance(event, Content)) == (
        text if content is None else content
    )
    assert calls_in(events) == [("write", *call) for call in calls]


def test_no_call_starts_beyond_the_limit_and_one_that_starts_in_the_prompt_comes_whole():
    wanted = [("write", '{"text": "a"}', True)]
    assert calls_in(events_of("granite", f"<|tool_call|>[{CALL}, {CALL}]", most_calls=1)) == wanted
    assert calls_in(events_of("hermes", CALL[-4:], opening=f"<tool_call>{CALL[:-4]}")) == wanted
