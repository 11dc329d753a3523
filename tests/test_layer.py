"""The layer as a researcher uses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax import Layout, MoE, MoEConfig, MoEJaxError, Routing
from moe_jax.moe.routing import Router
from tests import oracle
from tests.helpers import arrays, assert_close, extra, make_layer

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


def test_a_subclass_of_the_built_in_router_gets_zeros_for_padding():
    seen = []

    class Watching(Router):
        def __call__(self, x, *, mask):
            seen.append(np.asarray(x))
            return super().__call__(x, mask=mask)

    layer, mask = make_layer(CONFIG), np.arange(7) != 2
    layer.router.__class__ = Watching
    y = layer(np.where(mask[:, None], X, np.nan), mask=mask)
    np.testing.assert_array_equal(seen, [np.where(mask[:, None], X, 0)])
    assert_close(y, oracle.moe(CONFIG, arrays(layer), X, mask)[0])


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


class SquaringRouter(SoftmaxRouter):
    """Its weights follow no `MoEConfig`."""

    def __call__(self, x, *, mask):
        routing = super().__call__(x, mask=mask)
        return routing._replace(weights=routing.weights**2)


def test_replay_gives_a_callers_router_its_own_weights_or_is_refused():
    weight = np.random.default_rng(1).normal(size=(8, 12))
    layer = make_layer(CONFIG, router=SquaringRouter(weight))
    ids, weights = oracle.route(CONFIG, X @ weight.T)
    assert_close(layer(X, routed_experts=ids[:, ::-1], return_aux=True)[1].weights, weights[:, ::-1] ** 2)
    ids[4] = (ids[4] + 1) % 8
    with pytest.raises(MoEJaxError, match="Give the router a routed_experts keyword"):
        layer(X, routed_experts=ids)
    y = jax.jit(lambda layer: layer(X, routed_experts=ids))(layer)
    assert np.isnan(y).any(1).tolist() == [False] * 4 + [True] + [False] * 2

    layer.router = SoftmaxRouter(weight)  # This one follows the config.
    assert_close(layer(X, routed_experts=ids), oracle.moe(CONFIG, arrays(layer), X, routes=ids)[0])


def test_a_router_that_takes_routed_experts_weights_them_itself():
    def router(x, *, mask, routed_experts=None):
        return Routing(routed_experts, routed_experts / 8)

    routes = np.tile([5, 2], (7, 1))
    aux = make_layer(CONFIG, router=router)(X, routed_experts=routes, return_aux=True)[1]
    assert aux.weights.tolist() == [[5 / 8, 2 / 8]] * 7


def test_a_disabled_expert_in_replayed_routes_is_skipped():
    layer = make_layer(CONFIG)
    layer.router.disable_experts([3, 7])
    routes = np.array([[3, 7], [3, 3], [-1, 3], [3, 1], [0, 7], [1, 2], [-1, 0]])
    wanted = np.where(np.isin(routes, [3, 7]), -1, routes)
    y, aux = layer(X, routed_experts=routes, return_aux=True)
    np.testing.assert_array_equal(aux.ids, wanted)
    assert_close(y, oracle.moe(CONFIG, arrays(layer), X, routes=wanted)[0])


def test_a_traced_mask_of_numbers_works_unless_it_is_additive():
    layer, keep = make_layer(CONFIG), np.arange(7) < 5
    run = jax.jit(lambda layer, mask: layer(X, mask=mask))
    assert_close(run(layer, np.float32(keep)), oracle.moe(CONFIG, arrays(layer), X, keep)[0])
    assert np.isnan(run(layer, np.float32(np.where(keep, 0, -np.inf)))).all()


def test_one_renormalised_choice_warns_that_the_router_cannot_learn(recwarn):
    make_layer(MoEConfig(12, 8, 8, 1, renormalize=False))
    assert not recwarn
    with pytest.warns(UserWarning, match="no gradient.*renormalize=False"):
        make_layer(MoEConfig(12, 8, 8, 1))


@pytest.mark.parametrize(
    "options", [{}, extra({"layout": "dep4"}), extra({"layout": "ttp2ep2", "moe_max_num_tokens": 4})]
)
def test_the_unsorted_kernels_have_forward_and_second_derivatives(options):
    config = MoEConfig(12, 8, 8, 2, expert_bias=True, shared_intermediate_size=4) if options else CONFIG
    layer, direction = make_layer(config, kernels="unsorted", **options), np.float32(X[::-1])

    @jax.jit
    def derivatives(layer):
        def loss(t):
            return (layer(X + t * direction) ** 2).sum()

        value, slope = jax.jvp(loss, (0.0,), (1.0,))
        return value, slope, jax.grad(jax.grad(loss))(0.0)

    step = 1e-4
    behind, here, ahead = (
        (oracle.moe(config, arrays(layer), X + t * np.float64(direction))[0] ** 2).sum() for t in (-step, 0, step)
    )
    wanted = here, (ahead - behind) / (2 * step), (ahead - 2 * here + behind) / step**2
    np.testing.assert_allclose(derivatives(layer), wanted, rtol=1e-3)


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
        ({"layout": "dep4", "exchange": "all_to_all", "kernels": "unsorted"}, "cannot use exchange='all_to_all'"),
        ({"layout": "tep4", "exchange": "balanced"}, "'balanced' has nothing to send under layout tep4.*dep4"),
        ({"layout": "dep4", "exchange": "balanced", "kernels": "unsorted"}, "cannot use exchange='balanced'"),
        ({"exchange": "alltoall"}, "Did you mean 'all_to_all'"),
        ({"kernels": "triton"}, "NVIDIA GPU"),
        ({"kernels": "tritn"}, "Unknown kernels 'tritn'. Did you mean 'triton'"),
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
        (None, {"mask": [0, 0, 0, 0, 0, 0, -np.inf]}, "mask holds -inf.*additive"),
        (None, {"mask": [0, 0, 0, 0, 0, 0, -10_000]}, "mask holds -10000"),
        (None, {"mask": np.zeros(7)}, "floats that are all 0"),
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
