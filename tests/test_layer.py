"""The layer as a researcher uses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import Layout, MoE, MoEConfig, MoEJaxError, Routing
from tests import oracle
from tests.helpers import arrays, assert_close, make_layer

CONFIG = MoEConfig(12, 8, 8, 2)
X = np.random.default_rng(0).normal(size=(7, 12)).astype(np.float32)


class SoftmaxRouter(nnx.Module):
    """A caller's version of the default router, which knows nothing of the mask."""

    def __init__(self, weight):
        self.weight = nnx.Param(jnp.asarray(weight, jnp.float32))

    def __call__(self, x, *, mask):
        logits = x @ self.weight[...].T
        best, ids = jax.lax.top_k(logits, 2)
        return Routing(ids, jax.nn.softmax(best), logits)


@pytest.mark.parametrize("shape", [(12,), (0, 12), (1, 12), (2, 3, 1, 12)])
@pytest.mark.parametrize("layout", [None, "dep4"])
def test_any_leading_shape_works(shape, layout):
    layer, x = make_layer(CONFIG, layout=layout), np.resize(X, shape)
    y, aux = layer(x, return_aux=True)
    assert aux.ids.shape == aux.weights.shape == (*shape[:-1], 2)
    assert aux.logits.shape == aux.probs.shape == (*shape[:-1], 8)
    assert_close(y, oracle.moe(CONFIG, arrays(layer), x.reshape(-1, 12))[0].reshape(shape))


def test_aux_holds_the_routers_logits_and_probabilities():
    layer = make_layer(CONFIG)
    _, aux = layer(X, return_aux=True)
    logits = X @ arrays(layer)["router.weight"].T
    assert_close(aux.logits, logits)
    assert_close(aux.probs, [oracle.softmax(row) for row in logits])
    assert_close(aux.weights, oracle.route(CONFIG, logits)[1])


def test_weights_are_born_sharded_with_the_same_values_on_every_layout():
    layer = make_layer(CONFIG, layout="fsdp2-dtp2ep4")
    assert layer.experts.gate[...].addressable_shards[0].data.shape == (2, 4, 6)
    jax.tree.map(np.testing.assert_array_equal, arrays(layer), arrays(make_layer(CONFIG)))


def test_kernel_init_sees_one_matrix_as_inputs_by_outputs():
    layer = MoE(CONFIG, rngs=nnx.Rngs(0), kernel_init=lambda key, shape, dtype: jnp.full(shape, shape[0], dtype))
    assert (layer.experts.gate[...] == 12).all()
    assert (layer.experts.down[...] == 8).all()


@pytest.mark.parametrize(
    ("options", "stored", "computed"),
    [
        ({}, "float32", "float32"),
        ({"dtype": jnp.bfloat16}, "bfloat16", "bfloat16"),
        ({"dtype": "bfloat16", "param_dtype": "float32", "kernels": "interpret"}, "float32", "bfloat16"),
        ({"param_dtype": "bfloat16"}, "bfloat16", "float32"),
    ],
)
def test_types_follow_flax_and_routing_stays_float32(options, stored, computed):
    layer = make_layer(CONFIG, **options)
    y, aux = layer(X, return_aux=True)
    assert (layer.experts.up.dtype, y.dtype, aux.weights.dtype) == (stored, computed, "float32")
    wanted, ids = oracle.moe(CONFIG, arrays(layer), X)
    np.testing.assert_array_equal(aux.ids, ids)
    assert_close(y, wanted, 2e-2 if computed == "bfloat16" else 1e-5)
    assert jax.eval_shape(jax.grad(lambda layer: layer(X).sum()), layer).experts.up.dtype == stored


@pytest.mark.parametrize("explicit", [False, True])
def test_a_callers_router_gets_gradients_untouched_by_nan_padding(explicit):
    layout = Layout.from_mesh(jax.make_mesh((4,), ("x",)), ep="x") if explicit else "dep4"
    layer = make_layer(CONFIG, layout=layout, router=SoftmaxRouter(np.random.default_rng(1).normal(size=(8, 12))))
    x, mask = np.resize(X, (8, 12)), np.arange(8) != 2
    poisoned = np.where(mask[:, None], x, np.nan)
    with jax.set_mesh(layout.mesh if explicit else None):
        gradients = nnx.jit(nnx.grad(lambda layer: (layer(poisoned, mask=mask) ** 2).sum()))(layer)
    oracle.check_gradients(lambda w: (oracle.moe(CONFIG, w, x, mask)[0] ** 2).sum(), arrays(layer), arrays(gradients))


def test_a_callers_router_may_draw_random_numbers():
    class Noisy(nnx.Module):
        def __init__(self):
            self.rngs = nnx.Rngs(0)

        def __call__(self, x, *, mask):
            weights, ids = jax.lax.top_k(self.rngs.uniform((len(x), 8)), 2)
            return Routing(ids, weights)

    layer = make_layer(CONFIG, router=Noisy())
    first, second = (layer(X, return_aux=True)[1] for _ in range(2))
    assert first.logits is None
    assert (first.ids != second.ids).any()


@pytest.mark.parametrize("layout", ["single", "dep8"])
def test_replayed_routes_may_repeat_or_skip_experts(layout):
    layer = make_layer(CONFIG, layout=layout)
    routes = np.array([[3, 3], [3, 3], [-1, 3], [-1, -1], [7, 0], [3, -1], [3, 3]])
    y, aux = layer(X, routed_experts=routes, return_aux=True)
    np.testing.assert_array_equal(aux.ids, routes)
    assert_close(y, oracle.moe(CONFIG, arrays(layer), X, routes=routes)[0])
    gradients = nnx.jit(nnx.grad(lambda layer: layer(X, routed_experts=routes).sum()))(layer)
    oracle.check_gradients(lambda w: oracle.moe(CONFIG, w, X, routes=routes)[0].sum(), arrays(layer), arrays(gradients))


def test_a_traced_id_out_of_range_makes_only_its_own_token_nan():
    routes = np.tile([0, 1], (7, 1))
    routes[4, 1] = 8
    y = jax.jit(lambda layer, routes: layer(X, routed_experts=routes))(make_layer(CONFIG), routes)
    assert np.isnan(y).any(1).tolist() == [False] * 4 + [True] + [False] * 2


def test_a_one_device_layer_runs_under_a_callers_explicit_mesh():
    layer, x = make_layer(CONFIG), np.resize(X, (8, 12))
    wanted = oracle.moe(CONFIG, arrays(layer), x)[0]
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        assert_close(MoE(CONFIG, rngs=nnx.Rngs(0))(jax.device_put(x, jax.P("data"))), wanted)


def test_a_call_under_an_unrelated_mesh_points_to_from_mesh():
    layer = make_layer(CONFIG, layout="dep4")
    with jax.set_mesh(jax.make_mesh((4,), ("x",))), pytest.raises(MoEJaxError, match="Layout.from_mesh"):
        layer(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "dtp3"}, "cannot split intermediate_size = 8 over tp = 3 ranks. Choose tp from: 1, 2, 4, 8"),
        ({"layout": "dep2", "num_slots": 9}, "nearest valid counts are 8, 10, 12"),
        ({"layout": "dp128"}, "simulate_devices"),
        ({"layout": "tep4", "exchange": "all_to_all"}, "nothing to send under layout tep4.*dep4"),
        ({"exchange": "alltoall"}, "Did you mean 'all_to_all'"),
        ({"kernels": "pallas"}, "NVIDIA GPU"),
        ({"kernels": "palas"}, "Unknown kernels 'palas'. Did you mean 'pallas'"),
        ({"dtype": "int8"}, "Unsupported dtype 'int8'.*bfloat16"),
        ({"param_dtype": "bf16"}, "Unsupported param_dtype 'bf16'"),
        ({"layout": "dep4", "moe_max_num_tokens": 3}, "moe_max_num_tokens must be a whole number of at least 4"),
        ({"router": SoftmaxRouter}, "module instance"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(MoEJaxError, match=message):
        MoE(CONFIG, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(
    ("router", "inputs", "message"),
    [
        (None, {"x": X[:, :5]}, r"float32\[7, 5\], but must be floats of shape \[..., 12\]"),
        (None, {"x": X.astype(int)}, "must be floats"),
        (None, {"mask": np.ones(6)}, r"mask has shape \(6,\), but must have shape \(7,\)"),
        (None, {"routed_experts": np.zeros((7, 3), int)}, r"must have shape \(7, 2\)"),
        (None, {"routed_experts": np.full((7, 2), 8)}, "holds 8, but ids must be from -1 to 7"),
        (None, {"routed_experts": np.zeros((7, 2))}, "must hold integers"),
        (lambda x, mask: (x, x), {}, "must return a moe_jax.Routing"),
        (lambda x, mask: Routing(x, x), {}, r"router's ids has shape \(7, 12\)"),
        (lambda x, mask: Routing(jnp.int32(x[:, :2] > 0), x[:, :2]), {"routed_experts": [[0, 1]] * 7}, "logits"),
    ],
)
def test_bad_inputs_are_refused(router, inputs, message):
    with pytest.raises(MoEJaxError, match=message):
        make_layer(CONFIG, router=router)(**{"x": X} | inputs)
