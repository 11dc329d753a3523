"""What a backend implements to add an update to the residual stream and normalise the sum."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from moe_jax.kernels.table import Kernel


class Problem(NamedTuple):
    hidden: int
    dtype: np.dtype


class AddNorm(Kernel):
    def apply(
        self,
        stream: Float[Array, "tokens hidden"],
        update: Float[Array, "tokens hidden"],
        weight: Float[Array, " hidden"],
        *,
        scale: float,
        eps: float,
    ) -> tuple[Float[Array, "tokens hidden"], Float[Array, "tokens hidden"]]:
        """`stream + scale * update`, rounded to the stream's type, and the RMSNorm of that."""
        raise NotImplementedError
