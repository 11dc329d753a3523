"""Reading published checkpoints straight into their sharding."""
