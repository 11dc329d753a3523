"""What quantising costs Granite, beside llama.cpp's formats: bytes, KL divergence from 16 bits, and perplexity.

    python benchmarks/quantisation.py --torch-python .venv-torch/bin/python

Every model is scored by `moe_jax.perplexity`, and each GGUF file by `llama-perplexity` too, on the same tokens.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from granite_runs import MODEL
from huggingface_hub import snapshot_download
from llama_cpp import LlamaCpp

import moe_jax
from moe_jax.checkpoint.memory import total_bytes
from moe_jax.text.tokenizer import Tokenizer

ROOT = Path(__file__).parent.parent
WINDOW, SCORED_WINDOWS, CALIBRATION_WINDOWS = 512, 8, 16
# Prose that is newer than the model, from a commit that will not change.
UNSEEN = [f"0dfe809:docs/{page}.md" for page in ("architecture", "balancing", "cache", "training")]
GGUF_TYPES = "Q8_0", "Q4_0", "IQ4_XS", "Q4_K_M"


def write_texts(folder: Path, tokenizer: Tokenizer) -> tuple[Path, Path]:
    """The text to score, without its tables and code; and for calibration, passages of Python's language reference."""
    pages = subprocess.check_output(["git", "show", *UNSEEN], cwd=ROOT, text=True)
    paragraphs = re.sub(r"```.*?```", "", pages, flags=re.DOTALL).split("\n\n")
    unseen = "\n\n".join(one.strip() for one in paragraphs if one.strip() and "|" not in one)
    ids = tokenizer.encode("\n".join(topics.values()))
    starts = range(0, len(ids) - WINDOW, len(ids) // CALIBRATION_WINDOWS)
    passages = "\n".join(tokenizer.decode(ids[start : start + WINDOW + 8]) for start in starts)
    for name, text in (("unseen.txt", unseen), ("calibration.txt", passages)):
        (folder / name).write_text(text.strip())
    return folder / "unseen.txt", folder / "calibration.txt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, metavar="PYTHON", help="for llama.cpp's converter")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/peers", help="for llama.cpp and its models")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    model = Path(snapshot_download(MODEL))
    unseen, calibration = write_texts(args.folder, Tokenizer(model))
    peer = LlamaCpp(args.folder, os.cpu_count(), "llama-perplexity", "llama-imatrix")
    f16 = peer.convert(model, args.torch_python)
    files = {kind: peer.quantize(f16, kind) for kind in GGUF_TYPES}
    files["Q4_K_M, imatrix"] = peer.quantize(f16, "Q4_K_M", calibration, "-c", WINDOW, "--chunks", CALIBRATION_WINDOWS)
    reference, logits = moe_jax.load(MODEL), args.folder / "logits.bin"
    texts = [Tokenizer(model).encode(calibration.read_text())[: CALIBRATION_WINDOWS * WINDOW]]

    def theirs(file: Path, pattern: str, *options: str) -> list[str]:
        sizes = "-c", WINDOW, "--chunks", SCORED_WINDOWS
        printed = peer.run("llama-perplexity", file, "-f", unseen, *sizes, "--kl-divergence-base", logits, *options)
        return re.findall(pattern + r" *[:=] *([0-9.]+)", printed)

    def show(name: str, model: Any, *more: str) -> None:
        ours = moe_jax.perplexity(
            model, unseen, against=reference, max_tokens=SCORED_WINDOWS * WINDOW, second_half=True
        )
        figures = f"{ours.kl_divergence:.4f} | {ours.top_1_agreement:.1%} | {ours.perplexity:.2f}"
        print(f"| {name} | {total_bytes(model) / 1e6:,.0f} | {figures} | {' | '.join(more)} |", flush=True)

    print("| Weights | MB | KL | Same top token | Perplexity | File's MB | llama.cpp's perplexity | llama.cpp's KL |")
    show("16 bits", reference, f"{f16.stat().st_size / 1e6:,.0f}", *theirs(f16, "Final estimate: PPL"))
    for name, file in files.items():
        found = theirs(file, r"Mean +(?:PPL\(Q\)|KLD)", "--kl-divergence")
        show(name, moe_jax.load(file), f"{file.stat().st_size / 1e6:,.0f}", *found)
    for name in ("int8", "int4", "int4-all"):
        show(f"`{name}`", moe_jax.load(MODEL, quantize=name))
    show("`int4-all`, calibrated", moe_jax.load(MODEL, quantize="int4-all", calibration=texts))


if __name__ == "__main__":
    main()
