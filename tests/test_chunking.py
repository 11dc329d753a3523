import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax import MoEConfig
from tests import oracle
from tests.helpers import arrays, assert_close, extra, make_layer


@pytest.mark.parametrize("layout", ["dep4", "dtp4"])
def test_one_busy_rank_makes_four_chunks_for_all(layout):
    layer = make_layer(MoEConfig(8, 8, 4, 2), layout=layout, moe_max_num_tokens=4096)
    mask = (np.arange(4096) < np.array([[4096], [1], [1], [1]])).ravel()
    x = np.random.default_rng(0).normal(size=(len(mask), 8)).astype(np.float32)
    traced = jax.jit(lambda layer, x, mask: layer(x, mask=mask)).trace(layer, x, mask)
    assert set(re.findall(r"length=(\d+)", str(traced.jaxpr))) == {"2"}  # They run in pairs.
    assert_close(traced.lower().compile()(layer, x, mask), oracle.moe(layer.config, arrays(layer), x, mask)[0])


@pytest.mark.parametrize("layout", ["dep4", extra("dtp4")])
@pytest.mark.slow
def test_temporary_memory_follows_the_chunk_and_not_the_batch(layout):
    def temporary(tokens, limit, gradient=False):
        layer = make_layer(MoEConfig(256, 128, 8, 2), layout=layout, moe_max_num_tokens=limit)
        sharding = layer.runtime.partition.sharding("tokens")
        x = jax.ShapeDtypeStruct((tokens, 256), jnp.float32, sharding=sharding)
        mask = jax.ShapeDtypeStruct((tokens,), bool, sharding=sharding)

        def forward(layer, x, mask):
            return layer(x, mask=mask)

        fn = jax.grad(lambda *args: forward(*args).sum()) if gradient else forward
        return jax.jit(fn).lower(layer, x, mask).compile().memory_analysis().temp_size_in_bytes

    base = temporary(16_384, 4096)
    assert temporary(65_536, 4096) < 1.25 * base
    assert temporary(65_536, 16_384) > 3 * base
    assert temporary(65_536, 4096, gradient=True) < temporary(65_536, 65_536, gradient=True) / 4
