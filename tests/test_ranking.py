"""Choosing kernels by their times. On a CPU, `native` and `xla` compete."""

import itertools
import logging
import math
import types

import jax
import numpy as np
import pytest

from moe_jax import MoEConfig, MoEJaxError, tune
from moe_jax.kernels import linear, ranking, timing
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.linear.native import Native
from moe_jax.kernels.timing import Timing
from moe_jax.quant.packed import Storage
from tests import oracle
from tests.helpers import arrays, assert_close, make_layer

NAME = "linear/float32-64x32/float32/8"


@pytest.fixture(autouse=True)
def new_process(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path))
    monkeypatch.setenv("MOE_JAX_TUNE_SECONDS", "100")
    monkeypatch.setattr(timing, "_MOST_CALLS", 2)
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)
    ranking.forget()
    yield ranking.forget
    ranking.forget()


@pytest.fixture
def clock(monkeypatch):
    """Nothing runs. Each backend takes the time that the test sets, and each workload takes 60 seconds to time."""
    clock = types.SimpleNamespace(native=Timing(2.0), xla=Timing(1.0), now=0, timed=[])

    def time_kernels(workload, kernels):
        clock.now += 60
        clock.timed.append(workload.name)
        return [getattr(clock, kernel.backend) for kernel in kernels]

    monkeypatch.setattr(ranking, "time_kernels", time_kernels)
    monkeypatch.setattr(ranking, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def picked(choice="auto", tokens=3, spans_hosts=False):
    problem = linear.DenseProblem(tokens, 32, (64,), "float32", Storage("float32"))
    kernels = Kernels(choice, jax.devices()[0], spans_hosts)
    return kernels.pick(linear.trial_for(problem), "float32", problem, linear.workload_for(problem)).backend


@pytest.mark.parametrize(("xla_seconds", "winner"), [(1.0, "xla"), (1.98, "native"), (3.0, "native")])
def test_a_clear_winner_is_used_for_its_class_of_steps_and_kept(clock, new_process, xla_seconds, winner):
    clock.xla = Timing(xla_seconds)
    assert [picked(tokens=tokens) for tokens in (1, 3, 16)] == [winner] * 3
    new_process()
    assert (picked(), clock.timed) == (winner, [NAME])
    assert tune.choices() == [(NAME, ["native", "xla"], {"native": 2, "xla": xla_seconds}, {})]
    picked(tokens=17)
    assert clock.timed == [NAME, "linear/float32-64x32/float32/64"]


def test_past_the_limit_rules_choose_and_later_processes_agree_until_all_is_timed(clock, new_process):
    sizes = 1, 64, 512
    assert [picked(tokens=tokens) for tokens in sizes] == ["xla", "xla", "native"]
    new_process()
    assert [picked(tokens=tokens) for tokens in sizes[::-1]] == ["native", "xla", "xla"]
    with ranking.without_a_limit():
        assert [picked(tokens=tokens) for tokens in sizes] == ["xla"] * 3
    assert len(clock.timed) == 3


@pytest.mark.parametrize("seconds", [None, "0"])
def test_a_cpu_times_nothing_unless_asked_and_keeps_nothing(clock, monkeypatch, tmp_path, seconds):
    monkeypatch.setenv("MOE_JAX_TUNE_SECONDS", seconds) if seconds else monkeypatch.delenv("MOE_JAX_TUNE_SECONDS")
    assert (picked(), clock.timed, list(tmp_path.rglob("*.json"))) == ("native", [], [])


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_bad_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv("MOE_JAX_TUNE_SECONDS", text)
    with pytest.raises(MoEJaxError, match=f"MOE_JAX_TUNE_SECONDS must be a number of seconds.*'{text}'"):
        picked()


def test_a_choice_can_be_overridden_and_pinned(clock, new_process, monkeypatch, tmp_path):
    assert [picked(choice) for choice in ("rules", "native", "auto,linear=native")] == ["native"] * 3
    assert not clock.timed
    assert (picked("auto,router=xla"), pinned := tune.pinned()) == ("xla", f"rules,{NAME}=xla")
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path / "another machine"))
    new_process()
    assert (picked(pinned), picked(pinned, tokens=64), clock.timed) == ("xla", "native", [NAME])


@pytest.mark.parametrize("name", ["linear/64x32", "linear/64x32/float32/7", "linear/64x32/int8/8"])
def test_a_pin_that_names_no_workload_is_refused(name):
    with pytest.raises(MoEJaxError, match="is no workload's name"):
        picked(f"rules,{name}=xla")


@pytest.mark.parametrize(
    ("theirs", "winner"),
    [([[2.0, None], [5.0, None]], "native"), ([[1.0, None], [math.inf, "wrong"]], "native"), ([], "native"),
     ([[1.0, None], [1.5, None]], "xla")],
)  # fmt: skip
def test_hosts_go_by_the_slowest_and_by_any_fault(clock, monkeypatch, theirs, winner):
    monkeypatch.setattr(ranking.hosts, "gather", lambda own: [own, [100, theirs] if isinstance(own, tuple) else own])
    assert picked(spans_hosts=True) == winner
    picked(tokens=64, spans_hosts=True)
    assert clock.timed == [NAME]  # The other host has used up the time.


def test_a_kernel_that_is_wrong_at_the_real_widths_is_left_out_and_tried_again_later(new_process, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        right = Native.multiply_each
        patch.setattr(Native, "multiply_each", lambda *args: [y.at[5].multiply(0.9) for y in right(*args)])
        with caplog.at_level(logging.WARNING):
            assert picked() == "xla"
    assert f"A native kernel is left out, which costs speed: in {NAME}, row 5 of result 0 is off by" in caplog.text
    new_process()
    picked()
    assert set(tune.choices()[0].seconds) == {"native", "xla"}


def test_a_lack_of_memory_leaves_the_choice_to_the_rules(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "_draw", lambda *_: bytearray(2**60))
    assert (picked(), list(tmp_path.rglob("*.json"))) == ("native", [])


def test_one_program_makes_many_calls_over_more_weights_than_the_cache_holds(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_COPIES", 64)
    monkeypatch.setattr(timing, "BEYOND_THE_CACHE", 40_000)  # Five matrices.
    ticks, programs = itertools.count(), []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    monkeypatch.setattr(timing, "_compile", lambda *args, real=timing._compile: programs.append(args) or real(*args))
    picked()
    assert tune.choices()[0].seconds == {"native": 1 / 5, "xla": 1 / 5}
    for _, _, weights, inputs in programs:
        assert len({np.asarray(copy).tobytes() for copy in weights}) == len(inputs) == 5


@pytest.mark.slow
def test_a_layer_and_its_gradient_are_really_timed_inside_their_traces_and_stay_right():
    layer, x = make_layer(MoEConfig(16, 8, 4, 2)), np.random.default_rng(0).normal(size=(6, 16))
    y, _ = jax.jit(lambda layer, x: (layer(x), jax.grad(lambda x: layer(x).sum())(x)))(layer, x)
    assert_close(y, oracle.moe(layer.config, arrays(layer), x)[0])
    timed = {choice.name.partition("/")[0] for choice in tune.choices()}
    assert timed == {"router", "grouped_matmul", "linear", "permute"}
    assert sum("backward" in choice.name for choice in tune.choices()) == 1
    for choice in tune.choices():
        assert (set(choice.seconds), choice.faults) == ({"native", "xla"}, {})
