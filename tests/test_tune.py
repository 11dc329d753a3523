"""The autotuner and its table."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import LLM, Layout, MoEConfig, MoEJaxError
from moe_jax.kernels import grouped_matmul, ranking, timing, tuned
from moe_jax.kernels.grouped_matmul import GroupedProblem, Xla, choose, expert_mlp, find_tuned, store_tuned, tuning_key
from moe_jax.kernels.grouped_matmul.workload import ROUTINGS, made_up_ids
from moe_jax.moe import experts
from moe_jax.quant.packed import Storage
from moe_jax.tune import autotune, search
from moe_jax.tune.__main__ import main
from tests import oracle
from tests.helpers import FIXTURES, GRANITE, arrays, assert_close, expected, greedy, kernels, make_layer, tokens_of

PROBLEM = GroupedProblem(64, 2, 4, 8, 256, 128, "bfloat16", Storage("fp8", (128, 128)))
RIGHT = jnp.arange(1.0, 5)


@pytest.fixture(autouse=True)
def new_process(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    monkeypatch.setattr(timing, "_MOST_COPIES", 1)
    ranking.forget()
    yield ranking.forget
    ranking.forget()


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("tokens", "held", "slots"), [(1, 2, 128), (2048, 16, 128), (64, 4, 4)])
def test_made_up_routes_have_distinct_ids_and_give_a_rank_its_share(routing, tokens, held, slots):
    ids = np.asarray(made_up_ids(5, PROBLEM._replace(tokens=tokens, top_k=4, held=held, slots=slots), routing))
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in ids)
    counts = np.bincount(ids[ids >= 0], minlength=held)
    assert (len(counts), counts.any()) == (held, True)
    if tokens > 1:
        assert counts == pytest.approx(tokens * 4 / slots, rel=0.4 if routing == "random" else 0)


def test_it_really_tunes_and_the_layer_uses_the_result_without_timing(new_process, monkeypatch):
    layer, x = (
        make_layer(MoEConfig(16, 8, 8, 2), layout="dep2", exchange="allgather"),
        np.random.default_rng(0).normal(size=(12, 16)),
    )
    monkeypatch.setattr(search, "_fastest", lambda *args, real=search._fastest: (1, real(*args)[1]))
    (result,) = autotune(layer, [6, 7])
    assert (result.rows, result.choice) == (14, Xla(8, widen=True, target=kernels("xla").target))
    assert 0 < result.seconds < np.inf
    new_process()
    monkeypatch.setattr(search, "_time_kernels", None)
    assert autotune(layer, [6])[0].seconds is None
    used = []
    monkeypatch.setattr(
        experts, "expert_mlp", lambda kernel, *a, **k: used.append(kernel.forward) or expert_mlp(kernel, *a, **k)
    )
    assert_close(layer(x), oracle.moe(layer.config, arrays(layer), x)[0])
    assert used == [result.choice]


def test_the_exchanges_are_timed_on_the_layers_devices_and_auto_takes_the_faster(new_process, monkeypatch):
    layer = make_layer(MoEConfig(16, 8, 8, 2), layout=Layout(ep=4, ranks_per_machine=2), dtype="bfloat16")

    def uses_all_to_all(tokens):
        return "all_to_all" in jax.jit(lambda layer, x: layer(x)).lower(layer, np.ones((4 * tokens, 16))).as_text()

    clock = iter([2.0, 1.0])  # The cheaper by estimate is timed first.
    monkeypatch.setattr(search, "seconds_for", lambda program, run: next(clock))
    assert search.tune_exchanges(layer, [8, 9]) == [(9, "all_to_all", {"allgather": 2, "all_to_all": 1})]
    new_process()
    assert search.tune_exchanges(layer, [8]) == [(8, "all_to_all", {})]
    assert (uses_all_to_all(8), uses_all_to_all(16)) == (True, False)


@pytest.mark.matrix
def test_lending_is_timed_in_whole_layers_and_auto_takes_it_where_it_was_faster(new_process, monkeypatch):
    layer = make_layer(MoEConfig(16, 8, 4, 2), layout="dep2")

    def lends(tokens):
        rank_counts = layer(np.ones((2 * tokens, 16)), routed_experts=np.tile([0, 1], (2 * tokens, 1)), return_aux=True)
        return rank_counts[1].rank_counts.tolist() == [2 * tokens] * 2

    assert not lends(128)
    monkeypatch.setattr(search, "tune_exchanges", lambda model, tokens: [])
    clock = iter([2.0, 1.0])  # The cheaper by estimate is timed first.
    monkeypatch.setattr(search, "seconds_for", lambda program, run: next(clock))
    kernels, _, lending = search.tune_model(layer, [8, 128], "random", progress=False)
    assert [tuned.rows for tuned in kernels] == [16, 256, 256]  # A rank's own experts, twice, and then its pool.
    assert lending == [(128, "balanced", {"allgather": 2, "balanced": 1})]
    new_process()
    assert search.tune_lending(layer, [128]) == [(128, "balanced", {})]
    used = []
    monkeypatch.setattr(grouped_matmul, "find_tuned", lambda *args, real=find_tuned: used.append(real(*args)))
    assert (lends(128), lends(256)) == (True, False)
    assert used == [kernels[2].choice, None]


def test_the_command_tunes_for_a_layout_that_is_not_here(capsys):
    main(["--model", str(FIXTURES / "gpt_oss_mxfp4"), "--layout", "dp128-dep4", "--tokens", "1"])
    assert re.search(r"(native|xla) +4 +rows", capsys.readouterr().out)


@pytest.mark.slow
def test_the_command_times_every_operation_and_prints_a_pin_that_generates_the_same_tokens(capsys):
    sizes = ["--dtype", "float32", "--max-batch-size", "1", "--max-num-tokens", "1"]
    main(["--model", str(GRANITE), *sizes])
    pin = re.search(r"^--kernels (\S+)$", capsys.readouterr().out, re.MULTILINE)[1]
    assert {part.partition("/")[0] for part in pin.split(",")} == {
        *("rules", "grouped_matmul", "linear", "paged_attention", "permute", "add_norm", "router", "cache_write")
    }
    wanted = expected("granite")
    llm = LLM(GRANITE, dtype="float32", kernels=pin, max_batch_size=1, max_num_tokens=8)
    assert tokens_of(llm.generate(wanted["input_ids"], greedy())) == wanted["greedy"].tolist()


def test_every_setting_has_an_entry_of_its_own(new_process, monkeypatch):
    changes = [
        {},
        {"dtype": "float16"},
        {"storage": Storage("int4", (1, 32))},
        {"storage": Storage("fp8", (128, 64))},
        {"tokens": 128},
    ]
    cases = [(PROBLEM._replace(**change), "dep2") for change in changes] + [(PROBLEM, "tep2")]
    for rows, (problem, layout) in enumerate(cases, 100):
        store_tuned(problem, kernels("xla"), layout, Xla(rows))
    elsewhere = tuning_key(PROBLEM, kernels("xla"), "dep2") | {"device": "H100"}
    tuned.store(elsewhere, {"backend": "xla", "settings": {"rows": 1}}, False)
    new_process()
    assert [choose(problem, kernels("xla"), layout).forward.rows for problem, layout in cases] == list(range(100, 106))
    assert choose(PROBLEM._replace(tokens=127), kernels("xla"), "dep2").forward.rows == 100
    monkeypatch.setattr(jax, "__version__", "99")
    assert choose(PROBLEM, kernels("xla"), "dep2").forward.rows < 100


@pytest.mark.parametrize(
    "damage", [lambda text: "", lambda text: text[:40], lambda text: text.replace('"rows": 7', '"rows": 0')]
)
def test_a_damaged_entry_is_dropped_with_a_warning_and_two_writers_keep_theirs(new_process, tmp_path, caplog, damage):
    for name, rows in (("a", 7), ("b", 8), ("c", 9)):
        tuned._table(False).clear()  # As if this writer had read the folder before the others wrote.
        tuned.store({"name": name}, {"rows": rows}, False)
    path = next(path for path in tmp_path.rglob("*.json") if json.loads(path.read_text())["key"]["name"] == "a")
    path.write_text(damage(path.read_text()))
    new_process()
    assert [tuned.find({"name": name}, False) for name in "abc"] == [None, {"rows": 8}, {"rows": 9}]
    assert "ignored until it is tuned again" in caplog.text


def test_only_a_right_candidate_is_timed_or_chosen():
    programs = [lambda: RIGHT * 0, lambda: RIGHT * jnp.nan, lambda: 1 / 0, lambda: RIGHT]
    assert search.pick_fastest(programs, RIGHT, programs.index) == (3, [np.inf] * 3 + [3])
    with pytest.raises(MoEJaxError, match="No way of running the experts matched"):
        search.pick_fastest(programs[:3], RIGHT, programs.index)


def test_hosts_agree_whatever_their_timings_and_their_disks(new_process, monkeypatch):
    programs, timings = [lambda: RIGHT, lambda: RIGHT + 0], [[1.0, 1.3], [1.5, 1.0]]
    for host in (0, 1):
        monkeypatch.setattr(
            search.hosts, "gather", lambda own, h=host: [own, timings[1]] if h == 0 else [timings[0], own]
        )
        assert (
            search.pick_fastest(programs, RIGHT, lambda p, h=host: timings[h][programs.index(p)], spans_hosts=True)[0]
            == 1
        )
    monkeypatch.setattr(search.hosts, "gather", lambda own: [{}, own])  # Only the second host's disk is warm.
    tuned.store({"name": "a"}, {"rows": 7}, True)
    new_process()
    assert tuned.find({"name": "a"}, True) is None
    assert tuned.find({"name": "a"}, False) == {"rows": 7}  # A layer on this host alone asks no other.
