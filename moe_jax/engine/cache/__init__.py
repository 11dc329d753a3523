"""The paged KV cache. A page is what vLLM calls a KV cache block. Only the `pages` module holds device arrays."""
