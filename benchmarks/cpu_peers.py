"""Time moe_jax beside llama.cpp and ik_llama.cpp on the same GGUF files, and beside this machine's limits.

    python benchmarks/cpu_peers.py [--ik SOURCE] [--files F16 Q4_K_M FILE ...] [--columns ...] [--engines ...]

It needs Linux, CMake and a C++ compiler, and builds the peers for this CPU. A type's name stands for Granite in that
type, whose conversion needs torch, transformers and sentencepiece, here or in the environment of --torch-python.
Any other file needs a vocabulary at least as large as Granite's. Every engine has all the cores that this process may
use, so `taskset` chooses them.

All get the same passages of text, score only a prompt's last token, and decode greedily with a 16-bit KV cache. No
prompt comes twice. Loading, compiling and a warm-up are left out. A shared machine's speed drifts, so the engines take
turns of a fraction of a second, and the median round counts. A long prompt has one round. A peer has its best flags for
each column, from a search in the first run. moe_jax has the same options in all of them.

ik_llama.cpp at 8337e4c scales Granite's residual stream wrongly, so its tokens disagree with the others'. Its
arithmetic costs the same, and the experts that it reads are counted. Its -rtr multiplies an F16 file in bfloat16.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from engines import THREADS, Engine, cpu_name, moe_jax_engine, step_in_turns
from granite_runs import MODEL
from huggingface_hub import snapshot_download
from llama_cpp import Driver, LlamaCpp, ik_driver
from peer_settings import COLUMNS, Column, best_settings

HERE, OURS = Path(__file__).parent, "moe_jax"
FLOATS = {gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "BF16")}


class Machine(NamedTuple):
    bandwidth: float
    float_operations: float
    integer_operations: float


def measure_machine(folder: Path) -> Machine:
    compiler, program = os.environ.get("CXX", "c++"), folder.resolve() / "limits"
    subprocess.run([compiler, "-O3", "-march=native", "-pthread", HERE / "cpu_limits.cc", "-o", program], check=True)
    return Machine(*map(float, subprocess.check_output([program, str(THREADS)]).split()))


def limit(reader: gguf.GGUFReader, column: Column, machine: Machine, experts_read: float | None) -> float:
    """The rate if a step took only the longer of its reading and its arithmetic, for a model with plain attention.

    It reads the KV cache, and each weight once, as the file stores it. Of each layer's experts it reads `experts_read`,
    or with None, what even routing would. Packed weights are multiplied as 8-bit integers.
    """
    architecture = reader.fields["general.architecture"].contents()

    def setting(name: str) -> int:
        return reader.fields[f"{architecture}.{name}"].contents()

    tokens = column.batch * (1 if column.decode_steps else column.length)
    context = column.length if column.decode_steps else column.length / 2  # Of the mean token.
    experts, chosen = setting("expert_count"), setting("expert_used_count") / setting("expert_count")
    read_share = 1 - (1 - chosen) ** tokens if experts_read is None else experts_read / experts
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    uses = [(head, 1, column.batch)]  # A matrix, the share of it that is read, and the rows that it multiplies.
    for name, tensor in tensors.items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            uses.append((tensor, read_share, tokens * chosen) if "_exps" in name else (tensor, 1, tokens))

    read = sum(share * tensor.n_bytes for tensor, share, _ in uses)
    arithmetic = 0.0
    for tensor, _, rows in uses:
        speed = machine.float_operations if tensor.tensor_type in FLOATS else machine.integer_operations
        arithmetic += 2 * rows * tensor.n_elements / speed
    queries, keys = (sum(int(t.shape[1]) for t, _, _ in uses if f"attn_{part}.weight" in t.name) for part in "qk")
    read += column.batch * context * 2 * keys * 2  # Keys and values, of two bytes each.
    arithmetic += tokens * context * 4 * queries / machine.float_operations
    return tokens / max(read / machine.bandwidth, arithmetic)


def count_experts_read(driver: Driver, file: Path, reader: gguf.GGUFReader, column: Column) -> float:
    """The different experts that a decode step uses in a layer."""
    top_k = next(field.contents() for name, field in reader.fields.items() if name.endswith(".expert_used_count"))
    counts = []
    for _, choices in driver.routing(file, column.prompts(1), 2 * column.steps):
        steps = choices.reshape(-1, column.batch * top_k)[-column.steps :]
        counts += [len(set(step)) for step in steps]
    return float(np.mean(counts))


def time_columns(names: list[str], engines: dict[str, list[Engine]], rounds: int) -> dict[tuple[str, str], float]:
    """The rates by engine's name and column, for columns of the same prompts. `engines` has one for each column."""
    job, decode = COLUMNS[names[-1]], names[-1] if COLUMNS[names[-1]].decode_steps else None
    steps = 1 + rounds * job.steps if decode else 1
    distinct = list(dict.fromkeys(engine for each in engines.values() for engine in each))
    for who, each in engines.items():
        for engine in set(each):  # moe_jax compiles for each size of step. The peers need only touch their memory.
            engine.run(*((job.prompts(0), steps) if who == OURS else (job.prompts(0)[:, : 128 // job.batch], 1)))

    prefills = []
    for seed in range(1, 2 if decode or job.length > 512 else 1 + rounds):
        for engine in distinct:
            engine.begin(job.prompts(seed), steps)
        prefills.append(step_in_turns(distinct))
    seconds = dict(zip(distinct, np.median(prefills, 0), strict=True))
    rates = {(who, names[0]): job.length / seconds[each[0]] for who, each in engines.items()}
    if decode:
        turns = [[each[-1].take(job.steps) for each in engines.values()] for _ in range(rounds)]
        notes = []
        for who, runs in zip(engines, zip(*turns, strict=True), strict=True):
            rates[who, decode] = np.median([run.decode_rate for run in runs])
            same = np.mean(runs[0].tokens[:4] == turns[0][0].tokens[:4])  # Later, rounding parts even correct engines.
            notes.append(f"{who} {len(np.unique([run.tokens for run in runs]))}, {same:.0%}")
        print(f"{decode}: different tokens, and early ones that agree: {'; '.join(notes)}", flush=True)
    return rates


def time_engines(file: Path, peers: dict[str, Driver], settings: dict[str, dict], args: argparse.Namespace) -> dict:
    """Each engine's rate in each column. moe_jax loads once, and a peer once for each shape and set of flags."""
    rates = {}
    with moe_jax_engine(file, args.options) if OURS in args.engines else contextlib.nullcontext() as ours:
        for (batch, length), group in itertools.groupby(args.columns, lambda name: COLUMNS[name][1:3]):
            names = list(group)
            room = length + 1 + args.rounds * COLUMNS[names[-1]].steps
            with contextlib.ExitStack() as stack:
                engines = {OURS: [ours] * len(names)} if ours else {}
                for peer, driver in peers.items():
                    flags = [settings[peer][name] for name in names]
                    started = {one: stack.enter_context(driver.start(file, batch, room, one)) for one in set(flags)}
                    engines[peer] = [started[one] for one in flags]
                rates |= time_columns(names, engines, args.rounds)
    return {who: np.array([rates[who, name] for name in args.columns]) for who in engines}


def show(name: str, values: Iterable[object], form: str = "") -> None:
    print(f"| {name:28} |" + "".join(f" {value:>18{form}} |" for value in values), flush=True)


def compare(file: Path, drivers: dict[str, Driver], args: argparse.Namespace) -> None:
    print(f"\n{file.name}, {file.stat().st_size / 1e6:,.0f} MB", flush=True)
    peers = {peer: driver for peer, driver in drivers.items() if peer in args.engines}
    settings = {peer: best_settings(peer, driver, file, args.folder) for peer, driver in peers.items()}
    for peer in peers:
        for name in args.columns:
            print(f"{peer}, {name}: {settings[peer][name] or 'its defaults'}")
    machine = measure_machine(args.folder)
    rows = time_engines(file, peers, settings, args)

    machine = Machine(*np.maximum(machine, measure_machine(args.folder)))
    print(
        "The limits are for {:.0f} GB/s, {:.0f} GFLOP/s, and {:.0f} GOP/s in 8 bits.".format(*np.divide(machine, 1e9))
    )
    reader, limits = gguf.GGUFReader(file), []
    for column in map(COLUMNS.get, args.columns):
        read = {}
        if column.batch > 1:
            read = {peer: count_experts_read(driver, file, reader, column) for peer, driver in drivers.items()}
            counts = ", ".join(f"{count:.1f} in {peer}" for peer, count in read.items())
            print(f"Experts that a step of {column.batch} tokens reads in a layer: {counts}")
        limits.append(limit(reader, column, machine, read.get("llama.cpp")))

    print()
    show("Tokens/s", [COLUMNS[name].title for name in args.columns])
    show("---", ["---"] * len(args.columns))
    for name, row in (rows | {"The machine's limit": limits}).items():
        show(name, row, ".1f")
    if OURS in rows:
        show("moe_jax over the limit", rows[OURS] / limits, ".2f")
        if peers:
            show("moe_jax over the faster peer", rows[OURS] / np.max([rows[peer] for peer in peers], 0), ".2f")


def main() -> None:
    engines = [OURS, "llama.cpp", "ik_llama.cpp"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ik", type=Path, metavar="SOURCE", help="a folder with ik_llama.cpp's source")
    parser.add_argument("--files", nargs="+", default=["F16", "Q4_K_M"], help="GGUF files, or types such as BF16")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--engines", nargs="+", choices=engines)
    parser.add_argument("--rounds", type=int, default=5, help="of decode steps, and of short prefills")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="for moe_jax.LLM")
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build/peers", help="for the peers and models")
    args = parser.parse_args()
    if args.engines and "ik_llama.cpp" in args.engines and not args.ik:
        parser.error("ik_llama.cpp needs --ik.")
    args.engines, args.columns = args.engines or engines, [name for name in COLUMNS if name in args.columns]
    args.folder.mkdir(parents=True, exist_ok=True)

    llama = LlamaCpp(args.folder, THREADS)
    drivers = {"llama.cpp": llama.driver} | ({"ik_llama.cpp": ik_driver(args.ik, args.folder)} if args.ik else {})

    def file_of(name: str) -> Path:
        if Path(name).is_file():
            return Path(name)
        f16 = llama.convert(Path(snapshot_download(MODEL)), args.torch_python)
        return f16 if name == "F16" else llama.quantize(f16, name)

    files = list(map(file_of, args.files))
    print(f"{THREADS} threads of {cpu_name()}")
    for file in files:
        compare(file, drivers, args)


if __name__ == "__main__":
    main()
