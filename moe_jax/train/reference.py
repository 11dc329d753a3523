"""The frozen models that an objective compares with: DPO's and GRPO's reference, and a teacher."""

import jax
import jax.numpy as jnp

from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.models.lora import without_adapters
from moe_jax.train.step import TrainConfig
from moe_jax.train.trainer import check_is_model


class Reference:
    """The model that a policy is held near: the one given, or else the policy without its adapters, or else a copy."""

    def __init__(self, policy: Model, given: Model | None, config: TrainConfig) -> None:
        if given is not None:
            check_frozen("ref_model", given, policy)
        elif policy.lora is None:
            given = jax.tree.map(jnp.copy, policy)
        elif config.bias_update_rate:
            raise MoEJaxError(
                "bias_update_rate would change the reference too, which shares the model's routers. Leave it out."
            )
        self._policy, self._own = policy, given

    @property
    def model(self) -> Model:
        """The reference as it is now. Each step replaces the policy's arrays, even the frozen ones."""
        return without_adapters(self._policy) if self._own is None else self._own


def check_frozen(name: str, frozen: Model, trained: Model) -> None:
    """Raise unless `frozen` can score the tokens of `trained`, and would outlast its steps."""
    check_is_model(name, frozen)
    if (theirs := frozen.config.vocab_size) != (ours := trained.config.vocab_size):
        raise MoEJaxError(f"The {name} has {theirs:,} tokens and the model {ours:,}. Use two with one tokenizer.")
    consumed = {id(leaf) for leaf in jax.tree.leaves(trained) if isinstance(leaf, jax.Array)}
    if any(id(leaf) in consumed for leaf in jax.tree.leaves(frozen)):
        raise MoEJaxError(
            f"The {name} shares arrays with the model, and a step consumes those. Load it again, or give a copy: "
            "jax.tree.map(jnp.copy, model)."
        )
