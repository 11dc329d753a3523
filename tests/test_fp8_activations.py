"""`activations="fp8"`, against an oracle with the same rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import MoEConfig, MoEJaxError
from moe_jax.moe.weights import PackedWeight, sharding_metadata
from moe_jax.quant.packed import expand
from moe_jax.quant.quantize import quantize, quantize_rows
from tests import oracle
from tests.helpers import FIXTURES, TRITON, arrays, expected, extra, greedy, make_layer, variables

CONFIG = MoEConfig(160, 136, 8, 2, shared_intermediate_size=24)  # Each width ends in a partial block.
X = np.random.default_rng(0).normal(size=(24, 160)).astype(np.float32)


def layer_and_weights(packed, **options):
    """With `packed`, every matrix but the router's is FP8."""
    layer = make_layer(CONFIG, **options)
    weights = arrays(layer)
    for path, variable in variables(layer).items() if packed else []:
        owner, name = path.split(".")
        if owner != "router":
            matrices = [quantize(matrix, "fp8") for matrix in weights[path].reshape(-1, *variable.shape[-2:])]
            stored = jax.tree.map(lambda *parts: np.stack(parts), *matrices) if owner == "experts" else matrices[0]
            metadata = sharding_metadata(layer.runtime.partition, variable.dims)
            held = PackedWeight(jax.device_put(stored, variable.get_value().sharding), **metadata)
            setattr(getattr(layer, owner), name, held)
            weights[path] = oracle.unpack(stored)
    return layer, weights


def rounded_moe(weights, x, packed):
    """The router sees `x` itself. The routed experts see it rounded, and FP8 matrices see every input rounded."""
    for_weights = oracle.through_fp8 if packed else np.asarray

    def mlp(owner, index, token):
        gate, up, down = (weights[f"{owner}.{name}"][index] for name in ("gate", "up", "down"))
        return down @ for_weights(oracle.activate("silu", gate @ token, up @ token))

    routes = zip(x, *oracle.route(CONFIG, x @ weights["router.weight"].T), strict=True)
    return np.array(
        [
            mlp("shared_experts", ..., for_weights(token))
            + sum(share * mlp("experts", e, oracle.through_fp8(token)) for e, share in zip(ids, shares, strict=True))
            for token, ids, shares in routes
        ]
    )


def test_rows_are_rounded_block_by_block():
    x = X * np.logspace(-6, 6, 160, dtype=np.float32)
    x[0], x[1, 3] = 0, np.nan
    values = np.asarray(jax.jit(lambda x: expand(quantize_rows(x), jnp.float32))(x))
    np.testing.assert_allclose(values, oracle.through_fp8(x), rtol=1e-6)
    assert np.isnan(values).sum() == 128


@pytest.mark.parametrize(
    ("packed", "options"),
    [
        (True, {}),
        (False, {"layout": "dep4", "exchange": "allgather"}),
        (True, {"layout": "dep4", "exchange": "all_to_all", "moe_max_num_tokens": 12}),
        extra(True, {"kernels": TRITON, "layout": "dep2", "exchange": "all_to_all"}),
        extra(True, {"layout": "dep4", "exchange": "balanced"}),
        extra(False, {"layout": "dep4", "exchange": "balanced"}),
        extra(True, {"kernels": TRITON, "layout": "dep2", "exchange": "balanced"}),
        extra(True, {"kernels": "xla", "layout": "dep4", "exchange": "allgather"}),
    ],
)
def test_the_layer_equals_the_oracle(packed, options):
    layer, weights = layer_and_weights(packed, activations="fp8", **options)
    wanted = rounded_moe(weights, X, packed)
    errors = np.abs(layer(X) - wanted).max(1) / np.abs(wanted).max()
    # Where float32 puts a value on the other side of a rounding boundary, its token is a little off.
    assert np.sort(errors)[-3] < 1e-5
    assert errors.max() < 1e-2
    assert np.abs(wanted - oracle.moe(CONFIG, weights, X)[0]).max(1).min() > 1e-3 * np.abs(wanted).max()


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["all_to_all", extra("balanced")])
def test_its_gradient_is_that_of_the_layer_without_it(exchange):
    layer, weights = layer_and_weights(False, activations="fp8", layout="dep2", exchange=exchange)
    pull = np.random.default_rng(1).normal(size=X.shape)
    grads, grad_x = jax.jit(jax.grad(lambda layer, x: (layer(x) * pull).sum(), (0, 1)))(layer, X)
    gradients = {name: arrays(grads)[name] for name in ("experts.up", "router.weight")} | {"x": grad_x}
    oracle.check_gradients(
        lambda v: (oracle.moe(CONFIG, v, v["x"])[0] * pull).sum(), weights | {"x": np.float64(X)}, gradients
    )


@pytest.mark.slow
def test_an_fp8_checkpoint_stays_close_and_the_engine_agrees_with_the_model():
    model, wanted = (
        moe_jax.load(FIXTURES / "deepseek_v3_fp8", dtype="float32", activations="fp8"),
        expected("deepseek_v3_fp8"),
    )
    logits = np.asarray(model(wanted["input_ids"]))
    assert 1e-4 < np.median(np.abs(logits - wanted["logits"])) / np.abs(wanted["logits"]).max() < 0.03
    outputs = moe_jax.LLM(model, max_num_tokens=64, max_batch_size=2).generate(wanted["input_ids"], greedy(1))
    assert [output.token_ids[0] for output in outputs] == logits[:, -1].argmax(1).tolist()


def test_a_width_that_cannot_be_packed_is_refused():
    with pytest.raises(MoEJaxError, match="activations='fp8' .* a width of 6"):
        make_layer(MoEConfig(6, 8, 4, 2), activations="fp8")(np.zeros((1, 6), np.float32))
