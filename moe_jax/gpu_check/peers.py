"""One GPU's share of an expert layer: the peers' published times, and the least that the work can take."""

import math
from typing import NamedTuple

import numpy as np

from moe_jax.checkpoint.source import open_source
from moe_jax.moe.config import MoEConfig
from moe_jax.quant.activations import fp8_bytes
from moe_jax.quant.packed import FORMATS, Storage
from moe_jax.sizing.gpus import GPUS

TOKENS = (1, 64, 512, 8192)  # Over all ranks.
# For a model, its format and `ep`: microseconds on an H100 at each of those, with balanced routing and no exchange.
# Each is the least of TensorRT-LLM 1.3.0rc20, vLLM 0.24.0 and SGLang 0.5.14, as NVIDIA measured them for the tables of
# ai-dynamo/aiconfigurator (Apache 2.0).
BEST_PEER = {
    ("qwen3-30b-a3b", "bfloat16", 1): (44.6, 424.0, 471.5, 1305.3),
    ("deepseek-v3", "fp8", 16): (43.2, 261.1, 287.0, 749.9),
    ("kimi-k2.5", "int4", 16): (33.0, 305.8, 533.4, 2502.8),
    ("gpt-oss-120b", "mxfp4", 1): (62.9, 689.1, 715.5, 2930.9),
    ("qwen3-30b-a3b", "fp8", 1): (31.0, 237.3, 268.1, 1325.0),
    ("qwen3-235b-a22b", "bfloat16", 8): (40.8, 231.0, 252.2, 596.8),
    ("kimi-k2", "fp8", 16): (45.0, 377.7, 403.8, 920.5),
    ("glm-5", "fp8", 32): (35.2, 128.5, 142.2, 371.0),
}


class Cost(NamedTuple):
    bytes: float
    flops: float = 0


class Row(NamedTuple):
    """FP8 weights take FP8 activations."""

    model: str
    config: MoEConfig
    format: str
    ep: int
    tokens: int
    peer_microseconds: float | None = None

    @property
    def held(self) -> int:
        return self.config.num_experts // self.ep

    @property
    def storage(self) -> Storage:
        return Storage(self.format, FORMATS[self.format].block if self.format in FORMATS else None)

    def routes(self) -> np.ndarray:
        """Each token takes one expert from each of `top_k` equal runs, and the tokens share out a run evenly."""
        run = self.config.num_experts // self.config.top_k
        within = np.arange(self.tokens) * max(run, self.tokens) // self.tokens % run
        return (within[:, None] + run * np.arange(self.config.top_k)).astype(np.int32)

    def costs(self) -> dict[str, Cost]:
        """Those of the first rank. Weights and rows count once, and padding not at all."""
        ids, hidden, width = self.routes(), self.config.hidden_size, self.config.intermediate_size
        own, fp8 = ids < self.held, self.format == "fp8"
        rows, weights = int(own.sum()), len(np.unique(ids[own])) * hidden * width * self._bytes_per_weight()
        token, inner = (fp8_bytes(size) if fp8 else 2 * size for size in (hidden, width))
        spread, combine = (int(own.any(1).sum()) + rows) * token, (rows + self.tokens) * 2 * hidden
        rounding = self.tokens * (2 * hidden + token) + rows * (2 * width + inner) if fp8 else 0
        return {
            "gate and up": Cost(2 * weights + rows * (token + 2 * width), 4 * rows * hidden * width),
            "down": Cost(weights + rows * (inner + 2 * hidden), 2 * rows * hidden * width),
            "moving rows": Cost(spread + combine + rounding),
        }

    def bound_microseconds(self) -> float:
        gpu = GPUS["h100"]
        flops = gpu.flops * (2 if self.format == "fp8" else 1)
        return 1e6 * sum(max(cost.bytes / gpu.bandwidth, cost.flops / flops) for cost in self.costs().values())

    def _bytes_per_weight(self) -> float:
        if (format := FORMATS.get(self.format)) is None:
            return 2
        return format.bits / 8 + np.dtype(format.scale_dtype).itemsize / math.prod(format.block)


def published_rows() -> list[Row]:
    return [
        Row(model, open_source(model).config.moe, format, ep, tokens, microseconds)
        for (model, format, ep), times in BEST_PEER.items()
        for tokens, microseconds in zip(TOKENS, times, strict=True)
    ]
