"""The lookup that GPUs use for the embedding, run here on any device."""

import jax
import numpy as np
import pytest

from moe_jax import Layout
from moe_jax.models.layers import look_up
from moe_jax.sharding import Partition
from moe_jax.sharding.layout import as_layout
from tests.helpers import assert_close, extra


def explicit():
    return Layout.from_mesh(jax.make_mesh((2, 2), ("data", "model")), dp="data", ep="model", attention_dp=False)


@pytest.mark.parametrize("layout", ["fsdp2-tep2", *map(extra, ["single", "dep4", "dp2-dtp2", "ttp2ep2", explicit])])
def test_its_derivatives_sum_over_repeated_ids(layout):
    partition, rng = Partition(layout() if callable(layout) else as_layout(layout)), np.random.default_rng(0)
    ids = np.int32([3, 0, 3, 3, 7, 4, 3, 7, 7, 5, 3, 0, 0, 4, 7, 3, 3, 3, 3, 3])
    table, change, grad = (rng.normal(size=(rows, 6)).astype(np.float32) for rows in (8, 8, len(ids)))
    embed = jax.jit(partition.automatic(lambda table: look_up(partition, table, ids), jax.P()))

    @jax.jit
    def derivatives(table):
        return jax.jvp(embed, (table,), (change,)), jax.grad(lambda table: (embed(table) * grad).sum())(table)

    (rows, slope), gradient = derivatives(table)
    np.testing.assert_array_equal(rows, table[ids])
    np.testing.assert_array_equal(slope, change[ids])
    assert_close(gradient, (np.arange(8)[:, None] == ids) @ np.float64(grad))
