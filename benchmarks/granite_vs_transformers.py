"""Time the Granite model on this CPU beside transformers, in one run and on all its cores.

    python benchmarks/granite_vs_transformers.py [--only speed start-up] [--torch-python PYTHON]

transformers needs torch, here or in the environment of --torch-python. `cpu_peers.py` times the faster peers.

Decode is the mean step after 32-token prompts of random ids, and prefill the median time to the first token of a
512-token prompt. Each setting runs in a process of its own, after a warm-up. transformers is credited with its best
setting in each column.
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

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
WEIGHT_BYTES = 2.669e9


def measured(function: str, *arguments: Any, python: str = sys.executable) -> Any:
    command = [python, HERE / "granite_runs.py", function, *map(json.dumps, arguments)]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT))


def show(name: str, values: Any, form: str = ".1f") -> None:
    print(f"{name:42}" + "".join(f"{value:>20{form}}" for value in values), flush=True)


def speed(args: argparse.Namespace) -> None:
    settings = [{}, {"quantize": "int4-all"}, {"quantize": "int4"}, {"layout": "dep4"}, {"kernels": "xla"}]
    rows = {
        f"moe_jax, {''.join(options.values()) or 'bfloat16'}": measured("moe_jax_rates", args.repeats, options)
        for options in settings
    }
    theirs = functools.partial(measured, "transformers_rates", 1, python=args.torch_python)
    columns = {"float32": 3, "bfloat16": 1 if args.no_native_bfloat16 else 3}
    each = [theirs(dtype, experts, count) for dtype, count in columns.items() for experts in ("eager", "grouped_mm")]
    rows["transformers"] = np.nanmax(each, 0)

    show("Tokens/s", ("decode, batch 1", "decode, batch 16", "prefill, 512"), "")
    for name, row in rows.items():
        show(name, row)
    show("bfloat16 over transformers", rows["moe_jax, bfloat16"] / rows["transformers"], ".2f")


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


def main() -> None:
    parts = {"speed": speed, "start-up": start_up}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3, help="of start-up")
    parser.add_argument("--repeats", type=int, default=3, help="prefills; eight times as many decode steps")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument(
        "--no-native-bfloat16",
        action="store_true",
        help="time torch's bfloat16 only at batch 1; larger ones take minutes on such CPUs",
    )
    args = parser.parse_args()
    for name in args.only:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
