"""Time the Granite model beside transformers, in one run, on whatever device JAX and torch each find.

    python benchmarks/granite_vs_transformers.py [--repeats 5]

Needs torch. Both sides get the same random token ids and pick tokens greedily. Decode is the median step after a
32-token prompt; prefill is the median time to the first token of a 512-token prompt. Each setting runs in a process
of its own, after a warm-up, and transformers is credited with its best setting in each column.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from rich.console import Console
from rich.table import Table

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
COLUMNS = ("decode, batch 1", "decode, batch 16", "prefill, 512")

# Given prompts and a number of steps, yields once after each step; the first is the prefill.
type Steps = Callable[[np.ndarray, int], Iterator[object]]


def measure(steps: Steps, repeats: int, columns: int = 3) -> list[float]:
    """Tokens per second for the first columns."""
    rng = np.random.default_rng(0)

    def step_times(batch: int, length: int, count: int) -> list[float]:
        prompts = rng.integers(100, 49_000, (batch, length))
        marks = [time.perf_counter(), *(time.perf_counter() for _ in steps(prompts, count))]
        return [after - before for before, after in itertools.pairwise(marks)]

    # The first steps, and the first prefill, are the warm-up.
    decode = [batch / statistics.median(step_times(batch, 32, 3 + 3 * repeats)[3:]) for batch in (1, 16)[:columns]]
    if columns < 3:
        return decode + [np.nan] * (3 - columns)
    return [*decode, 512 / statistics.median([step_times(1, 512, 1)[0] for _ in range(1 + repeats)][1:])]


def ours(repeats: int) -> list[float]:
    import moe_jax

    llm = moe_jax.LLM(MODEL, dtype="bfloat16")

    def steps(prompts: np.ndarray, count: int) -> Iterator[object]:
        stream = llm.stream(prompts.tolist(), moe_jax.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
        return itertools.batched(stream, len(prompts))

    return measure(steps, repeats)


def theirs(repeats: int, dtype: str, experts: str, columns: int) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, experts_implementation=experts).to(device)

    def steps(prompts: np.ndarray, count: int) -> Iterator[object]:
        ids, cache = torch.as_tensor(prompts, device=device), None
        for _ in range(count):
            out = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            ids, cache = out.logits.argmax(-1), out.cache
            yield ids.tolist()

    with torch.inference_mode():
        return measure(steps, repeats, columns)


def llama_cpp(path: str, repeats: int) -> list[float]:
    command = ["llama-bench", "-m", path, *f"-p 512 -n 32 -r {repeats} -t {os.cpu_count()} -o json".split()]
    prefill, decode = (row["avg_ts"] for row in json.loads(subprocess.check_output(command)))
    return [decode, np.nan, prefill]


def isolated(fn: Callable[..., list[float]], *args: object) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5, help="timed prefills; three times as many decode steps")
    parser.add_argument(
        "--no-native-bfloat16",
        action="store_true",
        help="time torch's bfloat16 only at batch 1; larger ones take minutes on such CPUs",
    )
    parser.add_argument("--gguf", help="the model as a GGUF file, to time llama.cpp too; needs llama-bench on the PATH")
    args = parser.parse_args()
    repeats, narrow = args.repeats, 1 if args.no_native_bfloat16 else 3
    rows = {
        f"transformers, {dtype}, {experts}": isolated(
            theirs, repeats, dtype, experts, 3 if dtype == "float32" else narrow
        )
        for dtype in ("float32", "bfloat16")
        for experts in ("eager", "grouped_mm")
    }
    best = np.nanmax(list(rows.values()), axis=0)
    rows["moe_jax, bfloat16"] = rates = isolated(ours, repeats)
    if args.gguf:
        rows["llama.cpp"] = llama_cpp(args.gguf, repeats)
    table = Table("tokens/s", *COLUMNS)
    for name, row in rows.items():
        table.add_row(name, *(f"{rate:.1f}" for rate in row))
    table.add_row("moe_jax over the best", *(f"{ratio:.2f}x" for ratio in rates / best))
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
