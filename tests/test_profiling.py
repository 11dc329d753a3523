"""What a profile shows: the layer's phases and the engine's stages."""

import gzip
import json
import os
import re

import pytest

import moe_jax
from moe_jax import MoEJaxError, finetune, generate
from moe_jax.bench import __main__ as bench
from moe_jax.commands.common import cli, flags
from moe_jax.engine.runner.step import Bucket, lower_step
from tests.helpers import FIXTURES, GRANITE


def event_names(folder):
    (trace,) = folder.rglob("*.trace.json.gz")
    return {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}


@pytest.mark.parametrize("exchange", ["all_to_all", "allgather"])
def test_each_phase_has_a_scope(exchange):
    llm = moe_jax.LLM(FIXTURES / "kimi_k2", layout="dep2", exchange=exchange, num_slots=14, num_layers=2)
    text = lower_step(llm.model, llm.config, Bucket(1, 1, True)).as_text(debug_info=True)
    scopes = {scope for name in re.findall(r'loc\("([^"]*)"', text) for scope in name.split("/")[:-1]}
    phases = "route pick_replicas dispatch experts sort gate_up down combine return shared_experts count"
    assert not {"embed", "attention", "mlp", "moe", "head", *phases.split()} - scopes


def test_generate_writes_a_trace_with_the_engines_stages(tmp_path):
    generate.main(f"--model {GRANITE} --num-layers 1 --prompt-ids 5 --max-tokens 2 --profile {tmp_path}".split())
    assert not {"schedule", "move_pages", "plan", "launch", "sample", "wait", "accept_tokens"} - event_names(tmp_path)


@pytest.mark.slow
def test_finetune_and_bench_write_traces_too(tmp_path):
    (tmp_path / "text.txt").write_text("Some words to learn. " * 20)
    training = f"--data {tmp_path}/text.txt --output {tmp_path}/run --steps 1 --seq-len 16"
    finetune.main(f"--model {GRANITE} --num-layers 1 {training} --profile {tmp_path}/finetune".split())
    bench.main(f"--model {GRANITE} --tokens 1 --repeats 1 --profile {tmp_path}/bench".split())
    for command in ("finetune", "bench"):
        assert any("ffi_call" in str(name) for name in event_names(tmp_path / command))


@pytest.mark.parametrize(("given", "wanted"), [("--a=1", "--a=1 {}=true"), ("{}=false", "{}=false"), ("file", "file")])
def test_a_profile_is_of_a_run_with_cuda_graphs_unless_the_user_says_otherwise(given, wanted, tmp_path, monkeypatch):
    flag = "--xla_enable_command_buffers_during_profiling"
    monkeypatch.setenv("XLA_FLAGS", given.format(flag))
    flags.add_profile_flag(parser := cli.Parser())
    parser.parse_args(["--profile", str(tmp_path)])
    assert os.environ["XLA_FLAGS"] == wanted.format(flag)


def test_a_folder_that_cannot_be_made_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MoEJaxError, match="Cannot make the folder"):
        generate.main(["--model", "no such model", "--prompt", "Hi", "--profile", str(tmp_path / "file")])
