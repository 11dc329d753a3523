"""The limits, outputs and exit statuses of `balance`, `bench`, `fit` and `tune`, and the plots."""

import json
import os
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from ruamel.yaml import YAML
from safetensors.numpy import save_file

from moe_jax import MoEJaxError, balance, plots
from moe_jax.balance.files import check_no_statistics, write_statistics
from moe_jax.bench import measure
from moe_jax.commands import balance as balance_command
from moe_jax.commands import bench, fit, tune
from moe_jax.progress import track
from tests.helpers import GRANITE, copy_checkpoint, extra

LAYER = "--hidden-size 32 --intermediate-size 32 --num-experts 4 --top-k 2"
COMMANDS = {"balance": balance_command.main, "bench": bench.main, "fit": fit.main, "tune": tune.main}
HOSTILE = "[bold]:smile:$\\frac{$"


def command(line):
    name, *flags = line.split()
    return COMMANDS[name](flags)


@pytest.fixture(autouse=True)
def stats(tmp_path, monkeypatch):
    """In a fresh working folder: one step on two ranks, with expert 0 hot in layer 3 and expert 3 in layer 4."""
    monkeypatch.chdir(tmp_path)
    write_statistics(tmp_path / "stats", np.array([[[[30, 10, 5, 5], [5, 5, 10, 30]]] * 2]), 0, [3, 4], 1)
    return tmp_path / "stats"


@pytest.fixture
def timed(monkeypatch):
    """The cases that `bench` would have timed."""
    cases, rates = [], ("latency_ms", "tflops", "gb_per_second", "share_of_ceiling", "rank_imbalance")
    monkeypatch.setattr(
        measure, "measure", lambda _, case, *args, **options: cases.append(case) or dict.fromkeys(rates, 1.0)
    )
    for module in (bench, measure):
        monkeypatch.setattr(module, "measure_ceiling", lambda: measure.Ceiling(1, 1))
    return cases


def write_balancer(rows, slots=4):
    with open("b.yaml", "w") as file:
        YAML(typ="safe").dump({"num_slots": slots, "initial_global_assignments": rows}, file)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("balance report stats --ep 1000000000", "ep must be at most 1,024"),
        ("balance plan stats --num-slots 1000000 --output p.yaml", "num_slots must be at most 4,096"),
        ("balance plan absent --output stats", "it is a folder"),
        ("balance report absent --output stats/meta_info.json/a.png", "is not a folder"),
        ("balance report absent --output load.txt", "must end in one of .png, .pdf"),
        (f"balance plan absent --output new/{'x' * 300}", "too long"),
        (f"bench {LAYER} --repeats 0", "repeats must be a whole number"),
        (f"bench {LAYER} --tokens 1 0", "tokens must be a whole number"),
        (f"bench {LAYER} --hidden-size 0", "hidden_size"),
        (f"bench {LAYER} --num-slots 0", "num_slots must be a whole number"),
        (f"bench {LAYER} --routing stats/meta_info.json", "is not a .npy or .npz file"),
        (f"bench {LAYER} --layout dep1000000000", "At most 1024 GPUs"),
        (f"bench {LAYER} --output stats", "it is a folder"),
        (f"bench {LAYER} --output rows.PNG", "names the JSON file"),
        (f"bench {LAYER} --routing ~{'x' * 300}", "Unknown routing"),
        ("fit --model mixtral-8x7b --request-tokens 1000000", "more than the model's context of 32768"),
        ("fit --model mixtral-8x7b --config ctx2_gen1_dep4 --layout dep2048", "At most 1024 GPUs"),
        ("fit --model granite-1b --num-slots 7", "num_slots must be a whole number of at least 32"),
        (f"fit --model granite-1b --max-num-tokens {10**400}", "max_num_tokens"),
        ("tune --model granite-1b --layout dep4096", "At most 1024 GPUs"),
        ("tune --model granite-1b --num-layers 1 --tokens 0", "token count must be a whole number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_flag_is_refused_before_the_work(timed, line, message):
    with pytest.raises(MoEJaxError, match=message):
        command(line)
    assert not timed


def test_tuning_experts_that_no_memory_could_hold_is_refused(tmp_path):
    copy_checkpoint(GRANITE, tmp_path / "m", hidden_size=2**15, intermediate_size=2**20, num_local_experts=1024)
    with pytest.raises(MoEJaxError, match="Tuning needs"):
        command("tune --model ./m --tokens 1")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({0: [0, 1, 2, 10**12]}, "an expert's id must be at most 1,023"),
        ({0: [0, 1, 2, -(10**30)]}, "has expert -1000"),
    ],
)
def test_absurd_values_in_a_balancer_file_are_refused(rows, message):
    write_balancer(rows)
    with pytest.raises(MoEJaxError, match=message):
        balance.read_placement("b.yaml", 2)


def test_a_report_matches_a_balancer_files_layers_by_number(capsys):
    write_balancer({3: [0, 2, 1, 3], 4: [0, 2, 1, 3], 5: [0, 1, 2, 3]})  # The last is a draft layer.
    command("balance report stats --load-balancer b.yaml")
    assert capsys.readouterr().out.split()[-1] == "1.400"  # 35 of 50 tokens on one of two ranks.
    write_balancer({0: [0, 2, 1, 3], 1: [0, 2, 1, 3]})
    with pytest.raises(MoEJaxError, match="b.yaml: initial_global_assignments has no layer 3"):
        command("balance report stats --load-balancer b.yaml")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"0_3": np.ones(4, jnp.float8_e4m3fn)}, "must hold a count"),
        ({"0_3": np.full(4, 2**63, np.uint64)}, "below 2..31"),
        ({"0_" + "9" * 5000: np.ones(4, int)}, "must be ITERATION_LAYER"),
        ({"0_3": np.ones(4, int), "00_3": np.ones(4, int)}, "twice"),
        ({"0_3": np.ones(4, int), "999999999_3": np.ones(4, int)}, "nothing for iteration 1 of layer 3"),
    ],
)
def test_faulty_statistics_are_refused(stats, tensors, message):
    save_file(tensors, stats / "rank0.safetensors")
    with pytest.raises(MoEJaxError, match=message):
        balance.read_statistics(stats)


def test_a_tilde_is_the_home_folder(stats, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(stats))
    balance.write_placement("~/p.yaml", balance.Placement([0, 1], 1))
    plots.save(plots.expert_load([1, 2]), "~/a.png")
    assert balance.read_statistics("~").layer_ids == [3, 4]
    with pytest.raises(MoEJaxError, match="already holds statistics"):
        check_no_statistics("~")
    assert {"p.yaml", "a.png"} < set(os.listdir(stats))
    assert os.listdir(tmp_path) == ["stats"]


@pytest.mark.parametrize(
    ("line", "picture"), [extra("balance report stats", "expert_load.png"), (f"bench {LAYER} --output r.json", "r.png")]
)
def test_a_plot_that_the_user_did_not_name_replaces_only_our_own(timed, tmp_path, line, picture):
    command(line)
    command(line)
    plots.expert_load([1, 2]).savefig(picture)  # As a user's own script would.
    before = (tmp_path / picture).read_bytes()
    with pytest.raises(MoEJaxError, match=f"would replace {picture}"):
        command(line)
    assert (tmp_path / picture).read_bytes() == before


def test_a_pipe_gets_a_sweeps_rows_once_and_no_plot(timed, monkeypatch):
    os.mkfifo("pipe")
    written = []
    monkeypatch.setattr(bench, "write_json", lambda path, model, config, rows: written.append(len(rows)))
    command(f"bench {LAYER} --tokens 1 2 --output pipe")
    assert (written, sorted(os.listdir())) == ([2], ["pipe", "stats"])


def test_a_picture_has_the_format_of_its_name(tmp_path):
    command("balance report stats --output load.pdf")
    assert (tmp_path / "load.pdf").read_bytes().startswith(b"%PDF")


def test_the_exit_status_tells_a_negative_result(timed, tmp_path, monkeypatch):
    assert command("fit --model granite-1b --layout single") == 0
    assert command("fit --model mixtral-8x7b --layout single") == 3
    assert command("fit --model mixtral-8x7b --num-gpus 1 --json") == 3
    copy_checkpoint(GRANITE, tmp_path / "m", max_position_embeddings=2**30)
    assert command(f"fit --model ./m --layout single --request-tokens {2**30}") == 3  # 128 bytes for each token.
    assert command(f"bench {LAYER}") == 0
    monkeypatch.setattr(measure, "measure", lambda *args, **options: 1 / 0)
    assert command(f"bench {LAYER}") == 3


def test_names_stay_text_in_a_sweeps_table_and_plot(timed, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(plots, "save", lambda figure, path: drawn.append(figure) or figure._repr_png_())
    drawn, model = [], copy_checkpoint(GRANITE, tmp_path / f"{HOSTILE}\udcff").name
    np.save(HOSTILE, np.array([[0, 1, 2]]))
    command(f"bench --model {model} --tokens 16 64 --routing router {HOSTILE}.npy --output r.json")
    assert f"single, {HOSTILE}.npy" in capsys.readouterr().out
    assert json.loads((tmp_path / "r.json").read_text())["model"] == model
    (axes,), (legend,) = drawn[0].axes, drawn[0].legends
    assert axes.get_title().startswith(f"{HOSTILE}\\udcff on")
    assert legend.get_texts()[1].get_text() == f"single, {HOSTILE}.npy"
    assert [label.get_text() for label in axes.get_xticklabels(which="both")] == ["16", "64"]
    command(f"fit --model {model} --layout single")
    assert f"{HOSTILE}\\udcff: " in capsys.readouterr().out


def test_a_progress_bars_description_stays_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    list(track([1], "[/a] [bold]", True))
    assert "[/a] [bold]" in capsys.readouterr().err


def test_any_name_or_token_is_drawn_without_a_warning():
    figures = plots.rank_load({f"_{HOSTILE}": [1, 1]}), plots.tokens(["é", "\t", "\udcff"], [0, 1, 2])
    with warnings.catch_warnings(action="error"):
        for figure in figures:
            figure._repr_png_()
    assert figures[0].axes[0].get_legend().get_texts()[0].get_text().startswith(f"_{HOSTILE}:")
    assert [text.get_text() for text in figures[1].axes[0].texts[::2]] == ["é", "\\t", "\\udcff"]


def test_expert_load_takes_statistics_and_checks_the_layers_numbers():
    assert plots.expert_load(np.array([[[1, 0]], [[0, 3]]])).axes[0].images[0].get_array().tolist() == [[0.5, 1.5]]
    with pytest.raises(MoEJaxError, match="layer_ids has 1 numbers, but the counts have 2 layers"):
        plots.expert_load([[1, 2], [3, 4]], [7])


def test_expert_load_shows_each_layers_busiest_expert_over_time():
    figure = plots.expert_load(np.array([[[1, 1], [4, 0]], [[3, 1], [0, 0]], [[0, 2], [2, 2]]]), [3, 7])
    (over_time,) = (axes for axes in figure.axes if axes.get_title() == "Over time")
    assert over_time.images[0].get_array().tolist() == [[1, 1.5, 2], [2, 1, 1]]
    assert [label.get_text() for label in over_time.get_yticklabels()] == ["3", "7"]
    with warnings.catch_warnings(action="error"):
        figure._repr_png_()


def test_statistics_that_count_slots_are_summed_by_expert(caplog):
    write_statistics("slots", np.array([[[[1, 2, 4, 8, 16, 32]]] * 2]), 0, [3], 1)
    placement = balance.Placement([2, 0, 1, 3, 2, 0], ep=2)
    balance.write_placement("static.yaml", placement, [3])
    balance.write_placement("online.yaml", placement, [3], layer_updates_per_iter=1)
    assert balance.read_statistics("slots", "static.yaml").counts.tolist() == [[[68, 8, 34, 16]]]
    command("balance plan slots --recorded-with static.yaml --output new.yaml")
    assert (balance.read_placement("new.yaml", 2).num_experts, "--recorded-with" in caplog.text) == (4, False)
    for line, message in {
        "report slots --load-balancer static.yaml": "counts slots",
        "report slots --recorded-with online.yaml": "moves the experts while it runs",
        "report stats --recorded-with static.yaml": "has 6 slots, but the statistics count 4",
    }.items():
        with pytest.raises(MoEJaxError, match=message):
            command(f"balance {line}")
