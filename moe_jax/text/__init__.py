"""Text and conversations to tokens, and tokens to text. The engine and training both go through it."""
