"""OpenAI's and Anthropic's HTTP APIs over an `AsyncLLM`."""
