"""`ModelConfig`: everything that tells one decoder from another."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from moe_jax.errors import MoEJaxError
from moe_jax.models.mixers.config import MixerConfig, SoftmaxConfig
from moe_jax.models.mixers.state import Kept, PagedState, SequenceState
from moe_jax.moe import checks
from moe_jax.moe.config import MoEConfig
from moe_jax.sharding import Layout, Partition


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedStreams:
    """Several residual streams. A sublayer reads their mean under gates of low `rank`, and adds to each by a weight.

    The streams are normed as they are read, so the blocks and the head have no other norms.
    """

    count: int
    rank: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class SinkhornStreams:
    """Several residual streams, which each sublayer also mixes: manifold-constrained hyper-connections (mHC).

    Attributes:
        rounds: Of Sinkhorn's iteration, which makes the rows and columns of the mixing matrix sum to 1.
        learned_merge: The head reads the streams by learned weights. Otherwise it reads their mean.
    """

    count: int
    rounds: int = 20
    eps: float = 1e-6
    learned_merge: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionResiduals:
    """The stream starts again every `block_size` layers. A sublayer reads a softmax of it and the earlier ones."""

    block_size: int


ResidualConfig = GatedStreams | SinkhornStreams | AttentionResiduals


@dataclasses.dataclass(frozen=True, kw_only=True)
class NgramConfig:
    """A table of embeddings for the n-grams that end at each token, found by hashing. It stays on the host or the disk.

    Attributes:
        longest: There are `num_heads` hashes for each length of n-gram from 2 to this.
        least_rows: Each hash has a prime number of rows: the next primes from this on, after the first `skipped`.
        row_multiple: The table is padded to a multiple of this many rows.
        shards: An export cuts the table into this many tensors.
        separator_id: No n-gram reaches back past this token. It also stands in for the tokens that are not there.
        conv_width: The taps of the convolution that follows, which are `longest` tokens apart.
    """

    longest: int = 3
    num_heads: int
    head_dim: int
    least_rows: int
    skipped: int = 0
    row_multiple: int = 1
    shards: int = 1
    separator_id: int
    conv_width: int = 4

    def __post_init__(self) -> None:
        if self.longest < 2:
            raise MoEJaxError(f"An n-gram has at least 2 tokens, not {self.longest}.")

    @property
    def num_hashes(self) -> int:
        return (self.longest - 1) * self.num_heads

    @property
    def hash_sizes(self) -> tuple[int, ...]:
        return _primes(self.least_rows, self.skipped + self.num_hashes)[self.skipped :]

    @property
    def shape(self) -> tuple[int, int]:
        return -(-sum(self.hash_sizes) // self.row_multiple) * self.row_multiple, self.head_dim

    def kept(self, width: int, drafts: int) -> tuple[Kept, ...]:
        """The last tokens' ids, and the last inputs of the convolution, which are `width` wide."""
        reach = max(1, (self.conv_width - 1) * self.longest)
        ids = Kept("ngram_ids", (1, self.longest - 1 + drafts, 1), "int32")
        return ids, Kept("ngram_values", (1, reach + drafts, width))


@functools.cache
def _primes(least: int, count: int) -> tuple[int, ...]:
    numbers = itertools.count(max(least, 2))
    return tuple(itertools.islice((n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1))), count))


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
        mixers: Pairs of a block's number and the config of its own kind of attention, or None if it has none.
        dense_layers: The blocks that have an MLP of `dense_width` in place of experts.
        mixer_only_layers: The blocks that have neither.
        mlp_beside_experts: Every block with experts has such an MLP too. Each of the two has a norm before and after
            it, and the router has one of its own.
        token_routed_layers: The blocks in which a table gives each token id its experts. The router only weights them.
        windowed_layers: The blocks whose queries see only the last `window` positions.
        residual: How sublayers read and write the residual stream, if they do not simply add to one.
        ngrams: Pairs of a block's number and the n-gram embeddings that are added to the stream before it.
        post_norms: Each sublayer's output is normed before it is added to the stream.
        block_scales: Each block multiplies the stream by a stored number at its end.
        logit_cap: The logits are squashed by `tanh` to within this of zero.
        zero_centred_norms: The block, final and QK norms multiply by `1 + weight`.
        router_jitter: In training, each value of an MoE layer's input is multiplied by a random number this near to 1.
        attention_dropout: In training, the share of the attention's weights that are dropped.
    """

    vocab_size: int
    num_layers: int
    max_positions: int
    attention: SoftmaxConfig
    moe: MoEConfig
    norm_eps: float
    tie_embeddings: bool = False
    dense_layers: tuple[int, ...] = ()
    dense_width: int = 0
    mixer_only_layers: tuple[int, ...] = ()
    mlp_beside_experts: bool = False
    token_routed_layers: tuple[int, ...] = ()
    windowed_layers: tuple[int, ...] = ()
    window: int | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    mixers: tuple[tuple[int, MixerConfig | None], ...] = ()
    residual: ResidualConfig | None = None
    ngrams: tuple[tuple[int, NgramConfig], ...] = ()
    post_norms: bool = False
    block_scales: bool = False
    zero_centred_norms: bool = False
    vision: VisionConfig | None = None
    router_jitter: float = 0.0
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.mixers, tuple) or not all(map(_is_layer_and_mixer, self.mixers)):
            raise MoEJaxError(f"mixers must be a tuple of (layer, mixer's config) pairs, not {self.mixers!r}.")
        if len(dict(self.mixers)) < len(self.mixers):
            raise MoEJaxError(f"mixers names a layer twice: {[layer for layer, _ in self.mixers]}.")
        for layer in self.windowed_layers:
            if getattr(self.mixer_of(layer), "indexer", None):
                raise MoEJaxError(f"Layer {layer} cannot have both a sliding window and an indexer.")

    @property
    def hidden_size(self) -> int:
        return self.moe.hidden_size

    @property
    def stream_shape(self) -> tuple[int, ...]:
        """A token's part of the residual stream."""
        several = isinstance(self.residual, GatedStreams | SinkhornStreams) and self.residual.count
        return (several, self.hidden_size) if several else (self.hidden_size,)

    @property
    def num_streams(self) -> int:
        """The most residual streams that there are at once."""
        if isinstance(self.residual, AttentionResiduals):
            return 1 + -(-self.num_layers // self.residual.block_size)
        return math.prod(self.stream_shape) // self.hidden_size

    @property
    def drafts_from_streams(self) -> bool:
        """Whether a draft layer takes several residual streams, as it does where the head learns to merge them."""
        residual = self.residual
        return isinstance(residual, GatedStreams) or (isinstance(residual, SinkhornStreams) and residual.learned_merge)

    @property
    def has_noise(self) -> bool:
        return bool(self.router_jitter or self.attention_dropout)

    @property
    def reads_token_ids(self) -> bool:
        """Whether a block needs more of a token than its embedding."""
        return any(layer < self.num_layers for layer in (*self.token_routed_layers, *dict(self.ngrams)))

    @property
    def moe_layer_ids(self) -> tuple[int, ...]:
        return tuple(i for i in range(self.num_layers) if i not in self.dense_layers + self.mixer_only_layers)

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.windowed_layers else None

    def mixer_of(self, layer: int) -> MixerConfig | None:
        return dict(self.mixers).get(layer, self.attention)

    def ngrams_of(self, layer: int) -> NgramConfig | None:
        return dict(self.ngrams).get(layer)

    @property
    def paged_states(self) -> dict[int, PagedState]:
        """By layer, for those that have pages."""
        mixers = {layer: self.mixer_of(layer) for layer in range(self.num_layers)}
        return {i: pages for i, mixer in mixers.items() if mixer and (pages := mixer.pages(self.window_of(i)))}

    def sequence_states(self, drafts: int = 0) -> dict[int, SequenceState]:
        """By layer, for those that keep arrays for each sequence. A step may end with so many `drafts`."""
        width = math.prod(self.stream_shape)

        def kept(layer: int) -> tuple[Kept, ...]:
            mixer, ngrams = self.mixer_of(layer), self.ngrams_of(layer)
            return *(mixer.kept(drafts) if mixer else ()), *(ngrams.kept(width, drafts) if ngrams else ())

        return {layer: SequenceState(own) for layer in range(self.num_layers) if (own := kept(layer))}

    def with_draft_layer(self) -> "ModelConfig":
        """The config with an MTP draft layer's block as one more. It has the usual `attention`, and experts."""
        return dataclasses.replace(self.with_layers(range(self.num_layers)), num_layers=self.num_layers + 1)

    def with_layers(self, layers: Sequence[int]) -> "ModelConfig":
        """The config of a model that is made of these layers."""

        def among(some: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(new for new, old in enumerate(layers) if old in some)

        return dataclasses.replace(
            self,
            num_layers=len(layers),
            dense_layers=among(self.dense_layers),
            mixer_only_layers=among(self.mixer_only_layers),
            token_routed_layers=among(self.token_routed_layers),
            windowed_layers=among(self.windowed_layers),
            mixers=tuple(enumerate(map(self.mixer_of, layers))),
            ngrams=tuple((new, own) for new, own in enumerate(map(self.ngrams_of, layers)) if own),
        )


def _is_layer_and_mixer(pair: object) -> bool:
    match pair:
        case tuple((int(layer), mixer)):
            return layer >= 0 and isinstance(mixer, MixerConfig | None)
    return False


def check_layout(config: ModelConfig, layout: Layout) -> None:
    partition = Partition(layout)
    if config.moe_layer_ids:
        checks.check_layout(config.moe, layout)
    partition.check_divides("stored", config.hidden_size, "hidden_size")
    for mixer in dict.fromkeys(map(config.mixer_of, range(config.num_layers))):
        for name, size in mixer.split_sizes().items() if mixer else ():
            partition.check_divides("dense", size, name)
    partition.check_divides("dense", config.dense_width, "the dense layers' intermediate_size")
