"""The kinds of attention (token mixers) that a block can have. Each declares the state that it keeps between steps."""
