"""The jobs that `cpu_peers.py` times, and the search for each peer's best flags in each of them."""

import contextlib
import functools
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import gguf
import numpy as np
from engines import STEADY, THREADS, UNCOUNTED_STEPS, cpu_name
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
    decode_steps: int = 0  # Those that count in a round. With none, the prefill is what counts.

    @property
    def steps(self) -> int:
        return self.decode_steps + UNCOUNTED_STEPS if self.decode_steps else 1

    def prompts(self, seed: int) -> np.ndarray:
        """Passages of text, since greedy replies to random ids loop. A random first id leaves no prefix to reuse."""
        rng = np.random.default_rng([seed, self.batch, self.length])
        prompts = text_ids()[rng.integers(len(text_ids()) - self.length, size=(self.batch, 1)) + np.arange(self.length)]
        prompts[:, 0] = rng.integers(100, 32_000, self.batch)
        return prompts


COLUMNS = {
    "decode-1": Column("Decode, batch 1", 1, 32, 12),
    "decode-16": Column("Decode, batch 16", 16, 32, 4),
    "prefill-512": Column("Prefill, 512", 1, 512),
    "prefill-4096": Column("Prefill, 4,096", 1, 4096),
    "decode-4096": Column("Decode after 4,096", 1, 4096, 6),
}

# ik_llama.cpp's own -thp needs pages that root has set aside. This has malloc ask for transparent ones.
HUGE_PAGES = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
# Each list is a choice among flags, or none of them. By default both peers have flash attention and batches of 512,
# llama.cpp repacks its weights, and ik_llama.cpp fuses its experts. No flag gives the KV cache fewer than 16 bits.
WEIGHTS = {
    "llama.cpp": ["--no-repack", f"-lm none {HUGE_PAGES}"],
    "ik_llama.cpp": ["-rtr", f"--no-mmap {HUGE_PAGES}", f"-muge -mqkv {HUGE_PAGES}", f"-rtr -muge -mqkv {HUGE_PAGES}"],
}
ATTENTION = ["-ctk bf16 -ctv bf16", "-fa off"]
BATCHES = ["-ub 256", "-ub 2048"]
SEARCH_LAYERS = 3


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
    """Each column's flags. Those for the weights are chosen on short prompts, and kept for long ones."""

    def race(job: Column, base: str, choices: list[str], rounds: int) -> tuple[str, str]:
        """The best choice for the job's prefill, and for its decode. They take turns, to share the machine's drift."""
        choices = ["", *choices]
        with contextlib.ExitStack() as stack:
            engines = [driver.start(model, job.batch, job.length + job.steps, f"{base} {one}") for one in choices]
            for engine in list(map(stack.enter_context, engines)):
                engine.run(job.prompts(0)[:, :512], 1)
            runs = [[engine.run(job.prompts(seed), job.steps) for engine in engines] for seed in range(rounds)]
        winners = []
        for steps in (slice(1), STEADY if job.decode_steps else slice(1)):
            seconds = np.array([[np.median(run.seconds[steps]) for run in turn] for turn in runs])
            speeds = np.median(seconds.mean(1, keepdims=True) / seconds, 0)
            winners.append(choices[speeds.argmax()])
        return winners[0], winners[1]

    flags, weights = {}, {}
    for name, job in [
        ("decode-1", COLUMNS["decode-1"]._replace(length=8, decode_steps=6)),
        ("decode-16", COLUMNS["decode-16"]._replace(length=4, decode_steps=3)),
        ("prefill-512", COLUMNS["prefill-512"]),
    ]:
        weights[name] = race(job, "", WEIGHTS[peer], 5)[1]
        # llama.cpp keeps a cache for each sequence unless told, and ik_llama.cpp always one for all.
        more = ["-kvu"] * (job.batch > 1 and peer == "llama.cpp") + BATCHES[:1] * (not job.decode_steps)
        flags[name] = f"{weights[name]} {race(job, weights[name], ATTENTION + more, 5)[1]}"
    prefill, decode = race(COLUMNS["decode-4096"], weights["prefill-512"], ATTENTION + BATCHES, 2)
    flags["prefill-4096"] = f"{weights['prefill-512']} {prefill}"
    flags["decode-4096"] = f"{weights['decode-1']} {decode if decode in ATTENTION else ''}"
    return {name: chosen.strip() for name, chosen in flags.items()}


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
