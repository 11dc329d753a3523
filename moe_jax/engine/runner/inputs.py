"""A step's requests, laid out in the padded arrays that its programs take."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from moe_jax.engine.batch import IMAGE, Batch, Step
from moe_jax.engine.compilation_cache import keeping_all
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import Bucket, StepInputs, hidden_shape, smallest_bucket, takes_images
from moe_jax.engine.runner.tables import joined, padded, places
from moe_jax.engine.sampling.sampler import LogitRows
from moe_jax.models.decoder import Model
from moe_jax.models.vision import PatchLayout, encode_padded
from moe_jax.sharding import hosts
from moe_jax.text.images import Image


class Packing:
    """One step's choice of bucket, and the index of each of its requests, tokens and rows in the padded arrays.

    Attributes:
        wants: The names in `Batch.WANTS` that any of the step's requests needs.
        image_runs: The parts of images that the step runs.
        sequences: Each request's index in the padded arrays.
        tokens: Each input token's index in the padded arrays.
        rows: The padded index of each row of logits.
    """

    def __init__(self, step: Step, batch: Batch, config: EngineConfig, choices: Sequence[Bucket]) -> None:
        self.step, self._ranks = step, batch.ranks
        self.wants = batch.wants_of(step)
        self._rank, self._own_slots = np.divmod(step.slots, batch.slots)
        tokens = self._sum_by_rank(step.lengths)
        self.image_runs = image_runs(step) if "images" in self.wants else []
        # Only mixed (prefill) buckets can compute prompt logprobs, or take images.
        decode_only = len(step.tokens) == len(step.slots) and "scores" not in self.wants and not self.image_runs
        self.bucket = smallest_bucket(choices, tokens.max(), decode_only=decode_only)
        self.rows_per_rank = self.bucket.rows(config)
        self.tokens = places(tokens, self.bucket.tokens)
        is_decode = self.bucket.decode_only
        self.sequences = self.tokens if is_decode else places(self._sum_by_rank(None), self.bucket.sequences)
        self._is_plain_decode = is_decode and step.draws.all()  # Each request has one token, and one row of logits.
        self.rows = self.tokens if self._is_plain_decode else places(self._sum_by_rank(step.rows), self.rows_per_rank)

    @classmethod
    def of_padding(cls, bucket: Bucket, config: EngineConfig, ranks: int, wants: set[str]) -> Self:
        """A step with no request in it, which changes neither the cache nor the tables."""
        empty = Batch(ranks, config.slots)
        packing = cls(empty.plan(0, {}), empty, config, [bucket])
        packing.wants = wants
        return packing

    def inputs(self) -> tuple[StepInputs, np.ndarray]:
        """The step's inputs; and the one array that its program takes, which has the sampler's too."""
        step = self.step
        ids, slots = self.by_token(step.tokens), self.by_sequence(self._own_slots, -1)
        for run in self.image_runs:
            ids[self.tokens[run.tokens]] = IMAGE
        if self._is_plain_decode:
            sampled = self.tokens
            rows = [slots, self._by_row(step.generated), np.full_like(slots, -1)]
        else:
            owner = np.arange(len(step.slots)).repeat(step.rows)
            drafts_before = np.arange(len(owner)) - step.first_rows[owner]
            token = (step.lengths.cumsum() - step.rows)[owner] + drafts_before  # The input token that each row is for.
            sampled = self.tokens[token]
            rows = [
                self._by_row(self._own_slots[owner], -1),
                self._by_row(step.generated[owner] + drafts_before),
                self._by_row(np.where(drafts_before > 0, step.tokens[token], -1), -1),
            ]
        lengths = self.by_sequence(step.lengths), self.by_sequence(step.starts + step.lengths)
        inputs = StepInputs._make([ids, slots, *lengths, self._by_row(sampled % self.bucket.tokens, -1)])
        return inputs, joined([*inputs, *LogitRows._make(rows)], self._ranks)

    def next_tokens(self) -> np.ndarray:
        """Return the padded array of each input token's successor, or 0 where that is still to be sampled."""
        after = np.roll(self.step.tokens, -1)
        after[self.step.lengths.cumsum() - 1] = self.step.following
        return self.by_token(after)

    def by_token(self, values: np.ndarray) -> np.ndarray:
        return padded(values, self.tokens, self._ranks * self.bucket.tokens)

    def by_sequence(self, values: np.ndarray, fill: int = 0) -> np.ndarray:
        return padded(values, self.sequences, self._ranks * self.bucket.sequences, fill)

    def _by_row(self, values: np.ndarray, fill: int = 0) -> np.ndarray:
        return padded(values, self.rows, self._ranks * self.rows_per_rank, fill)

    def _sum_by_rank(self, values: np.ndarray | None) -> np.ndarray:
        return np.bincount(self._rank, values, self._ranks).astype(np.int64)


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
        going_on = [run.image.digest for run in runs if run.rows.stop < run.image.tokens]
        self._unfinished = {digest: encoded[digest] for digest in going_on}
        placed = hosts.put(rows, like.sharding)
        return placed if runs else self._zeros.setdefault(bucket, placed)

    def _encode(self, image: Image) -> np.ndarray:
        tower = self._model.vision
        assert tower is not None
        patches, rows, columns = image.patches(tower.config.patch_size)
        layout = PatchLayout.of(tower.config, rows, columns)
        arrays = hosts.put((patches[layout.order], layout), self._model.runtime.partition.sharding())
        with keeping_all:
            return jax.device_get(hosts.start_fetch(hosts.in_turn(encode_padded(tower, *arrays))))
