"""Kimi-K2.5's vision tower and projector: from an image's patches to the rows that stand for it in the decoder."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.dense import project
from moe_jax.kernels.flash_attention import attend_masked
from moe_jax.models.config import VisionConfig
from moe_jax.moe.weights import WeightMaker

_EPS = 1e-5
_FEWEST_TOKENS = 16


class VisionWeight(nnx.Variable):
    """A replicated weight of the vision tower. It is not a `Param`, so training on text leaves it alone."""


def _weight(maker: WeightMaker, *shape: int, fill: float = 0) -> VisionWeight:
    made = maker.matrix(shape, (None, None)) if len(shape) == 2 else maker.vector(shape, (None,), fill)
    return VisionWeight(made.get_value(), **made.get_metadata())


class _Affine(nnx.Module):
    """A linear layer with a bias."""

    def __init__(self, inputs: int, outputs: int, maker: WeightMaker) -> None:
        self.weight, self.bias = _weight(maker, outputs, inputs), _weight(maker, outputs)

    def __call__(self, x: Float[Array, "rows in"]) -> Float[Array, "rows out"]:
        return (project(x, self.weight[...]) + self.bias[...]).astype(x.dtype)


class _VisionNorm(nnx.Module):
    """A layer norm."""

    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        self.eps, self.weight, self.bias = eps, _weight(maker, size, fill=1), _weight(maker, size)

    def __call__(self, x: Float[Array, "rows size"]) -> Float[Array, "rows size"]:
        wide = x.astype(jnp.float32)
        wide -= wide.mean(-1, keepdims=True)
        wide *= lax.rsqrt((wide * wide).mean(-1, keepdims=True) + self.eps)
        return (wide * self.weight[...] + self.bias[...]).astype(x.dtype)


class _Layer(nnx.Module):
    """One ViT layer. Every patch attends to all the patches that are not padding."""

    def __init__(self, config: VisionConfig, maker: WeightMaker) -> None:
        size, self.num_heads = config.hidden_size, config.num_heads
        self.attention_norm, self.mlp_norm = _VisionNorm(size, _EPS, maker), _VisionNorm(size, _EPS, maker)
        self.qkv, self.out = _Affine(size, 3 * size, maker), _Affine(size, size, maker)
        self.up, self.down = _Affine(size, config.mlp_width, maker), _Affine(config.mlp_width, size, maker)

    @jax.jit  # The layers have one tree structure, so they are traced once.
    def __call__(self, x: Array, angles: Float[Array, "patches pairs"], real: Bool[Array, " patches"]) -> Array:
        def rotate(heads: Array) -> Array:
            cos, sin, even, odd = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None], heads[..., ::2], heads[..., 1::2]
            return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], -1).astype(heads.dtype)

        q, k, v = jnp.unstack(self.qkv(self.attention_norm(x)).reshape(len(x), 3, self.num_heads, -1), axis=1)
        mixed = attend_masked(rotate(q), rotate(k), v, None, q.shape[-1] ** -0.5, lambda _: real, real).out
        x += self.out(mixed.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=True))


class PatchLayout(NamedTuple):
    """The order of an image's patches: those of each token together, padded so that few sizes need compiling.

    Attributes:
        order: Each entry's index among the image's patches, which run row by row.
        places: Each entry's row and column in the image.
        size: The image's rows and columns.
    """

    order: Int[np.ndarray, " padded"]
    places: Int[np.ndarray, "padded 2"]
    size: Int[np.ndarray, " 2"]

    @classmethod
    def of(cls, config: VisionConfig, rows: int, columns: int) -> "PatchLayout":
        down, across = config.merge
        order = np.arange(rows * columns).reshape(-1, down, columns // across, across).swapaxes(1, 2).ravel()
        tokens = len(order) // (down * across)
        power = max(_FEWEST_TOKENS, 1 << (tokens - 1).bit_length())
        padded = 3 * power // 4 if _FEWEST_TOKENS < tokens <= 3 * power // 4 else power
        order = np.pad(order, (0, (padded - tokens) * down * across))
        return cls(order, np.stack(np.divmod(order, columns), 1), np.array([rows, columns]))


class Vision(nnx.Module):
    """The vision tower (a ViT) and its projector."""

    def __init__(self, config: VisionConfig, decoder_width: int, maker: WeightMaker) -> None:
        size, merged = config.hidden_size, config.hidden_size * math.prod(config.merge)
        self.config, self.runtime = config, maker.runtime
        self.patches = _Affine(3 * config.patch_size**2, size, maker)
        self.positions = _weight(maker, math.prod(config.position_grid), size)
        self.layers = nnx.List([_Layer(config, maker) for _ in range(config.num_layers)])
        self.norm, self.projector_norm = _VisionNorm(size, _EPS, maker), _VisionNorm(size, config.projector_eps, maker)
        self.projector_in, self.projector_out = _Affine(merged, merged, maker), _Affine(merged, decoder_width, maker)

    def __call__(
        self, patches: Float[Any, "patches 3 side side"], rows: int, columns: int
    ) -> Float[Array, "tokens hidden"]:
        """The embeddings of one image, whose patches run row by row. Differentiable."""
        layout = PatchLayout.of(self.config, rows, columns)
        return encode_padded(self, patches[layout.order], layout)[: rows * columns // math.prod(self.config.merge)]


@jax.jit
@jax.named_scope("vision")
def encode_padded(tower: Vision, patches: Array, layout: PatchLayout) -> Float[Array, "padded_tokens hidden"]:
    partition = tower.runtime.partition
    return partition.automatic(_encode, partition.spec())(tower, patches, layout)


def _encode(tower: Vision, patches: Array, layout: PatchLayout) -> Array:
    config = tower.config
    x = tower.patches(patches.reshape(len(patches), -1).astype(tower.runtime.dtype))
    x += _stretched(tower.positions[...].reshape(*config.position_grid, -1), layout).astype(x.dtype)
    # 2D RoPE: pairs of dimensions alternate between the patch's column and its row.
    count = config.hidden_size // config.num_heads // 4
    frequencies = (config.rope_theta ** -(np.arange(count) / count)).astype(np.float32)
    angles = (frequencies[:, None] * layout.places[:, None, ::-1]).reshape(len(x), -1)
    for layer in tower.layers:
        x = layer(x, angles, jnp.arange(len(x)) < layout.size.prod())
    x = tower.projector_norm(tower.norm(x)).reshape(-1, config.hidden_size * math.prod(config.merge))
    return tower.projector_out(jax.nn.gelu(tower.projector_in(x), approximate=False))


def _stretched(table: Float[Array, "rows columns size"], layout: PatchLayout) -> Float[Array, "patches size"]:
    """The table at each patch's centre, by PyTorch's bicubic interpolation, whose kernel is not `jax.image`'s."""

    def taps(axis: int) -> tuple[Array, Array]:
        centre = (layout.places[:, axis, None] + 0.5) * table.shape[axis] / layout.size[axis] - 0.5
        nearby = jnp.floor(centre) + jnp.arange(-1, 3)
        cubic = functools.partial(jnp.polyval, x=(distance := jnp.abs(centre - nearby)))
        near, far = cubic(jnp.array([1.25, -2.25, 0, 1])), cubic(jnp.array([-0.75, 3.75, -6, 3]))
        return nearby.astype(jnp.int32).clip(0, table.shape[axis] - 1), jnp.where(distance <= 1, near, far)

    (rows, row_weights), (columns, column_weights) = taps(0), taps(1)
    weights = row_weights[:, :, None] * column_weights[:, None, :]
    return (table[rows[:, :, None], columns[:, None, :]] * weights[..., None]).sum((1, 2))
