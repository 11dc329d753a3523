"""Training data in each layout and each kind of file."""

import gzip
import json
import os
import threading
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from moe_jax import MoEJaxError
from moe_jax.corpus.layouts import layout_of
from moe_jax.files import datasets
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.data import DataReader, check_files
from moe_jax.train.packing import Packer
from tests.chats import TEMPLATES, chat, chat_model
from tests.runs import LAYOUTS, PAIRS, save

FORMATS = ["jsonl", "json", "JSONL.GZ", "json.gz", "parquet", "csv", "tsv.gz", "jsonl.txt", "tsv.txt", "json.bak"]
TOOL = {"name": "f", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(chat_model(tmp_path_factory.mktemp("model"), TEMPLATES["plain"]))


@pytest.fixture
def read(tokenizer):
    """The files' tokens as text, with the targets in «»."""

    def read(*paths, template="plain", raw=False, **options):
        check_files(paths, raw=raw)
        chats = ChatReader(tokenizer, {"chat_template": TEMPLATES[template]})
        read.reader = DataReader(chats, 259, Packer(256), raw=raw, **options)
        rows, text, inside = read.reader.read(paths).take([0]), b"", False
        for token, is_target in zip(*(field[rows.segment_ids >= 0].tolist() for field in rows[:2]), strict=True):
            text += ("" if is_target == inside else "»«"[is_target]).encode() + tokenizer.token_bytes(token)
            inside = is_target
        return text.decode() + "»" * inside

    return read


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_conversations_are_the_same_tokens_in_every_layout_and_format(read, tmp_path, layout, format):
    if format == "tsv.txt" and len(LAYOUTS[layout][0]) == 1:
        format = "tsv"  # One name alone is no sign of a header.
    wanted = "".join(f"<|user|>{question}<eos>\n\n<|bot|>«{answer}<eos>»" for question, answer in PAIRS)
    assert read(save(tmp_path / f"a.{format}", LAYOUTS[layout])) == wanted


@pytest.mark.parametrize(
    ("row", "first_answer"),
    [
        ({"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}, "«b<eos>»"),
        ({"system": "s", "conversations": chat(*"abcd")}, "«b<eos>»"),
        ({"system": "s", "messages": chat(*"abcd"), "text": "a b c d"}, "«b<eos>»"),
        *(
            ({"system": "s", key: [*chat("a"), chat("a", "b")[1] | mark, *chat("c", "d")]}, answer)
            for key, mark, answer in [
                ("messages", {"weight": 0}, "b<eos>"),
                ("messages", {"weight": 1.0}, "«b<eos>»"),
                ("messages", {"train": False}, "b<eos>"),
                ("messages", {"masked": True}, "b<eos>"),
                ("conversations", {"from": "gpt", "value": "b", "weight": 0.0}, "b<eos>"),
            ]
        ),
        ({"system": "s", "prompt": chat(*"abc"), "completion": "d"}, "b<eos>"),
    ],
)
def test_a_history_is_trained_unless_it_is_part_of_a_prompt_or_is_marked(read, tmp_path, row, first_answer):
    wanted = f"<|user|>s<eos>\n\n<|user|>a<eos>\n\n<|bot|>{first_answer}\n\n<|user|>c<eos>\n\n<|bot|>«d<eos>»"
    assert read(save(tmp_path / "a.jsonl", [row])) == wanted


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_sharegpts_calls_are_openais(read, tmp_path, format):
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": {"x": 2}}]
    said = [("system", "s"), ("human", "q"), ("function_call", json.dumps(calls)), ("observation", "r"), ("gpt", "a")]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in said], "tools": json.dumps([TOOL])}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
    question, answer = chat("q", "a")
    messages = [{"role": "system", "content": "s"}, question, called, {"role": "tool", "content": "r"}, answer]
    tools = [{"type": "function", "function": TOOL}]
    wanted = json.dumps(tools[0]) + "<|user|>s<eos>\n\n<|user|>q<eos>\n\n<|bot|>«f(1)f(2)<eos>»\n\n"
    for row in (sharegpt, {"messages": messages, "tools": json.dumps(tools)}):
        assert read(save(tmp_path / f"a.{format}", [row])) == wanted + "<|tool|>r<eos>\n\n<|bot|>«a<eos>»"


def test_sharegpts_calls_are_numbered_and_each_observation_answers_one():
    f, g = ({"name": name, "arguments": {}} for name in "fg")
    said = [("function_call", f), ("observation", 1), ("function_call", [g, f]), ("observation", 2), ("observation", 3)]
    row = {"conversations": [{"from": who, "value": json.dumps(value)} for who, value in said]}
    messages = layout_of(row).read(row).messages
    called = [call["id"] for message in messages for call in message.get("tool_calls", [])]
    answered = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert called == answered == ["functions.f:0", "functions.g:1", "functions.f:2"]


def test_parquet_gives_no_object_the_keys_of_others(tmp_path):
    rows = [{"messages": [{"role": "a", "content": None, "x": {"p": 1}}, {"role": "b", "content": "c", "x": {"q": 2}}]}]
    rows.append({"text": "a"})
    assert [row for _, row in datasets.read(save(tmp_path / "a.parquet", rows)).rows] == rows


@pytest.mark.parametrize("store_schema", [True, False])
def test_parquets_json_type_is_read_as_the_values_that_it_holds(tmp_path, store_schema):
    values = [{"a": None, "b": [1]}, '{"still": "a string"}']
    cells = pyarrow.array(map(json.dumps, values)).cast(pyarrow.json_())
    nested = pyarrow.ListArray.from_arrays([0, 2, 2], pyarrow.StructArray.from_arrays([cells], ["x"]))
    table = pyarrow.table(
        {"plain": cells, "nested": nested, "map": pyarrow.MapArray.from_arrays([0, 1, 2], ["k", "l"], cells)}
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", store_schema=store_schema)
    assert [row for _, row in datasets.read(tmp_path / "a.parquet").rows] == [
        {"plain": values[0], "nested": [{"x": value} for value in values], "map": {"k": values[0]}},
        {"plain": values[1], "nested": [], "map": {"l": values[1]}},
    ]


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_what_is_marked_as_bad_is_left_out(read, tmp_path, format):
    question, answer = chat("q", "bad")
    rows = [{"prompt": "q", "completion": "bad"} | mark for mark in ({"label": False}, {"weight": 0})]
    rows += [{"messages": [question, answer | {"weight": 0}]}, {"text": "t", "label": 0}]
    rows += [{"messages": [*chat("q", "good"), question, answer | {"weight": 0, "score": 1}], "label": True}]
    assert read(save(tmp_path / f"a.{format}", rows)) == "«<bos>t<eos>»<|user|>q<eos>\n\n<|bot|>«good<eos>»"
    assert (read.reader.counts["marked rows"], read.reader.unread_keys) == (3, ["label", "score"])
    with pytest.raises(MoEJaxError, match="Every row in .* is marked"):
        read(save(tmp_path / f"a.{format}", rows[:3]))


@pytest.mark.parametrize("key", ["loss_mask", "completion_mask", "labels"])
def test_token_ids_are_trained_where_their_mask_says(read, tokenizer, tmp_path, key):
    ids = tokenizer.encode("abc", add_special_tokens=False)
    mask = [-100, *ids[1:]] if key == "labels" else [0, 1, 1]
    assert read(save(tmp_path / "a.jsonl", [{"token_ids": ids, key: mask}])) == "a«bc»"


@pytest.mark.parametrize("text", ["def f():\n\n    \n\treturn\n\n\nf()", "text, and then more\n{}", "[1] {a}"])
def test_a_text_is_trained_as_it_is_written(read, tmp_path, text):
    (tmp_path / "a.txt").write_text(text + "\n")
    assert read(tmp_path / "a.txt") == f"«<bos>{text}<eos>»"


def test_a_spreadsheets_csv_is_read_by_its_header(read, tmp_path):
    (tmp_path / "a.csv").write_bytes('Prompt; Completion;\r\n;;\r\na,b;"c;""d""\r\n\r\ne";\r\n'.encode("utf-8-sig"))
    assert read(tmp_path / "a.csv") == '<|user|>a,b<eos>\n\n<|bot|>«c;"d"\n\ne<eos>»'


def test_raw_prompts_need_no_template(read, tmp_path):
    path = save(tmp_path / "a.jsonl", [{"prompt": "The sky is", "completion": " blue.", "system": "s"}])
    assert (read(path, raw=True), read.reader.unread_keys) == ("<bos>The sky is« blue.<eos>»", ["system"])
    for layout, message in (("lists", "must be strings"), ("alpaca", "Leave out --raw")):
        with pytest.raises(MoEJaxError, match=message):
            read(save(path, LAYOUTS[layout]), raw=True)


def test_files_follow_one_another_and_what_is_not_read_is_named(read, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"one\r\n\r\n") + gzip.compress(b"two"))
    paths = (
        tmp_path / "a.txt.gz",
        save(tmp_path / "b.parquet", [{"text": "t", "instruction": "i", "output": "o", "id": None}]),
    )
    assert read(*paths) == "«<bos>one\n\ntwo<eos>»<|user|>i<eos>\n\n<|bot|>«o<eos>»"
    assert (read.reader.layouts, read.reader.unread_keys) == ({"Alpaca": 1}, ["text"])
    assert read(*paths, raw=True) == "«<bos>one\n\ntwo<eos><bos>t<eos>»"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "answer": "a"}, "not recognised. Its keys are: 'question', 'answer'. A row needs one of"),
        ({"prompt": "q", "completion": None}, r"Its keys are: 'prompt', 'completion' \(null\)"),
        ({"prompt": "q", "completion": "a", "conversations": []}, "and also 'conversations'"),
        ({"prompt": "q", "completion": 5}, "'completion' must be a string, or a list"),
        ({"prompt": chat("q", "a"), "completion": chat("q")}, "'completion' has no assistant's answer"),
        ({"instruction": "q", "output": 5}, "'output' must be a string, not 5"),
        ({"instruction": "q", "output": "a", "history": ["qa"]}, "'history' must be a list of pairs"),
        ({"conversations": {}}, "must be a list of turns"),
        ({"prompt": "q", "completion": "a", "label": 0}, "may mark a bad answer or name a class"),
        ({"messages": [chat("q", "a")[1] | {"weight": 0.5}]}, "Message 0's 'weight' must be 0 or 1"),
        ({"token_ids": [5, 6], "labels": [6, -100]}, "'labels' must have the token itself or -100"),
        ({"conversations": [{"from": "humen", "value": "q"}]}, "Turn 1 is from 'humen'. Did you mean 'human'"),
        ({"conversations": [{"from": "human"}]}, "Turn 1 .* needs the strings 'from' and 'value'"),
        ({"conversations": [{"from": "function_call", "value": "f()"}]}, "function_call is not valid JSON"),
        ({"conversations": [{"from": "function_call", "value": "[]"}]}, "must have a 'name' and 'arguments'"),
        ({"conversations": [{"from": "system", "value": "a"}], "system": "b"}, "another system message"),
        ({"messages": chat("q", "a"), "tools": "["}, "'tools' is not valid JSON"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(read, tmp_path, row, message):
    with pytest.raises(MoEJaxError, match=f"a.jsonl, line 2: .*{message}"):
        read(save(tmp_path / "a.jsonl", [{"text": "a"}, row]))


@pytest.mark.parametrize(("format", "place"), [("json.gz", "line 5"), ("parquet", "row 2")])
def test_a_bad_row_is_named_by_its_own_file_and_place(read, tmp_path, format, place):
    good, bad = save(tmp_path / "a.jsonl", [{"text": "a"}]), save(tmp_path / f"b.{format}", [{"text": "a"}, {"x": 1}])
    with pytest.raises(MoEJaxError, match=f"b.{format}, {place}: .* Its keys are: 'x'"):
        read(good, bad)


def test_a_conversation_with_no_answer_is_found_without_tokenising(tmp_path):
    rows = [*LAYOUTS["sharegpt"], {"conversations": [{"from": "human", "value": "q"}]}]
    with pytest.raises(MoEJaxError, match="line 4: 'conversations' has no assistant's answer"):
        check_files([save(tmp_path / "a.jsonl", rows)])


def test_a_pipe_is_read_once(read, tmp_path):
    os.mkfifo(pipe := tmp_path / "a.json")
    threading.Thread(target=save, args=(pipe, [{"text": "a"}]), daemon=True).start()
    assert read(pipe) == "«<bos>a<eos>»"


@pytest.mark.parametrize("size", [2, 3, 7, 1000])
def test_an_array_does_not_depend_on_where_its_pieces_end(tmp_path, monkeypatch, size):
    rows = [{"a": '🙂 "],[\\', "b": [-1.5e-7, True, None, float("-inf")], "c": {"d": 10**30}}, {}, {"e": "x" * 99}]
    text = " [\n" + " ,\n\n".join(map(json.dumps, rows)) + "\n]\n"
    (tmp_path / "a.json").write_text(text)
    monkeypatch.setattr("moe_jax.files.PIECE", size)
    assert list(datasets.read_json_rows(tmp_path / "a.json")) == list(zip([2, 4, 6], rows, strict=True))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.json", b"[]", "has no rows"),
        ("a.json", b'[{"text": "a"},\n{"text":\n"a', "line 3 is not valid JSON: Unterminated string"),
        ("a.json", b'[{"text": "a"}', "Expecting ']'"),
        ("a.json", b'[{"text": "a"}]\n]', "line 2 is not valid JSON"),
        ("a.json", b'[{"text": "a", "text": "b"}]', "'text' is given twice"),
        ("a.json", b'[\n"a"]', "line 2: a row must be a JSON object"),
        ("a.json", b'{\r\n"data": []\r\n}', "line 1: .* Its keys are: 'data'"),
        pytest.param("a.json", b"[" * 10**6, "more than 64 levels", id="deep"),
        ("a.jsonl.gz", b'{"text": "a"}', "is not valid gzip"),
        pytest.param("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-5], "is not valid gzip", id="torn gzip"),
        ("a.csv", b'text,id\n"a\n",1\nb,c,2', "line 4 is not valid CSV: it has 3 cell"),
        ("a.csv", b'text\n"a\nb', "line 2 is not valid CSV"),
        ("a.csv", b"text,Text\na,b", "'text' is given twice"),
        ("a.csv", b"prompt,completion\nq,[{'role': 'assistant'}]", "messages must be JSON"),
        ("a.parquet", b"PAR1", "is not valid Parquet"),
        ("a.parquet.gz", b"", "Unpack it first"),
    ],
)
def test_a_damaged_file_is_refused(read, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(MoEJaxError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_arrays_that_were_concatenated_are_read_whole(tmp_path):
    (tmp_path / "a.json").write_bytes(b"\n".join(f'[{{"a": {i}}},]'.encode("utf-8-sig") for i in (5, 6)))
    assert list(datasets.read_json_rows(tmp_path / "a.json")) == [(1, {"a": 5}), (2, {"a": 6})]


def test_a_fault_in_an_array_or_an_endless_row_is_refused_without_reading_on(tmp_path, monkeypatch):
    monkeypatch.setattr("moe_jax.files.MAX_CHARACTERS", 1000)
    for start, message in ((b'[{"a" 1}', "Expecting ':'"), (b'[{"a": "', "above the limit of 1,000 characters")):
        (tmp_path / "a.json").write_bytes(start + b" " * 10**6 + b"\xff")  # Reaching the end would be another error.
        with pytest.raises(MoEJaxError, match=message):
            list(datasets.read_json_rows(tmp_path / "a.json"))


def test_what_is_not_a_file_is_refused_before_any_row_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.parquet")
    for path, message in {
        tmp_path / "pipe.parquet": "cannot be read in pieces",
        tmp_path / "absent.json": "Cannot read .* No such file",
        tmp_path: "is a folder",
    }.items():
        with pytest.raises(MoEJaxError, match=message):
            datasets.check_file(path)


@pytest.mark.parametrize("format", ["jsonl", "json.gz", "parquet"])
def test_memory_does_not_grow_with_the_data(tmp_path, format):
    """Python's own. `benchmarks/finetune_memory.py` measures the whole process."""

    def peak(count):
        path = save(tmp_path / f"a.{format}", [{"token_ids": [7] * 200, "note": "x" * 2000}] * count)
        tracemalloc.start()
        try:
            DataReader(ChatReader(Tokenizer(None)), 259, Packer(256)).read([path])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # What is imported on first use does not count.
    assert peak(1200) - peak(200) < 100_000  # The further tokens alone are 800,000 bytes.


def test_reasoning_that_the_template_drops_is_trained_in_a_copy_that_ends_with_it(read, tmp_path):
    messages = chat("q", "<think>r</think>a", "Q", "b", "q", "<think>s</think>c", "Q", "<think>t</think>d")
    messages[5]["weight"] = 0
    path = save(tmp_path / "a.jsonl", [{"messages": messages}])
    rest = "<|user|>Q<eos><|bot|>«b<eos>»<|user|>q<eos><|bot|>c<eos><|user|>Q<eos><|bot|>«<think>t</think>d<eos>»"
    copy = "<|user|>q<eos><|bot|>«<think>r</think>a<eos>»"
    assert read(path, template="thinks last") == f"<|user|>q<eos><|bot|>a<eos>{rest}{copy}"
    assert not read.reader.counts["without reasoning"]
    assert read(path).count("<think>r") == 1  # This template keeps it, so there is no copy.


def test_a_conversation_that_needs_too_many_copies_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_jax.train.turns.MAX_PARTS", 3)
    three, four = (save(tmp_path / f"{n}.jsonl", [{"messages": chat(*["q", "<think>r</think>a"] * n)}]) for n in (3, 4))
    assert read(three, template="thinks last").count("«") == 3
    with pytest.raises(MoEJaxError, match="line 1: .* limit of 3. Split it"):
        read(four, template="thinks last")


@pytest.mark.parametrize(
    ("fields", "message", "count"),
    [
        ({"reasoning_content": "Hm"}, "no place for the reasoning of message 1", "without reasoning"),
        ({"role": "bot"}, "Message 1 has the role 'bot'", "other roles"),
    ],
)
def test_what_would_not_be_trained_is_refused_unless_it_is_marked_or_the_run_resumes(
    read, tmp_path, fields, message, count
):
    messages = chat("q", "a", "r", "b") if "role" in fields else chat("q", "a")
    messages[1] |= fields
    path = save(tmp_path / "a.jsonl", [{"messages": messages}])
    with pytest.raises(MoEJaxError, match=f"line 1: .*{message}"):
        read(path, template="no tokens")
    read(path, template="no tokens", resumes=True)
    assert read.reader.counts[count] == 1
    messages[1]["weight"] = 0
    marked = save(tmp_path / "b.jsonl", [{"messages": messages + chat("s", "c")}])
    assert read(marked, template="no tokens").endswith("[assistant]«c<eos>»")
    assert not read.reader.counts[count]
