"""The gated delta rule and its convolution, against a loop over tokens in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.gated_delta import DeltaInputs, over_sequence
from moe_jax.kernels.paged_attention import PagedBatch
from moe_jax.kernels.paged_attention.batch import locate_tokens
from moe_jax.models.mixers.context import Paged
from moe_jax.models.mixers.linear_attention import convolve
from tests import oracle
from tests.helpers import assert_close, extra, kernels_of

HEADS, KEY_DIM, VALUE_DIM = 2, 12, 40
# For each rule: the decays of a head, and whether there is a beta.
RULES = {"gated_delta": (1, True), "kda": (KEY_DIM, True), "mamba2": (1, False)}


def random_tokens(count, rule, same_key=False):
    """The first head forgets slowly. The second now and then forgets everything."""
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, count, HEADS, KEY_DIM))
    k = np.broadcast_to(k[:1], k.shape) if same_key else k
    log_decay = -rng.random((count, HEADS, RULES[rule][0])) * 0.02
    log_decay[::9, 1, ::2] = -3000
    beta = rng.uniform(0.98 if same_key else 0, 1, (count, HEADS))
    unit = k / np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.normal(size=(count, HEADS, VALUE_DIM))
    return jax.tree.map(np.float32, DeltaInputs(q, unit, v, log_decay, beta if RULES[rule][1] else None))


def token_by_token(tokens, memory=0.0):
    memory, out = memory + np.zeros((HEADS, KEY_DIM, VALUE_DIM)), []
    for i, (q, k, v, log_decay) in enumerate(zip(*map(np.float64, tokens[:4]), strict=True)):
        memory = memory * np.exp(log_decay)[:, :, None]
        added = v if tokens.beta is None else tokens.beta[i, :, None] * (v - np.einsum("hk,hkv->hv", k, memory))
        memory = memory + np.einsum("hk,hv->hkv", k, added)
        out.append(np.einsum("hk,hkv->hv", q, memory))
    return np.array(out), memory


def part(tokens, start, stop):
    return jax.tree.map(lambda x: x[start:stop], tokens)


@pytest.mark.parametrize("kernel", kernels_of("gated_delta"))
@pytest.mark.parametrize(
    ("rule", "lens", "dtype", "tolerance"),
    [
        (rule, *case) if i == j else extra(rule, *case)
        for i, rule in enumerate(RULES)
        for j, case in enumerate(
            [([1, 33, 2, 0], "bfloat16", 3e-2), ([70, 1, 17, 0], "float32", 1e-5), ([1, 1, 1, 0], "float32", 1e-5)]
        )
    ],
)
def test_a_step_updates_only_the_slots_that_it_is_to_store(kernel, rule, lens, dtype, tolerance):
    lens, cached, slots = np.array([lens, [0, 3, 8, 0], [4, 0, 2, -1]], np.int32)
    decode_only = lens.max() == 1
    tokens = random_tokens(4 if decode_only else 96, rule)
    tokens = DeltaInputs(*(x.astype(jnp.dtype(dtype)) for x in tokens[:3]), *tokens[3:])
    pool = np.full((5, HEADS, KEY_DIM, VALUE_DIM), np.nan, np.float32)
    pool[[0, 2]] = np.random.default_rng(1).normal(size=pool[:2].shape)
    batch = PagedBatch(lens[:, None], lens, lens + cached, 1, bool(decode_only))
    out, updated = jax.jit(kernel.update)(tokens, pool, slots, batch, slots != 2)
    for end, length, slot, past in zip(lens.cumsum()[:3], lens, slots, cached, strict=False):
        wanted, memory = token_by_token(part(tokens, end - length, end), pool[slot] if past else 0.0)
        assert_close(out[end - length : end], wanted, tolerance)
        assert_close(updated[slot], pool[slot] if slot == 2 else memory, tolerance)
    assert np.isnan(updated[1]).all()
    assert np.isnan(updated[3]).all()


@pytest.mark.parametrize(
    ("rule", "same_key"), [("gated_delta", True), ("kda", False), extra("gated_delta", False), extra("mamba2", False)]
)
def test_a_whole_sequence_starts_afresh_at_each_mark_and_has_the_right_gradient(rule, same_key):
    tokens, bounds = random_tokens(150, rule, same_key), [0, 64, 71, 150]
    starts, pull = np.isin(np.arange(150), bounds), np.random.default_rng(1).normal(size=(150, HEADS, VALUE_DIM))

    def wanted(values):
        pieces = (part(tokens._replace(**values), *pair) for pair in itertools.pairwise(bounds))
        return np.concatenate([token_by_token(piece)[0] for piece in pieces])

    out, back = jax.vjp(jax.jit(lambda tokens: over_sequence(tokens, starts)), tokens)
    assert_close(out, wanted(tokens._asdict()))
    if not same_key:  # With one key, the decay's gradient is lost in the differences' rounding.
        values = {name: np.float64(x) for name, x in tokens._asdict().items() if x is not None}
        (found,) = back(np.float32(pull))
        gradients = {name: getattr(found, name) for name in values}
        oracle.check_gradients(lambda v: (wanted(v) * pull).sum(), values, gradients)


def test_the_convolution_goes_on_from_step_to_step_however_short():
    rng = np.random.default_rng(0)
    x, taps = np.float32(rng.normal(size=(2, 9, 1, 1))), np.float32(rng.normal(size=(4, 1, 1)))
    wanted = [np.convolve(own.ravel(), taps.ravel()[::-1])[:9] for own in x]
    pool, done, slots = np.full((3, 1, 3, 1), np.nan, np.float32), np.zeros(3, np.int32), np.array([2, 0, -1])
    for lens in np.array([[1, 5, 0], [2, 1, 0], [1, 1, 0], [5, 2, 0]], np.int32):
        new = [slice(start, start + length) for start, length in zip(done[:2], lens, strict=False)]
        packed = np.concatenate([x[0, new[0]], x[1, new[1]], np.zeros((1, 1, 1), np.float32)])
        done = done + lens
        batch = PagedBatch(jnp.asarray(lens[:, None]), lens, done, 1, decode_only=bool(lens.max() == 1))
        context = Paged(*locate_tokens(batch, len(packed)), batch, slots)
        out, pool = jax.jit(convolve)(context, packed, taps, pool)
        assert_close(out.ravel()[:-1], np.concatenate([wanted[0][new[0]], wanted[1][new[1]]]))
