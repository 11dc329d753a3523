"""The search for scales, and what calibration measures for it."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint.calibration import _of_products
from moe_jax.checkpoint.load import Loader, LoadOptions, make_runtime
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import sites
from moe_jax.quant.packed import Packed
from moe_jax.quant.quantize import Importance, quantize
from tests import oracle
from tests.helpers import CHECKPOINTS, FIXTURES, GRANITE, arrays, assert_close, extra, variables

WEIGHTS = (np.random.default_rng(0).standard_t(6, (96, 256)) / 50).astype(np.float32)
DOCUMENTS = np.random.default_rng(0).integers(3, 97, (3, 40)).tolist()


def least_error(groups, importance, bits):
    """By trying 2,000 scales of either sign for each group."""
    half = 2 ** (bits - 1)
    steps = np.linspace(0.6 * half, 1.4 * half, 1000)
    scales = (np.abs(groups).max(1) / np.concatenate([steps, -steps])[:, None])[..., None]
    return (importance * (np.rint(groups / scales).clip(-half, half - 1) * scales - groups) ** 2).sum(2).min(0).sum()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_search_is_near_an_exhaustive_one(is_weighted):
    matrix = WEIGHTS[:16]
    importance = np.random.default_rng(1).lognormal(0, 1 * is_weighted, 256).astype(np.float32)
    error = (importance * (oracle.unpack(quantize(matrix, "int4", Importance(importance))) - matrix) ** 2).sum()
    assert error < 1.08 * least_error(matrix.reshape(-1, 32), np.tile(importance, 16).reshape(-1, 32), 4)


@pytest.mark.parametrize(
    ("format", "dtype"), [("int4", "float32"), ("int4", "bfloat16"), ("int8", "float32"), ("fp8", "float32")]
)
def test_packing_what_was_packed_and_expanded_changes_nothing(format, dtype):
    matrix = WEIGHTS * np.float32([1, 1e-20, 1e20] * 32)[:, None] ** (format != "fp8")
    matrix[0, :32], matrix[3, 1:32], matrix[6, :32] = 0, 0, 0.3
    importance = np.random.default_rng(1).lognormal(0, 2, 256).astype(np.float32)
    values = oracle.unpack(quantize(matrix, format, Importance(importance)))
    assert (np.abs(values - matrix) <= 0.35 * np.abs(matrix).max(1, keepdims=True)).all()
    expanded = values.astype(jnp.dtype(dtype))
    np.testing.assert_array_equal(oracle.unpack(quantize(expanded, format)).astype(expanded.dtype), expanded)
    if (format, dtype) == ("int4", "float32"):
        np.testing.assert_array_equal(oracle.unpack(quantize(expanded, format, correlated()[0])), expanded)


@functools.cache
def correlated():
    """The importance that some correlated inputs give, and others like them."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(6000, 256)) + rng.normal(size=(6000, 16)) @ rng.normal(size=(16, 256)) / 2
    return _of_products(x[:5000].T @ x[:5000], np.array(5000)), x[5000:]


def test_feedback_halves_the_error_on_other_inputs_with_the_same_correlations():
    importance, x = correlated()
    alone, in_order = (oracle.unpack(quantize(WEIGHTS, "int4", own)) - WEIGHTS for own in (None, importance))
    assert ((in_order @ x.T) ** 2).sum() < 0.5 * ((alone @ x.T) ** 2).sum()


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_group(format, value):
    matrix = WEIGHTS[:2].copy()
    matrix[1, 40] = value
    with np.errstate(invalid="ignore"):
        spoilt = ~np.isfinite(oracle.unpack(quantize(matrix, format)))
    assert np.flatnonzero(spoilt).tolist() == list(range(256 + 32, 256 + 64))


def importance_in(folder, documents=DOCUMENTS):
    source, options = open_source(folder), LoadOptions(quantize="int8", calibration=documents, dtype="float32")
    loader = Loader(source, make_runtime(source, options), options)
    return loader.calibrate(), loader.model


def test_importance_follows_each_inputs_mean_square():
    found, _ = importance_in(GRANITE)
    model = moe_jax.load(GRANITE, dtype="float32")
    weights, ids = arrays(model), np.array(DOCUMENTS)
    streams, (_, aux) = np.float64(model.hidden_states(ids)).reshape(3, 120, 64), model(ids, return_aux=True)

    def check(actual, rows, tokens=120):
        squares = (rows**2).sum(0)
        assert_close(actual**2, squares / squares.mean() + max(0.01, 4 / tokens), 1e-4)

    def normed(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * weights[name]

    check(found["layers.1.attention.k.weight"].weights, normed(streams[1], "layers.1.attention_norm.weight"))
    check(found["embedding.weight"].weights, normed(streams[2], "norm.weight"))
    # With no update from its experts, a block's output is what their norm is given.
    down = model.layers[1].moe.experts.down
    down[...] = jnp.zeros_like(down[...])
    x = normed(np.float64(model.hidden_states(ids)[2]).reshape(120, 64), "layers.1.mlp_norm.weight")
    # The cost of the errors that are left after feedback is that of the weights' errors under the covariance.
    costs, feedback = found["layers.1.moe.experts.up"]
    carried, products = np.linalg.inv(np.eye(64) + feedback), x.T @ x / (x**2).sum(0).mean()
    wanted = np.where(np.eye(64), products + 0.05, products * 0.8 * 120 / (120 + 64))
    assert_close(carried * costs @ carried.T, wanted, 1e-4)
    chosen, shares = (np.asarray(array[:, :, 1]).reshape(120, -1) for array in (aux.ids, aux.weights))
    for expert in np.unique(chosen):
        share = (shares * (chosen == expert)).sum(1, keepdims=True)
        gate, up = (x @ weights[f"layers.1.moe.experts.{name}"][expert].T for name in ("gate", "up"))
        inner = oracle.activate("silu", gate, up)
        check(found["layers.1.moe.experts.down"].weights[expert], share * inner, (chosen == expert).sum())


@pytest.fixture
def unpacked(monkeypatch):
    """Some families' test weights are too narrow for a group."""
    monkeypatch.setattr("moe_jax.checkpoint.skeleton.Site.pack", lambda *_: None)


@pytest.mark.slow
def test_a_latent_spaces_up_is_calibrated_on_what_the_routed_experts_give_it(unpacked):
    found, _ = importance_in(FIXTURES / "nemotron_h")
    model = moe_jax.load(FIXTURES / "nemotron_h", dtype="float32")
    # This block has no mixer, so with no shared expert its update is `up` times that input.
    shared, up = model.layers[3].moe.shared_experts.down, model.layers[3].moe.latent.up
    shared[...] = jnp.zeros_like(shared[...])
    streams = np.float64(model.hidden_states(np.array(DOCUMENTS)))
    inputs = np.linalg.lstsq(np.float64(up[...]), (streams[4] - streams[3]).reshape(120, -1).T)[0]
    squares = (inputs**2).sum(1)
    assert_close(found["layers.3.moe.latent.up"].weights ** 2, squares / squares.mean() + 4 / 120, 1e-4)


_FEW = ("glm_5_2", "qwen3_next")
_PLAIN = [name for name in CHECKPOINTS if not name.endswith(("fp8", "fp4", "int4"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name in _FEW else extra(name) for name in _PLAIN])
def test_every_packed_weight_of_a_family_is_calibrated(name, unpacked):
    found, model = importance_in(FIXTURES / name)
    wanted = {site.path: site.variable.shape for site in sites(model) if site.kind in ("experts", "dense", "head")}
    assert found.keys() == {path for path in wanted if not path.startswith("vision.")}
    for path, (weights, feedback) in found.items():
        assert weights.shape == (*wanted[path][: -2 if feedback is None else 0], wanted[path][-1])
        assert 0 < weights.min() < weights.max()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp2-tep2", extra("tep2")])
def test_calibration_from_a_file_on_any_layout_gives_the_weights_that_suit_it(layout, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps({"token_ids": ids}) + "\n" for ids in DOCUMENTS))
    options = {"quantize": "int4-all", "dtype": "float32"}
    model = moe_jax.load(GRANITE, calibration=file, layout=layout, num_slots=10, **options)
    plain, (importance, _) = arrays(moe_jax.load(GRANITE, dtype="float32")), importance_in(GRANITE)
    slots = np.asarray(model.layers[0].moe.slots["slot_to_expert"][...])
    packed = {path: value for path, one in variables(model).items() if isinstance(value := one.get_value(), Packed)}
    assert packed.keys() == importance.keys()
    for path, weight in packed.items():
        values, (weights, feedback) = oracle.unpack(weight), importance[path]
        block = 1, 64 if path == "embedding.weight" else 32
        for slot, expert in enumerate(slots) if values.ndim == 3 else [(..., ...)]:
            matrix, own = np.float32(plain[path][expert]), weights[expert] if weights.ndim == 2 else weights
            wanted = oracle.unpack(quantize(matrix, weight.format, Importance(own, feedback), block))
            np.testing.assert_array_equal(values[slot][: len(wanted)], wanted)
        assert (wanted != oracle.unpack(quantize(matrix, weight.format, block=block))).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": None}, "with quantize 'int4', 'int4-all' or 'int8'"),
        ({"quantize": "fp8"}, "with quantize 'int4', 'int4-all' or 'int8'"),
        ({"random_weights": True}, "a checkpoint's own weights"),
        ({"calibration": "Some text, not a file."}, "which is not there. Texts go in a list"),
        ({"calibration": "word " * 2000}, "which is not there. Texts go in a list"),
        ({"calibration": []}, "no document of two tokens or more"),
        ({"calibration": [""]}, "no document of two tokens or more"),
        ({"calibration": ["a", 3]}, r"calibration\[1\] must be a text or a list of token ids"),
        ({"calibration": [[1, 259]]}, "not from 0 to 258"),
        ({"calibration": {"text": "a"}}, "a file's name or a list of texts, not a dict"),
    ],
)
def test_bad_calibration_is_refused(options, message):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.load(GRANITE, **{"quantize": "int4", "calibration": ["Some text"]} | options)
