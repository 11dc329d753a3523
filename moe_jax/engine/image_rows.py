"""Image embeddings for a step: the vision encoder's output rows, which replace the placeholder tokens' embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from moe_jax.engine.batch import Step
from moe_jax.engine.step import Bucket, hidden_shape, takes_images
from moe_jax.models.decoder import Model
from moe_jax.models.vision import PatchLayout, encode_padded
from moe_jax.sharding import hosts
from moe_jax.text.images import Image


class ImageRun(NamedTuple):
    """The part of an image that a step runs: `rows` of its embeddings, for these `tokens` of the step."""

    image: Image
    rows: slice
    tokens: slice


def image_runs(step: Step) -> list[ImageRun]:
    runs = []
    for request, start, length, first in zip(step.requests, step.starts, step.lengths, step.first_tokens, strict=True):
        for position, image in request.prompt.images:
            low, high = max(position, start), min(position + image.tokens, start + length)
            if low < high:
                rows, tokens = slice(low - position, high - position), slice(first + low - start, first + high - start)
                runs.append(ImageRun(image, rows, tokens))
    return runs


class ImageRows:
    """Encodes an image when a step first reaches it, and keeps its embeddings on the host until its last chunk."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._unfinished: dict[bytes, np.ndarray] = {}
        self._zeros: dict[Bucket, jax.Array] = {}  # For steps with no image. Never read, so sent only once.

    def for_step(self, bucket: Bucket, runs: Sequence[ImageRun], places: np.ndarray) -> jax.Array | None:
        """Build the step program's `image_rows` argument. `places` is each token's index in the padded arrays."""
        if not takes_images(self._model, bucket):
            return None
        if not runs and bucket in self._zeros:
            return self._zeros[bucket]
        like = hidden_shape(self._model, bucket)
        rows, encoded = np.zeros(like.shape, like.dtype), self._unfinished
        for run in runs:
            if run.image.digest not in encoded:
                encoded[run.image.digest] = self._encode(run.image)
            rows[places[run.tokens]] = encoded[run.image.digest][run.rows]
        self._unfinished = {
            run.image.digest: encoded[run.image.digest] for run in runs if run.rows.stop < run.image.tokens
        }
        placed = hosts.put(rows, like.sharding)
        return placed if runs else self._zeros.setdefault(bucket, placed)

    def _encode(self, image: Image) -> np.ndarray:
        tower = self._model.vision
        assert tower is not None
        patches, rows, columns = image.patches(tower.config.patch_size)
        layout = PatchLayout.of(tower.config, rows, columns)
        arrays = hosts.put((patches[layout.order], layout), self._model.runtime.partition.sharding())
        return jax.device_get(hosts.start_fetch(hosts.in_turn(encode_padded(tower, *arrays))))
