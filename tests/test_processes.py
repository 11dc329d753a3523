"""Real processes on loopback: several hosts, and a prefill process that feeds a decode process."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest

from moe_jax import LLM, MoEJaxError, generate, train
from tests.helpers import FIXTURES, GRANITE, expected, extra, greedy, tokens_of

pytestmark = pytest.mark.slow


@pytest.fixture
def spawn():
    started = []

    def spawn(module, *args, **variables):
        """A module with a dot in its name is not one of the commands."""
        command = [sys.executable, "-m", module if "." in module else f"moe_jax.{module}", *map(str, args)]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, **pipes, text=True, env=environment, cwd=FIXTURES.parents[1]))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.communicate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def two_hosts(spawn, *args, module="generate", second=()):
    flags = ["--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", 2, "--process-id"]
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


def test_two_hosts_balance_reuse_and_spill_until_one_is_terminated_and_then_resume(spawn, tmp_path):
    flags = job(tmp_path, "gpt_oss", 80, max_tokens=40, host_cache_size=2**13, disk_cache_size=2**24)
    flags += ["--layout", "dep4", "--exchange", "all_to_all", "--num-slots", 12, "--layer-updates-per-iter", 1]
    first, second = two_hosts(spawn, *flags)
    while not (tmp_path / "out.jsonl").exists() or (tmp_path / "out.jsonl").read_text().count("\n") < 30:
        assert first.poll() is None, first.stderr.read()
        time.sleep(0.05)
    second.terminate()
    assert second.wait(timeout=90) == -signal.SIGTERM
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


def test_two_hosts_time_their_kernels_together_and_keep_the_same_choices(spawn, tmp_path):
    flags = [*job(tmp_path, "mixtral", 2), "--layout", "dep2", "--coordinator", f"127.0.0.1:{free_port()}"]
    hosts = [
        spawn(
            *("generate", *flags, "--num-processes", 2, "--process-id", i),
            MOE_JAX_CACHE=tmp_path / str(i),
            MOE_JAX_TUNE_SECONDS=limit,
        )
        for i, limit in enumerate((1000, 0.001))  # The lesser holds, and is over after one workload.
    ]
    for process in hosts:
        message = process.communicate(timeout=300)[1]
        assert process.returncode == 0, message
    assert results(tmp_path) == wanted("mixtral", range(2))
    first, second = ({path.name: path.read_text() for path in (tmp_path / i / "tuned").iterdir()} for i in "01")
    assert first == second
    assert sum(bool(json.loads(text)["choice"]["seconds"]) for text in first.values()) == 1 < len(first)


def test_two_tasks_of_a_slurm_step_print_json_and_nothing_else(spawn):
    prompts = [word for ids in expected("mixtral")["input_ids"] for word in ("--prompt-ids", ",".join(map(str, ids)))]
    flags = ["--slurm", "--json", "--layout=dep2", "--dtype=float32", "--temperature=0", "--max-tokens=8"]
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_STEP_NUM_TASKS": 2}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": 0, "JAX_COORDINATOR_PORT": free_port()}
    tasks = [
        spawn("generate", "--model", FIXTURES / "mixtral", *prompts, *flags, **step, SLURM_PROCID=i, SLURM_NODEID=i)
        for i in range(2)
    ]
    (printed, notes), (nothing, _) = (task.communicate(timeout=300) for task in tasks)
    assert [task.returncode for task in tasks] == [0, 0], notes
    assert [json.loads(line)["token_ids"] for line in printed.splitlines()] == expected("mixtral")["greedy"].tolist()
    assert nothing == ""
    assert notes.rindex("Compiling") < notes.index("No GPU found")


def test_hosts_keep_compiled_programs_and_checkpoints_only_in_folders_that_they_share(spawn, tmp_path):
    port = free_port()
    hosts = [spawn("tests.host_folders", port, process, tmp_path) for process in range(2)]
    for host in hosts:
        printed, notes = host.communicate(timeout=120)
        assert host.returncode == 0, notes
        kept = json.loads(printed.splitlines()[-1])
        assert kept == {"on CPUs": False, "shared": True, "each its own": False, "only the first has one": False}
    assert not list(tmp_path.rglob(".moe_jax.*"))


def test_hosts_stay_in_step_whether_all_make_the_calls_or_only_the_first(spawn):
    port, counts = free_port(), []
    for host in [spawn("tests.two_engines", port, process) for process in range(2)]:
        printed, notes = host.communicate(timeout=240)
        assert host.returncode == 0, notes
        counts.append(printed.splitlines()[-1])
    assert counts[0] == counts[1] != "0 0"


@pytest.mark.parametrize("split", [True, extra(False)])
def test_two_hosts_serve_one_endpoint_and_finish_their_requests_on_sigterm(spawn, split):
    flags = ["--model", GRANITE, "--dtype", "float32", "--max-batch-size", 1, "--max-num-tokens", 32]
    address = f"127.0.0.1:{(port := free_port())}"
    if split:
        spawn("prefill", *flags, "--port", port)
    own = ["--layout", "dep2", "--port", 0, "--served-model-name", "m", *["--prefill-address", address] * split]
    hosts = two_hosts(spawn, *flags, *own, module="serve")
    assert (url := hosts[0].stdout.readline().strip()), hosts[0].stderr.read()
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        fields = {"model": "m", "temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        reply = client.completions.create(prompt=expected("granite")["input_ids"].tolist(), max_tokens=8, **fields)
        assert [choice.token_ids for choice in reply.choices] == expected("granite")["greedy"].tolist()
        assert f'moe_jax:handoffs_total{{model_name="m"}} {2 * split}' in client.get(url[:-2] + "metrics", cast_to=str)
        stream = client.completions.create(prompt=[5], max_tokens=200, stream=True, **fields)
        for host in hosts:
            host.terminate()
        assert len(list(stream)) == 200
    for host in hosts:
        notes = host.communicate(timeout=60)[1]
        assert host.returncode == 0, notes


def finetuning(folder):
    (folder / "a.txt").write_text("abc " * 100)
    flags = "--num-layers 1 --layout dep2 --seq-len 8 --eval-fraction 0 --no-remat --lora-targets attention"
    flags += " --steps 1000000 --save-every 1000000"
    return ["--model", GRANITE, "--data", folder / "a.txt", "--output", folder / "run", *flags.split()]


@pytest.mark.parametrize("signalled", [[1], extra([0]), extra([0, 1])])
def test_sigterm_to_any_host_makes_all_save_and_end(spawn, tmp_path, signalled):
    hosts, log = two_hosts(spawn, *finetuning(tmp_path), module="finetune"), tmp_path / "run/loss.jsonl"
    while not log.exists() or log.read_text().count("\n") < 3:
        assert hosts[0].poll() is None, hosts[0].stderr.read()
        time.sleep(0.05)
    for process in signalled:
        hosts[process].terminate()
    for host in hosts:
        message = host.communicate(timeout=120)[1]
        assert host.returncode == 143, message
    assert train.Checkpoints(tmp_path / "run", read_only=True).latest_step == len(log.read_text().splitlines())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        extra("--output {}/other", "other on process 1 are not one folder"),
        extra("--export {}/export", "differ in export: process 0 has None"),
        extra("--save-every 7", "differ in save_every"),
        extra("--data {}/absent.txt", "Cannot read"),
    ],
)
def test_hosts_that_could_not_save_together_refuse_to_train(spawn, tmp_path, second, message):
    for host in two_hosts(spawn, *finetuning(tmp_path), module="finetune", second=second.format(tmp_path).split()):
        notes = host.communicate(timeout=120)[1]
        assert (host.returncode, message in notes.splitlines()[-1]) == (2, True), notes
    assert not (tmp_path / "run/loss.jsonl").exists()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        extra(["--record-statistics", "unused"], "differ in having --record-statistics"),
        extra(["--prompt-ids", "99999"], "Prompt 1 holds 99999"),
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
    [
        ("gpt_oss", "v2"),
        ("kimi_k25_int4", "v1"),
        extra("gpt_oss", "v1"),
        extra("kimi_k25_int4", "v2"),
        extra("qwen3_5", "v1"),
    ],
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
        "--max-num-tokens",
        32,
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


@pytest.mark.parametrize("dtype", ["auto", extra("fp8")])
def test_a_prefill_job_of_two_hosts_feeds_a_decode_job_of_two_hosts(spawn, tmp_path, dtype):
    answers = wanted("granite", range(4))
    if dtype == "fp8":
        alone = LLM(GRANITE, dtype="float32", kv_cache={"dtype": dtype})
        answers = dict(enumerate(2 * tokens_of(alone.generate(expected("granite")["input_ids"], greedy()))))
    address = f"127.0.0.1:{(port := free_port())}"
    flags = ["--model", GRANITE, "--layout", "dep2", "--dtype", "float32", "--max-num-tokens", 32, "--port", port]
    servers = two_hosts(spawn, *flags, "--kv-cache-dtype", dtype, module="prefill")
    decode = [*job(tmp_path, "granite", 4, dtype=dtype), "--layout", "tep4", "--prefill-address", address]
    for process in two_hosts(spawn, *decode):
        message = process.communicate(timeout=300)[1]
        assert process.returncode == 0, message
        assert "failed" not in message
        assert "4 prompt(s) came from prefill instances" in message
    assert results(tmp_path) == answers
    for server in servers:
        server.terminate()
    (printed, notes), (nothing, _) = (server.communicate(timeout=90) for server in servers)
    assert (printed, nothing) == (f"{address}\n", "")
    assert notes.rindex("Compiling") < notes.index("No GPU found")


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
