"""Which slot holds which expert, and which expert gives up its slot. All of it runs on the device, inside the step.

The expert that leaves is the one whose next use is expected to be furthest off. Evicting the least recently used would
not do: the layers run in a cycle, so it would evict just the experts that come next, and a prompt would flush them all.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# An expert's chance of being chosen is a mix of two moving averages of its use: one for the last token or two, and one
# for the text so far. Each has the tokens after which a use counts half as much, and its part in the mix.
_HALF_LIVES, _MIX = np.float32([1, 48]), np.float32([0.15, 0.85])


class Directory(NamedTuple):
    """One device's record of its cache. `layers` are the MoE layers, and `experts` the device's share of each.

    Attributes:
        layer: The layer whose turn it is.
        slot_of: Each expert's slot in its layer's pool, or -1.
        uses: The moving averages of the share of tokens that chose each expert.
        seen: The same averages of all tokens, which grow from 0 to 1. `uses` is divided by them.
        lookups: Since the start, the experts that each layer needed: those that were in a slot, and the others.
    """

    layer: Int[Array, " 1"]
    slot_of: Int[Array, "layers experts"]
    uses: Float[Array, "layers averages experts"]
    seen: Float[Array, "layers averages 1"]
    lookups: Int[Array, "layers 2"]

    @classmethod
    def empty(cls, layers: int, experts: int) -> "Directory":
        slot_of, lookups = jnp.full((layers, experts), -1, jnp.int32), jnp.zeros((layers, 2), jnp.int32)
        uses, seen = (jnp.zeros((layers, len(_MIX), size), jnp.float32) for size in (experts, 1))
        return cls(jnp.zeros(1, jnp.int32), slot_of, uses, seen, lookups)

    @property
    def slots(self) -> Int[Array, " experts"]:
        """The slots of this layer's experts."""
        return self.slot_of[self.layer[0]]

    def at_next_layer(self) -> "Directory":
        return self._replace(layer=(self.layer + 1) % len(self.slot_of))

    def after_lookup(self, counts: Int[Array, " experts"], tokens: Float[Array, ""]) -> "Directory":
        """Record that so many tokens have come to this layer, of which `counts` chose each expert."""
        layer, kept = self.layer[0], 0.5 ** (tokens / _HALF_LIVES[:, None])
        shares = counts / jnp.where(tokens > 0, tokens, 1)
        found = ((counts > 0) & jnp.stack([self.slots >= 0, self.slots < 0])).sum(1, dtype=jnp.int32)
        return self._replace(
            uses=self.uses.at[layer].set(kept * self.uses[layer] + (1 - kept) * shares),
            seen=self.seen.at[layer].set(kept * self.seen[layer] + (1 - kept)),
            lookups=self.lookups.at[layer].set(self.lookups[layer] + found),
        )

    def admit(
        self, expert: Int[Array, ""], in_pool: np.ndarray, slots: int, needed: Bool[Array, " experts"]
    ) -> "Directory":
        """Give a slot to one of this layer's experts. Its `needed` ones keep theirs, and must not have them all.

        Args:
            in_pool: For each layer, whether it shares this one's pool, which has so many `slots`.
        """
        layers = jnp.arange(len(self.slot_of))[:, None]
        held = (self.slot_of >= 0) & in_pool[:, None]
        # In steps: until the expert's layer has its turn, and then for as many rounds as it takes to be chosen.
        turn = (layers - self.layer - 1) % len(layers) / len(layers)
        chance = (_MIX[:, None] / self.seen.clip(1e-9) * self.uses).sum(1)
        wait = turn + 1 / chance.clip(1e-9)
        victim = jnp.where(held & ~((layers == self.layer) & needed), wait, -1).argmax()
        slot_of, filled = self.slot_of.ravel(), held.sum(dtype=jnp.int32)
        slot = jnp.where(filled < slots, filled, slot_of[victim])
        slot_of = jnp.where((slot_of == slot) & held.ravel(), -1, slot_of).reshape(held.shape)
        return self._replace(slot_of=slot_of.at[self.layer[0], expert].set(slot))
