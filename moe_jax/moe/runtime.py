"""`Runtime`: how a layer or a model runs, as against what it computes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.errors import MoEJaxError, check_choice, check_count, suggest
from moe_jax.kernels.backend import Kernels, read_choice
from moe_jax.sharding import Layout, Partition
from moe_jax.sharding.hosts import compile_alike
from moe_jax.sharding.partition import check_machines

DTYPES = ("bfloat16", "float16", "float32")
EXCHANGES = ("auto", "all_to_all", "allgather", "balanced")
SPLITS = ("auto", "level", "whole", "even")
ACTIVATIONS = ("fp8",)  # Besides None, which keeps the compute type.
DEFAULT_MAX_NUM_TOKENS = 16_384


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How a layer runs: the checked options of `MoE` that change at most its rounding. It is static under `jit`."""

    layout: Layout
    dtype: np.dtype | None
    param_dtype: np.dtype
    kernels_choice: str
    exchange: str
    moe_max_num_tokens: int
    replica_split: str = "auto"
    activations: str | None = None

    def __post_init__(self) -> None:
        check_choice("exchange", self.exchange, EXCHANGES)
        check_choice("replica_split", self.replica_split, SPLITS)
        if self.activations is not None:
            check_choice("activations", self.activations, ACTIVATIONS)
        partition = self.partition
        sends_rows = self.exchange in ("all_to_all", "balanced")
        if sends_rows and partition.size("senders") < partition.size("replica"):
            raise MoEJaxError(
                f"exchange={self.exchange!r} has nothing to send under layout {self.layout}, where every rank already "
                "holds every token. Use exchange='auto', or layout "
                f"{dataclasses.replace(self.layout, attention_dp=True)}."
            )
        check_count("moe_max_num_tokens", self.moe_max_num_tokens, minimum=partition.size("senders"))
        read_choice(self.kernels_choice)
        if sends_rows and self.any_derivative:
            raise MoEJaxError(
                f"kernels={self.kernels_choice!r} cannot use exchange={self.exchange!r}. Use exchange='auto'."
            )

    def check_devices(self) -> None:
        """Refuse too few devices, or kernels that cannot run on them."""
        if self.partition.spans_hosts:
            compile_alike(self.layout.mesh)
        _ = self.kernels
        check_machines(self.layout)

    @property
    def any_derivative(self) -> bool:
        return read_choice(self.kernels_choice).any_derivative

    @property
    def partition(self) -> Partition:
        return Partition(self.layout)

    @property
    def kernels(self) -> Kernels:
        return Kernels(self.kernels_choice, self.partition.device, self.partition.spans_hosts)


DEFAULT_RUNTIME = Runtime(Layout(), None, np.dtype("float32"), "auto", "auto", DEFAULT_MAX_NUM_TOKENS)


def as_dtype(name: str, value: DTypeLike) -> np.dtype:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in DTYPES:
        raise MoEJaxError(f"Unsupported {name} {value if dtype is None else dtype.name!r}. {suggest(value, DTYPES)}")
    return dtype


class Chunks(NamedTuple):
    """How a rank's tokens are chunked: `rounds` rounds, each of `together` chunks of `tokens` tokens."""

    rounds: int
    together: int
    tokens: int


def plan_chunks(tokens_per_rank: int, runtime: Runtime) -> Chunks:
    """The fewest chunks whose receive buffer stays within `moe_max_num_tokens` rows.

    The buffer has room for every sender's padded tokens, however few are real. Shapes alone decide this, so every
    rank runs the same collectives. Where tokens travel, chunks run in pairs: one travels while the other is computed.
    """
    senders = runtime.partition.size("senders")
    count = -(-tokens_per_rank // (runtime.moe_max_num_tokens // senders))
    together = 2 if count > 1 and senders > 1 else 1
    rounds = -(-count // together)
    return Chunks(rounds, together, -(-tokens_per_rank // (rounds * together)))


def received_rows(tokens_per_rank: int, runtime: Runtime) -> int:
    return runtime.partition.size("senders") * plan_chunks(tokens_per_rank, runtime).tokens


def map_rounds(fn: Callable[..., Array], chunks: Chunks, *arrays: Array) -> Array:
    """`fn(*arrays)`, computed a round at a time. `fn` must treat rows independently; padding is 0, False or -1."""
    if chunks.rounds == chunks.together == 1:
        return fn(*arrays)
    rounds = [_cut(x, chunks.rounds, chunks.together * chunks.tokens) for x in arrays]
    # Without the checkpoint, the backward pass would keep every round's buffers.
    out = lax.map(lambda rows: jax.checkpoint(fn, prevent_cse=False)(*rows), rounds)
    return lax.collapse(out, 0, 2)[: len(arrays[0])]


def scan_chunks[S](fn: Callable[..., tuple[S, Array]], chunks: Chunks, state: S, *arrays: Array) -> tuple[S, Array]:
    """As `map_rounds`, but a chunk at a time, for an `fn(state, *arrays)` that also returns its next state."""
    if (count := chunks.rounds * chunks.together) == 1:
        return fn(state, *arrays)
    state, out = lax.scan(lambda state, rows: fn(state, *rows), state, [_cut(x, count, chunks.tokens) for x in arrays])
    return state, lax.collapse(out, 0, 2)[: len(arrays[0])]


def _cut(x: Array, count: int, size: int) -> Array:
    fill = -1 if jnp.issubdtype(x.dtype, jnp.integer) else 0
    padded = jnp.pad(x, [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
    return padded.reshape(count, size, *x.shape[1:])
