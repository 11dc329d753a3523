"""Opening what `adapter=` names: a folder of training checkpoints, or one in PEFT's format."""

import os

from moe_jax.checkpoint.peft_adapter import PeftAdapter
from moe_jax.checkpoint.peft_names import CONFIG
from moe_jax.checkpoint.training import Checkpoints
from moe_jax.files import PathName, as_path


def open_adapter(folder: PathName) -> Checkpoints | PeftAdapter:
    path = as_path(folder)
    return PeftAdapter(path) if os.path.lexists(path / CONFIG) else Checkpoints(folder, read_only=True)
