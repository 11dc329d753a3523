"""`ModelConfig`: everything that tells one decoder from another."""

import dataclasses

from moe_jax.errors import MoEJaxError
from moe_jax.moe import checks
from moe_jax.moe.config import MoEConfig
from moe_jax.sharding import Layout, Partition


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Grouped-query attention. `scale` multiplies the scores."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope_theta: float
    bias: bool = False

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise MoEJaxError(f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads evenly.")
        if self.head_dim % 2:
            raise MoEJaxError(f"Rotary embeddings need an even head size, not {self.head_dim}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A pre-norm decoder. The three scales multiply the embeddings, each block's output, and the logits."""

    vocab_size: int
    num_layers: int
    max_positions: int
    attention: AttentionConfig
    moe: MoEConfig
    norm_eps: float
    tie_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def hidden_size(self) -> int:
        return self.moe.hidden_size


def check_layout(config: ModelConfig, layout: Layout) -> None:
    checks.check_layout(config.moe, layout)
    Partition(layout).check_divides("dense", config.attention.num_heads, "num_attention_heads")
