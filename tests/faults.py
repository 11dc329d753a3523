"""Faults to plant in the GPU kernels, of the kinds that a loose check lets through."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from moe_jax.kernels.flash_attention.triton import Triton
from moe_jax.kernels.grouped_matmul import mosaic
from moe_jax.kernels.paged_attention.batch import query_blocks
from moe_jax.kernels.paged_attention.launches import Launches


def shrink_one_sequence(monkeypatch):
    """The third, which is the longest both in the trial and in the whole models, comes out 10% too small."""

    def attend(kernel, q, pages, batch, *rest, original=Launches.attend):
        factor = jnp.where(query_blocks(batch, len(q), 1).sequence == 2, 0.9, 1)
        return (original(kernel, q, pages, batch, *rest) * factor[:, None, None]).astype(q.dtype)

    monkeypatch.setattr(Launches, "attend", attend)


def spoil_the_second_turn(monkeypatch):
    """Each program of Hopper's grouped matmul doubles the sums of its second block."""
    factors = []

    def for_each_block(tiles, blocks, run):
        @pl.loop(lax.axis_index("program"), tiles * blocks, step=lax.axis_size("program"))
        def _(place):
            factors.append(jnp.where(place // lax.axis_size("program") == 1, 2.0, 1.0))
            run(place // blocks, place % blocks)

    def store_sums(totals, *place, original=mosaic.store_sums):
        original([total * factors[-1] for total in totals], *place)

    monkeypatch.setattr(mosaic, "for_each_block", for_each_block)
    monkeypatch.setattr(mosaic, "store_sums", store_sums)


def shift_the_lse(monkeypatch):
    """Flash attention's log-sum-exp is 0.15 too large."""

    def forward(*args, original=Triton.forward):
        attended = original(*args)
        return attended._replace(lse=attended.lse + 0.15)

    monkeypatch.setattr(Triton, "forward", forward)
