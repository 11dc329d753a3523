"""The pieces of the check, in the order of what they decide: whether anything runs, what is right, and what is slow."""

import shutil
import subprocess
import sys

import jax

from moe_jax.bench.measure import measure_ceiling
from moe_jax.gpu_check import models, timings
from moe_jax.gpu_check.processes import MY_TURN, Findings, Piece
from moe_jax.gpu_check.timings import ExpertsCase, published_rows
from moe_jax.kernels import trust
from moe_jax.kernels.backend import AUTO, INTERPRET, Kernels
from moe_jax.kernels.table import BACKENDS, REFERENCE, Kernel
from moe_jax.moe.config import MoEConfig
from moe_jax.quant.packed import FORMATS, Storage

_MODEL = "qwen3-30b-a3b"
_PLAIN, _FP8 = Storage("bfloat16"), Storage("fp8", FORMATS["fp8"].block)
# Attention's first projections: the inputs, each one's outputs, and how the publisher stores them.
_PROJECTIONS = {
    _MODEL: (2048, (4096, 512, 512), _PLAIN),
    "kimi-k2.5": (7168, (1536, 576), _PLAIN),
    "deepseek-v3": (7168, (1536, 576), _FP8),
}
_SANITIZED = "grouped_matmul-bfloat16-", "paged_attention-latent-"


def describe(choice: str) -> Findings:
    """The device and the versions, and the trials that its kernels have. With no GPU, `auto` is interpreted."""
    device = jax.devices()[0]
    kernels = Kernels(INTERPRET if choice == AUTO and device.platform == "cpu" else choice, device)
    ceiling, obstacles = measure_ceiling(), {name: kernels.obstacle(name) for name in BACKENDS}
    yield {
        "device": device.device_kind,
        "platform": " ".join(device.client.platform_version.split()),
        "versions": trust.versions(),
        "choice": kernels.choice,
        "kernels": str(kernels),
        "interpreted": kernels.target.interpret,
        "left_out": {name: why for name, why in obstacles.items() if why and BACKENDS[name].on_trial},
        "matmul_tflops": round(ceiling.flops / 1e12, 1),
        "read_gigabytes_per_second": round(ceiling.bandwidth / 1e9),
        "trials": list(_trials(kernels.choice)),
    }


def _trials(choice: str) -> dict[str, tuple[trust.Trial, Kernel]]:
    return {
        f"{trial.name}/{kernel.backend}": (trial, kernel)
        for trial, kernel in Kernels(choice, jax.devices()[0]).on_trial()
    }


def try_kernel(choice: str, name: str) -> Findings:
    trial, kernel = _trials(choice)[name]
    yield {"fault": trust.find_fault(trial, kernel, trial.dtype, spans_hosts=False)}


def sanitize(choice: str, name: str, tool: str) -> Findings:
    """A trial under NVIDIA's `compute-sanitizer`, which sees faults that leave the results right."""
    yield MY_TURN
    code = f"from {__name__} import _trials, trust; raise SystemExit(trust.compare(*_trials({choice!r})[{name!r}]))"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", code]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    yield {"fault": done.stdout[-1500:] or "It failed." if done.returncode else None}


def checks(choice: str, trials: list[str]) -> list[Piece]:
    """What is right or wrong at small sizes, however many pieces share the GPU."""
    return [
        *(Piece(f"trial/{name}", try_kernel, (choice, name)) for name in trials),
        *(Piece(f"model/{name}", models.compare_small, (name, choice)) for name in models.SMALL_MODELS),
    ]


def at_full_size(choice: str, trials: list[str]) -> list[list[Piece]]:
    """Stages, which run one after another. Whole models have their own, since each holds gigabytes while it waits."""
    rows = published_rows()
    each_format = [row for row in rows[:16] if row.tokens != 512]
    each_format += [row._replace(format="nvfp4", peer_microseconds=None) for row in each_format if row.format == "fp8"]
    lengths = {"equal": (4096,) * 32, "one-long": (32_768,) + (256,) * 31}
    sanitized = [[name for name in trials if name.startswith(start) and "backward" not in name] for start in _SANITIZED]
    serving = [
        Piece(f"steps/{_MODEL}", timings.steps, (choice, _MODEL)),
        *(
            Piece(f"decode/{_MODEL}/{name}", timings.decode, (name, _MODEL, 12, 64, 48))
            for name in dict.fromkeys((choice, REFERENCE))
        ),
    ]
    operations = [
        *(
            Piece(f"attention/{kind}/{name}", timings.decode_attention, (choice, *sizes, own))
            for kind, sizes in {"grouped": (32, 4, 128), "latent": (64, 1, 576)}.items()
            for name, own in lengths.items()
        ),
        Piece("attention/prompt", timings.training_attention, (choice, 8192, 32, 4, 128, False)),
        Piece("attention/training", timings.training_attention, (choice, 4096, 32, 4, 128, True)),
        *(
            Piece(f"linear/{model}/{tokens}", timings.dense, (choice, tokens, *sizes))
            for model, sizes in _PROJECTIONS.items()
            for tokens in (1, 64)
        ),
    ]
    training = [
        Piece("training/lora", timings.training, (choice, _MODEL, 1024, True)),
        Piece("training/full", timings.training, (choice, _MODEL, 1024, False)),
        *(
            Piece(f"{tool}/{name}", sanitize, (choice, name, tool))
            for tool in (("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ())
            for names in sanitized
            for name in names[:2]
        ),
    ]
    other_rows = [_experts(choice, row) for row in rows if row not in each_format]
    return [[_experts(choice, row) for row in each_format], serving, operations, training, other_rows]


def at_toy_size(choice: str) -> list[Piece]:
    """The same work, for an interpreter."""
    return [
        _experts(choice, ExpertsCase("toy", MoEConfig(128, 128, 4, 2), "fp8", 2, 4)),
        Piece("steps/grouped", timings.steps, (choice, "grouped")),
        Piece("decode/grouped", timings.decode, (choice, "grouped", 1, 1, 3)),
        Piece("attention/grouped", timings.decode_attention, (choice, 8, 1, 64, (70, 3))),
        Piece("attention/training", timings.training_attention, (choice, 128, 2, 1, 64, True)),
        Piece("linear/toy", timings.dense, (choice, 1, 128, (128,), _FP8)),
        Piece("training/lora", timings.training, (choice, "grouped", 16, True)),
    ]


def _experts(choice: str, row: ExpertsCase) -> Piece:
    return Piece(f"experts/{row.model}/{row.format}/{row.tokens}", timings.experts, (choice, row))
