"""The kinds of attention (token mixers) that a block can have."""
