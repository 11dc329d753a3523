"""The caller's side of the engine: `LLM` and `AsyncLLM`, and what they take and return."""
