"""`python -m moe_jax.finetune` in two real processes on loopback."""

import pytest

from moe_jax.commands import finetune
from tests.helpers import GRANITE
from tests.runs import logged, save
from tests.test_processes import spawn, two_hosts  # noqa: F401


@pytest.mark.slow
def test_two_hosts_take_the_batches_that_one_process_takes(spawn, tmp_path):  # noqa: F811
    data = save(tmp_path / "a.parquet", [{"token_ids": list(range(first, first + 8))} for first in range(5, 205, 20)])
    flags = f"--model {GRANITE} --data {data} --dtype float32 --num-layers 1 --seq-len 8 --steps 4 --eval-fraction 0"
    flags += " --no-remat --lora-targets attention"
    paths = ["--output", tmp_path / "two", "--tensorboard", tmp_path / "board"]
    hosts = two_hosts(spawn, *flags.split(), *paths, "--layout", "dep2", module="finetune")
    finetune.main([*flags.split(), f"--output={tmp_path}/one"])
    for host in hosts:
        notes = host.communicate(timeout=120)[1]
        assert host.returncode == 0, notes
    one, two = ([row["loss"] for row in logged(tmp_path / name)] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
    assert len(list((tmp_path / "board").iterdir())) == 1


@pytest.mark.matrix
@pytest.mark.parametrize("objective", ["dpo", "distill", "grpo"])
def test_two_hosts_give_an_objective_the_figures_that_one_process_gives(spawn, tmp_path, objective):  # noqa: F811
    """A reward that differs between hosts is the first host's."""
    (tmp_path / "rewards.py").write_text(
        "import jax\ndef f(completion_ids):\n    return [ids[0] % (7 + jax.process_index()) for ids in completion_ids]"
    )
    own = {
        "dpo": "",
        "distill": f"--teacher {GRANITE}",
        "grpo": f"--reward-funcs {tmp_path}/rewards.py:f --max-completion-length 4 --num-generations 4 --beta 0.1",
    }
    rows = [{"prompt": [n, 5], "chosen": [6, n], "rejected": [n], "token_ids": [n] * 8} for n in range(5, 11)]
    flags = f"--model {GRANITE} --data {save(tmp_path / 'a.jsonl', rows)} --dtype float32 --num-layers 1 --seq-len 8"
    flags += f" --steps 2 --no-remat --lora-targets attention --objective {objective} {own[objective]}"
    hosts = two_hosts(spawn, *flags.split(), "--output", tmp_path / "two", "--layout", "dep2", module="finetune")
    finetune.main([*flags.split(), f"--output={tmp_path}/one"])
    for host in hosts:
        notes = host.communicate(timeout=600)[1]
        assert host.returncode == 0, notes
    for one, two in zip(logged(tmp_path / "one"), logged(tmp_path / "two"), strict=True):
        for name in one.keys() & {"loss", "grad_norm", "reward", "eval_loss", "eval_reward"}:
            assert two[name] == pytest.approx(one[name], rel=1e-3, abs=1e-6), name
