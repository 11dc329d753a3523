"""`ModelConfig`: everything that tells one decoder from another, and what each of its layers keeps in the cache."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.cache_write import Rotation
from moe_jax.moe import checks
from moe_jax.moe.config import MoEConfig
from moe_jax.sharding import Layout, Partition


class CacheRow(NamedTuple):
    """The shape that one token takes in one field of `Pages`, over all ranks. `lanes` is the head_dim."""

    heads: int
    lanes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedState:
    """A layer's paged KV cache: a `CacheRow` for each token, in each field of `Pages` that its attention uses.

    Attributes:
        dtype: The type that the rows are stored in. None leaves it to the engine's `kv_cache.dtype`.
        window: A query reads only this many positions, its own included, so older pages can be given back.
    """

    keys: CacheRow
    values: CacheRow | None = None
    index_keys: CacheRow | None = None
    dtype: np.dtype | None = None
    window: int | None = None

    @property
    def fields(self) -> dict[str, CacheRow]:
        """The rows in use, by their names in `Pages`."""
        rows = {"keys": self.keys, "values": self.values, "index_keys": self.index_keys}
        return {name: row for name, row in rows.items() if row is not None}


@dataclasses.dataclass(frozen=True)
class SequenceState:
    """A layer's recurrent state: arrays of a fixed size for each sequence, which the layer starts from zeros.

    The layer gets a tuple of these arrays, each with a first axis of slots that `Paged.slots` indexes, and returns it.

    Attributes:
        arrays: Each one's shape and type for one sequence. The first axis is the heads, which the ranks share out.
    """

    arrays: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in self.arrays)


# What a layer's attention keeps between engine steps. The KV cache, its transfer and `fit` are sized from this.
type State = PagedState | SequenceState


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn:
    """The parameters of YaRN, which extends RoPE to a longer context.

    Pairs that turn fewer than `beta_slow` times over `original_length` are slowed by `factor`, those that turn more
    than `beta_fast` times are left alone, and a ramp joins the two. `amplitude` multiplies the rotated values.
    """

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float

    def ramp_limits(self, dim: int, theta: float) -> tuple[float, float]:
        low, high = (
            dim * math.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, dim - 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3:
    """Llama 3's RoPE scaling: like `Yarn`, with a ramp that is linear in the number of turns, and no amplitude."""

    factor: float
    original_length: int
    fewest_turns: float
    most_turns: float


@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary embedding (RoPE). Dimensions are paired as (i, i + dim / 2), or as (2i, 2i + 1) if `interleaved`."""

    theta: float
    yarn: Yarn | None = None
    interleaved: bool = False
    llama3: Llama3 | None = None

    def frequencies(self, dim: int) -> np.ndarray:
        frequencies = self.theta ** -(np.arange(0, dim, 2) / dim)
        if self.yarn:
            low, high = self.yarn.ramp_limits(dim, self.theta)
            slowed = np.clip((np.arange(dim // 2) - low) / (high - low or 1e-3), 0, 1)
            frequencies *= 1 - slowed + slowed / self.yarn.factor
        if ramp := self.llama3:
            turns = ramp.original_length * frequencies / (2 * math.pi)
            frequencies *= np.interp(turns, [ramp.fewest_turns, ramp.most_turns], [1 / ramp.factor, 1])
        return frequencies.astype(np.float32)

    def rotation(self, dim: int, start: int = 0) -> Rotation:
        """The rotation of `dim` dimensions of a head, from `start` on."""
        amplitude = self.yarn.amplitude if self.yarn else 1.0
        return Rotation(tuple(self.frequencies(dim).tolist()), amplitude, self.interleaved, start)


def _check_rotary(dim: int) -> None:
    if dim % 2 or not dim:
        raise MoEJaxError(f"Rotary embeddings need an even number of lanes, not {dim}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The sizes and options of grouped-query attention (GQA).

    Attributes:
        scale: Multiplies the scores.
        bias: Whether the projections have biases. The output's has none if `out_bias` is false.
        qk_norm: Normalise each head of the queries and keys, before RoPE.
        wide_qk_norm: Normalise the queries and keys over all of a token's heads at once.
        clip: The largest magnitude of the queries, keys and values, after a wide norm.
        rotary_dim: Partial RoPE: only this many of a head's first dimensions are rotated.
        gated: The `q` projection also gives a gate for each head, whose sigmoid multiplies that head's output.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    out_bias: bool = True
    wide_qk_norm: bool = False
    clip: float | None = None
    rotary_dim: int | None = None
    gated: bool = False

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise MoEJaxError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly.")
        _check_rotary(self.head_dim if self.rotary_dim is None else self.rotary_dim)

    def state(self, window: int | None) -> PagedState:
        row = CacheRow(self.num_kv_heads, self.head_dim)
        return PagedState(keys=row, values=row, window=window)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """The indexer of DeepSeek Sparse Attention (DSA), which chooses the `top_k` keys that each query sees.

    If it is `shared`, the layers after it that have no indexer use its choice.
    """

    num_heads: int
    head_dim: int
    top_k: int
    rope: Rope
    shared: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig:
    """The sizes of multi-head latent attention (MLA). The query and key head_dim is `nope_dim + rope_dim`.

    Attributes:
        shared_top_k: In place of an `indexer`: attend to this many keys, which an earlier layer's indexer chose.
    """

    num_heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    bias: bool = False
    indexer: IndexerConfig | None = None
    shared_top_k: int | None = None

    def __post_init__(self) -> None:
        _check_rotary(self.rope_dim)
        if self.indexer and (self.q_rank is None or self.indexer.head_dim < self.rope_dim):
            raise MoEJaxError("An indexer needs q_lora_rank, and an index_head_dim of at least qk_rope_head_dim.")

    @property
    def top_k(self) -> int | None:
        """The most keys that a query sees, if attention is sparse."""
        return self.indexer.top_k if self.indexer else self.shared_top_k

    def state(self, window: int | None) -> PagedState:
        """One cached key for all heads: the latent and its RoPE part. The values are read from that latent too."""
        index_keys = CacheRow(1, self.indexer.head_dim) if self.indexer else None
        return PagedState(keys=CacheRow(1, self.kv_rank + self.rope_dim), index_keys=index_keys)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaConfig:
    """The sizes of Gated DeltaNet: linear attention by the gated delta rule, after a short causal convolution.

    Attributes:
        num_heads: Value heads. Several share one query and key head.
        fused: The input projections are two, `qkvz` and `ba`, ordered by key head as in Qwen3-Next. Otherwise four.
        output_gate: `silu` or `sigmoid`: the activation of `z`, which gates the normed output.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    fused: bool
    activation: str = "silu"
    output_gate: str = "silu"

    def __post_init__(self) -> None:
        if self.num_heads % self.num_key_heads:
            raise MoEJaxError(
                f"{self.num_heads} linear value heads cannot share {self.num_key_heads} key heads evenly."
            )

    def state(self, window: int | None) -> SequenceState:
        """Each head's recurrent state, and the last inputs of its convolution."""
        shapes = (self.key_dim, self.value_dim), (self.conv_width - 1, 2 * self.key_dim + self.value_dim)
        return SequenceState(tuple(jax.ShapeDtypeStruct((self.num_heads, *shape), np.float32) for shape in shapes))


# The config of a block's mixer: its attention, of any kind. Each has `num_heads`, and declares its `state`.
MixerConfig = AttentionConfig | LatentAttentionConfig | GatedDeltaConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The sizes of a vision tower: a ViT over square patches, and an MLP that projects to the decoder's width.

    Attributes:
        image_token_id: The token whose embedding an image's rows replace.
        patch_size: Pixels on a side.
        merge: The patches, down and across, that make one token.
        position_grid: The rows and columns of the position embeddings, which are interpolated to each image.
    """

    image_token_id: int
    patch_size: int
    merge: tuple[int, int]
    position_grid: tuple[int, int]
    num_layers: int
    num_heads: int
    hidden_size: int
    mlp_width: int
    rope_theta: float
    projector_eps: float

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_heads):
            raise MoEJaxError(
                f"The vision tower's {self.hidden_size} lanes do not make {self.num_heads} heads of a multiple of 4."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture of a pre-norm decoder. Its three scales multiply embeddings, residual updates and logits.

    Attributes:
        max_positions: The usable context, with what YaRN adds to it.
        attention: The attention of every block that `mixers` does not name.
        moe: The layer of experts. A model with no such layer describes its MLP here, as a single expert.
        mixers: Pairs of a block's number and the config of its own kind of attention, for hybrid models.
        dense_layers: The blocks that have an MLP of `dense_width` in place of experts.
        windowed_layers: The blocks whose queries see only the last `window` positions.
        zero_centred_norms: The block, final and QK norms multiply by `1 + weight`.
        router_jitter: In training, each value of an MoE layer's input is multiplied by a random number this near to 1.
        attention_dropout: In training, the share of the attention's weights that are dropped.
    """

    vocab_size: int
    num_layers: int
    max_positions: int
    attention: AttentionConfig | LatentAttentionConfig
    moe: MoEConfig
    norm_eps: float
    tie_embeddings: bool = False
    dense_layers: tuple[int, ...] = ()
    dense_width: int = 0
    windowed_layers: tuple[int, ...] = ()
    window: int | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    mixers: tuple[tuple[int, MixerConfig], ...] = ()
    zero_centred_norms: bool = False
    vision: VisionConfig | None = None
    router_jitter: float = 0.0
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.mixers, tuple) or not all(map(_is_layer_and_mixer, self.mixers)):
            raise MoEJaxError(f"mixers must be a tuple of (layer, mixer's config) pairs, not {self.mixers!r}.")
        if len(dict(self.mixers)) < len(self.mixers):
            raise MoEJaxError(f"mixers names a layer twice: {[layer for layer, _ in self.mixers]}.")

    @property
    def hidden_size(self) -> int:
        return self.moe.hidden_size

    @property
    def has_noise(self) -> bool:
        return bool(self.router_jitter or self.attention_dropout)

    @property
    def moe_layer_ids(self) -> tuple[int, ...]:
        return tuple(i for i in range(self.num_layers) if i not in self.dense_layers)

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.windowed_layers else None

    def mixer_of(self, layer: int) -> MixerConfig:
        return dict(self.mixers).get(layer, self.attention)

    @property
    def states(self) -> tuple[State, ...]:
        """What each layer keeps in the cache."""
        return tuple(self.mixer_of(layer).state(self.window_of(layer)) for layer in range(self.num_layers))


def _is_layer_and_mixer(pair: object) -> bool:
    match pair:
        case tuple((int(layer), mixer)):
            return layer >= 0 and isinstance(mixer, MixerConfig)
    return False


def check_layout(config: ModelConfig, layout: Layout) -> None:
    if config.moe_layer_ids:
        checks.check_layout(config.moe, layout)
    Partition(layout).check_divides("stored", config.hidden_size, "hidden_size")
    for mixer in dict.fromkeys(map(config.mixer_of, range(config.num_layers))):
        field = "linear_num_value_heads" if isinstance(mixer, GatedDeltaConfig) else "num_attention_heads"
        Partition(layout).check_divides("dense", mixer.num_heads, field)
    Partition(layout).check_divides("dense", config.dense_width, "the dense layers' intermediate_size")
