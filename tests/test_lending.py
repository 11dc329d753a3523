"""The `balanced` exchange: its plan, its results beside the one-device layer's, and when `auto` takes it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from moe_jax import LLM, Layout, MoE, MoEConfig, MoEJaxError, balance, load, train
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import fill_randomly, pack_chosen, place
from moe_jax.moe import exchange_choice, lending_choice, lending_plan
from moe_jax.moe.layer import step_of
from moe_jax.moe.weights import ShapesOnly
from moe_jax.quant.packed import Storage
from tests.helpers import (
    FIXTURES,
    GRANITE,
    arrays,
    assert_close,
    assign,
    expected,
    extra,
    greedy,
    make_layer,
    storage_of,
    tokens_of,
    variables,
)

# [texts, steps, layers, experts]: how many of a step's 512 tokens chose each of Granite's 32 experts.
COUNTS = np.load(FIXTURES / "granite-1b/routing.npz")["512"].astype(np.int32)
CONFIG = MoEConfig(16, 8, 32, 8, shared_intermediate_size=8, expert_bias=True)
HEIGHT = 16


@functools.partial(jax.jit, static_argnums=1)
def planned(counts, most_rows):
    """For each rank: its pool's slots, its tiles, and the runs of its rows, its loans and their gradients."""
    plan = lending_plan.plan_loans(counts.sum(0).reshape(len(counts), -1))

    def of_rank(rank):
        runs = lending_plan.loan_runs(plan, rank), lending_plan.return_runs(plan, rank)
        tiles = lending_plan.tiles_for(plan.sizes[rank], most_rows, HEIGHT)
        return tiles, lending_plan.row_runs(plan, counts, rank, HEIGHT), *runs

    return jax.vmap(of_rank)(jnp.arange(len(counts)))


def carried(buffers, into, runs):
    """`into` after an all-to-all. Both ends must agree on each run, and no two may write one row."""
    (sent, received), into = runs, into.copy()
    np.testing.assert_array_equal(np.array(sent)[::-1], np.swapaxes(received, 1, 2))
    for sender, peer, run in zip(*sent.size.nonzero(), strict=True):
        start, size, there = (field[sender, peer, run] for field in sent)
        np.testing.assert_array_equal(into[peer, there : there + size], np.full(size, -1), strict=True)
        into[peer, there : there + size] = buffers[sender][start : start + size]
    return into


def check_plan(counts, most_rows):
    """Carry the plan out in NumPy, with each row and each expert's weights standing as the number of its slot."""
    ranks, held = len(counts), counts.shape[1] // len(counts)
    tiles, rows, loans, returns = jax.device_get(planned(counts, most_rows))
    own = np.arange(ranks * held).reshape(ranks, held)
    arrived = carried([np.repeat(own.ravel(), row) for row in counts], np.full(tiles.pairing.pair.shape, -1), rows)
    pools = carried(own, np.concatenate([own, np.full_like(own, -1)], 1), loans)
    weights = np.take_along_axis(pools, tiles.expert, 1).repeat(HEIGHT, 1)
    is_read = (tiles.pairing.pair >= 0) & (np.arange(arrived.shape[1]) < HEIGHT * tiles.occupied[:, None])
    np.testing.assert_array_equal(arrived, np.where(is_read, weights, -1))
    np.testing.assert_array_equal(np.bincount(arrived[is_read], minlength=own.size), counts.sum(0))
    assert np.ptp(is_read.sum(1)) <= 1
    assert np.ptp(tiles.occupied) <= 2 * held
    home = carried(pools, np.full((ranks, lending_plan.most_loans(ranks, held)), -1), returns)
    for rank, back in enumerate(home):
        assert sorted(back[back >= 0]) == sorted(slot for slot in pools[:, held:].ravel() if slot in own[rank])


@pytest.mark.parametrize("ranks", [8, 16])
def test_the_plan_gives_every_rank_the_same_rows_and_each_row_its_experts_weights(ranks):
    rng, nothing = np.random.default_rng(0), np.zeros((ranks, 32), np.int32)
    real = [COUNTS[text, :ranks, layer] for text in range(3) for layer in range(0, 24, 4)]
    same = [nothing + 512 * np.isin(range(32), ids) for ids in ([0], [31], range(8), range(3, 32, 4))]
    empty_ranks = [counts * (np.arange(ranks) % 5 == 2)[:, None] for counts in (real[0], *same)]
    few = [rng.poisson(rng.exponential(mean, 32), nothing.shape) for mean in (0.02, 0.2, 5) for _ in range(5)]
    for counts in (*real, *same, *empty_ranks, *few, nothing, nothing + 128):
        check_plan(counts.astype(np.int32), 512 * 8)


@jax.jit
def step(params, rest, x, mask, ids):
    def loss(params, x):
        y, aux = nnx.merge(*rest, params)(x, mask=mask, routed_experts=ids, return_aux=True)
        return (y * jnp.cos(jnp.arange(y.size).reshape(y.shape))).sum(), (y, aux.rank_counts)

    return jax.grad(loss, (0, 1), has_aux=True)(params, x)


def results(layer, mask, ids):
    """The output and every gradient, by name, and the rows that each rank multiplied."""
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    x = np.random.default_rng(0).normal(size=(len(ids), layer.config.hidden_size)).astype(np.float32)
    (grads, grad_x), (y, rank_counts) = step(params, (graph, rest), np.where(mask[:, None], x, np.nan), mask, ids)
    return arrays(grads) | {"x": np.asarray(grad_x), "y": np.asarray(y)}, np.asarray(rank_counts)


def routings():
    """Masks and ids for 512 tokens: Granite's counts, every token to the same experts, empty ranks, and no tokens."""
    index, order = np.arange(512), np.random.default_rng(0).permutation(512)
    real = [np.repeat(np.arange(32), COUNTS[text, 0, 8 * text]).reshape(8, 512).T[order] for text in range(3)]
    same = [np.tile(ids, (512, 1)) for ids in (range(8), range(24, 32), [5] + [-1] * 7)]
    cases = [(index >= 0, ids) for ids in real + same] + [
        ((index < 3) | (index > 470), ids) for ids in (real[0], *same)
    ]
    return [*cases, (index < 0, real[0])]


def check_beside_one_device(layer, alone, spread=1):
    """`spread` is the most by which the rows of one machine's ranks may differ: one for each chunk."""
    slots, peers = balance.placement_of(layer).slot_to_expert[0], exchange_choice.count_peers(layer.runtime.partition)
    for mask, ids in routings():
        (found, rank_counts), (wanted, _) = results(layer, mask, ids), results(alone, mask, ids)
        assert found.keys() == wanted.keys()
        for name, value in wanted.items():
            assert_close(found[name], value[slots] if name.startswith("experts") else value)
        np.testing.assert_equal(results(layer, mask, ids)[0], found)
        by_machine, routed = rank_counts.reshape(-1, peers), ids[mask[:, None] & (ids >= 0)]
        assert np.ptp(by_machine, axis=1).max() <= spread
        assert by_machine.sum() == len(routed)
        if len(slots) == 32:
            at_home = np.bincount(routed * len(by_machine) // 32, minlength=len(by_machine))
            np.testing.assert_array_equal(by_machine.sum(1), at_home)


@pytest.fixture(scope="module")
def alone():
    return make_layer(CONFIG)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(ep=8),
        pytest.param(Layout(ep=16, ranks_per_machine=8), marks=pytest.mark.slow),
        extra(Layout(ep=16)),
        extra(Layout(ep=32)),
        extra(Layout(ep=2)),
        extra(Layout(fsdp=2, ep=4)),
        extra(Layout(tp=2)),
        extra(Layout(ep=2, ranks_per_machine=1)),
    ],
    ids=lambda layout: f"{layout}-in-{layout.ranks_per_machine}s",
)
def test_ranks_multiply_equal_rows_and_results_equal_the_one_device_layers(layout, alone):
    check_beside_one_device(make_layer(CONFIG, layout=layout, exchange="balanced"), alone, spread=layout.fsdp)


@pytest.mark.slow
def test_chunks_and_cut_experts_over_the_ragged_collective_that_gpus_use(alone, as_on_gpus, caplog):
    layer = make_layer(CONFIG, layout="dtp2ep4", exchange="balanced", moe_max_num_tokens=200)
    check_beside_one_device(layer, alone, spread=3)
    assert [size.runs for sizes in exchange_choice._checked.values() for size in sizes] == [16]
    assert "failed its check" not in caplog.text


@pytest.mark.matrix
def test_a_callers_explicit_mesh_with_its_axes_out_of_order(alone):
    mesh = jax.make_mesh((2, 2, 2), ("a", "b", "c"))
    layout = Layout.from_mesh(mesh, ep=("a", "c", "b"), ranks_per_machine=4)
    check_beside_one_device(make_layer(CONFIG, layout=layout, exchange="balanced"), alone)


@pytest.mark.matrix
def test_the_triton_kernels():
    config, (mask, ids) = dataclasses.replace(CONFIG, num_experts=4, top_k=2), routings()[0]
    layers = make_layer(config, layout="dep2", exchange="balanced", kernels="interpret"), make_layer(config)
    found, wanted = (results(layer, mask[:24], np.sort(ids[:24, :2] % [2, 1] + [0, 2]))[0] for layer in layers)
    for name, value in wanted.items():
        assert_close(found[name], value)


@pytest.mark.matrix
def test_float32_weights_are_lent_in_the_compute_type_and_get_float32_gradients(alone):
    layer = make_layer(CONFIG, layout="dep4", exchange="balanced", dtype="bfloat16", param_dtype="float32")
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    mask, ids = routings()[0]
    lowered = step.lower(params, (graph, rest), np.zeros((512, 16), np.float32), mask, ids)
    assert lowered.out_info[0][0]["experts"]["up"].dtype == np.float32
    assert "tensor<16x8x16xbf16>" in lowered.as_text()
    assert "tensor<16x8x16xf32>" not in lowered.as_text()
    found, wanted = (results(one, mask, ids)[0] for one in (layer, alone))
    for name, value in wanted.items():
        assert_close(found[name], value, 3e-2)


def packed_with_adapters(storage, **options):
    """Its weights are the same on every layout."""
    layer = MoE(MoEConfig(64, 32, 32, 8, expert_bias=True), rngs=ShapesOnly(), **options)
    pack_chosen(layer, layer.runtime, [(f"experts.{name}", storage) for name in ("gate", "up", "down")])
    fill_randomly(place(layer))
    train.add_lora(layer, 2, targets="experts")
    for path, variable in variables(layer).items():
        if path.endswith((".b", "bias")):
            assign(variable, np.random.default_rng(1).normal(0, 0.2, variable.shape))
    return layer


@pytest.mark.parametrize(
    "storage",
    [
        pytest.param("int4", marks=pytest.mark.slow),
        *map(extra, ["Q5_K", "nvfp4", "fp8-32x32", Storage("int4", (1, 32), reordered=True)]),
    ],
    ids=str,
)
def test_packed_experts_and_their_adapters_are_lent_and_replicas_level_the_machines(storage, as_on_gpus):
    layer = packed_with_adapters(storage_of(storage), layout=Layout(ep=4, ranks_per_machine=2), exchange="balanced")
    mask, ids = routings()[3]  # Every token goes to the first rank's eight experts.
    balance.apply(layer, balance.plan(np.bincount(ids.ravel(), minlength=32), 48, 4, ranks_per_machine=2))
    check_beside_one_device(layer, packed_with_adapters(storage_of(storage)))
    assert results(layer, mask, ids)[1] == pytest.approx([1024] * 4, rel=0.02)


def test_the_backward_pass_keeps_no_pool():
    layer = place(MoE(MoEConfig(24, 40, 28, 2), layout="dep4", exchange="balanced", rngs=ShapesOnly()))
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def kept(params, rest, x):
        return jax.vjp(lambda params: nnx.merge(graph, params, rest)(x), params)[1]

    shapes = [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(kept, params, rest, jnp.zeros((8, 24))))]
    assert sorted(shape for shape in shapes if {24, 40} <= set(shape)) == [(28, 24, 40), (28, 40, 24), (28, 40, 24)]


@pytest.mark.parametrize(
    ("model", "layout", "tokens", "options", "lends"),
    [
        ("qwen3-30b-a3b", "dep8", 4096, {}, True),
        ("qwen3-30b-a3b", "dep8", 4096, {"param_dtype": "float32"}, True),
        ("qwen3-30b-a3b", "dep8", 512, {}, False),  # Moving the weights would take longer than the wait that it saves.
        ("qwen3-30b-a3b", "dep8", 4096, {"num_slots": 144}, False),
        ("qwen3-30b-a3b", "dep8", 4096, {"exchange": "all_to_all"}, False),
        ("qwen3-30b-a3b", "tep8", 4096, {}, False),
        ("kimi-k2.5", "dep16", 32, {}, False),
        ("kimi-k2.5", "dep16", 32, {"exchange": "balanced"}, True),
        ("kimi-k2.5", "dep16", 4096, {}, True),
    ],
)
def test_auto_lends_in_large_steps_that_no_replicas_level(model, layout, tokens, options, lends):
    layout = dataclasses.replace(Layout.parse(layout), ranks_per_machine=8)
    layer = MoE(open_source(model).config.moe, layout=layout, dtype="bfloat16", rngs=ShapesOnly(), **options)
    assert lending_choice.lends(layer.runtime, step_of(layer, tokens)) == lends


@pytest.mark.parametrize("ranks", [2, 4, 8, 16])
def test_the_imbalance_that_auto_expects_is_granites(ranks):
    loads = COUNTS.sum(1).reshape(-1, ranks, 32 // ranks).sum(2)
    real = (loads.max(1) / loads.mean(1)).mean()
    assert lending_choice.typical_imbalance(ranks, 32, 8) - 1 == pytest.approx(real - 1, rel=0.2)


@pytest.mark.matrix
def test_a_ragged_all_to_all_that_sends_only_one_run_to_a_peer_is_not_used(alone, as_on_gpus, monkeypatch, caplog):
    def first_runs(x, out, starts, sizes, targets, received, works=jax.lax.ragged_all_to_all, **options):
        is_first = jnp.arange(len(sizes)) % (len(sizes) // 2) == 0
        return works(x, out, starts, sizes * is_first, targets, received * is_first, **options)

    monkeypatch.setattr(jax.lax, "ragged_all_to_all", first_runs)
    check_beside_one_device(make_layer(CONFIG, layout="dep2", exchange="balanced"), alone)
    assert caplog.text.count("The ragged all-to-all failed its check") == 1


@pytest.mark.slow
def test_an_engine_generates_the_same_tokens_and_reports_level_ranks():
    wanted = expected("granite")
    llm = LLM(GRANITE, dtype="float32", layout="dep2", exchange="balanced", max_num_tokens=32, max_batch_size=2)
    assert tokens_of(llm.generate(wanted["input_ids"], greedy())) == wanted["greedy"].tolist()
    assert llm.stats().rank_imbalance == 1  # A token has an even number of experts.


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [False, True])
def test_a_trainers_steps_equal_those_on_one_device(lora):
    def steps(**options):
        model, ids = load(GRANITE, dtype="float32", **options), expected("granite")["input_ids"]
        if lora:
            train.add_lora(model, 2, targets="experts")
        trainer = train.Trainer(model, optax.sgd(0.1))
        return [trainer.step(ids) for _ in range(3)]

    for found, wanted in zip(steps(layout="dep2", exchange="balanced"), steps(), strict=True):
        assert (found["loss"], found["grad_norm"]) == pytest.approx((wanted["loss"], wanted["grad_norm"]), rel=1e-5)
        assert found["rank_imbalance"] == 1


def test_an_expert_cache_is_refused():
    with pytest.raises(MoEJaxError, match="expert_cache cannot be used with exchange='balanced'"):
        LLM(GRANITE, layout="dep2", exchange="balanced", expert_cache={"size": "40KB"})
