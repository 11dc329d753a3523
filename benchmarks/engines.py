"""An engine in a process of its own, which loads a model once and then obeys two commands, each a line:

    begin STEPS BATCH LENGTH ID...   Start on these prompts, for at most that many steps.
    take STEPS                       Run the next steps, and answer with a line of JSON.

The first step is the prefill, which scores each prompt's last token. Every step chooses greedily.
`llama_driver.cc` is such a process for the peers, and this file is one for moe_jax:

    python benchmarks/engines.py MODEL OPTIONS_AS_JSON

With ROUTING_FOLDER in the environment, it writes there the experts that the last prompt's tokens chose.
"""

import concurrent.futures
import contextlib
import itertools
import json
import os
import platform
import re
import resource
import signal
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
        self.begin(prompts, steps)
        return self.take(steps)

    def begin(self, prompts: np.ndarray, steps: int) -> None:
        self._send("begin", steps, *prompts.shape, *prompts.flat)

    def take(self, steps: int) -> Run:
        self._send("take", steps)
        for line in self.process.stdout:
            if line.startswith('{"marks"'):
                answer = json.loads(line)
                return Run(*np.diff(answer["marks"], axis=0).T, np.reshape(answer["tokens"], (steps, -1)))
        raise ChildProcessError(f"{' '.join(self.command)} ended with {self.process.wait()}:\n{self.printed()[-2000:]}")

    def _send(self, *words: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # It has ended, which `take` reports.
            print(*words, file=self.process.stdin, flush=True)


def step_in_turns(engines: list[Engine], turn: float = 0.2) -> list[float]:
    """The seconds that each takes for its next step. One runs at a time, for a `turn`, while the rest are stopped.

    A shared machine's speed drifts in less time than a long prefill takes. This way all meet the same drift.
    """
    seconds = dict.fromkeys(engines, 0.0)
    with concurrent.futures.ThreadPoolExecutor(len(engines)) as pool:
        steps = {}
        try:
            while unfinished := [engine for engine in engines if engine not in steps or not steps[engine].done()]:
                for engine in unfinished:
                    start = time.perf_counter()
                    engine.process.send_signal(signal.SIGCONT)
                    steps[engine] = steps.get(engine) or pool.submit(engine.take, 1)
                    concurrent.futures.wait([steps[engine]], turn)
                    engine.process.send_signal(signal.SIGSTOP)
                    seconds[engine] += time.perf_counter() - start
        finally:
            for engine in engines:
                engine.process.send_signal(signal.SIGCONT)
    for step in steps.values():
        step.result()  # Raises if it failed.
    return list(seconds.values())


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
        command, steps, *numbers = line.split()
        if command == "begin":
            batch, length, *ids = map(int, numbers)
            params = moe_jax.SamplingParams(
                max_tokens=int(steps), temperature=0, ignore_eos=True, routed_experts=bool(folder)
            )
            stream = llm.stream(np.reshape(ids, (batch, length)).tolist(), params)  # It works only when it is read.
            continue
        marks, tokens = [mark()], []
        for deltas in itertools.islice(itertools.batched(stream, batch), int(steps)):
            marks.append(mark())
            tokens += [delta.token_id for delta in deltas]
        if folder:
            np.save(f"{folder}/routed_experts.npy", deltas[-1].output.outputs[0].routed_experts)
        print(json.dumps({"marks": marks, "tokens": tokens}), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
