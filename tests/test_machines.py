"""The exchange across simulated machines: its results, what it sends, and how `auto` chooses."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from moe_jax import Layout, MoE, MoEConfig
from moe_jax.checkpoint.skeleton import place
from moe_jax.kernels.permute import Xla
from moe_jax.moe import exchange_choice
from moe_jax.moe.exchange import Peers, RoutedTokens
from moe_jax.moe.exchange_choice import CheckSize, Load, ragged_works
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import ShapesOnly
from moe_jax.sharding import Partition
from tests import oracle
from tests.helpers import arrays, assert_close, extra, make_layer
from tests.layer_checks import CONFIG, check_layer, tokens


def check_worst_routings(layout, **options):
    """Each rank has two experts, and a token takes three."""
    experts, index = 2 * layout.ep, np.arange(35)
    config = dataclasses.replace(CONFIG, num_experts=experts, top_k=3)
    favourites = [
        [0, 1, 2],  # One rank gets every token, twice over.
        [experts - 1, experts - 3, experts - 5],  # As many ranks of the last machine as can be.
        [0, experts // 2, experts - 1],  # Several machines.
    ]
    layer = make_layer(config, layout=layout, exchange="all_to_all", **options)
    masks = [index >= 0, (index < 5) | (index > 32), index < 0]
    check_layer(layer, tokens(35, 12), masks, biases=[9 * np.isin(range(experts), ids) for ids in favourites])


@pytest.mark.parametrize(
    "layout",
    [
        Layout(ep=4, ranks_per_machine=2),
        pytest.param(Layout(ep=16, ranks_per_machine=8), marks=pytest.mark.slow),
        pytest.param(Layout(ep=4, tp=2, ranks_per_machine=4), marks=pytest.mark.slow),
        extra(Layout(ep=8, ranks_per_machine=2)),
        extra(Layout(ep=16, ranks_per_machine=4)),
        extra(Layout(ep=12, ranks_per_machine=8)),
        extra(Layout(ep=4, ranks_per_machine=1)),
        extra(Layout(fsdp=2, ep=4, ranks_per_machine=2)),
    ],
    ids=lambda layout: f"{layout}-in-{layout.ranks_per_machine}s",
)
def test_two_levels_equal_the_oracle_on_the_worst_routings(layout):
    check_worst_routings(layout)


@pytest.mark.matrix
def test_two_levels_on_a_callers_mesh_with_its_axes_out_of_order():
    mesh = jax.make_mesh((2, 2, 2), ("a", "b", "c"), axis_types=(jax.sharding.AxisType.Auto,) * 3)
    check_worst_routings(Layout.from_mesh(mesh, ep=("a", "c", "b"), ranks_per_machine=4))


@pytest.mark.parametrize(
    "layout",
    [Layout(ep=8, ranks_per_machine=4), extra(Layout(ep=4)), extra(Layout(dp=2, ep=4, tp=2, ranks_per_machine=4))],
)
@pytest.mark.slow
def test_chunks_over_the_ragged_collective_that_gpus_use_equal_the_oracle(layout, as_on_gpus, caplog):
    check_worst_routings(layout, moe_max_num_tokens=16)
    assert exchange_choice._checked
    assert "failed its check" not in caplog.text


@pytest.mark.slow
def test_the_trial_passes_on_a_callers_explicit_mesh():
    layout = Layout.from_mesh(jax.make_mesh((2, 2), ("copies", "experts")), ep="experts")
    peers, load = Peers(("experts",), 2, ragged=True, kernel=Xla()), Load(5, 24, 2, 4, 24)
    assert ragged_works(Partition(layout), peers, load, CheckSize(5, 6, copies=2))
    assert ragged_works(Partition(layout), peers, load, CheckSize(25, 6, runs=3))


def lowered(config, layout, tokens, **options):
    layer = place(MoE(config, layout=layout, dtype="bfloat16", rngs=ShapesOnly(), **options))
    x = jax.ShapeDtypeStruct((tokens * layout.num_devices, config.hidden_size), jnp.bfloat16)
    return jax.jit(lambda layer, x: layer(x)).lower(layer, x).as_text()


@pytest.mark.parametrize(
    "fault",
    [lambda x, out, *args, **kw: 1 / 0, extra(lambda x, out, *args, **kw: jnp.zeros_like(out))],
    ids=["raises", "is wrong"],
)
def test_a_ragged_all_to_all_that_fails_its_trial_is_not_used(as_on_gpus, fault, monkeypatch, caplog):
    monkeypatch.setattr(lax, "ragged_all_to_all", fault)
    monkeypatch.setattr(exchange_choice, "cheapest", lambda runtime, load: "all_to_all")
    layer, x = make_layer(CONFIG, layout="dep2", exchange="all_to_all"), tokens(8, 12)
    assert_close(layer(x), oracle.moe(CONFIG, arrays(layer), x)[0])
    assert "all_to_all" not in lowered(CONFIG, Layout(ep=2), 4)
    assert caplog.text.count("The ragged all-to-all failed its check") == 1


def test_a_ragged_all_to_all_that_fails_only_with_large_buffers_is_not_used_for_them(as_on_gpus, monkeypatch, caplog):
    def up_to_a_megabyte(x, out, *args, works=lax.ragged_all_to_all, **options):
        return works(x, out, *args, **options) if out.size * out.dtype.itemsize <= 2**20 else jnp.zeros_like(out)

    monkeypatch.setattr(lax, "ragged_all_to_all", up_to_a_megabyte)
    monkeypatch.setattr(exchange_choice, "cheapest", lambda runtime, load: "all_to_all")
    config = MoEConfig(512, 4, 4, 2)  # A rank receives 1 KiB for each token of both ranks.
    assert "all_to_all" in lowered(config, Layout(ep=2), 512)
    assert "failed its check" not in caplog.text
    assert "all_to_all" not in lowered(config, Layout(ep=2), 513)
    assert "failed its check on these GPUs with 513 tokens" in caplog.text


@pytest.mark.parametrize(("per_machine", "peers"), [(8, 8), (72, 32)])
def test_an_all_to_all_never_leaves_a_machine_or_joins_more_than_32_ranks(per_machine, peers):
    text = lowered(MoEConfig(8, 4, 64, 2), Layout(ep=64, ranks_per_machine=per_machine), 1, exchange="all_to_all")
    groups = re.findall(r"stablehlo.all_to_all.*?replica_groups = dense<(.*?)>", text)
    blocks = np.arange(64).reshape(-1, peers).tolist()
    assert len(groups) == 3
    assert all(group == str(blocks) for group in groups)


def runtime_of(layout, exchange="auto"):
    return Runtime(layout, jnp.dtype("bfloat16"), jnp.dtype("bfloat16"), "auto", exchange, 16_384)


@pytest.mark.parametrize(
    ("layout", "tokens", "top_k", "wanted"),
    [
        (Layout(ep=16, ranks_per_machine=8), 32, 8, "allgather"),  # Fewer collectives matter more than fewer bytes.
        (Layout(ep=16, ranks_per_machine=8), 1024, 8, "all_to_all"),
        (Layout(ep=64, ranks_per_machine=72), 256, 8, "all_to_all"),
        (Layout(ep=4, ranks_per_machine=8), 4096, 8, "allgather"),  # Nearly every token needs every rank.
        (Layout(ep=8, ranks_per_machine=8), 2048, 2, "all_to_all"),
        (Layout(ep=16, ranks_per_machine=1), 1024, 8, "allgather"),
        (Layout(ep=16, attention_dp=False), 1024, 8, "allgather"),
    ],
)
def test_auto_follows_the_machines_and_the_steps_size(layout, tokens, top_k, wanted):
    assert exchange_choice.cheapest(runtime_of(layout), Load(tokens, 2 * 7168, top_k, 384, 2 * 7168)) == wanted


def test_a_rank_receives_only_the_tokens_that_it_has_an_expert_for():
    runtime = runtime_of(Layout(ep=8, ranks_per_machine=4), "all_to_all")
    partition, spec = runtime.partition, runtime.partition.spec("tokens")
    ids = np.random.default_rng(0).random((8 * 16, 32)).argsort(1)[:, :3].astype(np.int32)
    numbers = np.arange(len(ids), dtype=np.float32)[:, None]

    def receive(tokens):
        (x, ids, _), _ = exchange_choice.choose(runtime, Load(16, 4, 3, 32, 4)).dispatch(tokens)
        return jnp.where(ids[:, 0] >= 0, x[:, 0], -1)[None]

    received = jax.jit(partition.per_rank(receive, (spec,), spec))(
        RoutedTokens(numbers, ids, np.ones(ids.shape, np.float32))
    )
    for rank, row in enumerate(np.asarray(received)):
        assert sorted(row[row >= 0]) == np.flatnonzero((ids // 4 == rank).any(1)).tolist()
