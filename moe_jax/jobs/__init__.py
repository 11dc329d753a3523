"""Batch jobs: JSON Lines in, JSON Lines out, and resuming after a kill at any point."""
