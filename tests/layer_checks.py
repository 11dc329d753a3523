"""A layer and its gradients beside the oracle, for the tests of exchanges and of machines."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moe_jax import MoEConfig
from tests import oracle
from tests.helpers import arrays, assert_close, assign

CONFIG = MoEConfig(
    12, 8, 8, 2, scoring="sigmoid", selection_bias=True, shared_intermediate_size=8, router_bias=True, expert_bias=True
)


def check_layer(layer, x, masks, biases=(), place=jnp.asarray):
    """Output, routes, counts and every gradient, for each mask and then for each selection bias. One compilation."""
    config, pull = layer.config, np.random.default_rng(2).normal(size=x.shape).astype(np.float32)
    graph = nnx.graphdef(layer)

    @jax.jit
    def step(params, rest, x, mask):
        def loss(params, x):
            y, aux = nnx.merge(graph, params, rest)(x, mask=mask, return_aux=True)
            return (y * pull).sum(), (y, aux)

        return jax.grad(loss, (0, 1), has_aux=True)(params, x)

    flat = x.reshape(-1, config.hidden_size)
    for mask, bias in [(mask, None) for mask in masks] + [(masks[0], bias) for bias in biases]:
        if bias is not None:
            assign(layer.router.selection_bias, bias)
        poisoned = np.where(mask[..., None], x, np.nan).astype(np.float32)
        (grads, grad_x), (y, aux) = step(*nnx.state(layer, nnx.Param, ...), place(poisoned), mask)
        values = arrays(layer) | {"x": np.float64(flat)}

        def forward(values, mask=mask):
            return oracle.moe(config, values, values["x"], mask.ravel())

        wanted, ids = forward(values)
        assert_close(y, wanted.reshape(x.shape))
        np.testing.assert_array_equal(np.reshape(np.asarray(aux.ids), ids.shape), ids)
        np.testing.assert_array_equal(aux.counts, np.bincount(ids[ids >= 0], minlength=config.num_experts))
        ranks = ids[ids >= 0] * layer.layout.ep // config.num_experts
        np.testing.assert_array_equal(aux.rank_counts, np.bincount(ranks, minlength=layer.layout.ep))
        gradients = arrays(grads) | {"x": np.asarray(grad_x).reshape(flat.shape)}
        assert gradients.keys() == values.keys() - {"router.selection_bias"}
        oracle.check_gradients(lambda v, f=forward: (f(v)[0] * pull.reshape(flat.shape)).sum(), values, gradients)


def tokens(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)
