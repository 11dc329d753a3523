"""The one decoder that every family is a configuration of."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models import calls
from moe_jax.models.block import Block
from moe_jax.models.config import ModelConfig
from moe_jax.models.inputs import INPUT_NAMES, checked_inputs
from moe_jax.models.layers import TokenTable, decoder_norm
from moe_jax.models.vision import Vision
from moe_jax.moe.checks import as_array
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import WeightMaker, summary
from moe_jax.sharding import Layout


@dataclasses.dataclass(frozen=True)
class Origin:
    """The identity of the checkpoint that a model's weights came from, and where it kept each of them.

    Attributes:
        digest: A hash of the tensors that were read.
        sampled_digest: A hash of their first bytes, which training checkpoints store as `base`.
        places: For each weight's path, the family's `Stored` that this checkpoint uses.
        hub_id: The checkpoint's id, if it came from the hub.
    """

    digest: str
    sampled_digest: str
    places: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    hub_id: str | None = None


class Model(nnx.Module):
    """A causal language model. `moe_jax.load` and `moe_jax.create` make one.

    Attributes:
        config: The architecture and its sizes.
        layers: The blocks. `layers[i].moe` is an `MoE` for each `i` in `moe_layer_ids`. Any module that is called as
            `module(x, context)` may take a block's place.
        vision: Its vision tower, if it has one.
        folder: Where it was loaded from, and where `LLM` finds its tokenizer.
        config_json: The text of its `config.json`, if that is not the one in `folder`.
        model_type: Its family's name.
        lora: The rank, alpha and targets of its adapters, if it has any.
    """

    def __init__(self, config: ModelConfig, runtime: Runtime, rngs: nnx.Rngs, num_slots: int | None = None) -> None:
        self.config, self.runtime = config, runtime
        self.folder: Path | None = None
        self.config_json: str | None = None
        self.origin: Origin | None = None
        self.model_type: str | None = None
        self.lora: tuple[int, float, tuple[str, ...]] | None = None
        maker = WeightMaker(runtime, rngs)
        self.embedding = TokenTable(config.vocab_size, config.hidden_size, maker, is_head=config.tie_embeddings)
        self.layers = nnx.List([Block(config, i, maker, num_slots) for i in range(config.num_layers)])
        self.norm = decoder_norm(config.hidden_size, config, maker)
        self.head = (
            None if config.tie_embeddings else TokenTable(config.vocab_size, config.hidden_size, maker, is_head=True)
        )
        self.vision = None if config.vision is None else Vision(config.vision, config.hidden_size, maker)

    @property
    def layout(self) -> Layout:
        return self.runtime.layout

    @property
    def moe_layer_ids(self) -> tuple[int, ...]:
        return self.config.moe_layer_ids

    def __call__(
        self,
        input_ids: Int[ArrayLike, "batch length"] | None = None,
        *,
        attention_mask: ArrayLike | None = None,
        positions: Int[ArrayLike, "batch length"] | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | None = None,
        routed_experts: Int[ArrayLike, "batch length moe_layers k"] | None = None,
        inputs_embeds: Float[ArrayLike, "batch length hidden"] | None = None,
        pixel_values: Float[ArrayLike, "patches 3 side side"] | None = None,
        image_grid_thw: Int[ArrayLike, "images 3"] | None = None,
        return_aux: bool = False,
        remat: bool = False,
        noise_key: Array | None = None,
    ) -> Any:
        """Float32 logits `[batch, length, vocab]`, with no cache. Differentiable.

        Args:
            attention_mask: Zero for padding, on either side. Padding is not attended to, routed or counted.
            positions: For the rotary embedding. 0, 1, 2, ... by default.
            segment_ids: For packed sequences: a token attends only to its own segment. -1 marks padding too.
            routed_experts: Expert ids to replay, as in `aux.ids`.
            inputs_embeds: In place of the table's rows for `input_ids`. A family's embedding scale still applies.
            pixel_values: The images' patches, as transformers' processor gives them. The rows that they make replace
                the image tokens in `input_ids`, in order.
            image_grid_thw: For each image, 1 and its rows and columns of patches.
            return_aux: Also return a `MoEAux` over the MoE layers: `ids` is `[batch, length, moe_layers, k]`, and
                `counts` is `[moe_layers, experts]`.
            remat: For the gradient, keep only each block's input, and compute the rest again.
            noise_key: For training: apply the config's `router_jitter_noise` and `attention_dropout` with this random
                key, or with one for each row.
        """
        inputs = checked_inputs(
            self.config,
            self.vision,
            pixel_values,
            image_grid_thw,
            noise_key,
            input_ids=input_ids,
            attention_mask=attention_mask,
            positions=positions,
            segment_ids=segment_ids,
            routed_experts=routed_experts,
            inputs_embeds=inputs_embeds,
        )
        return calls.forward(self, inputs, "logits", return_aux, remat)

    def log_probs(
        self,
        input_ids: Int[ArrayLike, "batch length"],
        *,
        attention_mask: ArrayLike | None = None,
        positions: Int[ArrayLike, "batch length"] | None = None,
        segment_ids: Int[ArrayLike, "batch length"] | None = None,
        routed_experts: Int[ArrayLike, "batch length moe_layers k"] | None = None,
        inputs_embeds: Float[ArrayLike, "batch length hidden"] | None = None,
        pixel_values: Float[ArrayLike, "patches 3 side side"] | None = None,
        image_grid_thw: Int[ArrayLike, "images 3"] | None = None,
        return_aux: bool = False,
        remat: bool = False,
        noise_key: Array | None = None,
        temperature: float = 1.0,
    ) -> Any:
        """Each next token's log-probability, `[batch, length - 1]`, without ever holding all the logits.

        It is zero where either token is padding, where the two are in different segments, and for an image's tokens.
        The logits are divided by `temperature` first, as a sampler divides them. The other arguments are a call's.
        """
        inputs = checked_inputs(
            self.config,
            self.vision,
            pixel_values,
            image_grid_thw,
            noise_key,
            input_ids=input_ids,
            attention_mask=attention_mask,
            positions=positions,
            segment_ids=segment_ids,
            routed_experts=routed_experts,
            inputs_embeds=inputs_embeds,
        )
        if not isinstance(temperature, jax.Array) and not (
            isinstance(temperature, Real) and 0 < temperature < math.inf
        ):
            raise MoEJaxError(f"temperature must be a positive number, not {temperature!r}.")
        return calls.forward(self, inputs, "log_probs", return_aux, remat, temperature)

    def hidden_states(self, input_ids: Int[ArrayLike, "batch length"] | None = None, **inputs: Any) -> Array:
        """`[layers + 1, batch, length, hidden]`: the embeddings, and then each block's output, with no final norm.

        Args:
            **inputs: A call's other arrays, such as `attention_mask`.
        """
        for name in inputs:
            check_choice("argument", name, INPUT_NAMES)
        images = inputs.pop("pixel_values", None), inputs.pop("image_grid_thw", None)
        return calls.forward(
            self, checked_inputs(self.config, self.vision, *images, input_ids=input_ids, **inputs), "hidden"
        )

    def unembed(self, hidden: Float[ArrayLike, "... hidden"]) -> Float[Array, "... vocab"]:
        """Logits, through the final norm and the head. From an earlier block's output, they are the logit lens."""
        if (x := as_array("hidden", hidden)).shape[-1:] != (self.config.hidden_size,):
            raise MoEJaxError(f"hidden has shape {x.shape}, but its last axis must be {self.config.hidden_size} long.")
        return calls.unembed(self, x)

    def __nnx_repr__(self) -> Iterator[Any]:
        config, moe = self.config, self.config.moe
        return summary(
            self,
            model_type=self.model_type,
            layers=f"{config.num_layers} ({len(self.moe_layer_ids)} with experts), {config.hidden_size} wide",
            experts=f"{moe.top_k} of {moe.num_experts}, {moe.intermediate_size} wide" if self.moe_layer_ids else None,
            layout=self.layout,
            dtype=self.runtime.dtype,
            lora=self.lora,
        )
