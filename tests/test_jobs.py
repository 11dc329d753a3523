"""Batch jobs."""

import fcntl
import json
import os

import numpy as np
import pytest
from openai.types.chat import ChatCompletion

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.commands import generate
from tests.chats import Tomorrow, chat
from tests.helpers import FIXTURES, GRANITE, assign, copy_checkpoint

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
    monkeypatch.setattr(moe_jax.LLM, "from_setup", lambda *args: llm)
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


def test_python_runs_the_same_job_as_the_command(job, llm, tmp_path, monkeypatch):
    whole = job(ROWS)
    job.output.write_text(whole[0] + "\n")
    monkeypatch.setattr(llm, "close", lambda: None)  # Other tests share it.
    files, params = (tmp_path / "in.jsonl", job.output), moe_jax.SamplingParams(max_tokens=3)
    assert moe_jax.jobs.run(GRANITE, *files, resume=True, sampling_params=params) == 0
    assert sorted(job.output.read_text().splitlines()) == whole
    with pytest.raises(MoEJaxError, match="must not be the input file"):
        moe_jax.jobs.run(GRANITE, files[0], files[0], resume=True)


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
    for text in (json.dumps(rows), json.dumps(rows, indent=2), "".join(json.dumps(row, indent=2) for row in rows)):
        job.output.unlink()
        assert job(text.encode()) == plain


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
        (b'{"id": 1, "prompt": "x", "max_new_tokens": 2}', "line 3: Unknown field 'max_new_tokens'"),
        (b'{"id": 1, "prompt": "x", "system_prompt": "a"}', "line 3: Unknown field 'system_prompt'"),
        (b'{"id": 1, "prompt": "x", "options": {"top_k": 1}}', "line 3: The values in 'options' would not reach"),
        (b'{"id": 1, "prompt": "x", "n": 1, "sampling_params": {"n": 2}}', "line 3: 'n' has one value"),
        (b'{"id": 1, "token_ids": [5], "system": "a"}', "line 3: 'system', .* are for chats"),
        (b'{"id": 1, "prompt": "x", "text": "mine"}', "line 3: The field 'text' cannot be passed on"),
        (b'{"id": 1, "prompt": "x", "structured_outputs": {"regex": "("}}', "line 3: .*unclosed group"),
        (b'{"custom_id": "1", "body": {"prompt": "x", "best_of": 2}}', "line 3: The field 'best_of' is not supported"),
        (b'{"custom_id": "1", "url": "/v1/embeddings", "body": {}}', "line 3: Unknown url"),
    ],
)
def test_every_row_is_checked_before_the_model_is_loaded(job, monkeypatch, row, message):
    monkeypatch.setattr(moe_jax.LLM, "from_setup", None)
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


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"prompt": "Ho"}, "", "'a', prompt's digest was"),
        ({"n": 3}, "", "n was 2, and is now 3"),
        ({}, "--system Be", "prompt's digest was"),
        ({}, "--temperature 0.5", "temperature was the default, and is now 0.5"),
        ({}, "--seed 1", "seed was"),
        ({}, "--max-seq-len 22", "max_tokens was 3, and is now 2"),
        ({}, "--num-layers 1", "num_layers was 2, and is now 1"),
        ({}, "--quantize int4", "quantize was None"),
        ({}, "--model {}", "config's digest was"),
    ],
)
def test_resume_refuses_what_would_have_changed_a_finished_row(job, tmp_path, row, flags, message):
    before, other = job(ROWS[:1]), copy_checkpoint(GRANITE, tmp_path / "other", rms_norm_eps=0.5)
    with pytest.raises(MoEJaxError, match=message):
        job([ROWS[0] | row], "--resume", *flags.format(other).split())
    assert job(ROWS[:1], "--resume") == before


def test_resume_accepts_another_day_folder_and_size_of_batch(job, tmp_path, monkeypatch):
    (tmp_path / "template").write_text("{{ strftime_now('%d') }}{{ messages[0].content }}")
    flags = ["--chat-template", str(tmp_path / "template"), "--temperature", "0"]
    whole = job(ROWS, *flags)
    job.output.write_text(whole[1] + "\n")
    monkeypatch.setattr("datetime.date", Tomorrow)
    flags += ["--model", str(copy_checkpoint(GRANITE, tmp_path / "copy")), "--max-batch-size", "3", "--seed", "5"]
    assert job(ROWS, "--resume", *flags) == whole


def test_the_system_message_goes_to_every_chat_that_has_none(job):
    own = [{"role": "system", "content": "Be"}, *chat("Hi")]
    rows = [{"id": 1, "prompt": "Hi"}, {"id": 2, "messages": chat("Hi")}, {"id": 3, "messages": own}]
    rows += [{"id": role, "messages": [own[0] | {"role": role}, *own[1:]]} for role in ("System", " SYSTEM")]
    assert len({json.loads(line)["settings"]["prompt's digest"] for line in job(rows, "--system", "Be")}) == 1


def test_a_rows_own_system_and_sampling_params_take_effect(job):
    rows = [{"id": 1, "messages": [{"role": "system", "content": "Be"}, *chat("Hi")], "temperature": 0}]
    rows += [{"id": 2, "prompt": "Hi"}, {"id": 3, "messages": chat("Hi")}]
    rows[1:] = [row | {"system": "Be", "sampling_params": {"temperature": 0}} for row in rows[1:]]
    first, *others = (json.loads(line)["settings"] for line in job(rows, "--system", "No"))
    assert others == [first, first]


def test_an_openai_line_has_no_limit_of_ours_and_gets_openais_result(job, tmp_path):
    body = {"model": "m", "messages": chat("Hi"), "reasoning_effort": "low", "ignore_eos": True}
    (tmp_path / "a").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    generate.main([f"--model={GRANITE}", f"--input={tmp_path}/a", f"--output={job.output}", "--max-seq-len=160"])
    result = json.loads(job.output.read_text())
    reply = ChatCompletion.model_validate(result["response"]["body"], strict=True)
    assert (result["custom_id"], result["error"], result["response"]["status_code"]) == ("a", None, 200)
    assert (reply.model, reply.usage.total_tokens, reply.choices[0].message.content) == ("m", 160, result["text"])


def test_rows_that_release_0_2_0_read_differently_are_kept_but_a_change_is_still_refused(job, tmp_path):
    rows = [{"id": 1, "prompt": "Hi"}, {"id": 2, "prompt": "Hi"}]
    old = [json.loads(line) for line in job(rows)]
    job.output.write_text("".join(json.dumps(row).replace(', "reading": 2', "") + "\n" for row in old))
    before, rows[1]["system"] = sorted(job.output.read_text().splitlines()), "That release only copied this."
    (copy_checkpoint(GRANITE, tmp_path / "copy") / "generation_config.json").write_text('{"top_k": 5}')
    flags = ["--resume", "--model", str(tmp_path / "copy")]
    assert job(rows, *flags) == before
    with pytest.raises(MoEJaxError, match="top_k was the default"):
        job(rows, *flags, "--top-k", "5")


def test_every_bad_row_is_named_at_once(job):
    with pytest.raises(MoEJaxError, match=r"line 1: .* too long.* Also refused: line\(s\) 3, 4\.$"):
        job([{"id": i, "prompt": "a" * size} for i, size in enumerate([600, 1, 700, 10**6])])


def test_results_go_down_a_pipe(job):
    reader, writer = os.pipe()
    job.output.touch()
    job(ROWS, "--output", f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader) as pipe:
        assert sorted(pipe.read().splitlines()) == job(ROWS)


def test_a_full_disk_leaves_whole_rows(job, full_disk):
    whole, written = job(ROWS), job.output.read_bytes()
    job.output.unlink()
    with full_disk(len(written) - 9), pytest.raises(MoEJaxError, match="Cannot write .* File too large"):
        job(ROWS)
    assert job.output.read_bytes().splitlines(keepends=True) == written.splitlines(keepends=True)[:2]
    assert job(ROWS, "--resume") == whole


def test_a_job_that_records_statistics_can_resume(job, tmp_path):
    flags = ["--record-statistics", str(tmp_path / "statistics")]
    job(ROWS[:1], *flags)
    before = moe_jax.balance.read_statistics(tmp_path / "statistics").counts
    assert len(job(ROWS, "--resume", *flags)) == 3
    np.testing.assert_array_equal(moe_jax.balance.read_statistics(tmp_path / "statistics").counts, before)


def test_statistics_that_would_be_cut_short_are_refused(llm, tmp_path):
    with llm.record_statistics(tmp_path / "outer"), pytest.raises(MoEJaxError, match="being recorded already"):
        llm.record_statistics(tmp_path / "inner").__enter__()


def test_ones_own_fields_and_openais_rows_are_passed_through_with_token_counts(job):
    values = {"seed": 1, "min_tokens": 20, "logit_bias": {"70": 3}}
    body = {"model": "any", "messages": chat("Hi"), "max_completion_tokens": 30, "logprobs": True, **values}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
    own = {"topic": {"a": [1]}, "idx": None}
    rows = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"custom_id": "b", "body": {"prompt": "Hi", "prompt_logprobs": 0, "n": 2, "ignore_eos": True}},
        {"id": "c", "prompt": "Hi", "max_tokens": 30, "structured_outputs": {"choice": ['"yes"']}, **values, **own},
    ]
    first, second, third = map(json.loads, whole := job(rows))
    assert (first["custom_id"], first["text"], third["text"]) == ("a", '"yes"', '"yes"')
    assert first["usage"] == third["usage"] == {"prompt_tokens": 20, "completion_tokens": 6, "total_tokens": 26}
    assert len(first["outputs"][0]["logprobs"]) == 6
    assert (second["usage"]["total_tokens"], len(second["prompt_logprobs"])) == (3 + 2 * 3, 3)
    assert {name: third[name] for name in own} == own
    assert job(rows, "--resume") == whole
    with pytest.raises(MoEJaxError, match="structured_outputs was"):
        job([*rows[:2], rows[2] | {"structured_outputs": {"choice": ["no"]}}], "--resume")
