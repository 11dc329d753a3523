"""`load`'s options as one record, for the code that passes them on."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jax.typing import DTypeLike

from moe_jax.files import PathName
from moe_jax.moe.runtime import DEFAULT_MAX_NUM_TOKENS
from moe_jax.sharding import Layout


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """`load`'s options, as the user gave them. `load` describes them, and each is checked where it is used."""

    revision: str | None = None
    layout: Layout | str | None = None
    dtype: DTypeLike = "auto"
    param_dtype: DTypeLike | None = None
    quantize: str | None = None
    activations: str | None = None
    kernels: str = "auto"
    exchange: str = "auto"
    moe_max_num_tokens: int = DEFAULT_MAX_NUM_TOKENS
    num_slots: int | None = None
    replica_split: str = "auto"
    adapter: PathName | None = None
    random_weights: bool = False
    seed: int | None = None
    num_layers: int | None = None
    progress: bool = False

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        """The load options among `LLM`'s, which hold the engine's too."""
        return cls(**{name: options[name] for name in LOAD_OPTIONS if name in options})


LOAD_OPTIONS = tuple(field.name for field in dataclasses.fields(LoadOptions))
