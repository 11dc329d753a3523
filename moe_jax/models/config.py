"""`ModelConfig`: everything that tells one decoder from another."""

import dataclasses

from moe_jax.errors import MoEJaxError
from moe_jax.models.rope import Rope
from moe_jax.models.state import PagedState, Row
from moe_jax.moe import checks
from moe_jax.moe.config import MoEConfig
from moe_jax.sharding import Layout, Partition

# Several times the largest published sizes. Layers are unrolled, so a wrong count would otherwise be a long wait.
MAX_LAYERS = 512
MAX_HEADS = 4096  # Also of the lanes in a head.
MAX_WIDTH = 2**20
MAX_VOCABULARY = 2**24
MAX_POSITIONS = 2**31 - 1


def _check_rotary(dim: int) -> None:
    if dim % 2 or not dim:
        raise MoEJaxError(f"Rotary embeddings need an even number of lanes, not {dim}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Grouped-query attention. `scale` multiplies the scores, and `qk_norm` normalises each head before RoPE."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    bias: bool = False
    qk_norm: bool = False
    sinks: bool = False

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise MoEJaxError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly.")
        _check_rotary(self.head_dim)

    def state(self, window: int | None) -> PagedState:
        row = Row(self.num_kv_heads, self.head_dim)
        return PagedState(keys=row, values=row, window=window)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """A small attention of its own, which chooses the `top_k` keys that each query sees."""

    num_heads: int
    head_dim: int
    top_k: int
    rope: Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig:
    """DeepSeek's multi-head latent attention. A head's query and key have `nope_dim + rope_dim` lanes."""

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

    def __post_init__(self) -> None:
        _check_rotary(self.rope_dim)
        if self.indexer and (self.q_rank is None or self.indexer.head_dim < self.rope_dim):
            raise MoEJaxError("An indexer needs q_lora_rank, and an index_head_dim of at least qk_rope_head_dim.")

    def state(self, window: int | None) -> PagedState:
        """All heads share one key, the latent and its rotary lanes, and the values are read from it."""
        index_keys = Row(1, self.indexer.head_dim) if self.indexer else None
        return PagedState(keys=Row(1, self.kv_rank + self.rope_dim), index_keys=index_keys)


type MixerConfig = AttentionConfig | LatentAttentionConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A pre-norm decoder. The three scales multiply the embeddings, each block's output, and the logits.

    Attributes:
        max_positions: The usable context, with what YaRN adds to it.
        attention: The mixer of every block that `mixers` does not name.
        mixers: Pairs of a block's number and its own mixer.
        dense_layers: The blocks that have an MLP of `dense_width` in place of experts.
        windowed_layers: The blocks whose queries see only the last `window` positions.
    """

    vocab_size: int
    num_layers: int
    max_positions: int
    attention: MixerConfig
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

    def __post_init__(self) -> None:
        if not isinstance(self.mixers, tuple) or not all(map(_is_layer_and_mixer, self.mixers)):
            raise MoEJaxError(f"mixers must be a tuple of (layer, mixer's config) pairs, not {self.mixers!r}.")
        if len(dict(self.mixers)) < len(self.mixers):
            raise MoEJaxError(f"mixers names a layer twice: {[layer for layer, _ in self.mixers]}.")

    @property
    def hidden_size(self) -> int:
        return self.moe.hidden_size

    @property
    def moe_layer_ids(self) -> tuple[int, ...]:
        return tuple(i for i in range(self.num_layers) if i not in self.dense_layers)

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.windowed_layers else None

    def mixer_of(self, layer: int) -> MixerConfig:
        return dict(self.mixers).get(layer, self.attention)

    @property
    def states(self) -> tuple[PagedState, ...]:
        """What each layer declares."""
        return tuple(self.mixer_of(layer).state(self.window_of(layer)) for layer in range(self.num_layers))


def _is_layer_and_mixer(pair: object) -> bool:
    match pair:
        case tuple((int(layer), AttentionConfig() | LatentAttentionConfig())):
            return layer >= 0
    return False


def check_layout(config: ModelConfig, layout: Layout) -> None:
    checks.check_layout(config.moe, layout)
    for heads in sorted({config.mixer_of(layer).num_heads for layer in range(config.num_layers)}):
        Partition(layout).check_divides("dense", heads, "num_attention_heads")
    Partition(layout).check_divides("dense", config.dense_width, "the dense layers' intermediate_size")
