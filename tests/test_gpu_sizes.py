"""Defaults and refusals that depend on a GPU's memory. The GPU is made up, and nothing runs on it."""

import json
import types

import pytest
from ruamel.yaml import YAML

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint import memory
from moe_jax.commands import fit, generate, prefill
from tests.helpers import GRANITE, copy_checkpoint, extra

H100 = int(0.92 * 84_942_979_072)
# Qwen3-30B-A3B by its model card, in bfloat16: 30.5 billion weights, and 48 layers with 4 heads of 128 in the cache.
QWEN = ["--model", "qwen3-30b-a3b"]
WEIGHTS, TOKEN = 2 * 30.5e9, 48 * 2 * 4 * 128 * 2


@pytest.fixture
def gpu(monkeypatch):
    read = memory.gpu_memory
    monkeypatch.setattr("moe_jax.sharding.partition.machine_of", lambda device: device.id // 8)
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)

    def gpu(limit, in_use=0, platform="gpu"):
        """The second of two is the fuller."""
        cards = [
            types.SimpleNamespace(platform=platform, memory_stats={"bytes_limit": limit, "bytes_in_use": used}.copy)
            for used in (0, in_use)
        ]
        monkeypatch.setattr(memory, "gpu_memory", lambda devices: read(cards))

    return gpu


@pytest.fixture
def printed(capsys):
    def printed(*flags):
        """Each option's value and source."""
        generate.main([*map(str, flags), "--print-config"])
        lines = capsys.readouterr().out.splitlines()
        values = YAML(typ="safe").load("\n".join(lines))
        sources = {line.partition(":")[0]: line.rpartition("  # ")[2].partition(",")[0] for line in lines}
        return {name: (value, sources[name]) for name, value in values.items()}

    return printed


@pytest.mark.parametrize(("in_use", "steps", "share"), [(0, [8192], 0.8), (15 * 10**9, [1024, 2048, 4096], 0.5)])
def test_the_cache_takes_most_of_what_the_weights_leave_and_the_step_what_fits(gpu, printed, in_use, steps, share):
    gpu(H100, in_use)
    config = printed(*QWEN)
    tokens, source = config["kv_cache.max_tokens"]
    assert config["max_num_tokens"][0] in steps
    assert config["max_num_tokens"][1] == source == "GPU"
    assert share < tokens * TOKEN / (H100 - in_use - WEIGHTS) < 0.88


def test_an_fp8_cache_gets_twice_the_tokens(gpu, printed):
    gpu(H100)
    plain, fp8 = (printed(*QWEN, f"--kv-cache-dtype={name}")["kv_cache.max_tokens"][0] for name in ("auto", "fp8"))
    assert fp8 == pytest.approx(2 * plain, abs=1024)


def test_kimi_on_16_gpus_gets_the_step_of_its_recipe_and_no_less_cache(gpu, printed):
    gpu(H100)
    chosen, recipe = (printed("--model=kimi-k2.5", flag) for flag in ("--layout=dep16", "--config=kimi-k2.5-dep16"))
    assert chosen["max_num_tokens"][0] == recipe["max_num_tokens"][0]
    assert chosen["kv_cache.max_tokens"][0] >= recipe["kv_cache.max_tokens"][0]


@pytest.mark.parametrize(
    ("flags", "gigabytes", "length", "fits"),
    [
        ("--model=kimi-k2.5 --config=kimi-k2.5-dep16", 85, 131_072, False),
        ("--model=kimi-k2.5 --layout=dep16", 85, 131_072, True),
        ("--model=qwen3-30b-a3b --quantize=int4 --layout=single", 24, 8192, True),
        ("--model=qwen3-30b-a3b --layout=single --max-seq-len=4096", 85, 8192, False),
    ],
)
def test_fits_verdict_and_sizes_are_those_of_the_commands(gpu, printed, capsys, flags, gigabytes, length, fits):
    status = fit.main([*flags.split(), f"--gpu-memory={gigabytes}", f"--request-tokens={length}", "--json"])
    report = json.loads(capsys.readouterr().out)
    gpu(int(0.92 * gigabytes * 1e9))
    config = printed(*flags.split())
    assert (report["fits"], status == 0) == (fits, fits)
    assert report["cache_tokens"] == config["kv_cache.max_tokens"][0]
    assert report["steps"]["prefill"]["tokens"] == config["max_num_tokens"][0]


def test_a_cpu_keeps_the_librarys_sizes(gpu, printed):
    gpu(H100, platform="cpu")
    config = printed(*QWEN)
    assert (config["max_num_tokens"], "kv_cache.max_tokens" in config) == ((512, "library"), False)


def test_sizes_that_were_given_stay(gpu, printed, tmp_path):
    gpu(H100)
    config = printed(*QWEN, "--config", "dep8", "--max-num-tokens", 512)
    assert (config["max_num_tokens"], config["kv_cache.max_tokens"]) == ((512, "flag"), (65536, "--config"))
    (tmp_path / "share.yaml").write_text("kv_cache.free_gpu_memory_fraction: 0.995")
    config = printed(*QWEN, "--config", tmp_path / "share.yaml")
    assert (config["max_num_tokens"][0], "kv_cache.max_tokens" in config) == (512, False)


def test_a_larger_step_does_not_shorten_the_sequences_that_a_given_cache_holds(gpu, printed):
    gpu(H100)
    assert printed("--model", "gpt-oss-120b", "--kv-cache-tokens", 8192)["max_num_tokens"][0] == 512


def test_each_prefill_instance_is_sized_for_its_own_layout(gpu, printed, tmp_path):
    gpu(H100)
    (tmp_path / "split.yaml").write_text(
        "layout: dep4\ndisaggregation.prefill: [{layout: single}, {max_num_tokens: 64}]"
    )
    config, alone = printed(*QWEN, "--config", tmp_path / "split.yaml"), printed(*QWEN)
    single, wide = config["disaggregation.prefill"][0]
    assert (config["max_num_tokens"][0], single["max_num_tokens"], wide["max_num_tokens"]) == (2048, 8192, 64)
    assert single["kv_cache"]["max_tokens"] == alone["kv_cache.max_tokens"][0] < wide["kv_cache"]["max_tokens"] / 3


def test_llm_and_the_commands_have_the_same_sizes_but_a_short_job_takes_less(gpu, monkeypatch, tmp_path):
    def started_with(command, *flags):
        def stop(setup, clock, first_tokens, *rest, **more):
            raise StopIteration(setup.config, first_tokens)

        monkeypatch.setattr("moe_jax.engine.setup.Setup.start", stop)
        with pytest.raises(StopIteration) as stopped:
            command(*flags)
        config, first_tokens = stopped.value.args
        return config.max_num_tokens, config.kv_cache.max_tokens, first_tokens, config.max_seq_len

    gpu(H100)
    model = str(copy_checkpoint(GRANITE, tmp_path, max_position_embeddings=2**17))
    assert started_with(moe_jax.LLM, model) == (8192, 64 * 2**17, 8192, None)
    assert started_with(prefill.main, ["--model", model, "--port", "0"]) == (8192, 64 * 2**17, None, None)
    job = ["--model", model, "--prompt-ids", "5," * 9000, "-n", "6", "--max-tokens", "128"]
    assert started_with(generate.main, job) == (8192, 2**16, None, 2**14)


@pytest.mark.slow
def test_a_job_that_the_librarys_cache_limited_resumes_on_a_gpu(gpu, tmp_path):
    model = copy_checkpoint(GRANITE, tmp_path / "model", max_position_embeddings=2**17)
    row = {"id": 1, "token_ids": [5], "max_tokens": 10**5, "stop_token_ids": list(range(259))}
    (tmp_path / "in").write_text(json.dumps(row))
    flags = f"--model {model} --num-layers 1 --input {tmp_path}/in --output {tmp_path}/out --resume".split()
    generate.main([*flags, "--kv-cache-tokens", "8192"])  # The library's default.
    assert json.loads(written := (tmp_path / "out").read_text())["settings"]["max_tokens"] == 8191
    generate.main(flags)
    gpu(H100)
    generate.main(flags)
    assert (tmp_path / "out").read_text() == written
    with pytest.raises(MoEJaxError, match="max_tokens was 8191, and is now 99"):
        generate.main([*flags, "--max-seq-len", "100"])


@pytest.mark.parametrize(
    ("environment", "card", "message"),
    [
        ({}, 80e9, r"61.1 GB for the weights, 0.1 GB for the cache.* 60.0 GB, 75%.* XLA_CLIENT_MEM_FRACTION=0.79 "),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, 80e9, "50% of it. Set XLA_PYTHON_CLIENT_MEM_FRACTION=0.79 "),
        extra({"XLA_CLIENT_MEM_FRACTION": ".92"}, 40e9, "92% of it. Use more devices"),
    ],
)
def test_llm_names_the_fraction_that_it_needs_before_loading(gpu, monkeypatch, environment, card, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    gpu(int(card * float(next(iter(environment.values()), 0.75))))
    monkeypatch.setattr("moe_jax.checkpoint.load.Loader.read", None)
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.LLM(QWEN[1], random_weights=True, expert_cache=None if card > WEIGHTS else False)


def test_a_model_that_no_fraction_would_fit_gets_the_expert_cache_that_fit_plans(gpu, printed, capsys, monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.92")
    gpu(int(0.92 * 24e9))
    config, flags = printed(*QWEN), [*QWEN, "--gpu-memory=24", "--layout=single", "--json"]
    (size, source), others = config["expert_cache.size"], WEIGHTS - 48 * 128 * 3 * 2048 * 768 * 2
    assert source == "GPU"
    assert 13e9 < size < 0.92 * 24e9 - others - config["kv_cache.max_tokens"][0] * TOKEN
    for given, status in (([], 3), (["--expert-cache"], 0)):
        assert fit.main(flags + given) == status
        report = json.loads(capsys.readouterr().out)
        assert report["expert_cache"]["bytes_per_device"] == size
        assert report["expert_cache"]["most_bytes_read_per_token"] == 48 * 8 * 3 * 2048 * 768 * 2
    assert report["cache_tokens"] == config["kv_cache.max_tokens"][0] >= 8192
    assert printed(*QWEN, "--no-expert-cache")["expert_cache.size"][0] is None
    assert printed(*QWEN, "--expert-cache-size=2GiB")["expert_cache.size"] == (2**31, "flag")


def test_only_a_gpus_own_share_counts_and_so_do_the_users_arrays(gpu, monkeypatch):
    monkeypatch.setattr("moe_jax.checkpoint.load.Loader.read", lambda *arguments: "read")
    options = {"layout": "dep4", "num_layers": 4, "random_weights": True}  # 5.0 GB, and 1.4 that every rank has.
    gpu(3 * 10**9)
    assert moe_jax.load(QWEN[1], **options) == "read"
    gpu(3 * 10**9, in_use=10**9)
    with pytest.raises(MoEJaxError, match="2.6 GB for the weights, 1.0 GB for arrays that are there already"):
        moe_jax.load(QWEN[1], **options)
