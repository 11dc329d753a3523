"""`finetune --objective`: TRL's layouts of rows, what is refused before any weight is read, and resuming."""

import json
import logging
import shutil

import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.commands import finetune
from moe_jax.train.examples import Encoder
from tests.chats import TEMPLATES, chat, chat_model
from tests.helpers import arrays, copy_checkpoint, extra
from tests.runs import logged, save

REWARDS = """
import os

def length(completions, worth, trainer_state, **_):
    assert trainer_state.max_steps == 3
    if os.environ.get("BREAK") and trainer_state.global_step == 2:
        return [1 / 0] if os.environ["BREAK"] == "raise" else [float("nan")] * len(completions)
    return [float(x or 1) * sum(map(ord, text)) % 7 for text, x in zip(completions, worth)]

def needs_an_answer(completions, answer):
    return answer

LIMIT = 3
"""
ROWS = {
    "sft": [{"prompt": "q", "completion": word} for word in ("one", "two", "three", "four", "five")],
    "dpo": [{"prompt": f"q{n}", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 6)],
    "grpo": [{"prompt": f"q{n}"} | ({"worth": n} if n == 2 else {}) for n in range(5)],
}
FLAGS = {
    "sft": "--seq-len 12",
    "dpo": "--objective dpo",
    "grpo": "--objective grpo --reward-funcs {0}/rewards.py:length --num-generations 2 --max-completion-length 4",
    "distill": "--objective distill --seq-len 12 --teacher {0}/model",
}


@pytest.fixture
def folder(tmp_path):
    chat_model(tmp_path / "model", TEMPLATES["plain"], weights=True)
    (tmp_path / "rewards.py").write_text(REWARDS)
    return tmp_path


def run_in(folder, objective, flags="", rows=None, name="data.jsonl", output="run"):
    data = save(folder / name, rows or ROWS.get(objective, ROWS["sft"]))
    common = f"--model {folder}/model --data {data} --output {folder}/{output} --num-layers 1 --dtype float32 "
    common += "--batch-size 2 --save-every 1 --keep-checkpoints 9 --no-remat --lora-targets attention "
    finetune.main((common + f"{FLAGS[objective]} {flags}".format(folder)).split())
    return logged(folder / output)


@pytest.fixture
def no_weights(monkeypatch):
    """Reading weights raises `StopIteration`."""
    monkeypatch.setattr("moe_jax.checkpoint.load.Loader.read", lambda *_: next(iter(())))


def shown(folder, row, raw=False):
    """Each sequence of a pair, with its targets in brackets."""
    encoder = Encoder(folder / "model", open_source(folder / "model").config, None, raw, None)

    def text(ids):
        return encoder.tokenizer.decode(ids, skip_special_tokens=False)

    starts = [(ids, targets.index(True), all(targets[targets.index(True) :])) for ids, targets in encoder.pair(row)]
    assert all(to_the_end for *_, to_the_end in starts)
    return [f"{text(ids[:start])}[{text(ids[start:])}]" for ids, start, _ in starts]


def test_a_pair_has_the_same_tokens_in_each_layout(folder):
    yes, no = chat("Well?", "yes"), chat("Well?", "no")
    for row in [
        {"prompt": "Well?", "chosen": "yes", "rejected": "no"},
        {"prompt": yes[:1], "chosen": yes[1:], "rejected": no[1:]},
        {"prompt": yes[:1], "chosen": "yes", "rejected": "no"},
        {"prompt": "Well?", "chosen": yes[1:], "rejected": no[1:]},
        {"chosen": yes, "rejected": no, "prompt": None},
        {"prompt": "Well?", "chosen": yes, "rejected": no},  # As in UltraFeedback.
        {"prompt": yes[:1], "chosen": yes, "rejected": no},
        {"chosen": json.dumps(yes), "rejected": json.dumps(no)},  # As a table holds them.
    ]:
        assert shown(folder, row) == [
            "<|user|>Well?<eos>\n\n<|bot|>[yes<eos>]",
            "<|user|>Well?<eos>\n\n<|bot|>[no<eos>]",
        ]
    earlier = shown(folder, {"chosen": chat("a", "b", "c", "d"), "rejected": chat("a", "b", "c", "e")})
    assert earlier[1] == "<|user|>a<eos>\n\n<|bot|>b<eos>\n\n<|user|>c<eos>\n\n<|bot|>[e<eos>]"
    plain = ["<bos>It is[ red<eos>]", "<bos>It is[ blue<eos>]"]
    assert shown(folder, {"prompt": "It is", "chosen": " red", "rejected": " blue<eos>"}, raw=True) == plain
    assert shown(folder, {"chosen": "It is red", "rejected": "It is blue"}) == plain


def test_a_prompt_goes_through_the_template_unless_it_is_raw_and_starts_once(folder):
    def text(prompt, raw):
        encoder = Encoder(folder / "model", open_source(folder / "model").config, None, raw, None)
        return encoder.tokenizer.decode(encoder.question({"prompt": prompt}, "", 1).ids, skip_special_tokens=False)

    assert text("Hi", raw=False) == text(chat("Hi"), raw=False) == "<|user|>Hi<eos>\n\n<|bot|>"
    assert text("Hi", raw=True) == text("<bos>Hi", raw=True) == "<bos>Hi"


GOOD = {"prompt": "q", "chosen": "a", "rejected": "b"}


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("dpo", {"prompt": "q", "chosen": "a"}, "no 'rejected'. Its keys are: 'prompt', 'chosen'"),
        ("dpo", GOOD | {"chosen": 4}, "'chosen' must be a string"),
        ("dpo", GOOD | {"chosen": chat("q", "a")}, "mixes its forms"),
        ("dpo", GOOD | {"prompt": " "}, "'prompt' is empty"),
        ("dpo", {"chosen": chat("q", "a"), "rejected": chat("r", "b")}, "must start with the same prompt"),
        ("dpo", {"question": "q", "chosen": "yes", "rejected": "no"}, "needs a 'prompt'. Its keys are: 'question'"),
        ("dpo", {"prompt": chat("q"), "chosen": chat("q", "a")[1:], "rejected": chat("r")}, "'rejected' has no assis"),
        ("dpo", {"prompt": [1], "chosen": [259], "rejected": [2]}, "token 259"),
        ("dpo", GOOD | {"chosen": "a" * 600}, "the model's context is 512"),
        ("grpo", {"question": "q"}, "no 'prompt'"),
        ("grpo", {"prompt": chat("q", "a")}, "ends with an answer"),
        ("grpo", {"prompt": "q" * 505}, "max_completion_length of 4 that is more than the model's context"),
        ("distill", GOOD, "--objective dpo"),
    ],
)
def test_a_bad_row_is_named_before_any_weight_is_read(folder, no_weights, objective, row, message):
    with pytest.raises(MoEJaxError, match=f"data.jsonl, line 3: .*{message}"):
        run_in(folder, objective, rows=[*ROWS.get(objective, ROWS["sft"])[:2], row])


@pytest.mark.parametrize(
    ("objective", "flags", "message"),
    [
        ("sft", "--beta 0.1", "beta is for --objective dpo or grpo or distill"),
        ("dpo", "--num-generations 4", "num_generations is for --objective grpo"),
        ("dpo", "--loss-type dapo", "'sigmoid'"),
        ("dpo", "--seq-len 4", "Every row of --data is left out"),
        ("dpo", "--data {0}/rewards.py", "is plain text"),
        ("sft", "--objective distill", "needs a --teacher"),
        ("distill", "--beta 2", "Invalid beta"),
        ("distill", "--teacher {0}/larger", "--teacher: It has 300 tokens and the model 259"),
        ("distill", "--teacher {0}/respelled", "--teacher: Its token ids stand for other text"),
        ("distill", '--teacher-options {{"quantise":"int8"}}', "Did you mean 'quantize'"),
        ("sft", "--objective grpo", "needs a reward function"),
        ("grpo", "--reward-funcs {0}/absent.py:f", "Cannot read .*absent.py"),
        ("grpo", "--reward-funcs {0}/rewards.py", "FILE.py:NAME"),
        ("grpo", "--reward-funcs {0}/rewards.py:absent", "has no reward function 'absent'"),
        ("grpo", "--reward-funcs {0}/rewards.py:LIMIT", "must be callable"),
        ("grpo", "--reward-funcs no_such_module:f", "Cannot import no_such_module"),
        ("grpo", "--reward-funcs {0}/rewards.py:needs_an_answer", "needs_an_answer cannot be called: .*'answer'"),
        ("grpo", '--engine {{"max_batch":1}}', "--engine: Unknown option 'max_batch'"),
        ("grpo", "--accumulate 3", "must divide a step's 4 completions"),
        ("sft", "--epochs 2 --steps 3", "Give only one"),
        ("sft", "--lora-rank 0 --lora-alpha 4", "has none"),
        ("sft", "--lora-rank 0 --export-adapter {0}/out", "has none"),
        ("sft", "--modules-to-save layers.7", "names no weight that can be trained"),
        ("sft", "--modules-to-save attention", "leave nothing to take an adapter"),
        ("sft", "--export-adapter {0}/model", "already exists"),
        ("sft", "--export {0}/out --export-adapter {0}/out", "is inside --export"),
    ],
)
def test_bad_settings_are_refused_before_any_weight_is_read(folder, no_weights, objective, flags, message):
    copy_checkpoint(folder / "model", folder / "larger", vocab_size=300)
    spec = json.loads((copy_checkpoint(folder / "model", folder / "respelled") / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "respelled/tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(MoEJaxError, match=message):
        run_in(folder, objective, flags)


def test_the_user_is_shown_a_pair_and_told_what_is_cut_or_teaches_nothing(folder, no_weights, caplog):
    caplog.set_level(logging.INFO, "moe_jax")
    rows = [GOOD | {"score": 1}, GOOD | {"prompt": "q" * 20}, GOOD | {"chosen": "a" * 20}, GOOD | {"rejected": "a"}]
    with pytest.raises(StopIteration):
        run_in(folder, "dpo", "--seq-len 16 --eval-fraction 0", [*rows, GOOD | {"weight": 0}], "data.parquet")
    for note in (
        "«b<eos>»",
        "Training on 3 pairs",
        "1 pair(s) are left out",
        "1 pair(s) are cut",
        "1 pair(s) have the",
    ):
        assert note in caplog.text
    assert "not read: 'score'" in caplog.text


@pytest.mark.slow
def test_epochs_take_each_row_so_often_and_a_finished_run_takes_more(folder, monkeypatch):
    taken = []

    def step(trainer, pairs):
        assert trainer.model.unroll is False
        taken.extend(len(pair.chosen.ids) for pair in pairs)
        trainer.optimizer.step[...] += 1
        return {"tokens": 1, "grad_norm": 0, "rank_imbalance": 1}

    monkeypatch.setattr(train.DPO, "step", step)
    flags = "--eval-fraction 0 --save-every 9 --lora-alpha 4 --no-unroll --resume --epochs"
    assert len(run_in(folder, "dpo", f"{flags} 1 --export-adapter {{0}}/peft")) == 3
    assert len(run_in(folder, "dpo", f"{flags} 2", name="data.csv")) == 5
    assert (len(set(taken[:5])), sorted(taken[:5])) == (5, sorted(taken[5:]))
    assert json.loads((folder / "peft/adapter_config.json").read_text())["lora_alpha"] == 4
    for changed, message in [
        ("1", "steps was 5, and is now 3"),
        ("2 --lora-alpha 8", "lora_alpha was 4.0, and is now 8.0"),
        ("2 --beta 0.2", "beta was 0.1, and is now 0.2"),
        ("2 --optimizer muon", "optimizer was adamw"),
        ("2 --objective sft", "objective was dpo"),
    ]:
        with pytest.raises(MoEJaxError, match=message):
            run_in(folder, "dpo", f"{flags} {changed}")


def weights(folder, run):
    return {name: x.tobytes() for name, x in arrays(moe_jax.load(folder / "model", num_layers=1, adapter=run)).items()}


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("objective", "flags"),
    [
        ("dpo", ""),
        ("dpo", "--lora-targets all-linear --modules-to-save norms head --optimizer muon"),
        ("dpo", "--lora-rank 0 --optimizer muon"),
        ("distill", "--quantize int4"),
        ("grpo", "--lora-rank 0 --beta 0.1 --num-iterations 2 --layout dep2"),
    ],
)
def test_a_run_resumes_to_the_same_figures_and_weights(folder, objective, flags):
    flags += " --steps 3 --learning-rate 0.01"
    whole = run_in(folder, objective, flags)
    shutil.copytree(folder / "run", folder / "cut", ignore=lambda at, _: ["2", "3"] if at.endswith("run") else [])
    assert run_in(folder, objective, f"{flags} --resume", output="cut") == whole
    assert weights(folder, folder / "cut") == weights(folder, folder / "run") != weights(folder, folder / "run/2")
    if objective == "dpo":
        assert whole[0]["eval_loss"] == pytest.approx(np.log(2))
        assert whole[-1]["eval_rewards/margins"] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"length failed after 2 step\(s\): ZeroDivisionError: .*rewards.py, line 7"),
        extra("nan", r"data.jsonl, line \d: The reward function length gave nan"),
    ],
)
def test_a_broken_reward_stops_the_run_which_then_resumes_exactly(folder, monkeypatch, fault, message):
    flags = (
        '--steps 3 --learning-rate 0.01 --resume --eval-fraction 0 --engine {{"max_batch_size":4,"max_num_tokens":8}}'
    )
    whole = run_in(folder, "grpo", flags, output="whole")
    assert all(row["grad_norm"] > 0 for row in whole)
    monkeypatch.setenv("BREAK", fault)
    with pytest.raises(MoEJaxError, match=message):
        run_in(folder, "grpo", flags)
    assert weights(folder, folder / "run") == weights(folder, folder / "whole/2")
    monkeypatch.delenv("BREAK")
    assert run_in(folder, "grpo", flags) == whole
    assert weights(folder, folder / "run") == weights(folder, folder / "whole")
