"""Time the Granite model on this CPU beside llama.cpp and transformers, in one run and on all its cores.

    python benchmarks/granite_vs_transformers.py [--only speed start-up perplexity] [--torch-python PYTHON]

It builds llama.cpp for this CPU, which needs CMake and a C++ compiler, and converts the model for it. transformers and
the converter need torch and sentencepiece, here or in the environment of --torch-python.

Decode is the mean step after 32-token prompts of random ids, and prefill the median time to the first token of a
512-token prompt. Each setting runs in a process of its own, after a warm-up. Settings take turns, since a shared
machine's speed drifts, and the median round counts. Each peer is credited with its best setting in each column.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from granite_runs import MODEL
from huggingface_hub import snapshot_download
from llama_cpp import LlamaCpp

HERE, THREADS = Path(__file__).parent, len(os.sched_getaffinity(0))
ENVIRONMENT = os.environ | {
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
# Granite's weights that one token is multiplied by, and all its weights.
ATTENTION, EXPERTS, HEAD, WEIGHT_BYTES = 24 * 3 * 1024**2, 24 * 8 * 3 * 1024 * 512, 49_155 * 1024, 2.669e9


def measured(function: str, *arguments: Any, python: str = sys.executable) -> Any:
    command = [python, HERE / "granite_runs.py", function, *map(json.dumps, arguments)]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT))


def show(name: str, values: Any, form: str = ".1f") -> None:
    print(f"{name:42}" + "".join(f"{value:>20{form}}" for value in values), flush=True)


def limits(folder: Path) -> dict[str, list[float]]:
    """The rates if a step took only the longer of reading its weights once and multiplying by them."""
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, "-O3", "-march=native", "-pthread", HERE / "cpu_limits.cc", "-o", folder / "limits"], check=True
    )
    bandwidth, flops = map(float, subprocess.check_output([folder / "limits", str(THREADS)]).split())
    print(f"{THREADS} threads read {bandwidth / 1e9:.0f} GB/s, and reach {flops / 1e9:.0f} GFLOP/s.")

    def rate(tokens: int, scored: int, weight_bytes: float) -> float:
        read = ATTENTION + HEAD + 4 * EXPERTS * (1 - 0.75**tokens)  # Each token takes a quarter of the experts.
        arithmetic = 2 * (tokens * (ATTENTION + EXPERTS) + scored * HEAD)
        return tokens / max(read * weight_bytes / bandwidth, arithmetic / flops)

    sizes = {"limit, 16-bit": 2, "limit, 4-bit": 4.5 / 8}
    return {name: [rate(1, 1, size), rate(16, 16, size), rate(512, 1, size)] for name, size in sizes.items()}


def speed(args: argparse.Namespace) -> None:
    llama = LlamaCpp(args.folder, THREADS, "llama-batched-bench")
    f16 = args.gguf or llama.convert(Path(snapshot_download(MODEL)), args.torch_python)
    files = {"F16": f16, "Q4_K_M": llama.quantize(f16, "Q4_K_M")}

    def llama_rates(kind: str) -> Any:
        return np.max([llama.rates(files[kind], flash, 8 * args.repeats, args.repeats) for flash in ("on", "off")], 0)

    ours = functools.partial(measured, "moe_jax_rates", args.repeats)
    settings = {
        "moe_jax, bfloat16": lambda: ours({}),
        "llama.cpp, F16": lambda: llama_rates("F16"),
        "moe_jax, int4-all": lambda: ours({"quantize": "int4-all"}),
        "moe_jax, Q4_K_M": lambda: ours({"model": str(files["Q4_K_M"])}),
        "llama.cpp, Q4_K_M": lambda: llama_rates("Q4_K_M"),
    }
    rounds = [[run() for run in settings.values()] for _ in range(args.rounds)]
    rows = dict(zip(settings, np.median(rounds, 0), strict=True))
    for name, value in {"quantize": "int4", "layout": "dep4", "kernels": "xla"}.items():
        rows[f"moe_jax, {value}"] = ours({name: value})
    theirs = functools.partial(measured, "transformers_rates", 1, python=args.torch_python)
    columns = {"float32": 3, "bfloat16": 1 if args.no_native_bfloat16 else 3}
    each = [theirs(dtype, experts, count) for dtype, count in columns.items() for experts in ("eager", "grouped_mm")]
    rows |= {"transformers": np.nanmax(each, 0)} | limits(args.folder)

    show("Tokens/s", ("decode, batch 1", "decode, batch 16", "prefill, 512"), "")
    for name, row in rows.items():
        show(name, row)
    in_four_bits = [(own, "llama.cpp, Q4_K_M") for own in ("int4-all", "Q4_K_M")]
    for own, peer in [("bfloat16", "llama.cpp, F16"), *in_four_bits, ("bfloat16", "transformers")]:
        show(f"{own} over {peer}", rows[f"moe_jax, {own}"] / rows[peer], ".2f")


def start_up(args: argparse.Namespace) -> None:
    """From the start of the process to its end, after two tokens. The model's files are in the page cache."""

    def run(command: list[Any], cache: str) -> tuple[float, float]:
        start, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen(command, env=ENVIRONMENT | {"MOE_JAX_CACHE": cache}, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"This failed: {' '.join(map(str, command))}")
        return time.perf_counter() - start, usage.ru_maxrss * 1024 / WEIGHT_BYTES

    flags = f"-m moe_jax.generate --model {MODEL} --prompt Hello --max-tokens 2 --temperature 0"
    ours, theirs = (
        [sys.executable, *flags.split()],
        [args.torch_python, HERE / "granite_runs.py", "transformers_answer"],
    )
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([run(command, cache) for command in (ours, ours, theirs)])
    show("A two-token answer", ("seconds", "peak RSS / weights"), "")
    for name, runs in zip(
        ("moe_jax, first run", "moe_jax, again", "transformers"), zip(*rounds, strict=True), strict=True
    ):
        show(name, map(statistics.median, zip(*runs, strict=True)), ".2f")


def perplexity(args: argparse.Namespace) -> None:
    print("Perplexity")
    for quantize, as_in_decode in [("int4-all", False), ("int4-all", True)]:
        name = f"{quantize or 'bfloat16'}{', fixed-point activations' * as_in_decode}"
        show(name, [measured("perplexity", quantize, as_in_decode)], ".3f")


def main() -> None:
    parts = {"speed": speed, "start-up": start_up, "perplexity": perplexity}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3, help="prefills in a round; eight times as many decode steps")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build/peers", help="for llama.cpp and its models")
    parser.add_argument("--gguf", type=Path, help="the model as an F16 GGUF file, to save converting it")
    parser.add_argument(
        "--no-native-bfloat16",
        action="store_true",
        help="time torch's bfloat16 only at batch 1; larger ones take minutes on such CPUs",
    )
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
