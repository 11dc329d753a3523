"""`python -m moe_jax.finetune`."""

import json
import logging
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

from moe_jax import MoEJaxError, generate, train
from moe_jax.commands import finetune
from tests.chats import TEMPLATES, Tomorrow, chat, chat_model
from tests.helpers import GRANITE, copy_checkpoint


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    chat_model(folder / "model", TEMPLATES["dated"], weights=True)
    (folder / "data.jsonl").write_text((json.dumps({"messages": chat("q", "answer")}) + "\n") * 3)
    return folder, run_in(folder)


def run_in(folder, *flags):
    settings = "--steps 2 --save-every 1 --seq-len 24 --batch-size 2 --num-layers 1 --eval-fraction 0 --no-remat"
    paths = [f"--model={folder}/model", f"--data={folder}/data.jsonl", f"--output={folder}/run"]
    finetune.main([*paths, *settings.split(), "--lora-targets", "attention", *map(str, flags)])
    return (folder / "run/loss.jsonl").read_text()


@pytest.fixture
def stopped(finished, tmp_path):
    """A run that was stopped after its first step, and then moved."""
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "run/2")
    return tmp_path


def test_a_run_resumes_elsewhere_on_another_day_with_its_settings_spelled_otherwise(
    finished, stopped, monkeypatch, caplog
):
    monkeypatch.setattr("datetime.date", Tomorrow)
    caplog.set_level(logging.INFO, "moe_jax")
    copy_checkpoint(stopped / "model", stopped / "other", transformers_version="9")
    (stopped / "run/loss.jsonl").write_text(finished[1] + '{"st')
    flags = ["--model", stopped / "other", "--resume", "--learning-rate", "2e-4", "--save-every", 7]
    assert run_in(stopped, *flags) == finished[1]
    assert "<|user|>q<eos><|bot|>«answer<eos>»" in caplog.text
    assert "3 rows with 21 targets" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-len 32", "seq_len was 24, and is now 32"),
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
    monkeypatch.setattr(finetune, "load", None)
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


@pytest.mark.slow
def test_a_full_fine_tune_of_packed_experts_counts_them_as_frozen_and_its_hint_works(tmp_path, caplog):
    caplog.set_level(logging.INFO, "moe_jax")
    (tmp_path / "a.txt").write_text("abc " * 9)
    flags = f"--model {GRANITE} --num-layers 1 --lora-rank 0 --quantize int4 --steps 1 --seq-len 8 --eval-fraction 0"
    finetune.main([*flags.split(), f"--data={tmp_path}/a.txt", f"--output={tmp_path}/my run"])
    assert f"and {8 * 3 * 64 * 32:,} are frozen, since packed" in caplog.text
    generate.main([*shlex.split(caplog.messages[-1].partition(" with ")[2]), "--prompt-ids=5", "--max-tokens=1"])
