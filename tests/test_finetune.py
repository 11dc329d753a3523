"""`python -m moe_jax.finetune`, and its data."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest

from moe_jax import MoEJaxError, finetune, generate
from moe_jax.engine.tokenizer import Tokenizer
from moe_jax.train.data import read_rows
from tests.helpers import GRANITE

TOKENIZER = Tokenizer(GRANITE)
CHAT = [
    {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, ["a", "BC", "d", "E"], strict=True)
]


def rows_of(tmp_path, data, name="data.jsonl", length=8):
    (tmp_path / name).write_bytes(data)
    return read_rows(tmp_path / name, TOKENIZER, 259, length)


def test_documents_are_packed_with_their_own_segments_and_positions(tmp_path):
    rows = rows_of(tmp_path, b'{"text": "abc"}\n{"token_ids": [7, 8, 9, 10, 11], "source": "x"}')
    assert rows.input_ids.tolist() == [[*TOKENIZER.encode("abc"), 2, 7, 8, 9], [10, 11, 0, 0, 0, 0, 0, 0]]
    assert rows.segment_ids.tolist() == [[0] * 5 + [1] * 3, [1] * 2 + [-1] * 6]
    assert rows.positions[0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert rows.batches(3)[0].segment_ids[2].tolist() == [-1] * 8


def test_only_the_assistants_turns_are_targets(tmp_path):
    rows = rows_of(tmp_path, json.dumps({"messages": CHAT}).encode())
    assert TOKENIZER.decode(rows.input_ids[rows.loss_mask == 1].tolist()) == "BCE"


@pytest.mark.parametrize(
    ("name", "lines"), [("a.txt", ["one", "界 two"]), ("a.jsonl", ['{"text": "one"}', '{"text": "界"}'])]
)
def test_files_read_alike_with_a_bom_crlf_or_blank_lines(tmp_path, name, lines):
    other = ("\r\n" + "\r\n \r\n".join(lines) + "\r\n").encode("utf-8-sig")
    np.testing.assert_equal(rows_of(tmp_path, other, name), rows_of(tmp_path, "\n".join(lines).encode(), name))


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b"[1]",
        b'{"txt": "a"}',
        b'{"text": 5}',
        b'{"token_ids": [259]}',
        b'{"messages": [{"role": "user", "content": "a"}]}',
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line):
    with pytest.raises(MoEJaxError, match="data.jsonl, line 3"):
        rows_of(tmp_path, b'{"text": "a"}\n\n' + line)


def test_each_epoch_has_every_row_once(tmp_path):
    rows = rows_of(tmp_path, json.dumps({"token_ids": list(range(10))}).encode(), length=2)
    stream = np.concatenate([rows.shuffled_batch(position, 3, 0).input_ids[:, 0] for position in range(0, 15, 3)])
    assert np.sort(stream.reshape(3, 5)).tolist() == [[0, 2, 4, 6, 8]] * 3
    assert stream[:5].tolist() != stream[5:10].tolist()


@pytest.mark.slow
def test_a_run_killed_during_a_save_resumes_to_the_same_losses_and_generate_uses_it(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("abc " * 400)
    model = ["--model", str(GRANITE), "--dtype", "float32", "--num-layers", "1"]
    flags = [
        *model,
        "--data",
        str(tmp_path / "a.txt"),
        "--steps",
        "40",
        "--seq-len",
        "18",
        "--save-every",
        "10",
        "--no-remat",
    ]
    flags += ["--learning-rate", "0.02", "--output"]
    process = subprocess.Popen([sys.executable, "-m", "moe_jax.finetune", *flags, tmp_path / "cut"])
    try:
        while not list(tmp_path.glob("cut/[23]0*tmp*")):
            assert process.poll() is None
            time.sleep(0.001)
    finally:
        process.kill()
        process.wait()
    with pytest.raises(MoEJaxError, match="Add --resume"):
        finetune.main([*flags, str(tmp_path / "cut")])
    with pytest.raises(MoEJaxError, match="seed was 0, and is now 1"):
        finetune.main([*flags, str(tmp_path / "cut"), "--resume", "--seed", "1"])
    finetune.main([*flags, str(tmp_path / "cut"), "--resume"])
    finetune.main([*flags, str(tmp_path / "whole")])
    cut, whole = ((tmp_path / name / "loss.jsonl").read_text() for name in ("cut", "whole"))
    assert cut == whole
    capsys.readouterr()
    generate.main(
        [
            *model,
            "--adapter",
            str(tmp_path / "cut"),
            "--raw",
            "--prompt",
            "abc a",
            "--temperature",
            "0",
            "--max-tokens",
            "6",
        ]
    )
    assert capsys.readouterr().out == "bc abc\n"
