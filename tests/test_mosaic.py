"""The Mosaic matmul in its interpreter, which also looks for races."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax import MoEConfig, MoEJaxError
from moe_jax.kernels import table
from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.grouped_matmul import Projection, mosaic
from moe_jax.kernels.grouped_matmul.tiles import plan_tiles
from moe_jax.kernels.pairing import take
from tests.helpers import assert_close, make_layer
from tests.test_grouped_matmul import example, reference


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Older interpreters only print the races that they find.")
@pytest.mark.parametrize(("activation", "outputs", "rows"), [("clamped_swiglu", 128, 128), (None, 192, 64)])
def test_it_is_right_and_has_no_race(activation, outputs, rows):
    values, ids = example(70, 384, outputs, jnp.bfloat16)
    tiles = plan_tiles(jnp.asarray(ids), 4, rows)
    projections = [
        Projection(*map(jnp.asarray, (values[f"w{i}"], values[f"b{i}"]))) for i in range(2 if activation else 1)
    ]
    options = {
        "gather": True,
        "activation": ACTIVATIONS.get(activation),
        "interpret": plgpu.InterpretGPUParams(detect_races=True),
    }
    out = mosaic.matmul(jnp.asarray(values["x"]), projections, tiles, mosaic.Mosaic(rows), **options)
    assert_close(take(out, tiles.pairing.row), reference(jax.tree.map(np.float64, values), ids, activation), 5e-3)


@pytest.mark.parametrize(
    ("width", "dtype", "message"), [(64, "float32", "16-bit weights"), (96, "bfloat16", "multiples of 64")]
)
def test_what_it_cannot_run_is_an_error(monkeypatch, width, dtype, message):
    for name in ("pallas", "mosaic"):
        monkeypatch.setitem(
            table.BACKENDS, name, table.BACKENDS[name]._replace(obstacle=lambda _: None, on_trial=False)
        )
    layer = make_layer(MoEConfig(64, width, 4, 2), dtype=dtype, kernels="mosaic")
    with pytest.raises(MoEJaxError, match=f"kernels='mosaic' cannot run: .*{message}"):
        jax.eval_shape(layer, np.zeros((4, 64), np.float32))
