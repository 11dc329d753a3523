"""The arguments of a model's call, checked."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig, VisionConfig
from moe_jax.models.vision import Vision
from moe_jax.moe.checks import as_array, at_hand, check_ids, check_padding_mask, check_replay, check_shape

TEXT_ONLY = "Only text is supported: this model has no vision tower. Kimi-K2.5 has one, if its checkpoint holds it."


class CallInputs(NamedTuple):
    """The arrays of one call of a model. `image_rows` has an embedding for each image token, in order."""

    input_ids: Int[Array, "batch length"]
    attention_mask: Array | None = None
    positions: Int[Array, "batch length"] | None = None
    segment_ids: Int[Array, "batch length"] | None = None
    routed_experts: Int[Array, "batch length moe_layers k"] | None = None
    inputs_embeds: Float[Array, "batch length hidden"] | None = None
    image_rows: Float[Array, "image_tokens hidden"] | None = None
    noise_key: Array | None = None

    @property
    def real(self) -> Bool[Array, "batch length"]:
        """Which tokens are not padding."""
        kept = True if self.attention_mask is None else self.attention_mask != 0
        return jnp.broadcast_to(
            kept & (True if self.segment_ids is None else self.segment_ids >= 0), self.input_ids.shape
        )


ARRAY_NAMES = CallInputs._fields[:-2]  # Those that a call gives as they are.


def checked_inputs(
    config: ModelConfig,
    vision: Vision | None,
    given: tuple,
    pixel_values: Any,
    image_grid_thw: Any,
    noise_key: Any,
    *,
    built_in_routers: bool,
) -> CallInputs:
    """The checked inputs. `given` has those of `ARRAY_NAMES`. Images decide shapes, so are encoded now."""
    arrays = {name: as_array(name, value) for name, value in zip(ARRAY_NAMES, given, strict=True) if value is not None}
    if "input_ids" not in arrays:
        if "inputs_embeds" not in arrays or pixel_values is not None:
            raise MoEJaxError("Give input_ids. A call with no images may have inputs_embeds in their place.")
        if config.reads_token_ids:
            raise MoEJaxError("This model's blocks read the tokens' ids. Give input_ids as well as inputs_embeds.")
        arrays["input_ids"] = jnp.zeros((*arrays["inputs_embeds"].shape, 1, 1)[:2], jnp.int32)
    inputs = CallInputs(**arrays, noise_key=noise_key)
    ids = inputs.input_ids
    if ids.ndim != 2 or not ids.size:
        raise MoEJaxError(f"input_ids has shape {ids.shape}, but must be [batch, length] and not empty.")
    is_key = isinstance(noise_key, jax.Array) and jnp.issubdtype(noise_key.dtype, jax.dtypes.prng_key)
    if noise_key is not None and not (is_key and noise_key.shape in ((), ids.shape[:1])):
        raise MoEJaxError("noise_key must be a key from jax.random.key, or one for each row.")
    for name, value in arrays.items():
        if name == "routed_experts":
            check_replay(value, config.moe, (*ids.shape, len(config.moe_layer_ids)), built_in=built_in_routers)
        else:
            check_shape(name, value, (*ids.shape, config.hidden_size) if name == "inputs_embeds" else ids.shape)
    if inputs.attention_mask is not None:
        check_padding_mask("attention_mask", inputs.attention_mask)
    if inputs.attention_mask is not None or inputs.segment_ids is not None:
        ids = ids * inputs.real  # Padding may hold any id.
    if pixel_values is not None or image_grid_thw is not None:
        if vision is None:
            raise MoEJaxError(f"The call has pixel_values or image_grid_thw. {TEXT_ONLY}")
        is_image = inputs.real & (inputs.input_ids == vision.config.image_token_id)
        ids = ids * ~is_image
        inputs = inputs._replace(image_rows=_encode_images(vision, pixel_values, image_grid_thw, is_image))
    check_ids("input_ids", ids, 0, config.vocab_size)
    return inputs


def _encode_images(vision: Vision, pixel_values: Any, image_grid_thw: Any, is_image: Array) -> Array:
    config = vision.config
    if pixel_values is None or image_grid_thw is None:
        raise MoEJaxError("pixel_values and image_grid_thw go together. Give both, as transformers' processor does.")
    grids, patches = _checked_grids(config, image_grid_thw), as_array("pixel_values", pixel_values)
    counts = grids.prod(1)
    check_shape("pixel_values", patches, (int(counts.sum()), 3, config.patch_size, config.patch_size))
    if not jnp.issubdtype(patches.dtype, jnp.floating):
        raise MoEJaxError(f"pixel_values must hold normalised floats, not {patches.dtype}.")
    tokens = len(patches) // math.prod(config.merge)
    if at_hand(is_image) and (found := int(is_image.sum())) != tokens:
        raise MoEJaxError(
            f"The images make {tokens} tokens, but input_ids has {found} of the image token {config.image_token_id}."
        )
    images = zip(jnp.split(patches, counts.cumsum()[:-1]), grids.tolist(), strict=True)
    return jnp.concatenate([vision(own, rows, columns) for own, (rows, columns) in images])


def _checked_grids(config: VisionConfig, image_grid_thw: Any) -> Int[np.ndarray, "images 2"]:
    """Each image's rows and columns of patches."""
    if not at_hand(image_grid_thw):
        raise MoEJaxError("image_grid_thw decides shapes, so it cannot be traced. Under jit, close over a NumPy array.")
    grids = np.asarray(image_grid_thw)
    if grids.ndim != 2 or grids.shape[1] != 3 or not grids.size or not np.issubdtype(grids.dtype, np.integer):
        raise MoEJaxError(f"image_grid_thw must be integers of shape [images, 3], not {grids.dtype} of {grids.shape}.")
    if (grids[:, 0] != 1).any():
        raise MoEJaxError(
            "Each row of image_grid_thw must start with 1. Video, which has more frames, is not supported."
        )
    if (grids < 1).any() or (grids[:, 1:] % config.merge).any():
        raise MoEJaxError(f"image_grid_thw's heights and widths must be positive multiples of {config.merge}.")
    return grids[:, 1:].astype(np.int64)
