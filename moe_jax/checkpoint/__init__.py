"""Checkpoints: loading published ones straight into their sharding, saving training runs, and exporting."""
