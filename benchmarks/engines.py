"""An engine in a process of its own, which loads a model once and then runs the jobs that it is sent.

A job is a line of numbers: the batch, the prompts' length, the steps, and the prompts' ids. Its first step is the
prefill, which scores each prompt's last token, and every step chooses greedily. The answer is a line of JSON.
`llama_driver.cc` is such a process for the peers, and this file is one for moe_jax:

    python benchmarks/engines.py MODEL OPTIONS_AS_JSON

With ROUTING_FOLDER in the environment, it writes there the experts that the last prompt's tokens chose.
"""

import contextlib
import itertools
import json
import os
import platform
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

THREADS = len(os.sched_getaffinity(0))
# The decode steps that count. The first may compile, and an engine that works a step ahead has a short last one.
STEADY, UNCOUNTED_STEPS = slice(3, -1), 4


class Run(NamedTuple):
    seconds: np.ndarray  # [steps]
    disk_bytes: np.ndarray  # [steps]
    tokens: np.ndarray  # [steps, batch]

    @property
    def decode_rate(self) -> float:
        return self.tokens.shape[1] / self.seconds[STEADY].mean()


class Engine:
    def __init__(self, *command: object, **environment: str) -> None:
        self.command, self.log = [str(part) for part in command], tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen(self.command, env=os.environ | environment, text=True, **pipes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()
        self.log.close()

    def printed(self) -> str:
        """What it has written to its error stream."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def run(self, prompts: np.ndarray, steps: int) -> Run:
        with contextlib.suppress(BrokenPipeError):  # It has failed to start, which is reported below.
            print(*prompts.shape, steps, *prompts.flat, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith('{"marks"'):
                answer = json.loads(line)
                return Run(*np.diff(answer["marks"], axis=0).T, np.reshape(answer["tokens"], (steps, -1)))
        raise ChildProcessError(f"{' '.join(self.command)} ended with {self.process.wait()}:\n{self.printed()[-2000:]}")


def moe_jax_engine(model: Path, options: dict[str, Any], **environment: str) -> Engine:
    return Engine(sys.executable, __file__, model, json.dumps(options), JAX_PLATFORMS="cpu", **environment)


def cpu_name() -> str:
    """With the family and the widest instructions, since a virtual machine's name for it says little."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = fields.get("flags", fields.get("Features", "")).split()
    notable = ["avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp", "i8mm", "bf16"]
    details = [f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields]
    details += [flag for flag in notable if flag in flags]
    return f"{fields.get('model name', platform.machine())} ({', '.join(details)})"


def serve(model: str, options: dict[str, Any]) -> None:
    import moe_jax

    def mark() -> tuple[float, int]:
        return time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512

    llm, folder = moe_jax.LLM(model, **options), os.environ.get("ROUTING_FOLDER")
    for line in sys.stdin:
        batch, length, steps, *ids = map(int, line.split())
        params = moe_jax.SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, routed_experts=bool(folder))
        prompts, marks, tokens = np.reshape(ids, (batch, length)).tolist(), [mark()], []
        for deltas in itertools.batched(llm.stream(prompts, params), batch):
            marks.append(mark())
            tokens += [delta.token_id for delta in deltas]
        if folder:
            np.save(f"{folder}/routed_experts.npy", deltas[-1].output.outputs[0].routed_experts)
        print(json.dumps({"marks": marks, "tokens": tokens}), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
