"""Reading published checkpoints: finding their files, and matching their tensors to a model's weights."""
