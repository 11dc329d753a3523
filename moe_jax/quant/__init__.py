"""Quantised weights that stay packed: FP8 blocks, MXFP4 and INT4."""
