"""Training with optax on any layout: the step, its objectives, LoRA, checkpoints, export and whole runs."""

from moe_jax.checkpoint.writing.export import export
from moe_jax.checkpoint.writing.peft import export_adapter
from moe_jax.checkpoint.writing.training import Checkpoints
from moe_jax.models.lora import add_lora
from moe_jax.moe.losses import balance_loss, nudged_bias, z_loss
from moe_jax.train.distillation import Distillation
from moe_jax.train.dpo import DPO
from moe_jax.train.grpo import GRPO
from moe_jax.train.optimizers import muon
from moe_jax.train.run import finetune
from moe_jax.train.settings import FinetuneConfig
from moe_jax.train.step import global_norm
from moe_jax.train.trainer import Trainer

__all__ = [
    "DPO",
    "GRPO",
    "Checkpoints",
    "Distillation",
    "FinetuneConfig",
    "Trainer",
    "add_lora",
    "balance_loss",
    "export",
    "export_adapter",
    "finetune",
    "global_norm",
    "muon",
    "nudged_bias",
    "z_loss",
]
