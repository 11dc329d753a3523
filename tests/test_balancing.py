"""Balancing in the engine, TensorRT-LLM's files, and `python -m moe_jax.balance`."""

import io
import json
import re

import numpy as np
import pytest
from ruamel.yaml import YAML
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import LLM, Layout, MoEJaxError, balance, generate
from moe_jax.balance.__main__ import main
from moe_jax.balance.files import RunInfo, write_statistics
from moe_jax.engine import balancing, setup
from moe_jax.files import read_yaml
from tests.helpers import FIXTURES, GRANITE, assign, compilations, expected, extra, greedy, tokens_of

SMALL = {"dtype": "float32", "max_num_tokens": 32, "max_batch_size": 1, "kv_cache": {"max_tokens": 64}}
ROWS = {1: [*range(12), 0, 0], 2: [*range(11, -1, -1), 3, 9]}


def yaml_text(value):
    YAML(typ="safe").dump(value, text := io.StringIO())
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("kimi_k25_int4", Layout(ep=4, ranks_per_machine=2)),
        extra("kimi_k25_int4", "dep4"),
        extra("gpt_oss_mxfp4", "tep2"),
    ],
)
def test_rebalancing_after_every_step_changes_no_token_and_compiles_nothing(name, layout):
    llm = LLM(FIXTURES / name, layout=layout, load_balancer={"num_slots": 12, "layer_updates_per_iter": 2}, **SMALL)
    llm.warm_up()
    with compilations() as compiled:
        assert tokens_of(llm.generate(expected(name)["input_ids"], greedy())) == expected(name)["greedy"].tolist()
    assert not compiled
    assert llm.stats().slots_moved


@pytest.fixture(scope="module")
def two_machines():
    return moe_jax.load(GRANITE, layout=Layout(ep=4, ranks_per_machine=2), dtype="float32", num_slots=12)


def placements_after_steps(model, steps, counts, **options):
    balancer = balancing.Balancer(model, balancing.BalancerConfig(num_slots=12, layer_updates_per_iter=2, **options))
    tables = [balance.placement_of(model).slot_to_expert]
    for _ in range(steps):
        balancer.move(balancer.after_step(counts))
        tables.append(balance.placement_of(model).slot_to_expert)
    return np.array(tables)


@pytest.mark.parametrize(("options", "most"), [({}, 4), ({"max_moves_per_step": 3}, 3)])
def test_a_plan_is_carried_out_a_few_slots_after_each_step(two_machines, options, most):
    target = balance.Placement((balance.placement_of(two_machines).slot_to_expert + 3) % 8, ep=4)

    def planner(loads, num_slots, ep, previous, max_moves):  # It has the released signature.
        return target

    tables = placements_after_steps(two_machines, 12, np.ones((2, 8)), planner=planner, **options)
    assert (tables[1:] != tables[:-1]).sum((1, 2)).max() == most
    np.testing.assert_array_equal(tables[-1], target.slot_to_expert)


def test_the_engine_tells_the_planner_about_machines(two_machines):
    rows = {layer: [*range(8), 1, 2, 3, 4] for layer in (0, 1)}
    first, counts = balance.Placement(list(rows.values()), ep=4), np.array([[9, 1, 1, 1, 1, 1, 1, 1]] * 2)
    tables = placements_after_steps(two_machines, 2, counts, initial_global_assignments=rows, max_moves=1)
    aware, blind = (balance.plan(counts, 12, 4, first, 1, ranks_per_machine=n).slot_to_expert.tolist() for n in (2, 4))
    assert tables[-1].tolist() == aware != blind


@pytest.mark.slow
def test_each_moe_layer_replicates_its_own_hot_expert_after_a_dense_one(tmp_path):
    model, asked = moe_jax.load(FIXTURES / "kimi_k2", layout="dep2", dtype="float32"), []
    for layer, hot in ((1, 4), (2, 9)):
        assign(model.layers[layer].moe.router.selection_bias, 9 * (np.arange(12) == hot))

    def planner(loads, **options):
        asked.append(loads)
        return balance.plan(loads, **options)

    llm = LLM(model, load_balancer={"num_slots": 14, "layer_updates_per_iter": 1, "planner": planner}, max_batch_size=1)
    with llm.record_statistics(tmp_path, range(1, 4)):
        llm.generate(list(range(3, 33)), greedy(6))
    assert [loads.argmax() for loads in asked[:4]] == [4, 9, 4, 9]
    assert (balance.placement_of(model).slot_to_expert == [[4], [9]]).sum(1).tolist() == [2, 2]
    assert json.loads((tmp_path / "meta_info.json").read_text()) == {"num_experts": 12, "num_experts_per_token": 2}
    recorded = load_file(tmp_path / "rank0.safetensors")
    assert recorded.keys() == {f"{step}_{layer}" for step in (1, 2, 3) for layer in (1, 2)}
    assert (recorded["2_2"].dtype, recorded["2_2"].sum(), recorded["2_2"][9]) == (np.int64, 2, 1)
    with pytest.raises(MoEJaxError, match="already holds statistics"), llm.record_statistics(tmp_path):
        pass


def test_a_balancer_file_sets_the_placement_and_is_written_back_alike(tmp_path):
    content = {"num_slots": 14, "layer_updates_per_iter": 0, "initial_global_assignments": ROWS}
    (path := tmp_path / "eplb.yaml").write_text(yaml_text(content), encoding="utf-8-sig", newline="\r\n")
    model = LLM(FIXTURES / "kimi_k2", layout="dep2", load_balancer=path).model
    assert balance.placement_of(model).slot_to_expert.tolist() == list(ROWS.values())
    balance.write_placement(path, balance.read_placement(path, ep=2), model.moe_layer_ids)
    assert read_yaml(path) == content


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial_global_assignments": {1: ROWS[1]}}, "has no layer 2. The model's MoE layers are 1 to 2"),
        ({"initial_global_assignments": ROWS | {0: ROWS[1]}}, "Layer 0 .* is a dense layer"),
        ({"initial_global_assignments": ROWS | {2: [1, *ROWS[1][1:12], 1, 1]}}, "Layer 2 .* no slot for expert 0"),
        ({"initial_global_assignments": ROWS | {2: ROWS[1][:13]}}, "Layer 2 .* lists 13 slots, but num_slots is 14"),
        ({"initial_global_assignments": ROWS | {2: [*range(14)]}}, "Layer 2 .* expert 12 in slot 12"),
        ({"initial_global_assignments": {1: [0, "x"]}}, r"initial_global_assignments\[1\]\[1\] 'x'"),
        ({"num_slot": 14}, "eplb.yaml: Unknown option 'num_slot'. Did you mean 'num_slots'"),
    ],
)
def test_a_faulty_balancer_file_is_refused_before_loading(tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(setup, "Loader", None)
    (path := tmp_path / "eplb.yaml").write_text(yaml_text({"num_slots": 14} | changes))
    with pytest.raises(MoEJaxError, match=message):
        LLM(FIXTURES / "kimi_k2", layout="dep2", load_balancer=path)


def test_too_few_slots_for_kimi_are_refused_with_the_nearest_counts():
    with pytest.raises(
        MoEJaxError, match="288 cannot hold the 384 experts. The nearest valid counts are 384, 400, 416"
    ):
        generate.main(["--model", "kimi-k2.5", "--layout", "dep16", "--num-slots", "288"])


@pytest.fixture
def statistics(tmp_path):
    """Two ranks, each seeing [30, 10, 5, 5] in layer 3 and its reverse in layer 4."""
    (tmp_path / "meta_info.json").write_text('{"num_experts": 4, "num_experts_per_token": 1}')
    rows = {3: np.array([30, 10, 5, 5]), 4: np.array([5, 5, 10, 30])}
    for rank in (0, 1):
        save_file({f"{i}_{n}": rows[n].copy() for i in (9, 10) for n in rows}, tmp_path / f"rank{rank}.safetensors")
    return tmp_path


def test_report_and_plan_read_tensorrt_llms_statistics(statistics, capsys):
    picture, planned = statistics / "load.png", statistics / "eplb.yaml"
    main(["report", str(statistics), "--output", str(picture)])
    assert capsys.readouterr().out.split()[-4:] == ["average", "50.0", "42.4", "1.600"]
    assert picture.read_bytes().startswith(b"\x89PNG")
    main(["plan", str(statistics), "--num-slots", "6", "--output", str(planned)])
    rows = read_yaml(planned)["initial_global_assignments"]
    assert (rows[3].count(0), rows[4].count(3)) == (2, 2)
    main(["report", str(statistics), "--output", str(picture), "--load-balancer", str(planned)])
    assert capsys.readouterr().out.split()[-1] == "1.000"


def figures(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


@pytest.mark.slow
def test_plan_and_report_give_the_balance_that_the_engine_then_has(tmp_path, capsys):
    """The prompt's step is large only by its padding, and the decode steps are small."""

    def imbalance(folder, **options):
        llm = LLM(GRANITE, layout="dep4", num_layers=1, **SMALL, **options)
        with llm.record_statistics(tmp_path / folder):
            llm.generate([3, 4, 5, 6, 7], greedy())
        return llm.stats().rank_imbalance

    before = imbalance("before")
    main(["plan", f"{tmp_path}/before", "--num-slots=12", f"--output={tmp_path}/plan.yaml"])
    planned = figures(capsys.readouterr().out)
    after = imbalance("after", load_balancer=tmp_path / "plan.yaml")
    assert planned[:2] == pytest.approx([before, after], abs=6e-4)
    main(["report", f"{tmp_path}/after", f"--load-balancer={tmp_path}/plan.yaml", f"--output={tmp_path}/a.png"])
    assert figures(capsys.readouterr().out)[-2:] == [planned[3], planned[1]]


def record(folder, steps, **run):
    """One layer on two ranks, of which the first holds all the tokens."""
    counts = np.array([[[step], [[0] * len(step)]] for step in steps])
    usual = {"replica_split": "auto", "ranks_per_machine": 2, "data_parallel": 1}
    write_statistics(folder, counts, 0, [0], 1, RunInfo(**usual | run) if run else None)
    return ["plan", str(folder), f"--output={folder}/plan.yaml"]


@pytest.mark.parametrize(
    ("run", "wanted"),
    [
        ({}, [2, 2, 1, 1]),
        ({"padded_pairs": [95]}, [2, 2, 1, 1]),
        ({"padded_pairs": [96]}, [2, 1]),
        ({"padded_pairs": [8], "replica_split": "level"}, [2, 1, 1, 1]),
    ],
)
def test_a_plan_is_judged_by_the_split_that_each_step_would_get(tmp_path, capsys, caplog, run, wanted):
    main(record(tmp_path, [[8, 0, 0, 0]], **run))
    assert figures(capsys.readouterr().out) == wanted
    assert ("does not even out the tokens" in caplog.text) == (wanted[1] == 2)


def test_a_plan_that_suits_the_prefill_but_not_the_decode_steps_gives_a_warning(tmp_path, capsys, caplog):
    main([*record(tmp_path, [[90, 80, 10, 20]] + [[1, 0, 1, 0]] * 7), "--num-slots=4"])
    assert figures(capsys.readouterr().out)[2:] == [1, 2]
    assert "read more experts" in caplog.text


def test_figures_that_cannot_be_exact_are_called_estimates(tmp_path, caplog):
    main(record(tmp_path, [[8, 0, 0, 0]], padded_pairs=[96], data_parallel=2))
    assert "estimates: the statistics sum 2 data-parallel copies" in caplog.text


def test_a_record_of_other_steps_is_refused(tmp_path):
    with pytest.raises(MoEJaxError, match="run_info.json describes 2 iterations, but the statistics have 1"):
        main(record(tmp_path, [[8, 0, 0, 0]], padded_pairs=[8, 8]))


def test_plan_spreads_replicas_over_the_machines_that_it_is_told_of(tmp_path):
    def unspread(*flags):
        main([*command, "--ep=4", "--num-slots=12", *flags])
        first, second = balance.read_placement(tmp_path / "plan.yaml", 4).slot_to_expert.reshape(2, 6).tolist()
        return [expert for expert in set(first) ^ set(second) if (first + second).count(expert) > 1]

    command = record(tmp_path, [[50, 40, 30, 20, 9, 8, 7, 6]])
    assert unspread() != unspread("--ranks-per-machine=2") == []


def test_a_file_for_another_number_of_ranks_gives_one_warning(tmp_path, caplog):
    balance.write_placement(
        path := tmp_path / "eplb.yaml", balance.Placement([[0, 1, 2, 3, 4, 0, 5, 6, 7, 1, 2, 3]] * 2, 4)
    )
    balance.read_placement(path, 4)
    assert not caplog.messages
    LLM(GRANITE, layout="dep2", load_balancer=path)
    (message,) = caplog.messages
    assert "were planned for ep = 4, and waste 2 slot(s): rank 0 holds expert 0 of layer 0 twice" in message
    balance.read_placement(path, 6)
    assert "They were planned for ep = 4. Plan again" in caplog.messages[1]
    path.write_text(yaml_text(read_yaml(path)))  # As TensorRT-LLM's, with no comment.
    balance.read_placement(path, 2)
    assert "They waste 2 slot(s)" in caplog.messages[2]


def test_statistics_with_a_gap_are_refused(statistics):
    tensors = load_file(statistics / "rank1.safetensors")
    save_file({name: row for name, row in tensors.items() if name != "10_3"}, statistics / "rank1.safetensors")
    with pytest.raises(MoEJaxError, match="rank1.safetensors has nothing for iteration 10 of layer 3"):
        balance.read_statistics(statistics)


@pytest.mark.slow
def test_generate_records_statistics(tmp_path):
    generate.main(
        ["--model", str(GRANITE), "--prompt-ids", "3,4,5", "--max-tokens", "1", "--record-statistics", str(tmp_path)]
    )
    assert balance.read_statistics(tmp_path).counts.sum(2).tolist() == [[9, 9]]
