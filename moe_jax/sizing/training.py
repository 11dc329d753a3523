"""One GPU's memory in a training step with AdamW, from shapes alone or from the compiler."""

import logging
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from moe_jax.checkpoint.memory import total_bytes
from moe_jax.checkpoint.skeleton import place
from moe_jax.engine.memory import Deployment, expert_bits_of
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.models.scoring import SCORED_AT_ONCE
from moe_jax.moe import lending_choice
from moe_jax.moe.runtime import received_rows
from moe_jax.moe.weights import variables_in
from moe_jax.sizing.compiled import read_compiled, skeleton_of
from moe_jax.sizing.gpus import Gpu, on_absent_gpus, on_machines
from moe_jax.train.scattering import abstract_optimizer, is_dense_weight, scatter_weights, scattered_dims, trained_kind
from moe_jax.train.step import TrainBatch, TrainConfig, lower_train_step

logger = logging.getLogger(__name__)


class Training(NamedTuple):
    """A training run to size. With the deployment's `lora`, only adapters are trained. Blocks are rematerialised.

    Attributes:
        batch_size: Rows in a step, over all ranks.
        accumulate: The micro-batches that a step's rows are cut into.
    """

    deployment: Deployment
    seq_len: int
    batch_size: int
    accumulate: int = 1
    shard_weights: bool = False

    @property
    def tokens_per_rank(self) -> int:
        """A rank's tokens in one micro-batch, whose rows are padded to a multiple of the ranks that hold tokens."""
        ranks = self.deployment.runtime.partition.size("tokens")
        return -(-self.batch_size // (self.accumulate * ranks)) * self.seq_len


def report_training(training: Training, gpu: Gpu, *, compile: bool = False) -> dict[str, Any]:
    """Each GPU's memory in a training step, and whether it `fits`. With `compile`, the compiler's total decides."""
    layout, lora = on_machines(training.deployment.runtime.layout, gpu), training.deployment.lora
    training = training._replace(deployment=training.deployment.with_layout(layout))
    found = estimate_training(training)
    report = {
        "layout": str(layout),
        "num_gpus": layout.num_devices,
        "gpu": gpu.name,
        "lora_rank": lora["rank"] if lora else 0,
        "tokens_per_rank": training.tokens_per_rank,
        **found,
        "total_bytes_per_device": sum(found.values()),
        "budget_bytes_per_device": gpu.budget,
        "fits": sum(found.values()) <= gpu.budget,
    }
    if compile:
        logger.info("Compiling the training step, which takes minutes for a large model")
        compiled = read_compiled(lambda: lower_training(training, gpu), layout, gpu)
        report |= {"compiled": compiled, "fits": compiled["total_bytes"] <= gpu.budget}
    return report


def estimate_training(training: Training) -> dict[str, int]:
    check_count("--accumulate", training.accumulate)
    if training.batch_size % training.accumulate:
        raise MoEJaxError(f"--accumulate {training.accumulate} must divide --batch-size {training.batch_size}.")
    if training.seq_len > (context := training.deployment.config.max_positions):
        raise MoEJaxError(f"--seq-len {training.seq_len} is more than the model's context of {context}.")
    model, partition = skeleton_of(training.deployment), training.deployment.runtime.partition
    weights = trained = 0
    for variable in variables_in(model):
        whole = total_bytes(variable)
        dims = variable.get_metadata().get("dims", ())
        own, scattered = (
            whole // math.prod(partition.size(dim) for dim in split if dim)
            for split in (dims, scattered_dims(variable, partition))
        )
        weights += scattered if training.shard_weights and is_dense_weight(variable) else own
        if isinstance(variable, trained_kind(model)):
            trained += scattered
    return {
        "weight_bytes_per_device": weights,
        "optimizer_bytes_per_device": 2 * trained,
        # Every gradient is held until their norm is known. With several parts, so is their sum.
        "gradient_bytes_per_device": trained * min(training.accumulate, 2),
        "activation_bytes_per_device": _activation_bytes(training, expert_bits_of(model)),
    }


def _activation_bytes(training: Training, expert_bits: float) -> int:
    """Each block's input, and the buffers of the largest phase of the backward pass.

    The counts of buffers are read from compiled steps, and allow for the gaps that XLA leaves between them.
    """
    deployment, tokens = training.deployment, training.tokens_per_rank
    config, size = deployment.config, deployment.value_bytes
    dense_ranks = deployment.runtime.partition.size("dense")
    mlp = 8 * tokens * config.dense_width // dense_ranks * size
    head = 4 * min(tokens, SCORED_AT_ONCE) * config.vocab_size // dense_ranks * 4
    if not deployment.lora:  # Each rank adds up the head's whole gradient before the ranks sum it.
        head += config.hidden_size * config.vocab_size // dense_ranks * 4
    stream = tokens * math.prod(config.stream_shape) * size
    experts = _expert_bytes(training, expert_bits) if config.moe_layer_ids else 0
    return (config.num_layers + 16) * stream + max(experts, mlp, head)


def _expert_bytes(training: Training, expert_bits: float) -> int:
    """The buffers of an MoE layer's backward pass, and the copy of its experts that a loop over the blocks makes."""
    deployment, tokens = training.deployment, training.tokens_per_rank
    moe, size = deployment.config.moe, deployment.value_bytes
    runtime = lending_choice.with_known_machines(deployment.runtime)
    step, width = deployment.step(tokens, expert_bits), moe.intermediate_size // runtime.layout.tp
    stored = deployment.slots_per_rank * step.expert_weights * expert_bits / 8 / runtime.layout.tp
    copy = round(stored) if len(deployment.config.moe_layer_ids) > 1 else 0
    if lending_choice.is_estimated_to_lend(runtime, step):
        pool = lending_choice.pool_bytes(runtime, step) * (2 if deployment.lora else 3) // 2  # With its gradient.
        return copy + pool + lending_choice.chunk_rows(runtime, step.load) * size * (3 * moe.routed_size + 5 * width)
    pairs = received_rows(tokens, runtime) * min(moe.top_k, deployment.slots_per_rank)
    return copy + pairs * size * (6 * moe.routed_size + 8 * width)


def lower_training(training: Training, gpu: Gpu) -> jax.stages.Lowered:
    deployment = training.deployment.with_layout(layout := on_absent_gpus(training.deployment.runtime.layout, gpu))
    model = place(skeleton_of(deployment))
    shape, config = (training.batch_size, training.seq_len), TrainConfig(clip_norm=1, accumulate=training.accumulate)
    ids = jax.ShapeDtypeStruct(shape, np.int32)
    assert layout.mesh is not None
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        if training.shard_weights:
            scatter_weights(model)
        batch = TrainBatch(ids, jax.ShapeDtypeStruct(shape, bool), ids, ids)
        return lower_train_step(model, abstract_optimizer(model, optax.adamw(1e-5)), config, batch)
