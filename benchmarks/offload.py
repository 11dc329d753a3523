"""Time moe_jax beside llama.cpp on a model of which only a third fits in memory.

    python benchmarks/offload.py [--only routing speed] [--layers 48] [--free 0.33] [--engines ...] [--ik SOURCE]

The model is that of `random_gguf.py`: 18.6 GB, with Qwen3-30B-A3B's shape. moe_jax may keep a copy of its experts, so
the folder needs about 40 GB. It needs Linux, and builds llama.cpp.

`routing` prints how the model routes in llama.cpp, beside Granite's figures, and whether moe_jax chooses the same.

`speed` takes this machine's spare memory for some minutes, all but the part of the file's size given by --free. That
part is for the engine and the page cache together. Nothing else should need memory meanwhile, and if something does,
the kernel ends this script first. Each engine starts with none of its files in the page cache, reads a prompt and
decodes. Then it decodes and prefills again, in its steady state. All decode the same ids.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import mmap
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import random_gguf
from engines import STEADY, THREADS, UNCOUNTED_STEPS, Engine, Run, cpu_name, moe_jax_engine
from llama_cpp import Driver, LlamaCpp, ik_driver

PROMPT, ROOM, MIB = 512, 768, 1 << 20
SMALL_CACHE = {"expert_cache": {"size": "1GiB"}}  # For the runs of moe_jax that are not timed.
# Repacking would copy the experts to memory. Without it they stay mapped, and the page cache is their cache.
PEER_FLAGS = {"llama.cpp": "-lm mmap --no-repack", "ik_llama.cpp": "--defer-experts --prefetch-experts"}


def available_memory() -> int:
    return 1024 * int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])


def hold_memory(held: contextlib.ExitStack, left: int) -> None:
    """Take memory, a piece at a time, until only `left` bytes are available. Closing `held` gives it back."""
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        raise SystemExit("This needs a machine without swap, or the engines would get more memory than they should.")
    Path("/proc/self/oom_score_adj").write_text("1000")  # The engines inherit it.
    while (spare := available_memory() - left) > 16 * MIB:
        piece = held.enter_context(mmap.mmap(-1, min(spare, 256 * MIB), mmap.MAP_PRIVATE))
        piece.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(piece, np.uint8)[:: mmap.PAGESIZE] = 1


def drop_from_page_cache(files: list[Path]) -> None:
    for file in filter(Path.is_file, files):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())  # Pages that are still to be written would stay.
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_speed(file: Path, readers: int, reads: int = 1024) -> float:
    """Bytes a second, past the page cache, in scattered pieces of about one of an expert's matrices."""
    descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)

    def read(offsets: np.ndarray) -> int:
        with mmap.mmap(-1, MIB) as buffer:
            return sum(os.preadv(descriptor, [buffer], offset) for offset in offsets)

    offsets = MIB * np.random.default_rng().permutation(file.stat().st_size // MIB)[:reads]
    with concurrent.futures.ThreadPoolExecutor(readers) as pool:
        start = time.perf_counter()
        speed = sum(pool.map(read, np.array_split(offsets, readers))) / (time.perf_counter() - start)
    os.close(descriptor)
    return speed


def text(start: int, length: int) -> np.ndarray:
    """One prompt. To this model, consecutive ids are a text."""
    return np.arange(start, start + length)[None]


def start_ours(file: Path, args: argparse.Namespace, options: dict[str, Any], **environment: str) -> Engine:
    """With as little room for the KV cache as the peers have."""
    room = {"max_batch_size": 1, "kv_cache": {"max_tokens": ROOM}}
    return moe_jax_engine(file, room | options | args.options, MOE_JAX_CACHE=str(args.cache), **environment)


def routing(file: Path, llama: Driver, args: argparse.Namespace) -> None:
    recorded = llama.routing(file, text(0, PROMPT), 1, PEER_FLAGS["llama.cpp"])
    inputs, choices = ([layer.reshape(PROMPT, -1) for layer in each] for each in zip(*recorded, strict=True))
    routers = [tensor.data for tensor in gguf.GGUFReader(file).tensors if "ffn_gate_inp" in tensor.name][:-1]
    achieved = random_gguf.describe(routers, inputs, np.array(choices))
    print(f"{'Routing':20}{'Granite':>12}{'This model':>12}")
    for name, *figures in zip(achieved._fields, random_gguf.GRANITE, achieved, strict=True):
        print(f"{name.replace('_', ' '):20}" + "".join(f"{figure:12.2f}" for figure in figures), flush=True)
    if "moe_jax" in args.engines:
        with tempfile.TemporaryDirectory() as folder:
            with start_ours(file, args, SMALL_CACHE, ROUTING_FOLDER=folder) as engine:
                engine.run(text(0, PROMPT), 1)
            ours = np.load(f"{folder}/routed_experts.npy")
        same = np.swapaxes(ours, 0, 1)[: len(choices), :PROMPT, :, None] == np.array(choices)[:, :, None]
        shares = same.any(-1).mean((1, 2))  # Rounding flips a few, and each flip changes the later layers' inputs.
        print("Choices that moe_jax makes too, in every sixth layer:", *(f"{share:.0%}" for share in shares[::6]))


def measure(start_engine: Callable[[], Engine], steps: int, disk: float) -> dict[str, float]:
    def run(first: int, length: int, steps: int) -> Run:
        result = engine.run(text(first, length), steps)
        if not np.array_equal(result.tokens.T, text(first + length, steps)):
            raise SystemExit(f"{' '.join(engine.command)} decoded the wrong ids: {result.tokens.ravel()}")
        seconds, read = result.seconds.sum(), result.disk_bytes.sum() / 1e9
        print(f"  A prompt of {length} and {steps} steps took {seconds:.1f} s, and read {read:.1f} GB.", flush=True)
        return result

    start = time.perf_counter()
    with start_engine() as engine:
        cold = run(0, PROMPT, steps // 2 + UNCOUNTED_STEPS)
        first_token = time.perf_counter() - start - cold.seconds[1:].sum()
        decode, prefill = run(1000, 1, steps + UNCOUNTED_STEPS), run(2000, PROMPT, 1)
    figures = {
        "Cold: seconds from launch to the first token": first_token,
        "Cold: prefill with any compiling, tokens/s": PROMPT / cold.seconds[0],
        "Cold: decode, tokens/s": cold.decode_rate,
    }
    for name, rate, read in [
        ("Prefill", PROMPT / prefill.seconds[0], prefill.disk_bytes[0] / PROMPT),
        ("Decode", decode.decode_rate, decode.disk_bytes[STEADY].mean()),
    ]:
        figures[f"{name}, tokens/s"] = rate
        figures[f"{name}: MB read from disk for a token"] = read / 1e6
        figures[f"{name}: the disk's limit for those, tokens/s"] = disk / read if read else np.inf
    return figures


def speed(file: Path, drivers: dict[str, Driver], args: argparse.Namespace) -> None:
    def start(name: str) -> Engine:
        if name == "moe_jax":
            return start_ours(file, args, {})
        return drivers[name].start(file, 1, ROOM, PEER_FLAGS[name])

    if "moe_jax" in args.engines and "routing" not in args.only:
        with start_ours(file, args, SMALL_CACHE) as engine:  # Its first load copies the experts.
            engine.process.communicate()
    drop_from_page_cache([file])
    size, disk = file.stat().st_size, max(disk_speed(file, readers) for readers in (1, 4, 16))
    print(f"{THREADS} threads of {cpu_name()}. The disk reads {disk / 1e9:.2f} GB/s.")
    columns = {}
    with contextlib.ExitStack() as held:
        for name in args.engines:
            drop_from_page_cache([file, *args.cache.rglob("*")])
            hold_memory(held, int(args.free * size))
            print(f"{name} has {available_memory() / 1e9:.2f} GB for a file of {size / 1e9:.2f} GB.", flush=True)
            columns[name] = measure(functools.partial(start, name), args.steps, disk)

    print(f"\n| {'':46} |" + "".join(f" {name:>12} |" for name in columns) + "\n|" + " --- |" * (1 + len(columns)))
    for row in columns[args.engines[0]]:
        print(f"| {row:46} |" + "".join(f" {figures[row]:12.2f} |" for figures in columns.values()))
    if ours := columns.pop("moe_jax", None):
        for name, theirs in columns.items():
            prefill, decode = (ours[row] / theirs[row] for row in ("Prefill, tokens/s", "Decode, tokens/s"))
            print(f"moe_jax over {name}: {prefill:.2f} in prefill, and {decode:.2f} in decode.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["routing", "speed"], default=["routing", "speed"])
    parser.add_argument("--layers", type=int, default=random_gguf.LAYERS)
    parser.add_argument("--free", type=float, default=1 / 3, help="the memory to leave, over the file's size")
    parser.add_argument("--steps", type=int, default=16, help="of steady decode; half as many from cold")
    parser.add_argument("--engines", nargs="+", choices=["moe_jax", *PEER_FLAGS])
    parser.add_argument("--ik", type=Path, metavar="SOURCE", help="a folder with ik_llama.cpp's source, to time it too")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="for moe_jax.LLM")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build/peers", help="for all files")
    args = parser.parse_args()
    if args.engines and "ik_llama.cpp" in args.engines and not args.ik:
        parser.error("ik_llama.cpp needs --ik.")
    if not 2 <= args.steps <= ROOM - PROMPT:
        parser.error(f"--steps must be from 2 to {ROOM - PROMPT}.")
    args.folder.mkdir(parents=True, exist_ok=True)
    drivers = {"llama.cpp": LlamaCpp(args.folder, THREADS).driver}
    drivers |= {"ik_llama.cpp": ik_driver(args.ik, args.folder)} if args.ik else {}
    args.engines, args.cache = args.engines or ["moe_jax", *drivers], args.folder.resolve() / "offload-cache"
    if not (file := args.folder / f"random-qwen3-{args.layers}-layers.gguf").exists():
        random_gguf.write(file, args.layers)
    if "routing" in args.only:
        routing(file, drivers["llama.cpp"], args)
    if "speed" in args.only:
        speed(file, drivers, args)


if __name__ == "__main__":
    main()
