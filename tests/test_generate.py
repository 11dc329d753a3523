"""`moe-jax`, and its commands `generate` and `chat`."""

import io
import json
import os
import re
import subprocess
import sys
import types

import pytest
from transformers import AutoTokenizer

from moe_jax import MoEJaxError, SamplingParams
from moe_jax.commands import chat, generate
from moe_jax.engine.frontend import llm
from tests.chats import TEMPLATES, chat_model
from tests.helpers import GRANITE, compilations, expected, extra, run

MODEL = ["--model", str(GRANITE)]


def command(*args, stdin=""):
    line = [sys.executable, "-m", "moe_jax", "generate", *MODEL, *args]
    return subprocess.run(line, input=stdin, capture_output=True, text=True, check=False)


@pytest.fixture
def read(monkeypatch):
    """The prompts and options that the command would run with."""

    def read(*args, stdin=b""):
        def stop(setup, reader, prompts):
            raise StopIteration([prompt.text for prompt in prompts], [prompt.ids for prompt in prompts], setup)

        monkeypatch.setattr(llm.LLM, "from_setup", stop)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(StopIteration) as stopped:
            generate.main([*MODEL, *map(str, args)])
        return stopped.value.args

    return read


@pytest.mark.slow
def test_it_simulates_devices_and_keeps_results_apart_from_notes():
    wanted = expected("granite")
    prompts = [word for ids in wanted["input_ids"] for word in ("--prompt-ids", ",".join(map(str, ids)))]
    flags = "--layout dep4 --exchange all_to_all --dtype float32 --temperature 0 --max-tokens 8 --json"
    result = command(*prompts, *flags.split())
    assert [json.loads(line)["token_ids"] for line in result.stdout.splitlines()] == wanted["greedy"].tolist()
    assert "simulating 4 CPU devices" in result.stderr
    assert re.match(r"48 prompt tokens and 16 new tokens in .* tokens/s", result.stderr.splitlines()[-1])


def test_a_fault_is_one_line_and_status_two():
    result = command("--prompt", "Hi", "--layout", "dtp3")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"error: Layout dtp3 cannot split .*\n", result.stderr)


def test_the_command_lists_the_others_and_names_a_near_miss():
    listed = re.findall(r"^  (\S+)", run(sys.executable, "-m", "moe_jax").stdout, re.MULTILINE)
    assert {"generate", "chat", "serve", "finetune", "fit", "check-gpu"} < set(listed)
    assert "Did you mean 'generate'?" in run(sys.executable, "-m", "moe_jax", "genrate", status=2).stderr


CHAT = [*MODEL, "--num-layers=1", "--max-num-tokens=2", "--max-batch-size=1", "--temperature=0", "--max-tokens=4"]


def test_a_chat_keeps_its_turns_until_cleared_and_outlives_a_turn_that_fails(monkeypatch, capsys):
    asked, replies, stream_chat = [], [], llm.LLM.stream_chat

    def watched(engine, messages, params):
        if messages[-1]["content"] == "Stop":
            raise KeyboardInterrupt
        deltas = stream_chat(engine, messages, params)
        asked.append([message["content"] for message in messages])
        replies.append(engine.chat(messages, params)[0].text)
        return deltas

    lines = iter(["Hi", "", "/help", "a" * 600, "Stop", "More", "/clear", "Hi", "/exit", "Never read"])
    monkeypatch.setattr(llm.LLM, "stream_chat", watched)
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    chat.main([*CHAT, "--system=Be"])
    printed = capsys.readouterr()
    assert asked == [["Be", "Hi"], ["Be", "Hi", replies[0], "More"], ["Be", "Hi"]]
    assert printed.out == "".join(f"{reply}\n\n" for reply in replies)
    assert "too long" in printed.err


def test_one_prompt_is_streamed_as_plain_text(capsys, monkeypatch):
    engines, start = [], llm.LLM.from_setup
    monkeypatch.setattr(llm.LLM, "from_setup", lambda *args: engines.append(start(*args)) or engines[0])
    generate.main([*MODEL, "--prompt", "Hi", "--seed", "3", "--max-tokens", "9"])
    (answer,) = engines[0].chat([{"role": "user", "content": "Hi"}], SamplingParams(seed=3, max_tokens=9))
    assert capsys.readouterr().out == answer.text + "\n"


def test_a_prompt_is_a_chat_turn_unless_raw(read):
    assert len(read("--prompt", "Hi")[1][0]) == 1 + len("[user]Hi[assistant]")
    assert len(read("--prompt", "Hi", "--system", "Be")[1][0]) == 1 + len("[system]Be[user]Hi[assistant]")
    assert len(read("--prompt", "Hi", "--raw")[1][0]) == 1 + len("Hi")


@pytest.mark.parametrize(
    "data",
    [
        "one\n 界 two".encode(),
        "one\r\n 界 two\r\n".encode("utf-8-sig"),
        "\n\none\n \t\n 界 two\n\n".encode(),
        "one\r 界 two\r".encode(),
        "one\r\n 界 two\r\n".encode("utf-16"),
    ],
)
def test_prompt_files_read_alike_however_they_were_saved(read, tmp_path, data):
    (path := tmp_path / "prompts.txt").write_bytes(data)
    assert read("--prompt-file", path)[0] == read(stdin=data)[0] == ["one", " 界 two"]


def test_flags_override_the_config_file(read, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(
        "layout: {dp: 2, ep: 2}\ndtype: float16\nkv_cache:\n  tokens_per_block: 8"
    )
    setup = read("--prompt", "Hi", "--config", path, "--dtype", "float32", "--kv-cache-tokens", 96)[2]
    assert (str(setup.runtime.layout), setup.runtime.dtype) == ("dp2-dep2", "float32")
    assert (setup.config.kv_cache.tokens_per_block, setup.config.kv_cache.max_tokens) == (8, 96)


@pytest.mark.parametrize(
    ("args", "data", "message"),
    [
        (["--prompt", " "], b"", "Prompt 0 is empty"),
        (["--prompt", "a" * 600], b"", "Prompt 0 is too long.*context length"),
        (["--prompt", "a", "--temperature", "-1"], b"", "Invalid temperature -1.0"),
        (["--prompt", "a", "--max-tokens", "many"], b"", "--max-tokens: invalid int value: 'many'"),
        (["--prompt", "a", "--layout", "dp512"], b"", "at most 256 can be simulated"),
        (["--model", "granite-1b", "--prompt", "a"], b"", "A preset has no weights.*ibm-granite/"),
        (["--prompt-ids", "1,x"], b"", "--prompt-ids must be whole numbers"),
        (["--prompt-file", "absent.txt"], b"", "Cannot read absent.txt"),
        (["--prompt-file", "FILE"], b"\n \n", "There is no prompt in"),
        (["--prompt-file", "FILE"], b"fine\ncaf\xe9", r"not UTF-8 text \(line 2\)"),
        (["--config", "FILE"], b"layuot: dep2", "Unknown option 'layuot'. Did you mean 'layout'"),
        (["--config", "FILE"], b"layout: dep2\nlayout: dep4", "line 2.*'layout' is given twice"),
        (["--config", "FILE"], b"layout: [", "not valid YAML"),
        (["--config", "FILE"], b"- dep2", "must hold lines of the form"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(read, tmp_path, args, data, message):
    (path := tmp_path / "input").write_bytes(data)
    with pytest.raises(MoEJaxError, match=message):
        read(*(path if word == "FILE" else word for word in args))


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("--prompt-ids 5", ""),
        (f"--prompt-ids {','.join('5' * 20)} -n 2 --kv-cache-tokens 256", ""),
        pytest.param("--prompt-ids 5,6,7", "disaggregation.prefill: [{layout: tep2}]", marks=pytest.mark.slow),
        extra("--prompt-ids 5,6,7 --layout dep2", "disaggregation.prefill: [{layout: single}]"),
        extra("--prompt-ids 5,6,7 --layout dep2 --num-slots 10 --layer-updates-per-iter 1", ""),
        extra(
            "--prompt-ids 5,6,7,8,9 -n 3 --max-tokens 4", "kv_cache: {manager: v2, max_tokens: 12, tokens_per_block: 2}"
        ),
        extra("--prompt-ids 5,6,7", "kv_cache: {free_gpu_memory_fraction: 0.01, max_tokens: 64}"),
    ],
)
def test_nothing_is_compiled_once_a_request_has_started(flags, config, monkeypatch, capsys, tmp_path):
    def watched(*args):
        with compilations() as compiled:
            answer(*args)
        assert not compiled

    answer = generate._generate
    monkeypatch.setattr(generate, "_generate", watched)
    (tmp_path / "a.yaml").write_text(config)
    generate.main([*MODEL, *f"--num-layers 1 --max-tokens 2 --ignore-eos --config {tmp_path}/a.yaml {flags}".split()])
    assert capsys.readouterr().out


@pytest.mark.slow
def test_what_native_code_prints_goes_to_stderr_and_dev_stdout_still_takes_results():
    program = """
import ctypes
from moe_jax.commands.common import cli
from moe_jax.files import as_path, write_atomically

def main():
    parser = cli.Parser()
    parser.add_argument("output", type=as_path)
    ctypes.CDLL(None).puts(b"NCCL version")
    write_atomically(parser.parse_args().output, b"written ")
    print("printed")

cli.run(main)
"""
    result = run(sys.executable, "-c", program, "/dev/stdout")
    assert result.stdout == "written printed\n"
    assert "NCCL version" in result.stderr


def test_special_tokens_can_be_kept_and_stop_a_sample(tmp_path):
    engine = llm.LLM(
        chat_model(tmp_path, TEMPLATES["plain"], weights=True), num_layers=1, max_batch_size=1, max_num_tokens=1
    )
    values, specials = (
        {"temperature": 100, "seed": 0, "max_tokens": 200, "ignore_eos": True},
        engine.tokenizer.special_tokens,
    )
    (kept,) = engine.generate([5], SamplingParams(skip_special_tokens=False, **values))
    first = next(token for token in kept.token_ids if token in specials)
    (stopped,) = engine.generate([5], SamplingParams(stop=specials[first], **values))
    assert kept.text == AutoTokenizer.from_pretrained(tmp_path).decode(kept.token_ids)
    assert stopped.token_ids == kept.token_ids[: kept.token_ids.index(first) + 1]


def test_a_prompt_far_over_the_limit_is_not_tokenised_whole(read):
    for flags in ([], ["--raw"]):
        with pytest.raises(MoEJaxError, match="it has [0-9]{5} tokens or more"):
            read("--prompt", "a " * 10**6, *flags)


@pytest.mark.slow
def test_a_full_disk_is_one_line_and_a_torn_compiled_program_is_replaced(tmp_path):
    line = [sys.executable, "-m", "moe_jax.generate", *MODEL, "--prompt-ids=5", "--max-tokens=1", "--num-layers=1"]
    environment = os.environ | {"MOE_JAX_CACHE": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    with open("/dev/full", "w") as full:
        result = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, env=environment, check=False)
    assert (result.returncode, result.stderr.splitlines()[-1][-25:]) == (2, " No space left on device.")
    entries = list(tmp_path.glob("compiled/*-cache"))
    for entry in entries:
        os.truncate(entry, 9)
    assert "Warning" not in run(*line, env=environment).stderr
    assert min(entry.stat().st_size for entry in entries) > 9


def test_flags_give_the_sampling_options_a_grammar_and_drafts(tmp_path, capsys, caplog):
    (tmp_path / "schema.json").write_text('{"const": "ababababab"}', encoding="utf-8-sig")
    flags = "--prompt Hi --json --num-layers 1 --min-p 0.1 --min-tokens 2 --repetition-penalty 1.1 --prompt-logprobs 0"
    flags += ' --presence-penalty 1 --frequency-penalty 1 --logit-bias {"5":1} --max-batch-size 1 --max-num-tokens 2'
    flags += f" --speculative-method ngram --num-speculative-tokens 1 --json-schema {tmp_path}/schema.json"
    with caplog.at_level("INFO", "moe_jax"):
        generate.main([*MODEL, *flags.split()])
    result = json.loads(capsys.readouterr().out)
    assert (result["text"], len(result["prompt_logprobs"])) == ('"ababababab"', 20)
    assert re.search(r"[1-9] of \d drafts were right", caplog.text)
