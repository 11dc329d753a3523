"""The config of each kind of mixer: a block's attention, or whatever else mixes positions."""

import dataclasses
from typing import Literal, get_args

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.mixers.rope import Rope
from moe_jax.models.mixers.state import CacheRow, Kept, PagedState

Pooling = Literal["mean", "gated", "overlapping", "scores"]


class _Mixer:
    """What every mixer's config declares."""

    def pages(self, window: int | None) -> PagedState | None:
        """What it keeps for each token."""
        return None

    def kept(self, drafts: int) -> tuple[Kept, ...]:
        """What it keeps for each sequence, with room to take back so many of its last tokens."""
        return ()

    @property
    def most_seen(self) -> int | None:
        """The most tokens whose keys a query reads, if attention is sparse."""
        return None

    @property
    def query_width(self) -> int:
        """The lanes of all of a token's queries, as they meet the cache."""
        raise NotImplementedError

    def split_sizes(self) -> dict[str, int]:
        """The counts that tensor-parallel ranks must divide, by their names in `config.json`."""
        raise NotImplementedError


def _check_rotary(dim: int) -> None:
    if dim % 2 or not dim:
        raise MoEJaxError(f"Rotary embeddings need an even number of lanes, not {dim}.")


def _check_shared(heads: int, kind: str, shared: int, shared_kind: str) -> None:
    if heads % shared:
        raise MoEJaxError(f"{heads} {kind} cannot share {shared} {shared_kind} evenly.")


def unpooled_keys(name: str, pool: int, pooling: Pooling | None, dim: int, drafts: int) -> tuple[Kept, ...]:
    """The last tokens' keys and gates, which a later step needs to finish their pool."""
    if pooling in (None, "scores"):
        return ()
    pools = 2 if pooling == "overlapping" else 1
    return (Kept(name, (1, max(1, pools * pool - 1) + drafts, pools * dim * (1 if pooling == "mean" else 2))),)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """The indexer of sparse attention: small heads that score the keys, so that a query need see only the `top_k` best.

    With a `pooling`, it chooses `top_k` pools of `pool` consecutive tokens. With none it is that of DeepSeek Sparse
    Attention (DSA), which only MLA has.

    Attributes:
        rope: For DSA. A pooled indexer has its attention's.
        shared: The layers after it that have no indexer use its choice.
        pooling: `mean` scores the mean of a pool's keys, `gated` a learned softmax of them for each lane, and
            `overlapping` the same over this pool and the one before. A query also sees its own unfinished pool.
            With `scores`, a pool has the score of its best key, and each KV head has its own head of the indexer.
        local_pools: With `scores`, this many of a query's latest pools are always among those chosen.
        weighted: The heads' scores have learned weights. Otherwise each head of the queries is normed.
        layer_norm: Each token's key has a layer norm. Otherwise the pool's key has an RMS norm.
        fused: One matrix, `qk`, makes the queries and the keys.
    """

    num_heads: int
    head_dim: int
    top_k: int
    rope: Rope | None = None
    shared: bool = False
    pool: int = 1
    pooling: Pooling | None = None
    local_pools: int = 1
    weighted: bool = True
    layer_norm: bool = False
    fused: bool = False

    def __post_init__(self) -> None:
        if self.pooling is not None or self.pool > 1:
            check_choice("pooling", self.pooling, get_args(Pooling))
        if self.pooling == "scores" and self.local_pools > self.top_k:
            raise MoEJaxError(f"An indexer cannot keep {self.local_pools} local blocks among only {self.top_k}.")

    @property
    def most_seen(self) -> int:
        """The most tokens that a query sees."""
        return self.top_k * self.pool + (0 if self.pooling == "scores" else self.pool - 1)

    @property
    def row(self) -> CacheRow:
        return CacheRow(1, self.head_dim, 1 if self.pooling == "scores" else self.pool)

    def kept(self, drafts: int) -> tuple[Kept, ...]:
        return unpooled_keys("unpooled_index_keys", self.pool, self.pooling, self.head_dim, drafts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig(_Mixer):
    """The sizes and options of grouped-query attention (GQA).

    Attributes:
        scale: Multiplies the scores.
        rope: None for attention that is given no positions (NoPE).
        bias: Whether the projections have biases. The output's has none if `out_bias` is false.
        qk_norm: Normalise each head of the queries and keys, before RoPE.
        wide_qk_norm: Normalise the queries and keys over all of a token's heads at once.
        clip: The largest magnitude of the queries, keys and values, after a wide norm.
        rotary_dim: Partial RoPE: only this many of a head's first dimensions are rotated.
        gated: The `q` projection also gives a gate for each head, whose sigmoid multiplies that head's output.
        value_norm: Normalise each head of the values, with no weight.
        values_are_keys: There is no `v` projection. The values are the `k` projection's results.
        shared_row: Take pages of this shape, which must hold a whole number of the layer's own. Layers of different
            sizes can then use each other's pages.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    out_bias: bool = True
    wide_qk_norm: bool = False
    clip: float | None = None
    rotary_dim: int | None = None
    gated: bool = False
    value_norm: bool = False
    values_are_keys: bool = False
    shared_row: CacheRow | None = None
    indexer: IndexerConfig | None = None

    def __post_init__(self) -> None:
        _check_shared(self.num_heads, "attention heads", self.num_kv_heads, "KV heads")
        turned = self.head_dim if self.rotary_dim is None else self.rotary_dim
        if self.rope:
            _check_rotary(turned)
        if (indexer := self.indexer) is None:
            return
        check_choice("pooling", indexer.pooling, get_args(Pooling))
        if self.rope and indexer.head_dim < turned:
            raise MoEJaxError(f"The indexer's heads of {indexer.head_dim} cannot hold RoPE's {turned} lanes.")
        if indexer.pooling == "scores" and self.sinks:
            raise MoEJaxError("An indexer that pools scores cannot be used with sinks.")
        if indexer.pooling == "scores" and indexer.num_heads != self.num_kv_heads:
            raise MoEJaxError(
                f"This indexer needs a head for each of the {self.num_kv_heads} KV heads, not {indexer.num_heads}."
            )

    @property
    def most_seen(self) -> int | None:
        return self.indexer.most_seen if self.indexer else None

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim

    def pages(self, window: int | None) -> PagedState:
        own, index_keys = CacheRow(self.num_kv_heads, self.head_dim), self.indexer.row if self.indexer else None
        if shared := self.shared_row:
            return PagedState(keys=shared, values=shared, index_keys=index_keys, window=window, own_row=own)
        return PagedState(keys=own, values=own, index_keys=index_keys, window=window)

    def kept(self, drafts: int) -> tuple[Kept, ...]:
        return self.indexer.kept(drafts) if self.indexer else ()

    def split_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(_Mixer):
    """The sizes of multi-head latent attention (MLA). The query and key head_dim is `nope_dim + rope_dim`.

    Attributes:
        rope: With None, the `rope_dim` lanes are still shared by all heads, but are not rotated.
        shared_top_k: In place of an `indexer`: attend to this many keys, which an earlier layer's indexer chose.
        gated: The sigmoid of a projection, `gate`, multiplies the heads' outputs.
        norm_eps: That of the latents' norms. Most families have this one, whatever their `rms_norm_eps`.
    """

    num_heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope | None
    bias: bool = False
    indexer: IndexerConfig | None = None
    shared_top_k: int | None = None
    gated: bool = False
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        if self.rope:
            _check_rotary(self.rope_dim)
        if self.indexer and (self.q_rank is None or self.indexer.head_dim < self.rope_dim):
            raise MoEJaxError("An indexer needs q_lora_rank, and an index_head_dim of at least qk_rope_head_dim.")
        if self.indexer and (self.indexer.pooling == "scores" or self.indexer.fused):
            raise MoEJaxError("An indexer that pools scores, or that is fused, is only for GQA.")

    @property
    def most_seen(self) -> int | None:
        return self.indexer.most_seen if self.indexer else self.shared_top_k

    @property
    def query_width(self) -> int:
        return self.num_heads * (self.kv_rank + self.rope_dim)

    def pages(self, window: int | None) -> PagedState:
        """One cached key for all heads: the latent and its RoPE part. The values are read from that latent too."""
        index_keys = self.indexer.row if self.indexer else None
        return PagedState(keys=CacheRow(1, self.kv_rank + self.rope_dim), index_keys=index_keys)

    def kept(self, drafts: int) -> tuple[Kept, ...]:
        return self.indexer.kept(drafts) if self.indexer else ()

    def split_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig(_Mixer):
    """Attention to a short window of tokens, and to one compressed key for each earlier pool of tokens.

    There is one KV head, whose keys are also its values. RoPE turns their last `rope_dim` lanes, and so the results
    are turned back.

    Attributes:
        out_groups: The heads' outputs are cut into so many groups, each of which is projected to `out_rank` lanes.
        pool: The tokens that make one compressed key. With None there is only the window.
        indexer: It chooses among the compressed keys, whose pools then overlap. With None a query sees them all.
    """

    num_heads: int
    head_dim: int
    q_rank: int
    rope_dim: int
    rope: Rope
    window: int
    out_groups: int
    out_rank: int
    pool: int | None = None
    indexer: IndexerConfig | None = None

    def __post_init__(self) -> None:
        _check_rotary(self.rope_dim)
        _check_shared(self.num_heads * self.head_dim, "lanes of attention's output", self.out_groups, "o_groups")
        if self.rope_dim > min(self.head_dim, self.indexer.head_dim if self.indexer else self.head_dim):
            raise MoEJaxError(f"head_dim and index_head_dim must each hold RoPE's {self.rope_dim} lanes.")

    @property
    def pooling(self) -> Pooling | None:
        return None if self.pool is None else "overlapping" if self.indexer else "gated"

    @property
    def most_seen(self) -> int | None:
        return self.indexer.top_k * self.indexer.pool if self.indexer else None

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim

    def pages(self, window: int | None) -> PagedState | None:
        if self.pool is None:
            return None
        index_keys = self.indexer.row if self.indexer else None
        return PagedState(keys=CacheRow(1, self.head_dim, self.pool), index_keys=index_keys)

    def kept(self, drafts: int) -> tuple[Kept, ...]:
        window = Kept("window", (1, max(1, self.window - 1) + drafts, self.head_dim))
        unpooled = unpooled_keys("unpooled_keys", self.pool or 1, self.pooling, self.head_dim, drafts)
        return window, *unpooled, *(self.indexer.kept(drafts) if self.indexer else ())

    def split_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.num_heads, "o_groups": self.out_groups}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearAttentionConfig(_Mixer):
    """What all kinds of linear attention have: a short causal convolution, and a memory for each head.

    Attributes:
        num_heads: Value heads. Several may share one query and key head.
        activation: It follows the convolution.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    activation: str = "silu"

    def __post_init__(self) -> None:
        _check_shared(self.num_heads, "linear value heads", self.num_key_heads, "key heads")

    @property
    def query_width(self) -> int:
        return self.num_heads * self.key_dim

    def kept(self, drafts: int) -> tuple[Kept, ...]:
        """Each head's memory, and the last inputs of its convolution.

        With drafts, the memory has taken in only the first `settled` tokens. The later ones' inputs are `unsettled`.
        """
        heads, key_dim, value_dim = self.num_heads, self.key_dim, self.value_dim
        inputs = heads, max(1, self.conv_width - 1) + drafts, 2 * key_dim + value_dim
        always = Kept("memory", (heads, key_dim, value_dim)), Kept("unconvolved", inputs)
        if not drafts:
            return always
        unsettled = Kept("unsettled", (heads, 1 + drafts, key_dim + value_dim + self.gate_lanes))
        return *always, unsettled, Kept("settled", (heads, 1, 1), "int32")

    @property
    def gate_lanes(self) -> int:
        """How many numbers a head has for each token's decay and beta."""
        raise NotImplementedError

    def split_sizes(self) -> dict[str, int]:
        return {"linear_num_value_heads": self.num_heads}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaConfig(LinearAttentionConfig):
    """Gated DeltaNet: the delta rule, with one decay for each head.

    Attributes:
        fused: The input projections are two, `qkvz` and `ba`, ordered by key head. Otherwise four.
        output_gate: `silu` or `sigmoid`: the activation of `z`, which gates the normed output.
    """

    fused: bool = False
    output_gate: str = "silu"

    @property
    def gate_lanes(self) -> int:
        return 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class KDAConfig(LinearAttentionConfig):
    """Kimi Delta Attention (KDA): the delta rule, with a decay for each lane of a key.

    Attributes:
        strongest_decay: If given, the log of a decay is a sigmoid times minus this. Otherwise it has no bound.
        low_rank_gate: The output's gate comes through a projection to `value_dim` lanes.
    """

    strongest_decay: float | None = None
    low_rank_gate: bool = True

    def __post_init__(self) -> None:
        if self.num_key_heads != self.num_heads:
            raise MoEJaxError(f"KDA needs a key head for each of its {self.num_heads} heads, not {self.num_key_heads}.")

    @property
    def gate_lanes(self) -> int:
        return self.key_dim + 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Config(LinearAttentionConfig):
    """Mamba-2: a decay for each head, and no correction. `C` and `B` are queries and keys, and groups key heads."""

    conv_bias: bool = True
    bias: bool = False

    @property
    def gate_lanes(self) -> int:
        return 1

    def split_sizes(self) -> dict[str, int]:
        return {"mamba_num_heads": self.num_heads}


SoftmaxConfig = AttentionConfig | LatentAttentionConfig | CompressedAttentionConfig
MixerConfig = SoftmaxConfig | GatedDeltaConfig | KDAConfig | Mamba2Config
