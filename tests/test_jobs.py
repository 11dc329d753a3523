"""Batch jobs, and `--print-config`."""

import fcntl
import json

import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.commands import generate
from tests.helpers import FIXTURES, GRANITE, assign

ROWS = [
    {"id": "a", "prompt": "Hi", "n": 2},
    {"id": 7, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5},
    {"id": "界", "token_ids": [5, 6, 7], "temperature": 0, "logprobs": 1},
]


@pytest.fixture(scope="module")
def llm():
    model = moe_jax.load(FIXTURES / "granite", dtype="float32")
    return moe_jax.LLM(model, max_batch_size=1)


@pytest.fixture
def job(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "LLM", lambda *args, **options: llm)
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def job(rows, *flags):
        source.write_bytes(
            rows if isinstance(rows, bytes) else "".join(json.dumps(row) + "\n" for row in rows).encode()
        )
        generate.main(
            ["--model", str(GRANITE), "--input", str(source), "--output", str(target), "--max-tokens", "3", *flags]
        )
        return sorted(target.read_text().splitlines())

    job.output = target
    return job


def test_a_job_cut_off_at_any_point_resumes_to_the_same_results(job):
    whole, written = job(ROWS), job.output.read_bytes()
    assert [(row["id"], len(row["outputs"]), len(row["token_ids"])) for row in map(json.loads, whole)] == [
        ("界", 1, 3),
        ("a", 2, 3),
        (7, 1, 5),
    ]
    end = written.index(b"\n")
    for cut in (0, 1, 9, end - 1, end, end + 1, end + 20, len(written) - 1, len(written)):
        job.output.write_bytes(written[:cut])
        assert job(ROWS[::-1], "--resume") == whole


def test_seeds_come_from_the_id_and_files_read_alike_however_saved(job):
    rows = [{"id": i, "prompt": "Hi", "temperature": 5, "max_tokens": 8} for i in range(2)]
    plain = job(rows)
    assert len({tuple(json.loads(line)["token_ids"]) for line in plain}) == 2
    job.output.unlink()
    assert job("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")) == plain
    job.output.unlink()
    assert job(rows, "--seed", "1") != plain


def test_a_row_that_fails_later_is_an_error_row(job, llm):
    weight = llm.model.layers[0].moe.router.weight
    original = weight.get_value()
    try:
        assign(weight, np.nan)
        assert ["not finite" in json.loads(line)["error"] for line in job(ROWS)] == [True] * 3
    finally:
        weight.set_value(original)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'{"id": 1, "prompt": "x"', "line 3 is not valid JSON"),
        (b'{"prompt": "x"}', "line 3: A row needs an 'id'"),
        (b'{"id": 0, "prompt": "x"}', "line 3: The id 0 is used twice"),
        (b'{"id": 1, "prompt": "x", "token_ids": [1]}', "line 3: .* exactly one of"),
        (b'{"id": 1, "prompt": "x", "temprature": 1}', "line 3: .* Did you mean 'temperature'"),
        (b'{"id": 1, "token_ids": [999]}', "line 3: .* holds 999"),
        (b'{"id": 1, "prompt": "x", "top_p": 2}', "line 3: Invalid top_p"),
    ],
)
def test_every_row_is_checked_before_the_model_is_loaded(job, monkeypatch, row, message):
    monkeypatch.setattr(generate, "LLM", None)
    with pytest.raises(MoEJaxError, match=message):
        job(b'{"id": 0, "prompt": "x"}\n\n' + row)
    assert not job.output.exists()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b'{"id": "a", "error": ""}\n', [], "is not empty. Add --resume"),
        (b"my notes", ["--resume"], "line 1 is not a result"),
        (b'{"id": "b", "error": ""}\n', ["--resume"], "line 1 is not the result of any row"),
    ],
)
def test_an_existing_output_is_never_harmed(job, content, flags, message):
    job.output.write_bytes(content)
    with pytest.raises(MoEJaxError, match=message):
        job(ROWS, *flags)
    assert job.output.read_bytes() == content


def test_two_jobs_cannot_share_an_output(job):
    with open(job.output, "wb") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(MoEJaxError, match="Another job is writing"):
            job(ROWS)


def test_print_config_names_each_values_source(capsys):
    generate.main(["--model", "kimi-k2.5", "--config", "kimi-k2.5-dep16", "--max-batch-size", "64", "--print-config"])
    assert {
        'kv_cache.manager: "v2"  # model',
        "kv_cache.tokens_per_block: 32  # library",
        "kv_cache.max_tokens: 65536  # --config",
        "max_batch_size: 64  # flag",
    } <= set(capsys.readouterr().out.splitlines())
