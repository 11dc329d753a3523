"""Real processes on loopback: several hosts, and a prefill process that feeds a decode process."""

import json
import socket
import subprocess
import sys
import time

import pytest

from moe_jax import LLM, MoEJaxError, generate
from tests.helpers import FIXTURES, GRANITE, expected, extra, greedy, tokens_of

pytestmark = pytest.mark.slow


@pytest.fixture
def spawn():
    started = []

    def spawn(module, *args):
        command = [sys.executable, "-m", f"moe_jax.{module}", *map(str, args)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.communicate()


def two_hosts(spawn, *args, module="generate", second=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2, "--process-id"]
    return [spawn(module, *args, *flags, 0), spawn(module, *args, *second, *flags, 1)]


def job(folder, name, count, **cache):
    rows = [
        {"id": i, "token_ids": expected(name)["input_ids"][i % 2].tolist(), "cache_salt": str(i // 2 % 6)}
        for i in range(count)
    ]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {
        "dtype": "float32",
        "max_batch_size": 1,
        "max_num_tokens": 32,
        "kv_cache": {"tokens_per_block": 4} | cache,
    }
    (folder / "options.yaml").write_text(json.dumps(options))
    files = ["--input", folder / "in.jsonl", "--output", folder / "out.jsonl", "--config", folder / "options.yaml"]
    return ["--model", FIXTURES / name, *files, "--temperature", 0, "--max-tokens", 8, "--ignore-eos"]


def results(folder):
    return {row["id"]: row["token_ids"] for row in map(json.loads, (folder / "out.jsonl").read_text().splitlines())}


def wanted(name, ids):
    return {i: expected(name)["greedy"][i % 2].tolist() for i in ids}


def test_two_hosts_balance_reuse_and_spill_until_one_is_killed_and_then_resume(spawn, tmp_path):
    flags = job(tmp_path, "gpt_oss", 80, max_tokens=40, host_cache_size=2**13, disk_cache_size=2**24)
    flags += ["--layout", "dep4", "--num-slots", 12, "--layer-updates-per-iter", 1]
    first, second = two_hosts(spawn, *flags)
    while not (tmp_path / "out.jsonl").exists() or (tmp_path / "out.jsonl").read_text().count("\n") < 30:
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.05)
    second.kill()
    message = first.communicate(timeout=90)[1]
    assert first.returncode
    assert "A peer was lost" in message or "task died" in message, message
    assert results(tmp_path) == wanted("gpt_oss", results(tmp_path))
    assert len(results(tmp_path)) < 80

    for process in two_hosts(spawn, *flags, "--resume"):
        message = process.communicate(timeout=300)[1]
        assert process.returncode == 0, message
    assert results(tmp_path) == wanted("gpt_oss", range(80))
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 80


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (["--max-batch-size", 3], "differ in max_batch_size: process 0 has 64, and process 1 has 3"),
        (["--model", FIXTURES / "qwen3"], "differ in attention.head_dim: process 0 has 4, and process 1 has 8"),
    ],
)
def test_hosts_that_differ_refuse_to_run(spawn, second, message):
    for process in two_hosts(
        spawn, "--model", FIXTURES / "mixtral", "--layout", "dep2", "--prompt-ids", "3,4", second=second
    ):
        assert message in process.communicate(timeout=120)[1]
        assert process.returncode == 2


@pytest.mark.parametrize(
    ("name", "manager"),
    [("gpt_oss", "v2"), ("kimi_k25_int4", "v1"), extra("gpt_oss", "v1"), extra("kimi_k25_int4", "v2")],
)
def test_a_prefill_process_feeds_a_decode_process_until_it_is_killed(spawn, name, manager):
    server = spawn(
        "prefill",
        "--model",
        FIXTURES / name,
        "--layout",
        "tep2",
        "--dtype",
        "float32",
        "--port",
        0,
        "--kv-cache-manager",
        manager,
    )
    split = {"addresses": [server.stdout.readline().strip()]}
    with pytest.raises(MoEJaxError, match="its dtype is float32, and the decode instance's is bfloat16"):
        LLM(FIXTURES / name, disaggregation=split)
    cache = {"manager": manager, "tokens_per_block": 4, "enable_block_reuse": False}
    llm = LLM(FIXTURES / name, layout="dep4", dtype="float32", max_batch_size=1, kv_cache=cache, disaggregation=split)
    prompts, params = expected(name)["input_ids"], greedy(routed_experts=True)
    assert tokens_of(remote := llm.generate(prompts, params)) == expected(name)["greedy"].tolist()
    assert (llm.stats().handoffs, llm.stats().failed_handoffs) == (2, 0)
    server.kill()
    server.wait()
    assert (local := llm.generate(prompts, params)) == remote
    assert (local[1].outputs[0].routed_experts == remote[1].outputs[0].routed_experts).all()
    assert (llm.stats().handoffs, llm.stats().failed_handoffs) == (2, 2)


def test_a_prefill_job_of_two_hosts_feeds_a_decode_job_of_two_hosts(spawn, tmp_path):
    server, _ = two_hosts(
        spawn, "--model", GRANITE, "--layout", "dep2", "--dtype", "float32", "--port", 0, module="prefill"
    )
    address = next(line for line in server.stdout if line.startswith("127.0.0.1")).strip()
    for process in two_hosts(spawn, *job(tmp_path, "granite", 4), "--layout", "tep4", "--prefill-address", address):
        message = process.communicate(timeout=300)[1]
        assert process.returncode == 0, message
        assert "failed" not in message
        assert "token prefill step" not in message
    assert results(tmp_path) == wanted("granite", range(4))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-processes", "2"], "need all of --coordinator"),
        (["--coordinator", "node1:1", "--num-processes", "2", "--process-id", "0"], "Give --bind"),
        (["--coordinator", "127.0.0.1:1", "--num-processes", "2", "--process-id", "2"], "from 0 to 1, not 2"),
    ],
)
def test_bad_host_flags_are_refused_before_anything_listens(flags, message):
    with pytest.raises(MoEJaxError, match=message):
        generate.main(["--model", str(GRANITE), "--prompt", "Hi", *flags])
