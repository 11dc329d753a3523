"""Sums over the vocabulary, a few tokens at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax.models import scoring
from moe_jax.models.layers import TokenTable
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import WeightMaker
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.compiled import read_costs
from tests.helpers import GRANITE, assert_close, extra

SIZE, HIDDEN = 37, 8  # No layout divides this vocabulary.


@pytest.mark.parametrize("layout", ["dp2-tep2", *map(extra, ["single", "dep4", "fsdp2-tep2"])])
def test_a_divergence_and_its_gradients_are_those_of_the_whole_logits(layout, monkeypatch):
    monkeypatch.setattr(scoring, "SCORED_AT_ONCE", 4)
    maker = WeightMaker(Runtime(as_layout(layout), None, jnp.dtype("float32"), "xla", "auto", 64), nnx.Rngs(0))
    heads = [TokenTable(SIZE, HIDDEN, maker, is_head=True) for _ in range(2)]
    rng = np.random.default_rng(0)
    xs, weights = np.float32(rng.normal(size=(2, 3, 7, HIDDEN))), np.float32(rng.normal(size=(3, 7)))

    def in_chunks(heads, xs):
        logits = scoring.Logits(heads[0], xs[0], 2.0, None), scoring.Logits(heads[1], xs[1], 1.0, 1.5)
        return scoring.sum_over_vocabulary(
            lambda ids, p, q, weight: weight[:, None] * jnp.exp(p) * (p - q), logits, weights, temperature=0.7
        ).sum()

    def whole(heads, xs):
        first, second = (x @ head.weight[:SIZE].T for head, x in zip(heads, xs, strict=True))
        p, q = jax.nn.log_softmax(2 * first / 0.7), jax.nn.log_softmax(1.5 * jnp.tanh(second / 1.5) / 0.7)
        return (weights[..., None] * jnp.exp(p) * (p - q)).sum()

    found, wanted = (jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1)))(heads, xs)) for f in (in_chunks, whole))
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.slow
def test_the_heads_gradient_is_summed_over_the_ranks_once(monkeypatch):
    monkeypatch.setattr(scoring, "SCORED_AT_ONCE", 4)
    model = moe_jax.load(GRANITE, dtype="float32", layout="dep4", num_layers=1)
    head, x = model.embedding, jnp.ones((4, 20, 64))

    def total(head):
        return scoring.sum_over_vocabulary(lambda ids, p: p, [scoring.Logits(head, x, 1.0, None)]).sum()

    (collective,) = read_costs(jax.jit(jax.grad(total)).lower(head).compile().as_text(), 4, 4).collectives
    assert collective.nvlink_bytes == 2 * 3 / 4 * head.weight[...].nbytes
