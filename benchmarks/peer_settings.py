"""The jobs that `cpu_peers.py` times, and the search for each peer's best flags in each of them."""

import functools
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import gguf
import numpy as np
from engines import THREADS, UNCOUNTED_STEPS, Run, cpu_name
from granite_runs import MODEL
from huggingface_hub import hf_hub_download
from llama_cpp import Driver
from tokenizers import Tokenizer


@functools.cache
def text_ids() -> np.ndarray:
    """Python's language reference in Granite's tokens. To another model they are just varied ids."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return np.array(tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids)


class Column(NamedTuple):
    title: str
    batch: int
    length: int  # Of each prompt.
    decode_steps: int = 0  # Those that count. With none, the prefill is what counts.

    @property
    def steps(self) -> int:
        return self.decode_steps + UNCOUNTED_STEPS if self.decode_steps else 1

    def prompts(self, seed: int) -> np.ndarray:
        """Passages of text, since greedy replies to random ids loop. A random first id leaves no prefix to reuse."""
        rng = np.random.default_rng([seed, self.batch, self.length])
        prompts = text_ids()[rng.integers(len(text_ids()) - self.length, size=(self.batch, 1)) + np.arange(self.length)]
        prompts[:, 0] = rng.integers(100, 32_000, self.batch)
        return prompts

    def rate(self, run: Run) -> float:
        return run.decode_rate if self.decode_steps else self.length / run.seconds[0]


COLUMNS = {
    "decode-1": Column("Decode, batch 1", 1, 32, 32),
    "decode-16": Column("Decode, batch 16", 16, 32, 12),
    "prefill-512": Column("Prefill, 512", 1, 512),
    "prefill-4096": Column("Prefill, 4,096", 1, 4096),
    "decode-4096": Column("Decode after 4,096", 1, 4096, 16),
}
ALL, LONG = list(COLUMNS), ["prefill-4096", "decode-4096"]

# ik_llama.cpp's own -thp needs pages that root has set aside. This has malloc ask for transparent ones.
HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
# Flags to add to the best so far, in turn, and the columns that they could speed up. Both peers have flash attention
# and batches of 512 by default. llama.cpp repacks its weights, and ik_llama.cpp fuses its experts' gate and up.
# None of these changes the model, or gives the KV cache fewer than 16 bits.
SHARED = {
    "-ctk bf16 -ctv bf16": ALL,
    "-fa off": ALL,
    "-ub 256": ["prefill-512", "prefill-4096"],
    "-ub 2048": ["prefill-4096"],
}
CANDIDATES = {
    "llama.cpp": {f"-lm none {HUGE_PAGES}": ALL, "-nr": ALL[:3], "-kvu": ["decode-16"]} | SHARED,
    "ik_llama.cpp": {f"--no-mmap {HUGE_PAGES}": ALL, "-rtr": ALL, "-muge -mqkv": ALL, "-no-fmoe": ALL[:3]} | SHARED,
}
SEARCH_LAYERS, LEAST_GAIN = 3, 1.015


def by_job(flags: dict[str, str]) -> list[tuple[Column, str, list[str]]]:
    """The fewest jobs that give these columns with these flags: each job's shape, its flags and its columns."""
    groups = {}
    for name in flags:
        groups.setdefault((COLUMNS[name].batch, COLUMNS[name].length, flags[name]), []).append(name)
    return [
        (max((COLUMNS[name] for name in names), key=lambda column: column.steps), flags[names[0]], names)
        for names in groups.values()
    ]


def write_first_layers(file: Path, copy: Path, layers: int) -> None:
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(copy, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, layers if name.endswith(".block_count") else field.contents(), *field.types)
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk.") or int(tensor.name.split(".")[1]) < layers:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def search(peer: str, driver: Driver, model: Path) -> dict[str, str]:
    """Each column's flags. A candidate is kept where it gains, and a peer may refuse it."""

    def rates(flags: dict[str, str]) -> dict[str, float]:
        found = dict.fromkeys(flags, 0.0)
        for job, job_flags, names in by_job(flags):
            with driver.start(model, job.batch, job.length + job.steps, job_flags) as engine:
                runs = [engine.run(job.prompts(seed), job.steps) for seed in range(1 if names[0] in LONG else 2)]
            found |= {name: max(map(COLUMNS[name].rate, runs)) for name in names}
        print(f"{peer}: " + ", ".join(f"{name} {rate:.0f}" for name, rate in found.items()), end=" ", file=sys.stderr)
        return found

    best_flags = dict.fromkeys(COLUMNS, "")
    best = rates(best_flags)
    print("by default", file=sys.stderr)
    for candidate, names in CANDIDATES[peer].items():
        tried = {name: f"{best_flags[name]} {candidate}".strip() for name in names}
        try:
            for name, rate in rates(tried).items():
                if rate > LEAST_GAIN * best[name]:
                    best[name], best_flags[name] = rate, tried[name]
            print(f"with {candidate}", file=sys.stderr)
        except ChildProcessError:
            print(f"{peer} fails with {candidate}", file=sys.stderr)
    return best_flags


def best_settings(peer: str, driver: Driver, file: Path, folder: Path) -> dict[str, str]:
    """Searched for once, on the file's first layers, and then read from `settings.json`, which may be edited."""
    store, key = folder / "settings.json", f"{peer}, {file.name}, {THREADS} threads of {cpu_name()}"
    known = json.loads(store.read_text()) if store.exists() else {}
    if key not in known:
        print(f"Searching for the best flags for {key}.", file=sys.stderr)
        write_first_layers(file, small := folder / "first-layers.gguf", SEARCH_LAYERS)
        known[key] = search(peer, driver, small)
        small.unlink()
        store.write_text(json.dumps(known, indent=2))
    return known[key]
