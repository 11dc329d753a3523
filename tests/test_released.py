"""What a release offered still works, and what it wrote still opens. `tests/released` has each release's record."""

import json
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import moe_jax
from moe_jax import balance, finetune, generate
from moe_jax.bench import __main__ as bench
from moe_jax.files import read_yaml
from tests.chats import TEMPLATES, Tomorrow, chat_model
from tests.helpers import GRANITE, arrays, assert_close
from tests.released import interface, server

MODEL = ["--model", str(GRANITE), "--dtype", "float32"]
RELEASED = Path(__file__).parent / "released"
# Deliberate breaks, each of which has an upgrade step in the changelog.
CHANGED_DEFAULTS = {"moe_jax.SamplingParams": {"max_tokens": "None"}}


@pytest.fixture(params=sorted(path.name for path in RELEASED.glob("*.*.*/")))
def release(request, tmp_path):
    return shutil.copytree(RELEASED / request.param, tmp_path / "release")


def releases_with(name):
    """Runs a test only on the releases that stored that file."""
    return pytest.mark.parametrize("release", sorted(p.parent.name for p in RELEASED.glob(f"*/{name}")), indirect=True)


@pytest.fixture(scope="module")
def present():
    return interface.describe()


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def leaves(value, path=""):
    """Each plain value inside a JSON value, by its path."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in leaves(item, f"{path}/{name}").items()}
    return {path: value}


def fields(value):
    """The names and types in a JSON value."""
    return {(path, type(leaf)) for path, leaf in leaves(value).items()}


def breaks(old, new):
    """How a call that fitted the parameters `old` could fail or change under `new`."""
    faults = [
        f"{name} was {was}, and is {new.get(name)}" for name, was in old.items() if not still_takes(was, new.get(name))
    ]
    faults += [
        f"{name} is new and required"
        for name, now in new.items()
        if name not in old and len(now) == 1 and "VAR_" not in now[0]
    ]
    before, after = ([name for name, (kind, *_) in each.items() if "POSITIONAL" in kind] for each in (old, new))
    return faults + ["the positional parameters moved"] * (after[: len(before)] != before)


def still_takes(was, now):
    return now is not None and now[0] in (was[0], "POSITIONAL_OR_KEYWORD") and was[1:] in ([], now[1:])


def test_every_name_parameter_and_flag_is_still_there(release, present):
    released = json.loads((release / "interface.json").read_text())
    for name, defaults in CHANGED_DEFAULTS.items():
        released[name] |= {key: [released[name][key][0], default] for key, default in defaults.items()}
    # The records took the -m of their usage lines' "python -m" for a flag.
    released = {name: old for name, old in released.items() if not name.endswith(" -m")}
    assert sorted(released.keys() - present.keys()) == []
    assert {name: faults for name, old in released.items() if (faults := breaks(old, present[name]))} == {}


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **rest: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, broken):
    assert bool(breaks(interface.parameters(lambda a, b=1, *, c=2: 0), interface.parameters(changed))) == broken


def stored_arrays(step):
    with ocp.PyTreeCheckpointer() as reader:
        shapes = json.loads((step / "meta/metadata").read_text())["shapes"]
        as_numpy = dict.fromkeys(shapes, ocp.RestoreArgs(restore_type=np.ndarray))
        return reader.restore(step / "arrays", args=ocp.args.PyTreeRestore(restore_args=as_numpy))


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
def test_a_training_run_resumes_with_its_weights_and_its_optimisers_state(release, monkeypatch, caplog):
    def count_only(trainer, **batch):
        trainer.optimizer.step[...] += 1
        return {}

    monkeypatch.setattr(moe_jax.train.Trainer, "step", count_only)
    before, run = json_lines(release / "run/loss.jsonl"), release / "run"
    settings = "--num-layers 1 --steps 6 --save-every 2 --seq-len 16 --batch-size 2 --lora-rank 2 --learning-rate 0.01"
    finetune.main([*MODEL, *settings.split(), f"--data={release}/data.jsonl", f"--output={run}", "--resume"])
    np.testing.assert_equal(stored_arrays(run / "6"), stored_arrays(run / "4") | {"optimizer.step": 6})
    assert json_lines(run / "loss.jsonl")[:-3] == [row for row in before if row["step"] <= 4]
    assert caplog.text.count("stored with packing 1") == 1


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_a_run_whose_data_gives_the_same_rows_resumes_with_the_same_losses(release):
    wanted = json_lines(release / "run/loss.jsonl")
    settings = "--num-layers 1 --steps 6 --save-every 2 --seq-len 16 --batch-size 2 --lora-rank 2 --learning-rate 0.01"
    finetune.main([*MODEL, *settings.split(), f"--data={release}/data.jsonl", f"--output={release}/run", "--resume"])
    for row, old in zip(json_lines(release / "run/loss.jsonl"), wanted, strict=True):
        for name in old.keys() - {"tokens_per_second"}:
            assert row[name] == pytest.approx(old[name], rel=1e-4), name


@pytest.mark.slow
def test_a_run_on_chats_resumes_on_any_later_day(release, tmp_path, monkeypatch):
    """The release wrote `chat_run` with these flags, but for 0.1.0's --seq-len 24, in which no answer starts.

    Step 4 was then removed.
    """
    monkeypatch.setattr("datetime.date", Tomorrow)
    wanted = json_lines(release / "chat_run/loss.jsonl")
    model = chat_model(tmp_path / "model", TEMPLATES["dated"] + TEMPLATES["thinks last"], weights=True)
    settings = "--dtype float32 --num-layers 1 --steps 4 --save-every 2 --seq-len 64 --batch-size 2 --lora-rank 1"
    settings += " --lora-targets attention --learning-rate 0.05 --accumulate 2 --balance-loss 1 --z-loss 0.1 --resume"
    finetune.main(
        [f"--model={model}", f"--data={release}/chats.jsonl", f"--output={release}/chat_run", *settings.split()]
    )
    assert (release / "chat_run/4").is_dir()
    for row, old in zip(json_lines(release / "chat_run/loss.jsonl"), wanted, strict=True):
        assert (row["step"], old.keys() - row.keys()) == (old["step"], set())


@releases_with("adapter")
def test_an_exported_adapter_has_its_runs_weights_and_predicts_the_same(release):
    wanted = json.loads((release / "adapter.json").read_text())
    exported, trained = (
        moe_jax.load(GRANITE, dtype="float32", num_layers=1, adapter=release / name) for name in ("adapter", "run")
    )
    np.testing.assert_equal(arrays(exported), arrays(trained))
    assert_close(exported.log_probs(wanted["token_ids"]), wanted["log_probs"])


def test_a_job_resumes_with_the_same_results(release):
    results = release / "results.jsonl"
    wanted = json_lines(results)
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:2]))
    generate.main([*MODEL, "--seed=1", f"--input={release}/job.jsonl", f"--output={results}", "--resume"])
    for row, old in zip(json_lines(results), wanted, strict=True):
        assert (row["id"], row["text"], row["token_ids"]) == (old["id"], old["text"], old["token_ids"])
        assert fields(old) - fields(row) == set()


@pytest.mark.parametrize(("is_resumed", "limit"), [(True, 128), (False, 511)])
def test_only_a_job_that_a_release_began_keeps_its_default_max_tokens(release, is_resumed, limit, monkeypatch):
    def stop(setup, reader, prompts):
        raise StopIteration([prompt.max_length - len(prompt.ids) for prompt in prompts])

    (release / "job.jsonl").write_text(
        '{"id": "a", "prompt": "Name a river.", "max_tokens": 3}\n' * is_resumed + '{"id": 4, "token_ids": [5]}\n'
    )
    results = release / "results.jsonl"
    results.write_text(results.read_text().splitlines(keepends=True)[0] * is_resumed)
    monkeypatch.setattr("moe_jax.LLM.from_setup", stop)
    with pytest.raises(StopIteration) as stopped:
        generate.main([*MODEL, "--seed=1", f"--input={release}/job.jsonl", f"--output={results}", "--resume"])
    assert stopped.value.value == [limit]


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_a_finished_row_that_recorded_the_old_default_max_tokens_is_kept(release, monkeypatch):
    row = json_lines(results := release / "results.jsonl")[0]
    results.write_text(written := json.dumps(row | {"settings": row["settings"] | {"max_tokens": 128}}) + "\n")
    (release / "job.jsonl").write_text('{"id": "a", "prompt": "Name a river."}')
    monkeypatch.setattr("moe_jax.LLM.from_setup", None)
    generate.main([*MODEL, "--seed=1", f"--input={release}/job.jsonl", f"--output={results}", "--resume"])
    assert results.read_text() == written


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_a_jobs_stored_settings_still_refuse_other_ones(release):
    files = [f"--input={release}/job.jsonl", f"--output={release}/results.jsonl"]
    with pytest.raises(moe_jax.MoEJaxError, match="seed was"):
        generate.main([*MODEL, "--seed=2", *files, "--resume"])


def test_statistics_read_whole(release):
    statistics = balance.read_statistics(release / "statistics")
    ranks = [load_file(path) for path in release.glob("statistics/*.safetensors")]
    assert (statistics.num_ranks, statistics.counts[..., 0].size) == (2, len(ranks[0]))
    for (i, j), _ in np.ndenumerate(statistics.counts[..., 0]):
        name = f"{statistics.iterations[i]}_{statistics.layer_ids[j]}"
        np.testing.assert_array_equal(statistics.counts[i, j], sum(rank[name] for rank in ranks))


def test_a_balancer_file_places_the_experts(release):
    llm = moe_jax.LLM(GRANITE, layout="dep2", dtype="float32", load_balancer=str(release / "balancer.yaml"))
    rows = list(read_yaml(release / "balancer.yaml")["initial_global_assignments"].values())
    assert balance.placement_of(llm.model).slot_to_expert.tolist() == rows
    assert balance.read_placement(release / "balancer.yaml", 2).slot_to_expert.tolist() == rows
    assert llm.config.load_balancer.layer_updates_per_iter == 1


def test_a_program_that_read_benchmark_results_reads_todays(release):
    sizes = "--hidden-size 32 --intermediate-size 32 --num-experts 4 --top-k 2 --tokens 2 --repeats 1"
    bench.main([*sizes.split(), "--kernels", "xla", "mosaic", f"--output={release}/new.json"])
    old, new = (json.loads((release / name).read_text()) for name in ("bench.json", "new.json"))
    assert (new["format_version"], fields(old) - fields(new)) == (old["format_version"], set())
    assert moe_jax.MoEConfig(**old["config"]) == moe_jax.MoEConfig(32, 32, 4, 2)


@pytest.mark.slow
@releases_with("server.json")
def test_each_route_gives_the_same_reply(release):
    """A reply may gain fields. Its id, its time and an error's wording are free."""
    with server.serving() as address:
        for old in json.loads((release / "server.json").read_text()):
            new = server.ask(address, old["route"], old["body"])
            assert fields(old) - fields(new) == set()
            fixed = {
                path: leaf for path, leaf in leaves(old).items() if not path.endswith(("/id", "/created", "/message"))
            }
            assert {path: leaves(new)[path] for path in fixed} == pytest.approx(fixed, abs=1e-4)
