"""Batch jobs: JSON Lines in, JSON Lines out, and resuming after a kill at any point."""

from moe_jax.jobs.job import run

__all__ = ["run"]
