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
