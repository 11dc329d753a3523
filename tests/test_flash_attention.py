"""Attention within packed documents, against NumPy."""

import pytest

from tests.helpers import MOSAIC, ON_GPU, backends_of, extra, kernels
from tests.kernel_checks import check_flash_attention


@pytest.mark.parametrize("backend", backends_of("flash_attention"))
@pytest.mark.parametrize(
    ("length", "sizes", "options"),
    [
        (150, (4, 2, 24, 16), {"window": 37, "sinks": True}),
        extra(150, (4, 2, 24, 16), {}),
        extra(300, (6, 2, 64, 64), {"contiguous": True, "dtype": "bfloat16"}),
        extra(256, (2, 1, 16, 16), {"contiguous": True, "window": 70, "sinks": True}),
        extra(140, (2, 2, 192, 128), {"dtype": "bfloat16", "sinks": True}),
        extra(20, (2, 2, 256, 256), {"window": 2}),
        extra(20, (2, 1, 576, 512), {"window": 20}),
    ],
)
def test_it_matches_numpy(backend, length, sizes, options):
    check_flash_attention(kernels(backend), length, sizes, **options)


@pytest.mark.skipif(ON_GPU, reason="The native kernels run on CPUs.")
def test_the_native_gradients_skip_the_blocks_outside_a_window():
    check_flash_attention(kernels("native"), 300, (4, 2, 24, 16), window=37, sinks=True, dtype="bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "sizes", "options"),
    [
        (100, (2, 1, 64, 64), {"sinks": True}),
        extra(250, (4, 2, 128, 128), {"window": 70}),
        extra(128, (1, 1, 192, 128), {"contiguous": True}),
    ],
)
def test_the_mosaic_gradients_are_right_and_have_no_race(length, sizes, options):
    check_flash_attention(kernels(MOSAIC), length, sizes, dtype="bfloat16", **options)
