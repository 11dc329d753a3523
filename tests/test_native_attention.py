"""What is particular to native attention and the native cache write, on every vector path."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels import native
from moe_jax.kernels.cache_write import Heads, Norm, Rotation
from moe_jax.kernels.cache_write.native import Native as Write
from moe_jax.kernels.paged_attention import PagedBatch, Pages, Queries, Variant, attend_with
from moe_jax.kernels.paged_attention.batch import FP8
from moe_jax.kernels.paged_attention.native import Native as Attention
from tests import oracle
from tests.helpers import assert_close
from tests.kernel_checks import scatter_into_pages

every_path = pytest.mark.parametrize("kernel", Attention().variants(), ids=native.paths())
every_write = pytest.mark.parametrize("kernel", Write().variants(), ids=native.paths())
attend = jax.jit(attend_with, static_argnums=(0, 1))

# Heads, KV heads and their width; the variant; the compute type and the pages'.
LAYERS = {
    "pairs of heads": (4, 2, 64, Variant(0.2), "bfloat16", "bfloat16"),
    "a window": (10, 2, 64, Variant(0.2, window=150), "bfloat16", "bfloat16"),
    "fp8": (6, 2, 96, Variant(0.2), "bfloat16", FP8.name),
    "float16": (3, 3, 35, Variant(0.2, window=150), "float16", "float16"),
    "latent": (35, 1, 80, Variant(0.2, value_dim=64), "float32", "float32"),
    "peaked": (4, 2, 32, Variant(1e9), "float32", "float32"),
    "negative scale": (2, 1, 8, Variant(-0.5), "float32", FP8.name),
    "no scale": (2, 1, 8, Variant(0.0), "float32", "float32"),
}


@functools.cache
def step_of(layer):
    """A sequence that decodes and one with drafts, both long enough to be split, and a chunk of several blocks."""
    heads, kv_heads, dim, variant, dtype, stored = LAYERS[layer]
    rng, chunk = np.random.default_rng(0), 800 * kv_heads // heads
    query_lens, kv_lens = [1, 3, 0, chunk], [700, 301, 1, chunk + 170]
    sequences = [rng.normal(size=(length, 2, kv_heads, dim)).astype(stored) for length in kv_lens]
    for rows, count in zip(sequences, query_lens, strict=True):
        rows[: max(0, len(rows) - count - (variant.window or len(rows)) + 1)] = np.nan  # Behind every window.
    cache, table = scatter_into_pages(rng, sequences, 32)
    q, sinks = rng.normal(size=(sum(query_lens) + 2, heads, dim)).astype(dtype), rng.normal(2, size=heads).astype(dtype)
    places = [(s, p) for s, end in enumerate(kv_lens) for p in range(end - query_lens[s], end)]
    wanted = {}
    for token in [0, 1, 2, 3, *range(4, len(places), 13), len(places) - 1]:
        sequence, position = places[token]
        rows = np.float64(sequences[sequence][: position + 1])
        values = rows[:, 0, :, : variant.value_dim] if variant.value_dim else rows[:, 1]
        own = np.float64(q[token : token + 1]), rows[:, 0], values
        wanted[token] = oracle.attention(*own, variant.scale, variant.window, np.float64(sinks))[0]
    pages = Pages(cache[:, 0], None if variant.value_dim else cache[:, 1])
    batch = PagedBatch(table, np.int32(query_lens), np.int32(kv_lens), 32, False)
    return (variant, Queries(q), pages, batch, sinks), wanted


@every_path
@pytest.mark.parametrize("layer", LAYERS)
def test_split_keys_and_blocks_of_queries_equal_dense_attention(kernel, layer):
    arguments, wanted = step_of(layer)
    out = np.asarray(attend(kernel, *arguments))
    for token, values in wanted.items():
        assert_close(out[token], values, {"float32": 5e-6, "float16": 1e-3, "bfloat16": 8e-3}[out.dtype.name])
    assert not out[-2:].any()


@every_path
@pytest.mark.parametrize("heads", [1, 33], ids=["streamed", "tiled"])
def test_attention_reads_every_fp8_code(kernel, heads):
    """Sequence `i` has code `i` in a key and in its values. Its query is scaled so that any error in the key shows."""
    codes = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)
    keys, values = np.zeros((2, 256, 2, 1, 67), codes.dtype)
    keys[:, 0, 0, [5, 66]], values[:, :, 0, 66], values[:, 0, 0, 3] = codes[:, None], codes[:, None], 1
    q = np.zeros((256, heads, 67), np.float32)
    q[:, :, [5, 66]] = 1 / np.fmax(np.abs(np.float32(codes)), 2**-9)[:, None, None]
    lens = np.ones(256, np.int32)
    batch = PagedBatch(np.arange(256, dtype=np.int32)[:, None], lens, 2 * lens, 2, True)
    pages = Pages(keys.reshape(512, 1, 67), values.reshape(512, 1, 67))
    out = attend(kernel, Variant(0.5), Queries(q), pages, batch)
    wanted = [
        oracle.attention(q[i : i + 1, :1], np.float64(keys[i]), np.float64(values[i]), 0.5)[0] for i in range(256)
    ]
    np.testing.assert_allclose(out, np.repeat(wanted, heads, 1), rtol=1e-5)  # The two NaN codes give NaN.


@every_path
@pytest.mark.parametrize("heads", [1, 33], ids=["streamed", "tiled"])
def test_bfloat16_attention_to_one_key_gives_back_every_fp8_code(kernel, heads):
    values = np.arange(256, dtype=np.uint8).view(FP8)[None, None]
    batch = PagedBatch(np.int32([[0]]), np.int32([1]), np.int32([1]), 1, True)
    queries, pages = Queries(np.zeros((1, heads, 256), jnp.bfloat16)), Pages(np.zeros_like(values), values)
    out = attend(kernel, Variant(1.0), queries, pages, batch)
    np.testing.assert_array_equal(np.float32(out), np.float32(values).repeat(heads, 1))


@every_write
@pytest.mark.parametrize("stored", [FP8.name, "float16", "bfloat16"])
def test_the_write_rounds_as_numpy_does(kernel, stored):
    """Every bfloat16 and every float16, the numbers half way to the next ones, and those just beside these."""
    codes = np.arange(2**16, dtype=np.uint32)
    halves = np.float32(codes.astype(np.uint16).view(np.float16))
    bits = np.stack([codes << 16, codes << 16 | 0x8000, halves.view(np.uint32), halves.view(np.uint32) | 0x1000])
    x = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    x = np.append(x, np.arange(1024, dtype=np.float32) * 2**-25).reshape(1, -1, 128)  # Ties of subnormal float16.
    (cache,) = jax.jit(kernel.write)([Heads(x, cache=np.zeros(x.shape, stored))], np.int32([0]), np.int32([0]))
    with np.errstate(all="ignore"):
        wanted = (x.clip(-448, 448) if stored == FP8.name else x).astype(stored)
        if (native.paths()[kernel.path], stored) == ("avx512_bf16", "bfloat16"):
            # That instruction reads subnormal numbers as zero.
            wanted[np.abs(x) < np.finfo(np.float32).tiny] = 0
        np.testing.assert_array_equal(np.float32(cache), np.float32(wanted))


def test_a_step_writes_its_caches_in_place_and_makes_the_sines_once():
    rotation, write = Rotation((1.0, 0.5, 0.25, 0.125)), Write().write

    def step(caches, x, positions):
        written = []
        for cache in caches:
            keys = Heads(x, Norm(8, 1e-6), x[0, 0], rotation=rotation, cache=cache)
            x, cache = write([Heads(x, rotation=rotation), keys], positions, positions)
            written.append(cache)
        return written, x

    caches, x = [jax.ShapeDtypeStruct((2**16, 2, 8), jnp.bfloat16)] * 3, np.ones((4, 2, 8), jnp.bfloat16)
    program = jax.jit(step, donate_argnums=0).lower(caches, x, np.arange(4, dtype=np.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**16
    assert program.as_text().count(" sine(") == 1


PRINT_A_DIGEST = """
import hashlib, numpy as np
from tests.test_native_attention import LAYERS, Attention, attend, step_of

results = [np.asarray(attend(Attention(), *step_of(name)[0])).tobytes() for name in LAYERS]
print(hashlib.sha256(b"".join(results)).hexdigest())
"""


@pytest.mark.slow
def test_attentions_bits_do_not_depend_on_the_thread_count():
    def digest(threads):
        environment = os.environ | {"PJRT_NPROC": str(threads)}  # The size of XLA's pool.
        return subprocess.check_output([sys.executable, "-c", PRINT_A_DIGEST], env=environment)

    assert digest(1) == digest(7)
