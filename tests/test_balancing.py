"""Balancing in the engine, TensorRT-LLM's files, and `python -m moe_jax.balance`."""

import json

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import LLM, MoEJaxError, balance, generate
from moe_jax.balance.__main__ import main
from moe_jax.engine import setup
from tests.helpers import FIXTURES, GRANITE, assign, compilations, expected, extra, greedy, tokens_of

SMALL = {"dtype": "float32", "max_num_tokens": 32, "max_batch_size": 1, "kv_cache": {"max_tokens": 64}}
ROWS = {1: [*range(12), 0, 0], 2: [*range(11, -1, -1), 3, 9]}


@pytest.mark.parametrize(("name", "layout"), [("kimi_k25_int4", "dep4"), extra("gpt_oss_mxfp4", "tep2")])
def test_rebalancing_after_every_step_changes_no_token_and_compiles_nothing(name, layout):
    llm = LLM(FIXTURES / name, layout=layout, load_balancer={"num_slots": 12, "layer_updates_per_iter": 2}, **SMALL)
    llm.warm_up()
    with compilations() as compiled:
        assert tokens_of(llm.generate(expected(name)["input_ids"], greedy())) == expected(name)["greedy"].tolist()
    assert not compiled
    assert llm.stats().slots_moved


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
    (path := tmp_path / "eplb.yaml").write_text(yaml.safe_dump(content), encoding="utf-8-sig", newline="\r\n")
    model = LLM(FIXTURES / "kimi_k2", layout="dep2", load_balancer=path).model
    assert balance.placement_of(model).slot_to_expert.tolist() == list(ROWS.values())
    balance.write_placement(path, balance.read_placement(path, ep=2), model.moe_layer_ids)
    assert yaml.safe_load(path.read_text()) == content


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
    (path := tmp_path / "eplb.yaml").write_text(yaml.safe_dump({"num_slots": 14} | changes))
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
    rows = yaml.safe_load(planned.read_text())["initial_global_assignments"]
    assert (rows[3].count(0), rows[4].count(3)) == (2, 2)
    main(["report", str(statistics), "--output", str(picture), "--load-balancer", str(planned)])
    assert capsys.readouterr().out.split()[-1] == "1.000"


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
