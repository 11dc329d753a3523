"""Quantised weights that stay packed, and making them."""
