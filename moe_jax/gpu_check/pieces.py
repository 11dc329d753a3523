"""The pieces of the check, in the order of what they decide: whether anything runs, what is right, and what is slow.

Operations and models at the published sizes are compared with the reference, and then timed beside it. Each compiles
before it asks for its turn on the GPU. An interpreter gets toy sizes, and its times mean nothing.
"""

import dataclasses
import functools
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax.bench.measure import measure_ceiling
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.gpu_check import models
from moe_jax.gpu_check.processes import MY_TURN, Findings, Piece
from moe_jax.kernels import grouped_matmul, router, trust
from moe_jax.kernels.backend import AUTO, INTERPRET, Kernels
from moe_jax.kernels.flash_attention import flash_attention
from moe_jax.kernels.flash_attention.cudnn import Cudnn
from moe_jax.kernels.grouped_matmul.trial import Q4_K, Q6_K, random_matrix
from moe_jax.kernels.linear import linears
from moe_jax.kernels.paged_attention import PagedBatch, Pages, Queries, Variant, paged_attention
from moe_jax.kernels.table import BACKENDS, REFERENCE, Kernel
from moe_jax.kernels.timing import normal, seconds_for
from moe_jax.kernels.trust import departure
from moe_jax.models.decoder import Model
from moe_jax.models.lora import add_lora
from moe_jax.moe.config import MoEConfig
from moe_jax.quant.packed import Storage
from moe_jax.quant.quantize import fp8_bytes, quantize_rows
from moe_jax.sizing.gpus import GPUS

_MODEL = "qwen3-30b-a3b"
_PLAIN, _FP8 = Storage("bfloat16"), Storage.usual("fp8")
_MIXES = {"q4_k_m": (Q4_K, Q4_K, Q6_K)}  # The gate, up and down projections.
# Attention's first projections: the inputs, each one's outputs, and how the publisher stores them.
_PROJECTIONS = {
    _MODEL: (2048, (4096, 512, 512), _PLAIN),
    "kimi-k2.5": (7168, (1536, 576), _PLAIN),
    "deepseek-v3": (7168, (1536, 576), _FP8),
}
_SANITIZED = "grouped_matmul-bfloat16-", "paged_attention-latent-"
_REPEATS = 20  # That must be alike to the bit. A race seldom gives the same wrong result each time.
_PAGE_SIZE = 32
TOKENS = (1, 64, 512, 8192)  # Over all ranks.
# For a model, its format and `ep`: microseconds on an H100 at each of those, with balanced routing and no exchange.
# Each is the least of TensorRT-LLM 1.3.0rc20, vLLM 0.24.0 and SGLang 0.5.14, as NVIDIA measured them for the tables of
# ai-dynamo/aiconfigurator (Apache 2.0).
_BEST_PEER = {
    ("qwen3-30b-a3b", "bfloat16", 1): (44.6, 424.0, 471.5, 1305.3),
    ("deepseek-v3", "fp8", 16): (43.2, 261.1, 287.0, 749.9),
    ("kimi-k2.5", "int4", 16): (33.0, 305.8, 533.4, 2502.8),
    ("gpt-oss-120b", "mxfp4", 1): (62.9, 689.1, 715.5, 2930.9),
    ("qwen3-30b-a3b", "fp8", 1): (31.0, 237.3, 268.1, 1325.0),
    ("qwen3-235b-a22b", "bfloat16", 8): (40.8, 231.0, 252.2, 596.8),
    ("kimi-k2", "fp8", 16): (45.0, 377.7, 403.8, 920.5),
    ("glm-5", "fp8", 32): (35.2, 128.5, 142.2, 371.0),
}


class Cost(NamedTuple):
    """The bytes that a stage moves, and its floating-point operations."""

    bytes: float
    flops: float = 0


class ExpertsCase(NamedTuple):
    """One rank's experts at one size, and the best peer's time. FP8 weights take FP8 activations."""

    model: str
    config: MoEConfig
    format: str
    ep: int
    tokens: int
    peer_microseconds: float | None = None

    @property
    def held(self) -> int:
        return self.config.num_experts // self.ep

    @property
    def storages(self) -> tuple[Storage, ...]:
        return _MIXES.get(self.format) or (Storage.usual(self.format),) * 3

    def routes(self) -> np.ndarray:
        """Each token takes one expert from each of `top_k` equal runs, and the tokens share out a run evenly."""
        run = self.config.num_experts // self.config.top_k
        within = np.arange(self.tokens) * max(run, self.tokens) // self.tokens % run
        return (within[:, None] + run * np.arange(self.config.top_k)).astype(np.int32)

    def costs(self) -> dict[str, Cost]:
        """Those of the first rank. Weights and rows count once, and padding not at all."""
        ids, hidden, width = self.routes(), self.config.hidden_size, self.config.intermediate_size
        own, fp8 = ids < self.held, self.format == "fp8"
        rows, weights = int(own.sum()), len(np.unique(ids[own])) * hidden * width
        gate, up, down = (weights * storage.bits / 8 for storage in self.storages)
        token, inner = (fp8_bytes(size) if fp8 else 2 * size for size in (hidden, width))
        spread, combine = (int(own.any(1).sum()) + rows) * token, (rows + self.tokens) * 2 * hidden
        rounding = self.tokens * (2 * hidden + token) + rows * (2 * width + inner) if fp8 else 0
        return {
            "gate and up": Cost(gate + up + rows * (token + 2 * width), 4 * rows * hidden * width),
            "down": Cost(down + rows * (inner + 2 * hidden), 2 * rows * hidden * width),
            "moving rows": Cost(spread + combine + rounding),
        }

    def bound_microseconds(self) -> float:
        gpu = GPUS["h100"]
        assert gpu.flops
        assert gpu.bandwidth
        flops = gpu.flops * (2 if self.format == "fp8" else 1)
        return 1e6 * sum(max(cost.bytes / gpu.bandwidth, cost.flops / flops) for cost in self.costs().values())


def published_rows() -> list[ExpertsCase]:
    return [
        ExpertsCase(model, open_source(model).config.moe, format, ep, tokens, microseconds)
        for (model, format, ep), times in _BEST_PEER.items()
        for tokens, microseconds in zip(TOKENS, times, strict=True)
    ]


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
    with_no_peer = {"fp8": "nvfp4", "bfloat16": "q4_k_m"}  # Each runs at the sizes of another format's rows.
    each_format += [
        row._replace(format=with_no_peer[row.format], peer_microseconds=None)
        for row in each_format
        if row.format in with_no_peer
    ]
    lengths = {"equal": (4096,) * 32, "one-long": (32_768,) + (256,) * 31}
    sanitized = [[name for name in trials if name.startswith(start) and "backward" not in name] for start in _SANITIZED]
    serving = [
        Piece(f"steps/{_MODEL}", steps, (choice, _MODEL)),
        *(
            Piece(f"decode/{_MODEL}/{name}", decode, (name, _MODEL, 12, 64, 48))
            for name in dict.fromkeys((choice, REFERENCE))
        ),
    ]
    operations = [
        *(
            Piece(f"attention/{kind}/{name}", decode_attention, (choice, *sizes, own))
            for kind, sizes in {"grouped": (32, 4, 128), "latent": (64, 1, 576)}.items()
            for name, own in lengths.items()
        ),
        Piece("attention/prompt", training_attention, (choice, 8192, 32, 4, 128, False)),
        Piece("attention/training", training_attention, (choice, 4096, 32, 4, 128, True)),
        *(
            Piece(f"linear/{model}/{tokens}", dense, (choice, tokens, *sizes))
            for model, sizes in _PROJECTIONS.items()
            for tokens in (1, 64)
        ),
        Piece(f"linear/{_MODEL}/int8/1", dense, (choice, 1, *_PROJECTIONS[_MODEL][:2], Storage.usual("int8"))),
    ]
    gradients = [
        Piece("training/lora", training, (choice, _MODEL, 1024, True)),
        Piece("training/full", training, (choice, _MODEL, 1024, False)),
        *(
            Piece(f"{tool}/{name}", sanitize, (choice, name, tool))
            for tool in (("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ())
            for names in sanitized
            for name in names[:2]
        ),
    ]
    other_rows = [_experts_piece(choice, row) for row in rows if row not in each_format]
    return [[_experts_piece(choice, row) for row in each_format], serving, operations, gradients, other_rows]


def at_toy_size(choice: str) -> list[Piece]:
    """The same work, for an interpreter."""
    return [
        _experts_piece(choice, ExpertsCase("toy", MoEConfig(128, 128, 4, 2), "fp8", 2, 4)),
        Piece("steps/grouped", steps, (choice, "grouped")),
        Piece("decode/grouped", decode, (choice, "grouped", 1, 1, 3)),
        Piece("attention/grouped", decode_attention, (choice, 8, 1, 64, (70, 3))),
        Piece("attention/training", training_attention, (choice, 128, 2, 1, 64, True)),
        Piece("linear/toy", dense, (choice, 1, 128, (128,), _FP8)),
        Piece("training/lora", training, (choice, "grouped", 16, True)),
    ]


def _experts_piece(choice: str, row: ExpertsCase) -> Piece:
    return Piece(f"experts/{row.model}/{row.format}/{row.tokens}", experts, (choice, row))


def _beside_the_reference(
    choice: str,
    run: Callable[..., Any],
    draw: Callable[[Any], tuple],
    *,
    copies: int = 8,
    precision: str = "bfloat16",
    **details: Any,
) -> Findings:
    """`run(kernels, *draw(seed))`.

    One program runs it on several `copies` of its inputs, since a launch from Python takes as long as a small kernel,
    and since one copy would stay in the L2 cache.
    """

    def compiled(name: str) -> Any:
        one = jax.jit(functools.partial(run, Kernels(name, jax.devices()[0])))
        return jax.jit(lambda sets: [one(*inputs) for inputs in sets]).lower([shapes] * copies).compile()

    interpreted = Kernels(choice, jax.devices()[0]).target.interpret
    shapes, (copies, repeats) = jax.eval_shape(draw, 0), (1, 1) if interpreted else (copies, _REPEATS)
    ours, reference, make = compiled(choice), compiled(REFERENCE), jax.jit(draw).lower(0).compile()
    yield MY_TURN
    sets = [make(seed) for seed in range(copies)]
    first = ours(sets)
    fault = departure(lambda: first[0], jax.device_get(reference(sets)[0]), np.dtype(precision))
    if not fault and not all(jax.tree.all(jax.tree.map(jnp.array_equal, first, ours(sets))) for _ in range(repeats)):
        fault = "its results differ from run to run"
    own, xla = (1e6 * seconds_for(functools.partial(one, sets), min(5, repeats)) / copies for one in (ours, reference))
    times = {"microseconds": own, "xla_microseconds": xla, **details}
    yield {name: value and round(value, 1) for name, value in times.items()} | {"fault": fault}


def experts(choice: str, row: ExpertsCase) -> Findings:
    """From the router's logits to the first rank's sums, as the peers were timed."""
    config, routes = row.config, row.routes()
    wide = row.held, config.intermediate_size, config.hidden_size

    def draw(seed: Any) -> tuple:
        mlp = [
            grouped_matmul.Projection(
                random_matrix(3 * seed + i, shape, row.storages[i]),
                normal(i, jnp.bfloat16, *shape[:2]) if config.expert_bias else None,
            )
            for i, shape in enumerate([wide, wide, (row.held, wide[2], wide[1])])
        ]
        return (
            mlp,
            normal(seed, jnp.bfloat16, row.tokens, config.hidden_size),
            jax.nn.one_hot(routes, config.num_experts).sum(1),
        )

    def run(kernels: Kernels, mlp: Any, x: jax.Array, logits: jax.Array) -> jax.Array:
        sizes = row.tokens, config.top_k, config.num_experts
        gate, *others = (projection.weight for projection in mlp)
        problem = grouped_matmul.problem_of(gate, *sizes, x.dtype, "fp8", config.expert_bias, config.activation, others)
        ids, weights = router.route(logits, None, router.Rule(config.top_k), kernels)
        rows, ids = quantize_rows(x) if problem.fp8_activations else x, jnp.where(ids < row.held, ids, -1)
        return grouped_matmul.expert_mlp(grouped_matmul.choose(problem, kernels, ""), rows, ids, weights, mlp)

    yield from _beside_the_reference(
        choice,
        run,
        draw,
        precision="float8_e4m3fn" if row.format == "fp8" else "bfloat16",
        h100_best_peer_microseconds=row.peer_microseconds,
        h100_bound_microseconds=row.bound_microseconds(),
    )


def decode_attention(choice: str, heads: int, kv_heads: int, dim: int, lengths: tuple[int, ...]) -> Findings:
    """With a `dim` of 576 it is latent."""
    variant, counts = Variant(dim**-0.5, value_dim=512 if dim == 576 else None), -(-np.array(lengths) // _PAGE_SIZE)
    pages = np.minimum(np.arange(counts.max()), counts[:, None] - 1) + (counts.cumsum() - counts)[:, None]

    def draw(seed: Any) -> tuple:
        keys, values = normal(seed, jnp.bfloat16, 2, int(counts.sum()) * _PAGE_SIZE, kv_heads, dim)
        kv_lens = jnp.array(lengths)
        batch = PagedBatch(jnp.array(pages), jnp.ones_like(kv_lens), kv_lens, _PAGE_SIZE, decode_only=True)
        queries = Queries(normal(seed, jnp.bfloat16, len(lengths), heads, dim))
        return queries, Pages(keys, None if variant.value_dim else values), batch

    def run(kernels: Kernels, *inputs: Any) -> jax.Array:
        return paged_attention(*inputs, variant=variant, kernels=kernels)

    yield from _beside_the_reference(choice, run, draw, copies=4)


def training_attention(choice: str, length: int, heads: int, kv_heads: int, dim: int, backward: bool) -> Findings:
    """One sequence's forward pass, or both passes. On a GPU, cuDNN's is timed too."""

    def draw(seed: Any) -> tuple:
        return tuple(
            normal(3 * seed + i, jnp.bfloat16, 1, length, n, dim) for i, n in enumerate((heads, kv_heads, kv_heads))
        )

    def passes(attend: Callable[..., jax.Array], *inputs: jax.Array) -> Any:
        return jax.vjp(attend, *inputs)[1](inputs[0]) if backward else attend(*inputs)

    def run(kernels: Kernels, *inputs: jax.Array) -> Any:
        one: Any = {"segments": jnp.zeros((1, length), jnp.int32), "real": jnp.ones((1, length), bool)}
        attend = functools.partial(flash_attention, **one, scale=dim**-0.5, kernels=kernels, contiguous=True)
        # A first query's gradient is exactly zero but for rounding, so a token's heads are compared with the others'.
        return jax.tree.map(lambda x: x.reshape(-1, 16 * x[0, 0].size), passes(attend, *inputs))

    yield from _beside_the_reference(choice, run, draw, copies=2)
    if jax.default_backend() == "gpu":
        cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=Cudnn.implementation)
        call = functools.partial(jax.jit(functools.partial(passes, cudnn)), *draw(0))
        yield {"cudnn_microseconds": round(1e6 * seconds_for(call), 1)}


def dense(choice: str, tokens: int, inputs: int, widths: tuple[int, ...], storage: Storage) -> Findings:
    def draw(seed: Any) -> tuple:
        weights = [random_matrix(seed + width, (width, inputs), storage) for width in widths]
        return normal(seed, jnp.bfloat16, tokens, inputs), weights

    yield from _beside_the_reference(choice, lambda kernels, x, weights: linears(x, weights, kernels, x.dtype), draw)


def _model(name: str, layers: int, choice: str) -> Model:
    if name in models.SMALL_MODELS:
        return models.small_model(name, choice)
    return models.random_model(dataclasses.replace(open_source(name).config, num_layers=layers), None, choice)


def steps(choice: str, name: str) -> Findings:
    """One layer, since in a deeper model rounding would send most tokens to other experts somewhere."""
    yield from models.compare_steps(_model(name, 1, choice), _model(name, 1, REFERENCE))


def decode(choice: str, name: str, layers: int, batch: int, tokens: int) -> Findings:
    """The engine's own loop, with its sampler. The first round compiles."""
    llm = LLM(_model(name, layers, choice), max_batch_size=batch, max_num_tokens=64, max_seq_len=64)
    for timed in (False, True):
        yield from [MY_TURN] * timed
        for size in sorted({1, batch}):
            llm.stats(reset=True)
            params = SamplingParams(max_tokens=tokens if timed else 2, ignore_eos=True)
            llm.generate([[i + 1] for i in range(size)], params)
            if timed:
                yield {"batch": size, "tokens_per_second": round(llm.stats().tokens_per_second, 1)}


def training(choice: str, name: str, length: int, lora: bool) -> Findings:
    """The gradient of two layers."""
    pair, wrt = [_model(name, 2, kernels) for kernels in (choice, REFERENCE)], nnx.LoRAParam if lora else nnx.Param
    for model in pair if lora else ():
        add_lora(model, targets=["attention", "experts"])
    yield models.compare_gradients(pair[0], pair[1], length, wrt)
    tokens = np.random.default_rng(0).integers(pair[0].config.vocab_size, size=(1, length))
    calls = [functools.partial(models.gradient, model, tokens, None, wrt) for model in pair]
    calls[1]()  # It was compiled only to replay routes.
    yield MY_TURN
    own, reference = (round(1e3 * seconds_for(call, 1), 1) for call in calls)
    yield {"milliseconds": own, "xla_milliseconds": reference}
