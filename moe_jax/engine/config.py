"""The engine's sizes."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from moe_jax.balance.config import BalancerConfig, read_balancer
from moe_jax.errors import MoEJaxError
from moe_jax.options import Count, Options


class KVCacheConfig(Options):
    """Attributes:
    tokens_per_block: Tokens in one page.
    max_tokens: Tokens cached on each rank that holds tokens of its own, rounded up to whole pages.
    """

    tokens_per_block: Count = 32
    max_tokens: Count = 8192

    @property
    def num_pages(self) -> int:
        return -(-self.max_tokens // self.tokens_per_block)


class EngineConfig(Options):
    """Attributes:
    max_batch_size: Sequences running at once on each rank.
    max_num_tokens: Tokens in one step on each rank. Longer prompts are read in chunks.
    max_seq_len: The longest prompt and completion together.
    """

    kv_cache: KVCacheConfig = KVCacheConfig()
    max_batch_size: Count = 64
    max_num_tokens: Count = 512
    max_seq_len: Count | None = None
    load_balancer: Annotated[BalancerConfig | None, pydantic.BeforeValidator(read_balancer)] = None

    def seq_len_limit(self, max_positions: int) -> tuple[int, str]:
        """The longest sequence, and the name of what limits it."""
        limits = [(max_positions, "the model's context length"), (self.kv_cache.max_tokens, "kv_cache.max_tokens")]
        limit, cause = min(limits, key=lambda pair: pair[0])
        if self.max_seq_len is None:
            return limit, cause
        if self.max_seq_len > limit:
            raise MoEJaxError(f"max_seq_len = {self.max_seq_len} is more than {cause}, which is {limit}.")
        return self.max_seq_len, "max_seq_len"


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    """The engine's share of `LLM`'s options."""
    return EngineConfig(**{name: options[name] for name in EngineConfig.model_fields if name in options})
