"""Training data: reading it, and packing it into rows."""

import collections
import itertools
import json
import tracemalloc

import numpy as np
import pytest

from moe_jax import MoEJaxError
from moe_jax.text.chat import ChatReader
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.train.data import DataReader
from moe_jax.train.packing import Packer, shuffled_row
from tests.chats import TEMPLATES, chat, chat_model
from tests.helpers import GRANITE

TOKENIZER = Tokenizer(GRANITE)


def read(tmp_path, data, name="data.jsonl", length=8, tokenizer=TOKENIZER):
    """The rows, and the counts of what was cut."""
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else "\n".join(map(json.dumps, data)).encode())
    reader = DataReader(ChatReader(tokenizer), 259, Packer(length))
    return reader.read([tmp_path / name]), reader.counts


def dataset_of(*args, **options):
    return read(*args, **options)[0]


def predictions(dataset):
    """Each target, as the tokens that its row lets it see and then itself."""
    found = collections.Counter()
    for ids, mask, segments, positions in zip(*dataset.take(range(dataset.size)), strict=True):
        for place in np.flatnonzero(mask):
            (seen,) = np.nonzero(segments[: place + 1] == segments[place])
            assert positions[seen].tolist() == list(range(len(seen)))
            found.update([tuple(ids[seen].tolist())] if len(seen) > 1 else [])
    return found


def test_documents_are_packed_with_their_own_segments_and_positions(tmp_path):
    lines = [{"text": "abc"}, {"token_ids": [7, 8], "source": "x"}, {"token_ids": [9, 10]}]
    (rows,) = dataset_of(tmp_path, lines).batches(3)
    assert rows.input_ids[:2].tolist() == [[*TOKENIZER.encode("abc"), 2, 7, 8, 0], [9, 10, 0, 0, 0, 0, 0, 0]]
    assert rows.segment_ids.tolist() == [[0] * 5 + [1, 1, -1], [0] * 2 + [-1] * 6, [-1] * 8]
    assert rows.positions[0, :7].tolist() == [0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize("seed", range(5))
def test_every_token_of_a_text_is_predicted_once_and_one_that_fits_is_seen_whole(seed):
    rng = np.random.default_rng(seed)
    for length in (2, 3, 8, 17):
        packer, edges = Packer(length), np.cumsum([2**16, *rng.integers(1, 3 * length, 40)])
        for start, end in itertools.pairwise(edges):  # Every token is different.
            packer.add(itertools.batched(range(start, end), rng.integers(1, 2 * length)))
        found = list(predictions(dataset := packer.finish()).elements())
        assert sorted(seen[-1] for seen in found) == sorted(set(range(edges[0], edges[-1])) - set(edges))
        assert dataset.count_targets() == len(found)
        for seen in found:
            start = edges[np.searchsorted(edges, seen[-1]) - 1]
            assert seen == tuple(range(seen[-1] - (seen[-1] - start - 1) % (length - 1) - 1, seen[-1] + 1))


@pytest.mark.parametrize("template", ["plain", "thinks last", "two ends"])
def test_every_answer_token_that_fits_is_predicted_once_from_all_that_comes_before_it(tmp_path, template):
    from transformers import AutoTokenizer

    theirs, rng = AutoTokenizer.from_pretrained(chat_model(tmp_path, TEMPLATES[template])), np.random.default_rng(0)
    texts = [
        ["".join(rng.choice(list("ab 界"), rng.integers(1, 6))) + "." for _ in range(2 * rng.integers(1, 4))]
        for _ in range(60)
    ]
    dataset, counts = read(
        tmp_path, [{"messages": chat(*one)} for one in texts], length=48, tokenizer=Tokenizer(tmp_path)
    )
    bot, *ends = theirs.convert_tokens_to_ids(["<|bot|>", "<eos>", "<|end|>"])
    wanted, lost = collections.Counter(), 0
    for ids in (theirs.apply_chat_template(chat(*one))["input_ids"] for one in texts):
        answering = False
        for place, token in enumerate(ids):
            wanted.update([tuple(ids[: place + 1])] if answering and place < 48 else [])
            lost += answering and place >= 48
            answering = token == bot or (answering and token not in ends)
    assert predictions(dataset) == wanted
    assert counts["lost targets"] == lost > 0


def test_conversations_that_no_row_can_hold_are_counted_or_refused(tmp_path):
    long, short = ({"messages": chat("q" * size, "answer")} for size in (40, 1))
    _, counts = read(tmp_path, [long, short], length=22)
    assert (counts["conversations left out"], counts["conversations cut short"], counts["lost targets"]) == (1, 1, 11)
    with pytest.raises(MoEJaxError, match="within --seq-len 22. The longest has 65 tokens"):
        dataset_of(tmp_path, [long], length=22)


def test_a_rows_tools_and_template_arguments_are_trained_with_it(tmp_path):
    tokenizer = Tokenizer(chat_model(tmp_path, "{{ mood }}" + TEMPLATES["plain"]))
    row = {"messages": chat("q", "a"), "tools": [{"a": 1}], "chat_template_kwargs": {"mood": "calm"}}
    (ids,) = dataset_of(tmp_path, [row], length=32, tokenizer=tokenizer).take([0]).input_ids
    assert tokenizer.decode(ids.tolist()).startswith('calm{"a": 1}q')


@pytest.mark.parametrize(
    ("name", "lines"), [("a.txt", ["one", "界 two"]), ("a.jsonl", ['{"text": "one"}', '{"text": "界"}'])]
)
def test_files_read_alike_with_a_bom_crlf_or_blank_lines_around_them(tmp_path, name, lines):
    other = (" \r\n" + "\r\n".join(lines) + "\r\n" + "\r\n").encode("utf-8-sig")
    assert dataset_of(tmp_path, other, name).digest() == dataset_of(tmp_path, "\n".join(lines).encode(), name).digest()


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b"[1]",
        b'{"txt": "a"}',
        b'{"text": 5}',
        b'{"text": "a \\ud83d"}',
        b'{"token_ids": [259]}',
        b'{"messages": [{"role": "user", "content": "a"}]}',
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line):
    with pytest.raises(MoEJaxError, match="data.jsonl, line 3"):
        dataset_of(tmp_path, b'{"text": "a"}\n\n' + line)


@pytest.mark.parametrize("length", [2, 7, 300])
def test_rows_whose_length_is_chosen_afterwards_are_those_of_that_length(length):
    rng, direct, spooled = np.random.default_rng(0), Packer(length), Packer(256)
    for size in rng.integers(1, 900, 160 if length == 300 else 9):  # The first is more than is read at a time.
        ids, targets = rng.integers(0, 259, size).tolist(), (rng.random(size) < 0.5).tolist()
        direct.add([ids], targets)
        spooled.add([ids], targets)
    assert spooled.finish().pack_into(again := Packer(length)).digest() == direct.finish().digest()
    assert again.counts == direct.counts


@pytest.mark.parametrize(("size", "count"), [(2, 1), (5, 0), (7, 6), (100, 10), (103, 37)])
def test_every_stretch_of_the_data_gives_its_share_of_the_held_out_rows(size, count):
    packer = Packer(2)
    for row in range(size):
        packer.add([[row, row]])
    kept, held = (part.take(range(part.size)).input_ids[:, 0].tolist() for part in packer.finish().hold_out(count))
    assert (sorted(kept + held), len(held)) == (list(range(size)), count)
    assert all(abs(sum(row < end for row in held) - end * count / size) <= 1 for end in range(size))


@pytest.mark.parametrize("size", [1, 2, 5, 64, 65, 1000])
def test_each_epoch_has_every_row_once(size):
    stream = np.array([shuffled_row(place, size, 0) for place in range(3 * size)])
    assert np.sort(stream.reshape(3, size)).tolist() == [list(range(size))] * 3


def test_rows_are_shuffled_over_the_whole_data_and_anew_for_each_epoch_and_seed():
    size = 10**12
    orders = [[shuffled_row(start + i, size, seed) for i in range(500)] for start, seed in ((0, 0), (size, 0), (0, 1))]
    others = np.corrcoef([*orders, range(500), np.roll(orders[0], 1)]) - np.eye(5)
    assert np.abs(others).max() < 0.2  # For independent orders, its standard deviation is 0.045.
    assert np.histogram(orders[0], 5, (0, size))[0].min() > 65  # 100, give or take 9.


def test_a_full_disk_names_the_folder_for_the_tokens(tmp_path, full_disk):
    with full_disk(1000), pytest.raises(MoEJaxError, match="Cannot keep the data's tokens in .* Set TMPDIR"):
        dataset_of(tmp_path, [{"token_ids": [7]}], length=256)


@pytest.mark.slow
def test_memory_does_not_grow_with_a_text(tmp_path):
    def peak(size):
        (tmp_path / "a.txt").write_text("hello world\n" * (size // 12))
        tracemalloc.start()
        try:
            DataReader(ChatReader(TOKENIZER), 259, Packer(256)).read([tmp_path / "a.txt"])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1_500_000) - peak(500_000) < 500_000
