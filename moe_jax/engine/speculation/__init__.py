"""Speculative decoding: drafting tokens, so that one step can verify several at once."""
