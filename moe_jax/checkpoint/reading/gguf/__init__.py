"""GGUF files, presented as the Hugging Face checkpoints that llama.cpp converted."""
