"""Granite's throughput through the server, beside `LLM.generate` and llama.cpp's server, with 16 clients.

    python benchmarks/serving.py --torch-python PYTHON

It builds llama.cpp. `PYTHON` has torch, transformers and sentencepiece, to convert the model for it. The three take
turns. Each of the openai clients streams two requests of 32 prompt tokens and 64 new ones.
"""

import argparse
import asyncio
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openai
from huggingface_hub import snapshot_download
from llama_cpp import LlamaCpp

import moe_jax

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CLIENTS, TURNS, PROMPT, NEW = 16, 2, 32, 64


@contextlib.contextmanager
def running(*command: object, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([str(part) for part in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def our_server(*flags: str) -> Iterator[str]:
    with running(
        sys.executable, "-m", "moe_jax.serve", "--model", MODEL, "--port=0", *flags, stdout=subprocess.PIPE
    ) as server:
        yield server.stdout.readline().strip()


@contextlib.contextmanager
def llama_server(folder: Path, python: str) -> Iterator[str]:
    peer = LlamaCpp(folder, os.cpu_count(), "llama-server")
    file = peer.convert(Path(snapshot_download(MODEL, local_files_only=True)), python)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -c 8192 -np {CLIENTS} -t {peer.threads} --cache-ram 0".split()
    with running(
        peer.programs / "llama-server", "-m", file, *flags, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ):
        with openai.OpenAI(base_url=(url := f"http://127.0.0.1:{port}/v1"), api_key="none", max_retries=20) as client:
            client.models.list()  # It retries until the model is loaded.
        yield url


async def through(url: str, prompts: np.ndarray) -> None:
    async def client(own: np.ndarray) -> None:
        for prompt in own.tolist():
            fields = {"max_tokens": NEW, "temperature": 0, "extra_body": {"ignore_eos": True}}
            usage = {"stream": True, "stream_options": {"include_usage": True}}
            chunks = [
                chunk async for chunk in await api.completions.create(model=MODEL, prompt=prompt, **fields, **usage)
            ]
            assert chunks[-1].usage.completion_tokens == NEW

    async with openai.AsyncOpenAI(base_url=url, api_key="none") as api:
        await asyncio.gather(*map(client, prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build/peers", help="for llama.cpp")
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    llm, rng = moe_jax.LLM(MODEL, max_batch_size=CLIENTS), np.random.default_rng(0)
    llm.warm_up()
    params = moe_jax.SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True)
    with our_server(f"--max-batch-size={CLIENTS}") as ours, llama_server(args.folder, args.torch_python) as theirs:
        ways = {
            "`LLM.generate`": lambda prompts: llm.generate(prompts.reshape(-1, PROMPT), params),
            "The server": lambda prompts: asyncio.run(through(ours, prompts)),
            "llama.cpp's server, F16": lambda prompts: asyncio.run(through(theirs, prompts)),
        }
        rates = {name: [] for name in ways}
        for _ in range(args.rounds):
            prompts = rng.integers(100, 49_000, (CLIENTS, TURNS, PROMPT))
            for name, run in ways.items():
                start = time.perf_counter()
                run(prompts)
                rates[name].append(CLIENTS * TURNS * NEW / (time.perf_counter() - start))
    print("| | New tokens/s | Over `LLM.generate`, in each round |\n|---|---|---|")
    for name, own in rates.items():
        ratios = ", ".join(f"{ratio:.2f}" for ratio in np.divide(own, rates["`LLM.generate`"]))
        print(f"| {name} | {statistics.median(own):.1f} | {ratios} |")


if __name__ == "__main__":
    main()
