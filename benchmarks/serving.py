"""Granite's throughput through each of the server's protocols, beside `LLM` and llama.cpp's server, with 16 clients.

    python benchmarks/serving.py --torch-python PYTHON

It builds llama.cpp, unless you give `--no-peer`. `PYTHON` has torch, transformers and sentencepiece, to convert the
model for it. All take turns. Each client streams two requests through its protocol's SDK, of 32 prompt tokens and 64
new ones. Every row has prompts of its own, so none finds another's in the cache.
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
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anthropic
import numpy as np
import openai
from huggingface_hub import snapshot_download
from llama_cpp import LlamaCpp

import moe_jax

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CLIENTS, TURNS, PROMPT, NEW = 16, 2, 32, 64
VALUES = {"temperature": 0, "ignore_eos": True}

type Client = openai.AsyncOpenAI | anthropic.AsyncAnthropic
type Ask = Callable[[Client, "Question"], Awaitable[int]]  # Streams one reply, and returns its number of tokens.


class Question(NamedTuple):
    """A chat, and its prompt's tokens."""

    messages: list[dict[str, str]]
    ids: list[int]


def questions(llm: moe_jax.LLM, rng: np.random.Generator, count: int) -> list[Question]:
    """Random chats of `PROMPT` tokens. The system message takes the place of Granite's own, which is longer."""
    found: list[Question] = []
    while len(found) < count:
        tokens = rng.integers(300, 49_000, 2 * rng.integers(8, 11))
        messages = [
            {"role": role, "content": llm.tokenizer.decode(own.tolist())}
            for role, own in zip(("system", "user"), np.split(tokens, 2), strict=True)
        ]
        if len(ids := llm.reader.chats([messages], None)[0].ids) == PROMPT:
            found.append(Question(messages, ids))
    return found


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
    folder.mkdir(parents=True, exist_ok=True)
    peer = LlamaCpp(folder, os.cpu_count(), "llama-server")
    file = peer.convert(Path(snapshot_download(MODEL)), python)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -c 8192 -np {CLIENTS} -t {peer.threads} --cache-ram 0".split()
    with running(
        peer.programs / "llama-server", "-m", file, *flags, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ):
        with openai.OpenAI(base_url=(url := f"http://127.0.0.1:{port}/v1"), api_key="none", max_retries=20) as client:
            client.models.list()  # It retries until the model is loaded.
        yield url


async def completions(api: Client, question: Question) -> int:
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    stream = await api.completions.create(model=MODEL, prompt=question.ids, max_tokens=NEW, extra_body=VALUES, **usage)
    return [chunk async for chunk in stream][-1].usage.completion_tokens


async def chat_completions(api: Client, question: Question) -> int:
    fields = {"messages": question.messages, "max_tokens": NEW, "stream_options": {"include_usage": True}}
    stream = await api.chat.completions.create(model=MODEL, stream=True, extra_body=VALUES, **fields)
    return [chunk async for chunk in stream][-1].usage.completion_tokens


async def responses(api: Client, question: Question) -> int:
    fields = {"input": question.messages, "max_output_tokens": NEW}
    stream = await api.responses.create(model=MODEL, stream=True, extra_body=VALUES, **fields)
    return [event async for event in stream][-1].response.usage.output_tokens


async def messages(api: Client, question: Question) -> int:
    fields = {"system": question.messages[0]["content"], "messages": question.messages[1:], "max_tokens": NEW}
    stream = await api.messages.create(model=MODEL, stream=True, extra_body=VALUES, **fields)
    return [event async for event in stream][-2].usage.output_tokens


def through(url: str, ask: Ask, asked: list[Question]) -> None:
    async def client(api: Client, own: list[Question]) -> None:
        for question in own:
            assert await ask(api, question) == NEW

    async def crowd() -> None:
        sdk, base = (
            (anthropic.AsyncAnthropic, url.removesuffix("/v1")) if ask is messages else (openai.AsyncOpenAI, url)
        )
        async with sdk(base_url=base, api_key="none") as api:
            await asyncio.gather(*(client(api, asked[first::CLIENTS]) for first in range(min(CLIENTS, len(asked)))))

    asyncio.run(crowd())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build/peers", help="for llama.cpp")
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    args = parser.parse_args()
    llm, rng = moe_jax.LLM(MODEL, max_batch_size=CLIENTS), np.random.default_rng(0)
    llm.warm_up()
    params = moe_jax.SamplingParams(max_tokens=NEW, **VALUES)
    with contextlib.ExitStack() as servers:
        ours = servers.enter_context(our_server(f"--max-batch-size={CLIENTS}"))
        ways = {
            "`LLM.generate`": lambda asked: llm.generate([question.ids for question in asked], params),
            "Completions": partial(through, ours, completions),
            "Chat Completions": partial(through, ours, chat_completions),
            "Responses": partial(through, ours, responses),
            "Messages": partial(through, ours, messages),
        }
        if not args.no_peer:
            theirs = servers.enter_context(llama_server(args.folder, args.torch_python))
            ways["llama.cpp's server, F16"] = partial(through, theirs, completions)
        for run in ways.values():  # The SDKs build their types at first use, and the server probes its template.
            run(questions(llm, rng, 1))
        rates = {name: [] for name in ways}
        for _ in range(args.rounds):
            for name, run in ways.items():
                asked = questions(llm, rng, CLIENTS * TURNS)
                start = time.perf_counter()
                run(asked)
                rates[name].append(len(asked) * NEW / (time.perf_counter() - start))
    print("| | New tokens/s | Over `LLM.generate`, in each round |\n|---|---|---|")
    for name, own in rates.items():
        ratios = ", ".join(f"{ratio:.2f}" for ratio in np.divide(own, rates["`LLM.generate`"]))
        print(f"| {name} | {statistics.median(own):.1f} | {ratios} |")


if __name__ == "__main__":
    main()
