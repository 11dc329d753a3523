"""Causal attention within packed documents, with no cache. The GPU kernels store no scores, forward or backward."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import MOST_TIMED_HEADS, Workload, normal, size_class
from moe_jax.kernels.trust import Logarithm, Trial

_QUERY_BLOCK = 256
_LARGEST_MASK = 2**27  # Pairs of a query and a key. At 16 bits each, 256 MiB: two rows of 8,192 tokens.


class FlashInputs(NamedTuple):
    """The array arguments of `flash_attention`."""

    q: Float[Array, "batch length heads dim"]
    k: Float[Array, "batch length kv_heads dim"]
    v: Float[Array, "batch length kv_heads value_dim"]
    segments: Shaped[Array, "batch length"]
    real: Bool[Array, "batch length"]
    sinks: Float[Array, " heads"] | None


class FlashOptions(NamedTuple):
    """The arguments of `flash_attention` that are not arrays."""

    scale: float
    window: int | None
    contiguous: bool


class Attended(NamedTuple):
    """A forward pass's results. `lse` is the log-sum-exp of a query's scaled scores and its sink."""

    out: Float[Array, "batch length heads value_dim"]
    lse: Float[Array, "batch length heads"]

    def along(self, grad_out: Array) -> Float[Array, "batch length heads"]:
        """Each query's `out . grad_out`, which the softmax's gradient takes from that of every weight."""
        return (self.out.astype(jnp.float32) * grad_out).sum(-1)


class FlashProblem(NamedTuple):
    """All that decides which kernel runs, and its tiles. The forward and the backward pass are picked separately.

    Attributes:
        sinks: Whether there are any.
        long: Whether the batch is too large for a mask of every query and key.
    """

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: np.dtype
    backward: bool = False
    sinks: bool = False
    long: bool = False


type Gradients = tuple[Array, Array, Array]  # Of q, k and v.


class FlashAttention(Kernel):
    """The interface of the forward and the backward pass."""

    differentiable: ClassVar[bool] = False  # Whether JAX can differentiate `forward` itself.
    runs_both_passes: ClassVar[bool] = False  # Whether its gradient needs its own forward pass, in `both_passes`.

    def forward(self, inputs: FlashInputs, settings: FlashOptions) -> Attended:
        raise NotImplementedError

    def backward(self, inputs: FlashInputs, settings: FlashOptions, attended: Attended, grad_out: Array) -> Gradients:
        """`attended` may have come from another backend."""
        raise NotImplementedError

    def both_passes(self, inputs: FlashInputs, settings: FlashOptions) -> tuple[Array, Callable[[Array], Gradients]]:
        """As `jax.vjp`: the output, and a pytree that is called with the output's gradient."""
        raise NotImplementedError


class Xla(FlashAttention):
    """A block of queries at a time against every key, so memory is linear in the length."""

    differentiable = True

    def forward(self, inputs: FlashInputs, settings: FlashOptions) -> Attended:
        def attend_row(q: Array, k: Array, v: Array, segments: Array, real: Array) -> Attended:
            sees = functools.partial(visible_keys, segments, real, settings.window)
            return attend_masked(q, k, v, inputs.sinks, settings.scale, sees, jnp.arange(len(q)))

        return jax.vmap(attend_row)(inputs.q, inputs.k, inputs.v, inputs.segments, inputs.real)

    def backward(self, inputs: FlashInputs, settings: FlashOptions, attended: Attended, grad_out: Array) -> Gradients:
        def output(q: Array, k: Array, v: Array) -> Array:
            return self.forward(inputs._replace(q=q, k=k, v=v), settings).out

        return jax.vjp(output, inputs.q, inputs.k, inputs.v)[1](grad_out)


def visible_keys(
    segments: Shaped[Array, " length"], real: Bool[Array, " length"], window: int | None, query: Int[Array, ""]
) -> Bool[Array, " length"]:
    """The keys that the query at one index sees. Padding sees itself, so that no softmax is over nothing."""
    key = jnp.arange(len(segments))
    earlier = key < query if window is None else (key < query) & (key > query - window)
    return earlier & (segments == segments[query]) & real | (key == query)


def attend_masked(
    q: Float[Array, "length heads dim"],
    k: Float[Array, "length kv_heads dim"],
    v: Float[Array, "length kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    scale: float,
    sees: Callable[[Any], Bool[Array, " length"]],
    about_queries: Any,
) -> Attended:
    """One row of the batch, under any mask: `sees` makes a query's from that query's part of `about_queries`."""
    length, kv_heads, dim = k.shape

    @jax.checkpoint  # The backward pass computes a block's scores again.
    def one_query(args: tuple[Array, Any]) -> Attended:
        heads, about = args
        scores = einsum("hgd,khd->hgk", heads.reshape(kv_heads, -1, dim), k) * scale
        scores = jnp.where(sees(about), scores, -jnp.inf)
        if sinks is not None:
            scores = jnp.concatenate([scores, sinks.reshape(kv_heads, -1, 1).astype(jnp.float32)], -1)
        weights = jax.nn.softmax(scores)[..., :length].astype(v.dtype)
        out = einsum("hgk,khd->hgd", weights, v).astype(v.dtype)
        return Attended(out.reshape(len(heads), -1), jax.nn.logsumexp(scores, -1).ravel())

    return lax.map(one_query, (q, about_queries), batch_size=_QUERY_BLOCK)


@jax.named_scope("flash_attention")
def flash_attention(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads value_dim"],
    segments: Shaped[Array, "batch length"],
    real: Bool[Array, "batch length"],
    sinks: Float[Array, " heads"] | None = None,
    *,
    scale: float,
    kernels: Kernels,
    window: int | None = None,
    contiguous: bool = False,
    return_lse: bool = False,
) -> Any:
    """`[batch, length, heads, value_dim]`: each token attends to itself and to the earlier tokens of its document.

    Args:
        segments: The tokens of a row that have equal values are one document, wherever they lie.
        real: False for padding, which nothing else sees. Its own results are finite, and depend on the backend.
        sinks: A head's sink joins its softmax as one more score, with no value.
        scale: Multiplies the scores.
        window: A query sees only this many indices of its row, its own included.
        contiguous: A promise that nothing lies between a document's tokens, which saves the GPU kernels a sort.
        return_lse: Also return each query's float32 log-sum-exp, `[batch, length, heads]`, with its sink counted.
            The GPU kernels then have no gradient.
    """
    inputs, settings = FlashInputs(q, k, v, segments, real, sinks), FlashOptions(scale, window, contiguous)
    kernel = _pick(kernels, settings, inputs, backward=False)
    if return_lse:
        return kernel.forward(inputs, settings)
    return kernel.forward(inputs, settings).out if kernel.differentiable else _attend(kernels, settings, inputs)


def _pick(kernels: Kernels, settings: FlashOptions, inputs: FlashInputs, *, backward: bool) -> FlashAttention:
    (batch, length, heads, dim), (kv_heads, value_dim) = inputs.q.shape, inputs.v.shape[2:]
    long = backward and batch * length**2 > _LARGEST_MASK  # No forward kernel cares, so all lengths share a trial.
    problem = FlashProblem(heads, kv_heads, dim, value_dim, inputs.q.dtype, backward, inputs.sinks is not None, long)
    return kernels.pick(trial_for(problem), problem.dtype, problem, workload_for(problem, settings, length, kernels))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernels: Kernels, settings: FlashOptions, inputs: FlashInputs) -> Array:
    return _pick(kernels, settings, inputs, backward=False).forward(inputs, settings).out


def _forward(kernels: Kernels, settings: FlashOptions, inputs: FlashInputs) -> tuple[Array, Any]:
    if (kernel := _pick(kernels, settings, inputs, backward=True)).runs_both_passes:
        return kernel.both_passes(inputs, settings)
    attended = _pick(kernels, settings, inputs, backward=False).forward(inputs, settings)
    return attended.out, (inputs, attended)


def _backward(kernels: Kernels, settings: FlashOptions, saved: Any, grad_out: Array) -> tuple[FlashInputs]:
    if callable(saved):  # From `both_passes`, which has no sinks.
        return (FlashInputs._make([*saved(grad_out), None, None, None]),)
    inputs, attended = saved
    grad_q, grad_k, grad_v = _pick(kernels, settings, inputs, backward=True).backward(
        inputs, settings, attended, grad_out
    )
    grad_sinks = None
    if inputs.sinks is not None:
        # Raising a sink by `d` scales a query's output by `1 - d * weight`.
        weights = jnp.exp(inputs.sinks.astype(jnp.float32) - attended.lse)
        grad_sinks = -(weights * attended.along(grad_out)).sum((0, 1)).astype(inputs.sinks.dtype)
    return (FlashInputs._make([grad_q, grad_k, grad_v, None, None, grad_sinks]),)


_attend.defvjp(_forward, _backward)


def workload_for(problem: FlashProblem, settings: FlashOptions, length: int, kernels: Kernels) -> Workload:
    """One document. The backward pass is timed with a forward pass, since some backends have only the two together."""
    timed, dtype = size_class(length), problem.dtype
    length = min(timed, MOST_TIMED_HEADS // problem.heads) // 8 * 8

    def inputs(seed: Array) -> tuple[FlashInputs, Array]:
        q = normal(4 * seed, dtype, 1, length, problem.heads, problem.dim)
        k = normal(4 * seed + 1, dtype, 1, length, problem.kv_heads, problem.dim)
        v = normal(4 * seed + 2, dtype, 1, length, problem.kv_heads, problem.value_dim)
        sinks = jnp.ones(problem.heads) if problem.sinks else None
        grad_out = normal(4 * seed + 3, dtype, 1, length, problem.heads, problem.value_dim)
        return FlashInputs(q, k, v, jnp.zeros((1, length), jnp.int32), jnp.ones((1, length), bool), sinks), grad_out

    def run(kernel: FlashAttention, _: tuple, drawn: tuple[FlashInputs, Array]) -> Any:
        (inputs, grad_out), options = drawn, FlashOptions(problem.dim**-0.5, settings.window, settings.contiguous)
        if not problem.backward:
            return kernel.forward(inputs, options).out[0]
        attended = _pick(kernels.by_rules_alone(), options, inputs, backward=False).forward(inputs, options)
        # As in the trial, a row is several tokens of one head.
        grads = kernel.backward(inputs, options, attended, grad_out)
        return [grad.swapaxes(1, 2).reshape(-1, 8 * grad.shape[3]) for grad in grads]

    case = trial_for(problem).case + f"-sees{settings.window}" * bool(settings.window)
    return Workload("flash_attention", case, timed, dtype, problem, run, inputs)


@functools.cache
def trial_for(problem: FlashProblem) -> Trial:
    heads = f"{problem.heads}x{problem.dim}-{problem.kv_heads}x{problem.value_dim}"
    case = f"{heads}-{'backward' if problem.backward else 'forward'}"
    case += "-sinks" * problem.sinks + "-long" * problem.long
    return Trial("flash_attention", case, functools.partial(_trial, problem), problem, problem.dtype.name)


def _trial(problem: FlashProblem, kernel: FlashAttention, dtype: np.dtype) -> tuple:
    """Tiles do not depend on the length, so a few blocks with a problem's heads will do."""
    rng = np.random.default_rng(0)
    # One row is a single document. In the other, documents start inside blocks, one resumes, and padding follows.
    segments = np.stack([np.full(500, 0), np.repeat([3, 1, 3, 2, -1], [70, 200, 30, 180, 20])]).astype(np.int32)

    def draw(heads: int, dim: int) -> Array:
        return jnp.asarray(rng.normal(size=(*segments.shape, heads, dim)), dtype)

    q, grad_out = draw(problem.heads, problem.dim), draw(problem.heads, problem.value_dim)
    k, v = draw(problem.kv_heads, problem.dim), draw(problem.kv_heads, problem.value_dim)
    sinks = jnp.asarray(rng.normal(2, size=problem.heads), jnp.float32) if problem.sinks else None
    inputs = FlashInputs(q, k, v, jnp.asarray(segments), jnp.asarray(segments >= 0), sinks)
    settings = FlashOptions(problem.dim**-0.5, window=400, contiguous=False)
    if not problem.backward:
        out, lse = jax.jit(kernel.forward, static_argnums=1)(inputs, settings)
        return out, Logarithm(lse)
    attended = jax.jit(Xla().forward, static_argnums=1)(inputs, settings)
    grads = jax.jit(kernel.backward, static_argnums=1)(inputs, settings, attended, grad_out)
    # The gradient of a query that sees one or two keys can nearly cancel, so a row is ten tokens of one head.
    return tuple(grad.swapaxes(1, 2).reshape(-1, 10 * grad.shape[3]) for grad in grads)


# The widths of Qwen3, gpt-oss, DeepSeek-V3 and GLM-5, with a few of their heads.
_SIZES = {"grouped": (8, 2, 128, 128), "narrow": (8, 1, 64, 64), "latent": (2, 2, 192, 128), "wide": (2, 2, 256, 256)}
TRIALS = {
    name + suffix: trial_for(FlashProblem(*sizes, jnp.dtype(jnp.bfloat16), backward, sinks=name == "narrow"))
    for name, sizes in _SIZES.items()
    for suffix, backward in (("", False), ("-backward", True))
}
