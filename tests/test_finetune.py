"""`train.finetune`, and `python -m moe_jax.finetune`."""

import contextlib
import json
import logging
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from tensorboardX.proto.event_pb2 import Event, SessionLog

import moe_jax
from moe_jax import MoEJaxError, generate, train
from moe_jax.commands import finetune
from tests.chats import TEMPLATES, Tomorrow, chat, chat_model
from tests.helpers import FIXTURES, GRANITE, arrays, copy_checkpoint, expected, extra
from tests.runs import LAYOUTS, logged, save

ANSWERS = ["answer", "retort", "ripost"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    chat_model(folder / "model", TEMPLATES["dated"], weights=True)
    save(folder / "data.jsonl", [{"messages": chat("q", answer)} for answer in ANSWERS])
    return folder, run_in(folder, "--tensorboard", folder / "board")


def run_in(folder, *flags, data=("data.jsonl",), length=24):
    settings = "--steps 2 --save-every 1 --batch-size 2 --num-layers 1 --eval-fraction 0 --no-remat"
    settings += f" --seq-len {length}" if length else ""
    paths = [f"--model={folder}/model", f"--output={folder}/run", "--data", *(f"{folder}/{name}" for name in data)]
    finetune.main([*paths, *settings.split(), "--lora-targets", "attention", *map(str, flags)])
    return logged(folder / "run")


@pytest.fixture
def stopped(finished, tmp_path):
    """A run that was stopped after its first step, and then moved."""
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "run/2")
    return tmp_path


def events_in(path):
    """A record is its length in 8 bytes, a checksum in 4, its data, and another checksum."""
    data, events = path.read_bytes(), []
    while data:
        (size,) = struct.unpack_from("<Q", data)
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    return events


def test_tensorboard_gets_what_the_log_has(finished):
    rows = [json.loads(line) for line in (finished[0] / "run/loss.jsonl").read_text().splitlines()]
    (events,) = map(events_in, (finished[0] / "board").iterdir())
    for row in rows:
        row["expert_imbalance_by_layer/0"] = row.pop("expert_imbalance_by_layer")["0"]
        shown = {
            one.tag: one.simple_value for event in events if event.step == row["step"] for one in event.summary.value
        }
        assert {"step": row["step"]} | shown == pytest.approx(row)


def test_the_log_has_the_steps_tokens_their_rate_and_the_experts_load(stopped, monkeypatch):
    clock = [0.0]

    def step(trainer, **batch):
        clock[0] += 4
        trainer.expert_counts = np.array([[12, 0, 0, 4, 4, 4, 4, 4]])
        return {}

    monkeypatch.setattr(train.Trainer, "step", step)
    monkeypatch.setattr("moe_jax.train.run.time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    run_in(stopped, "--resume")
    tokens = 2 * (len("29 Dec") + len("qanswer") + 4)  # Two rows, with four control tokens each, and no padding.
    load = {"expert_imbalance": 3, "idle_experts": 0.25, "expert_imbalance_by_layer": {"0": 3}}
    row = json.loads((stopped / "run/loss.jsonl").read_text().splitlines()[-1])
    assert row == {"step": 2, "tokens": tokens, "tokens_per_second": tokens / 4} | load


def test_a_finished_run_goes_on_with_more_steps(finished, stopped):
    """The first step's rate does not depend on the run's length, so one step and one more are a run of two."""
    shutil.rmtree(stopped / "run")
    run_in(stopped, "--steps", 1)
    assert run_in(stopped, "--resume", "--keep-checkpoints", 1) == finished[1]
    assert [path.name for path in stopped.glob("run/[0-9]*")] == ["2"]
    assert weights(stopped / "run") == weights(finished[0] / "run")
    with pytest.raises(MoEJaxError, match="steps was 2, and is now 1"):
        run_in(stopped, "--resume", "--steps", 1)
    with pytest.raises(MoEJaxError, match="steps was 2, and is now 100"):  # The default is not a wish for more.
        finetune.main([f"--model={GRANITE}", f"--data={stopped}/data.jsonl", f"--output={stopped}/run", "--resume"])


def weights(run, folder=None):
    model = moe_jax.load((folder or run.parent) / "model", num_layers=1, adapter=run)
    return {name: array.tobytes() for name, array in arrays(model).items()}


@pytest.fixture(scope="module")
def losses_of_messages(finished, tmp_path_factory):
    return losses_of(finished[0], tmp_path_factory.mktemp("messages"), "messages", "jsonl")


def losses_of(source, folder, layout, format):
    shutil.copytree(source / "model", folder / "model")
    data = save(folder / f"data.{format}", LAYOUTS[layout])
    return run_in(folder, "--eval-data", data, "--steps", 3, "--seq-len", 32, data=[data.name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "format"),
    [("sharegpt", "parquet"), extra("alpaca", "json"), extra("strings", "jsonl.gz"), extra("lists", "json.gz")],
)
def test_the_same_conversations_in_each_layout_give_the_same_losses(
    finished, losses_of_messages, tmp_path, layout, format
):
    assert losses_of(finished[0], tmp_path, layout, format) == losses_of_messages
    assert sum("eval_loss" in row for row in losses_of_messages) == 4


def test_a_dense_model_trains_and_is_evaluated_on_its_own_file(tmp_path):
    wanted = expected("llama")
    ids, logits = wanted["input_ids"][0], wanted["logits"][0].astype(np.float64)
    save(tmp_path / "a.jsonl", [{"token_ids": [5, 6, 7]}])
    save(tmp_path / "b.parquet", [{"token_ids": ids.tolist()}])
    flags = f"--model {FIXTURES}/llama --dtype float32 --steps 1 --batch-size 1 --seq-len {len(ids)} --no-remat"
    flags += f" --data {tmp_path}/a.jsonl --eval-data {tmp_path}/b.parquet --output {tmp_path}/run"
    finetune.main(flags.split())
    before, step, _ = logged(tmp_path / "run")
    losses = np.log(np.exp(logits[:-1]).sum(1)) - logits[np.arange(len(ids) - 1), ids[1:]]
    assert before["eval_loss"] == pytest.approx(losses.mean(), rel=1e-4)
    assert (step["tokens"], [name for name in step if "expert" in name]) == (3, [])


def test_a_run_resumes_elsewhere_on_another_day_with_its_settings_and_data_spelled_otherwise(
    finished, stopped, monkeypatch, caplog
):
    monkeypatch.setattr("datetime.date", Tomorrow)
    caplog.set_level(logging.INFO, "moe_jax")
    copy_checkpoint(stopped / "model", stopped / "other", transformers_version="9")
    (stopped / "run/loss.jsonl").write_text((stopped / "run/loss.jsonl").read_text() + '{"st')
    flags = ["--model", stopped / "other", "--resume", "--learning-rate", "2e-4", "--save-every", 7]
    save(stopped / "a.json.gz", [{"instruction": "q", "output": answer, "id": 1} for answer in ANSWERS[:2]])
    save(stopped / "b.parquet", [{"prompt": "q", "completion": ANSWERS[2]}])
    assert run_in(stopped, *flags, "--tensorboard", stopped / "board", data=["a.json.gz", "b.parquet"]) == finished[1]
    assert "--data has 2 row(s) of Alpaca, 1 row(s) of prompt and completion." in caplog.text
    assert "these keys are not read: 'id'." in caplog.text
    _, events = map(events_in, sorted((stopped / "board").iterdir()))
    assert [event.step for event in events if event.session_log.status == SessionLog.START] == [2]
    assert {event.step for event in events if event.summary.value} == {2}
    assert "<|user|>q<eos><|bot|>«answer<eos>»" in caplog.text
    assert "3 rows with 21 targets" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-len 32", "seq_len was 24, and is now 32"),
        ("--steps 3", "steps was 2, and is now 3. Give --steps 2, or more once"),
        ("--eval-data {}/data.jsonl", "the digest of --eval-data was None"),
        ("--eval-data {}/data.jsonl --eval-fraction 0.5", "Give only one of them"),
        ("--data {}/data.jsonl", "the data's digest was"),
        ("--data {}/absent.jsonl", "Cannot read .*absent.jsonl"),
        ("--output {}/run/1", "is one step of a run"),
        ("--tensorboard {}/run/2/board", "where the run itself is written"),
        ("--tensorboard {}/data.jsonl", "is not a folder"),
        ("--tensorboard {0}/out/board --export {0}/out", "is inside --export"),
        ("--accumulate 3", "must divide --batch-size 2"),
        ("--export-dtype int4", "export_dtype"),
        ("--chat-template-kwargs [", "--chat-template-kwargs is not valid JSON"),
        ("--dtype float16", "dtype was .*, and is now float16"),
        ("--quantize int4", "quantize was None, and is now int4"),
        ("--lora-targets experts", "lora_targets was"),
        ("--model {}/other", "config's digest was"),
        ("--chat-template {}/template", "the data's digest was"),
        ("--export {}/model", "already exists"),
        ("--export {}/data.jsonl/out", "Cannot write .* is not a folder"),
        ("--export {}/run/2", "where the run itself is written"),
    ],
)
def test_what_would_change_the_losses_or_lose_the_export_is_refused_at_the_start(stopped, monkeypatch, flags, message):
    monkeypatch.setattr("moe_jax.train.run.load", None)
    copy_checkpoint(stopped / "model", stopped / "other", rms_norm_eps=0.5)
    (stopped / "template").write_text(TEMPLATES["plain"])
    with pytest.raises(MoEJaxError, match=message):
        run_in(stopped, "--resume", *flags.format(stopped).split())


@pytest.mark.parametrize(("name", "message"), [("loss.jsonl", "line 1 is not from a run"), ("2", "is in the way")])
def test_a_users_file_in_the_run_folder_is_not_replaced(stopped, name, message):
    shutil.rmtree(stopped / "run/1")
    (stopped / "run" / name).write_text('{"step": 1, "loss": 2}\n')
    with pytest.raises(MoEJaxError, match=message):
        run_in(stopped)
    assert (stopped / "run" / name).read_text() == '{"step": 1, "loss": 2}\n'


@pytest.mark.slow
def test_sigterm_saves_the_step_that_is_under_way_and_the_run_resumes_from_it(finished, stopped, monkeypatch):
    shutil.rmtree(stopped / "run")
    step, before = train.Trainer.step, signal.getsignal(signal.SIGTERM)

    def cancelled(*args, **batch):
        assert signal.getsignal(signal.SIGTERM) is not before  # Or the signal would end the tests.
        signal.raise_signal(signal.SIGTERM)
        return step(*args, **batch)

    monkeypatch.setattr(train.Trainer, "step", cancelled)
    with pytest.raises(SystemExit, match="143"):
        run_in(stopped, "--save-every", 50, "--export", stopped / "export")
    monkeypatch.undo()
    assert train.Checkpoints(stopped / "run", read_only=True).latest_step == 1
    assert not (stopped / "export").exists()
    assert signal.getsignal(signal.SIGTERM) is before
    assert run_in(stopped, "--resume") == finished[1]


@pytest.fixture
def batches(monkeypatch):
    """Those that a run takes, in place of its steps."""
    taken = []

    def step(trainer, **batch):
        taken.append(batch)
        trainer.optimizer.step[...] += 1
        return {}

    monkeypatch.setattr(train.Trainer, "step", step)
    return taken


def test_by_default_a_row_holds_the_longest_conversation_and_a_run_keeps_its_length(stopped, batches):
    run_in(stopped, "--resume", length=None)
    shutil.rmtree(stopped / "run")
    save(stopped / "data.jsonl", [{"messages": chat("q" * 200, "a" * 100)}])
    run_in(stopped, length=None)
    assert [batch["input_ids"].shape[1] for batch in batches] == [24, 384, 384]
    assert batches[-1]["loss_mask"].sum(1).tolist() == [101, 101]


def test_a_conversation_beyond_the_context_is_refused_unless_the_length_is_chosen(stopped, batches):
    shutil.rmtree(stopped / "run")
    save(stopped / "data.jsonl", [{"messages": chat("q", answer)} for answer in ("a", "a" * 600)])
    with pytest.raises(MoEJaxError, match=r"data.jsonl, line 2: It has 6\d\d tokens .* context is 512.* --seq-len 512"):
        run_in(stopped, length=None)
    run_in(stopped, length=24)
    assert [batch["input_ids"].shape[1] for batch in batches] == [24, 24]


def test_python_stops_a_run_and_resumes_it(stopped, batches):
    shutil.rmtree(stopped / "run")
    files = {"data": stopped / "data.jsonl", "output": stopped / "run", "export": stopped / "export"}
    config = train.FinetuneConfig(**files, steps=3, batch_size=1, seq_len=24, eval_fraction=0, resume=True)
    rows = []

    def after_two_steps(trainer):
        return contextlib.nullcontext(lambda: trainer.steps == 2)

    train.finetune(stopped / "model", config, on_row=rows.append, around_steps=after_two_steps, num_layers=1)
    assert ([row["step"] for row in rows], files["export"].exists()) == ([1, 2], False)
    (stopped / "run/loss.jsonl").unlink()  # These steps' rows have no losses.
    with pytest.raises(MoEJaxError, match="max_batch_size is an option of LLM"):
        train.finetune(stopped / "model", config, max_batch_size=1)
    model = train.finetune(stopped / "model", config, num_layers=1)
    assert (model.lora[0], files["export"].exists()) == (8, True)
    assert len({batch["input_ids"].tobytes() for batch in batches}) == len(batches) == len(ANSWERS)  # One epoch.


def test_a_run_with_an_earlier_packing_says_once_what_changes_and_then_keeps_its_data(stopped, batches, caplog):
    meta = json.loads((path := stopped / "run/1/meta/metadata").read_text())
    meta["extra"]["data"]["packing"] = 2
    meta["extra"]["settings"]["the data's digest"] = "of other rows"
    path.write_text(json.dumps(meta))
    for _ in range(2):
        run_in(stopped, "--resume")
        (stopped / "run/loss.jsonl").unlink()  # These steps' rows have no losses.
    assert (caplog.text.count("stored with packing 2"), len(batches)) == (1, 1)
    with pytest.raises(MoEJaxError, match="the data's digest was"):
        run_in(stopped, "--resume", data=["data.jsonl"] * 2)


def test_weight_decay_leaves_norms_and_biases_alone(tmp_path, monkeypatch):
    moved = {}

    def step(trainer, **batch):
        ones = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), nnx.as_pure(nnx.state(trainer.model, nnx.Param)))
        tx = trainer.optimizer.tx
        updates = jax.jit(lambda ones: tx.update(jax.tree.map(jnp.zeros_like, ones), tx.init(ones), ones)[0])(ones)
        moved.update({".".join(map(str, path)): bool(x.any()) for path, x in nnx.to_flat_state(updates)})
        raise StopIteration

    monkeypatch.setattr(train.Trainer, "step", step)
    flags = f"--model {FIXTURES}/gpt_oss --num-layers 1 --lora-rank 0 --weight-decay 0.1 --eval-fraction 0"
    data = save(tmp_path / "a.jsonl", [{"token_ids": [5, 6]}])
    with pytest.raises(StopIteration):
        finetune.main([*flags.split(), f"--data={data}", f"--output={tmp_path}/run"])
    assert moved == {name: not any(word in name for word in ("norm", "bias", "sinks")) for name in moved}
    assert {"layers.0.moe.experts.up", "layers.0.moe.experts.up_bias", "norm.weight"} < moved.keys()


def test_two_runs_cannot_share_a_folder(stopped):
    with train.Checkpoints(stopped / "run") as other:
        other.start_writing()
        with pytest.raises(MoEJaxError, match="Another run is writing"):
            run_in(stopped, "--resume")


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
    assert logged(tmp_path / "cut") == logged(tmp_path / "whole")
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


@pytest.mark.slow
def test_a_full_fine_tune_of_packed_experts_counts_them_as_frozen_and_its_hint_works(tmp_path, caplog):
    caplog.set_level(logging.INFO, "moe_jax")
    (tmp_path / "a.txt").write_text("abc " * 9)
    flags = f"--model {GRANITE} --num-layers 1 --lora-rank 0 --quantize int4 --steps 1 --seq-len 8 --eval-fraction 0"
    finetune.main([*flags.split(), f"--data={tmp_path}/a.txt", f"--output={tmp_path}/my run"])
    assert f"and {8 * 3 * 64 * 32:,} are frozen, since packed" in caplog.text
    generate.main([*shlex.split(caplog.messages[-1].partition(" with ")[2]), "--prompt-ids=5", "--max-tokens=1"])
